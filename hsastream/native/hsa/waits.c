/* Sleeps until one of several signals has a wanted value.
 *
 * ROCr has two ways to do this, and from 1.15 on neither is sound. hsa_amd_signal_wait_any writes
 * past a heap block unless the first signal is the one satisfied. The thread that runs asynchronous
 * handlers mixes up the ages of events, and then spins.
 *
 * So we sleep as ROCr would: on the driver's event of each signal, which the GPU sets after it has
 * changed the value. An event stays set until a wait takes it, and nobody else waits on ours, so no
 * change is missed. Only the watcher waits, and any thread may kick it. */
#include "device.h"
#include <errno.h>
#include <time.h>

#define SPIN_NS 200000 /* as long as ROCr spins */
#define FIRST_PAUSE_NS 10000
#define LAST_PAUSE_NS 1000000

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

/* False if it could not. A signal has no event once the driver's have run out, or with
 * HSA_ENABLE_INTERRUPT=0. */
static bool sleep_on_events(int driver, const hs_waits *waits) {
    for (uint32_t index = 0; index < waits->count; index++) {
        const rocr_signal *signal = (rocr_signal *)waits->list[index].signal;
        if (!signal->event_mailbox_ptr) return false;
        waits->events[index] = (kfd_event){.event_id = signal->event_id};
    }
    kfd_wait call = {
        .events_ptr = waits->events, .num_events = waits->count, .timeout = KFD_FOR_EVER};
    return !ioctl(driver, KFD_WAIT_EVENTS, &call) || errno == EINTR;
}

void hs_wait_any(hs_hsa_device *device) {
    const hs_waits *waits = &device->waits;
    if (spin(waits)) return;
    struct timespec pause = {.tv_nsec = FIRST_PAUSE_NS};
    atomic_store(&device->asleep,
                 true); /* first, so that a kick is either seen or sets its event */
    while (!satisfied(waits)) {
        if (sleep_on_events(device->driver, waits)) continue;
        nanosleep(&pause, NULL);
        if (pause.tv_nsec < LAST_PAUSE_NS) pause.tv_nsec += pause.tv_nsec / 2;
    }
    atomic_store(&device->asleep, false);
}

/* ROCr would set the event only for a waiter of its own. */
void hs_kick(hs_hsa_device *device) {
    rocr_signal *kick = (rocr_signal *)device->kick;
    atomic_fetch_add(&kick->value, 1);
    if (atomic_load(&device->asleep) && kick->event_mailbox_ptr)
        ioctl(device->driver, KFD_SET_EVENT, &(kfd_set){.event_id = kick->event_id});
}
