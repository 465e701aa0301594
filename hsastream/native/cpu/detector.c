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
    return d;
}

bool hs_detector_close(hs_detector *d) {
    bool sound = !hs_found(d);
    munmap(d, d->mapped);
    return sound;
}

/* Thread-locals have an address only once the module runs on this thread. */
static void place_shared(hs_detector *d, uintptr_t anchor) {
    uint8_t *written = (uint8_t *)(d->flags + d->flag_count);
    d->own = (hs_range){anchor + d->check->own_start, d->check->own_size};
    for (uint32_t i = 0; i < d->check->region_count; i++) {
        hs_region *region = &d->check->regions[i];
        if (!(region->flags & HS_REGION_SHARED)) continue;
        region->address += anchor;
        region->written = written;
        written += region->size;
    }
}

static void start_group(hs_detector *d, const hs_cpu_work *work, void *anchor, uint64_t group,
                        uint32_t size) {
    if (!d->started) place_shared(d, (uintptr_t)anchor);
    d->started = true;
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
