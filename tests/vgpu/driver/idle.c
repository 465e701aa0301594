/* Waiting for plain memory to change, at little cost.
 *
 * A doorbell or a signal is only a store, so it has to be polled. Of all waiting threads, the one
 * that began last polls for everybody and the others sleep: it is the likeliest to be wanted next.
 * The pause between polls grows with the time since any wait began or ended. */
#include "driver.h"
#include <time.h>

#define SPIN_TIME (30 * MICROSECOND)
#define SHORTEST_PAUSE (20 * MICROSECOND)
#define LONGEST_PAUSE (5 * MILLISECOND)

struct sleeper {
    struct sleeper *next;
    condition *ready;
    void *argument;
    const bool *stop;
    pthread_cond_t wake;
    bool done;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sleeper *sleepers; /* the first one polls */
static u64 last_activity;

u64 idle_pause(u64 idle_for) { return MIN(MAX(idle_for / 8, SHORTEST_PAUSE), LONGEST_PAUSE); }

static void poll_all(void) {
    for (struct sleeper **link = &sleepers; *link;) {
        struct sleeper *sleeper = *link;
        if (LOAD(sleeper->stop) || sleeper->ready(sleeper->argument)) {
            *link = sleeper->next;
            sleeper->done = true;
            last_activity = now();
            pthread_cond_signal(&sleeper->wake);
        } else {
            link = &sleeper->next;
        }
    }
}

static void poll_and_pause(struct sleeper *self) {
    poll_all();
    if (self->done) {
        if (sleepers) pthread_cond_signal(&sleepers->wake); /* it polls from now on */
        return;
    }
    u64 time = now(), end = time + idle_pause(time - last_activity);
    struct timespec deadline = {end / SECOND, end % SECOND};
    pthread_cond_clockwait(&self->wake, &lock, CLOCK_MONOTONIC, &deadline);
}

static void sleep_until(condition *ready, void *argument, const bool *stop) {
    struct sleeper self = {
        .ready = ready, .argument = argument, .stop = stop, .wake = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&lock);
    self.next = sleepers;
    sleepers = &self;
    last_activity = now();
    while (!self.done) {
        if (sleepers == &self)
            poll_and_pause(&self);
        else
            pthread_cond_wait(&self.wake, &lock);
    }
    pthread_mutex_unlock(&lock);
}

bool idle_until(condition *ready, void *argument, const bool *stop) {
    for (u64 start = 0; !ready(argument);) {
        if (!start) start = now();
        if (now() - start > SPIN_TIME) {
            sleep_until(ready, argument, stop);
            break;
        }
        __builtin_ia32_pause(); /* a yield would give a spinning host a whole time slice */
    }
    return !LOAD(stop);
}

void idle_nudge(void) {
    pthread_mutex_lock(&lock);
    if (sleepers) pthread_cond_signal(&sleepers->wake);
    pthread_mutex_unlock(&lock);
}
