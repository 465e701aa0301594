/* Takes blocks from the regions of `engine.memory`, and puts them back when they are dropped.
 *
 * A shelf is a list of the regions of one block size that have a free block. Whoever holds the GIL
 * may drop an Allocation, and that runs no bytecode. */
#include "launch.h"

enum { SMALLEST_BLOCK = 256, LARGEST_SHARED_BLOCK = 256 << 10, GRANULE = 64 << 10 };

typedef struct {
    PyObject base;
    REFERENCES(engine, *shelves, *dtypes, *byte, *dropped);
    uint64_t thread, used, empty_bytes;
    char open;
} Pool;

typedef struct {
    PyObject base;
    REFERENCES(pool, *shelf, *memory);
    uint64_t address, size, block_size;
    uint64_t emptied; /* higher for a region that became empty later */
    uint32_t *free, free_count, count;
    bool on_host;
} Region;

typedef struct {
    PyObject base;
    REFERENCES(memory, *owner, *clearing, *history);
    PyObject *weak_references;
    uint64_t address;
    char exported;
} Allocation;

static void give_back(Region *region, uint64_t address) {
    static uint64_t clock;
    Pool *pool = (Pool *)region->pool;
    if (!pool || !present(region->shelf)) return; /* the pool has closed */
    region->free[region->free_count++] = (address - region->address) / region->block_size;
    pool->used -= region->block_size;
    if (region->free_count == 1 && PyList_Append(region->shelf, (PyObject *)region))
        PyErr_WriteUnraisable(NULL);
    if (region->free_count < region->count) return;
    region->emptied = ++clock;
    pool->empty_bytes += region->size;
    if (pool->dropped) wake_if_armed(pool->dropped);
}

static int allocation_traverse(PyObject *self, visitproc visit, void *arg) {
    return visit_references(self, COUNT_REFERENCES(Allocation), visit, arg);
}

static int allocation_clear(PyObject *object) {
    Allocation *self = (Allocation *)object;
    if (self->weak_references && !Py_REFCNT(object)) PyObject_ClearWeakRefs(object);
    if (self->owner && PyObject_TypeCheck(self->owner, RegionType))
        give_back((Region *)self->owner, self->address);
    clear_references(self, COUNT_REFERENCES(Allocation));
    return 0;
}

DEFINE_DEALLOC(allocation)

static int allocation_init(Allocation *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *memory, *owner;
    if (!PyArg_ParseTuple(args, "UO|K", &memory, &owner, &self->address)) return -1;
    replace(&self->memory, memory);
    replace(&self->owner, owner);
    return 0;
}

static PyMemberDef allocation_members[] = {
    READ_ONLY(Allocation, memory, T_OBJECT_EX),
    MEMBER(Allocation, owner, T_OBJECT_EX),
    MEMBER(Allocation, clearing, T_OBJECT),
    MEMBER(Allocation, history, T_OBJECT),
    READ_ONLY(Allocation, address, T_ULONGLONG),
    MEMBER(Allocation, exported, T_BOOL),
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Allocation, weak_references), READONLY, NULL},
    {0}};
static PyType_Slot allocation_slots[] = {COLLECTION_SLOTS(allocation),
                                         {Py_tp_new, PyType_GenericNew},
                                         {Py_tp_init, allocation_init},
                                         {Py_tp_members, allocation_members},
                                         {0}};

PyType_Spec allocation_spec = {"hsastream.native._launch.Allocation", sizeof(Allocation), 0,
                               TYPE_FLAGS, allocation_slots};

DEFINE_COLLECTION(region, Region)

static void region_dealloc(Region *self) {
    PyMem_Free(self->free);
    free_object(self, region_clear);
}

static int region_init(Region *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *pool, *memory;
    if (!PyArg_ParseTuple(args, "O!UKKK", PoolType, &pool, &memory, &self->address, &self->size,
                          &self->block_size))
        return -1;
    if (self->free || !self->block_size || self->block_size > self->size) {
        PyErr_SetString(PyExc_ValueError, "a region is made once, and holds a block");
        return -1;
    }
    self->count = self->size / self->block_size;
    if (!(self->free = PyMem_Calloc(self->count, sizeof *self->free))) return PyErr_NoMemory(), -1;
    for (self->free_count = 0; self->free_count < self->count; self->free_count++)
        self->free[self->free_count] = self->count - 1 - self->free_count;
    self->pool = Py_NewRef(pool);
    self->memory = Py_NewRef(memory);
    self->on_host = !PyUnicode_Compare(memory, names.host);
    return 0;
}

