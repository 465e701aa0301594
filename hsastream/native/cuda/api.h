/* The thread that turns the packets of a device's rings into CUDA driver calls. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct hs_cuda_engine hs_cuda_engine;
typedef struct hs_cuda_channel hs_cuda_channel;
typedef struct hs_cuda_replay hs_cuda_replay;

/* The `setup` of a vendor packet whose `kernel_object` is an `hs_cuda_replay`, and whose `kernarg`
 * holds the values of its patches. */
enum { HS_CUDA_REPLAY = 0xc0 };
/* That of a packet which has run on another library's stream. */
enum { HS_CUDA_BORROWED = 0xc1 };

/* In a dispatch's `reserved`. Its upper three nibbles are a cluster's sizes, each less 1. */
enum { HS_CUDA_COOPERATIVE = 1, HS_CUDA_CLUSTERS = 2 };

/* Bytes of a step's image that each replay takes from its values. */
typedef struct {
    uint32_t target, source, size;
} hs_cuda_patch;

typedef struct {
    char *image;           /* the packet, then its arguments */
    const uint32_t *after; /* distinct earlier steps */
    uint32_t edges;
    const hs_cuda_patch *patches;
    uint32_t patch_count;
    uint64_t pattern, period; /* of a fill, in pinned memory */
    void *child;              /* a captured graph, which runs in place of the image */
} hs_cuda_step;

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct {
    void *function;
    unsigned groups[3], block[3], shared;
    void **parameters, **extra;
    void *kernel, *context;
} hs_cuda_node;

/* CUlaunchAttribute and CUlaunchConfig */
typedef struct {
    int id, padding;
    unsigned value[16];
} hs_cuda_attribute;
typedef struct {
    unsigned groups[3], block[3], shared;
    void *stream;
    hs_cuda_attribute *attributes;
    unsigned count;
} hs_cuda_config;

/* Python opens the driver, and fills each field with the function of that name. */
typedef struct {
    int (*cuCtxGetCurrent)(void **context);
    int (*cuCtxSetCurrent)(void *context);
    int (*cuCtxPushCurrent_v2)(void *context);
    int (*cuCtxPopCurrent_v2)(void **context);
    int (*cuThreadExchangeStreamCaptureMode)(int *mode);
    int (*cuLaunchKernel)(void *function, unsigned groups_x, unsigned groups_y, unsigned groups_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                          void *stream, void **parameters, void **extra);
    int (*cuLaunchKernelEx)(const hs_cuda_config *config, void *function, void **parameters,
                            void **extra);
    int (*cuFuncGetParamInfo)(void *function, size_t index, size_t *offset, size_t *size);
    int (*cuMemcpyAsync)(uint64_t target, uint64_t source, size_t size, void *stream);
    int (*cuMemsetD8Async)(uint64_t target, uint8_t value, size_t count, void *stream);
    int (*cuMemsetD16Async)(uint64_t target, uint16_t value, size_t count, void *stream);
    int (*cuMemsetD32Async)(uint64_t target, uint32_t value, size_t count, void *stream);
    int (*cuPointerGetAttribute)(void *value, int attribute, uint64_t address);
    int (*cuStreamWriteValue64_v2)(void *stream, uint64_t address, uint64_t value, unsigned flags);
    int (*cuStreamWaitValue64_v2)(void *stream, uint64_t address, uint64_t value, unsigned flags);
    int (*cuStreamWaitEvent)(void *stream, void *event, unsigned flags);
    int (*cuStreamGetId)(void *stream, unsigned long long *number);
    int (*cuStreamQuery)(void *stream);
    int (*cuStreamIsCapturing)(void *stream, int *status);
    int (*cuEventCreate)(void **event, unsigned flags);
    int (*cuEventRecord)(void *event, void *stream);
    int (*cuEventQuery)(void *event);
    int (*cuEventElapsedTime)(float *milliseconds, void *start, void *end);
    int (*cuEventDestroy_v2)(void *event);
    int (*cuGraphCreate)(void **graph, unsigned flags);
    int (*cuGraphAddKernelNode_v2)(void **node, void *graph, void **after, size_t count,
                                   const hs_cuda_node *launch);
    int (*cuGraphKernelNodeSetAttribute)(void *node, int id, const void *value);
    int (*cuGraphAddChildGraphNode)(void **node, void *graph, void **after, size_t count,
                                    void *child);
    int (*cuGraphInstantiateWithFlags)(void **executable, void *graph, unsigned long long flags);
    int (*cuGraphExecKernelNodeSetParams_v2)(void *executable, void *node,
                                             const hs_cuda_node *launch);
    int (*cuGraphLaunch)(void *executable, void *stream);
    int (*cuGraphExecDestroy)(void *executable);
    int (*cuGraphDestroy)(void *graph);
} hs_cuda_driver;

