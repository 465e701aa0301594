/* A device, and the one thread that sleeps on its signals.
 *
 * Each pass serves every queue and lists the signals worth waking for. Any thread that changes what
 * belongs on that list kicks the watcher afterwards. The list has room for all of them. */
#include "device.h"
#include <errno.h>
#include <signal.h>
#include <stdlib.h>

/* The counter twice, a fill's round or a release, the hostcall doorbell, and a round of children.
 */
#define WAITS_PER_QUEUE 5

static void wait_for(hs_waits *waits, uint64_t signal, hs_condition until, int64_t value) {
    waits->list[waits->count++] = (hs_wait){signal, until, value, .herald = signal};
}

static void wait_for_position(const hs_hsa_queue *queue, hs_waits *waits, uint64_t position,
                              uint64_t herald) {
    int64_t before = queue->ring->origin - (int64_t)position + 1;
    waits->list[waits->count++] = (hs_wait){queue->parts.counter, HS_BELOW, before, herald};
    waits->expected = true;
}

static void wake_on_change(hs_hsa_queue *queue, hs_waits *waits, uint64_t signal, int64_t *seen) {
    if (!signal) return;
    int64_t value = atomic_load(rocr_value(signal));
    if (value != *seen) eventfd_write(queue->ring->wake_fd, 1);
    *seen = value;
    wait_for(waits, signal, HS_OTHER_THAN, value);
}

static void serve(hs_hsa_queue *queue, hs_waits *waits) {
    hs_ring *ring = queue->ring;
    /* First, so that a request which this pass misses does not skip its kick. */
    atomic_store(&queue->watched, HS_NEVER);
    uint64_t refill = hs_refill(queue);
    hs_transfer_needs needs = hs_transfer_advance(queue);
    if (needs.round) wait_for(waits, queue->parts.round, HS_BELOW, 1);
    if (needs.release) wait_for(waits, needs.release, HS_BELOW, 2);
    waits->expected |= needs.round || needs.release;

    wake_on_change(queue, waits, atomic_load(&queue->hostcall_signal), &queue->hostcalls_seen);
    wake_on_change(queue, waits, atomic_load(&queue->children.signal), &queue->children.seen);

    /* A call's interrupt may be lost. The end of the last caller only stops the timeouts, so it
     * needs neither a bell nor polling. */
    uint64_t caller = atomic_load(&queue->last_caller);
    if (caller > hs_ring_completed(ring))
        wait_for_position(queue, waits, caller, queue->device->kick);

    hs_ring_notify(ring, hs_ring_completed(ring));
    uint64_t position = atomic_load(&ring->wake_at);
    if (needs.position < position) position = needs.position;
    if (refill < position) position = refill;
    if (position == HS_NEVER) return;
    atomic_store(&queue->watched, position);
    bool rung = atomic_load(&queue->bells[hs_slot_index(queue, position)]) == position;
    wait_for_position(queue, waits, position, rung ? queue->parts.bell : 0);
}

static void *run_watcher(void *argument) {
    hs_hsa_device *device = argument;
    hs_waits *waits = &device->waits;
    pthread_setname_np(pthread_self(), "hs-hsa-watcher");
    for (;;) {
        int64_t kicks = atomic_load(rocr_value(device->kick));
        if (atomic_load(&device->stopping)) return NULL;
        waits->count = 0;
        waits->expected = false;
        wait_for(waits, device->kick, HS_OTHER_THAN, kicks);
        for (uint32_t index = 0; index < atomic_load(&device->queue_count); index++)
            serve(device->queues[index], waits);
        hs_wait_any(device);
    }
}

void hs_watch(hs_ring *ring) {
    hs_hsa_queue *queue = ring->consumer;
    uint64_t position = atomic_load(&ring->wake_at);
    /* A bell behind later work would make the waiter wait for that too, so there it is polled. */
    bool added = hs_add_bell(queue, position);
    if (added || position < atomic_load(&queue->watched)) hs_kick(queue->device);
}

void hs_hsa_queue_listen(hs_hsa_queue *queue, uint64_t signal) {
    atomic_store(&queue->hostcall_signal, signal);
    hs_kick(queue->device);
}

void hs_hsa_queue_expect_calls(hs_hsa_queue *queue, uint64_t position) {
    uint64_t before = atomic_exchange(&queue->last_caller, position);
    if (before <= hs_ring_completed(queue->ring)) hs_kick(queue->device);
}

int hs_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

static void free_device(hs_hsa_device *device) {
    pthread_mutex_destroy(&device->feeding);
    free(device->waits.list);
    free(device->waits.events);
    free(device);
}

hs_hsa_device *hs_hsa_device_create(const hs_hsa_calls *calls, uint64_t agent, uint32_t gpu_id,
                                    uint64_t kick, int driver, uint32_t most_queues) {
    hs_hsa_device *device = calloc(1, sizeof *device + most_queues * sizeof *device->queues);
    if (!device) return NULL;
    pthread_mutex_init(&device->feeding, NULL);
    device->calls = *calls;
    device->agent = agent;
    device->gpu_id = gpu_id;
    device->kick = kick;
    device->driver = driver;
    device->most_queues = most_queues;
    size_t most_waits = 1 + WAITS_PER_QUEUE * (size_t)most_queues;
    hs_waits *waits = &device->waits;
    waits->list = calloc(most_waits, sizeof *waits->list);
    waits->events = calloc(most_waits, sizeof *waits->events);
    int error = waits->list && waits->events ? hs_losses_prepare(driver) : ENOMEM;
    if (!error) error = hs_start_thread(&device->watcher, run_watcher, device);
    if (error) {
        free_device(device);
        errno = error;
        return NULL;
    }
    hs_faults_add_device(device);
    return device;
}

void hs_hsa_device_stop(hs_hsa_device *device) {
    if (atomic_exchange(&device->stopping, true)) return;
    hs_kick(device);
    pthread_join(device->watcher, NULL);
    hs_faults_mute_device(device);
}

void hs_hsa_device_destroy(hs_hsa_device *device) {
    hs_faults_remove_device(device);
    for (uint32_t index = 0; index < atomic_load(&device->queue_count); index++)
        hs_hsa_queue_destroy(device->queues[index]);
    free_device(device);
}
