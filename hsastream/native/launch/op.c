/* An Op is the record of some work, and a Span is a range of memory that it uses. */
#include "launch.h"

DEFINE_COLLECTION(span, Span)
DEFINE_DEALLOC(span)

/* Takes the address, the size, the shape and the dtype. */
static PyObject *make_span(PyObject *engine, PyObject *allocation, PyObject *history,
                           PyObject *const *place) {
    uint64_t address = PyLong_AsUnsignedLongLong(place[0]);
    uint64_t nbytes = PyLong_AsUnsignedLongLong(place[1]);
    Span *self = PyErr_Occurred() ? NULL : (Span *)PyType_GenericAlloc(SpanType, 0);
    if (!self) return NULL;
    self->engine = Py_NewRef(engine);
    self->allocation = Py_NewRef(allocation);
    self->history = Py_XNewRef(history);
    self->address = address;
    self->nbytes = nbytes;
    self->shape = Py_NewRef(place[2]);
    self->dtype = Py_NewRef(place[3]);
    return (PyObject *)self;
}

static PyObject *span_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                          PyObject *Py_UNUSED(keywords)) {
    PyObject *engine, *allocation, *history, *place[4];
    if (!PyArg_UnpackTuple(args, "Span", 7, 7, &engine, &allocation, &history, &place[0], &place[1],
                           &place[2], &place[3]))
        return NULL;
    return make_span(engine, allocation, history, place);
}

static PyObject *span_derive(Span *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 4)) return NULL;
    Span *other = (Span *)make_span(self->engine, self->allocation, self->history, args);
    if (!other) return NULL;
    other->unordered = self->unordered;
    other->read_only = self->read_only;
    other->on_host = self->on_host;
    if (other->address == self->address && other->nbytes == self->nbytes)
        other->segments = Py_XNewRef(self->segments);
    return (PyObject *)other;
}

static PyMemberDef span_members[] = {
    READ_ONLY(Span, engine, T_OBJECT_EX),  READ_ONLY(Span, allocation, T_OBJECT_EX),
    MEMBER(Span, history, T_OBJECT_EX),    READ_ONLY(Span, shape, T_OBJECT_EX),
    READ_ONLY(Span, dtype, T_OBJECT_EX),   MEMBER(Span, segments, T_OBJECT),
    READ_ONLY(Span, address, T_ULONGLONG), READ_ONLY(Span, nbytes, T_ULONGLONG),
    MEMBER(Span, unordered, T_BOOL),       MEMBER(Span, read_only, T_BOOL),
    MEMBER(Span, on_host, T_BOOL),         {0}};
static PyMethodDef span_methods[] = {METHOD("derive", span_derive, METH_FASTCALL), {0}};
static PyType_Slot span_slots[] = {COLLECTION_SLOTS(span),
                                   {Py_tp_new, span_new},
                                   {Py_tp_members, span_members},
                                   {Py_tp_methods, span_methods},
                                   {0}};

PyType_Spec span_spec = {"hsastream.native._launch.Span", sizeof(Span), 0,
                         TYPE_FLAGS & ~Py_TPFLAGS_BASETYPE, span_slots};

static int op_traverse(Op *self, visitproc visit, void *arg) {
    for (Py_ssize_t index = 0; index < self->access_count; index++)
        Py_VISIT(self->accesses[index].span);
    return visit_references(self, COUNT_REFERENCES(Op), visit, arg);
}

static int op_clear(PyObject *object) {
    Op *self = (Op *)object;
    while (self->access_count)
        Py_DECREF(self->accesses[--self->access_count].span);
    clear_references(self, COUNT_REFERENCES(Op));
    return 0;
}

static void op_dealloc(Op *self) {
    void *storage = self->accesses;
    free_object(self, op_clear);
    PyMem_Free(storage);
}

/* With room for so many accesses, and an image of this size that the caller fills. */
Op *new_op(PyObject *engine, int kind, PyObject *subject, Py_ssize_t accesses, Py_ssize_t size) {
    Op *self = (Op *)PyType_GenericAlloc(OpType, 0);
    if (!self) return NULL;
    if (!(self->accesses = PyMem_Malloc(accesses * sizeof(Access) + size))) {
        Py_DECREF(self);
        return (Op *)PyErr_NoMemory();
    }
    self->image = (char *)(self->accesses + accesses);
    self->kind = kind;
    self->size = size;
    self->alignment = 16;
    self->engine = Py_NewRef(engine);
    self->subject = Py_NewRef(subject);
    return self;
}

static PyObject *op_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                        PyObject *Py_UNUSED(keywords)) {
    PyObject *engine, *subject, *image, *accesses;
    int op_kind;
    if (!PyArg_ParseTuple(args, "OiOSO!", &engine, &op_kind, &subject, &image, &PyList_Type,
                          &accesses))
        return NULL;
    Py_ssize_t count = PyList_Size(accesses);
    Op *self = new_op(engine, op_kind, subject, count, PyBytes_Size(image));
    if (self) memcpy(self->image, PyBytes_AsString(image), self->size);
    for (Py_ssize_t index = 0; self && index < count; index++) {
        PyObject *access = PyList_GetItem(accesses, index), *span;
        int kind;
        if (access && PyArg_ParseTuple(access, "O!i", SpanType, &span, &kind))
            add_access(self, (Span *)span, (unsigned)kind % KINDS);
        else
            Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static PyObject *op_image(Op *self, void *Py_UNUSED(closure)) {
    return PyBytes_FromStringAndSize(self->image, self->size);
}

static PyObject *op_accesses(Op *self, void *Py_UNUSED(closure)) {
    PyObject *list = PyList_New(self->access_count);
    for (Py_ssize_t index = 0; list && index < self->access_count; index++) {
        Access access = self->accesses[index];
        PyObject *pair = Py_BuildValue("Oi", access.span, access.kind);
        if (!pair || PyList_SetItem(list, index, pair)) Py_CLEAR(list);
    }
    return list;
}

static PyMemberDef op_members[] = {READ_ONLY(Op, engine, T_OBJECT_EX),
                                   READ_ONLY(Op, subject, T_OBJECT_EX),
                                   MEMBER(Op, signature, T_OBJECT),
                                   MEMBER(Op, grid, T_OBJECT),
                                   MEMBER(Op, block, T_OBJECT),
                                   MEMBER(Op, steps, T_OBJECT),
                                   MEMBER(Op, parts, T_OBJECT),
                                   MEMBER(Op, keeps, T_OBJECT),
                                   MEMBER(Op, tensors, T_OBJECT),
                                   MEMBER(Op, call, T_OBJECT),
                                   READ_ONLY(Op, size, T_PYSSIZET),
                                   MEMBER(Op, alignment, T_ULONGLONG),
                                   MEMBER(Op, shared, T_ULONGLONG),
                                   MEMBER(Op, rpc, T_INT),
                                   MEMBER(Op, flags, T_INT),
                                   READ_ONLY(Op, kind, T_INT),
                                   {0}};
static PyGetSetDef op_properties[] = {{"image", (getter)op_image, NULL, NULL, NULL},
                                      {"accesses", (getter)op_accesses, NULL, NULL, NULL},
                                      {0}};
static PyType_Slot op_slots[] = {COLLECTION_SLOTS(op),
                                 {Py_tp_new, op_new},
                                 {Py_tp_members, op_members},
                                 {Py_tp_getset, op_properties},
                                 {0}};

PyType_Spec op_spec = {"hsastream.native._launch.Op", sizeof(Op), 0,
                       TYPE_FLAGS & ~Py_TPFLAGS_BASETYPE, op_slots};