static PyObject *region_empty(Region *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->free_count == self->count);
}

static PyMemberDef region_members[] = {MEMBER(Region, shelf, T_OBJECT),
                                       READ_ONLY(Region, memory, T_OBJECT_EX),
                                       READ_ONLY(Region, address, T_ULONGLONG),
                                       READ_ONLY(Region, size, T_ULONGLONG),
                                       READ_ONLY(Region, block_size, T_ULONGLONG),
                                       READ_ONLY(Region, emptied, T_ULONGLONG),
                                       {0}};
static PyGetSetDef region_properties[] = {{"empty", (getter)region_empty, NULL, NULL, NULL}, {0}};
static PyType_Slot region_slots[] = {
    COLLECTION_SLOTS(region),        {Py_tp_new, PyType_GenericNew},    {Py_tp_init, region_init},
    {Py_tp_members, region_members}, {Py_tp_getset, region_properties}, {0}};

PyType_Spec region_spec = {"hsastream.native._launch.Region", sizeof(Region), 0, TYPE_FLAGS,
                           region_slots};

/* Powers of two while small, then eight steps to each doubling. */
static uint64_t block_for(uint64_t size) {
    if (size <= SMALLEST_BLOCK) return SMALLEST_BLOCK;
    uint64_t half = 1ull << (63 - __builtin_clzll(size - 1));
    if (half < LARGEST_SHARED_BLOCK) return 2 * half;
    uint64_t step = half / 8 > GRANULE ? half / 8 : GRANULE;
    return (size + step - 1) / step * step;
}

PyObject *block_size(PyObject *Py_UNUSED(module), PyObject *size) {
    Py_ssize_t bytes = PyLong_AsSsize_t(size);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(block_for(bytes));
}

/* A Span with no history on the shelf's latest block, or None. */
static PyObject *take_from(Pool *self, PyObject *shelf, uint64_t size, PyObject *shape,
                           PyObject *dtype) {
    /* These come first, as making one may collect garbage, which changes the shelf. */
    Allocation *allocation = (Allocation *)new_object(AllocationType);
    Span *span = allocation ? new_span(self->engine, (PyObject *)allocation, shape, dtype) : NULL;
    Py_XDECREF((PyObject *)allocation);
    if (!span) return NULL;
    Py_ssize_t count = shelf ? PyList_Size(shelf) : 0;
    Region *region = count > 0 ? (Region *)PyList_GetItem(shelf, count - 1) : NULL;
    if (!region) {
        Py_DECREF(span);
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    if (region->free_count == region->count) self->empty_bytes -= region->size;
    self->used += region->block_size;
    allocation->owner = Py_NewRef((PyObject *)region);
    allocation->memory = Py_NewRef(region->memory);
    allocation->address = region->address + region->free[--region->free_count] * region->block_size;
    span->address = allocation->address;
    span->nbytes = size;
    span->on_host = region->on_host;
    if (!region->free_count && PyList_SetSlice(shelf, count - 1, count, NULL)) Py_CLEAR(span);
    return (PyObject *)span;
}

static PyObject *take_fitting(Pool *self, PyObject *memory, uint64_t size, PyObject *shape,
                              PyObject *dtype) {
    bool usable = self->open && self->thread == (uint64_t)pthread_self();
    PyObject *shelves = usable ? PyDict_GetItem(self->shelves, memory) : NULL;
    if (!shelves) Py_RETURN_NONE;
    PyObject *key = PyLong_FromUnsignedLongLong(block_for(size));
    if (!key) return NULL;
    PyObject *shelf = PyDict_GetItem(shelves, key);
    Py_DECREF(key);
    return take_from(self, shelf, size, shape, dtype);
}

/* Takes the size and the kind of memory. */
static PyObject *pool_take(Pool *self, PyObject *const *args, Py_ssize_t count) {
    Py_ssize_t size = expect_count(count, 2) ? PyLong_AsSsize_t(args[0]) : -1;
    return PyErr_Occurred() ? NULL
                            : take_fitting(self, args[1], size, names.empty_tuple, self->byte);
}

/* Takes the shelf and the size. */
static PyObject *pool_take_from(Pool *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 2) || !expect_type(args[0], &PyList_Type)) return NULL;
    Py_ssize_t size = PyLong_AsSsize_t(args[1]);
    return PyErr_Occurred() ? NULL : take_from(self, args[0], size, names.empty_tuple, self->byte);
}

/* The size of a buffer, if its shape is plainly right and its block is one of several in a region.
 * Anything larger than such a block otherwise. */
