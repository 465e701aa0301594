/* A device and its queues: one thread for each ring, which runs the packets in order.
 *
 * The event loop publishes by storing `published`; the queue's thread answers by storing
 * `completed`. The ring bounds what is outstanding, so a queue is never full. */
#include "core/mailbox.h"
#include "crew.h"
#include "detector.h"
#include "transfer.h"
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#define LOW_NICENESS 10 /* added to the process's */
#define PRIORITIES (HS_CPU_HIGH + 1)

struct hs_cpu_queue {
    hs_cpu_device *device;
    hs_ring *ring;
    hs_cpu_priority priority;
    hs_cpu_queue *next;
    uint64_t (*times)[2]; /* by slot */
    hs_mailbox *_Atomic mailbox;

    /* Apart, so that the producer's look at `asleep` hits its cache while the queue is busy. */
    HS_OWN_LINE _Atomic uint64_t published;
    HS_OWN_LINE _Atomic uint32_t asleep;
    HS_OWN_LINE _Atomic int64_t completed;

    /* `events` moves once `wanted` has completed, when the ring may go on, and on closing. */
    HS_OWN_LINE _Atomic uint64_t wanted;
    _Atomic uint32_t events;

    HS_OWN_LINE hs_worker worker;
    char reason[HS_REASON_SIZE];
    bool interrupted;
    /* The running launch, which stays in place while another thread visits it. */
    hs_job *_Atomic job;
    _Atomic uint32_t visitors;
};

struct hs_cpu_device {
    hs_pool pool;
    hs_crew crews[PRIORITIES]; /* a thread inherits the niceness of the queue that starts it */
    /* Guards `queues`, and keeps writes to the wake descriptor from crossing with a close. */
    pthread_mutex_t lock;
    hs_cpu_queue *queues;
    _Atomic uint32_t running; /* how many of their threads have yet to end */
};

static bool stopping(const hs_cpu_queue *queue) { return queue->device->pool.stopping; }

static void rouse(hs_cpu_queue *queue) {
    if (atomic_exchange(&queue->asleep, 0)) hs_futex_wake(&queue->asleep, 1);
}

static void announce(hs_cpu_queue *queue) {
    queue->events++;
    hs_futex_wake(&queue->events, INT_MAX);
}

/* No fence, which would stall the producer on every line that the consumer has read. So this can
 * miss a consumer that is just falling asleep, and await_packets makes up for that. */
static void publish(hs_ring *ring, uint64_t first, uint64_t last) {
    (void)first;
    hs_cpu_queue *queue = ring->consumer;
    atomic_store_explicit(&queue->published, last, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&queue->asleep, memory_order_relaxed)) rouse(queue);
}

static void await_packets(hs_cpu_queue *queue, uint64_t completed) {
    for (hs_patience patience = {0}; hs_keep_spinning(&patience);)
        if (queue->published > completed) return;
    /* A store that crossed with ours all but always shows after the yield, and surely after the
     * first sleep, which is bounded for that reason. */
    const struct timespec *timeout = &(struct timespec){.tv_nsec = 2000000};
    queue->asleep = 1;
    sched_yield();
    for (; queue->asleep && queue->published == completed && !stopping(queue); timeout = NULL)
        hs_futex_wait(&queue->asleep, 1, timeout);
    queue->asleep = 0;
}

static void await_queue(hs_cpu_queue *queue, hs_cpu_queue *other, uint64_t position) {
    for (hs_patience patience = {0}; hs_keep_spinning(&patience);)
        if ((uint64_t)other->completed >= position) return;
    for (;;) {
        uint32_t seen = other->events;
        uint64_t wanted = other->wanted;
        if (position < wanted && !atomic_compare_exchange_weak(&other->wanted, &wanted, position))
            continue;
        if ((uint64_t)other->completed >= position || stopping(queue)) return;
        hs_futex_wait(&other->events, seen, NULL);
    }
}

static void notify(hs_cpu_queue *queue) {
    if (!hs_mailbox_due(queue->mailbox)) return;
    pthread_mutex_lock(&queue->device->lock);
    if (!stopping(queue)) eventfd_write(queue->ring->wake_fd, 1);
    pthread_mutex_unlock(&queue->device->lock);
}

/* The detector has no locks, so in a checked launch only one thread runs at a time. */
static bool run_groups(hs_cpu_device *device, hs_job *job, const hs_packet *packet) {
    if (packet->reserved & HS_CPU_COOPERATIVE)
        return hs_crew_run(&device->crews[job->priority], job);
    if (job->work.detector) return hs_pool_run_alone(&device->pool, job);
    return hs_pool_run(&device->pool, job);
}

static bool run_job(hs_cpu_queue *queue, hs_job *job, const hs_packet *packet) {
    atomic_store_explicit(&queue->job, job, memory_order_release);
    bool succeeded = run_groups(queue->device, job, packet);
    queue->job = NULL;
    while (queue->visitors)
        sched_yield();
    queue->interrupted = !succeeded && job->interrupted;
    return succeeded;
}

