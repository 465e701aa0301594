/* The first step of a launch: walks a kernel's table, checking and packing each value.
 *
 * Only what is plainly right passes here. Anything else goes to a method of the Python subclass,
 * which converts it or explains the refusal. */
#include "launch.h"
#include <math.h>

/* As `args.rows.Kind`. */
enum { OTHER, POINTER, INTEGER, FLOAT32, FLOAT64, STRUCT };

enum { PLAIN_DEPTH = 8 }; /* of the tuples in a struct's value */

typedef struct Row {
    int kind, writes, hides;
    Py_ssize_t offset, size, pointers, member_count;
    struct Row *members; /* of a struct, with offsets that count from its start */
    long long least;
    unsigned long long most, multiple;
    PyObject *accepted; /* a set: of a pointer's dtypes, or of a number's types */
} Row;

/* As `abi.packet.Quantity`. Most have three axes. */
enum {
    ITEMS = 0,
    BLOCK = 3,
    OFFSET = 6,
    DIMENSIONS = 9,
    SHARED = 10,
    GROUPS = 11,
    WHOLE_GROUPS = 14,
    REMAINDER = 17,
    QUANTITIES = 20,
};

typedef struct {
    int quantity, offset, size;
    uint64_t base; /* what the image has there */
} Field;

typedef struct {
    uint64_t size[3];
    int dimensions;
} Sizes;

typedef struct {
    PyObject base;
    REFERENCES(engine, *adopt, *subject, *links, *row_objects, *image, *implicit, *cover_type,
               *exactly_type);
    Row *rows;
    Field *fields;
    Py_ssize_t row_count, field_count, pointer_count;
    Sizes most_block, most_groups, most_items, default_blocks[3];
    unsigned long long most_group_size, least_shared, most_shared, alignment;
    int fixed_block, partial_groups, rpc;
    /* If groups run together, only the driver knows how many can. So C passes just the group size
     * and shared memory that Python has last allowed, up to so many groups. */
    int together;
    Sizes cluster;
    unsigned long long allowed_size, allowed_shared, allowed_groups;
    char overridden; /* whether the subclass has a `prepare` of its own */
} Table;

PyObject *table_links(PyObject *table) {
    return present(table) && PyObject_TypeCheck(table, TableType) ? ((Table *)table)->links : NULL;
}

static bool read_count(PyObject *object, uint64_t *count) {
    if (!PyLong_CheckExact(object) && !PyIndex_Check(object)) return false;
    long long value = PyLong_AsLongLong(object);
    if (value == -1) PyErr_Clear();
    *count = value;
    return value >= 0;
}

/* One to three counts. */
static bool read_sizes(PyObject *object, Sizes *sizes) {
    *sizes = (Sizes){{1, 1, 1}, 1};
    if (PyLong_CheckExact(object)) return read_count(object, sizes->size);
    bool tuple = PyTuple_Check(object);
    if (!tuple && !PyList_CheckExact(object)) return read_count(object, sizes->size);
    Py_ssize_t count = tuple ? PyTuple_Size(object) : PyList_Size(object);
    if (count < 1 || count > 3) return false;
    sizes->dimensions = count;
    for (Py_ssize_t axis = 0; axis < count; axis++) {
        PyObject *size = tuple ? PyTuple_GetItem(object, axis) : PyList_GetItem(object, axis);
        if (!size) PyErr_Clear();
        if (!size || !read_count(size, &sizes->size[axis])) return false;
    }
    return true;
}

static bool counts_items(const Table *table, PyObject *sizes) {
    PyObject *type = (PyObject *)Py_TYPE(sizes);
    return type == table->cover_type || type == table->exactly_type;
}

/* Any other kind of tuple may mean something else than its counts. */
static bool is_special(PyObject *sizes) {
    return !PyTuple_CheckExact(sizes) && !PyLong_CheckExact(sizes) && PyTuple_Check(sizes);
}

static bool is_allowed(const Table *table, const uint64_t *values) {
    const uint64_t *block = values + BLOCK, *groups = values + GROUPS;
    for (int axis = 0; axis < 3; axis++)
        if (groups[axis] % table->cluster.size[axis]) return false;
    return block[0] * block[1] * block[2] == table->allowed_size &&
           values[SHARED] == table->allowed_shared &&
           (double)groups[0] * groups[1] * groups[2] <= table->allowed_groups;
}

