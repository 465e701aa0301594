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

/* Takes the launcher's address, the Op and the stream. */
PyObject *launch_on(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 3) || !expect_type(args[1], OpType)) return NULL;
    uint64_t stream = PyLong_AsUnsignedLongLong(args[2]);
    return PyErr_Occurred() ? NULL : dispatch(args[0], (Op *)args[1], stream);
}

/* Takes the table, the launcher's address, the arguments as a tuple, the grid, block and shared. */
PyObject *direct_call(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 6) || !expect_type(args[0], TableType)) return NULL;
    PyObject *op =
        prepare_launch(args[0], (PyObject *[]){args[2], args[3], args[4], args[5], Py_None});
    uint64_t stream;
    int known = !op ? -1 : ((Op *)op)->rpc ? 0 : current_stream_of((Op *)op, &stream);
    if (!known) return op;
    PyObject *status = known > 0 ? dispatch(args[1], (Op *)op, stream) : NULL;
    Py_XDECREF(op);
    return status;
}