void hs_cpu_interrupt(hs_cpu_queue *queue, uint64_t first, uint64_t last) {
    queue->visitors++;
    hs_job *job = queue->job;
    if (job && first <= job->work.position && job->work.position <= last) {
        if (hs_job_fail(job, "it was interrupted")) job->interrupted = true;
        hs_pool_interrupt(&queue->device->pool, job);
        hs_crew_interrupt(&queue->device->crews[job->priority]);
    }
    queue->visitors--;
}

static bool run_checked(hs_cpu_queue *queue, hs_job *job, const hs_packet *packet) {
    job->work.detector = hs_detector_open(packet, &job->work, job->groups);
    if (!job->work.detector) {
        strcpy(queue->reason, "no memory to check the launch");
        return false;
    }
    job->work.calls = &hs_detector_entries;
    bool succeeded = run_job(queue, job, packet);
    return hs_detector_close(job->work.detector) && succeeded;
}

static bool dispatch(hs_cpu_queue *queue, const hs_packet *packet) {
    hs_job job = {.kernel = (hs_cpu_kernel *)packet->kernel_object,
                  .work.kernarg = packet->kernarg,
                  .work.mailbox = queue->mailbox,
                  .work.position = (uint64_t)queue->completed + 1,
                  .work.queue = queue,
                  .work.notify = notify,
                  .groups = 1,
                  .priority = queue->priority,
                  .reason = queue->reason,
                  .owner = &queue->worker};
    for (int axis = 0; axis < 3; axis++) {
        job.work.block[axis] = packet->group_size[axis];
        job.work.items[axis] = packet->grid_size[axis];
        job.work.groups[axis] = (packet->grid_size[axis] - 1) / packet->group_size[axis] + 1;
        job.groups *= job.work.groups[axis];
    }
    if (packet->completion_signal) return run_checked(queue, &job, packet);
    return run_job(queue, &job, packet);
}

static bool transfer(hs_cpu_queue *queue, const hs_packet *packet) {
    hs_job job = {.kernel = packet->setup == HS_COPY ? &hs_copy_kernel : &hs_fill_kernel,
                  .work.kernarg = (const char *)packet,
                  .groups = hs_transfer_pieces(packet),
                  .priority = queue->priority,
                  .reason = queue->reason,
                  .owner = &queue->worker};
    return hs_pool_run(&queue->device->pool, &job);
}

static bool execute(hs_cpu_queue *queue, const hs_packet *packet) {
    int type = HS_TYPE(packet->header);
    if (type == HS_PACKET_DISPATCH) return dispatch(queue, packet);
    if (type == HS_PACKET_BARRIER_AND) return true;
    if (type == HS_PACKET_VENDOR && (packet->setup == HS_COPY || packet->setup == HS_FILL))
        return transfer(queue, packet);
    if (type == HS_PACKET_VENDOR && packet->setup == HS_WAIT) {
        await_queue(queue, packet->wait.ring->consumer, packet->wait.position);
        return true;
    }
    strcpy(queue->reason, "a packet of an unknown type");
    return false;
}

static void complete(hs_cpu_queue *queue, uint64_t position) {
    queue->completed = (int64_t)position;
    if (queue->wanted <= position) {
        queue->wanted = HS_NEVER;
        announce(queue);
    }
    if (queue->ring->wake_at > position) return;
    pthread_mutex_lock(&queue->device->lock);
    if (!stopping(queue)) hs_ring_notify(queue->ring, position);
    pthread_mutex_unlock(&queue->device->lock);
}

static void await_producer(hs_cpu_queue *queue) {
    const hs_ring *ring = queue->ring;
    for (uint32_t seen = queue->events; !stopping(queue) && (ring->halted || ring->stopped);
         seen = queue->events)
        hs_futex_wait(&queue->events, seen, NULL);
}

static void halt(hs_cpu_queue *queue) {
    pthread_mutex_lock(&queue->device->lock);
    if (!stopping(queue)) hs_ring_halt(queue->ring);
    pthread_mutex_unlock(&queue->device->lock);
    await_producer(queue);
}

static void stop_before(hs_cpu_queue *queue, uint64_t position) {
    pthread_mutex_lock(&queue->device->lock);
    if (!stopping(queue)) hs_ring_stop(queue->ring, position);
    pthread_mutex_unlock(&queue->device->lock);
    await_producer(queue);
}

static void resume(hs_ring *ring) { announce(ring->consumer); }

static uint64_t *times_of(hs_cpu_queue *queue, uint64_t position) {
    return queue->times[position & (queue->ring->capacity - 1)];
}

static bool run_packet(hs_cpu_queue *queue, uint64_t position) {
    const hs_packet *packet = hs_ring_slot(queue->ring, position);
    if (!(packet->flags & HS_TIMED)) return execute(queue, packet);
    uint64_t *times = times_of(queue, position);
    times[0] = hs_nanoseconds();
    bool succeeded = execute(queue, packet);
    times[1] = hs_nanoseconds();
    return succeeded;
}

