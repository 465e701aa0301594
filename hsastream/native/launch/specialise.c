/* A key that differs between two launches whenever Triton would compile them differently.
 *
 * It is a tuple: one object for each argument, and then one byte of traits for each. */
#include "launch.h"

/* As `triton_support.arguments.Mode`. */
enum { TYPE_ONLY = 0, IF_ONE = 1, IF_ALIGNED = 2, BY_VALUE = 4, NEVER_MEMORY = 8 };

/* The methods of `triton_support.arguments.Reader`, in its `converters`. */
enum { ADOPT, PLAIN, IDENTIFY, CONVERTERS };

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

static bool is_plain(PyObject *value) {
    return span_of(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
           PyBool_Check(value) || value == Py_None || PyUnicode_CheckExact(value);
}

static PyObject *classify(PyObject *value, int mode, char *traits, PyObject *converters) {
    Span *span = span_of(value);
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
    } else {
        *traits = OTHER;
        if (is_plain(value)) return Py_NewRef(value);
        return PyObject_CallFunction(PyTuple_GetItem(converters, IDENTIFY), "Oi", value, mode);
    }
    return Py_NewRef(mode & BY_VALUE ? value : Py_None);
}

static PyObject *make_key(PyObject *values, const char *modes, PyObject *converters) {
    Py_ssize_t count = Py_SIZE(values);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, count);
    PyObject *key = bytes ? PyTuple_New(count + 1) : NULL;
    if (!key) {
        Py_XDECREF(bytes);
        return NULL;
    }
    char *traits = PyBytes_AsString(bytes);
    PyTuple_SetItem(key, count, bytes);
    for (Py_ssize_t index = 0; key && index < count; index++) {
        PyObject *part =
            classify(PyTuple_GetItem(values, index), modes[index], &traits[index], converters);
        if (!part || PyTuple_SetItem(key, index, part)) Py_CLEAR(key);
    }
    return key;
}

/* A tensor becomes a Span. Python sees to one that cannot be taken as it is, and to the rest. */
static PyObject *make_plain(PyObject *value, int mode, PyObject *converters) {
    if (mode & NEVER_MEMORY || is_plain(value)) return Py_NewRef(value);
    PyObject *span = take_in(PyTuple_GetItem(converters, ADOPT), value);
    if (present(span) || (!span && !PyErr_ExceptionMatches(PyExc_Exception))) return span;
    PyErr_Clear();
    Py_XDECREF(span);
    return PyObject_CallFunctionObjArgs(PyTuple_GetItem(converters, PLAIN), value, NULL);
}

static PyObject *make_all_plain(PyObject *given, const char *modes, PyObject *converters) {
    PyObject *values = PyTuple_New(Py_SIZE(given));
    for (Py_ssize_t index = 0; values && index < Py_SIZE(given); index++) {
        PyObject *value = make_plain(PyTuple_GetItem(given, index), modes[index], converters);
        if (!value || PyTuple_SetItem(values, index, value)) Py_CLEAR(values);
    }
    return values;
}

/* Takes the arguments as a tuple, their modes as bytes, and the converters. Returns the key, and
 * the plain arguments, so that `prepare` need not adopt tensors again. */
PyObject *specialisation(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 3) || !expect_type(args[0], &PyTuple_Type) ||
        !expect_type(args[1], &PyBytes_Type) || !expect_type(args[2], &PyTuple_Type) ||
        !expect_count(Py_SIZE(args[0]), Py_SIZE(args[1])) ||
        !expect_count(Py_SIZE(args[2]), CONVERTERS))
        return NULL;
    const char *modes = PyBytes_AsString(args[1]);
    bool plain = true;
    for (Py_ssize_t index = 0; plain && index < Py_SIZE(args[0]); index++)
        plain = is_plain(PyTuple_GetItem(args[0], index));
    PyObject *values = plain ? Py_NewRef(args[0]) : make_all_plain(args[0], modes, args[2]);
    PyObject *key = values ? make_key(values, modes, args[2]) : NULL;
    PyObject *result = key ? PyTuple_Pack(2, key, values) : NULL;
    Py_XDECREF(key);
    Py_XDECREF(values);
    return result;
}
