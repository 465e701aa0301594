/* The copies and fills that blits.c leaves, on ROCr's copy engines.
 *
 * The producer and the watcher both call these, and the queue's lock orders them. The list of
 * waiting transfers is as large as the ring, so it is never full.
 *
 * The engines serve every stream in order, so they get only copies that can run at once: a transfer
 * starts when its ring has completed all before it, and the slot's signal is at 1: a release that
 * must come first lowers it from 2. Its last copy lowers it to 0, which the hardware queue is
 * waiting for. A fill copies a seed, then doubles it round by round. */
#include "device.h"
#include <string.h>

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

uint64_t hs_owner(const hs_hsa_device *device, uint64_t address) {
    rocr_pointer_info info = {.size = sizeof info};
    int status = device->calls.hsa_amd_pointer_info(address, &info, NULL, NULL, NULL);
    return status == ROCR_STATUS_SUCCESS && info.agent_owner ? info.agent_owner : device->agent;
}

static void send(hs_hsa_queue *queue, uint64_t target, uint64_t source, uint64_t size, bool last) {
    const hs_hsa_device *device = queue->device;
    hs_transfer *transfer = &queue->transfer;
    /* Between two host addresses ROCr would start a thread for each copy, unless it names a GPU. */
    uint64_t target_agent = transfer->target_agent;
    uint64_t source_agent =
        target_agent == device->agent ? hs_owner(device, source) : device->agent;
    /* Of two GPUs, ROCr uses the engine of the one named as the source, and a peer's would stop for
     * good if the peer were lost. So they change places, as under ROCr's own HSA_REV_COPY_DIR. */
    if (transfer->packet.flags & HS_PEER_MEMORY) {
        target_agent = source_agent;
        source_agent = device->agent;
    }
    uint64_t done = last ? hs_slot_signal(queue, transfer->position) : queue->parts.round;
    if (!last) atomic_store(rocr_value(done), 1);
    int status = ROCR_STATUS_SUCCESS;
    if (transfer->packet.flags & HS_TIMED)
        status = device->calls.hsa_amd_profiling_async_copy_enable(true);
    if (status == ROCR_STATUS_SUCCESS)
        status = device->calls.hsa_amd_memory_async_copy(target, target_agent, source, source_agent,
                                                         size, 0, NULL, done);
    queue->last_copy = status == ROCR_STATUS_SUCCESS ? done : 0;
    if (status != ROCR_STATUS_SUCCESS) hs_faults_report(queue, HS_HSA_COPY_REFUSED, status);
    if (status != ROCR_STATUS_SUCCESS || last) transfer->position = 0;
}

/* Repeats the pattern as far as is useful, and returns where the result is. */
static uint64_t make_seed(hs_hsa_queue *queue, const hs_packet *packet, uint64_t *size) {
    uint64_t pattern_size = packet->grid_size[0], room = queue->parts.seed_size;
    if (pattern_size > room) {
        *size = pattern_size;
        return (uint64_t)packet->fill.pattern;
    }
    *size = smaller(packet->fill.size, room - room % pattern_size);
    char *seed = memcpy((char *)queue->parts.seed, packet->fill.pattern, pattern_size);
    for (uint64_t made = pattern_size; made < *size; made *= 2)
        memcpy(seed + made, seed, smaller(made, *size - made));
    return (uint64_t)seed;
}

static void start(hs_hsa_queue *queue, uint64_t position) {
    hs_transfer *transfer = &queue->transfer;
    *transfer = (hs_transfer){.packet = *hs_ring_slot(queue->ring, position), .position = position};
    const hs_packet *packet = &transfer->packet;
    bool fill = packet->setup == HS_FILL;
    uint64_t target = fill ? packet->fill.target : packet->copy.target;
    uint64_t size = packet->copy.size;
    uint64_t source = fill ? make_seed(queue, packet, &size) : packet->copy.source;
    /* The producer reuses the slot and the pattern when it sees the counter move. This orders our
     * reads of them before that, in a way that C, and so ThreadSanitizer, can see. */
    atomic_fetch_add(queue->ring->counter, 0);
    transfer->target_agent = hs_owner(queue->device, target);
    transfer->filled = size;
    transfer->seeding = true;
    queue->fill_starts[hs_slot_index(queue, position)] = 0;
    send(queue, target, source, size, !fill || size == packet->fill.size);
}

