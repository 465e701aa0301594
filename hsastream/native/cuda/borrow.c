/* Runs a launch on another library's stream, from the event loop, as that library's own would be.
 *
 * An event follows it there, and its packet then stands for that event. So the thread never touches
 * such a stream, which may by then be capturing, or have been destroyed. */
#include "engine.h"

static hs_loan *loan_at(hs_cuda_channel *channel, uint64_t position) {
    return &channel->loans[hs_ring_slot(channel->ring, position) - channel->ring->packets];
}

/* A stream is known by its number, as a destroyed one's handle comes back as another's. */
static bool ran_on(hs_cuda_channel *channel, uint64_t position, uint64_t stream_number) {
    return hs_is_borrowed(hs_ring_slot(channel->ring, position)) &&
           loan_at(channel, position)->stream_number == stream_number;
}

static bool follow(hs_cuda_channel *channel, uint64_t position, void *stream, uint64_t number) {
    if (hs_ring_completed(channel->ring) >= position || ran_on(channel, position, number))
        return true;
    bool handed = hs_cuda_hand_over(channel, position);
    bool there =
        stream == channel->stream && !hs_is_borrowed(hs_ring_slot(channel->ring, position));
    return (handed && there) ||
           ((handed || hs_cuda_has_room(channel)) && hs_cuda_hold(channel, stream, position));
}

/* Whether a stream is being captured into a graph, or using it would spoil another's capture. */
static bool capturing(const hs_cuda_driver *driver, void *stream) {
    int status = 0, result = driver->cuStreamIsCapturing(stream, &status);
    return result ? result == HS_ERROR_STREAM_CAPTURE_IMPLICIT : status;
}

static bool record(const hs_cuda_driver *driver, void *event, void *stream) {
    return !driver->cuEventRecord(event, stream);
}

static bool made(const hs_cuda_driver *driver, void **event, unsigned flags) {
    return *event || !driver->cuEventCreate(event, flags);
}

static bool run(hs_cuda_channel *channel, void *stream) {
    hs_ring *ring = channel->ring;
    const hs_cuda_driver *driver = &channel->engine->setup.driver;
    hs_packet *packet = hs_ring_slot(ring, ring->written);
    hs_loan *loan = loan_at(channel, ring->written);
    unsigned long long number;
    if (capturing(driver, stream) || driver->cuStreamGetId(stream, &number) ||
        !made(driver, &loan->done, HS_EVENT_DISABLE_TIMING) ||
        !follow(channel, ring->published, stream, number))
        return false;
    for (uint64_t position = ring->published + 1; position < ring->written; position++) {
        const hs_packet *wait = hs_ring_slot(ring, position);
        if (!follow(wait->wait.ring->consumer, wait->wait.position, stream, number)) return false;
    }
    bool timed = packet->flags & HS_TIMED;
    if (timed) loan->submitted_at = hs_nanoseconds() * 1e-9;
    if (timed &&
        !(made(driver, &loan->start, HS_EVENT_DEFAULT) &&
          made(driver, &loan->end, HS_EVENT_DEFAULT) && record(driver, loan->start, stream)))
        return false;
    if (HS_TYPE(packet->header) == HS_PACKET_DISPATCH && hs_cuda_launch(driver, packet, stream))
        return false;
    /* It has run, so there is no way back. If these fail, so has the context. */
    if (timed) HS_CALL(channel->engine, cuEventRecord, loan->end, stream);
    HS_CALL(channel->engine, cuEventRecord, loan->done, stream);
    loan->stream_number = number;
    packet->header = HS_HEADER(HS_PACKET_VENDOR);
    packet->setup = HS_CUDA_BORROWED;
    return true;
}

/* The library's thread may have no context, or that of another GPU. */
static bool enter(hs_cuda_engine *engine, bool *pushed) {
    void *current = NULL;
    const hs_cuda_driver *driver = &engine->setup.driver;
    if (engine->state == HS_ENDED || driver->cuCtxGetCurrent(&current)) return false;
    *pushed = current != engine->setup.context;
    return !*pushed || !driver->cuCtxPushCurrent_v2(engine->setup.context);
}

static bool leave(hs_cuda_engine *engine, bool pushed, bool result) {
    if (pushed) engine->setup.driver.cuCtxPopCurrent_v2(&(void *){NULL});
    return result;
}

bool hs_cuda_borrow(hs_ring *ring, void *stream) {
    hs_cuda_channel *channel = ring->consumer;
    bool pushed;
    return enter(channel->engine, &pushed) && leave(channel->engine, pushed, run(channel, stream));
}

bool hs_cuda_hand_back(hs_cuda_channel *channel, void *stream, uint64_t position) {
    hs_cuda_engine *engine = channel->engine;
    unsigned long long number;
    bool pushed;
    if (!enter(engine, &pushed)) return false;
    return leave(engine, pushed,
                 !capturing(&engine->setup.driver, stream) &&
                     !engine->setup.driver.cuStreamGetId(stream, &number) &&
                     follow(channel, position, stream, number));
}

static void exchange(void **one, void **other) {
    void *kept = *one;
    *one = *other;
    *other = kept;
}

bool hs_cuda_take_over(hs_cuda_channel *channel) {
    if (channel->cost >= HS_MOST_COST) return false;
    uint64_t position = channel->submitted + 1;
    hs_flight *flight = hs_channel_flight(channel, position);
    hs_loan *loan = loan_at(channel, position);
    exchange(&flight->done, &loan->done);
    exchange(&flight->start, &loan->start);
    exchange(&flight->end, &loan->end);
    flight->submitted_at = loan->submitted_at;
    channel->unmarked = channel->away = position;
    hs_channel_advance(channel, HS_BY_EVENT, 1);
    return true;
}

bool hs_cuda_come_home(hs_cuda_channel *channel) {
    uint64_t away = channel->away;
    channel->away = 0;
    return away <= channel->completed ||
           HS_CALL(channel->engine, cuStreamWaitEvent, channel->stream,
                   hs_channel_flight(channel, away)->done, HS_EVENT_WAIT_DEFAULT);
}
