/* An Order is the sequence of a stream's Tasks, and the one way in for all work. */
#include "launch.h"

DEFINE_COLLECTION(order, Order)
DEFINE_DEALLOC(order)

/* Takes the engine, and optionally the priority. */
static int order_init(Order *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *engine = PyTuple_GetItem(args, 0);
    PyObject *queues = engine ? PyObject_GetAttr(engine, names.queues) : NULL;
    if (!queues) return -1;
    self->priority = Py_SIZE(args) > 1 ? PyLong_AsLong(PyTuple_GetItem(args, 1)) & OWN : OWN;
    bool valid = !PyErr_Occurred() && expect_type(queues, QueuesType);
    if (valid) replace(&self->queues, queues);
    Py_DECREF(queues);
    replace(&self->engine, engine);
    replace(&self->backlog, names.empty_tuple); /* most Orders never need one */
    self->open = true;
    return valid ? 0 : -1;
}

/* What `submit` takes, in its order. Each that is left out is None. */
enum { OP, NEEDS, COUNTER, UNLIMITED, SUBMIT_ARGUMENTS };

/* Whether there is nothing to check, and nothing special to do. */
bool admits(const Order *self, const Op *op) {
    const Queues *queues = (Queues *)self->queues;
    return self->open && self->pending < queues->pending_limit && op->engine == self->engine &&
           op->kind <= OP_FENCE && queues->direct && queues->thread == (uint64_t)pthread_self() &&
           !(op->hides && !op->listed && PyDict_Size(queues->exposed));
}

static bool add_needs(Task *task, PyObject *needs) {
    for (Py_ssize_t index = 0; needs != Py_None && index < PyList_Size(needs); index++) {
        PyObject *need = PyList_GetItem(needs, index);
        if (!expect_type(need, TaskType) || !add_dependency(task, (Task *)need, true)) return false;
    }
    return !PyErr_Occurred();
}

static Task *plan(Order *self, PyObject *const *args) {
    static uint64_t serial;
    const Queues *queues = (Queues *)self->queues;
    Task *task = (Task *)new_object((PyTypeObject *)queues->task_type);
    if (!task) return NULL;
    const Op *op = (Op *)args[OP];
    task->serial = ++serial;
    task->order = Py_NewRef((PyObject *)self);
    task->op = Py_NewRef(args[OP]);
    task->due = Py_XNewRef(queues->due);
    task->previous = Py_XNewRef(self->last);
    task->timed = self->timed || self->traced;
    /* What the host can fail, or must hear out first, holds back all that comes after it. */
    task->settles_on_host =
        op->kind == OP_FENCE || (op->rpc && (op->rpc != RPC_PRINTS || self->hooked));
    task->wanted = task->settles_on_host;
    task->alone = op->borrows && !queues->shares_streams;
    if (!find_hazards(task) || !add_needs(task, args[NEEDS])) Py_CLEAR(task);
    return task;
}

/* Takes the Op, and a list of Tasks that it needs or None. */
static PyObject *order_plan(Order *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 2) || !expect_type(args[OP], OpType)) return NULL;
    int collecting = PyGC_Disable();
    Task *task = plan(self, args);
    if (collecting) PyGC_Enable();
    return (PyObject *)task;
}

static bool hold(Order *self, Task *task) {
    if (self->backlog == names.empty_tuple) {
        PyObject *backlog = PyObject_CallNoArgs(((Queues *)self->queues)->backlog_type);
        if (!backlog) return false;
        replace(&self->backlog, backlog);
        Py_DECREF(backlog);
    }
    Task *replaced = NULL;
    bool held = call(self->backlog, names.append, (PyObject *)task) && accept_task(task, &replaced);
    if (held && present(self->failure)) held = fail_task(task, self->failure);
    drop_replaced(replaced);
    return held;
}

static PyObject *order_hold(Order *self, PyObject *task) {
    return expect_type(task, TaskType) && hold(self, (Task *)task) ? Py_NewRef(Py_None) : NULL;
}

static __thread bool planning;

static bool interrupts_planning(void) {
    if (planning)
        PyErr_SetString(PyExc_RuntimeError, "work cannot be queued from a signal handler or a "
                                            "finalizer that has interrupted another launch");
    return planning;
}

/* Nothing else may be submitted between planning a Task and accepting it. So no collection runs
 * finalizers meanwhile, and a signal handler that interrupts the parts in Python is refused. */
