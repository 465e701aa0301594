/* Has ROCr's own thread kick the watcher when one of a queue's signals changes.
 *
 * hsa_amd_signal_wait_any cannot do this: from ROCr 1.15 on it writes past a heap block unless the
 * first signal is the one satisfied. A handler cannot be withdrawn, and two on one signal make
 * older releases spin. So a signal has at most one, which any change fires.
 *
 * Any thread may call these, and one lock orders them. It may be taken under a queue's lock. */
#include "device.h"

#define NEVER_ARMED_WITH (-1) /* no signal of ours holds this value in use */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t fired = PTHREAD_COND_INITIALIZER;

static void arm(hs_alarm *alarm, uint64_t signal, int64_t value) {
    if (alarm->signal) return;
    hs_hsa_device *device = alarm->queue->device;
    int status = device->calls.hsa_amd_signal_async_handler(signal, ROCR_SIGNAL_CONDITION_NE, value,
                                                            hs_hsa_on_signal, alarm);
    if (status == ROCR_STATUS_SUCCESS)
        alarm->signal = signal;
    else
        hs_kick(device); /* ROCr is short of memory, and the watcher polls until that passes */
}

static void follow_counter(hs_hsa_queue *queue) {
    hs_ring *ring = queue->ring;
    uint64_t completed = hs_ring_completed(ring), position = atomic_load(&queue->watched);
    /* A halted ring's counter may yet be set back. Its restart kicks the watcher. */
    if (position == HS_NEVER || atomic_load(&ring->halted)) return;
    if (completed < position) {
        arm(&queue->counter_alarm, queue->parts.counter, ring->origin - (int64_t)completed);
    } else {
        hs_ring_notify(ring, completed); /* the event loop need not wait for the watcher to wake */
        hs_kick(queue->device);
    }
}

bool hs_hsa_on_signal(int64_t value, void *argument) {
    (void)value;
    pthread_mutex_lock(&lock);
    hs_alarm *alarm = argument;
    hs_hsa_queue *queue = alarm->queue;
    alarm->signal = 0;
    if (atomic_load(&queue->device->stopping))
        pthread_cond_broadcast(&fired);
    else if (alarm == &queue->counter_alarm)
        follow_counter(queue);
    else
        hs_kick(queue->device);
    pthread_mutex_unlock(&lock);
    return false;
}

void hs_alarm_on_change(hs_alarm *alarm, uint64_t signal, int64_t value) {
    pthread_mutex_lock(&lock);
    arm(alarm, signal, value);
    pthread_mutex_unlock(&lock);
}

void hs_alarm_on_watched(hs_hsa_queue *queue) {
    pthread_mutex_lock(&lock);
    follow_counter(queue);
    pthread_mutex_unlock(&lock);
}

void hs_alarms_set_counter(hs_hsa_queue *queue, uint64_t completed) {
    pthread_mutex_lock(&lock);
    atomic_store(queue->ring->counter, queue->ring->origin - (int64_t)completed);
    pthread_mutex_unlock(&lock);
}

bool hs_alarms_stop(hs_hsa_device *device) {
    pthread_mutex_lock(&lock);
    bool first = !atomic_exchange(&device->stopping, true);
    pthread_mutex_unlock(&lock);
    return first;
}

/* Destroying the signal would not do: ROCr 1.15 keeps its handler, and so its event, for ever. */
static void drain(hs_alarm *alarm) {
    uint64_t signal = alarm->signal;
    if (!signal) return;
    int64_t value = atomic_load(rocr_value(signal));
    alarm->queue->device->calls.hsa_signal_store_screlease(signal, NEVER_ARMED_WITH);
    while (alarm->signal)
        pthread_cond_wait(&fired, &lock);
    atomic_store(rocr_value(signal), value);
}

void hs_hsa_queue_drain_alarms(hs_hsa_queue *queue) {
    pthread_mutex_lock(&lock);
    drain(&queue->counter_alarm);
    drain(&queue->round_alarm);
    drain(&queue->hostcall_alarm);
    pthread_mutex_unlock(&lock);
}
