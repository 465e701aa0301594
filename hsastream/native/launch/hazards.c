/* The second step of a launch: finds the Tasks that it must wait for, and stamps it on its memory.
 *
 * A History has the accesses to an allocation that may still matter: for each kind, a set of
 * ranges. `stamp` is the only writer of hazards. */
#include "intervals.h"

enum { FEW = 8 }; /* accesses, among which it is not worth looking for those that have finished */

typedef struct {
    PyObject base;
    Interval *accesses[KINDS];
    uint64_t start, end;
    Py_ssize_t count, prune_at;
    uint64_t failures_seen;
    bool spoiled; /* whether a writer may have failed, as of `failures_seen` */
} History;

#define BIT(kind) (1 << (kind))
#define LAUNCHES (BIT(LAUNCH) | BIT(LAUNCH | WRITES))
#define TRANSFERS (BIT(TRANSFER) | BIT(TRANSFER | WRITES))
#define ALL (BIT(KINDS) - 1)
#define WRITERS (BIT(LAUNCH | WRITES) | BIT(UNORDERED | WRITES) | BIT(TRANSFER | WRITES))

/* The kinds that each kind must wait for. Two accesses conflict if either writes, unless both are
 * launches and one of them is unordered. */
static const int CONFLICTS[KINDS] = {
    [LAUNCH] = (LAUNCHES | TRANSFERS) & WRITERS,
    [LAUNCH | WRITES] = LAUNCHES | TRANSFERS,
    [UNORDERED] = TRANSFERS & WRITERS,
    [UNORDERED | WRITES] = TRANSFERS,
    [TRANSFER] = WRITERS,
    [TRANSFER | WRITES] = ALL,
};

/* The kinds that each makes redundant: whatever conflicts with those also conflicts with it. */
static const int REPLACES[KINDS] = {
    [LAUNCH | WRITES] = LAUNCHES,
    [TRANSFER | WRITES] = ALL,
};

#define EACH_KIND(kind, mask)                                                                      \
    for (int kind = 0; kind < KINDS; kind++)                                                       \
        if (BIT(kind) & (mask))

/* A write that failed matters for ever, since its bytes hold nothing good. */
static bool matters(const Task *task, int kind) {
    return task->state != FINISHED || (kind & WRITES && present(task->failure));
}

bool add_dependency(Task *task, Task *earlier, bool needed) {
    if (earlier->marks[needed] == task->serial) return true;
    earlier->marks[needed] = task->serial;
    PyObject **list = needed ? &task->needs : &task->follows;
    return (*list || (*list = PyList_New(0))) && !PyList_Append(*list, (PyObject *)earlier);
}

typedef struct {
    Task *task;
    int kind, earlier_kind;
} Search;

/* Only what overwrites its bytes whole is spared a failure to write them. A kernel may read through
 * any pointer, whether or not it also writes there. Unordered writers go on once the failure has
 * been raised, as they never waited for one another, and the bytes stay spoiled. */
static bool inherit_failure(Interval *earlier, void *context) {
    const Search *search = context;
    if (!present(earlier->task->failure) || search->kind == OVERWRITE) return true;
    if (search->kind == (UNORDERED | WRITES)) {
        PyObject *raised = PyObject_GetAttrString(earlier->task->failure, "raised");
        Py_XDECREF(raised);
        if (raised != Py_False) return raised;
    }
    return add_dependency(search->task, earlier->task, true);
}

static bool depend_on(Interval *interval, void *context) {
    const Search *search = context;
    Task *task = search->task, *earlier = interval->task;
    /* A stream keeps its own order, and its failures spread along it. Only a fence fails alone. */
    if (earlier->order == task->order && !earlier->settles_on_host) return true;
    /* A trace draws its arrows from finished work too. */
    if (earlier->state == FINISHED && !((Order *)task->order)->traced) return true;
    if (search->kind & WRITES && !add_dependency(task, earlier, false)) return false;
    bool reads_result =
        search->earlier_kind & WRITES && search->kind != OVERWRITE &&
        !present(earlier->failure); /* inherit_failure has judged those that have failed */
    return !reads_result || add_dependency(task, earlier, true);
}

static bool has_not_failed(Interval *interval, void *Py_UNUSED(context)) {
    return !present(interval->task->failure);
}

static bool spoiled(History *self) {
    if (self->failures_seen == failure_count) return self->spoiled;
    self->failures_seen = failure_count;
    self->spoiled = false;
    EACH_KIND (kind, WRITERS)
        self->spoiled |=
            !visit_intervals(self->accesses[kind], 0, UINT64_MAX, has_not_failed, NULL);
    return self->spoiled;
}

static History *history_of(const Span *span) {
    return span->nbytes && present(span->history) ? (History *)span->history : NULL;
}

