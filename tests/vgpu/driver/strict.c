/* Holds a compute queue's producer to rules that hardware assumes and never checks.
 *
 * An inspector belongs to its queue's thread, or to the poller while that thread sleeps. It copies
 * each packet, with its kernel arguments, when it first sees the header. There is a copy for each
 * slot of the ring, so it is never full. A NULL inspector checks nothing. README.md has the rules.
 */
#include "driver.h"
#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#define UNWRITTEN 0xb0d1e5ffu /* fills the body of a free slot */
#define KERNARG_ALIGNMENT 16
#define DOORBELL_PATIENCE 400 /* looks, not seconds, so that a stopped process is not blamed */
#define REMEMBERED_BLOCKS 1021

struct sighting {
    union packet packet;
    u8 *kernarg;
    u32 kernarg_size;
};

/* Kernel arguments in device memory, as they were when their dispatch ended. */
struct block {
    u64 address, hash, flushes, acquires;
    u32 size;
};

struct inspector {
    const struct queue *queue;
    u64 slots, retired, seen; /* packets from `retired` up to `seen` have a sighting */
    bool hip, rocr;           /* whose queue it is, if not the program's own */
    u64 unrung_looks, last_look;
    u64 unreleased_host_address;
    bool read_stale; /* whether the packet in hand has been blamed for that */
    struct block blocks[REMEMBERED_BLOCKS];
    struct sighting sightings[];
};

/* Under pytest the process lives on, since an abort would take the captured message with it. */
__attribute__((format(printf, 2, 3))) static void violation(const char *rule, const char *format,
                                                            ...) {
    char text[300];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    say("rule %s is broken: %s", rule, text);
    const char *path = getenv("VGPU_VIOLATIONS");
    int file = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
    if (file < 0 || dprintf(file, "rule %s is broken: %s\n", rule, text) < 0) abort();
    close(file);
}

static union packet *slot_of(const struct inspector *in, u64 index) {
    u64 address = in->queue->args.ring_base_address + index % in->slots * sizeof(union packet);
    return gpu_pointer(in->queue->gpu, address);
}

static bool published(const union packet *slot) {
    return slot && packet_type(LOAD(&slot->header)) != HSA_PACKET_TYPE_INVALID;
}

static bool is_dispatch(const union packet *packet) {
    return packet_type(packet->header) == HSA_PACKET_TYPE_KERNEL_DISPATCH;
}

static bool releases_to_system(u16 header) {
    return BITS(header, HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE, 2) == HSA_FENCE_SCOPE_SYSTEM;
}

static bool acquires_from_system(u16 header) {
    return BITS(header, HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE, 2) == HSA_FENCE_SCOPE_SYSTEM;
}

static void blank(union packet *slot) {
    for (u32 i = 1; slot && i < LENGTH(slot->words); i++)
        slot->words[i] = UNWRITTEN;
}

/* Reports no fault: that is left to the dispatch. */
static bool peek(u32 gpu, u64 address, void *to, size_t size) {
    for (u64 page = address - address % PAGE; page < address + size; page += PAGE) {
        if (!gpu_pointer(gpu, page)) return false;
    }
    return gpu_read(gpu, address, to, size);
}

static bool called_by_hip(void) {
    void *frames[32];
    for (int i = backtrace(frames, LENGTH(frames)); i--;) {
        Dl_info place;
        if (dladdr(frames[i], &place) && strstr(place.dli_fname, "libamdhip64")) return true;
    }
    return false;
}

struct inspector *inspector_create(const struct queue *queue) {
    if (settings.retire_only || queue->args.queue_type != KFD_IOC_QUEUE_TYPE_COMPUTE_AQL)
        return NULL;
    u64 slots = queue->args.ring_size / sizeof(union packet);
    struct inspector *in = zeroed(sizeof *in + slots * sizeof *in->sightings);
    in->queue = queue;
    in->slots = slots;
    in->hip = called_by_hip();
    for (u64 index = 0; index < slots; index++)
        blank(slot_of(in, index));
    return in;
}

/* ---- What narrow fences leave in the GPU's cache ---- */

bool inspector_wants_writes(const struct inspector *in, u16 header) {
    return in && !releases_to_system(header);
}

bool inspector_wants_reads(const struct inspector *in, u16 header) {
    return in && !acquires_from_system(header);
}

void inspect_write(struct inspector *in, u64 address, u32 size) {
    if (page_has(address, PAGE_ON_DEVICE))
        cache_mark(in->queue->gpu, UNRELEASED, address, size);
    else
        in->unreleased_host_address = address;
}

/* The runtime gives a kernel these, in memory that the GPU does not cache. */
static bool describes_dispatch(const struct dispatch *dispatch, u64 address) {
    /* Compilers widen loads of arguments, to as much as 64 bytes. */
    return address - (u64)dispatch->packet.kernarg_address < dispatch->kernel.kernarg_size + 64u ||
           address - dispatch->packet_address < sizeof dispatch->packet ||
           address - dispatch->queue_address < sizeof(amd_queue_t);
}

