/* The command processor of a compute queue: takes AQL packets one at a time, in order. */
#include "driver.h"
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>

#define MAX_GROUP_ITEMS 1024
#define MAX_GROUP_SEGMENT 65536
#define SCRATCH_REQUEST 1

struct processor {
    struct queue *queue;
    amd_queue_t *amd;
    struct executor *executor;
    u64 index, limit;   /* the packet in hand, and the first that the doorbell has not announced */
    union packet *slot; /* where that packet lies in the ring */
    union packet packet;
    u32 dependencies_met; /* a bit for each signal of a barrier that has been seen at 0 */
    condition *awaited;
    bool faulted;
};

static bool inspect_and_test(void *argument) {
    struct processor *p = argument;
    inspect_ring(p->queue->inspector);
    return p->awaited(p);
}

static enum outcome await(struct processor *p, condition *ready) {
    p->awaited = ready;
    if (!idle_until(inspect_and_test, p, &p->queue->stop)) return STOPPED;
    return p->faulted ? MEMORY_FAULT : OK;
}

static u64 slot_address(const struct processor *p) {
    const struct kfd_ioctl_create_queue_args *args = &p->queue->args;
    return args->ring_base_address + p->index * sizeof(union packet) % args->ring_size;
}

/* ---- Signals ---- */

static amd_signal_t *find_signal(struct processor *p, hsa_signal_t signal) {
    amd_signal_t *found = gpu_access(p->queue->gpu, signal.handle);
    if (!found) p->faulted = true;
    return found;
}

static enum outcome notify(struct processor *p, u64 mailbox_address, u32 event,
                           void (*interrupt)(u32)) {
    if (!mailbox_address) return OK;
    u64 *mailbox = gpu_access(p->queue->gpu, mailbox_address);
    if (!mailbox) return MEMORY_FAULT;
    STORE(mailbox, event);
    interrupt(event);
    return OK;
}

/* The inactive signal is how firmware asks ROCr for help. */
static enum outcome ask_runtime(struct processor *p, u32 code) {
    amd_signal_t *signal = find_signal(p, p->amd->queue_inactive_signal);
    if (!signal) return MEMORY_FAULT;
    STORE(&signal->value, code);
    return notify(p, signal->event_mailbox_ptr, signal->event_id, interrupt_for_firmware);
}

static bool runtime_answered(void *argument) {
    struct processor *p = argument;
    amd_signal_t *signal = find_signal(p, p->amd->queue_inactive_signal);
    return !signal || !LOAD(&signal->value);
}

/* Errors reach ROCr through the context-save header if it filled that in, else by a signal. */
static void report(struct processor *p, enum outcome error) {
    static const struct {
        u32 exception, legacy;
    } codes[OUTCOME_COUNT] = {
        [TRAPPED] = {2, 1u << 31},      [BAD_INSTRUCTION] = {4, 1u << 30},
        [BAD_DIMENSIONS] = {16, 2},     [BAD_GROUP_SEGMENT] = {17, 4},
        [BAD_CODE] = {18, 8},           [BAD_PACKET] = {20, 32},
        [BAD_GROUP_SIZE] = {21, 64},    [BAD_VENDOR_PACKET] = {23, 256},
        [BAD_APERTURE] = {6, 1u << 29},
    };
    struct {
        u32 unused[6];
        u64 *reason;
        u32 event;
    } *header = (void *)p->queue->args.ctx_save_restore_address;
    if (!codes[error].exception) return;
    TRACE("queue %u raises exception %u", p->queue->args.queue_id, codes[error].exception);
    if (header && header->reason) {
        __atomic_fetch_or(header->reason, 1ull << (codes[error].exception - 1), __ATOMIC_RELEASE);
        event_set(header->event);
    } else {
        ask_runtime(p, codes[error].legacy);
    }
}

/* ---- Kernel dispatch ---- */

