/* Sets up a checked launch, and keeps what it finds.
 *
 * All its memory is one mapping, of which only the pages in use cost anything. For each byte of the
 * launch's buffers that is at most 6 of cells, and under 1 in the pools, which have a least size.
 */
#include "detector.h"
#include <string.h>
#include <sys/mman.h>

enum { LEAST_POOL = 16 << 20, LEAST_FLAGS = 1 << 16, THREAD_FRAMES = 1 << 20 };

static uint64_t at_least(uint64_t least, uint64_t value) { return value < least ? least : value; }

static uint32_t bits_for(uint64_t count) { return count > 1 ? 64 - __builtin_clzll(count - 1) : 0; }

static uint64_t room_size(uint64_t shared) { return sizeof(hs_detector) + shared; }

hs_detector *hs_detector_open(const hs_packet *packet, const hs_cpu_work *work, uint64_t groups) {
    hs_check *check = (hs_check *)packet->completion_signal;
    uint64_t bytes = 4 * check->cells, shared = 0;
    for (uint32_t i = 0; i < check->region_count; i++)
        if (check->regions[i].flags & HS_REGION_SHARED) shared += check->regions[i].size;
    uint64_t byte_cells = at_least(LEAST_POOL, bytes / 2) / sizeof(hs_cell);
    uint64_t facts = at_least(LEAST_POOL, bytes / 4) / sizeof(hs_fact);
    uint64_t flags = 1ull << bits_for(at_least(LEAST_FLAGS, bytes / 512));
    uint64_t size = sizeof(hs_detector) + (check->cells + byte_cells) * sizeof(hs_cell) +
                    facts * sizeof(hs_fact) + flags * sizeof(hs_flag) + shared;
    if (packet->reserved & HS_CPU_COOPERATIVE) size += groups * room_size(shared);
    int options = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    hs_detector *d = mmap(NULL, size, PROT_READ | PROT_WRITE, options, -1, 0);
    if (d == MAP_FAILED) return NULL;
    madvise(d, size, MADV_NOHUGEPAGE);

    d->check = check;
    d->mapped = size;
    d->groups = groups;
    d->kernarg = (hs_range){(uintptr_t)packet->kernarg, packet->kernarg_size};
    d->item_bits = bits_for(work->block[0] * work->block[1] * work->block[2]);
    d->id_bits = d->item_bits + bits_for(groups);
    if (d->id_bits > HS_STAMP_BITS) d->id_bits = HS_STAMP_BITS; /* no launch gets that far */
    d->cells = (hs_cell *)(d + 1);
    d->byte_cells = d->cells + check->cells;
    d->byte_cell_count = byte_cells;
    d->facts.nodes = (hs_fact *)(d->byte_cells + byte_cells);
    d->facts.capacity = facts < UINT32_MAX ? facts : UINT32_MAX;
    d->flags = (hs_flag *)(d->facts.nodes + facts);
    d->flag_count = flags;
    d->shared_size = shared;
    d->shared_written = (uint8_t *)(d->flags + flags);
    d->parked = (char *)d->shared_written + shared;
    return d;
}

bool hs_detector_close(hs_detector *d) {
    bool sound = !hs_found(d);
    munmap(d, d->mapped);
    return sound;
}

/* Thread-locals have an address only once the module runs on a thread, and another on each. */
static void place_shared(hs_detector *d, uintptr_t anchor) {
    uint8_t *written = d->shared_written;
    hs_finding *finding = &d->check->finding;
    d->own = (hs_range){anchor + d->check->own_start, d->check->own_size};
    for (uint32_t i = 0; i < d->check->region_count; i++) {
        hs_region *region = &d->check->regions[i];
        if (!(region->flags & HS_REGION_SHARED)) continue;
        region->address += anchor - d->anchor;
        if (finding->kind && finding->region == (int32_t)i) finding->address += anchor - d->anchor;
        region->written = written;
        written += region->size;
    }
    d->anchor = anchor;
}

