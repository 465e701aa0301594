/* The third step of a launch: puts a Task's waits and packets into a ring together, and records it.
 *
 * A Task enters a queue only if it has to wait for all that is in flight there anyway. So sharing
 * queues never makes one stream wait for another. The `shared` queue of uploads and downloads is
 * the exception: it takes any work that can start at once, as a copy is sure to end. */
#include "launch.h"

/* As `backends.base.POSITION`. */
#define LINK_POSITION UINT64_MAX

static Task **slot(const Queue *queue, uint64_t index) {
    return &queue->tasks[index & (queue->capacity - 1)];
}

/* The loop is woken only for the lowest wanted position, as each wake-up costs many launches. */
void watch(Queue *queue, uint64_t position) {
    if (position > queue->wanted_until) queue->wanted_until = position;
    if (position >= queue->wake_at || queue->dead) return;
    hs_wake_at(queue->ring, queue->wake_at = position);
}

/* A backend need not report the end of a Task that nobody could be waiting for. */
void update_observed(const Task *task) {
    const Queue *queue = (Queue *)task->queue;
    if (task->state != QUEUED || !queue || queue->dead || !task->returned) return;
    bool observed = task->future || task->wanted || task->awaited || present(task->listeners);
    hs_ring_observe(queue->ring, task->position, observed);
}

/* What stands between a Task and a queue. */
typedef struct {
    Queue *queue;
    bool may_wait;
    bool behind_tail; /* whether it must wait for the queue's last Task */
    int count;
    struct {
        Queue *queue;
        uint64_t position;
    } waits[MOST_QUEUES];
} Route;

/* Whether the device can see to it that `earlier` ends first. */
static bool can_follow(Route *route, Task *earlier) {
    if (!device_can_follow(earlier)) return false;
    if (earlier->state == FINISHED) return true;
    Queue *queue = route->queue, *other = (Queue *)earlier->queue;
    if (other == queue) {
        route->behind_tail |= earlier->position == queue->ring->written;
        return true;
    }
    if (hs_ring_completed(other->ring) >= earlier->position) return true;
    if (!route->may_wait || other->ring->wake_fd != queue->ring->wake_fd) return false;
    earlier->awaited = true;
    if (queue->awaited[other->index] >= earlier->position) return true;
    int index = 0;
    while (index < route->count && route->waits[index].queue != other)
        index++;
    if (index == route->count || route->waits[index].position < earlier->position) {
        route->waits[index].queue = other;
        route->waits[index].position = earlier->position;
    }
    route->count += index == route->count;
    return true;
}

static bool can_follow_all(Route *route, PyObject *list, bool needed) {
    for (Py_ssize_t index = present(list) ? Py_SIZE(list) : 0; index--;) {
        Task *earlier = (Task *)PyList_GetItem(list, index);
        if ((needed && present(earlier->failure)) || !can_follow(route, earlier)) return false;
    }
    return true;
}

/* The words that connect a kernel to this queue's RPC, if Python has made them. */
static PyObject *find_link(const Queue *queue, const Task *task) {
    if (present(task->link)) return task->link;
    PyObject *links = table_links(((Op *)task->op)->signature);
    return links ? PyDict_GetItem(links, (PyObject *)queue) : NULL;
}

static void write_link(hs_packet *packet, PyObject *link, uint64_t position) {
    for (Py_ssize_t index = 0; index < PyTuple_Size(link); index++) {
        PyObject *word = PyTuple_GetItem(link, index);
        uint64_t offset = PyLong_AsUnsignedLongLong(PyTuple_GetItem(word, 0));
        uint64_t value = PyLong_AsUnsignedLongLong(PyTuple_GetItem(word, 1));
        if (value == LINK_POSITION) value = position;
        if (offset + sizeof value <= packet->kernarg_size)
            memcpy((char *)packet->kernarg + offset, &value, sizeof value);
    }
}

/* Launches of one bound kernel share their arguments, so that none has to be written or flushed. */
static bool write_op(hs_ring *ring, Op *op, bool timed) {
    if (op->last_ring == ring && hs_can_share(ring, op->last_block))
        return hs_write_shared(ring, op->image, op->last_block, timed);
    uint64_t first = ring->written + 1;
    if (!hs_write(ring, op->image, op->size, op->alignment, timed)) return false;
    const hs_packet *packet = hs_ring_slot(ring, first);
    if (ring->written == first && HS_TYPE(packet->header) == HS_PACKET_DISPATCH && !op->rpc) {
        op->last_ring = ring;
        op->last_block = ring->slab_head - packet->kernarg_size;
    }
    return true;
}

