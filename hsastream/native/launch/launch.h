/* The steps that every piece of work takes, as types for Python. `_launch.pyi` documents what
 * Python sees.
 *
 * prepare.c  checks and packs arguments into an Op.
 * hazards.c  finds what a Task must wait for, and stamps it on the memory that it uses.
 * route.c    chooses its queue.
 * publish.c  puts it into that queue's ring, and retires it.
 * pacer.c    does all that in one call.
 * pool.c     gives it memory, and bytes.c moves an array's bytes to and from that.
 *
 * Only the device's thread gets past `Order.submit`'s checks, and all of it holds the GIL. No
 * bytecode runs between a Task's packets being written and the Task being recorded, so an exception
 * from a signal handler finds it either accepted whole or not at all. */
#pragma once
#include <Python.h>
#include <structmember.h>

#include "core/api.h"
#include "core/ring.h"
#include <pthread.h>
#include <string.h>

/* Each type keeps its references first, so that one function can visit or clear them. */
#define REFERENCES(...) PyObject *__VA_ARGS__, *references_end[0]
#define COUNT_REFERENCES(type)                                                                     \
    ((offsetof(type, references_end) - sizeof(PyObject)) / sizeof(void *))

#define MEMBER(type, name, kind) {#name, kind, offsetof(type, name), 0, NULL}
#define READ_ONLY(type, name, kind) {#name, kind, offsetof(type, name), READONLY, NULL}
#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

typedef struct {
    PyObject base;
    REFERENCES(inner, *owner);
    bool is_future;
} Handle;

/* A kind of access is one of three classes, plus WRITES or not. */
enum { WRITES = 1, LAUNCH = 0, UNORDERED = 2, TRANSFER = 4, KINDS = 6 };

/* That of a fill, a copy's target and `hs.output`: it reads nothing, and writes every byte. */
enum { OVERWRITE = TRANSFER | WRITES };

typedef struct {
    PyObject base;
    /* If it is another library's, `tensor` is that, and `pinned` may keep the memory that it had.
     */
    REFERENCES(engine, *allocation, *history, *shape, *dtype, *tensor, *library, *pinned);
    uint64_t address, nbytes;
    char unordered, output, read_only, on_host;
    /* Its allocation is an `engine.reuse.Tentative`, from whose start `address` counts. */
    char tentative;
} Span;

typedef struct {
    Span *span;
    int kind;
} Access;

/* As `engine.ops.Kind`. Those before OP_FENCE have packets, and those after it are never Tasks. */
enum { OP_KERNEL, OP_TRANSFER, OP_REPLAY, OP_MARK, OP_FENCE, OP_PARTS, OP_CALL };

typedef struct {
    PyObject base;
    REFERENCES(engine, *subject, *signature, *grid, *block, *steps, *parts, *keeps, *call);
    Access *accesses; /* one allocation, with the image after them */
    char *image;
    Py_ssize_t access_count, size;
    uint64_t alignment, shared;
    const hs_ring *last_ring; /* where its arguments were last put */
    uint64_t last_block;
    int kind, rpc, flags; /* the flags are for each of its packets */
    char borrows;         /* whether it was given a tensor */
    char hides, listed;   /* whether it may hold addresses, and whether it was given `uses=` */
} Op;

/* The flags of `backends.base.Rpc`. */
enum { RPC_PRINTS = 1, RPC_CALLS = 2, RPC_EXCLUSIVE = 4 };

enum { WAITING, QUEUED, ON_HOST, FINISHED };

typedef struct Task {
    PyObject base;
    REFERENCES(order, *op, *queue, *previous, *needs, *follows, *failure, *session, *listeners,
               *dependents, *link, *times, *due);
    PyObject *future; /* borrowed: a Handle clears this as it goes */
    uint64_t serial, first, position, foreign_stream;
    uint64_t marks[2]; /* by which a list under construction knows that it has this Task */
    struct Task *next_replaced;
    int state;
    char accepted, timed, settles_on_host, wanted, awaited, returned;
    char alone; /* whether it starts only when all before it has finished */
} Task;

/* As `backends.base.Priority`. The last is that of the device's own copies and fills. */
enum { LOW, NORMAL, HIGH, OWN };

