/* Interfaces within the driver. Functions that serve an ioctl return 0 or an errno value. */
#pragma once
#include "dispatch.h"
#include <hsa/amd_hsa_queue.h>
#include <linux/kfd_ioctl.h>
#include <pthread.h>

/* These two agree with topology.py. */
#define FIRST_GPU_ID 4660u
#define VRAM_SIZE (4ull << 30)

#define MAX_QUEUES 1024
#define VENDOR_FORMAT_PM4 1
#define EXPORT __attribute__((visibility("default")))

union packet {
    u16 header;
    u32 words[16];
    hsa_kernel_dispatch_packet_t dispatch;
    hsa_barrier_and_packet_t barrier; /* barrier-OR has the same layout */
    struct {
        u16 header;
        u8 format;
        hsa_signal_t signal;
        i64 value, mask;
        u32 condition;
    } vendor;
};

static inline u8 packet_type(u16 header) { return BITS(header, HSA_PACKET_HEADER_TYPE, 8); }

/* Only ROCr's copy and fill kernels have the old 256-byte header. Loading code depends on them. */
static inline bool belongs_to_runtime(const struct descriptor *kernel) {
    return kernel->entry == 256 && !kernel->kernarg_size;
}

/* ioctl.c */
int kfd_ioctl(unsigned long request, void *args);

/* debugger.c */
int debugger_call(void *args);

/* memory.c */
int memory_open(void);
bool memory_owns(int fd);       /* whether it came from memory_open */
bool memory_is_inherited(void); /* true in a child forked after the GPU was opened */
int memory_allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *args);
int memory_free(u64 handle);
int memory_map(u64 handle, const u32 *gpu_ids, u32 count, bool present);
void *memory_host_view(u64 handle);
u64 memory_available(u32 gpu);
u64 memory_flushes(u32 gpu); /* rises if the HDP flush register was written since the last call */
enum page_flag { PAGE_ON_DEVICE = 1 << MAX_GPUS };
bool page_has(u64 address, enum page_flag flag);
u64 *doorbell_pointer(u32 gpu, u32 queue_id);
u64 doorbell_offset(u32 gpu, u32 queue_id);

/* events.c */
int event_create(struct kfd_ioctl_create_event_args *args);
int event_destroy(u32 id);
int event_set(u32 id);
int event_reset(u32 id);
int event_wait(struct kfd_ioctl_wait_events_args *args);

/* idle.c. A condition may be called from any queue's thread, and must not block. */
typedef bool condition(void *argument);
bool idle_until(condition *ready, void *argument, const bool *stop); /* false if stopped */
void idle_nudge(void);                                               /* look again now */

/* queues.c */
#define SILENT UINT64_MAX /* a doorbell that nobody has rung since we last looked */
struct queue {
    struct kfd_ioctl_create_queue_args args;
    u32 gpu;
    u64 *doorbell;
    struct inspector *inspector;
    pthread_t thread;
    bool stop, paused;
    u64 finished; /* how far it has got, interrupts included, in the units of its write pointer */
};
int queue_create(struct kfd_ioctl_create_queue_args *args);
int queue_update(const struct kfd_ioctl_update_queue_args *args);
int queue_destroy(u32 id);

/* aql.c and sdma.c: the body of a queue's thread. */
void aql_run(struct queue *queue);
void sdma_run(struct queue *queue);

/* strict.c */
struct inspector *inspector_create(const struct queue *queue); /* before the producer has it */
void inspector_destroy(struct inspector *in);
bool inspector_wants_writes(const struct inspector *in, u16 header);
bool inspector_wants_reads(const struct inspector *in, u16 header);
void inspect_start(struct inspector *in); /* of the oldest packet */
void inspect_end(struct inspector *in);
u64 inspect_doorbell(struct inspector *in, u64 value, u64 limit, u64 write_index); /* new limit */
bool inspect_silence(struct inspector *in);                     /* true once a ring is overdue */
void inspect_copy(u32 gpu, u64 address, u64 size, bool writes); /* by a copy engine */

/* cache.c */
enum mark { UNRELEASED, UNACQUIRED, MARK_COUNT };
void cache_mark(u32 gpu, enum mark mark, u64 address, u64 size);
bool cache_holds(u32 gpu, enum mark mark, u64 address, u64 size); /* any of these bytes */
void cache_release(u32 gpu);
void cache_acquire(u32 gpu);
u64 cache_acquires(u32 gpu);

/* counts.c, in the order of control.py's `Counts` */
enum counted { SYSTEM_ACQUIRES, SYSTEM_RELEASES, INTERRUPTS, COUNTED_COUNT };
void count(enum counted what);
void count_fences(u16 header);

/* scarcity.c */
extern struct limits {
    u64 queues, bytes; /* compute queues, and host and device memory together */
} limits;
int planned_failure(const char *call); /* counts a driver call; returns 0 or an errno value */

/* record.c */
enum outcome record_dispatch(const struct queue *queue, const struct dispatch *dispatch);
