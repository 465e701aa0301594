/* While the thread has no core to itself, a waiter on an idle device does its work for it.
 *
 * Whoever holds `baton` owns all that engine.h calls the thread's own. The thread puts it down only
 * with nothing in flight, and takes it back when roused, or after a nap in which no waiter came.
 *
 * The driver's lock can be held by a call that waits for running kernels. So the event loop submits
 * only while none of ours runs, and nothing after a kernel that may be waiting for it. */
#include "graphs.h"
#include <sched.h>

enum { NAP_NS = 500000, NAPS_A_LOOK = 16 };

void hs_cuda_ask_attendance(hs_cuda_engine *engine, bool wanted) {
    for (hs_cuda_channel *channel = engine->channels; channel; channel = channel->next)
        if (channel->ring->attended != wanted) channel->ring->attended = wanted;
}

void hs_cuda_stand_by(hs_cuda_engine *engine) {
    engine->baton = HS_PUT_DOWN;
    for (unsigned naps = 1;; naps++) {
        uint32_t visits = engine->visits;
        engine->asleep = 1;
        if (!engine->roused)
            hs_futex_wait(&engine->asleep, 1, &(struct timespec){.tv_nsec = NAP_NS});
        engine->asleep = 0;
        if (engine->roused || engine->visits == visits) break;
        if (naps % NAPS_A_LOOK == 0 && !hs_cuda_cores_are_short()) break;
    }
    while (!atomic_compare_exchange_strong(&engine->baton, &(uint32_t){HS_PUT_DOWN}, HS_THREAD))
        sched_yield();
}

static bool never_waits_for_the_device(const hs_packet *packet) {
    if (hs_is_borrowed(packet)) return true;
    if (!hs_is_vendor(packet, HS_CUDA_REPLAY)) return hs_cuda_is_plain(packet);
    bool special = packet->flags & HS_TIMED;
    return !special && hs_cuda_instantiated((hs_cuda_replay *)packet->kernel_object);
}

static bool may_submit(hs_cuda_channel *channel) {
    uint64_t last = channel->published;
    for (hs_cuda_channel *other = channel->engine->channels; other; other = other->next) {
        if (hs_channel_working(other)) hs_cuda_poll(other);
        if (hs_channel_working(other) || (other != channel && other->published != other->completed))
            return false;
    }
    for (uint64_t position = channel->submitted + 1; position <= last; position++) {
        const hs_packet *packet = hs_ring_slot(channel->ring, position);
        if (!never_waits_for_the_device(packet) || (position < last && packet->flags & HS_MAY_WAIT))
            return false;
    }
    return true;
}

/* In another mode, our calls would spoil a graph that some library is capturing. */
static bool serve(hs_cuda_channel *channel) {
    hs_cuda_engine *engine = channel->engine;
    int mode = HS_STREAM_CAPTURE_MODE_RELAXED;
    if (!HS_CALL(engine, cuCtxPushCurrent_v2, engine->setup.context)) return false;
    HS_CALL(engine, cuThreadExchangeStreamCaptureMode, &mode);
    bool only_polls = channel->submitted == channel->published;
    if (only_polls || may_submit(channel)) hs_cuda_serve(channel, only_polls);
    HS_CALL(engine, cuThreadExchangeStreamCaptureMode, &mode);
    HS_CALL(engine, cuCtxPopCurrent_v2, &(void *){NULL});
    return channel->submitted == channel->published;
}

bool hs_cuda_stand_in(hs_cuda_channel *channel) {
    hs_cuda_engine *engine = channel->engine;
    if (engine->baton != HS_PUT_DOWN ||
        !atomic_compare_exchange_strong(&engine->baton, &(uint32_t){HS_PUT_DOWN}, HS_EVENT_LOOP))
        return false;
    bool served = engine->state == HS_RUNNING && serve(channel);
    atomic_store_explicit(&engine->visits, engine->visits + 1, memory_order_relaxed);
    atomic_store_explicit(&engine->baton, HS_PUT_DOWN, memory_order_release);
    return served;
}
