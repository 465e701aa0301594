/* Holds a hardware queue for a kernel that enqueues others, and runs them there in rounds.
 *
 * A parent is sent without its counter, and what follows it stays in the shadow ring until
 * `finish`. A barrier ends each round and wakes the event loop, so the hardware queue is empty when
 * the next is sent. */
#include "packets.h"

/* Marks a parent's template, above the fields of PATCH_BITS. See backends/hsa/entry.py. */
#define PARENT (1ull << 63)

/* All fences are of system scope: between rounds the host reads and changes the device queue. */
static void end_round(hs_hsa_queue *queue) {
    queue->children.due--;
    submit_barrier(queue, 0, HS_SYSTEM_FENCES, queue->children.signal);
}

bool hs_is_parent(const hs_packet *packet) {
    return HS_TYPE(packet->header) == HS_PACKET_DISPATCH && packet->completion_signal & PARENT;
}

void hs_submit_parent(hs_hsa_queue *queue, hs_packet *packet, uint64_t position) {
    packet->flags |= HS_HOST_MEMORY;
    submit_work(queue, packet, position, hs_stamp_signal(queue, position));
    queue->children.parent = position;
    end_round(queue);
}

void hs_hsa_children_attach(hs_hsa_queue *queue, uint64_t signal) {
    atomic_store(&queue->children.signal, signal);
    hs_kick(queue->device);
}

uint64_t hs_hsa_children_due(hs_hsa_queue *queue) {
    const hs_children *children = &queue->children;
    pthread_mutex_lock(&queue->device->feeding);
    bool due = children->parent && !atomic_load(&queue->ring->halted) &&
               atomic_load(rocr_value(children->signal)) == children->due;
    uint64_t parent = due ? children->parent : 0;
    pthread_mutex_unlock(&queue->device->feeding);
    return parent;
}

void hs_hsa_children_run(hs_hsa_queue *queue, const char *packets, const uint64_t *signals,
                         uint32_t count) {
    pthread_mutex_lock(&queue->device->feeding);
    begin_packets(queue);
    for (uint32_t index = 0; index < count; index++) {
        hs_packet packet;
        memcpy(&packet, packets + index * sizeof packet, sizeof packet);
        packet.header = HS_HEADER(HS_PACKET_DISPATCH);
        patch_queue_arguments(queue, &packet);
        atomic_store_explicit(rocr_value(signals[index]), 1, memory_order_relaxed);
        write_header(queue, write_body(queue, &packet, signals[index]), &packet, HS_SYSTEM_FENCES);
    }
    end_round(queue);
    ring_doorbell(queue);
    pthread_mutex_unlock(&queue->device->feeding);
}

void hs_hsa_children_finish(hs_hsa_queue *queue) {
    pthread_mutex_lock(&queue->device->feeding);
    submit_barrier(queue, 0, 0, queue->parts.counter);
    submit_bell(queue, queue->children.parent);
    ring_doorbell(queue);
    queue->children.parent = 0;
    hs_feed(queue);
    pthread_mutex_unlock(&queue->device->feeding);
    hs_kick(queue->device);
}

void hs_children_restart(hs_hsa_queue *queue) {
    hs_children *children = &queue->children;
    children->parent = 0;
    if (children->signal) children->due = atomic_load(rocr_value(children->signal));
}

int hs_hsa_children_ticks(hs_hsa_queue *queue, uint64_t signal, uint64_t *ticks) {
    const hs_hsa_device *device = queue->device;
    return device->calls.hsa_amd_profiling_get_dispatch_time(device->agent, signal, ticks);
}

static bool is_known(const hs_hsa_device *device, uint64_t address) {
    rocr_pointer_info info = {.size = sizeof info};
    int status = device->calls.hsa_amd_pointer_info(address, &info, NULL, NULL, NULL);
    return status == ROCR_STATUS_SUCCESS && info.type;
}

bool hs_hsa_children_reach(hs_hsa_queue *queue, uint64_t address, uint64_t size) {
    return is_known(queue->device, address) && is_known(queue->device, address + size - 1);
}

void hs_hsa_children_acquire(hs_hsa_queue *queue) { hs_hsa_device_acquire(queue->device); }
