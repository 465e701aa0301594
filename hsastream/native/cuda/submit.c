/* Turns one packet into driver calls, none of which waits for the device. */
#include "engine.h"

enum { LARGE_COPY = 1 << 18 };

static bool repeat(hs_cuda_channel *channel, uint64_t target, uint64_t size, uint64_t source,
                   uint64_t period) {
    hs_own_arguments arguments;
    hs_packet packet =
        hs_cuda_repeat(&channel->engine->setup, arguments, target, size, source, period);
    return hs_cuda_dispatch(channel, &packet);
}

static bool on_host(hs_cuda_engine *engine, uint64_t address) {
    unsigned type = 0;
    return HS_CALL(engine, cuPointerGetAttribute, &type, HS_POINTER_ATTRIBUTE_MEMORY_TYPE,
                   address) &&
           type == HS_MEMORYTYPE_HOST;
}

static bool copy(hs_cuda_channel *channel, uint64_t target, uint64_t source, uint64_t size) {
    /* Between two host ranges, the driver waits for the stream and copies on this thread. */
    if (on_host(channel->engine, target) && on_host(channel->engine, source))
        return repeat(channel, target, size, source, size);
    return HS_CALL(channel->engine, cuMemcpyAsync, target, source, size, channel->stream);
}

static bool fill(hs_cuda_channel *channel, uint64_t target, uint64_t size, const char *pattern,
                 uint32_t period) {
    /* Zeros of any type, for one, are a pattern of one byte. */
    if (!memcmp(pattern, pattern + 1, period - 1))
        return HS_CALL(channel->engine, cuMemsetD8Async, target, *pattern, size, channel->stream);
    if (period == 2 && target % 2 == 0) {
        uint16_t value;
        memcpy(&value, pattern, sizeof value);
        return HS_CALL(channel->engine, cuMemsetD16Async, target, value, size / 2, channel->stream);
    }
    if (period == 4 && target % 4 == 0) {
        uint32_t value;
        memcpy(&value, pattern, sizeof value);
        return HS_CALL(channel->engine, cuMemsetD32Async, target, value, size / 4, channel->stream);
    }
    return repeat(channel, target, size, (uint64_t)pattern, period);
}

int hs_cuda_follow(void *stream, hs_cuda_channel *channel, const hs_flight *flight, uint64_t mark) {
    const hs_cuda_driver *driver = &channel->engine->setup.driver;
    if (mark == HS_BY_EVENT)
        return driver->cuStreamWaitEvent(stream, flight->done, HS_EVENT_WAIT_DEFAULT);
    return driver->cuStreamWaitValue64_v2(stream, (uint64_t)channel->mark, mark,
                                          HS_STREAM_WAIT_VALUE_GEQ);
}

static bool wait_for(hs_cuda_channel *channel, hs_cuda_channel *other, uint64_t position) {
    if (other->completed >= position) return true;
    channel->awaited = other;
    channel->awaited_position = position;
    hs_flight *flight = hs_channel_flight(other, position);
    bool by_event = flight->mark == HS_BY_EVENT;
    if (by_event) channel->unmarked = channel->submitted + 1;
    return hs_cuda_check(channel->engine, by_event ? "cuStreamWaitEvent" : "cuStreamWaitValue64",
                         hs_cuda_follow(channel->stream, other, flight, flight->mark));
}

static bool run(hs_cuda_channel *channel, const hs_packet *packet) {
    if (HS_TYPE(packet->header) == HS_PACKET_DISPATCH) return hs_cuda_dispatch(channel, packet);
    if (HS_TYPE(packet->header) == HS_PACKET_BARRIER_AND) return true;
    if (packet->setup == HS_COPY)
        return copy(channel, packet->copy.target, packet->copy.source, packet->copy.size);
    if (packet->setup == HS_FILL)
        return fill(channel, packet->fill.target, packet->fill.size, packet->fill.pattern,
                    packet->grid_size[0]);
    return wait_for(channel, packet->wait.ring->consumer, packet->wait.position);
}

