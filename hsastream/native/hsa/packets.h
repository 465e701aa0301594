/* Writes single packets into a hardware queue, for feed.c and children.c.
 *
 * The caller holds `feeding`, but for `place_kernargs`, which is the producer's. The 32-bit store
 * of a packet's header publishes it. */
#pragma once
#include "fences.h"
#include <string.h>

#define HEADER_SIZE 4

/* A template has no use for `completion_signal`, so there it lists the hidden arguments that depend
 * on the queue, in fields of this many bits: each is an offset plus 1, or 0. See amdgpu/hidden.py.
 */
#define PATCH_BITS 20
#define COOPERATIVE (1ull << 62)

/* The command processor wrote each slot last, so no slot is in our cache until we ask for it. */
#define SLOTS_AHEAD 8

/* Writes through a BAR are combined, and may leave the CPU in any order. */
static inline void drain_stores(void) {
#if defined(__x86_64__)
    __builtin_ia32_sfence();
#elif defined(__aarch64__)
    __asm__ volatile("dsb st" ::: "memory");
#else
#error "no fences are known for this processor"
#endif
}

static inline void prefetch_to_write(const void *line) {
#if defined(__x86_64__)
    __asm__("prefetchw %0" ::"m"(*(const char *)line)); /* the builtin needs -mprfchw for this */
#else
    __builtin_prefetch(line, 1);
#endif
}

static inline hs_packet *write_body(const hs_hsa_queue *queue, const void *packet,
                                    uint64_t completion_signal) {
    hs_packet *slot = &queue->packets[queue->next_index & queue->mask];
    prefetch_to_write(&queue->packets[(queue->next_index + SLOTS_AHEAD) & queue->mask]);
    memcpy((char *)slot + HEADER_SIZE, (const char *)packet + HEADER_SIZE,
           offsetof(hs_packet, flags) - HEADER_SIZE);
    slot->flags = slot->kernarg_size = 0;
    slot->completion_signal = completion_signal;
    return slot;
}

static inline void write_header(hs_hsa_queue *queue, hs_packet *slot, const void *packet,
                                uint16_t fences) {
    uint32_t header;
    memcpy(&header, packet, HEADER_SIZE);
    header = (header & ~HS_FENCE_BITS) | fences;
    if (queue->packets_on_device) drain_stores();
    atomic_store_explicit((_Atomic uint32_t *)slot, header, memory_order_release);
    queue->next_index++;
}

static inline void store_index_through_rocr(const hs_hsa_queue *queue, uint64_t index) {
    queue->device->calls.hsa_queue_store_write_index_screlease((uint64_t)queue->hardware, index);
}

/* Claims the next slot, before any kernel is written. rocprofiler sees only the packets claimed
 * through ROCr. It keeps their index to itself until the doorbell, which gives it away. */
static inline void begin_packets(hs_hsa_queue *queue) {
    uint64_t claimed = queue->next_index + 1;
    store_index_through_rocr(queue, claimed);
    queue->traced =
        atomic_load_explicit(&queue->hardware->write_dispatch_id, memory_order_relaxed) != claimed;
    queue->was_traced |= queue->traced;
}

static inline void ring_doorbell(hs_hsa_queue *queue) {
    uint64_t end = queue->next_index;
    if (queue->traced)
        store_index_through_rocr(queue, end);
    else
        atomic_store_explicit(&queue->hardware->write_dispatch_id, end, memory_order_release);
    if (queue->packets_on_device) drain_stores();
    queue->ring_doorbell(queue->doorbell, (int64_t)end - 1);
}

static inline void patch(const hs_packet *packet, int field, const void *value, size_t size) {
    uint64_t place = packet->completion_signal >> field * PATCH_BITS & ((1 << PATCH_BITS) - 1);
    if (place) memcpy((char *)packet->kernarg + place - 1, value, size);
}

static inline void patch_queue_arguments(const hs_hsa_queue *queue, const hs_packet *packet) {
    const rocr_queue *hardware = queue->hardware;
    patch(packet, 0, &hardware, sizeof hardware);
    patch(packet, 1, &hardware->private_segment_aperture_base_hi, sizeof(uint32_t));
    patch(packet, 2, &hardware->group_segment_aperture_base_hi, sizeof(uint32_t));
}