static enum outcome validate(const hsa_kernel_dispatch_packet_t *packet) {
    u64 items = (u64)packet->workgroup_size_x * packet->workgroup_size_y * packet->workgroup_size_z;
    if (!BITS(packet->setup, HSA_KERNEL_DISPATCH_PACKET_SETUP_DIMENSIONS, 2)) return BAD_DIMENSIONS;
    if (!items || items > MAX_GROUP_ITEMS) return BAD_GROUP_SIZE;
    if (packet->group_segment_size > MAX_GROUP_SEGMENT) return BAD_GROUP_SEGMENT;
    return packet->kernel_object ? OK : BAD_CODE;
}

static u64 scratch_per_wave(const struct processor *p) {
    return BITS(LOAD(&p->amd->compute_tmpring_size), 12, 13) * 1024;
}

/* The interpreter has private memory of its own; asking anyway exercises ROCr's handler. */
static enum outcome reserve_scratch(struct processor *p) {
    enum outcome outcome = OK;
    while (outcome == OK && p->packet.dispatch.private_segment_size * 64ull > scratch_per_wave(p)) {
        outcome = ask_runtime(p, SCRATCH_REQUEST);
        if (outcome == OK) outcome = await(p, runtime_answered);
    }
    return outcome;
}

static enum outcome run_dispatch(struct processor *p) {
    struct dispatch dispatch = {.packet = p->packet.dispatch,
                                .packet_address = slot_address(p),
                                .queue_address = (u64)p->amd,
                                .index = p->index,
                                .gpu = p->queue->gpu,
                                .stop = &p->queue->stop,
                                .inspector = p->queue->inspector};
    dispatch.reports_writes = inspector_wants_writes(dispatch.inspector, p->packet.header);
    dispatch.reports_reads = inspector_wants_reads(dispatch.inspector, p->packet.header);
    enum outcome outcome = validate(&dispatch.packet);
    if (outcome != OK) return outcome;
    if (!gpu_read(dispatch.gpu, dispatch.packet.kernel_object, &dispatch.kernel,
                  sizeof dispatch.kernel))
        return MEMORY_FAULT;
    if (settings.record) outcome = record_dispatch(p->queue, &dispatch);
    if (outcome == OK) outcome = reserve_scratch(p);
    if (outcome != OK) return outcome;
    if (settings.retire_only && !belongs_to_runtime(&dispatch.kernel)) return OK;
    return executor_run(p->executor, &dispatch);
}

/* ---- Barriers ---- */

static bool barrier_open(void *argument) {
    struct processor *p = argument;
    u32 named = 0;
    for (u32 i = 0; i < LENGTH(p->packet.barrier.dep_signal); i++) {
        if (!p->packet.barrier.dep_signal[i].handle) continue;
        named |= 1 << i;
        if (BIT(p->dependencies_met, i)) continue;
        amd_signal_t *signal = find_signal(p, p->packet.barrier.dep_signal[i]);
        if (!signal) return true;
        if (!LOAD(&signal->value)) p->dependencies_met |= 1 << i;
    }
    if (packet_type(p->packet.header) == HSA_PACKET_TYPE_BARRIER_OR) return p->dependencies_met;
    return p->dependencies_met == named;
}

static bool value_reached(void *argument) {
    struct processor *p = argument;
    amd_signal_t *signal = find_signal(p, p->packet.vendor.signal);
    if (!signal) return true;
    i64 value = LOAD(&signal->value) & p->packet.vendor.mask, wanted = p->packet.vendor.value;
    switch (p->packet.vendor.condition) {
    case HSA_SIGNAL_CONDITION_EQ: return value == wanted;
    case HSA_SIGNAL_CONDITION_NE: return value != wanted;
    case HSA_SIGNAL_CONDITION_LT: return value < wanted;
    default: return value >= wanted;
    }
}

