/* Copies a shadow ring's packets into its hardware queue, a window at a time.
 *
 * The producer sends what fits as it publishes. The watcher sends the rest when half of the window
 * has completed, so the GPU is fed even while the event loop is busy.
 *
 * The hardware queue is never full: it has four times the shadow's slots, and a position takes at
 * most three. Every position lowers the counter, which raises no interrupt: only the bell does. */
#include "packets.h"

/* The GPU orders our reads of a slot before its reuse, where ThreadSanitizer cannot see that. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define DONE_WITH_SLOTS(ring) __tsan_release((void *)(ring)->counter)
#else
#define DONE_WITH_SLOTS(ring) (void)(ring)
#endif

static void submit_transfer(hs_hsa_queue *queue, uint64_t position) {
    /* The watcher starts a transfer, so it waits for the position before. */
    if (hs_ring_completed(queue->ring) < position - 1) submit_bell(queue, position - 1);
    uint16_t fences = hs_transfer_fences(queue, position);
    uint64_t signal = hs_slot_signal(queue, position);
    atomic_store_explicit(rocr_value(signal), fences ? 2 : 1, memory_order_relaxed);
    if (fences) submit_barrier(queue, 0, fences, signal);
    submit_barrier(queue, signal, 0, queue->parts.counter);
    hs_transfer_enqueue(queue, position);
}

__attribute__((noinline)) static void submit_special(hs_hsa_queue *queue, const hs_packet *packet,
                                                     uint64_t position) {
    if (HS_TYPE(packet->header) == HS_PACKET_VENDOR) {
        submit_transfer(queue, position);
    } else {
        /* Timestamps land in a kernel's completion signal, and a profiler raises that for a while.
         * So it cannot be the counter. */
        uint64_t signal = packet->flags & HS_TIMED ? hs_stamp_signal(queue, position) : 0;
        submit_work(queue, packet, position, signal);
        submit_barrier(queue, 0, 0, queue->parts.counter);
    }
}

/* It ends early at a parent, which then holds the queue. */
static void send_up_to(hs_hsa_queue *queue, uint64_t last) {
    hs_ring *ring = queue->ring;
    uint64_t position = atomic_load_explicit(&queue->sent, memory_order_relaxed);
    begin_packets(queue);
    while (position < last && !queue->children.parent) {
        hs_packet *packet = hs_ring_slot(ring, ++position);
        atomic_store_explicit(&queue->sent, position, memory_order_relaxed);
        if (hs_is_parent(packet))
            hs_submit_parent(queue, packet, position);
        else if (HS_TYPE(packet->header) == HS_PACKET_VENDOR || packet->flags & HS_TIMED ||
                 queue->traced)
            submit_special(queue, packet, position);
        else
            submit_work(queue, packet, position, queue->parts.counter);
        if (position == ring->wake_at && !queue->children.parent) submit_bell(queue, position);
    }
    queue->fences.slab_sent = ring->slab_ends[hs_slot_index(queue, position)];
    DONE_WITH_SLOTS(ring);
    ring_doorbell(queue);
}

/* Whoever ends a hold, a halt or a stop feeds the queue again. */
static bool has_more(const hs_hsa_queue *queue) {
    const hs_ring *ring = queue->ring;
    return queue->sent < queue->published && !queue->children.parent && !ring->halted &&
           !ring->stopped;
}

/* With `whole`, all that waits is one piece of work, such as a graph, and is not cut up. */
static void feed(hs_hsa_queue *queue, bool whole) {
    hs_ring *ring = queue->ring;
    uint64_t refill = HS_NEVER, sent = queue->sent, completed = hs_ring_completed(ring);
    if (has_more(queue) && hs_ring_recalls(ring, sent + 1)) hs_ring_stop(ring, sent + 1);
    if (has_more(queue)) {
        uint64_t last = completed + HS_LEAST_WINDOW;
        if (last < queue->published)
            last = completed + hs_window_size(&queue->window, completed, hs_nanoseconds());
        if (last > sent)
            send_up_to(queue, whole || last > queue->published ? queue->published : last);
        if (has_more(queue)) refill = completed + (queue->sent - completed + 1) / 2;
    }
    if (queue->refill != refill) queue->refill = refill;
}

/* The watcher says that it watches nothing before it reads `refill`, so one sees the other. */
static void alert_watcher(hs_hsa_queue *queue) {
    if (queue->refill != HS_NEVER && queue->refill < queue->watched) hs_kick(queue->device);
}

void hs_feed(hs_hsa_queue *queue) {
    feed(queue, false);
    alert_watcher(queue);
}

/* Arguments are placed at once: a later launch may share those of one that is never sent. */
void hs_hsa_publish(hs_ring *ring, uint64_t first, uint64_t last) {
    hs_hsa_queue *queue = ring->consumer;
    place_kernargs(queue, first, last);
    for (uint64_t position = first; position <= last; position++) {
        hs_packet *packet = hs_ring_slot(ring, position);
        if (HS_TYPE(packet->header) == HS_PACKET_VENDOR) hs_try_blit(queue, packet, position);
    }
    pthread_mutex_lock(&queue->device->feeding);
    if (hs_ring_completed(ring) == first - 1) hs_window_restart(&queue->window, first - 1);
    queue->published = last;
    feed(queue, queue->sent == first - 1);
    pthread_mutex_unlock(&queue->device->feeding);
    alert_watcher(queue);
}

void hs_hsa_resume(hs_ring *ring) {
    hs_hsa_queue *queue = ring->consumer;
    pthread_mutex_lock(&queue->device->feeding);
    hs_feed(queue);
    pthread_mutex_unlock(&queue->device->feeding);
}

uint64_t hs_refill(hs_hsa_queue *queue) {
    if (queue->refill == HS_NEVER) return HS_NEVER;
    pthread_mutex_lock(&queue->device->feeding);
    feed(queue, false);
    uint64_t refill = queue->refill;
    pthread_mutex_unlock(&queue->device->feeding);
    return refill;
}

bool hs_add_bell(hs_hsa_queue *queue, uint64_t position) {
    pthread_mutex_lock(&queue->device->feeding);
    bool added = position == queue->sent && !queue->children.parent && submit_bell(queue, position);
    if (added) ring_doorbell(queue);
    pthread_mutex_unlock(&queue->device->feeding);
    return added;
}
