/* Calls DLPack's exchange table, through which a library shows a tensor without running Python. */
#include "launch.h"

typedef struct {
    uint64_t data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct Managed {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct Managed *self);
    uint64_t flags;
    Tensor tensor;
} Managed;

typedef struct Exchange {
    uint32_t major, minor;
    const struct Exchange *older;
    void *allocate;
    int (*export)(PyObject *object, Managed **managed);
    void *import;
    int (*show)(PyObject *object, Tensor *tensor); /* optional; it gives no flags */
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} Exchange;

static const Exchange *open_table(PyObject *capsule) {
    const Exchange *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    while (table && table->major != 1)
        table = table->older;
    if (!table && !PyErr_Occurred())
        PyErr_SetString(PyExc_BufferError, "its exchange table is not of DLPack 1");
    return table;
}

/* As `abi.dlpack.unpack` reads it. */
static PyObject *pack(const Tensor *tensor, uint64_t flags) {
    const size_t fixed = offsetof(Tensor, shape), axes = tensor->ndim * sizeof(int64_t);
    const size_t size = fixed + sizeof flags + (tensor->strides ? 2 : 1) * axes;
    PyObject *packed = PyBytes_FromStringAndSize(NULL, size);
    if (!packed) return NULL;
    Tensor first = *tensor;
    first.data += first.byte_offset;
    char *place = mempcpy(mempcpy(PyBytes_AsString(packed), &first, fixed), &flags, sizeof flags);
    if (axes) place = mempcpy(place, tensor->shape, axes);
    if (axes && tensor->strides) memcpy(place, tensor->strides, axes);
    return packed;
}

/* Takes the table, whether the library ever sets flags, and the tensor. */
PyObject *describe_tensor(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    const Exchange *table = expect_count(count, 3) ? open_table(args[0]) : NULL;
    if (!table) return NULL;
    if (table->show && args[1] == Py_False) {
        Tensor tensor;
        return table->show(args[2], &tensor) ? NULL : pack(&tensor, 0);
    }
    Managed *managed;
    if (table->export(args[2], &managed)) return NULL;
    PyObject *packed = pack(&managed->tensor, managed->flags);
    if (managed->deleter) managed->deleter(managed);
    return packed;
}

/* Takes a dict of the tables of types that set no flags, a dict of what is known by description,
 * a function to call for anything else, and the value. */
PyObject *recall_tensor(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 4)) return NULL;
    PyObject *table = PyDict_GetItem(args[0], (PyObject *)Py_TYPE(args[3]));
    PyObject *key =
        table ? describe_tensor(module, (PyObject *[]){table, Py_False, args[3]}, 3) : NULL;
    PyObject *known = key ? Py_XNewRef(PyDict_GetItem(args[1], key)) : NULL;
    Py_XDECREF(key);
    if (known) return known;
    PyErr_Clear(); /* the function says what is wrong */
    return PyObject_CallFunctionObjArgs(args[2], args[3], NULL);
}

/* Takes the table, and the device's type and number. */
PyObject *current_stream(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    const Exchange *table = expect_count(count, 3) ? open_table(args[0]) : NULL;
    if (!table) return NULL;
    long type = PyLong_AsLong(args[1]), number = PyLong_AsLong(args[2]);
    void *stream = NULL;
    if (PyErr_Occurred() || table->current_stream(type, number, &stream)) return NULL;
    return PyLong_FromVoidPtr(stream);
}