static PyObject *table_allow(Table *table, PyObject *args) {
    if (!PyArg_ParseTuple(args, "KKK", &table->allowed_size, &table->allowed_shared,
                          &table->allowed_groups))
        return NULL;
    Py_RETURN_NONE;
}

static bool plain_geometry(Table *table, PyObject *const *asked, uint64_t *values) {
    bool exact = (PyObject *)Py_TYPE(asked[0]) == table->exactly_type;
    bool in_items = counts_items(table, asked[0]);
    if ((!in_items && is_special(asked[0])) || is_special(asked[1])) return false;
    Sizes grid, block;
    if (!read_sizes(asked[0], &grid) || !read_count(asked[2], &values[SHARED])) return false;
    const Sizes *usual = &table->default_blocks[grid.dimensions - 1];
    if (asked[1] == Py_None && (in_items || table->fixed_block))
        block = *usual;
    else if (!read_sizes(asked[1], &block))
        return false;
    if (table->fixed_block && memcmp(block.size, usual->size, sizeof block.size)) return false;
    for (int axis = 0; axis < 3; axis++) {
        uint64_t size = block.size[axis], count = grid.size[axis], groups = count, remainder = 0;
        if (!size || size > table->most_block.size[axis]) return false;
        if (in_items) {
            remainder = count % size;
            groups = count / size + (remainder != 0);
        }
        if (!exact) remainder = 0;
        if (groups > table->most_groups.size[axis]) return false;
        uint64_t items = exact ? count : groups * size;
        if (items > table->most_items.size[axis] || (remainder && !table->partial_groups))
            return false;
        values[ITEMS + axis] = items;
        values[BLOCK + axis] = size;
        values[OFFSET + axis] = 0;
        values[GROUPS + axis] = groups;
        values[WHOLE_GROUPS + axis] = groups - (remainder != 0);
        values[REMAINDER + axis] = remainder;
    }
    values[DIMENSIONS] = grid.dimensions > block.dimensions ? grid.dimensions : block.dimensions;
    if (values[SHARED] < table->least_shared) values[SHARED] = table->least_shared;
    return block.size[0] * block.size[1] * block.size[2] <= table->most_group_size &&
           values[SHARED] <= table->most_shared && (!table->together || is_allowed(table, values));
}

/* `asked` is the grid, the block and the dynamic shared memory. */
static bool find_geometry(Table *table, PyObject *const *asked, uint64_t *values) {
    if (plain_geometry(table, asked, values)) return true;
    PyObject *found =
        PyObject_CallMethod((PyObject *)table, "quantities", "OOO", asked[0], asked[1], asked[2]);
    for (int index = 0; found && index < QUANTITIES && !PyErr_Occurred(); index++) {
        PyObject *value = PyTuple_GetItem(found, index);
        values[index] = value ? PyLong_AsUnsignedLongLong(value) : 0;
    }
    Py_XDECREF(found);
    return !PyErr_Occurred();
}

/* Every processor that we run on is little-endian. The fixed sizes spare a call. */
static inline void store(char *place, uint64_t value, Py_ssize_t size) {
    switch (size) {
    case 8: memcpy(place, &value, 8); break;
    case 4: memcpy(place, &value, 4); break;
    case 2: memcpy(place, &value, 2); break;
    default: memcpy(place, &value, size);
    }
}

static bool accepts(const Row *row, void *key) { return PySet_Contains(row->accepted, key) == 1; }

static bool pack_pointer(const Table *table, const Row *row, const Span *span, char *place) {
    if (span->engine != table->engine || (row->writes && span->read_only) ||
        span->address & (row->multiple - 1) || !accepts(row, span->dtype))
        return false;
    store(place, span->address, 8);
    return true;
}

static bool pack_integer(const Row *row, PyObject *value, char *place) {
    if (!PyLong_CheckExact(value) && !accepts(row, Py_TYPE(value))) return false;
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow || (number == -1 && PyErr_Occurred()) || number < row->least ||
        (number > 0 && (uint64_t)number > row->most) || number & (row->multiple - 1))
        return false;
    store(place, number, row->size);
    return true;
}