static bool visit_span(const Span *span, int kind, Visitor *visit, void *context) {
    Interval *root = ((History *)span->history)->accesses[kind];
    return !root ||
           visit_intervals(root, span->address, span->address + span->nbytes, visit, context);
}

bool find_hazards(Task *task) {
    Op *op = (Op *)task->op;
    for (Access *access = op->accesses; access < op->accesses + op->access_count; access++) {
        History *history = history_of(access->span);
        if (!history) continue;
        Search search = {task, access->kind, 0};
        EACH_KIND (kind, spoiled(history) ? WRITERS : 0)
            if (!visit_span(access->span, kind, inherit_failure, &search)) return false;
        EACH_KIND (kind, CONFLICTS[access->kind]) {
            search.earlier_kind = kind;
            if (!visit_span(access->span, kind, depend_on, &search)) return false;
        }
    }
    return true;
}

/* Dropping a Task can run a finalizer. So the last references are put aside until the end. */
static void set_aside(Task *task, Task **replaced) {
    if (Py_REFCNT((PyObject *)task) > 1) return Py_DECREF(task);
    task->next_replaced = *replaced;
    *replaced = task;
}

void drop_replaced(Task *replaced) {
    for (Task *next; replaced; replaced = next) {
        next = replaced->next_replaced;
        Py_DECREF(replaced);
    }
}

static bool record(History *self, int kind, Task *task, uint64_t start, uint64_t end) {
    Interval *added = PyMem_Malloc(sizeof *added);
    if (!added) return PyErr_NoMemory();
    *added = (Interval){.task = (Task *)Py_NewRef((PyObject *)task), .start = start, .end = end};
    self->accesses[kind] = insert_interval(self->accesses[kind], added);
    self->count++;
    self->spoiled |= kind & WRITES && present(task->failure);
    return true;
}

/* Takes a range out of the accesses of one kind that are `wanted`, or else out of all of them. */
static bool erase(History *self, int kind, uint64_t start, uint64_t end, Visitor *wanted,
                  void *context, Task **replaced) {
    if (!self->accesses[kind]) return true;
    Interval *taken = NULL;
    self->accesses[kind] =
        take_intervals(self->accesses[kind], start, end, wanted, context, &taken);
    bool kept = true;
    for (Interval *next; taken; taken = next) {
        next = taken->left;
        if (matters(taken->task, kind)) {
            if (taken->start < start) kept &= record(self, kind, taken->task, taken->start, start);
            if (taken->end > end) kept &= record(self, kind, taken->task, end, taken->end);
        }
        set_aside(taken->task, replaced);
        PyMem_Free(taken);
        self->count--;
    }
    return kept;
}

typedef struct {
    int kind;
    const Interval *failed; /* the last that was kept for its failure */
} Pruning;

/* One finished failure to write some bytes says as much as many. */
static bool needless(Interval *interval, void *context) {
    Pruning *pruning = context;
    if (!matters(interval->task, pruning->kind)) return true;
    if (interval->task->state != FINISHED) return false;
    if (pruning->failed && pruning->failed->end >= interval->end) return true;
    pruning->failed = interval;
    return false;
}

static bool succeeded(Interval *interval, void *Py_UNUSED(context)) {
    return !matters(interval->task, WRITES);
}

static bool stamp_access(Task *task, int kind, History *history, uint64_t start, uint64_t end,
                         Task **replaced) {
    EACH_KIND (other, REPLACES[kind])
        if (!erase(history, other, start, end, NULL, NULL, replaced)) return false;
    /* Or else each later access would look at them again. */
    bool forgets = history->count > FEW && !((Order *)task->order)->traced;
    EACH_KIND (other, forgets ? CONFLICTS[kind] : 0)
        if (!erase(history, other, start, end, succeeded, NULL, replaced)) return false;
    if (history->count > FEW + history->prune_at) {
        EACH_KIND (other, ALL)
            erase(history, other, 0, UINT64_MAX, needless, &(Pruning){other, NULL}, replaced);
        history->prune_at = 2 * history->count;
    }
    /* Within a stream, a later access stands for an earlier one of its kind. */
    Interval *same = find_interval(history->accesses[kind], start, end, task->order);
    if (!same || present(same->task->failure)) return record(history, kind, task, start, end);
    Task *earlier = same->task;
    same->task = (Task *)Py_NewRef((PyObject *)task);
    set_aside(earlier, replaced);
    return true;
}

bool stamp(Task *task, Task **replaced) {
    Op *op = (Op *)task->op;
    for (Access *access = op->accesses; access < op->accesses + op->access_count; access++) {
        const Span *span = access->span;
        History *history = history_of(span);
        if (history && !stamp_access(task, access->kind, history, span->address,
                                     span->address + span->nbytes, replaced))
            return false;
    }
    return true;
}

PyObject *new_history(uint64_t start, uint64_t size) {
    History *self = (History *)new_object(HistoryType);
    if (!self) return NULL;
    self->start = start;
    self->end = start + size;
    return (PyObject *)self;
}