static enum outcome run_vendor(struct processor *p) {
    switch (p->packet.vendor.format) {
    case VENDOR_FORMAT_PM4: return OK; /* ROCr sends cache invalidations this way */
    case HSA_AMD_PACKET_TYPE_BARRIER_VALUE:
        return p->packet.vendor.signal.handle ? await(p, value_reached) : OK;
    default: return BAD_VENDOR_PACKET;
    }
}

/* ---- The ring: fetch, execute, retire ---- */

static bool doorbell_rang(void *argument) {
    const struct queue *queue = ((struct processor *)argument)->queue;
    return LOAD(queue->doorbell) != SILENT || inspect_silence(queue->inspector);
}

static bool slot_published(void *argument) {
    struct processor *p = argument;
    return !LOAD(&p->queue->paused) &&
           packet_type(LOAD(&p->slot->header)) != HSA_PACKET_TYPE_INVALID;
}

static enum outcome fetch(struct processor *p) {
    while (p->index >= p->limit) {
        if (await(p, doorbell_rang) != OK) return STOPPED;
        u64 value = __atomic_exchange_n(p->queue->doorbell, SILENT, __ATOMIC_SEQ_CST);
        u64 write_index = LOAD(&p->amd->write_dispatch_id);
        p->limit = inspect_doorbell(p->queue->inspector, value, p->limit, write_index);
    }
    p->slot = gpu_access(p->queue->gpu, slot_address(p));
    if (!p->slot) return MEMORY_FAULT;
    if (await(p, slot_published) != OK) return STOPPED;
    inspect_start(p->queue->inspector);
    p->packet = *p->slot;
    return OK;
}

static enum outcome execute(struct processor *p) {
    u8 type = packet_type(p->packet.header);
    TRACE("queue %u, packet %lu has type %u", p->queue->args.queue_id, p->index, type);
    switch (type) {
    case HSA_PACKET_TYPE_KERNEL_DISPATCH: return run_dispatch(p);
    case HSA_PACKET_TYPE_BARRIER_AND:
    case HSA_PACKET_TYPE_BARRIER_OR: p->dependencies_met = 0; return await(p, barrier_open);
    case HSA_PACKET_TYPE_VENDOR_SPECIFIC: return run_vendor(p);
    default: return BAD_PACKET;
    }
}

static enum outcome retire(struct processor *p, u64 started) {
    inspect_end(p->queue->inspector);
    count_fences(p->packet.header);
    STORE(&p->slot->header, HSA_PACKET_TYPE_INVALID);
    STORE(&p->amd->read_dispatch_id, ++p->index);
    hsa_signal_t completion = p->packet.dispatch.completion_signal; /* same place in every type */
    if (!completion.handle) return OK;
    amd_signal_t *signal = find_signal(p, completion);
    if (!signal) return MEMORY_FAULT;
    if (started) {
        signal->start_ts = started;
        signal->end_ts = gpu_clock();
    }
    /* Read these first: the host may destroy the signal as soon as its value drops. */
    u64 mailbox = signal->event_mailbox_ptr;
    u32 event = signal->event_id;
    __atomic_fetch_sub(&signal->value, 1, __ATOMIC_SEQ_CST);
    return notify(p, mailbox, event, raise_interrupt);
}

static enum outcome process_packet(struct processor *p) {
    enum outcome outcome = fetch(p);
    if (outcome != OK) return outcome;
    bool timed = p->amd->queue_properties & AMD_QUEUE_PROPERTIES_ENABLE_PROFILING;
    u64 started = timed ? gpu_clock() : 0;
    outcome = execute(p);
    return outcome == OK ? retire(p, started) : outcome;
}

void aql_run(struct queue *queue) {
    u64 amd = queue->args.read_pointer_address - offsetof(amd_queue_t, read_dispatch_id);
    struct processor p = {.queue = queue, .amd = (amd_queue_t *)amd, .executor = executor_create()};
    enum outcome outcome;
    while ((outcome = process_packet(&p)) == OK)
        STORE(&queue->finished, p.index);
    executor_destroy(p.executor);
    report(&p, outcome);
}
