/* A Span is a typed range of an allocation. */
#include "launch.h"

static Py_ssize_t tentative_spans;

DEFINE_COLLECTION(span, Span)

static void span_dealloc(Span *self) {
    tentative_spans -= self->tentative;
    free_object(self, span_clear);
}

/* With no history and no bytes as yet. */
Span *new_span(PyObject *engine, PyObject *allocation, PyObject *shape, PyObject *dtype) {
    Span *self = (Span *)new_object(SpanType);
    if (!self) return NULL;
    self->engine = Py_NewRef(engine);
    self->allocation = Py_NewRef(allocation);
    self->shape = Py_NewRef(shape);
    self->dtype = Py_NewRef(dtype);
    return self;
}

static PyObject *span_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *keywords) {
    static char *keys[] = {"", "", "", "", "", "", "", "tentative", NULL};
    PyObject *engine, *allocation, *history, *shape, *dtype;
    unsigned long long address, nbytes;
    int tentative = false;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOOKKOO|$p", keys, &engine, &allocation,
                                     &history, &address, &nbytes, &shape, &dtype, &tentative) ||
        (present(history) && !expect_type(history, HistoryType)))
        return NULL;
    Span *self = new_span(engine, allocation, shape, dtype);
    if (!self) return NULL;
    self->history = Py_NewRef(history);
    self->address = address;
    self->nbytes = nbytes;
    tentative_spans += self->tentative = tentative;
    return (PyObject *)self;
}

static PyObject *derive(Span *self, uint64_t offset, uint64_t nbytes, PyObject *shape,
                        PyObject *dtype) {
    Span *other = new_span(self->engine, self->allocation, shape, dtype);
    if (!other) return NULL;
    other->history = Py_XNewRef(self->history);
    other->tensor = Py_XNewRef(self->tensor);
    other->library = Py_XNewRef(self->library);
    other->pinned = Py_XNewRef(self->pinned);
    other->address = self->address + offset;
    other->nbytes = nbytes;
    other->unordered = self->unordered;
    other->output = self->output;
    other->read_only = self->read_only;
    other->on_host = self->on_host;
    tentative_spans += other->tentative = self->tentative;
    return (PyObject *)other;
}

/* Memory of ours that comes back as a tensor goes by our pool's rules, so that is pinned. */
PyObject *span_for(Span *known, PyObject *tensor, PyObject *library) {
    Span *self = (Span *)derive(known, 0, known->nbytes, known->shape, known->dtype);
    if (!self) return NULL;
    replace(&self->tensor, tensor);
    replace(&self->library, library);
    if (present(self->pinned)) replace(&self->pinned, tensor);
    return (PyObject *)self;
}

/* Takes the tensor and its library. */
static PyObject *span_of_tensor(Span *self, PyObject *const *args, Py_ssize_t count) {
    return expect_count(count, 2) && expect_type(args[1], ProducerType)
               ? span_for(self, args[0], args[1])
               : NULL;
}

/* Takes the offset, the size, the shape and the dtype. */
static PyObject *span_derive(Span *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 4)) return NULL;
    uint64_t offset = PyLong_AsUnsignedLongLong(args[0]);
    uint64_t nbytes = PyLong_AsUnsignedLongLong(args[1]);
    return PyErr_Occurred() ? NULL : derive(self, offset, nbytes, args[2], args[3]);
}

bool settle_tentative(Span *self) {
    Span *whole = (Span *)PyObject_CallMethodObjArgs(self->allocation, names.place, NULL);
    bool placed = whole && expect_type((PyObject *)whole, SpanType);
    if (placed && self->tentative) {
        self->tentative = false;
        tentative_spans--;
        self->address += whole->address;
        replace(&self->history, whole->history);
        replace(&self->allocation, whole->allocation);
    }
    Py_XDECREF((PyObject *)whole);
    return placed;
}

/* It looks into the tuples and lists of a struct's value, down to `depth`. */
static bool holds_tentative(PyObject *value, int depth) {
    Span *span = span_of(value);
    bool tuple = !span && PyTuple_Check(value);
    if (!depth || !(tuple || PyList_CheckExact(value))) return span && span->tentative;
    for (Py_ssize_t index = 0; index < Py_SIZE(value); index++) {
        PyObject *item = tuple ? PyTuple_GetItem(value, index) : PyList_GetItem(value, index);
        if (holds_tentative(item, depth - 1)) return true;
    }
    return false;
}