typedef struct {
    hs_cuda_driver driver;
    void *context;
    void *repeat[5]; /* the kernels of repeat.py, for words of 1, 2, 4, 8 and 16 bytes */
    void *transfer;  /* and its other one */
    uint32_t repeat_groups;
    void *mark, *placeholder; /* the kernels of marks.py */
    /* A timing event that completed at about `anchor_time`. The engine takes it over. */
    void *anchor;
    double anchor_time;
} hs_cuda_setup;

/* The first driver call that failed. */
typedef struct {
    const char *call;
    int status;
} hs_cuda_failure;

/* NULL if there is no memory or no thread to be had. */
hs_cuda_engine *hs_cuda_start(const hs_cuda_setup *setup);
/* Ends the thread and destroys its events and graphs. Nothing is in flight, and the context is
 * current. */
void hs_cuda_stop(hs_cuda_engine *engine);
/* Tells the thread to end, when a kernel may still run or the driver may be holding it up. */
void hs_cuda_abandon(hs_cuda_engine *engine);
/* After that, the driver's status for all that it was given: 0 once hs_cuda_stop may follow. The
 * context is current. */
int hs_cuda_query(hs_cuda_engine *engine);
/* After hs_cuda_stop, once nobody uses the engine or its channels. */
void hs_cuda_destroy(hs_cuda_engine *engine);

/* Builds the graphs that batches go out in, before any channel is attached. The context is current.
 * It can wait for every running kernel. If the driver refuses, packets go out one by one. */
void hs_cuda_build_graphs(hs_cuda_engine *engine, void *stream);

/* Borrows the steps, of which there is at least one. NULL if there is no memory. */
hs_cuda_replay *hs_cuda_create_replay(const hs_cuda_step *steps, uint32_t count);
/* These four are for a replay that is not in flight. Building and releasing need a pause, and the
 * context current. A replay with a child must be built before it runs. */
bool hs_cuda_build_replay(hs_cuda_engine *engine, hs_cuda_replay *replay);
bool hs_cuda_instantiated(hs_cuda_replay *replay);
void hs_cuda_release_replay(hs_cuda_engine *engine, hs_cuda_replay *replay);
void hs_cuda_destroy_replay(hs_cuda_replay *replay);

/* Serves the `hs_ring` at this address on a stream. `mark` is two words of pinned memory, `mailbox`
 * an `hs_mailbox` there. After work on an `urgent` one the thread stays awake for longer. NULL if
 * there is no memory. */
hs_cuda_channel *hs_cuda_attach(hs_cuda_engine *engine, uint64_t ring, void *stream, uint64_t mark,
                                uint64_t mailbox, bool urgent);
/* How many positions after the first uncompleted one may have halted the ring instead. */
uint64_t hs_cuda_uncertain(hs_cuda_channel *channel);
/* Makes any stream of the current context wait for a published position. False if the driver
 * refuses, or has not been given that position within a few milliseconds. */
bool hs_cuda_hold(hs_cuda_channel *channel, void *stream, uint64_t position);
/* As hs_cuda_hold, for the event loop and any library's stream. It waits only briefly. */
bool hs_cuda_hand_back(hs_cuda_channel *channel, void *stream, uint64_t position);
/* Waits until the driver has a published position. False if that takes longer than the patience,
 * or the engine has ended. */
bool hs_cuda_hand_over(hs_cuda_channel *channel, uint64_t position);
/* Whether the driver would be given another packet without waiting for the device. */
bool hs_cuda_has_room(hs_cuda_channel *channel);
/* The start and the end of a timed packet that has completed. */
const double *hs_cuda_times(hs_cuda_channel *channel, uint64_t position);
/* `call` is NULL while nothing has failed. */
hs_cuda_failure hs_cuda_failed(hs_cuda_engine *engine);

/* Blocks until nothing is in flight, and keeps it so until hs_cuda_resume. No graph then refers to
 * a module. False if the engine has ended instead. One caller at a time. */
bool hs_cuda_pause(hs_cuda_engine *engine);
void hs_cuda_resume(hs_cuda_engine *engine);

/* For the direct call, which has no engine: the address of an `hs_launcher` that is never freed, or
 * 0 if there is no memory. */
uint64_t hs_cuda_new_launcher(const hs_cuda_driver *calls, void *context);
