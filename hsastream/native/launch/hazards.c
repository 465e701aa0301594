/* The second step of a launch: finds the Tasks that it must wait for, and stamps it on its memory.
 *
 * A Segment is a range of bytes with one history. Python's `History` cuts and merges them, and a
 * Span remembers those that cover it. `stamp` is the only writer of hazards. */
#include "launch.h"

enum {
    FEW_TASKS = 8,    /* a list is pruned when it has doubled from here */
    FEW_SEGMENTS = 4, /* a span that has more asks its history each time, which may merge them */
};

#define BIT(kind) (1 << (kind))
#define LAUNCHES (BIT(LAUNCH) | BIT(LAUNCH | WRITES))
#define TRANSFERS (BIT(TRANSFER) | BIT(TRANSFER | WRITES))
#define WRITERS (BIT(LAUNCH | WRITES) | BIT(UNORDERED | WRITES) | BIT(TRANSFER | WRITES))

/* The kinds that each kind must wait for. Two accesses conflict if either writes, unless both are
 * launches and one of them is unordered. */
static const int CONFLICTS[KINDS] = {
    [LAUNCH] = (LAUNCHES | TRANSFERS) & WRITERS,
    [LAUNCH | WRITES] = LAUNCHES | TRANSFERS,
    [UNORDERED] = TRANSFERS & WRITERS,
    [UNORDERED | WRITES] = TRANSFERS,
    [TRANSFER] = WRITERS,
    [TRANSFER | WRITES] = BIT(KINDS) - 1,
};

/* The kinds that each makes redundant: whatever conflicts with those also conflicts with it. */
static const int REPLACES[KINDS] = {
    [LAUNCH | WRITES] = LAUNCHES,
    [TRANSFER | WRITES] = BIT(KINDS) - 1,
};

static Py_ssize_t length(PyObject *list) { return list ? Py_SIZE(list) : 0; }

static Task *task_at(PyObject *list, Py_ssize_t index) {
    return (Task *)PyList_GetItem(list, index);
}

static bool append(PyObject **list, void *item) {
    return (*list || (*list = PyList_New(0))) && !PyList_Append(*list, item);
}

/* A write that failed matters for ever, since its bytes hold nothing good. */
static bool matters(const Task *task, int kind) {
    return task->state != FINISHED || (kind & WRITES && present(task->failure));
}

/* Dropping a Task can run a finalizer. So what a stamp replaces is put aside until the end. */
static bool set_aside(PyObject **replaced, Task *task) {
    return Py_REFCNT((PyObject *)task) > 1 || append(replaced, task);
}

static bool prune(Segment *segment, int kind, PyObject **replaced) {
    PyObject *list = segment->tasks[kind];
    Py_ssize_t kept = 0, count = length(list);
    bool spoiled = false; /* one finished failure says as much as many */
    for (Py_ssize_t index = 0; index < count; index++) {
        Task *task = task_at(list, index);
        bool redundant = spoiled && task->state == FINISHED;
        spoiled |= task->state == FINISHED && matters(task, kind);
        if (redundant || !matters(task, kind)) {
            if (!append(replaced, task)) return false;
        } else if (PyList_SetItem(list, kept++, Py_NewRef((PyObject *)task))) {
            return false;
        }
    }
    return kept == count || !PyList_SetSlice(list, kept, count, NULL);
}

bool add_dependency(Task *task, Task *earlier, bool needed) {
    if (earlier->marks[needed] == task->serial) return true;
    earlier->marks[needed] = task->serial;
    return append(needed ? &task->needs : &task->follows, earlier);
}

/* Passes the failure on if this access may read what the failed Task should have written. A kernel
 * may read through any pointer, so it can write the bytes anew only once that has been raised. */
static bool depend_on_failure(Task *task, int kind, Task *failed) {
    if (kind == (TRANSFER | WRITES)) return true;
    if (kind & WRITES) {
        PyObject *raised = PyObject_GetAttrString(failed->failure, "raised");
        Py_XDECREF(raised);
        if (raised != Py_False) return raised;
    }
    return add_dependency(task, failed, true);
}

static bool depend_on(Task *task, int kind, Task *earlier, bool wrote) {
    if (wrote && present(earlier->failure)) {
        if (!depend_on_failure(task, kind, earlier)) return false;
        wrote = false;
    }
    /* A stream keeps its own order, and its failures spread along it. Only a fence fails alone. */
    if (earlier->order == task->order && !earlier->settles_on_host) return true;
    /* A trace draws its arrows from finished work too. */
    if (earlier->state == FINISHED && !((Order *)task->order)->traced) return true;
    if (kind & WRITES && !add_dependency(task, earlier, false)) return false;
    return !wrote || kind == (TRANSFER | WRITES) || add_dependency(task, earlier, true);
}