/* On Linux each thread has a niceness of its own. Lowering it takes a privilege, so a high queue's
 * stays as it is. */
static void give_way(void) {
    id_t thread = (id_t)syscall(SYS_gettid);
    setpriority(PRIO_PROCESS, thread, getpriority(PRIO_PROCESS, thread) + LOW_NICENESS);
}

static void *queue_main(void *argument) {
    hs_cpu_queue *queue = argument;
    if (queue->priority == HS_CPU_LOW) give_way();
    uint64_t completed = 0, published = 0;
    while (!stopping(queue)) {
        if (completed == published && (published = queue->published) == completed)
            await_packets(queue, completed);
        else if (hs_ring_recalls(queue->ring, completed + 1))
            stop_before(queue, completed + 1);
        else if (!run_packet(queue, completed + 1))
            halt(queue);
        else if (!stopping(queue)) /* or else the packet may have been cut short */
            complete(queue, ++completed);
    }
    queue->device->running--;
    return NULL;
}

hs_cpu_device *hs_cpu_open(uint32_t cores) {
    hs_cpu_device *device = aligned_alloc(64, sizeof *device);
    if (!device) return NULL;
    *device = (hs_cpu_device){.lock = PTHREAD_MUTEX_INITIALIZER};
    hs_pool_init(&device->pool, cores);
    for (int i = 0; i < PRIORITIES; i++)
        hs_crew_init(&device->crews[i]);
    hs_handlers_hold();
    return device;
}

static void free_queue(hs_cpu_queue *queue) {
    free(queue->times);
    free(queue);
}

hs_cpu_queue *hs_cpu_consume(hs_cpu_device *device, uint64_t ring_address,
                             hs_cpu_priority priority) {
    if (priority == HS_CPU_LOW) hs_pool_start(&device->pool);
    hs_ring *ring = (hs_ring *)ring_address;
    hs_cpu_queue *queue = aligned_alloc(64, sizeof *queue);
    if (!queue) return NULL;
    *queue =
        (hs_cpu_queue){.device = device, .ring = ring, .priority = priority, .wanted = HS_NEVER};
    queue->times = calloc(ring->capacity, sizeof *queue->times);
    int error = queue->times ? hs_worker_start(&queue->worker, queue_main, queue) : ENOMEM;
    if (error) {
        free_queue(queue);
        errno = error;
        return NULL;
    }
    ring->consumer = queue;
    ring->publish = publish;
    ring->resume = resume;
    ring->counter = &queue->completed;
    ring->origin = 0;
    ring->step = 1;
    pthread_mutex_lock(&device->lock);
    device->running++;
    queue->next = device->queues;
    device->queues = queue;
    pthread_mutex_unlock(&device->lock);
    return queue;
}

void hs_cpu_stop(hs_cpu_device *device) {
    pthread_mutex_lock(&device->lock);
    hs_pool_stop(&device->pool);
    pthread_mutex_unlock(&device->lock);
    for (int i = 0; i < PRIORITIES; i++)
        hs_crew_stop(&device->crews[i]);
    for (hs_cpu_queue *queue = device->queues; queue; queue = queue->next) {
        rouse(queue);
        announce(queue);
    }
}

bool hs_cpu_end_kernels(hs_cpu_device *device) {
    uint64_t deadline = hs_nanoseconds() + 2 * HS_GRACE_NANOSECONDS;
    while (device->running && hs_nanoseconds() < deadline) {
        for (hs_cpu_queue *queue = device->queues; queue; queue = queue->next)
            hs_cpu_interrupt(queue, 0, HS_NEVER);
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    return !device->running;
}

void hs_cpu_close(hs_cpu_device *device) {
    hs_cpu_stop(device);
    /* A queue that waits reads another's state, so all end before any is freed. */
    for (hs_cpu_queue *queue = device->queues; queue; queue = queue->next)
        hs_worker_join(&queue->worker);
    hs_pool_join(&device->pool);
    for (int i = 0; i < PRIORITIES; i++)
        hs_crew_join(&device->crews[i]);
    for (hs_cpu_queue *queue = device->queues, *next; queue; queue = next) {
        next = queue->next;
        free_queue(queue);
    }
    pthread_mutex_destroy(&device->lock);
    free(device);
    hs_handlers_release();
}

const uint64_t *hs_cpu_times(hs_cpu_queue *queue, uint64_t position) {
    return times_of(queue, position);
}

const char *hs_cpu_fault(hs_cpu_queue *queue) { return queue->reason; }

bool hs_cpu_interrupted(hs_cpu_queue *queue) { return queue->interrupted; }

void hs_cpu_set_mailbox(hs_cpu_queue *queue, uint64_t mailbox) {
    queue->mailbox = (hs_mailbox *)mailbox;
}

void hs_cpu_restart(hs_cpu_queue *queue) {
    queue->interrupted = false;
    queue->ring->halted = false;
    announce(queue);
}
