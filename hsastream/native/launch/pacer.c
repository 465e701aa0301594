/* Takes a call from its arguments to its future in one step, when there is nothing to await.
 *
 * Every call checks for cancellation. Letting other tasks run costs several launches, so that is
 * left until a budget of calls is spent. */
#include "launch.h"

typedef struct {
    PyObject base;
    REFERENCES(asyncio_loop, *current_task, *future_type);
    Py_ssize_t budget;
} Pacer;

/* 1 if the caller may go on, 0 if it has to yield or is no task of the asyncio loop, or -1. */
static int spend(Pacer *self) {
    if (self->budget <= 1) return 0;
    if (present(self->asyncio_loop)) {
        PyObject *task = PyObject_CallFunctionObjArgs(self->current_task, self->asyncio_loop, NULL);
        if (!task) return -1;
        PyObject *requests = task == Py_None
                                 ? Py_NewRef(Py_True)
                                 : PyObject_CallMethodObjArgs(task, names.cancelling, NULL);
        Py_DECREF(task);
        int calm = requests ? PyObject_Not(requests) : -1;
        Py_XDECREF(requests);
        if (calm <= 0) return calm;
    }
    self->budget--;
    return 1;
}

static PyObject *pacer_spend(Pacer *self, PyObject *Py_UNUSED(nothing)) {
    int spent = spend(self);
    return spent < 0 ? NULL : PyBool_FromLong(spent);
}

/* The Task, or None if Python has to order it with its tensors' libraries. */
static PyObject *submit_borrowing(Order *order, Op *op) {
    const Queues *queues = (Queues *)order->queues;
    bool plain = op->kind == OP_KERNEL && !op->rpc && !order->timed &&
                 order->pending < queues->borrowing_limit;
    uint64_t stream;
    int known = plain && queues->shares_streams ? current_stream_of(op, &stream) : 0;
    if (known <= 0) return known < 0 ? NULL : Py_NewRef(Py_None);
    PyObject *task = submit_on(order, op, stream, Py_None);
    if (present(task) && !bump_written(op)) Py_CLEAR(task);
    if (present(task)) let_go_of_tensors(op);
    return task;
}

static PyObject *offer(Pacer *self, Order *order, Op *op) {
    int spent = admits(order, op) ? spend(self) : 0;
    if (spent <= 0) return spent < 0 ? NULL : Py_NewRef((PyObject *)op);
    PyObject *task = op->borrows ? submit_borrowing(order, op)
                                 : order_submit(order, (PyObject *[]){(PyObject *)op}, 1);
    PyObject *result = present(task)
                           ? wrap(NULL, (PyObject *[]){self->future_type, task, op->subject}, 3)
                       : task ? Py_NewRef((PyObject *)op)
                              : NULL;
    Py_XDECREF(task);
    return result;
}

/* Takes the Order and the Op. */
static PyObject *pacer_offer(Pacer *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 2) || !expect_type(args[0], OrderType) ||
        !expect_type(args[1], OpType))
        return NULL;
    return offer(self, (Order *)args[0], (Op *)args[1]);
}

/* Takes the Order, the kernel, and what `Table.prepare` takes. */
static PyObject *pacer_launch(Pacer *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 7) || !expect_type(args[0], OrderType)) return NULL;
    PyObject *table = is_public(args[1]) ? ((Handle *)args[1])->inner : Py_None;
    if (!PyObject_TypeCheck(table, TableType) || has_tentative(args[2])) Py_RETURN_NONE;
    PyObject *op = prepare_launch(table, args + 2);
    PyObject *result = op ? offer(self, (Order *)args[0], (Op *)op) : NULL;
    Py_XDECREF(op);
    return result;
}

DEFINE_COLLECTION(pacer, Pacer)
DEFINE_DEALLOC(pacer)

static PyMemberDef members[] = {MEMBER(Pacer, asyncio_loop, T_OBJECT),
                                MEMBER(Pacer, current_task, T_OBJECT_EX),
                                MEMBER(Pacer, future_type, T_OBJECT_EX),
                                MEMBER(Pacer, budget, T_PYSSIZET),
                                {0}};
static PyMethodDef methods[] = {METHOD("spend", pacer_spend, METH_NOARGS),
                                METHOD("offer", pacer_offer, METH_FASTCALL),
                                METHOD("launch", pacer_launch, METH_FASTCALL),
                                {0}};
static PyType_Slot slots[] = {COLLECTION_SLOTS(pacer),
                              {Py_tp_new, PyType_GenericNew},
                              {Py_tp_members, members},
                              {Py_tp_methods, methods},
                              {0}};

PyType_Spec pacer_spec = {"hsastream.native._launch.Pacer", sizeof(Pacer), 0, TYPE_FLAGS, slots};