static void double_fill(hs_hsa_queue *queue) {
    hs_transfer *transfer = &queue->transfer;
    const hs_packet *packet = &transfer->packet;
    if (transfer->seeding && packet->flags & HS_TIMED) {
        uint64_t ticks[2];
        int status =
            queue->device->calls.hsa_amd_profiling_get_async_copy_time(queue->parts.round, ticks);
        if (status != ROCR_STATUS_SUCCESS) {
            hs_faults_report(queue, HS_HSA_COPY_REFUSED, status);
            return;
        }
        queue->fill_starts[hs_slot_index(queue, transfer->position)] = ticks[0];
    }
    transfer->seeding = false;
    uint64_t filled = transfer->filled, size = smaller(filled, packet->fill.size - filled);
    transfer->filled += size;
    send(queue, packet->fill.target + filled, packet->fill.target, size,
         transfer->filled == packet->fill.size);
}

static hs_transfer_needs advance(hs_hsa_queue *queue) {
    const hs_ring *ring = queue->ring;
    while (!atomic_load(&ring->halted)) {
        if (queue->transfer.position) {
            if (atomic_load(rocr_value(queue->parts.round)) > 0)
                return (hs_transfer_needs){.position = HS_NEVER, .round = true};
            double_fill(queue);
            continue;
        }
        if (queue->waiting_tail == queue->waiting_head) break;
        uint64_t position = queue->waiting[queue->waiting_tail & (ring->capacity - 1)];
        if (hs_ring_completed(ring) < position - 1)
            return (hs_transfer_needs){.position = position - 1};
        uint64_t signal = hs_slot_signal(queue, position);
        if (atomic_load(rocr_value(signal)) > 1)
            return (hs_transfer_needs){.position = HS_NEVER, .release = signal};
        queue->waiting_tail++;
        start(queue, position);
    }
    return (hs_transfer_needs){.position = HS_NEVER};
}

/* Starts what can start, and says what the rest is waiting for. */
hs_transfer_needs hs_transfer_advance(hs_hsa_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    hs_transfer_needs needs = advance(queue);
    pthread_mutex_unlock(&queue->lock);
    return needs;
}

void hs_transfer_enqueue(hs_hsa_queue *queue, uint64_t position) {
    pthread_mutex_lock(&queue->lock);
    if (queue->last_copy == hs_slot_signal(queue, position)) queue->last_copy = 0; /* reused */
    /* Behind another transfer, this one is already the watcher's business. */
    bool first = queue->waiting_tail == queue->waiting_head && !queue->transfer.position;
    queue->waiting[queue->waiting_head++ & (queue->ring->capacity - 1)] = position;
    hs_transfer_needs needs = first ? advance(queue) : (hs_transfer_needs){.position = HS_NEVER};
    pthread_mutex_unlock(&queue->lock);
    if (needs.round || needs.release || needs.position < atomic_load(&queue->watched))
        hs_kick(queue->device);
}

bool hs_hsa_queue_copying(hs_hsa_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    bool copying = queue->last_copy && atomic_load(rocr_value(queue->last_copy)) > 0;
    pthread_mutex_unlock(&queue->lock);
    return copying;
}

int hs_transfer_ticks(hs_hsa_queue *queue, uint64_t position, uint64_t *ticks) {
    int status = queue->device->calls.hsa_amd_profiling_get_async_copy_time(
        hs_slot_signal(queue, position), ticks);
    pthread_mutex_lock(&queue->lock);
    uint64_t fill_start = queue->fill_starts[hs_slot_index(queue, position)];
    pthread_mutex_unlock(&queue->lock);
    if (fill_start) ticks[0] = fill_start;
    return status;
}
