/* The native half of the hsa backend. Python makes and destroys every ROCr object, and passes
 * handles as integers. A device's calls come from one thread at a time. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct hs_hsa_device hs_hsa_device;
typedef struct hs_hsa_queue hs_hsa_queue;
typedef struct hs_hsa_poller hs_hsa_poller;

/* Each field holds the ROCr function of its name. */
typedef struct {
    void (*hsa_signal_store_screlease)(uint64_t signal, int64_t value);
    void (*hsa_queue_store_write_index_screlease)(uint64_t queue, uint64_t index);
    int (*hsa_amd_pointer_info)(uint64_t address, void *info, void *allocate, void *agent_count,
                                void *agents);
    int (*hsa_amd_memory_async_copy)(uint64_t target, uint64_t target_agent, uint64_t source,
                                     uint64_t source_agent, size_t size, uint32_t dependency_count,
                                     const uint64_t *dependencies, uint64_t done);
    int (*hsa_amd_profiling_async_copy_enable)(bool enable);
    int (*hsa_amd_profiling_get_async_copy_time)(uint64_t signal, uint64_t *ticks);
    int (*hsa_amd_profiling_get_dispatch_time)(uint64_t agent, uint64_t signal, uint64_t *ticks);
} hs_hsa_calls;

enum { HS_HSA_BLIT_BYTES = 64, HS_HSA_BARRIER_BYTES = 48 };

/* What a queue borrows until its device is destroyed. */
typedef struct {
    uint64_t counter;       /* a signal that each position lowers by one; it raises no interrupt */
    uint64_t bell;          /* a signal that does, lowered after a position that is awaited */
    uint64_t round;         /* a signal for the copies of a fill, but for its last */
    const uint64_t *slots;  /* a signal for each slot of the ring, which the host never awaits */
    const uint64_t *stamps; /* likewise, for the times of a kernel; their values mean nothing */
    uint64_t seed, seed_size; /* host memory that the GPU can read */
    uint64_t blits;           /* kernarg memory: HS_HSA_BLIT_BYTES for each slot of the ring */
    uint64_t mirror;          /* device memory as large as the slab, for kernargs; or 0 */
    bool read_back;           /* whether writes to it cross PCIe, and so need flushing */
} hs_hsa_parts;

typedef enum {
    HS_HSA_NO_FAULT,
    HS_HSA_QUEUE_ERROR,    /* `code` is a status */
    HS_HSA_COPY_REFUSED,   /* `code` is a status */
    HS_HSA_MEMORY_FAULT,   /* `code` is a mask of reasons */
    HS_HSA_HARDWARE_FAULT, /* a reset, after a hang or an ECC error */
} hs_hsa_fault_kind;

typedef struct {
    hs_hsa_fault_kind kind;
    uint32_t code;
    uint64_t address;
} hs_hsa_fault;

/* The weakest fences that a kernel may have. */
typedef enum { HS_HSA_SYSTEM, HS_HSA_SYSTEM_ACQUIRE, HS_HSA_AGENT } hs_hsa_scope;

/* Starts the watcher. NULL, with errno set, on failure. `kick` is a signal, and `driver` a
 * descriptor of /dev/kfd, which stays open until the device stops. `gpu_id` is the driver's. */
hs_hsa_device *hs_hsa_device_create(const hs_hsa_calls *calls, uint64_t agent, uint32_t gpu_id,
                                    uint64_t kick, int driver, uint32_t most_queues);
/* For packets published from now on; at first it is HS_HSA_SYSTEM. Any thread. */
void hs_hsa_device_set_scope(hs_hsa_device *device, hs_hsa_scope least);
/* Has the next kernel of each queue acquire at system scope. Any thread. */
void hs_hsa_device_acquire(hs_hsa_device *device);
/* From now on, small copies and fills run as these kernel objects. Any thread, but only once. */
void hs_hsa_device_use_blits(hs_hsa_device *device, uint64_t copy, uint64_t fill, uint64_t repeat);
/* Ends the watcher. From then on no copy starts and no wake descriptor is written. */
void hs_hsa_device_stop(hs_hsa_device *device);
/* Frees a stopped device and its queues, whose hardware queues are gone. */
void hs_hsa_device_destroy(hs_hsa_device *device);

