/* The ioctls of /dev/kfd. Every driver call that ROCr makes passes through kfd_ioctl. */
#include "driver.h"
#include <errno.h>
#include <sys/ioctl.h>

/* These are newer than some installed kernel headers. */
#define NR_AVAILABLE_MEMORY 0x23
#define NR_RUNTIME_ENABLE 0x25
#define NR_DBG_TRAP 0x26
struct available_memory_args {
    u64 available;
    u32 gpu_id, padding;
};

static int get_version(void *raw) {
    struct kfd_ioctl_get_version_args *args = raw;
    args->major_version = 1;
    args->minor_version = settings.kfd_minor;
    return 0;
}

static int get_apertures(void *raw) {
    struct kfd_ioctl_get_process_apertures_new_args *args = raw;
    struct kfd_process_device_apertures *list = (void *)args->kfd_process_device_apertures_ptr;
    u32 room = MIN(args->num_of_nodes, settings.gpus);
    for (u32 gpu = 0; gpu < room; gpu++) {
        list[gpu] = (struct kfd_process_device_apertures){
            .lds_base = LDS_BASE,
            .lds_limit = LDS_BASE + UINT32_MAX,
            .scratch_base = SCRATCH_BASE,
            .scratch_limit = SCRATCH_BASE + UINT32_MAX,
            .gpuvm_base = 1 << 24,
            .gpuvm_limit = (1ull << 47) - 1,
            .gpu_id = FIRST_GPU_ID + gpu,
        };
    }
    args->num_of_nodes = room ? room : settings.gpus;
    return 0;
}

static int get_clock_counters(void *raw) {
    struct kfd_ioctl_get_clock_counters_args *args = raw;
    args->system_clock_counter = args->cpu_clock_counter = now();
    args->gpu_clock_counter = args->system_clock_counter / 10;
    args->system_clock_freq = SECOND;
    return 0;
}

static int set_xnack_mode(void *raw) {
    struct kfd_ioctl_set_xnack_mode_args *args = raw;
    if (args->xnack_enabled > 0) return EPERM;
    args->xnack_enabled = 0;
    return 0;
}

/* HIP's start makes ROCr set up images, on a GPU that has them. Their layout is not modelled. */
static int get_tile_config(void *raw) {
    struct kfd_ioctl_get_tile_config_args *args = raw;
    args->num_tile_configs = args->num_macro_tile_configs = 0;
    args->gb_addr_config = args->num_banks = args->num_ranks = 0;
    return 0;
}

static int available_memory(void *raw) {
    struct available_memory_args *args = raw;
    u32 gpu = args->gpu_id - FIRST_GPU_ID;
    if (gpu >= settings.gpus) return EINVAL;
    args->available = memory_available(gpu);
    return 0;
}

static int allocate(void *raw) { return memory_allocate(raw); }

static int release(void *raw) {
    return memory_free(((struct kfd_ioctl_free_memory_of_gpu_args *)raw)->handle);
}

static int map(void *raw) {
    struct kfd_ioctl_map_memory_to_gpu_args *args = raw;
    args->n_success = args->n_devices;
    return memory_map(args->handle, (u32 *)args->device_ids_array_ptr, args->n_devices, true);
}

static int unmap(void *raw) {
    struct kfd_ioctl_unmap_memory_from_gpu_args *args = raw;
    args->n_success = args->n_devices;
    return memory_map(args->handle, (u32 *)args->device_ids_array_ptr, args->n_devices, false);
}

static int create_event(void *raw) { return event_create(raw); }

static int destroy_event(void *raw) {
    return event_destroy(((struct kfd_ioctl_destroy_event_args *)raw)->event_id);
}

static int set_event(void *raw) {
    return event_set(((struct kfd_ioctl_set_event_args *)raw)->event_id);
}

static int reset_event(void *raw) {
    return event_reset(((struct kfd_ioctl_reset_event_args *)raw)->event_id);
}

static int wait_events(void *raw) {
    idle_nudge(); /* a host that starts to wait has probably just rung a doorbell */
    return event_wait(raw);
}

static int create_queue(void *raw) { return queue_create(raw); }

static int update_queue(void *raw) { return queue_update(raw); }

static int destroy_queue(void *raw) {
    return queue_destroy(((struct kfd_ioctl_destroy_queue_args *)raw)->queue_id);
}

/* For settings of hardware that is not modelled. */
static int ignore(void *raw) {
    (void)raw;
    return 0;
}

#define CALL(name, function) [_IOC_NR(AMDKFD_IOC_##name)] = {#name, function}
static const struct call {
    const char *name;
    int (*serve)(void *args);
} calls[_IOC_NRMASK + 1] = {
    CALL(GET_VERSION, get_version),
    CALL(GET_PROCESS_APERTURES_NEW, get_apertures),
    CALL(GET_CLOCK_COUNTERS, get_clock_counters),
    CALL(SET_XNACK_MODE, set_xnack_mode),
    CALL(GET_TILE_CONFIG, get_tile_config),
    CALL(ALLOC_MEMORY_OF_GPU, allocate),
    CALL(FREE_MEMORY_OF_GPU, release),
    CALL(MAP_MEMORY_TO_GPU, map),
    CALL(UNMAP_MEMORY_FROM_GPU, unmap),
    CALL(CREATE_EVENT, create_event),
    CALL(DESTROY_EVENT, destroy_event),
    CALL(SET_EVENT, set_event),
    CALL(RESET_EVENT, reset_event),
    CALL(WAIT_EVENTS, wait_events),
    CALL(CREATE_QUEUE, create_queue),
    CALL(UPDATE_QUEUE, update_queue),
    CALL(DESTROY_QUEUE, destroy_queue),
    CALL(ACQUIRE_VM, ignore),
    CALL(SET_MEMORY_POLICY, ignore),
    CALL(SET_SCRATCH_BACKING_VA, ignore),
    CALL(SET_TRAP_HANDLER, ignore),
    CALL(SET_CU_MASK, ignore),
    CALL(ALLOC_QUEUE_GWS, ignore),
    CALL(GET_QUEUE_WAVE_STATE, ignore),
    [NR_AVAILABLE_MEMORY] = {"AVAILABLE_MEMORY", available_memory},
    /* Like Linux, it does not offer to write core dumps, so ROCr writes its own after a fault. */
    [NR_RUNTIME_ENABLE] = {"RUNTIME_ENABLE", ignore},
    [NR_DBG_TRAP] = {"DBG_TRAP", debugger_call},
};

int kfd_ioctl(unsigned long request, void *args) {
    /* A forked child shares its parent's buffers but has none of its threads. */
    if (memory_is_inherited()) return EBADF;
    const struct call *call = &calls[_IOC_NR(request)];
    if (!call->serve) {
        TRACE("ioctl %#lx is not served", _IOC_NR(request));
        return EINVAL;
    }
    TRACE("ioctl %s", call->name);
    int error = planned_failure(call->name);
    if (!error) error = call->serve(args);
    if (error == ENOMEM) TRACE("ioctl %s is out of memory", call->name);
    return error;
}
