/* Copies a shadow ring's packets into a hardware queue.
 *
 * Only the ring's producer calls these. The 32-bit store of a packet's header publishes it. The
 * hardware queue is never full: it has four times the shadow's slots, and a position takes at most
 * three. Every position lowers the counter, which raises no interrupt: only the bell does. */
#include "fences.h"
#include <stdlib.h>
#include <string.h>

#define HEADER_SIZE 4

/* A template has no use for `completion_signal`, so there it lists the hidden arguments that depend
 * on the queue, in fields of this many bits: each is an offset plus 1, or 0. See abi/hidden.py. */
#define PATCH_BITS 21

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

static inline void ring_doorbell(hs_hsa_queue *queue) {
    uint64_t end = queue->next_index;
    atomic_store_explicit(&queue->hardware->write_dispatch_id, end, memory_order_release);
    if (queue->packets_on_device) drain_stores();
    queue->ring_doorbell(queue->doorbell, (int64_t)end - 1);
}

static void patch(const hs_packet *packet, int field, const void *value, size_t size) {
    uint64_t place = packet->completion_signal >> field * PATCH_BITS & ((1 << PATCH_BITS) - 1);
    if (place) memcpy((char *)packet->kernarg + place - 1, value, size);
}

static void patch_queue_arguments(const hs_hsa_queue *queue, const hs_packet *packet) {
    const rocr_queue *hardware = queue->hardware;
    patch(packet, 0, &hardware, sizeof hardware);
    patch(packet, 1, &hardware->private_segment_aperture_base_hi, sizeof(uint32_t));
    patch(packet, 2, &hardware->group_segment_aperture_base_hi, sizeof(uint32_t));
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

/* Finishes the kernarg blocks of these positions, and puts them where their kernels will read.
 *
 * The slab stays in host memory, where fill patterns are read. A dispatch's block is copied to the
 * same offset of the mirror, and so is free again when the slab's is. One flush serves them all. */
static inline void place_kernargs(const hs_hsa_queue *queue, uint64_t first, uint64_t last) {
    const hs_ring *ring = queue->ring;
    const char *last_byte = NULL;
    for (uint64_t position = first; position <= last; position++) {
        const hs_packet *packet = hs_ring_slot(ring, position);
        if (HS_TYPE(packet->header) != HS_PACKET_DISPATCH) continue;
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
    if (queue->parts.mirror && HS_TYPE(packet->header) == HS_PACKET_DISPATCH)
        slot->kernarg = mirrored(queue, packet->kernarg);
    write_header(queue, slot, packet, fences);
}

/* Lowers `signal` once all before it has ended, and `gate`, unless that is 0, has reached 0. */
static void submit_barrier(hs_hsa_queue *queue, uint64_t gate, uint16_t fences, uint64_t signal) {
    rocr_barrier barrier = {.header = HS_HEADER(HS_PACKET_BARRIER_AND), .dep_signal = {gate}};
    write_header(queue, write_body(queue, &barrier, signal), &barrier, fences);
}

/* `position` is the last that the hardware queue has. */
static bool submit_bell(hs_hsa_queue *queue, uint64_t position) {
    if (atomic_exchange(&queue->bells[hs_slot_index(queue, position)], position) == position)
        return false;
    submit_barrier(queue, 0, 0, queue->parts.bell);
    return true;
}

bool hs_add_bell(hs_hsa_queue *queue) {
    if (!submit_bell(queue, queue->ring->published)) return false;
    ring_doorbell(queue);
    return true;
}

static uint64_t arm_slot_signal(hs_hsa_queue *queue, uint64_t position, int64_t value) {
    uint64_t signal = hs_slot_signal(queue, position);
    atomic_store_explicit(rocr_value(signal), value, memory_order_relaxed);
    return signal;
}

static void submit_transfer(hs_hsa_queue *queue, uint64_t position) {
    /* The watcher starts a transfer, so it waits for the position before. */
    if (hs_ring_completed(queue->ring) < position - 1) submit_bell(queue, position - 1);
    uint16_t fences = hs_transfer_fences(queue, position);
    uint64_t signal = arm_slot_signal(queue, position, fences ? 2 : 1);
    if (fences) submit_barrier(queue, 0, fences, signal);
    submit_barrier(queue, signal, 0, queue->parts.counter);
    hs_transfer_enqueue(queue, position);
}

__attribute__((noinline)) static void submit_special(hs_hsa_queue *queue, const hs_packet *packet,
                                                     uint64_t position) {
    if (HS_TYPE(packet->header) == HS_PACKET_VENDOR) {
        submit_transfer(queue, position);
    } else {
        /* Timestamps land in the completion signal, so it cannot be the shared one. */
        submit_work(queue, packet, position, arm_slot_signal(queue, position, 1));
        submit_barrier(queue, 0, 0, queue->parts.counter);
    }
}

static void publish(hs_ring *ring, uint64_t first, uint64_t last) {
    hs_hsa_queue *queue = ring->consumer;
    place_kernargs(queue, first, last);
    for (uint64_t position = first; position <= last; position++) {
        const hs_packet *packet = hs_ring_slot(ring, position);
        if (HS_TYPE(packet->header) == HS_PACKET_VENDOR || packet->flags & HS_TIMED)
            submit_special(queue, packet, position);
        else
            submit_work(queue, packet, position, queue->parts.counter);
    }
    queue->fences.slab_published = ring->slab_head;
    ring_doorbell(queue);
}

static void adopt(hs_hsa_queue *queue, uint64_t address) {
    rocr_queue *hardware = queue->hardware = (rocr_queue *)address;
    queue->packets = hardware->base_address;
    /* HSA_ALLOCATE_QUEUE_DEV_MEM puts them there. */
    queue->packets_on_device =
        hs_owner(queue->device, (uint64_t)queue->packets) == queue->device->agent;
    queue->mask = hardware->size - 1;
    queue->next_index = atomic_load(&hardware->write_dispatch_id);
    queue->doorbell = hardware->doorbell_signal;
}

hs_hsa_queue *hs_hsa_queue_create(hs_hsa_device *device, uint64_t ring, const hs_hsa_parts *parts) {
    uint64_t capacity = hs_hsa_ring_capacity(ring);
    size_t lists = 3 * capacity * sizeof(uint64_t) + device->most_queues * sizeof(hs_peer);
    size_t size = (sizeof(hs_hsa_queue) + lists + 63) & -(size_t)64;
    hs_hsa_queue *queue = aligned_alloc(64, size);
    if (!queue) return NULL;
    uint64_t *words = memset(queue + 1, 0, lists);
    /* No count of outside writes is HS_NEVER, so the first kernel acquires. */
    *queue = (hs_hsa_queue){.ring_doorbell = device->calls.hsa_signal_store_screlease,
                            .fences = {.outside_writes = HS_NEVER,
                                       .suspect = true,
                                       .peers = (hs_peer *)(words + 3 * capacity)},
                            .parts = *parts,
                            .ring = (hs_ring *)ring,
                            .device = device,
                            .waiting = words,
                            .fill_starts = words + capacity,
                            .bells = (_Atomic uint64_t *)words + 2 * capacity,
                            .watched = HS_NEVER};
    pthread_mutex_init(&queue->lock, NULL);
    return queue;
}

void hs_hsa_queue_destroy(hs_hsa_queue *queue) {
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

void hs_hsa_queue_attach(hs_hsa_queue *queue, uint64_t hardware) {
    adopt(queue, hardware);
    hs_ring *ring = queue->ring;
    ring->consumer = queue;
    ring->publish = publish;
    ring->copies_on_publish = true;
    ring->watch = hs_watch;
    ring->counter = rocr_value(queue->parts.counter);
    ring->origin = atomic_load(ring->counter);
    ring->step = -1;
    hs_faults_add_queue(queue);
}

void hs_hsa_queue_restart(hs_hsa_queue *queue, uint64_t hardware, uint64_t completed) {
    hs_ring *ring = queue->ring;
    adopt(queue, hardware);
    pthread_mutex_lock(&queue->lock);
    /* Tearing down the old queue may have signalled the packet that failed. */
    atomic_store(ring->counter, ring->origin - (int64_t)completed);
    queue->waiting_head = queue->waiting_tail; /* other queues count the transfers that started */
    queue->transfer.position = 0;
    for (uint64_t slot = 0; slot < ring->capacity; slot++)
        atomic_store(&queue->bells[slot], 0);
    hs_fences_restart(queue, completed);
    hs_faults_clear(queue);
    pthread_mutex_unlock(&queue->lock);
    if (ring->written > completed) publish(ring, completed + 1, ring->written);
    hs_kick(queue->device);
}

int hs_hsa_queue_ticks(hs_hsa_queue *queue, uint64_t position, uint64_t *ticks) {
    if (HS_TYPE(hs_ring_slot(queue->ring, position)->header) == HS_PACKET_VENDOR)
        return hs_transfer_ticks(queue, position, ticks);
    const hs_hsa_device *device = queue->device;
    return device->calls.hsa_amd_profiling_get_dispatch_time(
        device->agent, hs_slot_signal(queue, position), ticks);
}

bool hs_hsa_ring_halted(uint64_t ring) { return atomic_load(&((hs_ring *)ring)->halted); }

uint64_t hs_hsa_ring_capacity(uint64_t ring) { return ((hs_ring *)ring)->capacity; }

uint64_t hs_hsa_ring_slab_size(uint64_t ring) { return ((hs_ring *)ring)->slab_size; }

uint64_t hs_hsa_ring_completed(uint64_t ring) { return hs_ring_completed((hs_ring *)ring); }
