/* What the parts of the fake driver share. One lock guards all of it, and no work runs under it. */
#pragma once
#include "cpu/work.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Those of cuda.h, without their CUDA_ERROR_. */
#define STATUSES(X)                                                                                \
    X(INVALID_VALUE, 1, "invalid argument")                                                        \
    X(OUT_OF_MEMORY, 2, "out of memory")                                                           \
    X(NOT_INITIALIZED, 3, "initialization error")                                                  \
    X(INVALID_DEVICE, 101, "invalid device ordinal")                                               \
    X(INVALID_IMAGE, 200, "device kernel image is invalid")                                        \
    X(INVALID_CONTEXT, 201, "invalid device context")                                              \
    X(INVALID_PTX, 218, "a PTX JIT compilation failed")                                            \
    X(INVALID_HANDLE, 400, "invalid resource handle")                                              \
    X(ILLEGAL_STATE, 401, "the operation cannot be performed in the present state")                \
    X(NOT_FOUND, 500, "named symbol not found")                                                    \
    X(NOT_READY, 600, "device not ready")                                                          \
    X(ILLEGAL_ADDRESS, 700, "an illegal memory access was encountered")                            \
    X(LAUNCH_FAILED, 719, "unspecified launch failure")                                            \
    X(NOT_SUPPORTED, 801, "operation not supported")                                               \
    X(STREAM_CAPTURE_UNSUPPORTED, 900, "operation not permitted when stream is capturing")         \
    X(STREAM_CAPTURE_INVALIDATED, 901, "operation failed due to a previous error during capture")
#define ENUMERATE(name, number, text) name = number,
enum { STATUSES(ENUMERATE) };

#define TOTAL_MEMORY (8ull << 30)
enum {
    MOST_DEVICES = 8,
    SHARED_BYTES = 64 << 10, /* all that the cpu backend's modules have */
    MOST_GROUPS_X = UINT32_MAX / HS_CPU_MAX_GROUP,
    MOST_GROUPS_YZ = 65535,
    MOST_BLOCK_Z = 64,
    MOST_ARGUMENT_BYTES = 32764,
};

/* context.c */

#define API __attribute__((visibility("default"))) int
#define TRY(call)                                                                                  \
    do {                                                                                           \
        int failure = (call);                                                                      \
        if (failure) return failure;                                                               \
    } while (0)

/* What a call needs: nothing, a context that no fault has lost, or that and to have it current. */
typedef enum { ALWAYS, SOUND, CURRENT } needs;

/* Begins each driver call. Counts it, holds the lock until it returns, and may refuse it. */
#define CALL(needs)                                                                                \
    __attribute__((cleanup(leave))) int refusal = enter(__func__, needs);                          \
    if (refusal) return refusal
int enter(const char *name, needs needs);
void leave(int *refusal);

extern pthread_mutex_t lock;
extern int sticky; /* the status of the first fault */
bool is_device(int device);
int current_device(void);
/* Zeros. A test rig has no use for surviving a full heap. */
void *allocate(size_t size);

/* memory.c */

typedef enum { PAGEABLE, HOST, DEVICE } memory_type; /* as CUmemorytype */
/* Makes a module's variables known as device memory. */
void lend_range(uint64_t start, size_t size);
void forget_range(uint64_t start);
/* INVALID_VALUE if the bytes begin in an allocation and run past its end. */
int classify(uint64_t address, size_t size, memory_type *type);

/* The device whose memory this is, or -1. */
int owner_of(uint64_t address);
bool current_device_reaches(uint64_t address);

/* peers.c */

bool are_peers(int device, int other);
/* Whether the bytes arrive. It lets go of the lock while a test holds the link. */
bool cross_link(size_t size);

/* modules.c and kernels.c */

typedef struct {
    const hs_cpu_kernel *kernel;
    int most_dynamic_shared;
} function;

/* Where a parameter lies. False if there are not so many. */
bool parameter_of(const function *function, size_t index, size_t *offset, size_t *size);
size_t argument_bytes(const function *function);
const hs_cpu_kernel *own_kernel(const char *name, size_t length);

/* work.c */

/* A place in a stream, which events, waits and graphs share. */
typedef struct {
    unsigned holders;
    uint64_t reached_at; /* 0 until then */
} point;

typedef enum { KERNEL, COPY, SET, WRITE_VALUE, WAIT_VALUE, REACH, WAIT_POINT } op_kind;

/* One entry of a stream's queue, or the work of a graph's node. */
typedef struct op {
    struct op *next;
    op_kind kind;
    uint64_t target, source, value;
    size_t size, width; /* bytes of a copy or of `arguments`; a SET has `size` items of `width` */
    bool crosses;       /* whether a copy is between two devices */
    point *point;
    const function *function;
    unsigned groups[3], block[3];
    char arguments[];
} op;

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct {
    const function *function;
    unsigned groups[3], block[3], shared;
    void **parameters, **extra;
    void *kernel, *context;
} launch;

op *new_op(op fields);
op *clone_op(const op *original);
int kernel_op(op **made, const launch *launch);
int copy_op(op **made, uint64_t target, uint64_t source, size_t size);

/* attributes.c */

/* Whether the kernel may be launched with this attribute. */
int check_attribute(const op *kernel, int id, const unsigned *value);

/* streams.c */

typedef struct stream stream;
typedef struct graph graph;

/* Queues the op, or adds it to the stream's capture. It takes the op, even if it fails. */
int submit(stream *handle, op *op);
/* Gives the point after all that the stream has now, in place of the one in `held`. */
int mark_point(stream *handle, point **held);
int follow_point(stream *handle, point *point);
void drop_point(point *point);
/* These let go of the lock while they wait. */
int wait_for_point(point *point);
int wait_for_stream(stream *handle);
int wait_for_device(void);

/* graphs.c */

graph *new_graph(void);
void append_node(graph *graph, op *op);
void free_graph(graph *graph);
