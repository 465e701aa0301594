/* Hears that a GPU is lost, and decides whether the process goes on.
 *
 * ROCr aborts unless a handler accepts the fault. HIP 6 counts on that, and otherwise waits for
 * ever. The driver does not say whose work it was. So beside another runtime we accept only if work
 * of ours was running, and only once Python is raising the fault: its thread may be inside HIP.
 *
 * ROCr reports one fault of each kind in a process's life. The driver sets every event of that
 * kind, so we keep one too, and a thread listens to it from ROCr's report on. */
#include "device.h"
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE_NS 5000000000
#define PAUSE_NS 5000000

typedef struct {
    uint32_t type;
    bool exists; /* under `lock`, as is `id` */
    uint32_t id;
    bool accepted; /* whether it was we who kept ROCr's report from ending the process */
} fault_event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static fault_event memory_faults = {.type = KFD_EVENT_MEMORY};
static fault_event resets = {.type = KFD_EVENT_HW_EXCEPTION};

static void pause_briefly(void) { nanosleep(&(struct timespec){.tv_nsec = PAUSE_NS}, NULL); }

static int is_runtime(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    const char *name = library->dlpi_name;
    return strstr(name, "libamdhip64") || strstr(name, "libamdocl") || strstr(name, "libomptarget");
}

static bool accept_loss(uint32_t gpu_id, hs_hsa_fault fault) {
    bool alone = !dl_iterate_phdr(is_runtime, NULL);
    hs_stake stake = hs_faults_lose(gpu_id, fault);
    if (stake == HS_UNUSED) return false;
    if (alone) return true;
    if (stake == HS_IDLE) return false;
    for (uint64_t end = hs_nanoseconds() + PATIENCE_NS; hs_nanoseconds() < end; pause_briefly())
        if (hs_faults_heeded(gpu_id)) return true;
    return false;
}

static hs_hsa_fault memory_fault(const kfd_memory_fault *report) {
    const kfd_failure *failure = &report->failure;
    uint32_t reasons = (failure->NotPresent ? ROCR_AMD_MEMORY_FAULT_PAGE_NOT_PRESENT : 0) |
                       (failure->ReadOnly ? ROCR_AMD_MEMORY_FAULT_READ_ONLY : 0) |
                       (failure->NoExecute ? ROCR_AMD_MEMORY_FAULT_NX : 0) |
                       (failure->imprecise ? ROCR_AMD_MEMORY_FAULT_IMPRECISE : 0);
    return (hs_hsa_fault){HS_HSA_MEMORY_FAULT, reasons, report->va};
}

static void take_report(const fault_event *event, const kfd_event *report) {
    bool memory = event->type == KFD_EVENT_MEMORY;
    uint32_t gpu_id = memory ? report->memory.gpu_id : report->reset.gpu_id;
    hs_hsa_fault fault =
        memory ? memory_fault(&report->memory) : (hs_hsa_fault){.kind = HS_HSA_HARDWARE_FAULT};
    if (accept_loss(gpu_id, fault) || !event->accepted) return;
    if (memory)
        fprintf(stderr, "Memory access fault by GPU %u on address %p.\n", gpu_id,
                (void *)fault.address);
    else
        fprintf(stderr, "The driver reset GPU %u.\n", gpu_id);
    abort(); /* as ROCr would have */
}

/* An event stays set until a wait takes it, so the first report may be the one that ROCr had. */
static void *listen_for_ever(void *argument) {
    const fault_event *event = argument;
    pthread_setname_np(pthread_self(), "hs-hsa-faults");
    int driver;
    while ((driver = open(KFD_PATH, O_RDWR | O_CLOEXEC)) < 0)
        sleep(1);
    for (;;) {
        kfd_event report = {.event_id = event->id};
        kfd_wait call = {.events_ptr = &report, .num_events = 1, .timeout = KFD_FOR_EVER};
        if (ioctl(driver, KFD_WAIT_EVENTS, &call))
            sleep(1);
        else if (!call.wait_result)
            take_report(event, &report);
    }
    return NULL;
}

static bool take_over(fault_event *event, bool accepted) {
    pthread_t thread;
    event->accepted = accepted;
    pthread_mutex_lock(&lock);
    if (event->exists && !hs_start_thread(&thread, listen_for_ever, event)) pthread_detach(thread);
    pthread_mutex_unlock(&lock);
    return accepted;
}

static int create(fault_event *event, int driver) {
    if (event->exists) return 0;
    kfd_create call = {.event_type = event->type, .auto_reset = true};
    if (ioctl(driver, KFD_CREATE_EVENT, &call)) return errno;
    event->id = call.event_id;
    event->exists = true;
    return 0;
}

int hs_losses_prepare(int driver) {
    pthread_mutex_lock(&lock);
    int error = create(&memory_faults, driver);
    if (!error) error = create(&resets, driver);
    pthread_mutex_unlock(&lock);
    return error;
}

int hs_hsa_on_system_event(const void *report, void *unused) {
    (void)unused;
    const rocr_event *event = report;
    bool memory = event->event_type == ROCR_AMD_GPU_MEMORY_FAULT_EVENT;
    if (!memory && event->event_type != ROCR_AMD_GPU_HW_EXCEPTION_EVENT) return ROCR_STATUS_ERROR;
    hs_hsa_fault fault = {.kind = HS_HSA_HARDWARE_FAULT};
    if (memory)
        fault =
            (hs_hsa_fault){HS_HSA_MEMORY_FAULT, event->fault_reason_mask, event->virtual_address};
    bool accepted = accept_loss(hs_faults_gpu_id(event->agent), fault);
    return take_over(memory ? &memory_faults : &resets, accepted) ? ROCR_STATUS_SUCCESS
                                                                  : ROCR_STATUS_ERROR;
}