static void find_spoiler(Segment *segment) {
    Task *spoiler = NULL;
    for (int kind = WRITES; kind < KINDS; kind += 2) {
        for (Py_ssize_t index = 0; index < length(segment->tasks[kind]); index++) {
            Task *writer = task_at(segment->tasks[kind], index);
            if (present(writer->failure)) spoiler = writer;
        }
    }
    segment->failures_seen = failure_count;
    replace(&segment->spoiler, spoiler);
}

static bool find_in_segment(Task *task, int kind, Segment *segment) {
    if (segment->failures_seen != failure_count) find_spoiler(segment);
    if (segment->spoiler && !depend_on_failure(task, kind, (Task *)segment->spoiler)) return false;
    for (int other = 0; other < KINDS; other++) {
        PyObject *list = CONFLICTS[kind] & BIT(other) ? segment->tasks[other] : NULL;
        for (Py_ssize_t index = 0; index < length(list); index++)
            if (!depend_on(task, kind, task_at(list, index), other & WRITES)) return false;
    }
    return true;
}

static bool tracked(const Span *span) { return span->nbytes && present(span->history); }

static Segment *segment_at(const Span *span, Py_ssize_t index) {
    return (Segment *)PyList_GetItem(span->segments, index);
}

static bool located(const Span *span, Py_ssize_t most) {
    if (!present(span->segments) || length(span->segments) > most) return false;
    for (Py_ssize_t index = 0; index < length(span->segments); index++)
        if (!segment_at(span, index)->current) return false;
    return true;
}

/* Locating one span can cut the segments of another, so this goes on until none has changed. It
 * ends because only the first round may merge. */
static bool locate_all(Op *op, PyObject *order) {
    for (bool first = true, changed = true; changed; first = false) {
        changed = false;
        for (Access *access = op->accesses; access < op->accesses + op->access_count; access++) {
            Span *span = access->span;
            if (!tracked(span) || located(span, first ? FEW_SEGMENTS : PY_SSIZE_T_MAX)) continue;
            PyObject *reader = !first ? NULL : REPLACES[access->kind] ? Py_None : order;
            PyObject *found = PyObject_CallMethodObjArgs(
                span->history, first ? names.locate : names.cut, span, reader, NULL);
            bool valid = found && expect_type(found, &PyList_Type);
            if (valid) replace(&span->segments, found);
            Py_XDECREF(found);
            if (!valid) return false;
            changed = true;
        }
    }
    return true;
}

bool find_hazards(Task *task) {
    Op *op = (Op *)task->op;
    if (!locate_all(op, task->order)) return false;
    for (Access *access = op->accesses; access < op->accesses + op->access_count; access++) {
        const Span *span = access->span;
        for (Py_ssize_t index = 0; tracked(span) && index < length(span->segments); index++)
            if (!find_in_segment(task, access->kind, segment_at(span, index))) return false;
    }
    return true;
}

static bool keep_only(PyObject *list, Py_ssize_t kept, PyObject **replaced) {
    Py_ssize_t count = length(list);
    for (Py_ssize_t index = 0; index < count; index++)
        if (!set_aside(replaced, task_at(list, index))) return false;
    return count <= kept || !PyList_SetSlice(list, kept, count, NULL);
}

/* The bytes are written anew, so failed writers that stay on record now count only for order. */
static bool forgive(Segment *segment, int kind, PyObject **replaced) {
    PyObject *list = segment->tasks[kind];
    if (!length(list) || !prune(segment, kind, replaced)) return !PyErr_Occurred();
    for (Py_ssize_t index = length(list); segment->spoiler && index--;) {
        Task *task = task_at(list, index);
        if (present(task->failure) && (!append(&segment->tasks[TRANSFER], task) ||
                                       PyList_SetSlice(list, index, index + 1, NULL)))
            return false;
    }
    return true;
}

static bool stamp_segment(Task *task, int kind, Segment *segment, PyObject **replaced) {
    for (int other = 0; REPLACES[kind] && other < KINDS; other++) {
        PyObject *list = segment->tasks[other];
        if (!length(list)) continue;
        bool done = REPLACES[kind] & BIT(other) ? keep_only(list, other == kind, replaced)
                    : other & WRITES            ? forgive(segment, other, replaced)
                                                : prune(segment, other, replaced);
        if (!done) return false;
    }
    if (REPLACES[kind] && segment->spoiler) {
        if (!append(replaced, segment->spoiler)) return false;
        Py_CLEAR(segment->spoiler);
    }
    PyObject *list = segment->tasks[kind];
    Py_ssize_t count = length(list);
    Task *last = count ? task_at(list, count - 1) : NULL;
    /* Within a stream, a later access stands for an earlier one of its kind. */
    if (last && (REPLACES[kind] || (last->order == task->order && !present(last->failure))))
        return set_aside(replaced, last) &&
               !PyList_SetItem(list, count - 1, Py_NewRef((PyObject *)task));
    if (count >= FEW_TASKS + segment->prune_at) {
        if (!prune(segment, kind, replaced)) return false;
        segment->prune_at = 2 * length(list);
    }
    return append(&segment->tasks[kind], task);
}