static bool pack_real(const Row *row, PyObject *value, char *place) {
    if (!PyFloat_CheckExact(value) && !accepts(row, Py_TYPE(value))) return false;
    double wide = PyFloat_AsDouble(value);
    float narrow = wide;
    if (wide == -1 && PyErr_Occurred()) return false;
    if (row->kind == FLOAT64)
        memcpy(place, &wide, sizeof wide);
    else
        memcpy(place, &narrow, sizeof narrow);
    return row->kind == FLOAT64 || !isinf(narrow) || isinf(wide);
}

static bool convert(Table *table, Py_ssize_t index, PyObject *value, char *place) {
    PyErr_Clear();
    PyObject *number = PyLong_FromSsize_t(index);
    PyObject *bytes =
        number ? PyObject_CallMethodObjArgs((PyObject *)table, names.convert, number, value, NULL)
               : NULL;
    Py_XDECREF(number);
    Py_ssize_t size = bytes ? PyBytes_Size(bytes) : -1, room = table->rows[index].size;
    if (size >= 0) {
        memset(place, 0, room);
        memcpy(place, PyBytes_AsString(bytes), size < room ? size : room);
    }
    Py_XDECREF(bytes);
    return size >= 0;
}

static PyObject *adopt(Table *table, PyObject *value) {
    if (!table->adopt && !(table->adopt = PyObject_GetAttr(table->engine, names.adopt)))
        return NULL;
    return take_in(table->adopt, value);
}

static bool pack(Table *table, Op *op, Py_ssize_t index, PyObject *value);