void inspect_read(const struct dispatch *dispatch, u64 address, u32 size) {
    struct inspector *in = dispatch->inspector;
    if (in->read_stale) return;
    bool on_device = page_has(address, PAGE_ON_DEVICE);
    in->read_stale = on_device ? cache_holds(dispatch->gpu, UNACQUIRED, address, size)
                               : !in->hip && gpu_pointer(dispatch->gpu, address) &&
                                     !describes_dispatch(dispatch, address);
    if (in->read_stale)
        violation("acquire-scope", "packet %lu reads %s at %#lx, with no system-scope acquire",
                  in->retired, on_device ? "what a copy wrote" : "host memory", address);
}

void inspect_copy(u32 gpu, u64 address, u64 size, bool writes) {
    if (settings.retire_only) return;
    for (u32 writer = 0; writer < settings.gpus; writer++) { /* the bytes may be a peer's */
        if (!cache_holds(writer, UNRELEASED, address, size)) continue;
        cache_release(writer);
        violation("release-scope", "%#lx is %s before a system-scope release of a kernel's write",
                  address, writes ? "overwritten" : "copied");
    }
    if (writes && page_has(address, PAGE_ON_DEVICE)) cache_mark(gpu, UNACQUIRED, address, size);
}

static void check_release(struct inspector *in, const union packet *packet) {
    if (releases_to_system(packet->header)) {
        cache_release(in->queue->gpu);
        in->unreleased_host_address = 0;
    }
    if (!in->unreleased_host_address || !packet->dispatch.completion_signal.handle || in->hip)
        return;
    violation("release-scope",
              "packet %lu signals the host, with no system-scope release of a write to %#lx",
              in->retired, in->unreleased_host_address);
    in->unreleased_host_address = 0;
}

/* ---- Kernel arguments ---- */

static u64 kernarg_address(const struct sighting *sighting) {
    return (u64)sighting->packet.dispatch.kernarg_address;
}

static struct block describe_block(const struct inspector *in, const struct sighting *sighting) {
    u64 hash = 0;
    for (u32 i = 0; i < sighting->kernarg_size; i++)
        hash = (hash ^ sighting->kernarg[i]) * 0x100000001b3;
    return (struct block){kernarg_address(sighting), hash, memory_flushes(in->queue->gpu),
                          cache_acquires(in->queue->gpu), sighting->kernarg_size};
}

/* The last use of the same block, if it held other arguments then. */
static const struct block *rewritten(const struct inspector *in, const struct block *block) {
    const struct block *before = &in->blocks[block->address % REMEMBERED_BLOCKS];
    bool same_place = before->address == block->address && before->size == block->size;
    return same_place && before->hash != block->hash ? before : NULL;
}

static void check_kernarg_acquired(struct inspector *in, const struct sighting *sighting) {
    if (!sighting->kernarg_size || !page_has(kernarg_address(sighting), PAGE_ON_DEVICE)) return;
    struct block block = describe_block(in, sighting);
    const struct block *before = rewritten(in, &block);
    if (before && before->acquires == block.acquires)
        violation("acquire-scope",
                  "packet %lu has new arguments in a block of device memory, with no system-scope "
                  "acquire since its last use",
                  in->retired);
}

static void check_flush(struct inspector *in, const struct sighting *sighting) {
    struct block block = describe_block(in, sighting);
    const struct block *before = rewritten(in, &block);
    if (!block.flushes || (before && before->flushes == block.flushes))
        violation("kernarg-flush", "packet %lu has arguments in device memory, and no HDP flush",
                  in->seen);
}

static void copy_kernarg(struct inspector *in, struct sighting *sighting) {
    u64 address = kernarg_address(sighting);
    struct descriptor kernel;
    if (address % KERNARG_ALIGNMENT)
        violation("kernarg-alignment", "packet %lu has its arguments at %#lx, not a multiple of %d",
                  in->seen, address, KERNARG_ALIGNMENT);
    if (!peek(in->queue->gpu, sighting->packet.dispatch.kernel_object, &kernel, sizeof kernel))
        return;
    in->rocr |= belongs_to_runtime(&kernel);
    if (!kernel.kernarg_size) return;
    sighting->kernarg = zeroed(kernel.kernarg_size);
    if (!peek(in->queue->gpu, address, sighting->kernarg, kernel.kernarg_size)) return;
    sighting->kernarg_size = kernel.kernarg_size;
    if (settings.hdp_flush && page_has(address, PAGE_ON_DEVICE)) check_flush(in, sighting);
}

/* ---- A packet's life ---- */

