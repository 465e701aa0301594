/* Chooses the queue for a Task. This is the one place that says whether work can start.
 *
 * A stream takes the queue of the work that it depends on, or an idle one of its priority. The
 * device's own copies and fills do the same, so that a request's upload, kernels and download share
 * one queue. With none to be had, they take the `shared` one. */
#include "launch.h"

static Py_ssize_t queue_count(const Queues *self) { return Py_SIZE(self->all); }

static Queue *queue_at(const Queues *self, Py_ssize_t index) {
    return (Queue *)PyList_GetItem(self->all, index);
}

static bool running(const Task *task) {
    const Queue *queue = (Queue *)task->queue;
    return task->state == QUEUED && !queue->dead && hs_ring_completed(queue->ring) < task->position;
}

/* Finds the latest of these that the device has yet to finish. False if only the host can tell
 * when one of them is over, or if it has failed to write what is needed. */
static bool find_latest(PyObject *list, bool needed, Task **latest) {
    for (Py_ssize_t index = present(list) ? Py_SIZE(list) : 0; index--;) {
        Task *earlier = (Task *)PyList_GetItem(list, index);
        if (!device_can_follow(earlier) || (needed && present(earlier->failure))) return false;
        if (running(earlier) && (!*latest || earlier->serial > (*latest)->serial))
            *latest = earlier;
    }
    return true;
}

/* Whether one more queue may wait for another, which might never end. That takes so many `spare`
 * queues, so that one is left for work that needs neither. */
static bool may_wait(const Queues *self, int priority, int spare) {
    int busy = 0, waiting = 0, limit = self->limits[priority];
    for (Py_ssize_t index = 0; index < queue_count(self); index++) {
        const Queue *queue = queue_at(self, index);
        if (queue->priority != priority || idle(queue)) continue;
        busy++;
        waiting += queue->waits_until > queue->retired;
    }
    return self->waits_on_device && limit - busy >= spare && waiting < limit / 2;
}

static Queue *find_idle(const Queues *self, int priority) {
    for (Py_ssize_t index = 0; index < queue_count(self); index++) {
        Queue *queue = queue_at(self, index);
        if (queue->priority == priority && idle(queue)) return queue;
    }
    return NULL;
}

/* With `thorough`, Python may run first: to clear the queue, or to connect the kernel's RPC. */
static int try_queue(Queue *queue, Task *task, bool wait, bool thorough) {
    if (thorough && !reap(queue)) return -1;
    if (thorough && present(task->op) && ((Op *)task->op)->rpc &&
        !call((PyObject *)queue, names.connect, (PyObject *)task))
        return -1;
    return publish(queue, task, wait);
}

static int try_idle(Queues *self, Task *task, int priority, bool wait, bool grow, bool thorough) {
    Queue *queue = find_idle(self, priority);
    if (!queue && grow) {
        PyObject *grown = PyObject_CallMethod((PyObject *)self, "grow", "i", priority);
        if (!grown) return -1;
        Py_DECREF(grown);
        queue = find_idle(self, priority);
    }
    return queue ? try_queue(queue, task, wait, thorough) : 0;
}

int start_task(Task *task, bool thorough) {
    Order *order = (Order *)task->order;
    Queues *self = (Queues *)order->queues;
    bool own = order->priority == OWN;
    int priority = own ? NORMAL : order->priority, started = 0;
    bool in_line = self->contended[priority] && !order->has_turn;
    Task *previous = (Task *)task->previous, *earlier = NULL;
    if ((in_line && !own) || (previous && !device_can_follow(previous)) ||
        !find_latest(task->follows, false, &earlier) || !find_latest(task->needs, true, &earlier))
        return 0;
    Queue *held = previous && previous->state == QUEUED ? (Queue *)previous->queue : NULL;
    if (held && in_line && !held->shared) return 0;
    bool waits = earlier, follows = previous && running(previous);
    if (task->alone && (waits || follows)) return 0;
    if (earlier) {
        Queue *queue = (Queue *)earlier->queue;
        bool suits = own || queue->priority == priority;
        if (suits && !queue->shared && ((Order *)earlier->order)->queues == order->queues)
            started = try_queue(queue, task, false, thorough);
    }
    if (!started && held) {
        bool at_tail = previous->position == held->ring->written;
        bool wait = waits && !held->shared && may_wait(self, priority, 1);
        started = try_queue(held, task, wait, thorough);
        if (at_tail && (follows || !thorough)) return started; /* no other queue would be better */
    }
    waits |= follows;
    if (!started && !in_line && (!waits || may_wait(self, priority, 2)))
        started = try_idle(self, task, priority, waits, thorough && !own, thorough);
    return started || !own ? started : try_queue(queue_at(self, 0), task, false, thorough);
}