static bool pack_tensor(Table *table, Op *op, Py_ssize_t index, PyObject *value, char *place) {
    PyObject *buffer = adopt(table, value);
    if (!buffer && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    bool packed =
        present(buffer) ? pack(table, op, index, buffer) : convert(table, index, value, place);
    Py_XDECREF(buffer);
    return packed;
}

/* Takes an `args.structs.Packed` apart. The Op has room for an access for each pointer field. */
static bool add_struct(const Row *row, Op *op, PyObject *packed, char *place) {
    PyObject *bytes, *accesses, *span;
    int hides, kind;
    if (!PyArg_ParseTuple(packed, "SO!p", &bytes, &PyList_Type, &accesses, &hides)) return false;
    if (Py_SIZE(bytes) != row->size || Py_SIZE(accesses) > row->pointers)
        return PyErr_Format(PyExc_ValueError, "a struct does not fit its parameter");
    memcpy(place, PyBytes_AsString(bytes), row->size);
    op->hides |= hides;
    for (Py_ssize_t index = 0; index < Py_SIZE(accesses); index++) {
        if (!PyArg_ParseTuple(PyList_GetItem(accesses, index), "O!i", SpanType, &span, &kind) ||
            !settle((Span *)span))
            return false;
        add_access(op, (Span *)span, (unsigned)kind % KINDS);
    }
    return true;
}

/* No count or size is as large as the addresses that buffers have. */
static bool may_be_address(const char *place) {
    int64_t value;
    memcpy(&value, place, sizeof value);
    return value >> 32 > 0;
}

static bool pack_member(Table *table, Op *op, const Row *row, PyObject *value, char *place) {
    if (row->kind == POINTER) {
        if (value == Py_None) return true;
        Span *span = span_of(value);
        if (!span || span->tentative || !pack_pointer(table, row, span, place)) return false;
        add_access(op, span, launch_access(span, row->writes));
        op->hides |= row->hides;
        return true;
    }
    if (row->kind != INTEGER) return row->kind != OTHER && pack_real(row, value, place);
    if (!pack_integer(row, value, place)) return false;
    op->hides |= row->size == 8 && may_be_address(place);
    return true;
}

/* Packs nested values into the members from `next` on. Returns the one after them, or NULL if they
 * do not plainly fit. No bytecode runs, so a list cannot change meanwhile. */
static const Row *pack_members(Table *table, Op *op, const Row *row, const Row *next,
                               PyObject *values, int depth) {
    bool tuple = PyTuple_Check(values);
    char *start = op->image + sizeof(hs_packet) + row->offset;
    for (Py_ssize_t index = 0; next && index < Py_SIZE(values); index++) {
        PyObject *value = tuple ? PyTuple_GetItem(values, index) : PyList_GetItem(values, index);
        if (next == row->members + row->member_count) return NULL;
        if (PyTuple_CheckExact(value) || PyList_CheckExact(value))
            next = depth ? pack_members(table, op, row, next, value, depth - 1) : NULL;
        else
            next = pack_member(table, op, next, value, start + next->offset) ? next + 1 : NULL;
    }
    return next;
}

static bool pack_struct(Table *table, Op *op, Py_ssize_t index, PyObject *value, char *place) {
    const Row *row = &table->rows[index];
    Py_ssize_t before = op->access_count;
    const Row *end = pack_members(table, op, row, row->members, value, PLAIN_DEPTH);
    if (row->member_count && end == row->members + row->member_count) return true;
    PyErr_Clear();
    while (op->access_count > before)
        Py_DECREF(op->accesses[--op->access_count].span);
    PyObject *packed = PyObject_CallMethod((PyObject *)table, "pack_struct", "nO", index, value);
    bool added = packed && add_struct(row, op, packed, place);
    Py_XDECREF(packed);
    return added;
}

static bool pack(Table *table, Op *op, Py_ssize_t index, PyObject *value) {
    const Row *row = &table->rows[index];
    char *place = op->image + sizeof(hs_packet) + row->offset;
    bool packed = false;
    if (row->kind == STRUCT && PyTuple_Check(value))
        return pack_struct(table, op, index, value, place);
    op->hides |= row->hides;
    if (row->kind == POINTER) {
        if (value == Py_None) return true;
        Span *span = span_of(value);
        if (!span) return pack_tensor(table, op, index, value, place);
        if (!settle(span)) return false;
        add_access(op, span, launch_access(span, row->writes));
        packed = pack_pointer(table, row, span, place);
    } else if (row->kind == INTEGER) {
        packed = pack_integer(row, value, place);
    } else if (row->kind == FLOAT32 || row->kind == FLOAT64) {
        packed = pack_real(row, value, place);
    }
    if (!packed && !convert(table, index, value, place)) return false;
    op->hides |= row->kind == INTEGER && row->size == 8 && may_be_address(place);
    return true;
}

/* `uses=` as a tuple of this device's buffers and tensors. */
static PyObject *used_buffers(Table *table, PyObject *uses) {
    bool plain = PyTuple_CheckExact(uses) || PyList_CheckExact(uses);
    PyObject *buffers = plain ? PySequence_Tuple(uses) : NULL;
    for (Py_ssize_t index = 0; buffers && index < Py_SIZE(buffers); index++) {
        Span *span = span_of(PyTuple_GetItem(buffers, index));
        if (!span || span->engine != table->engine) Py_CLEAR(buffers);
    }
    if (buffers || PyErr_Occurred()) return buffers;
    buffers = PyObject_CallMethod((PyObject *)table, "used", "(O)", uses);
    if (buffers && !expect_type(buffers, &PyTuple_Type)) Py_CLEAR(buffers);
    return buffers;
}

/* A global that the launch was given unordered, or as an output, is taken as just that. */
static void add_implicit(Table *table, Op *op) {
    Py_ssize_t explicit = op->access_count;
    for (Py_ssize_t index = 0; index < Py_SIZE(table->implicit); index++) {
        PyObject *pair = PyTuple_GetItem(table->implicit, index);
        Span *span = (Span *)PyTuple_GetItem(pair, 0);
        int kind = PyLong_AsLong(PyTuple_GetItem(pair, 1));
        for (Access *given = op->accesses; given < op->accesses + explicit; given++) {
            if (given->span->history != span->history) continue;
            if (given->span->unordered) kind = UNORDERED | (kind & WRITES);
            if (given->kind == OVERWRITE && given->span->nbytes == span->nbytes) kind = OVERWRITE;
        }
        op->hides |= kind != OVERWRITE && span->nbytes % sizeof(void *) == 0;
        add_access(op, span, kind);
    }
}

static void empty_grid(Op *op) {
    hs_packet nothing = {.header = HS_HEADER(HS_PACKET_BARRIER_AND)};
    memcpy(op->image, &nothing, op->size = sizeof nothing);
    op->rpc = op->hides = op->borrows = 0;
    while (op->access_count)
        Py_DECREF(op->accesses[--op->access_count].span);
}

static bool fill_op(Table *table, Op *op, PyObject *const *args, PyObject *uses) {
    memcpy(op->image, PyBytes_AsString(table->image), op->size);
    for (Py_ssize_t index = 0; index < table->row_count; index++)
        if (!pack(table, op, index, PyTuple_GetItem(args[0], index))) return false;
    uint64_t values[QUANTITIES];
    if (!find_geometry(table, args + 1, values)) return false;
    for (const Field *field = table->fields; field < table->fields + table->field_count; field++) {
        store(op->image + field->offset, field->base + values[field->quantity], field->size);
    }
    for (Py_ssize_t index = 0; index < Py_SIZE(uses); index++) {
        PyObject *used = PyTuple_GetItem(uses, index);
        PyObject *buffer = span_of(used) ? Py_NewRef(used) : adopt(table, used);
        if (!buffer) return false;
        Span *span = span_of(buffer);
        bool placed = !span || settle(span);
        if (span && placed) add_access(op, span, launch_access(span, !span->read_only));
        Py_DECREF(buffer);
        if (!placed) return false;
    }
    add_implicit(table, op);
    uint32_t flags; /* the image has those that the kernel's code calls for */
    memcpy(&flags, op->image + offsetof(hs_packet, flags), sizeof flags);
    if (table->rpc) flags |= HS_HOST_MEMORY;
    for (Py_ssize_t index = 0; index < op->access_count; index++)
        flags |= packet_flags(op->accesses[index].span);
    store(op->image + offsetof(hs_packet, flags), flags, sizeof(uint32_t));
    op->signature = Py_NewRef((PyObject *)table);
    op->grid = Py_NewRef(args[1]);
    op->block = Py_NewRef(args[2]);
    op->shared = values[SHARED];
    op->alignment = table->alignment;
    op->rpc = table->rpc;
    if (!values[ITEMS] || !values[ITEMS + 1] || !values[ITEMS + 2]) empty_grid(op);
    return true;
}

/* Takes the kernel's arguments as a tuple, then the grid, block, shared and uses. */
static PyObject *table_prepare(Table *table, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 5) || !expect_type(table->image, &PyBytes_Type)) return NULL;
    Py_ssize_t given = PyTuple_Size(args[0]);
    if (given < 0) return NULL;
    if (given != table->row_count)
        return PyObject_CallMethod((PyObject *)table, "refuse_count", "n", given);
    bool listed = args[4] != Py_None;
    PyObject *uses = !listed ? Py_NewRef(names.empty_tuple) : used_buffers(table, args[4]);
    if (!uses) return NULL;
    Py_ssize_t accesses = table->pointer_count + Py_SIZE(uses) + Py_SIZE(table->implicit);
    Op *op = new_op(table->engine, OP_KERNEL, table->subject ?: Py_None, accesses,
                    Py_SIZE(table->image));
    if (op) op->listed = listed;
    if (op && !fill_op(table, op, args, uses)) Py_CLEAR(op);
    Py_DECREF(uses);
    return (PyObject *)op;
}

