/* Sleeps until one of several signals has a wanted value.
 *
 * ROCr has two ways to do this, and from 1.15 on neither is sound. hsa_amd_signal_wait_any writes
 * past a heap block unless the first signal is the one satisfied. The thread that runs asynchronous
 * handlers mixes up the ages of events, and then spins.
 *
 * So we sleep as ROCr would: on the driver's event of each signal, which the GPU sets after it has
 * changed the value. An interrupt can be lost, and a profiler that ends a copy from the host sets
 * no event, so only an idle device sleeps without a timeout. What no interrupt will announce is
 * looked at on a timer. Only the watcher waits, and any thread may kick it. */
#include "device.h"
#include <errno.h>
#include <time.h>

#define SPIN_NS 200000 /* as long as ROCr spins */
#define PAUSE_SHARE 32 /* a pause is the time waited so far divided by this */
#define LAST_PAUSE_NS 1000000
#define LONG_WAIT_NS 250000000 /* from here on the driver's timer, which counts ticks, will do */
#define LONG_PAUSE_MS 4
#define DOUBT_SHARE 4 /* as PAUSE_SHARE, where an interrupt should come */
#define LAST_DOUBT_MS 100

static bool satisfied(const hs_waits *waits) {
    for (uint32_t index = 0; index < waits->count; index++) {
        const hs_wait *wait = &waits->list[index];
        int64_t value = atomic_load(rocr_value(wait->signal));
        if (wait->until == HS_BELOW ? value < wait->value : value != wait->value) return true;
    }
    return false;
}

static bool spin(const hs_waits *waits) {
    for (uint64_t end = hs_nanoseconds() + SPIN_NS; hs_nanoseconds() < end; hs_pause())
        if (satisfied(waits)) return true;
    return false;
}

/* A signal has no event if the host was not meant to await it, once the driver's have run out, or
 * with HSA_ENABLE_INTERRUPT=0. Returns how many there are.
 *
 * Like ROCr, we start each wait from the first age. The driver answers at once with the true ones,
 * and from then on ends a sleep that begins after an event was set. */
static uint32_t list_events(const hs_waits *waits) {
    uint32_t count = 0;
    for (uint32_t index = 0; index < waits->count; index++) {
        const rocr_signal *signal = (rocr_signal *)waits->list[index].herald;
        if (signal && signal->event_mailbox_ptr)
            waits->events[count++] =
                (kfd_event){.last_event_age = KFD_FIRST_AGE, .event_id = signal->event_id};
    }
    return count;
}

/* Each way to sleep announces itself first, so that a kick is either seen or ends the sleep. */
static bool sleep_on_events(hs_hsa_device *device, uint32_t count, uint32_t milliseconds) {
    atomic_store(&device->sleep, HS_ON_EVENTS);
    kfd_wait call = {
        .events_ptr = device->waits.events, .num_events = count, .timeout = milliseconds};
    return satisfied(&device->waits) || !ioctl(device->driver, KFD_WAIT_EVENTS, &call) ||
           errno == EINTR;
}

static void sleep_on_timer(hs_hsa_device *device, uint64_t nanoseconds) {
    atomic_store(&device->sleep, HS_ON_TIMER);
    struct timespec pause = {.tv_nsec = nanoseconds < LAST_PAUSE_NS ? nanoseconds : LAST_PAUSE_NS};
    if (!satisfied(&device->waits)) hs_futex_wait(&device->sleep, HS_ON_TIMER, &pause);
}

static uint32_t timeout_if_announced(const hs_waits *waits, uint64_t waited) {
    if (!waits->expected) return KFD_FOR_EVER;
    uint64_t milliseconds = 1 + waited / DOUBT_SHARE / 1000000;
    return milliseconds < LAST_DOUBT_MS ? milliseconds : LAST_DOUBT_MS;
}

void hs_wait_any(hs_hsa_device *device) {
    const hs_waits *waits = &device->waits;
    uint64_t start = hs_nanoseconds();
    if (spin(waits)) return;
    uint32_t events = list_events(waits);
    bool announced = events == waits->count;
    while (!satisfied(waits)) {
        uint64_t waited = hs_nanoseconds() - start;
        bool use_events = announced || (events && waited > LONG_WAIT_NS);
        uint32_t timeout = announced ? timeout_if_announced(waits, waited) : LONG_PAUSE_MS;
        if (!use_events || !sleep_on_events(device, events, timeout))
            sleep_on_timer(device, waited / PAUSE_SHARE);
    }
    atomic_store(&device->sleep, HS_AWAKE);
}

/* ROCr would set the event only for a waiter of its own. */
void hs_kick(hs_hsa_device *device) {
    rocr_signal *kick = (rocr_signal *)device->kick;
    atomic_fetch_add(&kick->value, 1);
    uint32_t sleep = atomic_exchange(&device->sleep, HS_AWAKE);
    if (sleep == HS_ON_TIMER) hs_futex_wake(&device->sleep, 1);
    if (sleep == HS_ON_EVENTS && kick->event_mailbox_ptr)
        ioctl(device->driver, KFD_SET_EVENT, &(kfd_set){.event_id = kick->event_id});
}
