/* A Task is one submission of an Op. */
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
    Order *order = (Order *)task->order;
    if (task->accepted) order->pending--;
    if (task->accepted && order->last == (PyObject *)task) Py_CLEAR(order->last);
    Py_CLEAR(task->previous);
    Py_CLEAR(task->needs);
    Py_CLEAR(task->follows);
    Py_CLEAR(task->op);
    return announced;
}

/* From here on the Task is part of its stream, and later work waits for it. */
bool accept_task(Task *task, Task **replaced) {
    Order *order = (Order *)task->order;
    task->accepted = true;
    order->pending++;
    order->accepted++;
    replace(&order->last, task);
    return stamp(task, replaced);
}

static PyObject *task_move(Task *self, PyObject *state) {
    long number = PyLong_AsLong(state);
    return PyErr_Occurred() || !move(self, number) ? NULL : Py_NewRef(Py_None);
}

bool fail_task(Task *task, PyObject *failure) {
    if (present(task->failure)) return true;
    replace(&task->failure, failure);
    failure_count++;
    return announce(task);
}

static PyObject *task_fail(Task *self, PyObject *failure) {
    return fail_task(self, failure) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *task_want(Task *self, PyObject *Py_UNUSED(nothing)) {
    self->wanted = true;
    update_observed(self);
    if (self->state == QUEUED && self->queue) watch((Queue *)self->queue, self->position);
    Py_RETURN_NONE;
}

static PyObject *task_hurry(Task *self, PyObject *Py_UNUSED(nothing)) {
    const Queue *queue = self->state == QUEUED ? (Queue *)self->queue : NULL;
    if (queue && !queue->dead && queue->ring->hurry) {
        self->awaited = true;
        update_observed(self);
        queue->ring->hurry(queue->ring, self->position);
    }
    Py_RETURN_NONE;
}

static PyObject *task_reap(Task *self, PyObject *Py_UNUSED(nothing)) {
    Queue *queue = self->state == QUEUED ? (Queue *)self->queue : NULL;
    return !queue || reap(queue) ? PyBool_FromLong(self->state == FINISHED) : NULL;
}

static PyObject *task_release(Task *self, PyObject *Py_UNUSED(nothing)) {
    update_observed(self);
    Py_RETURN_NONE;
}

static PyObject *task_future(Task *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->future && Py_REFCNT(self->future) ? self->future : Py_None);
}

static PyMemberDef task_members[] = {
    READ_ONLY(Task, order, T_OBJECT),    MEMBER(Task, op, T_OBJECT),
    READ_ONLY(Task, queue, T_OBJECT),    READ_ONLY(Task, previous, T_OBJECT),
    MEMBER(Task, needs, T_OBJECT),       READ_ONLY(Task, follows, T_OBJECT),
    READ_ONLY(Task, failure, T_OBJECT),  MEMBER(Task, session, T_OBJECT),
    MEMBER(Task, listeners, T_OBJECT),   MEMBER(Task, dependents, T_OBJECT),
    MEMBER(Task, link, T_OBJECT),        MEMBER(Task, times, T_OBJECT),
    MEMBER(Task, due, T_OBJECT),         READ_ONLY(Task, serial, T_ULONGLONG),
    READ_ONLY(Task, first, T_ULONGLONG), READ_ONLY(Task, position, T_ULONGLONG),
    READ_ONLY(Task, state, T_INT),       READ_ONLY(Task, accepted, T_BOOL),
    READ_ONLY(Task, timed, T_BOOL),      MEMBER(Task, settles_on_host, T_BOOL),
    MEMBER(Task, alone, T_BOOL),         {0}};
static PyMethodDef task_methods[] = {METHOD("move", task_move, METH_O),
                                     METHOD("fail", task_fail, METH_O),
                                     METHOD("want", task_want, METH_NOARGS),
                                     METHOD("hurry", task_hurry, METH_NOARGS),
                                     METHOD("reap", task_reap, METH_NOARGS),
                                     METHOD("release", task_release, METH_NOARGS),
                                     {0}};
static PyGetSetDef task_properties[] = {{"future", (getter)task_future, NULL, NULL, NULL}, {0}};
static PyType_Slot task_slots[] = {COLLECTION_SLOTS(task),          {Py_tp_new, PyType_GenericNew},
                                   {Py_tp_members, task_members},   {Py_tp_methods, task_methods},
                                   {Py_tp_getset, task_properties}, {0}};

PyType_Spec task_spec = {"hsastream.native._launch.Task", sizeof(Task), 0, TYPE_FLAGS, task_slots};