PyObject *prepare_launch(PyObject *self, PyObject *const *args) {
    if (!((Table *)self)->overridden) return table_prepare((Table *)self, args, 5);
    PyObject *op = PyObject_CallMethodObjArgs(self, names.prepare, args[0], args[1], args[2],
                                              args[3], args[4], NULL);
    if (op && !expect_type(op, OpType)) Py_CLEAR(op);
    return op;
}

static int sizes_converter(PyObject *object, void *sizes) {
    if (read_sizes(object, sizes)) return true;
    PyErr_Format(PyExc_ValueError, "expected one to three counts, but got %R", object);
    return false;
}

static bool fits(Py_ssize_t offset, Py_ssize_t size, PyObject *image) {
    if (offset >= 0 && size >= 0 && offset + size <= PyBytes_Size(image)) return true;
    PyErr_SetString(PyExc_ValueError, "a value lies outside the kernel's image");
    return false;
}

/* `start` is where its offset counts from. */
static bool read_row(Row *row, PyObject *tuple, Py_ssize_t start, PyObject *image) {
    PyObject *members;
    if (!PyArg_ParseTuple(tuple, "innpLKKOpO!", &row->kind, &row->offset, &row->size, &row->writes,
                          &row->least, &row->most, &row->multiple, &row->accepted, &row->hides,
                          &PyTuple_Type, &members) ||
        !fits(start + row->offset, row->size, image))
        return false;
    row->pointers = row->kind == POINTER;
    if (row->kind != STRUCT) return true;
    if (!(row->members = PyMem_Calloc(Py_SIZE(members), sizeof(Row)))) return PyErr_NoMemory();
    while (row->member_count < Py_SIZE(members)) {
        Row *member = &row->members[row->member_count];
        PyObject *item = PyTuple_GetItem(members, row->member_count++);
        if (!read_row(member, item, start + row->offset, image)) return false;
        row->pointers += member->pointers;
    }
    if (!row->pointers) row->pointers = 1; /* it may be given a tensor map */
    return true;
}

