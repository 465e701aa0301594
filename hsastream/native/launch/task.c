/* A Task is one submission of an Op, and an Order is the sequence of a stream's Tasks. */
#include "launch.h"

uint64_t failure_count;

DEFINE_COLLECTION(task, Task)
DEFINE_DEALLOC(task)

/* Listeners are called later, from Python, when everything is in a consistent state. */
static bool announce(Task *task) {
    bool heard = present(task->listeners) || present(task->dependents);
    return !heard || !present(task->due) || !PyList_Append(task->due, (PyObject *)task);
}

bool move(Task *task, int state) {
    if (task->state >= state) return true;
    task->state = state;
    bool announced = announce(task);
    if (state != FINISHED) return announced;
    if (task->accepted) ((Order *)task->order)->pending--;
    Py_CLEAR(task->previous);
    Py_CLEAR(task->needs);
    Py_CLEAR(task->follows);
    Py_CLEAR(task->op);
    return announced;
}

/* From here on the Task is part of its stream, and later work waits for it. */
bool accept_task(Task *task, PyObject **replaced) {
    Order *order = (Order *)task->order;
    task->accepted = true;
    order->pending++;
    replace(&order->last, task);
    return stamp(task, replaced);
}

static PyObject *task_move(Task *self, PyObject *state) {
    long number = PyLong_AsLong(state);
    return PyErr_Occurred() || !move(self, number) ? NULL : Py_NewRef(Py_None);
}

static PyObject *task_fail(Task *self, PyObject *failure) {
    if (present(self->failure)) Py_RETURN_NONE;
    replace(&self->failure, failure);
    failure_count++;
    return announce(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *task_want(Task *self, PyObject *Py_UNUSED(nothing)) {
    self->wanted = true;
    update_observed(self);
    if (self->state == QUEUED && self->queue) watch((Queue *)self->queue, self->position);
    Py_RETURN_NONE;
}

static PyObject *task_future(Task *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->future && Py_REFCNT(self->future) ? self->future : Py_None);
}

static PyMemberDef task_members[] = {READ_ONLY(Task, order, T_OBJECT),
                                     MEMBER(Task, op, T_OBJECT),
                                     READ_ONLY(Task, queue, T_OBJECT),
                                     READ_ONLY(Task, previous, T_OBJECT),
                                     MEMBER(Task, needs, T_OBJECT),
                                     READ_ONLY(Task, follows, T_OBJECT),
                                     READ_ONLY(Task, failure, T_OBJECT),
                                     MEMBER(Task, session, T_OBJECT),
                                     MEMBER(Task, listeners, T_OBJECT),
                                     MEMBER(Task, dependents, T_OBJECT),
                                     MEMBER(Task, link, T_OBJECT),
                                     MEMBER(Task, times, T_OBJECT),
                                     MEMBER(Task, due, T_OBJECT),
                                     READ_ONLY(Task, serial, T_ULONGLONG),
                                     READ_ONLY(Task, first, T_ULONGLONG),
                                     READ_ONLY(Task, position, T_ULONGLONG),
                                     READ_ONLY(Task, state, T_INT),
                                     READ_ONLY(Task, accepted, T_BOOL),
                                     READ_ONLY(Task, timed, T_BOOL),
                                     MEMBER(Task, settles_on_host, T_BOOL),
                                     {0}};
static PyMethodDef task_methods[] = {METHOD("move", task_move, METH_O),
                                     METHOD("fail", task_fail, METH_O),
                                     METHOD("want", task_want, METH_NOARGS),
                                     {0}};
static PyGetSetDef task_properties[] = {{"future", (getter)task_future, NULL, NULL, NULL}, {0}};
static PyType_Slot task_slots[] = {COLLECTION_SLOTS(task),          {Py_tp_new, PyType_GenericNew},
                                   {Py_tp_members, task_members},   {Py_tp_methods, task_methods},
                                   {Py_tp_getset, task_properties}, {0}};

PyType_Spec task_spec = {"hsastream.native._launch.Task", sizeof(Task), 0, TYPE_FLAGS, task_slots};

DEFINE_COLLECTION(order, Order)
DEFINE_DEALLOC(order)

/* Whether there is nothing to check, and nothing special to do. */
static bool admits(const Order *self, const Op *op) {
    return self->open && self->pending < self->limit && op->engine == self->engine &&
           op->kind <= OP_FENCE && self->thread == (uint64_t)pthread_self() &&
           present(self->queue) && ((Queue *)self->queue)->direct;
}

static bool add_needs(Task *task, PyObject *needs) {
    for (Py_ssize_t index = 0; needs != Py_None && index < PyList_Size(needs); index++) {
        PyObject *need = PyList_GetItem(needs, index);
        if (!expect_type(need, TaskType) || !add_dependency(task, (Task *)need, true)) return false;
    }
    return !PyErr_Occurred();
}

/* Takes the Op, and a list of Tasks that it needs or None. */
static PyObject *order_plan(Order *self, PyObject *const *args, Py_ssize_t count) {
    static uint64_t serial;
    if (!expect_count(count, 2) || !expect_type(args[0], OpType) ||
        !expect_type(self->task_type, &PyType_Type))
        return NULL;
    Task *task = (Task *)PyType_GenericAlloc((PyTypeObject *)self->task_type, 0);
    if (!task) return NULL;
    const Op *op = (Op *)args[0];
    task->serial = ++serial;
    task->order = Py_NewRef((PyObject *)self);
    task->op = Py_NewRef(args[0]);
    task->due = Py_XNewRef(self->due);
    task->previous = Py_XNewRef(self->last);
    task->foreign_stream = self->foreign_stream;
    task->timed = self->timed || self->traced;
    /* What the host can fail, or must hear out first, holds back all that comes after it. */
    task->settles_on_host =
        op->kind == OP_FENCE || (op->rpc && (op->rpc != RPC_PRINTS || self->hooked));
    task->wanted = task->settles_on_host;
    if (!find_hazards(task) || !add_needs(task, args[1])) Py_CLEAR(task);
    return (PyObject *)task;
}

static bool call(PyObject *object, PyObject *name, PyObject *argument) {
    PyObject *result = PyObject_CallMethodObjArgs(object, name, argument, NULL);
    Py_XDECREF(result);
    return result;
}

static PyObject *order_hold(Order *self, PyObject *task) {
    if (!expect_type(task, TaskType)) return NULL;
    PyObject *replaced = NULL;
    PyObject *result = PyObject_CallMethodObjArgs(self->backlog, names.append, task, NULL);
    if (result && !accept_task((Task *)task, &replaced)) Py_CLEAR(result);
    if (result && present(self->failure)) Py_XDECREF(task_fail((Task *)task, self->failure));
    Py_XDECREF(replaced);
    return result;
}

/* Nothing else may be submitted between planning a Task and accepting it. So no collection runs
 * finalizers meanwhile, and a signal handler that interrupts the parts in Python is refused. */
static Task *plan_and_accept(Order *self, PyObject *const *args, PyObject *counter, bool direct) {
    static __thread bool planning;
    if (planning) {
        PyErr_SetString(PyExc_RuntimeError, "work cannot be queued from a signal handler or a "
                                            "finalizer that has interrupted another launch");
        return NULL;
    }
    int collecting = PyGC_Disable();
    planning = true;
    PyObject *task = order_plan(self, args, 2), *held = NULL;
    int published = task && (counter == Py_None || call(counter, names.count, task)) ? 0 : -1;
    if (!published && direct) published = publish((Queue *)self->queue, (Task *)task, false);
    if (published < 0 || (!published && !(held = order_hold(self, task)))) Py_CLEAR(task);
    Py_XDECREF(held);
    planning = false;
    if (collecting) PyGC_Enable();
    return (Task *)task;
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

/* Takes the Op, and optionally a list of Tasks that it needs and a counter. */
static PyObject *order_submit(Order *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, count == 1 ? 1 : 3) || !expect_type(args[0], OpType)) return NULL;
    PyObject *op = args[0], *needs = count > 1 ? args[1] : Py_None;
    PyObject *counter = count > 1 ? args[2] : Py_None;
    bool direct = admits(self, (Op *)op);
    if (!direct) {
        PyObject *last_part =
            PyObject_CallMethodObjArgs((PyObject *)self, names.screen, op, needs, counter, NULL);
        if (last_part != Py_None) return last_part;
        Py_DECREF(last_part);
    }
    Task *task = plan_and_accept(self, (PyObject *[]){op, needs}, counter, direct);
    if (task && task->state == WAITING && !announce_held(self, task)) Py_CLEAR(task);
    if (task) task->returned = true;
    return (PyObject *)task;
}