static bool write_task(Route *route, Task *task) {
    Queue *queue = route->queue;
    hs_ring *ring = queue->ring;
    Op *op = (Op *)task->op;
    PyObject *link = op->rpc ? find_link(queue, task) : NULL;
    if (op->rpc && !link) return false;
    for (int index = 0; index < route->count; index++)
        if (!hs_write_wait(ring, route->waits[index].queue->ring, route->waits[index].position))
            return false;
    uint64_t first = ring->written + 1;
    if (!write_op(ring, op, task->timed)) return false;
    int flags = op->flags | (task->settles_on_host ? HS_MAY_WAIT : 0);
    for (uint64_t position = first; flags && position <= ring->written; position++)
        hs_ring_slot(ring, position)->flags |= flags;
    if (task->foreign_stream && !ring->borrow(ring, (void *)task->foreign_stream)) {
        op->last_ring = NULL;
        return hs_retract(ring), false;
    }
    task->first = first;
    task->position = ring->written;
    if (link) write_link(hs_ring_slot(ring, first), link, queue->rpc_until = first);
    for (int index = 0; index < route->count; index++)
        queue->awaited[route->waits[index].queue->index] = route->waits[index].position;
    if (route->count) queue->waits_until = first - 1;
    return true;
}

static void ring_doorbell(hs_ring *ring, const Task *task) {
    /* On AMD, starting a copy enters the vendor's library for microseconds. Other work keeps the
     * GIL, which a busy thread would not give back for milliseconds. */
    const hs_packet *packet = hs_ring_slot(ring, task->position);
    if (HS_TYPE(packet->header) != HS_PACKET_VENDOR || !ring->slow_to_publish ||
        !ring->slow_to_publish(ring, packet))
        return hs_publish(ring);
    PyThreadState *thread = PyEval_SaveThread();
    hs_publish(ring);
    PyEval_RestoreThread(thread);
}

/* 1 if it has started the Task, 0 if it did nothing, and -1 with an exception. `may_wait` lets it
 * put a wait for another queue into one that has none yet. */
int publish(Queue *self, Task *task, bool may_wait) {
    if (self->dead || task->state != WAITING || present(task->failure) || !present(task->op) ||
        ((Op *)task->op)->kind >= OP_FENCE)
        return 0;
    Route route;
    route.queue = self;
    route.may_wait = may_wait || self->waits_until > self->retired;
    route.behind_tail = self->shared;
    route.count = 0;
    if ((task->previous && !can_follow(&route, (Task *)task->previous)) ||
        !can_follow_all(&route, task->needs, true) ||
        !can_follow_all(&route, task->follows, false) || !(route.behind_tail || idle(self)) ||
        !write_task(&route, task))
        return 0;
    /* A collection could run finalizers, and so bytecode. */
    int collecting = PyGC_Disable();
    Task *replaced = NULL;
    *slot(self, self->tail++) = (Task *)Py_NewRef((PyObject *)task);
    task->queue = Py_NewRef((PyObject *)self);
    replace(&((Order *)task->order)->queue, self);
    bool recorded = task->accepted || accept_task(task, &replaced);
    recorded &= move(task, QUEUED);
    if (collecting) PyGC_Enable();
    update_observed(task);
    ring_doorbell(self->ring, task);
    if (task->wanted) watch(self, task->position);
    Py_CLEAR(task->previous);
    Py_CLEAR(task->follows);
    drop_replaced(replaced);
    return recorded ? 1 : -1;
}

static bool read_times(Queue *self, Task *task) {
    if (!task->timed || present(task->failure) || self->dead) return true;
    PyObject *times = PyObject_CallMethod((PyObject *)self, "read_times", "(O)", task);
    replace(&task->times, times);
    Py_XDECREF(times);
    return times;
}

static void watch_next(Queue *self) {
    if (self->wake_at > self->retired) return;
    self->wake_at = HS_NEVER;
    if (self->wanted_until <= self->retired) return;
    for (uint64_t index = self->head; index < self->tail; index++)
        if ((*slot(self, index))->wanted) return watch(self, (*slot(self, index))->position);
}

static bool retire(Queue *self, uint64_t completed) {
    bool sound = true;
    while (sound && self->head < self->tail && (*slot(self, self->head))->position <= completed) {
        Task *task = *slot(self, self->head);
        if (task->timed && !present(task->times) && !present(task->failure) && !self->dead) {
            /* Python ran meanwhile, so the head is looked at afresh. */
            Py_INCREF((PyObject *)task);
            sound = read_times(self, task);
            Py_DECREF(task);
            continue;
        }
        self->head++;
        self->retired = task->position;
        if (!self->dead) hs_release(self->ring, task->position);
        sound = move(task, present(task->session) ? ON_HOST : FINISHED);
        Py_DECREF(task);
    }
    watch_next(self);
    return sound;
}

