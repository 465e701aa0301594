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

/* ioctl.c */
int kfd_ioctl(unsigned long request, void *args);

/* memory.c */
int memory_open(void);
bool memory_owns(int fd);       /* whether it came from memory_open */
bool memory_is_inherited(void); /* true in a child forked after the GPU was opened */
int memory_allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *args);
int memory_free(u64 handle);
int memory_map(u64 handle, const u32 *gpu_ids, u32 count, bool present);
void *memory_host_view(u64 handle);
u64 memory_available(u32 gpu);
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
    pthread_t thread;
    bool stop, paused;
};
int queue_create(struct kfd_ioctl_create_queue_args *args);
int queue_update(const struct kfd_ioctl_update_queue_args *args);
int queue_destroy(u32 id);

/* aql.c and sdma.c: the body of a queue's thread. */
void aql_run(struct queue *queue);
void sdma_run(struct queue *queue);

/* record.c */
enum outcome record_dispatch(const struct queue *queue, const struct dispatch *dispatch);
