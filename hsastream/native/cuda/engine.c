/* The thread's life: when it submits, polls, spins, sleeps and pauses. */
#include "engine.h"
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>

enum {
    TURN = 16, /* packets after which a channel lets the next have its turn */
    GLANCE_NS = 2500,
    PAUSE_NS = 8000, /* between two packets, after which the second begins a new run */
    SPIN_NS = 200000,
    URGENT_SPIN_NS = 5000000, /* waking the thread would take longer than such work does */
    HURRIES_A_LOOK = 16,      /* at which core the event loop is on */
    UNYIELDING_NS = 25000, /* outlasts a short kernel's round trip, which a yield would lengthen */
    NAP_DIVISOR = 16,      /* a nap lengthens a wait by at most this part of it */
    LONGEST_NAP_NS = 2000000,
    TIMER_SLACK_NS = 1000,
    FIRST_PATIENCE_NS = 5000000,
    BRIEF_HANDOVER_NS = 10000000, /* that hs_cuda_hand_over does, whose caller can try again */
    COSTLIEST = HS_MOST_COST / 4, /* a packet: a replay */
    HANDOVER_NS = 20000000,       /* that hs_cuda_hold waits for the thread */
};

static hs_cuda_channel *first_channel(hs_cuda_engine *engine) {
    return atomic_load(&engine->channels);
}

/* Follows a sequentially consistent store of the news, which `nap` looks for after it has set
 * `asleep`: one of the two sees the other. */
static void wake(hs_cuda_engine *engine) {
    if (!atomic_load(&engine->asleep) || !atomic_exchange(&engine->asleep, 0)) return;
    hs_cuda_note_core(engine);
    hs_futex_wake(&engine->asleep, 1);
}

static void rouse(hs_cuda_engine *engine) {
    atomic_store(&engine->roused, true);
    wake(engine);
}

/* No fence, which would stall the producer on every line that the thread has read. So this can miss
 * a thread that is just falling asleep, and `nap` makes up for that. */
static void publish(hs_ring *ring, uint64_t first, uint64_t last) {
    (void)first;
    hs_cuda_channel *channel = ring->consumer;
    atomic_store_explicit(&channel->published, last, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
    if (channel->engine->baton == HS_THREAD)
        wake(channel->engine);
    else if (last - channel->handed > TURN) /* the thread stands by, but no waiter is coming */
        rouse(channel->engine);
}

static void watch(hs_ring *ring) { rouse(((hs_cuda_channel *)ring->consumer)->engine); }

static void hurry(hs_ring *ring, uint64_t position) {
    hs_cuda_channel *channel = ring->consumer;
    hs_cuda_engine *engine = channel->engine;
    bool news = atomic_load_explicit(&channel->hurried, memory_order_relaxed) < position;
    if (news) {
        atomic_store_explicit(&channel->hurried, position, memory_order_release);
        if (++channel->hurries % HURRIES_A_LOOK == 0) hs_cuda_note_core(engine);
    }
    if (hs_cuda_stand_in(channel)) return;
    if (!engine->roused && (news || engine->asleep || engine->baton != HS_THREAD)) rouse(engine);
    if (engine->crowded) sched_yield();
}

static bool ended(hs_cuda_engine *engine) { return atomic_load(&engine->state) == HS_ENDED; }

static void end(hs_cuda_engine *engine) {
    atomic_store(&engine->state, HS_ENDED);
    hs_futex_wake(&engine->state, INT_MAX);
    rouse(engine);
}

static bool change_state(hs_cuda_engine *engine, uint32_t from, uint32_t to) {
    return atomic_compare_exchange_strong(&engine->state, &from, to);
}

bool hs_cuda_check(hs_cuda_engine *engine, const char *call, int status) {
    if (!status) return true;
    pthread_mutex_lock(&engine->lock);
    if (!engine->failure.call) engine->failure = (hs_cuda_failure){call, status};
    pthread_mutex_unlock(&engine->lock);
    end(engine);
    return false;
}

void hs_cuda_notify(hs_cuda_channel *channel) {
    hs_cuda_engine *engine = channel->engine;
    if (atomic_load(&channel->ring->wake_at) > channel->completed) return;
    pthread_mutex_lock(&engine->lock);
    if (!engine->abandoned) hs_ring_notify(channel->ring, channel->completed);
    pthread_mutex_unlock(&engine->lock);
    engine->active_at = hs_nanoseconds(); /* whoever wakes is likely to launch */
}

void hs_cuda_stop_ring(hs_cuda_channel *channel) {
    hs_cuda_engine *engine = channel->engine;
    pthread_mutex_lock(&engine->lock);
    if (!engine->abandoned) hs_ring_stop(channel->ring, channel->submitted + 1);
    pthread_mutex_unlock(&engine->lock);
}

static void announce_rpc(hs_cuda_channel *channel) {
    hs_cuda_engine *engine = channel->engine;
    pthread_mutex_lock(&engine->lock);
    if (!engine->abandoned) eventfd_write(channel->ring->wake_fd, 1);
    pthread_mutex_unlock(&engine->lock);
    engine->active_at = hs_nanoseconds(); /* a kernel that is answered is likely to call again */
}

bool hs_cuda_in_flight(hs_cuda_engine *engine) {
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next)
        if (hs_channel_working(channel)) return true;
    return false;
}

