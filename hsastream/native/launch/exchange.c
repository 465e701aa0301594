/* Takes tensors in through DLPack's exchange table, by which a library shows one without running
 * Python. `interop.tensors` checks each layout once, and is called for all that is not known. */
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

/* What DLPack does not show of a PyTorch tensor. A `tensor` is an `at::Tensor`, whose one field is
 * its `impl`. A status of 0 is success. */
typedef struct {
    bool (*is_negated)(const void *tensor);
    int32_t (*storage_size)(const void *tensor, int64_t *bytes);
    int32_t (*storage_offset)(const void *tensor, int64_t *items);
    bool (*requires_grad)(const void *impl);
    bool (*grad_enabled)(void);
    void *(*grad_fn)(const void *tensor);
    void *(*view_state)(const void *tensor);
} TorchCalls;

/* The base of `interop.libraries.Library`. */
typedef struct {
    PyObject base;
    REFERENCES(table, *bump);
    TorchCalls torch;
    const Exchange *exchange;
    int device_type, device_id;
    uint64_t default_stream;
    char sets_flags, shows_stream, stream_ordered;
    char hides_state; /* whether a tensor with a known layout can still be unfit */
} Producer;

typedef struct {
    PyObject base;
    REFERENCES(producers, *known, *inspect);
} Intake;

static const Exchange *open_table(PyObject *capsule) {
    const Exchange *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    while (table && table->major != 1)
        table = table->older;
    if (!table && !PyErr_Occurred())
        PyErr_SetString(PyExc_BufferError, "its exchange table is not of DLPack 1");
    return table;
}

enum { RECENT_LAYOUTS = 1024, LAYOUT_BYTES = 128 };

static bool holds(PyObject *bytes, const char *text, size_t size) {
    return bytes && (size_t)Py_SIZE(bytes) == size && !memcmp(PyBytes_AsString(bytes), text, size);
}

/* As `abi.dlpack.unpack` reads it. A recent one is given again, as it has its hash already. */
static PyObject *pack(const Tensor *tensor, uint64_t flags) {
    static PyObject *recent[RECENT_LAYOUTS];
    const size_t fixed = offsetof(Tensor, shape), axes = tensor->ndim * sizeof(int64_t);
    const size_t size = fixed + sizeof flags + (tensor->strides ? 2 : 1) * axes;
    char usual[LAYOUT_BYTES], *text = size <= sizeof usual ? usual : PyMem_Malloc(size);
    if (!text) return PyErr_NoMemory();
    Tensor first = *tensor;
    first.data += first.byte_offset;
    char *place = mempcpy(mempcpy(text, &first, fixed), &flags, sizeof flags);
    if (axes) place = mempcpy(place, tensor->shape, axes);
    if (axes && tensor->strides) memcpy(place, tensor->strides, axes);
    PyObject **packed = &recent[(first.data * 0x9e3779b97f4a7c15 >> 40) % RECENT_LAYOUTS];
    if (!holds(*packed, text, size)) {
        Py_CLEAR(*packed);
        *packed = PyBytes_FromStringAndSize(text, size);
    }
    if (text != usual) PyMem_Free(text);
    return Py_XNewRef(*packed);
}

static PyObject *producer_layout(Producer *self, PyObject *value) {
    const Exchange *exchange = self->exchange;
    if (!exchange) return PyErr_Format(PyExc_TypeError, "it has no exchange table");
    if (exchange->show && !self->sets_flags) {
        Tensor tensor;
        return exchange->show(value, &tensor) ? NULL : pack(&tensor, 0);
    }
    Managed *managed;
    if (exchange->export(value, &managed)) return NULL;
    PyObject *packed = pack(&managed->tensor, managed->flags);
    if (managed->deleter) managed->deleter(managed);
    return packed;
}

static bool ask_stream(const Producer *self, uint64_t *stream) {
    void *current = NULL;
    if (self->exchange->current_stream(self->device_type, self->device_id, &current)) return false;
    *stream = current ? (uint64_t)current : self->default_stream;
    return true;
}

static PyObject *producer_table_stream(Producer *self, PyObject *Py_UNUSED(nothing)) {
    uint64_t stream;
    if (!self->exchange) return PyErr_Format(PyExc_TypeError, "it has no exchange table");
    return ask_stream(self, &stream) ? PyLong_FromUnsignedLongLong(stream) : NULL;
}