typedef struct {
    PyObject base;
    REFERENCES(engine, *queues, *queue, *last, *backlog, *failure);
    Py_ssize_t pending, accepted;
    int priority;
    char open, timed, traced, hooked, has_turn;
} Order;

enum { MOST_QUEUES = 128 };

typedef struct {
    PyObject base;
    REFERENCES(consumer);
    hs_ring *ring;
    Task **tasks; /* in flight, oldest first: a circle with the ring's capacity */
    uint64_t capacity, head, tail;
    uint64_t retired, rpc_until, waits_until, wanted_until, wake_at;
    uint64_t awaited[MOST_QUEUES]; /* by another queue's index: the last position waited for */
    int index, priority;
    char shared, dead;
} Queue;

typedef struct {
    PyObject base;
    REFERENCES(all, *due, *task_type, *backlog_type, *exposed);
    uint64_t thread;
    Py_ssize_t pending_limit, borrowing_limit;
    int limits[OWN];
    char contended[OWN], direct, waits_on_device, shares_streams;
} Queues;

extern PyTypeObject *HandleType, *HistoryType, *SpanType, *OpType, *TableType, *TaskType,
    *OrderType, *QueueType, *QueuesType, *AllocationType, *RegionType, *PoolType, *ProducerType,
    *IntakeType;
extern PyType_Spec handle_spec, inbox_spec, history_spec, span_spec, op_spec, table_spec, task_spec,
    order_spec, queue_spec, queues_spec, allocation_spec, region_spec, pool_spec, pacer_spec,
    producer_spec, intake_spec, caller_spec;

/* Constants, most of them the names of Python methods that are called often. */
extern struct names {
    PyObject *adopt, *append, *cancelling, *connect, *convert, *count, *dtype, *held, *host, *place,
        *prepare, *queues, *screen, *grid, *block, *shared, *latest;
    PyObject *empty_tuple, *zero,
        *copy_labels[2][2]; /* by whether the source and target are on the host */
} names;

/* Rises whenever any Task is given a failure. */
extern uint64_t failure_count;

/* Python stores None where C leaves NULL. */
static inline bool present(const PyObject *object) { return object && object != Py_None; }

static inline void replace(PyObject **place, void *object) {
    PyObject *old = *place;
    *place = Py_XNewRef((PyObject *)object);
    Py_XDECREF(old);
}

/* The classes that `wrap` has seen. Looking among these is quicker than asking about subclasses. */
extern PyTypeObject *public_types[16];
static inline bool is_public(PyObject *object) {
    for (PyTypeObject **type = public_types; *type; type++)
        if (Py_TYPE(object) == *type) return true;
    return false;
}

/* The memory of a buffer. A Span, as of a tensor, stands for itself. */
static inline Span *span_of(PyObject *object) {
    if (is_public(object)) object = ((Handle *)object)->inner;
    return object && Py_IS_TYPE(object, SpanType) ? (Span *)object : NULL;
}

/* order.c and prepare.c */
/* Runs a launch or a mark on another library's stream. None, with nothing done, if it cannot now.
 */
PyObject *submit_on(Order *order, Op *op, uint64_t stream, PyObject *needs);
bool admits(const Order *order, const Op *op);
PyObject *order_submit(Order *order, PyObject *const *args, Py_ssize_t count);
/* As the table's `prepare`, which takes these five. */
PyObject *prepare_launch(PyObject *table, PyObject *const *args);

/* spares.c. `new_object` is for types whose instances have no dict. */
PyObject *new_object(PyTypeObject *type);
void free_object(void *self, inquiry clear);

/* module.c */
int visit_references(void *self, size_t count, visitproc visit, void *arg);
void clear_references(void *self, size_t count);
bool expect_count(Py_ssize_t given, Py_ssize_t wanted);
bool expect_type(PyObject *object, PyTypeObject *type);
bool call(PyObject *object, PyObject *name, PyObject *argument);

#define DEFINE_COLLECTION(prefix, type)                                                            \
    static int prefix##_traverse(PyObject *self, visitproc visit, void *arg) {                     \
        return visit_references(self, COUNT_REFERENCES(type), visit, arg);                         \
    }                                                                                              \
    static int prefix##_clear(PyObject *self) {                                                    \
        clear_references(self, COUNT_REFERENCES(type));                                            \
        return 0;                                                                                  \
    }