/* Whether to submit nothing for now, so that a pause can begin. Work that outlasts our patience may
 * depend on packets yet to come. So the channels go on until it has finished, and then we try again
 * with twice the patience. */
static bool holding(hs_cuda_engine *engine) {
    uint32_t state = atomic_load(&engine->state);
    if (state != HS_PAUSING) return state != HS_RUNNING;
    if (!hs_cuda_in_flight(engine)) {
        engine->hold_until = 0;
        engine->patience = FIRST_PATIENCE_NS;
        hs_cuda_clear_graphs(engine);
        memset(engine->durations, 0,
               sizeof engine->durations); /* a kernel may take another's address */
        if (change_state(engine, HS_PAUSING, HS_PAUSED)) hs_futex_wake(&engine->state, 1);
        return true;
    }
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next)
        if (channel->completed < channel->straggler) return false;
    uint64_t now = hs_nanoseconds();
    if (!engine->hold_until) engine->hold_until = now + engine->patience;
    if (now < engine->hold_until) return true;
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next)
        channel->straggler = channel->submitted + (channel->step != 0);
    engine->hold_until = 0;
    engine->patience *= 2;
    return false;
}

/* Each look takes the cache line from the producer, so one that is in mid-run gets few. */
static void look_for_packets(hs_cuda_channel *channel) {
    uint64_t now = hs_nanoseconds();
    if (channel->seen > channel->submitted && now - channel->looked_at < GLANCE_NS &&
        !hs_channel_hurried(channel))
        return;
    uint64_t published = atomic_load(&channel->published);
    channel->looked_at = now;
    if (published == channel->seen) return;
    if (channel->completed == channel->seen && now - channel->seen_at > PAUSE_NS) {
        channel->run = 0;
        hs_window_restart(&channel->window, channel->completed);
    }
    channel->seen = published;
    channel->engine->active_at = channel->seen_at = now;
    if (channel->urgent) channel->engine->urgent_at = now;
}

bool hs_cuda_serve(hs_cuda_channel *channel, bool hold) {
    uint64_t submitted = channel->submitted, completed = channel->completed;
    if (channel->seen == completed && atomic_load(&channel->published) == completed) return false;
    look_for_packets(channel);
    while ((!hold || channel->step) && channel->submitted < channel->seen &&
           channel->submitted - submitted < TURN)
        if (ended(channel->engine) || !hs_cuda_submit_some(channel)) break;
    if (channel->submitted != submitted) channel->engine->active_at = hs_nanoseconds();
    if (channel->completed == channel->submitted) return false;
    hs_cuda_poll(channel);
    if (hs_mailbox_due(channel->mailbox))
        announce_rpc(channel); /* second, to catch a kernel's last line */
    return channel->submitted != submitted || channel->completed != completed;
}

static bool has_news(hs_cuda_engine *engine) {
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next)
        if (channel->seen == channel->submitted &&
            atomic_load(&channel->published) != channel->seen)
            return true;
    return atomic_load(&engine->roused);
}

static void nap(hs_cuda_engine *engine, const struct timespec *timeout) {
    atomic_store(&engine->asleep, 1);
    /* A packet that crossed with that store surely shows after the first sleep, so it is bounded.
     */
    const struct timespec first = {.tv_nsec = LONGEST_NAP_NS};
    if (!has_news(engine)) hs_futex_wait(&engine->asleep, 1, timeout ? timeout : &first);
    if (!timeout && !has_news(engine)) hs_futex_wait(&engine->asleep, 1, NULL);
    atomic_store(&engine->asleep, 0);
}

