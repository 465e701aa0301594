/* Finds which packets have completed, and when the timed ones ran. */
#include "engine.h"
#include <math.h>

/* The driver gives intervals as floats, which keep a tenth of a microsecond up to here. */
#define ANCHOR_LIFE_MS 1000.0f

enum { QUERY_EVERY_NS = 200000 };

/* Both events come before a mark that was seen, so the driver is about to know of them too. */
static bool elapsed(hs_cuda_engine *engine, float *milliseconds, void *start, void *end) {
    int status;
    do
        status = engine->setup.driver.cuEventElapsedTime(milliseconds, start, end);
    while (status == HS_ERROR_NOT_READY);
    return hs_cuda_check(engine, "cuEventElapsedTime", status);
}

static void measure(hs_cuda_engine *engine, hs_flight *flight, double times[2]) {
    hs_cuda_setup *setup = &engine->setup;
    float since_anchor, duration;
    if (!elapsed(engine, &since_anchor, setup->anchor, flight->start) ||
        !elapsed(engine, &duration, flight->start, flight->end)) {
        /* A later packet's fault took the timestamps with it. This one is not to blame. */
        times[0] = times[1] = NAN;
        return;
    }
    /* The two clocks drift, but a packet runs after it is submitted and before it is seen done. */
    double estimate = setup->anchor_time + since_anchor * 1e-3, start = estimate;
    double latest = hs_nanoseconds() * 1e-9 - duration * 1e-3;
    if (start < flight->submitted_at) start = flight->submitted_at;
    if (start > latest) start = latest;
    setup->anchor_time += start - estimate;
    if (since_anchor > ANCHOR_LIFE_MS) {
        void *spare = setup->anchor;
        setup->anchor = flight->start;
        setup->anchor_time = start;
        flight->start = spare;
    }
    times[0] = start;
    times[1] = start + duration * 1e-3;
}

/* About how long each packet up to `last` took, as they were seen to end together. */
static uint64_t time_each(hs_cuda_channel *channel, uint64_t last) {
    uint64_t began = hs_channel_flight(channel, channel->completed + 1)->handed_at;
    if (began < channel->completed_at) began = channel->completed_at;
    channel->completed_at = hs_nanoseconds();
    /* A long kernel must not pass for short by sharing its time. They are all measured anew. */
    uint64_t total = channel->completed_at - began;
    return total > 2 * HS_LONGEST_BATCH_NS ? total : total / (last - channel->completed);
}

/* What a wait waited for is retired before it, so that the host sees the device's order. Waits form
 * no cycle, so this goes at most once through each channel. */
static void retire(hs_cuda_channel *channel, uint64_t last) {
    if (channel->completed >= last) return;
    uint64_t each = time_each(channel, last);
    while (channel->completed < last) {
        uint64_t position = channel->completed + 1;
        const hs_packet *packet = hs_ring_slot(channel->ring, position);
        hs_flight *flight = hs_channel_flight(channel, position);
        if (hs_is_wait(packet)) retire(packet->wait.ring->consumer, packet->wait.position);
        if (packet->flags & HS_TIMED)
            measure(channel->engine, flight, channel->times[packet - channel->ring->packets]);
        if (HS_TYPE(packet->header) == HS_PACKET_DISPATCH)
            *hs_duration_of(channel->engine, packet->kernel_object) =
                (hs_duration){packet->kernel_object, hs_groups(packet), each};
        channel->cost -= flight->cost;
        channel->completed = position;
        atomic_store_explicit(&channel->counter, position, memory_order_release);
    }
    atomic_store_explicit(&channel->shown_cost, channel->cost, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst); /* see hs_ring_completed */
    hs_cuda_notify(channel);
}

static uint64_t marked(hs_cuda_channel *channel) {
    return atomic_load_explicit(channel->mark, memory_order_acquire);
}

/* Whether the first packet in flight is over, though it stores no mark. */
static bool over_unmarked(hs_cuda_channel *channel) {
    const hs_packet *packet = hs_ring_slot(channel->ring, channel->completed + 1);
    if (hs_is_wait(packet)) {
        hs_cuda_channel *other = packet->wait.ring->consumer;
        return other->completed >= packet->wait.position || marked(other) >= packet->wait.position;
    }
    hs_flight *flight = hs_channel_flight(channel, channel->completed + 1);
    return flight->mark == HS_BY_EVENT && !channel->engine->setup.driver.cuEventQuery(flight->done);
}

/* A query takes the driver's lock from a library that is in mid-run. So while nobody waits, they
 * are rare, and the first is for all that is in flight. */
static bool skim_borrowed(hs_cuda_channel *channel) {
    uint64_t last = channel->submitted;
    if (channel->away != last || channel->completed == last ||
        channel->hurried > channel->completed || channel->ring->wake_at <= last)
        return false;
    uint64_t now = hs_nanoseconds();
    if (now - channel->queried_at < QUERY_EVERY_NS) return true;
    channel->queried_at = now;
    if (channel->engine->setup.driver.cuEventQuery(hs_channel_flight(channel, last)->done))
        return false;
    retire(channel, last);
    return true;
}

void hs_cuda_poll(hs_cuda_channel *channel) {
    retire(channel, marked(channel));
    if (skim_borrowed(channel)) return;
    while (channel->completed < channel->submitted && over_unmarked(channel))
        retire(channel, channel->completed + 1);
}
