/* A key that differs between two launches whenever Triton would compile them differently.
 *
 * It is a tuple: one object for each argument, and then one byte of traits for each. */
#include "launch.h"

/* As `args.triton_arguments.Mode`. */
enum { TYPE_ONLY = 0, IF_ONE = 1, IF_ALIGNED = 2, BY_VALUE = 4 };

enum { OTHER, POINTER, BOOLEAN, REAL, INT32, INT64, UINT64, TOO_LARGE };
enum { ONE = 8, ALIGNED = 16, SMALL = 32 };

static char integer_traits(PyObject *value, int mode) {
    int overflow;
    uint64_t bits = PyLong_AsLongLongAndOverflow(value, &overflow);
    char width = (int64_t)bits == (int32_t)bits ? INT32 : INT64;
    if (overflow) {
        bits = PyLong_AsUnsignedLongLong(value);
        width = PyErr_Occurred() ? TOO_LARGE : UINT64;
        PyErr_Clear();
    }
    return width | (mode & IF_ONE && bits == 1 ? ONE : 0) |
           (mode & IF_ALIGNED && bits % 16 == 0 ? ALIGNED : 0);
}

/* As floats, 0.0 would equal -0.0, and a NaN would not equal itself. */
static PyObject *real_bits(PyObject *value) {
    double real = PyFloat_AsDouble(value);
    uint64_t bits;
    memcpy(&bits, &real, sizeof bits);
    return PyLong_FromUnsignedLongLong(bits);
}

/* `simplify` is asked once, for what is no buffer and no Python number. */
static PyObject *classify(PyObject *value, int mode, PyObject *simplify, char *traits) {
    Span *span = inside(value, SpanType);
    if (span) {
        *traits = POINTER | (mode & IF_ALIGNED && span->address % 16 == 0 ? ALIGNED : 0) |
                  (span->nbytes <= INT32_MAX ? SMALL : 0);
        return Py_NewRef(span->dtype);
    }
    if (PyLong_CheckExact(value)) {
        *traits = integer_traits(value, mode);
    } else if (PyFloat_CheckExact(value)) {
        *traits = REAL;
        if (mode & BY_VALUE) return real_bits(value);
    } else if (PyBool_Check(value)) {
        *traits = BOOLEAN;
    } else if (simplify && value != Py_None) {
        PyObject *simple = PyObject_CallFunctionObjArgs(simplify, value, NULL);
        PyObject *part = simple ? classify(simple, mode, NULL, traits) : NULL;
        Py_XDECREF(simple);
        return part;
    } else {
        *traits = OTHER;
        return Py_NewRef(value);
    }
    return Py_NewRef(mode & BY_VALUE ? value : Py_None);
}

/* Takes the arguments as a tuple, their modes as bytes, and `simplify`. */
PyObject *specialisation(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 3) || !expect_type(args[0], &PyTuple_Type) ||
        !expect_type(args[1], &PyBytes_Type))
        return NULL;
    Py_ssize_t given = Py_SIZE(args[0]);
    if (given > Py_SIZE(args[1])) Py_RETURN_NONE;
    PyObject *key = PyTuple_New(given + 1);
    PyObject *bytes = key ? PyBytes_FromStringAndSize(NULL, given) : NULL;
    if (!bytes) {
        Py_XDECREF(key);
        return NULL;
    }
    const char *modes = PyBytes_AsString(args[1]);
    char *traits = PyBytes_AsString(bytes);
    PyTuple_SetItem(key, given, bytes);
    for (Py_ssize_t index = 0; key && index < given; index++) {
        PyObject *value = PyTuple_GetItem(args[0], index);
        PyObject *part = classify(value, modes[index], args[2], &traits[index]);
        if (!part || PyTuple_SetItem(key, index, part)) Py_CLEAR(key);
    }
    return key;
}