/* Retires what has completed, once all that it asked of the host has been taken. */
bool reap(Queue *self) {
    if (self->dead || self->head == self->tail) return true;
    uint64_t completed = hs_ring_completed(self->ring);
    if (completed <= self->retired) return true;
    if (self->rpc_until > self->retired) {
        PyObject *taken = PyObject_CallMethod((PyObject *)self, "take_requests", "K", completed);
        if (!taken) return false;
        Py_DECREF(taken);
    }
    return retire(self, completed);
}

static PyObject *queue_reap(Queue *self, PyObject *Py_UNUSED(nothing)) {
    return reap(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *queue_retire_all(Queue *self, PyObject *Py_UNUSED(nothing)) {
    return retire(self, HS_NEVER) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *queue_completed(Queue *self, PyObject *Py_UNUSED(nothing)) {
    bool settled = self->dead || self->head == self->tail;
    return PyLong_FromUnsignedLongLong(settled ? self->retired : hs_ring_completed(self->ring));
}

static PyObject *queue_task_at(Queue *self, PyObject *position) {
    uint64_t wanted = PyLong_AsUnsignedLongLong(position), low = self->head, high = self->tail;
    if (PyErr_Occurred()) return NULL;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if ((*slot(self, middle))->position < wanted)
            low = middle + 1;
        else
            high = middle;
    }
    return Py_NewRef(low < self->tail ? (PyObject *)*slot(self, low) : Py_None);
}

static PyObject *queue_tasks(Queue *self, PyObject *Py_UNUSED(nothing)) {
    PyObject *tasks = PyList_New(0);
    for (uint64_t index = self->head; tasks && index < self->tail; index++)
        if (PyList_Append(tasks, (PyObject *)*slot(self, index))) Py_CLEAR(tasks);
    return tasks;
}

static PyObject *queue_last(Queue *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->head < self->tail ? (PyObject *)*slot(self, self->tail - 1) : Py_None);
}

static int queue_init(Queue *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "Kii", &address, &self->index, &self->priority)) return -1;
    if (self->ring || self->index < 0 || self->index >= MOST_QUEUES) {
        PyErr_SetString(PyExc_ValueError, "a queue is made once, with a small index");
        return -1;
    }
    self->shared = self->priority == OWN;
    self->ring = (hs_ring *)address;
    self->capacity = self->ring->capacity;
    self->wake_at = HS_NEVER;
    self->tasks = PyMem_Calloc(self->capacity, sizeof *self->tasks);
    return self->tasks || PyErr_NoMemory() ? 0 : -1;
}

static int queue_traverse(Queue *self, visitproc visit, void *arg) {
    for (uint64_t index = self->head; index < self->tail; index++)
        Py_VISIT(*slot(self, index));
    return visit_references(self, COUNT_REFERENCES(Queue), visit, arg);
}

static int queue_clear(PyObject *object) {
    Queue *self = (Queue *)object;
    self->dead = true;
    while (self->head < self->tail)
        Py_DECREF(*slot(self, self->head++));
    clear_references(self, COUNT_REFERENCES(Queue));
    return 0;
}

static void queue_dealloc(Queue *self) {
    Task **tasks = self->tasks;
    free_object(self, queue_clear);
    PyMem_Free(tasks);
}

static PyMemberDef members[] = {MEMBER(Queue, consumer, T_OBJECT_EX),
                                READ_ONLY(Queue, retired, T_ULONGLONG),
                                READ_ONLY(Queue, rpc_until, T_ULONGLONG),

                                READ_ONLY(Queue, priority, T_INT),

                                MEMBER(Queue, dead, T_BOOL),
                                {0}};
static PyMethodDef methods[] = {METHOD("reap", queue_reap, METH_NOARGS),
                                METHOD("retire_all", queue_retire_all, METH_NOARGS),
                                METHOD("completed", queue_completed, METH_NOARGS),

                                METHOD("task_at", queue_task_at, METH_O),
                                METHOD("tasks", queue_tasks, METH_NOARGS),
                                {0}};
static PyGetSetDef properties[] = {{"last", (getter)queue_last, NULL, NULL, NULL}, {0}};
static PyType_Slot slots[] = {COLLECTION_SLOTS(queue),
                              {Py_tp_new, PyType_GenericNew},
                              {Py_tp_init, queue_init},
                              {Py_tp_members, members},
                              {Py_tp_methods, methods},
                              {Py_tp_getset, properties},
                              {0}};

PyType_Spec queue_spec = {"hsastream.native._launch.Queue", sizeof(Queue), 0, TYPE_FLAGS, slots};
