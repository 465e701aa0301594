/* Turns ROCr's fault reports into halted rings.
 *
 * Any thread may call these; one lock orders them, and nothing that waits is done under it. A
 * device that was closed while stuck or lost stays listed, muted, so that a late fault of its
 * kernels aborts nothing and its GPU is remembered as lost. */
#include "device.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static hs_hsa_device *devices;

static void halt_queue(hs_hsa_queue *queue) {
    if (!queue->device->muted) hs_ring_halt(queue->ring);
}

static void halt_device(hs_hsa_device *device) {
    for (uint32_t index = 0; index < atomic_load(&device->queue_count); index++)
        halt_queue(device->queues[index]);
}

/* Returns whether the GPU is one of ours. */
static bool lose(uint64_t agent, hs_hsa_fault fault) {
    bool ours = false;
    for (hs_hsa_device *device = devices; device; device = device->next) {
        if (device->agent != agent) continue;
        ours = true;
        /* A queue's report of a memory fault lacks the address that the system's has. */
        if (!device->loss.kind || device->loss.kind == HS_HSA_QUEUE_ERROR) device->loss = fault;
        halt_device(device);
    }
    return ours;
}

static hs_hsa_fault find_loss(uint64_t agent) {
    for (const hs_hsa_device *device = devices; device; device = device->next)
        if (device->agent == agent && device->loss.kind) return device->loss;
    return (hs_hsa_fault){0};
}

void hs_faults_add_device(hs_hsa_device *device) {
    pthread_mutex_lock(&lock);
    device->loss = find_loss(device->agent);
    device->next = devices;
    devices = device;
    pthread_mutex_unlock(&lock);
}

void hs_faults_mute_device(hs_hsa_device *device) {
    pthread_mutex_lock(&lock);
    device->muted = true;
    pthread_mutex_unlock(&lock);
}

void hs_faults_remove_device(hs_hsa_device *device) {
    pthread_mutex_lock(&lock);
    hs_hsa_device **link = &devices;
    while (*link != device)
        link = &(*link)->next;
    *link = device->next;
    pthread_mutex_unlock(&lock);
}

void hs_faults_add_queue(hs_hsa_queue *queue) {
    hs_hsa_device *device = queue->device;
    pthread_mutex_lock(&lock);
    device->queues[atomic_load(&device->queue_count)] = queue;
    atomic_fetch_add(&device->queue_count, 1);
    if (device->loss.kind) halt_queue(queue);
    pthread_mutex_unlock(&lock);
}

void hs_faults_report(hs_hsa_queue *queue, hs_hsa_fault_kind kind, int status) {
    hs_hsa_fault fault = {.kind = kind, .code = (uint32_t)status};
    pthread_mutex_lock(&lock);
    if (status == ROCR_STATUS_ERROR_MEMORY_FAULT) {
        lose(queue->device->agent, fault);
    } else if (!queue->fault.kind) {
        queue->fault = fault;
        halt_queue(queue);
    }
    pthread_mutex_unlock(&lock);
}

void hs_faults_clear(hs_hsa_queue *queue) {
    pthread_mutex_lock(&lock);
    queue->fault = (hs_hsa_fault){0};
    if (!queue->device->loss.kind) atomic_store(&queue->ring->halted, false);
    pthread_mutex_unlock(&lock);
}

hs_hsa_fault hs_hsa_queue_fault(hs_hsa_queue *queue) {
    pthread_mutex_lock(&lock);
    hs_hsa_fault fault = queue->fault;
    pthread_mutex_unlock(&lock);
    return fault;
}

hs_hsa_fault hs_hsa_loss(uint64_t agent) {
    pthread_mutex_lock(&lock);
    hs_hsa_fault fault = find_loss(agent);
    pthread_mutex_unlock(&lock);
    return fault;
}

void hs_hsa_device_halt(hs_hsa_device *device) {
    pthread_mutex_lock(&lock);
    halt_device(device);
    pthread_mutex_unlock(&lock);
}

void hs_hsa_on_queue_error(int status, void *hardware, void *queue) {
    (void)hardware;
    hs_faults_report(queue, HS_HSA_QUEUE_ERROR, status);
}

/* ROCr aborts unless a handler succeeds. A GPU that only other code uses is left to that code. */
int hs_hsa_on_system_event(const void *report, void *unused) {
    (void)unused;
    const rocr_event *event = report;
    hs_hsa_fault fault = {.kind = HS_HSA_HARDWARE_FAULT};
    if (event->event_type == ROCR_AMD_GPU_MEMORY_FAULT_EVENT)
        fault =
            (hs_hsa_fault){HS_HSA_MEMORY_FAULT, event->fault_reason_mask, event->virtual_address};
    else if (event->event_type != ROCR_AMD_GPU_HW_EXCEPTION_EVENT)
        return ROCR_STATUS_ERROR;
    pthread_mutex_lock(&lock);
    bool ours = lose(event->agent, fault);
    pthread_mutex_unlock(&lock);
    return ours ? ROCR_STATUS_SUCCESS : ROCR_STATUS_ERROR;
}