static bool record(hs_cuda_channel *channel, void **event, unsigned flags) {
    if (!*event && !HS_CALL(channel->engine, cuEventCreate, event, flags)) return false;
    return HS_CALL(channel->engine, cuEventRecord, *event, channel->stream);
}

bool hs_cuda_store(hs_cuda_channel *channel, _Atomic uint64_t *word, uint64_t value) {
    return HS_CALL(channel->engine, cuStreamWriteValue64_v2, channel->stream, (uint64_t)word, value,
                   HS_STREAM_WRITE_VALUE_DEFAULT);
}

bool hs_cuda_begin(hs_cuda_channel *channel, const hs_packet *packet) {
    if (!(packet->flags & HS_TIMED)) return true;
    hs_flight *flight = hs_channel_flight(channel, channel->submitted + 1);
    flight->submitted_at = hs_nanoseconds() * 1e-9;
    return record(channel, &flight->start, HS_EVENT_DEFAULT);
}

bool hs_cuda_finish(hs_cuda_channel *channel, const hs_packet *packet, uint32_t cost) {
    uint64_t position = channel->submitted + 1, mark = position;
    hs_flight *flight = hs_channel_flight(channel, position);
    if (packet->flags & HS_TIMED && !record(channel, &flight->end, HS_EVENT_DEFAULT)) return false;
    if (hs_is_vendor(packet, HS_COPY) && packet->copy.size >= LARGE_COPY) {
        if (!record(channel, &flight->done, HS_EVENT_DISABLE_TIMING)) return false;
        channel->unmarked = position;
        mark = HS_BY_EVENT;
    } else if (!hs_is_wait(packet)) {
        if (!hs_cuda_store(channel, channel->mark, mark)) return false;
        channel->unmarked = 0;
    }
    hs_channel_advance(channel, mark, cost);
    return true;
}

bool hs_cuda_catch_up(hs_cuda_channel *channel) {
    if (channel->unmarked <= channel->completed) return true;
    const hs_packet *next = hs_ring_slot(channel->ring, channel->submitted + 1);
    if (HS_TYPE(next->header) != HS_PACKET_DISPATCH && !hs_is_vendor(next, HS_CUDA_REPLAY))
        return true;
    uint64_t mark = channel->unmarked;
    void *parameters[] = {&channel->mark, &mark};
    channel->unmarked = 0;
    return HS_CALL(channel->engine, cuLaunchKernel, channel->engine->setup.mark, 1, 1, 1, 1, 1, 1,
                   0, channel->stream, parameters, NULL);
}

static uint32_t cost_of(const hs_packet *packet) {
    uint32_t events = packet->flags & HS_TIMED ? 2 : 0;
    return events + (HS_TYPE(packet->header) == HS_PACKET_DISPATCH ? hs_dispatch_cost(packet) : 2);
}

/* A wait goes to the driver after what it waits for. Then it cannot be ahead of that work in a
 * hardware queue that the two streams share. */
static bool premature(hs_cuda_channel *channel, const hs_packet *packet) {
    if (!hs_is_wait(packet)) return false;
    hs_cuda_channel *other = packet->wait.ring->consumer;
    if (hs_channel_demanded(channel) && other->pulled < packet->wait.position)
        other->pulled = packet->wait.position;
    return other->submitted < packet->wait.position;
}

bool hs_cuda_submit(hs_cuda_channel *channel) {
    const hs_packet *packet = hs_ring_slot(channel->ring, channel->submitted + 1);
    if (hs_is_vendor(packet, HS_CUDA_REPLAY)) return hs_cuda_submit_replay(channel, packet);
    uint32_t cost = cost_of(packet);
    if (channel->cost + cost > HS_MOST_COST || premature(channel, packet)) return false;
    return hs_cuda_begin(channel, packet) && run(channel, packet) &&
           hs_cuda_finish(channel, packet, cost);
}