static PyMemberDef order_members[] = {MEMBER(Order, engine, T_OBJECT_EX),
                                      MEMBER(Order, queue, T_OBJECT_EX),
                                      READ_ONLY(Order, last, T_OBJECT),
                                      MEMBER(Order, backlog, T_OBJECT_EX),
                                      MEMBER(Order, due, T_OBJECT_EX),
                                      MEMBER(Order, failure, T_OBJECT),
                                      MEMBER(Order, task_type, T_OBJECT_EX),
                                      READ_ONLY(Order, pending, T_PYSSIZET),
                                      MEMBER(Order, limit, T_PYSSIZET),
                                      MEMBER(Order, thread, T_ULONGLONG),
                                      MEMBER(Order, foreign_stream, T_ULONGLONG),
                                      MEMBER(Order, open, T_BOOL),
                                      MEMBER(Order, timed, T_BOOL),
                                      MEMBER(Order, traced, T_BOOL),
                                      MEMBER(Order, hooked, T_BOOL),
                                      {0}};
static PyMethodDef order_methods[] = {METHOD("submit", order_submit, METH_FASTCALL),
                                      METHOD("plan", order_plan, METH_FASTCALL),
                                      METHOD("hold", order_hold, METH_O),
                                      {0}};
static PyType_Slot order_slots[] = {COLLECTION_SLOTS(order),
                                    {Py_tp_new, PyType_GenericNew},
                                    {Py_tp_members, order_members},
                                    {Py_tp_methods, order_methods},
                                    {0}};

PyType_Spec order_spec = {"hsastream.native._launch.Order", sizeof(Order), 0, TYPE_FLAGS,
                          order_slots};