/* A fault only stops the marks. It takes a driver call to tell that from a long kernel. */
static void look_for_fault(hs_cuda_engine *engine) {
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next) {
        if (!hs_channel_working(channel)) continue;
        int status = engine->setup.driver.cuStreamQuery(channel->stream);
        if (status != HS_ERROR_NOT_READY) hs_cuda_check(engine, "cuStreamQuery", status);
    }
}

/* Whether packets are waiting for a batch to fill. No more may ever come to wake the thread. */
static bool gathering(hs_cuda_engine *engine) {
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next)
        if (channel->submitted < channel->seen) return atomic_load(&engine->state) == HS_RUNNING;
    return false;
}

/* Nothing moved in the last pass. A mark raises no interrupt, so work in flight is polled, ever
 * more rarely. */
static void rest(hs_cuda_engine *engine) {
    uint64_t now = hs_nanoseconds(), quiet = now - engine->active_at;
    bool polling = hs_cuda_in_flight(engine) || gathering(engine);
    hs_cuda_look_at_cores(engine, now);
    if (quiet < SPIN_NS || now - engine->urgent_at < URGENT_SPIN_NS) {
        for (int look = 0; look < (engine->crowded ? 1 : polling ? 2 : 64); look++) {
            if (has_news(engine)) return;
            hs_pause();
        }
        /* The event loop may need this core. Any other thread would keep it for a time slice. */
        if (engine->crowded || (quiet > UNYIELDING_NS && !engine->contended)) sched_yield();
        return;
    }
    look_for_fault(engine);
    uint64_t length = quiet / NAP_DIVISOR;
    struct timespec timeout = {.tv_nsec = length < LONGEST_NAP_NS ? length : LONGEST_NAP_NS};
    nap(engine, polling ? &timeout : NULL);
}

/* Leaves the counter just before the packet that failed. */
static void settle(hs_cuda_channel *channel) {
    int status = channel->engine->setup.driver.cuStreamQuery(channel->stream);
    hs_cuda_poll(channel);
    if (channel->completed == channel->submitted) return;
    /* If the stream is sound, it was a call that failed, perhaps for the channel's next packet.
     * Otherwise the fault was in the first batch that has not stored its mark. */
    uint64_t mark = hs_channel_flight(channel, channel->completed + 1)->mark;
    if (!status || status == HS_ERROR_NOT_READY)
        atomic_store(&channel->uncertain, channel->submitted - channel->completed);
    else if (mark != HS_BY_EVENT)
        atomic_store(&channel->uncertain, mark - (channel->completed + 1));
    /* A fault hides the events of those that ran on other streams. */
    uint64_t last = channel->completed;
    for (uint64_t position = last + 1; position <= channel->published; position++) {
        const hs_packet *packet = hs_ring_slot(channel->ring, position);
        if (hs_is_borrowed(packet))
            last = position;
        else if (!hs_is_wait(packet))
            break;
    }
    if (last > channel->completed + 1 + channel->uncertain)
        atomic_store(&channel->uncertain, last - channel->completed - 1);
}

static void halt_rings(hs_cuda_engine *engine) {
    if (!hs_cuda_failed(engine).call) return;
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next)
        settle(channel);
    pthread_mutex_lock(&engine->lock);
    engine->halted = true;
    if (!engine->abandoned)
        for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next)
            hs_ring_halt(channel->ring);
    pthread_mutex_unlock(&engine->lock);
}

/* New packets do not keep it, or a caller that is quick to follow its last result always would. */
static bool may_stand_by(hs_cuda_engine *engine) {
    if (!engine->contended || hs_nanoseconds() - engine->active_at > SPIN_NS) return false;
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next)
        hs_cuda_serve(channel, true);
    return engine->state == HS_RUNNING && !hs_cuda_in_flight(engine);
}