static bool read_tables(Table *self, PyObject *image, PyObject *rows, PyObject *fields) {
    self->row_count = PyTuple_Size(rows);
    self->field_count = PyTuple_Size(fields);
    self->rows = PyMem_Calloc(self->row_count, sizeof(Row));
    self->fields = PyMem_Calloc(self->field_count, sizeof(Field));
    if (!self->rows || !self->fields) return PyErr_NoMemory();
    for (Row *row = self->rows; row < self->rows + self->row_count; row++) {
        if (!read_row(row, PyTuple_GetItem(rows, row - self->rows), sizeof(hs_packet), image))
            return false;
        self->pointer_count += row->pointers;
    }
    for (Field *field = self->fields; field < self->fields + self->field_count; field++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(fields, field - self->fields), "iii",
                              &field->quantity, &field->offset, &field->size) ||
            !fits(field->offset, field->size, image))
            return false;
        if (field->size > 8) field->size = 8;
        memcpy(&field->base, PyBytes_AsString(image) + field->offset, field->size);
    }
    return true;
}

static int table_init(Table *self, PyObject *args, PyObject *keywords) {
    static char *keys[] = {"engine",
                           "image",
                           "rows",
                           "fields",
                           "implicit",
                           "grid_types",
                           "most_block",
                           "most_groups",
                           "most_items",
                           "default_blocks",
                           "fixed_block",
                           "partial_groups",
                           "most_group_size",
                           "least_shared",
                           "most_shared",
                           "alignment",
                           "rpc",
                           "together",
                           "cluster",
                           NULL};
    PyObject *engine, *image, *rows, *fields, *implicit, *cover, *exactly;
    Sizes *blocks = self->default_blocks;
    if (self->rows) {
        PyErr_SetString(PyExc_TypeError, "a table is made once");
        return -1;
    }
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "OSO!O!O!(OO)O&O&O&(O&O&O&)ppKKKKipO&", keys, &engine, &image,
            &PyTuple_Type, &rows, &PyTuple_Type, &fields, &PyTuple_Type, &implicit, &cover,
            &exactly, sizes_converter, &self->most_block, sizes_converter, &self->most_groups,
            sizes_converter, &self->most_items, sizes_converter, &blocks[0], sizes_converter,
            &blocks[1], sizes_converter, &blocks[2], &self->fixed_block, &self->partial_groups,
            &self->most_group_size, &self->least_shared, &self->most_shared, &self->alignment,
            &self->rpc, &self->together, sizes_converter, &self->cluster) ||
        !read_tables(self, image, rows, fields) || !(self->links = PyDict_New()))
        return -1;
    self->engine = Py_NewRef(engine);
    self->row_objects = Py_NewRef(rows);
    self->implicit = Py_NewRef(implicit);
    self->cover_type = Py_NewRef(cover);
    self->exactly_type = Py_NewRef(exactly);
    self->image = Py_NewRef(image);
    return 0;
}

DEFINE_COLLECTION(table, Table)

static void table_dealloc(Table *self) {
    for (Py_ssize_t index = 0; self->rows && index < self->row_count; index++)
        PyMem_Free(self->rows[index].members);
    PyMem_Free(self->rows);
    PyMem_Free(self->fields);
    free_object(self, table_clear);
}

static PyMemberDef members[] = {READ_ONLY(Table, engine, T_OBJECT_EX),
                                MEMBER(Table, overridden, T_BOOL),
                                MEMBER(Table, subject, T_OBJECT_EX),
                                READ_ONLY(Table, links, T_OBJECT_EX),
                                {0}};
static PyMethodDef methods[] = {METHOD("prepare", table_prepare, METH_FASTCALL),
                                METHOD("allow", table_allow, METH_VARARGS),
                                {0}};
static PyType_Slot slots[] = {COLLECTION_SLOTS(table),  {Py_tp_new, PyType_GenericNew},
                              {Py_tp_init, table_init}, {Py_tp_members, members},
                              {Py_tp_methods, methods}, {0}};

PyType_Spec table_spec = {"hsastream.native._launch.Table", sizeof(Table), 0, TYPE_FLAGS, slots};