/* Points the kernel to the record for its count of groups. See backends/hsa/barriers.py. */
static inline void patch_barrier(const hs_packet *packet) {
    struct {
        uint64_t table, slot;
    } trailer;
    char *block = packet->kernarg;
    memcpy(&trailer, block + packet->kernarg_size - sizeof trailer, sizeof trailer);
    uint64_t groups = 1;
    for (int axis = 0; axis < 3; axis++)
        groups *= packet->grid_size[axis] / packet->group_size[axis];
    uint64_t record = trailer.table + groups * HS_HSA_BARRIER_BYTES;
    memcpy(block + trailer.slot, &record, sizeof record);
}

/* Writes through a BAR are posted. A read cannot pass them, so its answer shows that they have all
 * arrived. The last byte is written again in case the CPU sent its line early. */
static inline void read_back(volatile char *last, char value) {
    drain_stores();
    *last = value;
#if defined(__x86_64__)
    __builtin_ia32_mfence();
#else
    __asm__ volatile("dsb sy" ::: "memory");
#endif
    (void)*last;
}

static inline char *mirrored(const hs_hsa_queue *queue, const char *in_slab) {
    return (char *)queue->parts.mirror + (in_slab - queue->ring->slab);
}

static inline bool has_slab_arguments(const hs_packet *packet) {
    return HS_TYPE(packet->header) == HS_PACKET_DISPATCH && !(packet->flags & HS_BLIT);
}

/* Finishes the kernarg blocks of these positions, and puts them where their kernels will read.
 *
 * The slab stays in host memory, where fill patterns are read. A dispatch's block is copied to the
 * same offset of the mirror, and so is free again when the slab's is. One flush serves them all. */
static inline void place_kernargs(const hs_hsa_queue *queue, uint64_t first, uint64_t last) {
    const hs_ring *ring = queue->ring;
    const char *last_byte = NULL;
    for (uint64_t position = first; position <= last; position++) {
        const hs_packet *packet = hs_ring_slot(ring, position);
        if (!has_slab_arguments(packet)) continue;
        if (packet->completion_signal & COOPERATIVE) {
            patch_barrier(packet);
            queue->cooperative[hs_slot_index(queue, position)] = position;
        }
        if (packet->completion_signal)
            patch_queue_arguments(queue, packet); /* even if shared: a fault replaces the queue */
        else if (packet->flags & HS_SHARED)
            continue;
        if (!queue->parts.mirror) continue;
        const char *block = packet->kernarg;
        uint32_t size = packet->kernarg_size;
        memcpy(mirrored(queue, block), block, size);
        if (size) last_byte = block + size - 1;
    }
    if (last_byte && queue->parts.read_back) read_back(mirrored(queue, last_byte), *last_byte);
}

static inline void submit_work(hs_hsa_queue *queue, const hs_packet *packet, uint64_t position,
                               uint64_t completion_signal) {
    uint16_t fences = hs_work_fences(queue, packet, position);
    hs_packet *slot = write_body(queue, packet, completion_signal);
    if (queue->parts.mirror && has_slab_arguments(packet))
        slot->kernarg = mirrored(queue, packet->kernarg);
    write_header(queue, slot, packet, fences);
}

/* Lowers `signal` once all before it has ended, and `gate`, unless that is 0, has reached 0. */
static inline void submit_barrier(hs_hsa_queue *queue, uint64_t gate, uint16_t fences,
                                  uint64_t signal) {
    rocr_barrier barrier = {.header = HS_HEADER(HS_PACKET_BARRIER_AND), .dep_signal = {gate}};
    write_header(queue, write_body(queue, &barrier, signal), &barrier, fences);
}

/* `position` is the last that the hardware queue has. */
static inline bool submit_bell(hs_hsa_queue *queue, uint64_t position) {
    if (atomic_exchange(&queue->bells[hs_slot_index(queue, position)], position) == position)
        return false;
    submit_barrier(queue, 0, 0, queue->parts.bell);
    return true;
}
