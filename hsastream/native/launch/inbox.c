/* A weak reference's callback that runs no bytecode. In Python, an exception from a signal handler
 * could cut the callback short, and the interpreter would then swallow that exception. Keeping the
 * GIL also means that no thread can write to the descriptor after it has been closed. */
#include "launch.h"

typedef struct {
    PyObject base;
    REFERENCES(items);
    int wake_fd;
    char armed;
} Inbox;

DEFINE_COLLECTION(inbox, Inbox)
DEFINE_DEALLOC(inbox)

static PyObject *inbox_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Inbox *self = (Inbox *)PyType_GenericAlloc(type, 0);
    if (self && PyArg_ParseTuple(args, "i", &self->wake_fd) && (self->items = PyList_New(0)))
        return (PyObject *)self;
    Py_XDECREF((PyObject *)self);
    return NULL;
}

static PyObject *inbox_wake(Inbox *self, PyObject *Py_UNUSED(nothing)) {
    if (self->wake_fd >= 0) eventfd_write(self->wake_fd, 1);
    Py_RETURN_NONE;
}

void wake_if_armed(PyObject *inbox) {
    Inbox *self = (Inbox *)inbox;
    if (self->armed && self->wake_fd >= 0) eventfd_write(self->wake_fd, 1);
    self->armed = false;
}

static PyObject *inbox_put(Inbox *self, PyObject *item) {
    if (PyList_Append(self->items, item)) return NULL;
    wake_if_armed((PyObject *)self);
    Py_RETURN_NONE;
}

static PyMemberDef members[] = {READ_ONLY(Inbox, items, T_OBJECT_EX),
                                MEMBER(Inbox, wake_fd, T_INT),
                                MEMBER(Inbox, armed, T_BOOL),
                                {0}};
static PyMethodDef methods[] = {
    METHOD("put", inbox_put, METH_O), METHOD("wake", inbox_wake, METH_NOARGS), {0}};
static PyType_Slot slots[] = {COLLECTION_SLOTS(inbox),
                              {Py_tp_new, inbox_new},
                              {Py_tp_members, members},
                              {Py_tp_methods, methods},
                              {0}};

PyType_Spec inbox_spec = {"hsastream.native._launch.Inbox", sizeof(Inbox), 0, TYPE_FLAGS, slots};