static PyObject *producer_use_torch_calls(Producer *self, PyObject *args) {
    TorchCalls *calls = &self->torch;
    if (!PyArg_ParseTuple(args, "KKKKKKK", &calls->is_negated, &calls->storage_size,
                          &calls->storage_offset, &calls->requires_grad, &calls->grad_enabled,
                          &calls->grad_fn, &calls->view_state))
        return NULL;
    Py_RETURN_NONE;
}

/* Takes the table or None, and the device's type, number and default stream. */
static int producer_init(Producer *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *table;
    if (!PyArg_ParseTuple(args, "OiiK", &table, &self->device_type, &self->device_id,
                          &self->default_stream))
        return -1;
    replace(&self->table, table);
    return table == Py_None || (self->exchange = open_table(table)) ? 0 : -1;
}

DEFINE_COLLECTION(producer, Producer)
DEFINE_DEALLOC(producer)

static PyMemberDef producer_members[] = {READ_ONLY(Producer, table, T_OBJECT),
                                         MEMBER(Producer, bump, T_OBJECT),
                                         MEMBER(Producer, hides_state, T_BOOL),
                                         MEMBER(Producer, sets_flags, T_BOOL),
                                         MEMBER(Producer, shows_stream, T_BOOL),
                                         MEMBER(Producer, stream_ordered, T_BOOL),
                                         {0}};
static PyMethodDef producer_methods[] = {
    METHOD("layout", producer_layout, METH_O),
    METHOD("table_stream", producer_table_stream, METH_NOARGS),
    METHOD("use_torch_calls", producer_use_torch_calls, METH_VARARGS),
    {0}};
static PyType_Slot producer_slots[] = {
    COLLECTION_SLOTS(producer),        {Py_tp_new, PyType_GenericNew},
    {Py_tp_init, producer_init},       {Py_tp_members, producer_members},
    {Py_tp_methods, producer_methods}, {0}};

PyType_Spec producer_spec = {"hsastream.native._launch.Producer", sizeof(Producer), 0, TYPE_FLAGS,
                             producer_slots};

/* DLPack shows neither lazy negation nor a storage that has shrunk, so both are asked each time. */
static bool is_sound(const Producer *producer, PyObject *value, const Span *known,
                     PyObject *layout) {
    if (!producer->hides_state) return true;
    const TorchCalls *torch = &producer->torch;
    const void *tensor = value + 1;
    int64_t size, offset;
    if (!torch->is_negated || torch->is_negated(tensor) || torch->storage_size(tensor, &size) ||
        torch->storage_offset(tensor, &offset))
        return false;
    uint8_t bits = PyBytes_AsString(layout)[offsetof(Tensor, bits)];
    return offset * bits / 8 + known->nbytes <= (uint64_t)size;
}

static PyObject *recall(Intake *self, PyObject *value) {
    Producer *producer = (Producer *)PyDict_GetItem(self->producers, (PyObject *)Py_TYPE(value));
    PyObject *layout = producer && producer->exchange ? producer_layout(producer, value) : NULL;
    Span *known = layout ? (Span *)Py_XNewRef(PyDict_GetItem(self->known, layout)) : NULL;
    bool sound = known && is_sound(producer, value, known, layout);
    PyObject *span = sound ? span_for(known, value, (PyObject *)producer) : NULL;
    Py_XDECREF(layout);
    Py_XDECREF((PyObject *)known);
    return span;
}

PyObject *take_in(PyObject *adopt, PyObject *value) {
    if (!Py_IS_TYPE(adopt, IntakeType)) return PyObject_CallFunctionObjArgs(adopt, value, NULL);
    PyObject *span = recall((Intake *)adopt, value);
    if (span || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))) return span;
    PyErr_Clear(); /* `inspect` says what is wrong */
    return PyObject_CallFunctionObjArgs(((Intake *)adopt)->inspect, value, NULL);
}

static PyObject *intake_call(PyObject *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    return expect_count(PyTuple_Size(args), 1) ? take_in(self, PyTuple_GetItem(args, 0)) : NULL;
}