static uint64_t small_size(PyObject *shape, uint64_t size) {
    for (Py_ssize_t axis = 0; axis < Py_SIZE(shape) && size <= LARGEST_SHARED_BLOCK; axis++) {
        PyObject *length = PyTuple_GetItem(shape, axis);
        int overflow;
        long items = PyLong_CheckExact(length) ? PyLong_AsLongAndOverflow(length, &overflow) : -1;
        size = items < 0 || items > LARGEST_SHARED_BLOCK ? UINT64_MAX : size * items;
    }
    return size;
}

/* Takes the shape, the dtype and the kind of memory, as the user gave them. */
static PyObject *pool_small_buffer(Pool *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 3)) return NULL;
    PyObject *known = PyDict_GetItem(self->dtypes, args[1]);
    if (!known) Py_RETURN_NONE;
    PyObject *shape = PyTuple_CheckExact(args[0]) ? Py_NewRef(args[0]) : PyTuple_Pack(1, args[0]);
    if (!shape) return NULL;
    uint64_t size = small_size(shape, PyLong_AsUnsignedLongLong(PyTuple_GetItem(known, 1)));
    PyObject *span = size <= LARGEST_SHARED_BLOCK
                         ? take_fitting(self, args[2], size, shape, PyTuple_GetItem(known, 0))
                         : Py_NewRef(Py_None);
    Py_DECREF(shape);
    if (present(span) && !(((Span *)span)->history = new_history(((Span *)span)->address, size)))
        Py_CLEAR(span);
    return span;
}

static bool has_shape(const Py_buffer *array, PyObject *shape) {
    bool same = array->ndim == PyTuple_Size(shape);
    for (int axis = 0; same && axis < array->ndim; axis++)
        same = array->shape[axis] == PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
    return same;
}

static PyObject *stage(Pool *self, Span *target, const Py_buffer *array) {
    PyObject *staged =
        take_fitting(self, names.host, target->nbytes, names.empty_tuple, self->byte);
    if (!present(staged)) return staged;
    memcpy((char *)((Span *)staged)->address, array->buf, target->nbytes);
    PyObject *op = copy_op(NULL, (PyObject *[]){(PyObject *)target, staged}, 2);
    Py_DECREF(staged);
    return op;
}

/* Takes the target, a NumPy array, and the most bytes. Only what is plainly right passes here. */
static PyObject *pool_small_upload(Pool *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 3)) return NULL;
    Span *target = span_of(args[0]);
    if (!target || target->tentative || target->engine != self->engine || target->read_only ||
        target->nbytes > PyLong_AsUnsignedLongLong(args[2]))
        Py_RETURN_NONE;
    PyObject *dtype = PyObject_GetAttr(args[1], names.dtype);
    Py_XDECREF(dtype);
    Py_buffer array;
    if (dtype != target->dtype || PyObject_GetBuffer(args[1], &array, PyBUF_ND)) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    PyObject *op =
        has_shape(&array, target->shape) ? stage(self, target, &array) : Py_NewRef(Py_None);
    PyBuffer_Release(&array);
    return op;
}

DEFINE_COLLECTION(pool, Pool)
DEFINE_DEALLOC(pool)

static PyMemberDef pool_members[] = {
    MEMBER(Pool, engine, T_OBJECT_EX),      MEMBER(Pool, shelves, T_OBJECT_EX),
    MEMBER(Pool, dtypes, T_OBJECT_EX),      MEMBER(Pool, byte, T_OBJECT_EX),
    MEMBER(Pool, dropped, T_OBJECT_EX),     MEMBER(Pool, thread, T_ULONGLONG),
    MEMBER(Pool, used, T_ULONGLONG),        MEMBER(Pool, open, T_BOOL),
    MEMBER(Pool, empty_bytes, T_ULONGLONG), {0}};
static PyMethodDef pool_methods[] = {METHOD("take", pool_take, METH_FASTCALL),
                                     METHOD("small_upload", pool_small_upload, METH_FASTCALL),
                                     METHOD("take_from", pool_take_from, METH_FASTCALL),
                                     METHOD("small_buffer", pool_small_buffer, METH_FASTCALL),
                                     {0}};
static PyType_Slot pool_slots[] = {COLLECTION_SLOTS(pool),
                                   {Py_tp_new, PyType_GenericNew},
                                   {Py_tp_members, pool_members},
                                   {Py_tp_methods, pool_methods},
                                   {0}};

PyType_Spec pool_spec = {"hsastream.native._launch.Pool", sizeof(Pool), 0, TYPE_FLAGS, pool_slots};