bool stamp(Task *task, PyObject **replaced) {
    Op *op = (Op *)task->op;
    for (Access *access = op->accesses; access < op->accesses + op->access_count; access++) {
        const Span *span = access->span;
        for (Py_ssize_t index = 0; tracked(span) && index < length(span->segments); index++)
            if (!stamp_segment(task, access->kind, segment_at(span, index), replaced)) return false;
    }
    return true;
}

static bool absorb(Segment *self, PyObject *sources) {
    static uint64_t mark = 1ull << 63; /* apart from the serials of Tasks */
    for (int kind = 0; kind < KINDS; kind++) {
        mark++;
        for (Py_ssize_t source = 0; source < length(sources); source++) {
            Segment *segment = (Segment *)PyList_GetItem(sources, source);
            segment->current = false;
            for (Py_ssize_t index = 0; index < length(segment->tasks[kind]); index++) {
                Task *task = task_at(segment->tasks[kind], index);
                if (task->marks[0] == mark || !matters(task, kind)) continue;
                task->marks[0] = mark;
                if (!append(&self->tasks[kind], task)) return false;
            }
        }
    }
    return true;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *start, *end, *sources = NULL;
    if (!PyArg_UnpackTuple(args, "Segment", 2, 3, &start, &end, &sources) ||
        (sources && !expect_type(sources, &PyList_Type)))
        return NULL;
    for (Py_ssize_t index = 0; index < length(sources); index++)
        if (!expect_type(PyList_GetItem(sources, index), SegmentType)) return NULL;
    Segment *self = (Segment *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->start = PyLong_AsUnsignedLongLong(start);
    self->end = PyLong_AsUnsignedLongLong(end);
    self->current = true;
    if (PyErr_Occurred() || !absorb(self, sources)) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *segment_accesses(Segment *self, PyObject *Py_UNUSED(nothing)) {
    PyObject *found = PyList_New(0);
    for (int kind = 0; kind < KINDS; kind++) {
        for (Py_ssize_t index = 0; found && index < length(self->tasks[kind]); index++) {
            Task *task = task_at(self->tasks[kind], index);
            if (!matters(task, kind)) continue;
            PyObject *pair = Py_BuildValue("Oi", task, kind);
            if (!pair || PyList_Append(found, pair)) Py_CLEAR(found);
            Py_XDECREF(pair);
        }
    }
    return found;
}

/* The next Task from `index` on that is not merely an earlier read by this order. */
static Task *next_telling(PyObject *list, Py_ssize_t *index, int kind, PyObject *order) {
    while (*index < length(list)) {
        Task *task = task_at(list, (*index)++);
        if (matters(task, kind) && (kind & WRITES || task->order != order)) return task;
    }
    return NULL;
}

/* Takes another segment and an order. */
static PyObject *segment_resembles(Segment *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_count(count, 2) || !expect_type(args[0], SegmentType)) return NULL;
    for (int kind = 0; kind < KINDS; kind++) {
        Py_ssize_t ours = 0, theirs = 0;
        Task *task;
        do {
            task = next_telling(self->tasks[kind], &ours, kind, args[1]);
            if (task != next_telling(((Segment *)args[0])->tasks[kind], &theirs, kind, args[1]))
                Py_RETURN_FALSE;
        } while (task);
    }
    Py_RETURN_TRUE;
}

static PyObject *segment_spoiled(Segment *self, void *Py_UNUSED(closure)) {
    if (self->failures_seen != failure_count) find_spoiler(self);
    return PyBool_FromLong(self->spoiler != NULL);
}

DEFINE_COLLECTION(segment, Segment)
DEFINE_DEALLOC(segment)

static PyMemberDef members[] = {READ_ONLY(Segment, start, T_ULONGLONG),
                                READ_ONLY(Segment, end, T_ULONGLONG),
                                MEMBER(Segment, current, T_BOOL),
                                {0}};
static PyMethodDef methods[] = {METHOD("accesses", segment_accesses, METH_NOARGS),
                                METHOD("resembles", segment_resembles, METH_FASTCALL),
                                {0}};
static PyGetSetDef properties[] = {{"spoiled", (getter)segment_spoiled, NULL, NULL, NULL}, {0}};
static PyType_Slot slots[] = {COLLECTION_SLOTS(segment),  {Py_tp_new, segment_new},
                              {Py_tp_members, members},   {Py_tp_methods, methods},
                              {Py_tp_getset, properties}, {0}};

PyType_Spec segment_spec = {"hsastream.native._launch.Segment", sizeof(Segment), 0,
                            TYPE_FLAGS & ~Py_TPFLAGS_BASETYPE, slots};