/* As a read, which orders later writes and passes on no failure. */
static bool inherit_order(Interval *interval, void *context) {
    History *self = context;
    Task *task = interval->task;
    if (task->state == FINISHED) return true;
    Interval *same = find_interval(self->accesses[TRANSFER], self->start, self->end, task->order);
    if (!same) return record(self, TRANSFER, task, self->start, self->end);
    /* A stream's latest Task stands for the rest. The history before still holds them all. */
    if (same->task->serial < task->serial) replace((PyObject **)&same->task, task);
    return true;
}

static PyObject *history_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                             PyObject *Py_UNUSED(keywords)) {
    unsigned long long start, size;
    History *before = NULL;
    if (!PyArg_ParseTuple(args, "KK|O!", &start, &size, HistoryType, &before)) return NULL;
    PyObject *self = new_history(start, size);
    EACH_KIND (kind, before ? ALL : 0)
        if (self && !visit_intervals(before->accesses[kind], 0, UINT64_MAX, inherit_order, self))
            Py_CLEAR(self);
    return self;
}

typedef struct {
    PyObject *found; /* a dict, by Task and kind */
    int kind;
} Listing;

static bool list_access(Interval *interval, void *context) {
    const Listing *listing = context;
    if (!matters(interval->task, listing->kind)) return true;
    PyObject *pair = Py_BuildValue("Oi", interval->task, listing->kind);
    bool listed = pair && !PyDict_SetItem(listing->found, pair, Py_None);
    Py_XDECREF(pair);
    return listed;
}

static bool read_range(PyObject *args, uint64_t *start, uint64_t *end) {
    unsigned long long address = 0, size = UINT64_MAX;
    bool read = PyArg_ParseTuple(args, "|KK", &address, &size);
    *start = address;
    *end = size ? address + size : 0;
    return read;
}

static PyObject *history_accesses(History *self, PyObject *args) {
    uint64_t start, end;
    if (!read_range(args, &start, &end)) return NULL;
    int collecting = PyGC_Disable(); /* a finalizer could change the tree that is being walked */
    PyObject *found = PyDict_New();
    EACH_KIND (kind, ALL)
        if (found && !visit_intervals(self->accesses[kind], start, end, list_access,
                                      &(Listing){found, kind}))
            Py_CLEAR(found);
    if (collecting) PyGC_Enable();
    PyObject *list = found ? PyDict_Keys(found) : NULL;
    Py_XDECREF(found);
    return list;
}

static bool finished(Interval *interval, void *Py_UNUSED(context)) {
    return interval->task->state == FINISHED;
}

static PyObject *history_forget_failures(History *self, PyObject *args) {
    uint64_t start, end;
    Task *replaced = NULL;
    bool forgotten = read_range(args, &start, &end);
    EACH_KIND (kind, WRITERS)
        forgotten = forgotten && erase(self, kind, start, end, finished, NULL, &replaced);
    self->failures_seen = 0; /* so that `spoiled` looks again */
    drop_replaced(replaced);
    return forgotten ? Py_NewRef(Py_None) : NULL;
}

static PyObject *history_spoiled(History *self, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(spoiled(self));
}

static Py_ssize_t history_length(History *self) { return self->count; }

static int visit_tree(Interval *root, visitproc visit, void *arg) {
    for (; root; root = root->right) {
        Py_VISIT(root->task);
        int stop = visit_tree(root->left, visit, arg);
        if (stop) return stop;
    }
    return 0;
}

static int history_traverse(History *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    int stop = 0;
    for (int kind = 0; !stop && kind < KINDS; kind++)
        stop = visit_tree(self->accesses[kind], visit, arg);
    return stop;
}

static int history_clear(PyObject *self) {
    Task *replaced = NULL;
    EACH_KIND (kind, ALL)
        erase((History *)self, kind, 0, UINT64_MAX, NULL, NULL, &replaced);
    drop_replaced(replaced);
    return 0;
}

DEFINE_DEALLOC(history)

static PyMemberDef members[] = {
    READ_ONLY(History, start, T_ULONGLONG), READ_ONLY(History, end, T_ULONGLONG), {0}};
static PyMethodDef methods[] = {METHOD("spoiled", history_spoiled, METH_NOARGS),
                                METHOD("accesses", history_accesses, METH_VARARGS),
                                METHOD("forget_failures", history_forget_failures, METH_VARARGS),
                                {0}};
static PyType_Slot slots[] = {COLLECTION_SLOTS(history),      {Py_tp_new, history_new},
                              {Py_tp_members, members},       {Py_tp_methods, methods},
                              {Py_sq_length, history_length}, {0}};

PyType_Spec history_spec = {"hsastream.native._launch.History", sizeof(History), 0,
                            TYPE_FLAGS & ~Py_TPFLAGS_BASETYPE, slots};
