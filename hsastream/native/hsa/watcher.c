/* A device, and the one thread that starts its copies and passes on its kernels' calls.
 *
 * Each pass serves every queue and sets alarms on the signals worth waking for. Any thread that
 * changes which those are kicks the watcher afterwards. */
#include "device.h"
#include <errno.h>
#include <signal.h>
#include <stdlib.h>

static void hear_hostcalls(hs_hsa_queue *queue) {
    uint64_t signal = atomic_load(&queue->hostcall_signal);
    if (!signal) return;
    int64_t calls = atomic_load(rocr_value(signal));
    if (calls != queue->hostcalls_heard) eventfd_write(queue->ring->wake_fd, 1);
    queue->hostcalls_heard = calls;
    hs_alarm_on_change(&queue->hostcall_alarm, signal, calls);
}

static void serve(hs_hsa_queue *queue) {
    hs_ring *ring = queue->ring;
    /* First, so that a request which this pass misses does not skip its kick. */
    atomic_store(&queue->watched, HS_NEVER);
    hs_transfer_needs needs = hs_transfer_advance(queue);
    if (needs.round) hs_alarm_on_change(&queue->round_alarm, queue->parts.round, 1);

    hear_hostcalls(queue);

    hs_ring_notify(ring, hs_ring_completed(ring));
    uint64_t position = atomic_load(&ring->wake_at);
    if (needs.position < position) position = needs.position;
    if (position == HS_NEVER) return;
    atomic_store(&queue->watched, position);
    hs_alarm_on_watched(queue);
}

static void *run_watcher(void *argument) {
    hs_hsa_device *device = argument;
    pthread_setname_np(pthread_self(), "hs-hsa-watcher");
    for (;;) {
        uint32_t kicks = atomic_load(&device->kicks);
        if (atomic_load(&device->stopping)) return NULL;
        for (uint32_t index = 0; index < atomic_load(&device->queue_count); index++)
            serve(device->queues[index]);
        hs_futex_wait(&device->kicks, kicks, NULL);
    }
}

void hs_kick(hs_hsa_device *device) {
    atomic_fetch_add(&device->kicks, 1);
    hs_futex_wake(&device->kicks, 1);
}

void hs_watch(hs_ring *ring) {
    hs_hsa_queue *queue = ring->consumer;
    if (atomic_load(&ring->wake_at) < atomic_load(&queue->watched)) hs_kick(queue->device);
}

void hs_hsa_queue_listen(hs_hsa_queue *queue, uint64_t signal) {
    atomic_store(&queue->hostcall_signal, signal);
    hs_kick(queue->device);
}

int hs_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

hs_hsa_device *hs_hsa_device_create(const hs_hsa_calls *calls, uint64_t agent,
                                    uint32_t most_queues) {
    hs_hsa_device *device = calloc(1, sizeof *device + most_queues * sizeof *device->queues);
    if (!device) return NULL;
    device->calls = *calls;
    device->agent = agent;
    int error = hs_start_thread(&device->watcher, run_watcher, device);
    if (error) {
        free(device);
        errno = error;
        return NULL;
    }
    hs_faults_add_device(device);
    return device;
}

void hs_hsa_device_stop(hs_hsa_device *device) {
    if (!hs_alarms_stop(device)) return;
    hs_kick(device);
    pthread_join(device->watcher, NULL);
    hs_faults_mute_device(device);
}

void hs_hsa_device_destroy(hs_hsa_device *device) {
    hs_faults_remove_device(device);
    for (uint32_t index = 0; index < atomic_load(&device->queue_count); index++)
        hs_hsa_queue_destroy(device->queues[index]);
    free(device);
}
