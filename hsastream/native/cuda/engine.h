/* One thread serves all the rings of a device, each through a channel: a CUDA stream and its mark.
 *
 * The event loop stores `published` and rouses the thread. It leaves the driver alone, whose lock
 * any thread may hold for as long as a kernel runs; standby.c and borrow.c are the exceptions. The
 * thread submits the packets, and after each one, or each batch of them, the stream flushes its
 * writes and stores its position to the mark, a word of host memory. No fault passes that store.
 * The thread reads the mark, and alone stores `counter`. After a fault, when the driver answers
 * nothing, the mark tells where it was. A wait stores no mark: it is over when what it waits for
 * is, and nothing waits for a wait.
 *
 * A large copy ends in an event instead: a stream's store after it would take until the other
 * streams' copies had finished too, and put them all in lockstep. A fault hides events, so the mark
 * catches up before the channel's next kernel. A kernel stores it, and no copy needs a compute
 * unit.
 *
 * Packets stay in the ring while the driver has a window of them, so that they can be recalled. It
 * never gets more than HS_MOST_COST: it would block the thread, and with it every channel, once a
 * stream's own queue filled. */
#pragma once
#include "api.h"
#include "core/mailbox.h"
#include "core/ring.h"
#include "core/window.h"
#include "driver.h"
#include <pthread.h>
#include <string.h>

/* In entries of the driver's queue. That holds about 1,024, and streams may have to share one. */
#define HS_MOST_COST 256

/* In place of a flight's mark: its `done` tells. */
#define HS_BY_EVENT 0

enum {
    HS_MOST_ARGUMENT_BYTES = 512,  /* in a batch: what the placeholder of marks.py takes */
    HS_SMALL_TRANSFER = 128 << 10, /* up to which a kernel copies sooner than a copy engine */
};

typedef struct hs_cuda_graphs hs_cuda_graphs;

/* A packet that the driver has. */
typedef struct {
    _Atomic uint64_t mark; /* the channel's mark is at least this once the packet has completed */
    uint32_t cost;
    uint64_t handed_at;
    /* Events are made on first use, and kept. */
    void *done;          /* of a large copy */
    void *start, *end;   /* of a timed packet */
    double submitted_at; /* just before `start` was recorded */
} hs_flight;

/* What the event loop leaves for the thread, of a packet that it ran on another library's stream.
 */
typedef struct {
    void *done, *start, *end;
    double submitted_at;
    uint64_t stream_number;
} hs_loan;

struct hs_cuda_channel {
    /* Fixed before the channel is linked in. */
    hs_cuda_engine *engine;
    hs_cuda_channel *next;
    hs_ring *ring;
    void *stream;
    uint64_t slots; /* of its ring */
    hs_loan *loans; /* by slot */
    _Atomic uint64_t *mark;
    hs_mailbox *mailbox;
    double (*times)[2]; /* by slot; published by `counter` */
    bool urgent;

    HS_OWN_LINE _Atomic uint64_t published;
    uint32_t hurries;                     /* the event loop's own count */
    HS_OWN_LINE _Atomic uint64_t hurried; /* the position that somebody last began to wait for */
    _Atomic uint64_t demanded;            /* the last that the driver must get, window or not */
    HS_OWN_LINE _Atomic int64_t counter;
    _Atomic uint64_t uncertain;
    HS_OWN_LINE _Atomic uint64_t handed; /* `submitted`, for hs_cuda_hold; publishes its flight */
    _Atomic uint32_t shown_cost;         /* `cost`, for the event loop */

    /* The thread's own. */
    HS_OWN_LINE uint64_t seen, submitted, completed;
    uint64_t away; /* the latest position that ran on another stream, until this one follows it */
    uint64_t queried_at;
    uint64_t seen_at, looked_at; /* when `seen` last grew, and when it was last read */
    uint64_t completed_at;
    uint64_t gathered_at; /* `looked_at` when its next batch was last found too small */
    uint64_t run;         /* how many packets have come with no pause, since the stream was idle */
    uint64_t unbatched;   /* the last position of a batch that the driver refused */
    uint64_t unmarked;    /* the latest position known by an event, until a mark follows it */
    uint64_t straggler;   /* `submitted` when a pause last ran out of patience */
    uint32_t cost;        /* of all that is in flight */
    uint32_t step;        /* how many steps of the next packet, a replay, the driver already has */
    uint64_t stepped;     /* the cost of all steps ever launched singly */
    hs_cuda_channel *awaited; /* by the latest wait */
    uint64_t awaited_position;
    uint64_t pulled; /* as `demanded`, for the sake of another channel's wait */
    hs_window window;
    hs_flight flights[HS_MOST_COST];
};

