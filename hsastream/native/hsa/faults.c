/* Turns ROCr's fault reports into halted rings.
 *
 * Any thread may call these; one lock orders them, and nothing that waits is done under it. A
 * device that was closed while stuck or lost stays listed, muted, so that a late fault of its
 * kernels is known for ours and its GPU is remembered as lost. */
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

static bool is_working(const hs_hsa_device *device) {
    if (device->muted) return false; /* its rings may be gone */
    for (uint32_t index = 0; index < atomic_load(&device->queue_count); index++)
        if (hs_has_work(device->queues[index])) return true;
    return false;
}

static hs_stake lose(uint32_t gpu_id, hs_hsa_fault fault) {
    bool used = false, working = false;
    for (hs_hsa_device *device = devices; device; device = device->next) {
        if (device->gpu_id != gpu_id) continue;
        used = true;
        working |= device->heeded || is_working(device);
        /* A queue's report of a memory fault lacks the address that the system's has. */
        if (!device->loss.kind || device->loss.kind == HS_HSA_QUEUE_ERROR) device->loss = fault;
        halt_device(device);
    }
    return working ? HS_WORKING : used ? HS_IDLE : HS_UNUSED;
}

hs_stake hs_faults_lose(uint32_t gpu_id, hs_hsa_fault fault) {
    pthread_mutex_lock(&lock);
    hs_stake stake = lose(gpu_id, fault);
    pthread_mutex_unlock(&lock);
    return stake;
}

void hs_hsa_heed_loss(uint64_t agent) {
    pthread_mutex_lock(&lock);
    for (hs_hsa_device *device = devices; device; device = device->next)
        if (device->agent == agent && device->loss.kind) device->heeded = true;
    pthread_mutex_unlock(&lock);
}

bool hs_faults_heeded(uint32_t gpu_id) {
    bool heeded = false;
    pthread_mutex_lock(&lock);
    for (const hs_hsa_device *device = devices; device; device = device->next)
        heeded |= device->gpu_id == gpu_id && device->heeded;
    pthread_mutex_unlock(&lock);
    return heeded;
}

uint32_t hs_faults_gpu_id(uint64_t agent) {
    uint32_t gpu_id = 0;
    pthread_mutex_lock(&lock);
    for (const hs_hsa_device *device = devices; device; device = device->next)
        if (device->agent == agent) gpu_id = device->gpu_id;
    pthread_mutex_unlock(&lock);
    return gpu_id;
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

static void report(hs_hsa_queue *queue, hs_hsa_fault_kind kind, int status) {
    hs_hsa_fault fault = {.kind = kind, .code = (uint32_t)status};
    if (status == ROCR_STATUS_ERROR_MEMORY_FAULT) {
        lose(queue->device->gpu_id, fault);
    } else if (!queue->fault.kind) {
        queue->fault = fault;
        halt_queue(queue);
    }
}

void hs_faults_report(hs_hsa_queue *queue, hs_hsa_fault_kind kind, int status) {
    pthread_mutex_lock(&lock);
    report(queue, kind, status);
    pthread_mutex_unlock(&lock);
}

void hs_faults_clear(hs_hsa_queue *queue, const void *replaced) {
    pthread_mutex_lock(&lock);
    queue->replaced = replaced;
    queue->fault = (hs_hsa_fault){0};
    if (!queue->device->loss.kind) atomic_store(&queue->ring->halted, false);
    pthread_mutex_unlock(&lock);
}

hs_hsa_fault hs_hsa_queue_fault(hs_hsa_queue *queue) {
    pthread_mutex_lock(&queue->device->feeding); /* the watcher may not have seen the halt yet */
    pthread_mutex_lock(&lock);
    hs_hsa_fault fault = queue->fault;
    pthread_mutex_unlock(&lock);
    pthread_mutex_unlock(&queue->device->feeding);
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

void hs_hsa_on_queue_error(int status, void *hardware, void *argument) {
    hs_hsa_queue *queue = argument;
    pthread_mutex_lock(&lock);
    if (!hardware || hardware != queue->replaced) report(queue, HS_HSA_QUEUE_ERROR, status);
    pthread_mutex_unlock(&lock);
}