static void *run(void *argument) {
    hs_cuda_engine *engine = argument;
    prctl(PR_SET_NAME, "hsastream-cuda");
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
    /* Or else our queries would break a graph that another library is capturing. */
    int mode = HS_STREAM_CAPTURE_MODE_RELAXED;
    if (HS_CALL(engine, cuCtxSetCurrent, engine->setup.context))
        HS_CALL(engine, cuThreadExchangeStreamCaptureMode, &mode);
    for (bool needed = false;;) {
        if (atomic_load(&engine->roused) && atomic_exchange(&engine->roused, false))
            engine->active_at = hs_nanoseconds();
        if (ended(engine)) break;
        if (!needed && may_stand_by(engine)) {
            hs_cuda_stand_by(engine);
            needed = true;
            continue;
        }
        bool hold = holding(engine) || hs_cuda_draining(engine), moved = false;
        for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next)
            moved |= hs_cuda_serve(channel, hold);
        needed = gathering(engine);
        if (!moved) rest(engine);
    }
    halt_rings(engine);
    return NULL;
}

hs_cuda_engine *hs_cuda_start(const hs_cuda_setup *setup) {
    hs_cuda_engine *engine = aligned_alloc(_Alignof(hs_cuda_engine), sizeof *engine);
    if (!engine) return NULL;
    *engine = (hs_cuda_engine){.setup = *setup,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .patience = FIRST_PATIENCE_NS,
                               .producer_core = -1};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&engine->thread, NULL, run, engine);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) return engine;
    free(engine);
    return NULL;
}

static void destroy_event(hs_cuda_engine *engine, void *event) {
    if (event) HS_CALL(engine, cuEventDestroy_v2, event);
}

void hs_cuda_stop(hs_cuda_engine *engine) {
    end(engine);
    if (!engine->joined) pthread_join(engine->thread, NULL);
    hs_cuda_destroy_graphs(engine);
    destroy_event(engine, engine->setup.anchor);
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next) {
        for (hs_flight *flight = channel->flights; flight < channel->flights + HS_MOST_COST;
             flight++) {
            destroy_event(engine, flight->done);
            destroy_event(engine, flight->start);
            destroy_event(engine, flight->end);
        }
        for (hs_loan *loan = channel->loans; loan < channel->loans + channel->slots; loan++) {
            destroy_event(engine, loan->done);
            destroy_event(engine, loan->start);
            destroy_event(engine, loan->end);
        }
    }
}

void hs_cuda_abandon(hs_cuda_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->abandoned = true;
    pthread_mutex_unlock(&engine->lock);
    end(engine);
    /* A thread that is still in the driver could meet its teardown when the process exits. */
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    uint64_t nanoseconds = deadline.tv_nsec + 100000000;
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;
    engine->joined = !pthread_timedjoin_np(engine->thread, NULL, &deadline);
}

static int query_event(hs_cuda_engine *engine, void *event) {
    return event ? engine->setup.driver.cuEventQuery(event) : 0;
}

/* The events are for what ran on other libraries' streams. */
int hs_cuda_query(hs_cuda_engine *engine) {
    engine->joined = engine->joined || !pthread_tryjoin_np(engine->thread, NULL);
    int status = engine->joined ? 0 : HS_ERROR_NOT_READY;
    for (hs_cuda_channel *channel = first_channel(engine); channel; channel = channel->next) {
        if (!status) status = engine->setup.driver.cuStreamQuery(channel->stream);
        for (int index = 0; !status && index < HS_MOST_COST; index++)
            status = query_event(engine, channel->flights[index].done);
        for (uint64_t slot = 0; !status && slot < channel->slots; slot++)
            status = query_event(engine, channel->loans[slot].done);
    }
    return status;
}

void hs_cuda_destroy(hs_cuda_engine *engine) {
    for (hs_cuda_channel *channel = first_channel(engine), *next; channel; channel = next) {
        next = channel->next;
        free(channel);
    }
    free(engine);
}