/* How long a kernel last took. Kernels that share a place in the table take it from each other. */
typedef struct {
    uint64_t function, groups, nanoseconds;
} hs_duration;
#define HS_DURATION_BITS 12

/* The most that the first packet of a batch is expected to wait for the others. */
#define HS_LONGEST_BATCH_NS 400000

enum hs_engine_state { HS_RUNNING, HS_PAUSING, HS_PAUSED, HS_ENDED };
enum hs_baton { HS_THREAD, HS_PUT_DOWN, HS_EVENT_LOOP };

struct hs_cuda_engine {
    hs_cuda_setup setup;
    pthread_t thread;
    _Atomic(hs_cuda_channel *) channels;
    _Atomic uint32_t state;

    HS_OWN_LINE _Atomic uint32_t asleep;
    _Atomic uint32_t baton, visits; /* see standby.c */
    _Atomic bool crowded;           /* whether it shares the event loop's core */
    _Atomic bool roused;            /* there is news other than a packet */
    _Atomic int producer_core;      /* where the event loop was just now, or -1 */

    /* Guards the next three fields, new channels, and writes to the wake descriptor. Never held
     * across a driver call. */
    HS_OWN_LINE pthread_mutex_t lock;
    bool abandoned, halted;
    hs_cuda_failure failure;
    bool joined; /* the closer's own */

    /* The thread's own, in nanoseconds. */
    uint64_t active_at, urgent_at, hold_until, patience, drain_until;
    uint64_t cores_seen_at;
    bool contended;                 /* whether more threads want to run than there are cores */
    hs_cuda_graphs *_Atomic graphs; /* set once, before any channel */
    hs_duration durations[1 << HS_DURATION_BITS];
    hs_cuda_channel *drainer; /* whose next packet is a replay that waits for an idle device */
};

static inline hs_flight *hs_channel_flight(hs_cuda_channel *channel, uint64_t position) {
    return &channel->flights[position % HS_MOST_COST];
}

static inline hs_duration *hs_duration_of(hs_cuda_engine *engine, uint64_t function) {
    return &engine->durations[function * 0x9e3779b97f4a7c15 >> (64 - HS_DURATION_BITS)];
}

static inline bool hs_channel_working(const hs_cuda_channel *channel) {
    return channel->completed < channel->submitted || channel->step;
}

/* The driver has the channel's next packet. */
static inline void hs_channel_advance(hs_cuda_channel *channel, uint64_t mark, uint32_t cost) {
    hs_flight *flight = hs_channel_flight(channel, ++channel->submitted);
    atomic_store_explicit(&flight->mark, mark, memory_order_release);
    flight->cost = cost;
    flight->handed_at = channel->looked_at;
    channel->run++;
    channel->cost += cost;
    atomic_store_explicit(&channel->shown_cost, channel->cost, memory_order_relaxed);
    atomic_store_explicit(&channel->handed, channel->submitted, memory_order_release);
}

/* Our plans count groups in `grid_size`, put the size of the arguments where AQL has that of the
 * private segment, and a launch's attributes in `reserved`. A batch's nodes have none. */
static inline uint32_t hs_argument_bytes(const hs_packet *packet) {
    return packet->private_segment_size;
}

static inline uint64_t hs_groups(const hs_packet *packet) {
    return (uint64_t)packet->grid_size[0] * packet->grid_size[1] * packet->grid_size[2];
}

/* Roughly how much of the driver's queue it takes. Arguments travel in that queue. */
static inline uint32_t hs_dispatch_cost(const hs_packet *packet) {
    return 1 + hs_argument_bytes(packet) / 2048;
}

static inline bool hs_is_vendor(const hs_packet *packet, uint16_t format) {
    return HS_TYPE(packet->header) == HS_PACKET_VENDOR && packet->setup == format;
}

static inline bool hs_is_borrowed(const hs_packet *packet) {
    return hs_is_vendor(packet, HS_CUDA_BORROWED);
}

static inline bool hs_is_wait(const hs_packet *packet) { return hs_is_vendor(packet, HS_WAIT); }

/* Whether somebody waits for a packet that the driver does not have yet. */
static inline bool hs_channel_hurried(hs_cuda_channel *channel) {
    return atomic_load_explicit(&channel->hurried, memory_order_acquire) > channel->submitted;
}

/* Whether another library's stream is about to follow a packet that the driver does not have. */
static inline bool hs_channel_demanded(hs_cuda_channel *channel) {
    return channel->demanded > channel->submitted || channel->pulled > channel->submitted;
}

