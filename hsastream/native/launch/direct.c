/* The direct call: a prepared launch goes to the driver on this thread, and nothing is recorded. */
#include "launch.h"

#include "core/launcher.h"

static PyObject *dispatch(PyObject *address, const Op *op, uint64_t stream) {
    const hs_launcher *launcher = PyLong_AsVoidPtr(address);
    if (!launcher) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "no launcher");
    hs_packet packet;
    memcpy(&packet, op->image, sizeof packet);
    if (HS_TYPE(packet.header) != HS_PACKET_DISPATCH) return PyLong_FromLong(0); /* an empty grid */
    packet.kernarg = op->image + sizeof packet;
    /* The driver blocks while its queue is full, and what it waits for may need another thread. */
    PyThreadState *thread = PyEval_SaveThread();
    int status = launcher->launch(launcher, &packet, (void *)stream);
    PyEval_RestoreThread(thread);
    return status || bump_written(op) ? PyLong_FromLong(status) : NULL;
}

/* Fills in the grid, the block and the shared memory. False if there is any other keyword. */
static bool read_geometry(PyObject *keywords, PyObject **geometry) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; keywords && PyDict_Next(keywords, &position, &key, &value);) {
        int index = key == names.grid ? 0 : key == names.block ? 1 : key == names.shared ? 2 : -1;
        if (index < 0) return false;
        geometry[index] = value;
    }
    return true;
}

/* Launches it, unless the target's `conclude` has to. */
static PyObject *conclude(PyObject *table, PyObject *launcher, Op *op) {
    uint64_t stream;
    int known = op->rpc ? 0 : current_stream_of(op, &stream);
    PyObject *left = known > 0 ? dispatch(launcher, op, stream)
                     : known   ? NULL
                               : Py_NewRef((PyObject *)op);
    PyObject *result = left == names.zero ? Py_NewRef(Py_None)
                       : left ? PyObject_CallMethod(op->engine, "conclude", "OO", table, left)
                              : NULL;
    Py_XDECREF(left);
    return result;
}

/* Takes the launcher's address, the Op, and the stream or None for its tensors' current one. */
PyObject *launch_on(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 3) || !expect_type(args[1], OpType)) return NULL;
    Op *op = (Op *)args[1];
    if (args[2] == Py_None) return conclude(op->signature ?: Py_None, args[0], op);
    uint64_t stream = PyLong_AsUnsignedLongLong(args[2]);
    return PyErr_Occurred() ? NULL : dispatch(args[0], op, stream);
}

/* Tries the table of the kernel's latest call. Whatever does not fit that, such as a tensor on
 * another device, goes to the subclass's `__call__`. */
static PyObject *caller_call(PyObject *self, PyObject *args, PyObject *keywords) {
    if (!expect_type(self, HandleType)) return NULL;
    PyObject *latest = PyObject_GetAttr(((Handle *)self)->inner, names.latest);
    if (!latest) return NULL;
    PyObject *asked[] = {args, Py_None, Py_None, names.zero, Py_None}, *result = NULL;
    PyObject *table = present(latest) ? PyTuple_GetItem(latest, 0) : NULL;
    Op *op =
        table && read_geometry(keywords, asked + 1) ? (Op *)prepare_launch(table, asked) : NULL;
    if (op && op->borrows) {
        result = conclude(table, PyTuple_GetItem(latest, 1), op);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
        PyObject *method = PyObject_GetAttrString(self, "__call__");
        result = method ? PyObject_Call(method, args, keywords) : NULL;
        Py_XDECREF(method);
    }
    Py_XDECREF((PyObject *)op);
    Py_DECREF(latest);
    return result;
}

/* A Python frame would be a seventh of a call's cost, but `torch.compile` can trace nothing else.
 * So the subclass keeps its `__call__` for whoever looks that up, while calls use our slot. */
PyObject *call_in_c(PyObject *Py_UNUSED(module), PyObject *type) {
    PyObject *name =
        expect_type(type, &PyType_Type) ? PyUnicode_InternFromString("__call__") : NULL;
    PyObject *method = name ? PyObject_GetAttr(type, name) : NULL;
    bool done = method && !PyObject_SetAttr(type, name, NULL) &&
                !PyObject_GenericSetAttr(type, name, method);
    if (done) PyType_Modified((PyTypeObject *)type);
    Py_XDECREF(method);
    Py_XDECREF(name);
    return done ? Py_NewRef(type) : NULL;
}

static PyType_Slot caller_slots[] = {{Py_tp_call, caller_call}, {0}};

PyType_Spec caller_spec = {
    "hsastream.native._launch.Caller", sizeof(PyObject), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, caller_slots};