static char *move(char *room, void *state, size_t size, bool parks) {
    memcpy(parks ? room : state, parks ? state : room, size);
    return room + size;
}

/* Copies what belongs to one group to or from its room, which starts with its anchor. */
static void move_group(hs_detector *d, char *room, bool parks) {
#define MOVE(field) room = move(room, &d->field, sizeof d->field, parks)
    MOVE(anchor), MOVE(work), MOVE(thread_stack), MOVE(group), MOVE(size), MOVE(running);
    MOVE(has_abandoned), MOVE(has_returned), MOVE(barrier), MOVE(warp_bounds), MOVE(parted_warps);
    MOVE(known), MOVE(published);
#undef MOVE
    room = move(room, d->items, d->size * sizeof *d->items, parks);
    room = move(room, d->shared_written, d->shared_size, parks);
    HS_EACH_BIT(warp, d->parted_warps) {
        room = move(room, d->lane_bounds[warp * HS_WARP], HS_WARP * sizeof *d->lane_bounds, parks);
    }
}

static char *room_of(const hs_detector *d, uint64_t group) {
    return d->parked + group * room_size(d->shared_size);
}

void hs_detector_park(hs_detector *d) {
    hs_access_turn_to(d, d->running);
    move_group(d, room_of(d, d->group), true);
    /* Its facts have gone with it, so a group that starts must not free them. */
    d->size = d->published = 0;
    memset(d->known, 0, sizeof d->known);
}

void hs_detector_resume(hs_detector *d, uint64_t group) {
    uintptr_t anchor;
    memcpy(&anchor, room_of(d, group), sizeof anchor);
    if (!anchor) return;
    place_shared(d, anchor);
    move_group(d, room_of(d, group), false);
}

static void start_group(hs_detector *d, const hs_cpu_work *work, void *anchor, uint64_t group,
                        uint32_t size) {
    if (d->anchor != (uintptr_t)anchor) place_shared(d, (uintptr_t)anchor);
    d->work = work;
    d->thread_stack = (hs_range){(uintptr_t)(work + 1) - THREAD_FRAMES, THREAD_FRAMES};
    /* Python lists the shared arrays first. */
    const hs_region *region = d->check->regions, *end = region + d->check->region_count;
    for (; region < end && region->flags & HS_REGION_SHARED; region++) {
        memset((void *)region->address, HS_POISON, region->size);
        memset(region->written, 0, region->size);
    }
    hs_order_start_group(d);
    memset(d->items, 0, size * sizeof *d->items);
    d->group = group;
    d->size = size;
    d->has_abandoned = d->has_returned = false;
    hs_access_changed(d);
}

hs_finding *hs_find(hs_detector *d, uint32_t kind, const hs_region *region, uintptr_t address) {
    int32_t index = region ? region - d->check->regions : -1;
    d->check->finding = (hs_finding){.kind = kind, .region = index, .address = address};
    d->suspect = 0;
    return &d->check->finding;
}

void hs_add_witness(hs_detector *d, uint32_t site, uint64_t group, uint32_t item) {
    const hs_site *place = &d->sites[site];
    hs_witness *witness = &d->check->finding.witnesses[d->check->finding.witness_count++];
    *witness = (hs_witness){.size = place->size,
                            .group = group,
                            .depth = place->depth,
                            .event = place->event,
                            .item = item};
    memcpy(witness->calls, place->calls, sizeof place->calls);
}

const hs_detector_calls hs_detector_entries = {
    .start_group = start_group,
    .access = hs_access_check,
    .changed = hs_access_changed,
    .locked = hs_lock_taken,
    .misaligned = hs_access_misaligned,
    .fence = hs_order_fence,
    .narrow = hs_access_narrow,
    .arrive = hs_arrive,
    .pass_warp = hs_pass_warp,
    .read_absent = hs_read_absent,
    .pass_barrier = hs_pass_barrier,
    .allocate = hs_heap_allocate,
    .release = hs_heap_release,
};