static Task *plan_and_accept(Order *self, PyObject *const *args, bool direct) {
    if (interrupts_planning()) return NULL;
    int collecting = PyGC_Disable();
    planning = true;
    Task *task = plan(self, args);
    bool counted =
        task && (args[COUNTER] == Py_None || call(args[COUNTER], names.count, (PyObject *)task));
    int started = !counted ? -1 : direct ? start_task(task, false) : 0;
    if (started < 0 || (!started && !hold(self, task))) Py_CLEAR(task);
    planning = false;
    if (collecting) PyGC_Enable();
    return task;
}

/* Whatever interrupts this, the backlog is looked at again. */
static bool announce_held(Order *self, Task *task) {
    if (call((PyObject *)self, names.held, (PyObject *)task)) return true;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallMethod((PyObject *)self, "wake", NULL));
    PyErr_Restore(type, value, traceback);
    return false;
}

PyObject *order_submit(Order *self, PyObject *const *given, Py_ssize_t count) {
    PyObject *args[SUBMIT_ARGUMENTS];
    for (Py_ssize_t index = 0; index < SUBMIT_ARGUMENTS; index++)
        args[index] = index < count ? given[index] : Py_None;
    if (!expect_type(args[OP], OpType) || !expect_type(self->queues, QueuesType)) return NULL;
    /* Tensors are checked as their work leaves the backlog. */
    bool direct = admits(self, (Op *)args[OP]) && !((Op *)args[OP])->borrows;
    if (!direct) {
        PyObject *last_part = PyObject_CallMethodObjArgs((PyObject *)self, names.screen, args[0],
                                                         args[1], args[2], args[3], NULL);
        if (last_part != Py_None) return last_part;
        Py_DECREF(last_part);
    }
    Task *task = plan_and_accept(self, args, direct);
    if (!task) return NULL;
    /* Behind other work in the backlog, it has nothing to announce. */
    bool behind = direct && task->previous && ((Task *)task->previous)->state == WAITING;
    if (task->state == WAITING && !behind && !announce_held(self, task)) Py_CLEAR(task);
    if (task) task->returned = true;
    return (PyObject *)task;
}

PyObject *submit_on(Order *self, Op *op, uint64_t stream, PyObject *needs) {
    if (interrupts_planning()) return NULL;
    int collecting = PyGC_Disable();
    planning = true;
    Task *task = plan(self, (PyObject *[]){(PyObject *)op, needs});
    if (task) task->foreign_stream = stream;
    int started = task ? start_task(task, false) : -1;
    if (!started) started = start_task(task, true);
    planning = false;
    if (collecting) PyGC_Enable();
    if (started > 0) return task->returned = true, (PyObject *)task;
    Py_XDECREF((PyObject *)task);
    return started < 0 ? NULL : Py_NewRef(Py_None);
}

/* Takes the Op, the stream, and a list of Tasks that it needs or None. */
static PyObject *order_start_on(Order *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 3) || !expect_type(args[0], OpType)) return NULL;
    uint64_t stream = PyLong_AsUnsignedLongLong(args[1]);
    return PyErr_Occurred() ? NULL : submit_on(self, (Op *)args[0], stream, args[2]);
}

static PyMemberDef members[] = {READ_ONLY(Order, engine, T_OBJECT_EX),
                                READ_ONLY(Order, queues, T_OBJECT_EX),
                                READ_ONLY(Order, queue, T_OBJECT),
                                READ_ONLY(Order, last, T_OBJECT),
                                READ_ONLY(Order, backlog, T_OBJECT_EX),
                                MEMBER(Order, failure, T_OBJECT),

                                READ_ONLY(Order, pending, T_PYSSIZET),
                                READ_ONLY(Order, accepted, T_PYSSIZET),
                                READ_ONLY(Order, priority, T_INT),
                                MEMBER(Order, open, T_BOOL),
                                MEMBER(Order, timed, T_BOOL),
                                MEMBER(Order, traced, T_BOOL),
                                MEMBER(Order, hooked, T_BOOL),
                                MEMBER(Order, has_turn, T_BOOL),
                                {0}};
static PyMethodDef methods[] = {METHOD("submit", order_submit, METH_FASTCALL),
                                METHOD("start_on", order_start_on, METH_FASTCALL),
                                METHOD("plan", order_plan, METH_FASTCALL),
                                METHOD("hold", order_hold, METH_O),

                                {0}};
static PyType_Slot slots[] = {COLLECTION_SLOTS(order),  {Py_tp_new, PyType_GenericNew},
                              {Py_tp_init, order_init}, {Py_tp_members, members},
                              {Py_tp_methods, methods}, {0}};

PyType_Spec order_spec = {"hsastream.native._launch.Order", sizeof(Order), 0, TYPE_FLAGS, slots};
