/* The life of a queue: one thread each, from creation to destruction. */
#include "driver.h"
#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct queue *queues[MAX_QUEUES];

static void *serve(void *argument) {
    struct queue *queue = argument;
    bool aql = queue->args.queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE_AQL;
    prctl(PR_SET_TIMERSLACK, MICROSECOND); /* the default is longer than our shortest pause */
    if (aql)
        aql_run(queue);
    else
        sdma_run(queue);
    return NULL;
}

/* Hardware takes no Unix signals, so neither does the thread. */
static int start_thread(struct queue *queue) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&queue->thread, NULL, serve, queue);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    /* Tests count queues by these names, perhaps before the thread has run. */
    bool aql = queue->args.queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE_AQL;
    if (!error) pthread_setname_np(queue->thread, aql ? "vgpu-aql" : "vgpu-sdma");
    return error;
}

static int start_queue(struct kfd_ioctl_create_queue_args *args, u32 gpu, u32 id) {
    args->queue_id = id;
    args->doorbell_offset = doorbell_offset(gpu, id);
    struct queue *queue = zeroed(sizeof *queue);
    *queue = (struct queue){.args = *args, .gpu = gpu, .doorbell = doorbell_pointer(gpu, id)};
    STORE(queue->doorbell, SILENT);
    queue->inspector = inspector_create(queue);
    if (start_thread(queue)) {
        inspector_destroy(queue->inspector);
        free(queue);
        return ENOMEM;
    }
    queues[id] = queue;
    return 0;
}

static bool within_limit(u32 type) {
    u64 count = 0;
    for (u32 id = 0; id < MAX_QUEUES; id++)
        count += queues[id] && queues[id]->args.queue_type == type;
    return type != KFD_IOC_QUEUE_TYPE_COMPUTE_AQL || count < LOAD(&limits.queues);
}

int queue_create(struct kfd_ioctl_create_queue_args *args) {
    u32 gpu = args->gpu_id - FIRST_GPU_ID, id = 0;
    bool raw_pm4 = args->queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE;
    if (gpu >= settings.gpus || raw_pm4) return EINVAL;
    pthread_mutex_lock(&lock);
    while (id < MAX_QUEUES && queues[id])
        id++;
    bool room = id < MAX_QUEUES && within_limit(args->queue_type);
    int error = room ? start_queue(args, gpu, id) : ENOMEM;
    pthread_mutex_unlock(&lock);
    return error;
}

int queue_update(const struct kfd_ioctl_update_queue_args *args) {
    pthread_mutex_lock(&lock);
    struct queue *queue = args->queue_id < MAX_QUEUES ? queues[args->queue_id] : NULL;
    if (queue) {
        STORE(&queue->paused, !args->queue_percentage);
        STORE(&queue->args.queue_priority, args->queue_priority);
    }
    pthread_mutex_unlock(&lock);
    return queue ? 0 : EINVAL;
}

int queue_destroy(u32 id) {
    pthread_mutex_lock(&lock);
    struct queue *queue = id < MAX_QUEUES ? queues[id] : NULL;
    int error = queue ? 0 : EINVAL;
    if (queue) {
        STORE(&queue->stop, true);
        idle_nudge();
        pthread_join(queue->thread, NULL);
        queues[id] = NULL;
        inspector_destroy(queue->inspector);
        free(queue);
    }
    pthread_mutex_unlock(&lock);
    return error;
}

EXPORT bool vgpu_drained(void) {
    bool drained = true;
    pthread_mutex_lock(&lock);
    for (u32 id = 0; id < MAX_QUEUES; id++) {
        const struct queue *queue = queues[id];
        if (queue)
            drained &= LOAD(&queue->finished) >= LOAD((u64 *)queue->args.write_pointer_address);
    }
    pthread_mutex_unlock(&lock);
    return drained;
}