/* Whether the call succeeded. If not, the engine ends and every ring halts. */
bool hs_cuda_check(hs_cuda_engine *engine, const char *call, int status);
#define HS_CALL(engine, call, ...)                                                                 \
    hs_cuda_check(engine, #call, (engine)->setup.driver.call(__VA_ARGS__))

/* Wakes the event loop if it awaits what the channel has completed. */
void hs_cuda_notify(hs_cuda_channel *channel);

/* Stops the ring before the channel's next packet. */
void hs_cuda_stop_ring(hs_cuda_channel *channel);

/* Hands the channel's next packet to the driver. False if it has to wait, or failed. */
bool hs_cuda_submit(hs_cuda_channel *channel);
/* Its parts: what goes before and after a packet's own calls, and an ordered store. */
bool hs_cuda_begin(hs_cuda_channel *channel, const hs_packet *packet);
bool hs_cuda_finish(hs_cuda_channel *channel, const hs_packet *packet, uint32_t cost);
bool hs_cuda_store(hs_cuda_channel *channel, _Atomic uint64_t *word, uint64_t value);
/* Comes before the channel's next packet, in case that can fault. */
bool hs_cuda_catch_up(hs_cuda_channel *channel);
/* Makes a stream wait for a flight of the channel, whose mark this is. Returns the driver's status.
 */
int hs_cuda_follow(void *stream, hs_cuda_channel *channel, const hs_flight *flight, uint64_t mark);
/* Finds how far the stream has got, and moves the counter there. */
void hs_cuda_poll(hs_cuda_channel *channel);

/* Hands over the next packets up to `seen`: several at once if it can, else as hs_cuda_submit. */
bool hs_cuda_submit_some(hs_cuda_channel *channel);
/* Takes the users' kernels out of the graphs. Nothing is in flight. */
void hs_cuda_clear_graphs(hs_cuda_engine *engine);
void hs_cuda_destroy_graphs(hs_cuda_engine *engine);

/* dispatch.c. A kernel's parameters, with what they point to. */
typedef struct {
    hs_cuda_node node;
    void *extra[5];
    size_t size;
    hs_cuda_attribute attributes[2];
    unsigned attribute_count;
} hs_launch;
const hs_cuda_node *hs_cuda_describe(hs_launch *launch, const hs_packet *packet);
int hs_cuda_launch(const hs_cuda_driver *driver, const hs_packet *packet, void *stream);
bool hs_cuda_dispatch(hs_cuda_channel *channel, const hs_packet *packet);
/* Where a dispatch of one of our own kernels has its arguments. */
typedef uint64_t hs_own_arguments[5];
/* Covers `size` bytes of the target with the first `period` bytes of the source. */
hs_packet hs_cuda_repeat(const hs_cuda_setup *setup, hs_own_arguments arguments, uint64_t target,
                         uint64_t size, uint64_t source, uint64_t period);
bool hs_cuda_is_small_transfer(const hs_packet *packet);
/* Of a dispatch or a small transfer. All the latter have one kernel, so that their size and
 * alignment change only a graph's arguments. */
hs_packet hs_cuda_as_kernel(const hs_cuda_setup *setup, hs_own_arguments arguments,
                            const hs_packet *packet);
/* A dispatch that does nothing. */
hs_packet hs_cuda_placeholder(const hs_cuda_setup *setup);
bool hs_cuda_add_node(const hs_cuda_setup *setup, void **node, void *graph, void **after,
                      size_t count, const hs_packet *packet);

/* As hs_cuda_submit, but also false when it has handed over only some of the steps. */
bool hs_cuda_submit_replay(hs_cuda_channel *channel, const hs_packet *packet);
/* Whether to submit nothing for now, so that a replay can be instantiated. */
bool hs_cuda_draining(hs_cuda_engine *engine);
bool hs_cuda_in_flight(hs_cuda_engine *engine);

/* cores.c. The event loop calls the first, and the thread the others. */
void hs_cuda_note_core(hs_cuda_engine *engine);
void hs_cuda_look_at_cores(hs_cuda_engine *engine, uint64_t now);
bool hs_cuda_cores_are_short(void);

/* borrow.c. The event loop calls the first. The thread takes over such a packet's events, and has
 * its own stream follow them before any other packet. */
bool hs_cuda_borrow(hs_ring *ring, void *stream);
bool hs_cuda_take_over(hs_cuda_channel *channel);
bool hs_cuda_come_home(hs_cuda_channel *channel);

/* standby.c */
void hs_cuda_ask_attendance(hs_cuda_engine *engine, bool wanted);
void hs_cuda_stand_by(hs_cuda_engine *engine);
/* For the event loop: gives the channel its turn. False if the thread has to. */
bool hs_cuda_stand_in(hs_cuda_channel *channel);

/* Gives a channel its turn, in which it submits nothing new if told to `hold`. Returns whether a
 * packet was submitted or completed. */
bool hs_cuda_serve(hs_cuda_channel *channel, bool hold);
/* Whether a packet can be part of a batch. */
bool hs_cuda_is_plain(const hs_packet *packet);
