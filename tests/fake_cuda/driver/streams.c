/* A stream is a queue of ops and a thread that runs them. The thread is a worker of the cpu
 * backend's, which gives kernels their fibers and survives their faults. */
#include "core/ring.h"
#include "cpu/worker.h"
#include "fake.h"

enum { NON_BLOCKING = 1, LEGACY = 1, HIGHEST_PRIORITY = -5, LOOK_NS = 500000 };
enum { NOT_CAPTURING, CAPTURING, CAPTURE_INVALIDATED }; /* CUstreamCaptureStatus */

struct stream {
    unsigned long long number;
    stream *next;
    op *first, *last; /* the first stays here while it runs */
    pthread_cond_t news;
    bool started, destroyed;
    int device, priority, capture_status;
    graph *capture;
    hs_worker worker;
};

static stream legacy = {.news = PTHREAD_COND_INITIALIZER}, *streams = &legacy;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER; /* an op has ended, on any stream */

static int find(stream **handle) {
    if ((uintptr_t)*handle <= LEGACY) *handle = &legacy;
    for (stream *each = streams; each; each = each->next)
        if (each == *handle && !each->destroyed) return 0;
    return INVALID_HANDLE;
}

/* For a call that a capture cannot hold, and that spoils it. */
static int find_uncaptured(stream **handle) {
    TRY(find(handle));
    if (!(*handle)->capture) return 0;
    (*handle)->capture_status = CAPTURE_INVALIDATED;
    return STREAM_CAPTURE_UNSUPPORTED;
}

static void no_interrupt(hs_cpu_queue *queue) { (void)queue; }

static int run_kernel(hs_worker *worker, const op *op) {
    const hs_cpu_kernel *kernel = op->function->kernel;
    _Alignas(256) char arguments[MOST_ARGUMENT_BYTES];
    hs_cpu_work work = {.kernarg = memcpy(arguments, op->arguments, op->size),
                        .notify = no_interrupt};
    uint64_t groups = 1, items = 1;
    for (int axis = 0; axis < 3; axis++) {
        items *= work.block[axis] = op->block[axis];
        groups *= work.groups[axis] = op->groups[axis];
        work.items[axis] = op->block[axis] * op->groups[axis];
    }
    if (kernel->rpc) {
        memcpy(&work.mailbox, arguments + op->size - 16, 8);
        memcpy(&work.position, arguments + op->size - 8, 8);
    }
    if (kernel->uses_fibers && !hs_worker_reserve(worker, items, true)) return OUT_OF_MEMORY;
    if (hs_worker_run(worker, kernel, kernel, work, 0, groups)) return 0;
    return worker->signal == SIGSEGV || worker->signal == SIGBUS ? ILLEGAL_ADDRESS : LAUNCH_FAILED;
}

static void set(const op *op) {
    if (op->width == 1) memset((void *)op->target, op->value, op->size);
    for (size_t i = 0; op->width == 2 && i < op->size; i++)
        ((uint16_t *)op->target)[i] = op->value;
    for (size_t i = 0; op->width == 4 && i < op->size; i++)
        ((uint32_t *)op->target)[i] = op->value;
}

/* The host may store the word, and tells nobody. */
static void wait_for_value(const op *op) {
    _Atomic uint64_t *word = (void *)op->target;
    while (!sticky && (int64_t)(atomic_load(word) - op->value) < 0) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += (until.tv_nsec + LOOK_NS) / 1000000000;
        until.tv_nsec = (until.tv_nsec + LOOK_NS) % 1000000000;
        pthread_cond_timedwait(&progress, &lock, &until);
    }
}

static void run(stream *self, const op *op) {
    int status = 0;
    if (op->crosses && !cross_link(op->size)) return;
    switch (op->kind) {
    case WRITE_VALUE: atomic_store((_Atomic uint64_t *)op->target, op->value); break;
    case WAIT_VALUE: wait_for_value(op); break;
    case REACH: op->point->reached_at = hs_nanoseconds(); break;
    case WAIT_POINT: wait_for_point(op->point); break;
    case KERNEL:
    case COPY:
    case SET:
        pthread_mutex_unlock(&lock);
        if (op->kind == KERNEL) status = run_kernel(&self->worker, op);
        if (op->kind == COPY) memmove((void *)op->target, (void *)op->source, op->size);
        if (op->kind == SET) set(op);
        pthread_mutex_lock(&lock);
    }
    if (!sticky) sticky = status;
}