hs_cuda_channel *hs_cuda_attach(hs_cuda_engine *engine, uint64_t address, void *stream,
                                uint64_t mark, uint64_t mailbox, bool urgent) {
    hs_ring *ring = (hs_ring *)address;
    size_t size = sizeof(hs_cuda_channel) +
                  ring->capacity * (sizeof(double[2]) + sizeof(hs_loan) + sizeof(uint32_t));
    hs_cuda_channel *channel = aligned_alloc(64, (size + 63) & -(size_t)64);
    if (!channel) return NULL;
    *channel = (hs_cuda_channel){.engine = engine,
                                 .ring = ring,
                                 .slots = ring->capacity,
                                 .stream = stream,
                                 .mark = (void *)mark,
                                 .mailbox = (void *)mailbox,
                                 .urgent = urgent,
                                 .times = (void *)(channel + 1)};
    atomic_store(channel->mark, 0);
    atomic_store(channel->mark + 1, 0);
    ring->consumer = channel;
    ring->publish = publish;
    ring->watch = ring->resume = watch;
    ring->hurry = hurry;
    ring->borrow = hs_cuda_borrow;
    channel->loans = memset(channel->times + ring->capacity, 0, ring->capacity * sizeof(hs_loan));
    ring->unobserved =
        memset(channel->loans + ring->capacity, 0, ring->capacity * sizeof(uint32_t));
    ring->counter = &channel->counter;
    ring->origin = 0;
    ring->step = 1;
    pthread_mutex_lock(&engine->lock);
    channel->next = atomic_load(&engine->channels);
    atomic_store(&engine->channels, channel);
    if (engine->halted) hs_ring_halt(ring);
    pthread_mutex_unlock(&engine->lock);
    return channel;
}

static uint32_t shown_cost(hs_cuda_channel *channel) {
    return atomic_load_explicit(&channel->shown_cost, memory_order_relaxed);
}

bool hs_cuda_has_room(hs_cuda_channel *channel) {
    uint64_t waiting = channel->ring->published - atomic_load(&channel->handed);
    return shown_cost(channel) + 2 * waiting + COSTLIEST + TURN <= HS_MOST_COST;
}

/* Whether it is no use to wait for the thread: a stopped ring goes on only when our caller says. */
static bool hands_over_nothing(hs_cuda_channel *channel) {
    return ended(channel->engine) || channel->ring->stopped;
}

bool hs_cuda_hand_over(hs_cuda_channel *channel, uint64_t position) {
    if (channel->handed < position && channel->demanded < position) channel->demanded = position;
    hurry(channel->ring, position);
    for (uint64_t start = hs_nanoseconds(); atomic_load(&channel->handed) < position; hs_pause()) {
        uint64_t waited = hs_nanoseconds() - start;
        if (waited < UNYIELDING_NS) continue;
        bool full = shown_cost(channel) + COSTLIEST > HS_MOST_COST;
        if (full || waited > BRIEF_HANDOVER_NS || hands_over_nothing(channel)) return false;
        rouse(channel->engine);
        sched_yield(); /* the thread may need this core */
    }
    return true;
}

/* As with our own waits, the work goes first, lest the two streams share a hardware queue. */
bool hs_cuda_hold(hs_cuda_channel *channel, void *stream, uint64_t position) {
    for (uint64_t start = hs_nanoseconds(); atomic_load(&channel->handed) < position; sched_yield())
        if (hands_over_nothing(channel) || hs_nanoseconds() - start > HANDOVER_NS) return false;
    hs_flight *flight = hs_channel_flight(channel, position);
    uint64_t mark = atomic_load(&flight->mark);
    /* The flight is reused only after that. Its event may then be recorded again, but only later.
     */
    if ((uint64_t)atomic_load(&channel->counter) >= position) return true;
    /* After a call has failed, nothing may ever store that mark. */
    return !ended(channel->engine) && !hs_cuda_follow(stream, channel, flight, mark);
}

const double *hs_cuda_times(hs_cuda_channel *channel, uint64_t position) {
    return channel->times[hs_ring_slot(channel->ring, position) - channel->ring->packets];
}

uint64_t hs_cuda_uncertain(hs_cuda_channel *channel) { return atomic_load(&channel->uncertain); }

hs_cuda_failure hs_cuda_failed(hs_cuda_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    hs_cuda_failure failure = engine->failure;
    pthread_mutex_unlock(&engine->lock);
    return failure;
}

bool hs_cuda_pause(hs_cuda_engine *engine) {
    if (!change_state(engine, HS_RUNNING, HS_PAUSING)) return false;
    rouse(engine);
    while (atomic_load(&engine->state) == HS_PAUSING)
        hs_futex_wait(&engine->state, HS_PAUSING, NULL);
    return !ended(engine);
}

void hs_cuda_resume(hs_cuda_engine *engine) {
    if (change_state(engine, HS_PAUSED, HS_RUNNING)) rouse(engine);
}