/* Each layout that is known has an allocation of its own. */
static PyObject *intake_still_knows(Intake *self, PyObject *value) {
    if (!expect_type(value, SpanType)) return NULL;
    const Span *before = (Span *)value;
    Span *now = present(before->tensor) ? (Span *)recall(self, before->tensor) : NULL;
    bool same = now && now->allocation == before->allocation;
    Py_XDECREF((PyObject *)now);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    return PyBool_FromLong(same);
}

static PyObject *intake_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *producers, *known, *inspect;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyDict_Type, &producers, &PyDict_Type, &known, &inspect))
        return NULL;
    Intake *self = (Intake *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->producers = Py_NewRef(producers);
    self->known = Py_NewRef(known);
    self->inspect = Py_NewRef(inspect);
    return (PyObject *)self;
}

DEFINE_COLLECTION(intake, Intake)
DEFINE_DEALLOC(intake)

static PyMethodDef intake_methods[] = {METHOD("still_knows", intake_still_knows, METH_O), {0}};
static PyType_Slot intake_slots[] = {{Py_tp_methods, intake_methods},
                                     COLLECTION_SLOTS(intake),
                                     {Py_tp_new, intake_new},
                                     {Py_tp_call, intake_call},
                                     {0}};

PyType_Spec intake_spec = {"hsastream.native._launch.Intake", sizeof(Intake), 0,
                           TYPE_FLAGS & ~Py_TPFLAGS_BASETYPE, intake_slots};

static Producer *producer_of(const Access *access) {
    return present(access->span->tensor) ? (Producer *)access->span->library : NULL;
}

int current_stream_of(const Op *op, uint64_t *stream) {
    const Producer *first = NULL;
    for (const Access *access = op->accesses; access < op->accesses + op->access_count; access++) {
        const Producer *producer = producer_of(access);
        if (!producer) continue;
        if (!producer->exchange || !producer->shows_stream ||
            (first && producer->exchange != first->exchange))
            return 0;
        first = producer;
    }
    return !first ? 0 : ask_stream(first, stream) ? 1 : -1;
}

/* False if autograd surely records nothing of how the tensor's values came about. */
static bool may_have_history(const Producer *producer, PyObject *value) {
    const TorchCalls *torch = &producer->torch;
    void *const *tensor = (void *const *)(value + 1);
    if (!torch->requires_grad) return true;
    return torch->requires_grad(*tensor) && torch->grad_enabled() &&
           (torch->grad_fn(tensor) || torch->view_state(tensor));
}

bool bump_written(const Op *op) {
    PyObject *written = NULL;
    const Producer *counter = NULL;
    bool done = true, recorded = false;
    for (const Access *access = op->accesses; done && access < op->accesses + op->access_count;
         access++) {
        const Producer *producer = producer_of(access);
        if (!producer || !(access->kind & WRITES) || !present(producer->bump)) continue;
        PyObject *tensor = access->span->tensor;
        counter = producer; /* only PyTorch counts writes */
        recorded = recorded || may_have_history(producer, tensor);
        done = (written || (written = PyList_New(0))) && !PyList_Append(written, tensor);
    }
    if (!done || !written) {
        Py_XDECREF(written);
        return done;
    }
    PyObject *result = PyObject_CallFunctionObjArgs(counter->bump, written, NULL);
    if (result && recorded) {
        Py_DECREF(result);
        result = PyObject_CallMethod((PyObject *)counter, "bar_gradients", "O", op);
    }
    Py_XDECREF(result);
    Py_DECREF(written);
    return result;
}

void let_go_of_tensors(const Op *op) {
    for (const Access *access = op->accesses; access < op->accesses + op->access_count; access++) {
        const Producer *producer = producer_of(access);
        if (producer && producer->stream_ordered && !present(access->span->pinned))
            Py_CLEAR(access->span->tensor);
    }
}

PyObject *bump_versions(PyObject *Py_UNUSED(module), PyObject *op) {
    return expect_type(op, OpType) && bump_written((Op *)op) ? Py_NewRef(Py_None) : NULL;
}

PyObject *release_tensors(PyObject *Py_UNUSED(module), PyObject *op) {
    if (!expect_type(op, OpType)) return NULL;
    let_go_of_tensors((Op *)op);
    Py_RETURN_NONE;
}