/* NULL when out of memory. Destroy only a queue that was never attached. */
hs_hsa_queue *hs_hsa_queue_create(hs_hsa_device *device, uint64_t ring, const hs_hsa_parts *parts);
void hs_hsa_queue_destroy(hs_hsa_queue *queue);
/* Starts serving the ring. The device, which must have room for it, now owns the queue. */
void hs_hsa_queue_attach(hs_hsa_queue *queue, uint64_t hardware);
/* Republishes what follows `completed` to a new hardware queue. The old one has stopped. */
void hs_hsa_queue_restart(hs_hsa_queue *queue, uint64_t hardware, uint64_t completed);
/* Whether a profiler has seen its packets, and so may still use its stamps. */
bool hs_hsa_queue_was_traced(hs_hsa_queue *queue);
/* Whether this position was published as a kernel with a barrier for its grid. */
bool hs_hsa_queue_gave_barrier(hs_hsa_queue *queue, uint64_t position);
/* Whether a copy engine has yet to finish what it was given. Any thread. */
bool hs_hsa_queue_copying(hs_hsa_queue *queue);
/* Writes the start and end of a timed packet, in system ticks. Returns a status. */
int hs_hsa_queue_ticks(hs_hsa_queue *queue, uint64_t position, uint64_t *ticks);
uint64_t hs_hsa_ring_capacity(uint64_t ring);
uint64_t hs_hsa_ring_slab_size(uint64_t ring);
uint64_t hs_hsa_ring_completed(uint64_t ring);
bool hs_hsa_ring_halted(uint64_t ring);

/* From now on, wakes the event loop whenever this signal changes. It starts at 0. Called once. */
void hs_hsa_queue_listen(hs_hsa_queue *queue, uint64_t signal);
/* The kernel that takes this position may need the host, even if nobody awaits it. */
void hs_hsa_queue_expect_calls(hs_hsa_queue *queue, uint64_t position);
/* Swaps a 64-bit word with 0. */
uint64_t hs_hsa_take_word(uint64_t address);
void hs_hsa_release_flag(uint64_t address, uint32_t value);
/* The first port from `first` on whose two 32-bit flags differ, else `ports`. */
uint32_t hs_hsa_next_port(uint64_t host_flags, uint64_t device_flags, uint32_t first,
                          uint32_t ports);
/* Starts a thread, which sleeps. NULL, with errno set, on failure. */
hs_hsa_poller *hs_hsa_poller_create(uint64_t host_flags, uint64_t device_flags, uint32_t ports);
/* Polls until a port asks, which wakes the event loop, or `position` completes. A ring of 0 ends
 * the polling before the call returns. */
void hs_hsa_poller_watch(hs_hsa_poller *poller, uint64_t ring, uint64_t position);
void hs_hsa_poller_destroy(hs_hsa_poller *poller);

/* From now on, the end of each round lowers this signal and wakes the event loop. It starts at 0.
 * Called once, before the others. */
void hs_hsa_children_attach(hs_hsa_queue *queue, uint64_t signal);
/* The position of the parent whose round has ended, or 0. It needs either `run` or `finish`. */
uint64_t hs_hsa_children_due(hs_hsa_queue *queue);
/* Sends a round, which may be empty. Each packet is as a template's, and gets one of `signals`. */
void hs_hsa_children_run(hs_hsa_queue *queue, const char *packets, const uint64_t *signals,
                         uint32_t count);
/* Completes the parent's position, and sends what was held behind it. */
void hs_hsa_children_finish(hs_hsa_queue *queue);
/* Writes the start and end of the child that had this signal, in ticks. Returns a status. */
int hs_hsa_children_ticks(hs_hsa_queue *queue, uint64_t signal, uint64_t *ticks);
/* Whether ROCr knows the memory at both ends of this range. */
bool hs_hsa_children_reach(hs_hsa_queue *queue, uint64_t address, uint64_t size);
/* As hs_hsa_device_acquire, after the host has written device memory for a child. */
void hs_hsa_children_acquire(hs_hsa_queue *queue);

/* Once this returns for a halted ring, its packets and hardware queue are the caller's alone. */
hs_hsa_fault hs_hsa_queue_fault(hs_hsa_queue *queue);
/* The fault that lost this GPU to the process, if any. Any thread. */
hs_hsa_fault hs_hsa_loss(uint64_t agent);
/* Says that the GPU's loss is being raised, so the process need not end. Any thread. */
void hs_hsa_heed_loss(uint64_t agent);
/* Halts every ring of the device, but leaves the GPU's other users alone. */
void hs_hsa_device_halt(hs_hsa_device *device);

/* ROCr's callbacks. */
void hs_hsa_on_queue_error(int status, void *hardware, void *queue);
int hs_hsa_on_system_event(const void *event, void *unused);

/* Each field holds the HIP function of its name. */
typedef struct {
    int (*hipGetDevice)(int *device);
    int (*hipSetDevice)(int device);
    int (*hipGetLastError)(void);
    int (*hipModuleLaunchKernel)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z,
                                 unsigned shared, void *stream, void **parameters, void **extra);
    int (*hipModuleLaunchCooperativeKernel)(void *function, unsigned grid_x, unsigned grid_y,
                                            unsigned grid_z, unsigned block_x, unsigned block_y,
                                            unsigned block_z, unsigned shared, void *stream,
                                            void **parameters);
    int (*hipStreamIsCapturing)(void *stream, int *state);
} hs_hip_calls;

/* The address of an hs_launcher that lasts as long as the process, or 0. Any thread. */
uintptr_t hs_hip_launcher_create(const hs_hip_calls *hip, int device);
