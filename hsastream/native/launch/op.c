/* An Op is the record of some work. */
#include "launch.h"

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
    Op *self = (Op *)new_object(OpType);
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
        if (access && PyArg_ParseTuple(access, "O!i", SpanType, &span, &kind) &&
            settle((Span *)span))
            add_access(self, (Span *)span, (unsigned)kind % KINDS);
        else
            Py_CLEAR(self);
    }
    return (PyObject *)self;
}

/* Takes the target and the source, which must not overlap. */
PyObject *copy_op(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 2) || !expect_type(args[0], SpanType) ||
        !expect_type(args[1], SpanType))
        return NULL;
    Span *target = (Span *)args[0], *source = (Span *)args[1];
    if (!settle(target) || !settle(source)) return NULL;
    PyObject *label = names.copy_labels[!!source->on_host][!!target->on_host];
    Op *self = new_op(target->engine, OP_TRANSFER, label, 2, sizeof(hs_packet));
    if (!self) return NULL;
    hs_packet packet = {.header = HS_HEADER(HS_PACKET_VENDOR),
                        .setup = HS_COPY,
                        .copy = {target->address, source->address, source->nbytes},
                        .flags = source->on_host || target->on_host ? HS_HOST_MEMORY : 0};
    if (!source->nbytes) packet = (hs_packet){.header = HS_HEADER(HS_PACKET_BARRIER_AND)};
    memcpy(self->image, &packet, sizeof packet);
    add_access(self, source, TRANSFER);
    add_access(self, target, OVERWRITE);
    return (PyObject *)self;
}

static PyObject *op_image(Op *self, void *Py_UNUSED(closure)) {
    return PyBytes_FromStringAndSize(self->image, self->size);
}

static PyObject *op_accesses(Op *self, void *only_tensors) {
    if (only_tensors && !self->borrows) Py_RETURN_NONE;
    PyObject *list = PyList_New(0);
    for (Py_ssize_t index = 0; list && index < self->access_count; index++) {
        Access access = self->accesses[index];
        if (only_tensors && !present(access.span->tensor)) continue;
        PyObject *pair = Py_BuildValue("Oi", access.span, access.kind);
        if (!pair || PyList_Append(list, pair)) Py_CLEAR(list);
        Py_XDECREF(pair);
    }
    return list;
}

static PyMemberDef op_members[] = {READ_ONLY(Op, engine, T_OBJECT_EX),
                                   MEMBER(Op, subject, T_OBJECT_EX),
                                   MEMBER(Op, signature, T_OBJECT),
                                   MEMBER(Op, grid, T_OBJECT),
                                   MEMBER(Op, block, T_OBJECT),
                                   MEMBER(Op, steps, T_OBJECT),
                                   MEMBER(Op, parts, T_OBJECT),
                                   MEMBER(Op, keeps, T_OBJECT),
                                   READ_ONLY(Op, borrows, T_BOOL),
                                   MEMBER(Op, call, T_OBJECT),
                                   READ_ONLY(Op, size, T_PYSSIZET),
                                   MEMBER(Op, alignment, T_ULONGLONG),
                                   MEMBER(Op, shared, T_ULONGLONG),
                                   MEMBER(Op, rpc, T_INT),
                                   MEMBER(Op, flags, T_INT),
                                   READ_ONLY(Op, kind, T_INT),
                                   MEMBER(Op, hides, T_BOOL),
                                   MEMBER(Op, listed, T_BOOL),
                                   {0}};
static PyGetSetDef op_properties[] = {{"image", (getter)op_image, NULL, NULL, NULL},
                                      {"accesses", (getter)op_accesses, NULL, NULL, NULL},
                                      {"tensors", (getter)op_accesses, NULL, NULL, "only"},
                                      {0}};
static PyType_Slot op_slots[] = {COLLECTION_SLOTS(op),
                                 {Py_tp_new, op_new},
                                 {Py_tp_members, op_members},
                                 {Py_tp_getset, op_properties},
                                 {0}};

PyType_Spec op_spec = {"hsastream.native._launch.Op", sizeof(Op), 0,
                       TYPE_FLAGS & ~Py_TPFLAGS_BASETYPE, op_slots};