#define DEFINE_DEALLOC(prefix)                                                                     \
    static void prefix##_dealloc(PyObject *self) { free_object(self, prefix##_clear); }
#define COLLECTION_SLOTS(prefix)                                                                   \
    {Py_tp_traverse, prefix##_traverse}, {Py_tp_clear, prefix##_clear}, {                          \
        Py_tp_dealloc, prefix##_dealloc                                                            \
    }
#define TYPE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE)

/* handle.c */
PyObject *wrap(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *unwrap(PyObject *module, PyObject *object);

/* inbox.c */
void wake_if_armed(PyObject *inbox);

/* span.c. `settle` gives a tentative Span its place, and must come before any use of that. */
Span *new_span(PyObject *engine, PyObject *allocation, PyObject *shape, PyObject *dtype);
bool settle_tentative(Span *span);
static inline bool settle(Span *span) { return !span->tentative || settle_tentative(span); }
PyObject *span_for(Span *known, PyObject *tensor, PyObject *library);
bool has_tentative(PyObject *values);
PyObject *any_tentative(PyObject *module, PyObject *values);

static inline int launch_access(const Span *span, bool writes) {
    if (writes && span->output) return OVERWRITE;
    return (span->unordered ? UNORDERED : LAUNCH) | (writes ? WRITES : 0);
}

/* pool.c and bytes.c */
PyObject *block_size(PyObject *module, PyObject *size);
PyObject *put_bytes(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *get_bytes(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* op.c */
PyObject *copy_op(PyObject *module, PyObject *const *args, Py_ssize_t count);
Op *new_op(PyObject *engine, int kind, PyObject *subject, Py_ssize_t accesses, Py_ssize_t size);
static inline void add_access(Op *op, Span *span, int kind) {
    op->borrows |= present(span->tensor);
    op->accesses[op->access_count++] = (Access){(Span *)Py_NewRef((PyObject *)span), kind};
}

static inline int packet_flags(const Span *span) {
    return span->on_host ? HS_HOST_MEMORY | HS_MAY_WAIT : span->unordered ? HS_MAY_WAIT : 0;
}

/* exchange.c */
/* The Span of a tensor's memory, or None for any other value. */
PyObject *take_in(PyObject *adopt, PyObject *value);
/* 1 if its tensors are of one library that shows its stream here, 0 if not, or -1. */
int current_stream_of(const Op *op, uint64_t *stream);
bool bump_written(const Op *op);
/* For work that is on its library's stream, whose allocator then reuses memory safely. */
void let_go_of_tensors(const Op *op);
PyObject *bump_versions(PyObject *module, PyObject *op);
PyObject *release_tensors(PyObject *module, PyObject *op);

/* direct.c */
PyObject *launch_on(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *call_in_c(PyObject *module, PyObject *type);

/* specialise.c */
PyObject *specialisation(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* prepare.c */
PyObject *table_links(PyObject *table);

/* hazards.c. Each returns false with an exception set if it fails. */
bool add_dependency(Task *task, Task *earlier, bool needed);
bool find_hazards(Task *task);
bool stamp(Task *task, Task **replaced);
PyObject *new_history(uint64_t start, uint64_t size);
/* Lets go of the Tasks that stamps have replaced, which can run finalizers. */
void drop_replaced(Task *replaced);

/* task.c */
bool accept_task(Task *task, Task **replaced);
bool move(Task *task, int state);
bool fail_task(Task *task, PyObject *failure);

/* route.c. As `publish`, on whichever queue suits. With `thorough`, Python may run. */
int start_task(Task *task, bool thorough);

/* Whether a packet can be made to come after it, with no word from the host. */
static inline bool device_can_follow(const Task *earlier) {
    if (earlier->state != QUEUED) return earlier->state == FINISHED;
    return !earlier->settles_on_host && !((Queue *)earlier->queue)->dead;
}

static inline bool idle(const Queue *queue) {
    return queue->head == queue->tail || hs_ring_completed(queue->ring) == queue->ring->written;
}

/* publish.c */
bool reap(Queue *queue);
int publish(Queue *queue, Task *task, bool may_wait);
void update_observed(const Task *task);
void watch(Queue *queue, uint64_t position);