static void *serve(void *argument) {
    stream *self = argument;
    pthread_setname_np(pthread_self(), "fake-cuda");
    pthread_mutex_lock(&lock);
    while (self->first || !self->destroyed) {
        op *op = self->first;
        if (!op) {
            pthread_cond_wait(&self->news, &lock);
            continue;
        }
        if (!sticky) run(self, op);
        self->first = op->next;
        drop_point(op->point);
        free(op);
        pthread_cond_broadcast(&progress);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void enqueue(stream *self, op *op) {
    if (!self->started) {
        hs_handlers_hold();
        if (hs_worker_start(&self->worker, serve, self)) abort();
        self->started = true;
    }
    if (op->point) op->point->holders++;
    op->next = NULL;
    *(self->first ? &self->last->next : &self->first) = op;
    self->last = op;
    pthread_cond_signal(&self->news);
}

int submit(stream *handle, op *op) {
    int status = find(&handle);
    if (!status && handle->capture_status == CAPTURE_INVALIDATED)
        status = STREAM_CAPTURE_INVALIDATED;
    if (status)
        free(op);
    else if (handle->capture)
        append_node(handle->capture, op);
    else
        enqueue(handle, op);
    return status;
}

static point *end_of(stream *self) {
    point *end = allocate(sizeof *end);
    end->holders = 1;
    if (self->first)
        enqueue(self, new_op((op){.kind = REACH, .point = end}));
    else
        end->reached_at = hs_nanoseconds();
    return end;
}

int mark_point(stream *handle, point **held) {
    TRY(find_uncaptured(&handle));
    drop_point(*held);
    *held = end_of(handle);
    return 0;
}

int follow_point(stream *handle, point *point) {
    TRY(find_uncaptured(&handle));
    if (point && !point->reached_at)
        enqueue(handle, new_op((op){.kind = WAIT_POINT, .point = point}));
    return 0;
}

void drop_point(point *point) {
    if (point && !--point->holders) free(point);
}

int wait_for_point(point *point) {
    point->holders++;
    while (!sticky && !point->reached_at)
        pthread_cond_wait(&progress, &lock);
    drop_point(point);
    return sticky;
}

int wait_for_stream(stream *handle) {
    point *end = NULL;
    TRY(mark_point(handle, &end));
    wait_for_point(end);
    drop_point(end);
    return sticky;
}

int wait_for_device(void) {
    size_t count = 0;
    for (stream *each = streams; each; each = each->next)
        count++;
    point *ends[count], **end = ends;
    for (stream *each = streams; each; each = each->next)
        if (each == &legacy || each->device == current_device()) *end++ = end_of(each);
    while (end-- > ends) {
        wait_for_point(*end);
        drop_point(*end);
    }
    return sticky;
}

static int create(stream **handle, unsigned flags, int priority) {
    if (flags != NON_BLOCKING) return NOT_SUPPORTED;
    stream *made = *handle = allocate(sizeof *made);
    pthread_cond_init(&made->news, NULL);
    made->priority = priority > 0 ? 0 : priority < HIGHEST_PRIORITY ? HIGHEST_PRIORITY : priority;
    made->device = current_device();
    made->next = streams;
    streams = made;
    return 0;
}

API cuStreamCreate(stream **handle, unsigned flags) {
    CALL(CURRENT);
    return create(handle, flags, 0);
}

API cuStreamCreateWithPriority(stream **handle, unsigned flags, int priority) {
    CALL(CURRENT);
    return create(handle, flags, priority);
}

API cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    CALL(CURRENT);
    *least = 0, *greatest = HIGHEST_PRIORITY;
    return 0;
}

API cuStreamGetPriority(stream *handle, int *priority) {
    CALL(SOUND);
    TRY(find(&handle));
    *priority = handle->priority;
    return 0;
}

/* Frees one destroyed stream whose work is over, if there is one. */
static bool bury(void) {
    stream **place = &streams;
    while (*place && (!(*place)->destroyed || (*place)->first))
        place = &(*place)->next;
    stream *dead = *place;
    if (!dead) return false;
    *place = dead->next;
    if (dead->started) {
        pthread_mutex_unlock(&lock);
        hs_worker_join(&dead->worker);
        hs_handlers_release();
        pthread_mutex_lock(&lock);
    }
    pthread_cond_destroy(&dead->news);
    free(dead);
    return true;
}

API cuStreamDestroy_v2(stream *handle) {
    CALL(SOUND);
    TRY(find_uncaptured(&handle));
    if (handle == &legacy) return INVALID_HANDLE;
    handle->destroyed = true;
    pthread_cond_signal(&handle->news);
    while (bury()) {
    }
    return 0;
}

API cuStreamQuery(stream *handle) {
    CALL(SOUND);
    TRY(find_uncaptured(&handle));
    return handle->first ? NOT_READY : 0;
}

API cuStreamSynchronize(stream *handle) {
    CALL(SOUND);
    return wait_for_stream(handle);
}

API cuStreamBeginCapture_v2(stream *handle, int mode) {
    CALL(SOUND);
    (void)mode;
    TRY(find(&handle));
    if (handle == &legacy) return STREAM_CAPTURE_UNSUPPORTED;
    if (handle->capture) return ILLEGAL_STATE;
    handle->capture = new_graph();
    handle->capture_status = CAPTURING;
    return 0;
}

API cuStreamIsCapturing(stream *handle, int *status) {
    CALL(SOUND);
    TRY(find(&handle));
    *status = handle->capture_status;
    return 0;
}

API cuStreamGetId(stream *handle, unsigned long long *number) {
    static unsigned long long latest;
    CALL(SOUND);
    TRY(find(&handle));
    if (!handle->number) handle->number = ++latest;
    *number = handle->number;
    return 0;
}

API cuStreamEndCapture(stream *handle, graph **made) {
    CALL(SOUND);
    TRY(find(&handle));
    if (!handle->capture) return ILLEGAL_STATE;
    bool spoiled = handle->capture_status == CAPTURE_INVALIDATED;
    if (spoiled) free_graph(handle->capture);
    *made = spoiled ? NULL : handle->capture;
    handle->capture = NULL;
    handle->capture_status = NOT_CAPTURING;
    return spoiled ? STREAM_CAPTURE_INVALIDATED : 0;
}