static void check_unchanged(struct inspector *in) {
    struct sighting *sighting = &in->sightings[in->retired % in->slots];
    const union packet *slot = slot_of(in, in->retired);
    if (slot && memcmp(slot, &sighting->packet, sizeof *slot)) {
        violation("header-before-body", "packet %lu changed after its header was published",
                  in->retired);
        sighting->packet = *slot;
        sighting->kernarg_size = 0;
    }
    if (!sighting->kernarg_size) return;
    u8 *current = zeroed(sighting->kernarg_size);
    if (peek(in->queue->gpu, kernarg_address(sighting), current, sighting->kernarg_size) &&
        memcmp(current, sighting->kernarg, sighting->kernarg_size)) {
        violation("kernarg-in-flight", "the arguments of packet %lu changed before it completed",
                  in->retired);
        sighting->kernarg_size = 0;
    }
    free(current);
}

static void admit(struct inspector *in, const union packet *slot) {
    struct sighting *sighting = &in->sightings[in->seen % in->slots];
    *sighting = (struct sighting){.packet = *slot};
    const union packet *packet = &sighting->packet;
    for (u32 i = 1; i < LENGTH(packet->words); i++) {
        if (packet->words[i] != UNWRITTEN) continue;
        violation("header-before-body", "packet %lu is published, but its byte %u is not written",
                  in->seen, 4 * i);
        return;
    }
    in->rocr |= packet_type(packet->header) == HSA_PACKET_TYPE_VENDOR_SPECIFIC &&
                packet->vendor.format == VENDOR_FORMAT_PM4;
    if (is_dispatch(packet)) copy_kernarg(in, sighting);
    bool follows_unfinished_kernel =
        in->seen > in->retired && is_dispatch(&in->sightings[(in->seen - 1) % in->slots].packet);
    if (follows_unfinished_kernel && !BIT(packet->header, HSA_PACKET_HEADER_BARRIER) && !in->rocr)
        violation("barrier-bit", "packet %lu could overlap the kernel before it", in->seen);
}

void inspect_ring(struct inspector *in) {
    for (; in && in->seen - in->retired < in->slots; in->seen++) {
        const union packet *slot = slot_of(in, in->seen);
        if (!published(slot)) break;
        admit(in, slot);
    }
}

void inspect_start(struct inspector *in) {
    inspect_ring(in);
    if (!in) return;
    check_unchanged(in);
    const struct sighting *sighting = &in->sightings[in->retired % in->slots];
    in->read_stale = false;
    if (!is_dispatch(&sighting->packet)) return;
    if (acquires_from_system(sighting->packet.header)) cache_acquire(in->queue->gpu);
    check_kernarg_acquired(in, sighting);
}

void inspect_end(struct inspector *in) {
    if (!in) return;
    inspect_ring(in);
    check_unchanged(in);
    struct sighting *sighting = &in->sightings[in->retired % in->slots];
    /* A barrier acquires once its wait is over. */
    if (!is_dispatch(&sighting->packet) && acquires_from_system(sighting->packet.header))
        cache_acquire(in->queue->gpu);
    check_release(in, &sighting->packet);
    if (sighting->kernarg_size)
        in->blocks[kernarg_address(sighting) % REMEMBERED_BLOCKS] = describe_block(in, sighting);
    free(sighting->kernarg);
    blank(slot_of(in, in->retired++));
}

void inspector_destroy(struct inspector *in) {
    if (!in) return;
    for (u64 index = in->retired; index < in->seen; index++)
        free(in->sightings[index % in->slots].kernarg);
    free(in);
}

/* ---- The doorbell ---- */

/* Several threads fill the runtimes' queues, and may ring out of order. */
static bool has_one_producer(const struct inspector *in) { return !in->hip && !in->rocr; }

u64 inspect_doorbell(struct inspector *in, u64 value, u64 limit, u64 write_index) {
    if (!in) return write_index;
    inspect_ring(in);
    in->unrung_looks = 0;
    if (value != SILENT && value >= write_index)
        violation("doorbell-value", "%lu was rung, but the last packet is %ld", value,
                  write_index - 1);
    else if (value == SILENT || !has_one_producer(in))
        return MAX(write_index, in->seen);
    else if (value + 1 < limit)
        violation("doorbell-value", "%lu was rung after %lu", value, limit - 1);
    else if (value >= in->seen && !published(slot_of(in, value)))
        violation("doorbell-value", "%lu was rung before that packet was published", value);
    else
        return value + 1;
    return write_index;
}

bool inspect_silence(struct inspector *in) {
    if (!in || in->seen == in->retired || now() - in->last_look < MILLISECOND) return false;
    in->last_look = now();
    if (++in->unrung_looks < DOORBELL_PATIENCE) return false;
    violation("doorbell-value", "packet %lu is published, but its index was never rung",
              in->retired);
    return true;
}