static PyObject *queues_start(Queues *Py_UNUSED(self), PyObject *task) {
    int started = expect_type(task, TaskType) ? start_task((Task *)task, true) : -1;
    return started < 0 ? NULL : PyBool_FromLong(started);
}

static bool read_priority(PyObject *number, int *priority) {
    *priority = PyLong_AsLong(number);
    if (*priority >= LOW && *priority <= HIGH) return true;
    PyErr_Format(PyExc_ValueError, "%R is no priority", number);
    return false;
}

static PyObject *queues_has_idle(Queues *self, PyObject *number) {
    int priority;
    return read_priority(number, &priority) ? PyBool_FromLong(!!find_idle(self, priority)) : NULL;
}

/* Takes the priority, its limit, and whether streams are in line for its queues. */
static PyObject *queues_set_level(Queues *self, PyObject *const *args, Py_ssize_t count) {
    int priority;
    if (!expect_count(count, 3) || !read_priority(args[0], &priority)) return NULL;
    self->limits[priority] = PyLong_AsLong(args[1]);
    self->contended[priority] = args[2] == Py_True;
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *queues_reap_all(Queues *self, PyObject *Py_UNUSED(nothing)) {
    PyObject *unusual = PyList_New(0);
    for (Py_ssize_t index = 0; unusual && index < queue_count(self); index++) {
        Queue *queue = queue_at(self, index);
        if (!reap(queue)) Py_CLEAR(unusual);
        bool held_up = !queue->dead && (queue->ring->halted || queue->ring->stopped);
        if (unusual && (held_up || queue->rpc_until > queue->retired) &&
            PyList_Append(unusual, (PyObject *)queue))
            Py_CLEAR(unusual);
    }
    return unusual;
}

DEFINE_COLLECTION(queues, Queues)
DEFINE_DEALLOC(queues)

static PyMemberDef members[] = {MEMBER(Queues, all, T_OBJECT_EX),
                                MEMBER(Queues, due, T_OBJECT_EX),
                                MEMBER(Queues, task_type, T_OBJECT_EX),
                                MEMBER(Queues, backlog_type, T_OBJECT_EX),
                                MEMBER(Queues, exposed, T_OBJECT_EX),
                                MEMBER(Queues, thread, T_ULONGLONG),
                                MEMBER(Queues, pending_limit, T_PYSSIZET),
                                MEMBER(Queues, direct, T_BOOL),
                                MEMBER(Queues, waits_on_device, T_BOOL),
                                MEMBER(Queues, shares_streams, T_BOOL),
                                MEMBER(Queues, borrowing_limit, T_PYSSIZET),
                                {0}};
static PyMethodDef methods[] = {METHOD("start", queues_start, METH_O),
                                METHOD("has_idle", queues_has_idle, METH_O),
                                METHOD("set_level", queues_set_level, METH_FASTCALL),
                                METHOD("reap_all", queues_reap_all, METH_NOARGS),
                                {0}};
static PyType_Slot slots[] = {COLLECTION_SLOTS(queues),
                              {Py_tp_new, PyType_GenericNew},
                              {Py_tp_members, members},
                              {Py_tp_methods, methods},
                              {0}};

PyType_Spec queues_spec = {"hsastream.native._launch.Queues", sizeof(Queues), 0, TYPE_FLAGS, slots};
