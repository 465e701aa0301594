/* One thread serves all the rings of a device, each through a lane: a CUDA stream and its events.
 *
 * The event loop stores `published` and rouses the thread. It never calls the driver, whose lock
 * any thread may hold for as long as a kernel runs. The thread submits each packet with an event
 * behind it, polls the events, and alone stores `counter`. So a position completes whatever the
 * packets after it do. When a lane's window is full, its packets stay in the ring: the driver
 * would block the thread, and with it every lane, once a stream's own queue filled. */
#pragma once
#include "api.h"
#include "core/ring.h"
#include <pthread.h>

/* In entries of the driver's queue. That holds about 1,024, and streams may have to share one. */
#define HS_WINDOW 256

/* A packet that the driver has. Events are made on first use, and kept. */
typedef struct {
    void *done, *start, *end; /* a timed packet uses the last two in place of the first */
    void *last;               /* whichever follows the packet */
    uint32_t cost;
    double submitted_at; /* of a timed packet */
} hs_flight;

struct hs_cuda_lane {
    /* Fixed before the lane is linked in. */
    hs_cuda_engine *engine;
    hs_cuda_lane *next;
    hs_ring *ring;
    void *stream;
    double (*times)[2]; /* by slot; published by `counter` */

    HS_OWN_LINE _Atomic uint64_t published;
    HS_OWN_LINE _Atomic int64_t counter;

    /* The thread's own. */
    HS_OWN_LINE uint64_t seen, submitted, completed;
    uint64_t polled;    /* `submitted` at the last poll */
    uint64_t straggler; /* `submitted` when a pause last ran out of patience */
    uint32_t cost;      /* of all that is in flight */
    hs_flight flights[HS_WINDOW];
};

enum hs_engine_state { HS_RUNNING, HS_PAUSING, HS_PAUSED, HS_ENDED };

struct hs_cuda_engine {
    hs_cuda_setup setup;
    pthread_t thread;
    _Atomic(hs_cuda_lane *) lanes;
    _Atomic uint32_t state;

    HS_OWN_LINE _Atomic uint32_t asleep;
    _Atomic bool roused; /* there is news other than a packet */

    /* Guards the next two fields, new lanes, and writes to the wake descriptor. Never held across
     * a driver call. */
    HS_OWN_LINE pthread_mutex_t lock;
    bool abandoned;
    hs_cuda_failure failure;

    /* The thread's own, in nanoseconds. */
    uint64_t active_at, hold_until, patience;
};

static inline hs_flight *hs_lane_flight(hs_cuda_lane *lane, uint64_t position) {
    return &lane->flights[position % HS_WINDOW];
}

static inline bool hs_is_wait(const hs_packet *packet) {
    return HS_TYPE(packet->header) == HS_PACKET_VENDOR && packet->setup == HS_WAIT;
}

/* Whether the call succeeded. If not, the engine ends and every ring halts. */
bool hs_cuda_check(hs_cuda_engine *engine, const char *call, int status);
#define HS_CALL(engine, call, ...)                                                                 \
    hs_cuda_check(engine, #call, (engine)->setup.driver.call(__VA_ARGS__))

/* Wakes the event loop if it awaits what the lane has completed. */
void hs_cuda_notify(hs_cuda_lane *lane);

/* Hands the lane's next packet to the driver. False if it has to wait, or failed. */
bool hs_cuda_submit(hs_cuda_lane *lane);
/* Finds how far the stream has got, and moves the counter there. */
void hs_cuda_poll(hs_cuda_lane *lane);