bool has_tentative(PyObject *values) { return tentative_spans && holds_tentative(values, 8); }

PyObject *any_tentative(PyObject *Py_UNUSED(module), PyObject *values) {
    return PyBool_FromLong(has_tentative(values));
}

/* What `Buffer[start:stop]` is, or None for any other index. */
static PyObject *span_slice(Span *self, PyObject *index) {
    Py_ssize_t start, stop, step, axes = PyTuple_Size(self->shape);
    if (!PySlice_Check(index) || axes < 1 || PySlice_Unpack(index, &start, &stop, &step) ||
        step != 1) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    Py_ssize_t length = PyLong_AsSsize_t(PyTuple_GetItem(self->shape, 0));
    Py_ssize_t count = PySlice_AdjustIndices(length, &start, &stop, 1);
    PyObject *shape = PyTuple_New(axes), *rows = shape ? PyLong_FromSsize_t(count) : NULL;
    for (Py_ssize_t axis = 0; rows && axis < axes; axis++)
        PyTuple_SetItem(shape, axis, axis ? Py_NewRef(PyTuple_GetItem(self->shape, axis)) : rows);
    uint64_t row_bytes = length ? self->nbytes / length : 0;
    PyObject *part =
        rows ? derive(self, start * row_bytes, count * row_bytes, shape, self->dtype) : NULL;
    Py_XDECREF(shape);
    return part;
}

static PyObject *span_tentative(Span *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->tentative ? self->allocation : Py_None);
}

static PyObject *span_address(Span *self, void *Py_UNUSED(closure)) {
    return settle(self) ? PyLong_FromUnsignedLongLong(self->address) : NULL;
}

static PyObject *span_allocation(Span *self, void *Py_UNUSED(closure)) {
    return settle(self) ? Py_NewRef(self->allocation ?: Py_None) : NULL;
}

static PyObject *span_history(Span *self, void *Py_UNUSED(closure)) {
    return settle(self) ? Py_NewRef(self->history ?: Py_None) : NULL;
}

static PyObject *span_packet_flags(Span *self, void *Py_UNUSED(closure)) {
    return PyLong_FromLong(packet_flags(self));
}

static PyObject *span_launch_access(Span *self, PyObject *writes) {
    return PyLong_FromLong(launch_access(self, writes == Py_True));
}

static PyMemberDef members[] = {
    READ_ONLY(Span, engine, T_OBJECT_EX), READ_ONLY(Span, shape, T_OBJECT_EX),
    READ_ONLY(Span, dtype, T_OBJECT_EX),  READ_ONLY(Span, nbytes, T_ULONGLONG),
    MEMBER(Span, tensor, T_OBJECT),       READ_ONLY(Span, library, T_OBJECT),
    MEMBER(Span, pinned, T_OBJECT),       MEMBER(Span, unordered, T_BOOL),
    MEMBER(Span, output, T_BOOL),         MEMBER(Span, read_only, T_BOOL),
    MEMBER(Span, on_host, T_BOOL),        {0}};
static PyGetSetDef properties[] = {{"tentative", (getter)span_tentative, NULL, NULL, NULL},
                                   {"address", (getter)span_address, NULL, NULL, NULL},
                                   {"allocation", (getter)span_allocation, NULL, NULL, NULL},
                                   {"history", (getter)span_history, NULL, NULL, NULL},
                                   {"packet_flags", (getter)span_packet_flags, NULL, NULL, NULL},
                                   {0}};
static PyMethodDef methods[] = {METHOD("derive", span_derive, METH_FASTCALL),
                                METHOD("slice", span_slice, METH_O),
                                METHOD("of_tensor", span_of_tensor, METH_FASTCALL),
                                METHOD("launch_access", span_launch_access, METH_O),
                                {0}};
static PyType_Slot slots[] = {COLLECTION_SLOTS(span),   {Py_tp_new, span_new},
                              {Py_tp_members, members}, {Py_tp_getset, properties},
                              {Py_tp_methods, methods}, {0}};

PyType_Spec span_spec = {"hsastream.native._launch.Span", sizeof(Span), 0,
                         TYPE_FLAGS & ~Py_TPFLAGS_BASETYPE, slots};
