/* Which accesses happen before which.
 *
 * Each work-item has a clock, which moves when it synchronises. Barriers and warp operations raise
 * a bound on the clocks of those that took part. A fence takes a set of facts of all that its
 * work-item has done or knows of. Its later atomic or volatile writes leave those facts on their
 * word, and whoever reads the word in such a way learns them. A plain read of what another group
 * wrote may count on them only after a fence of its own. */
#include "detector.h"
#include <string.h>

enum { WHOLE_GROUP = HS_CPU_MAX_GROUP, PROBES = 8 };

static uint64_t key_of(uint64_t group, uint32_t item) { return group * 2 * WHOLE_GROUP + item; }

bool hs_order_knows(const hs_detector *d, hs_knowledge kind, uint64_t group, uint32_t item,
                    uint64_t clock) {
    const hs_facts sets[] = {d->items[d->running].known[kind], d->known[kind]};
    for (int i = 0; i < 2; i++)
        if (sets[i] && (clock < hs_facts_clock(&d->facts, sets[i], key_of(group, WHOLE_GROUP)) ||
                        clock < hs_facts_clock(&d->facts, sets[i], key_of(group, item))))
            return true;
    return false;
}

static void clear_known(hs_detector *d, hs_facts *known) {
    for (int kind = 0; kind < HS_KNOWLEDGE_KINDS; kind++)
        hs_facts_clear(&d->facts, &known[kind]);
}

static void join_known(hs_detector *d, hs_facts *known, const hs_facts *other) {
    for (int kind = 0; kind < HS_KNOWLEDGE_KINDS; kind++)
        hs_facts_join(&d->facts, &known[kind], other[kind]);
}

static void forget(hs_detector *d, hs_item *item) {
    clear_known(d, item->known);
    hs_facts_clear(&d->facts, &item->published[HS_FOR_GROUP]);
    hs_facts_clear(&d->facts, &item->published[HS_FOR_DEVICE]);
}

void hs_order_start_group(hs_detector *d) {
    for (uint32_t i = 0; i < d->size && d->fenced; i++)
        forget(d, &d->items[i]);
    clear_known(d, d->known);
    hs_facts_clear(&d->facts, &d->published);
    d->barrier = d->parted_warps = 0;
    memset(d->warp_bounds, 0, sizeof d->warp_bounds);
}

/* One work-item may fence and another set the flag, with a barrier between them. */
static void pool_facts(hs_detector *d) {
    bool all_fenced = true, any_fenced = false;
    for (uint32_t i = 0; i < d->size; i++) {
        join_known(d, d->known, d->items[i].known);
        all_fenced &= !d->items[i].unfenced;
        any_fenced |= d->items[i].published[HS_FOR_DEVICE] != 0;
    }
    if (all_fenced && any_fenced) { /* one fact then does for all the work-items */
        hs_facts_join(&d->facts, &d->published, d->known[HS_HEARD]);
        hs_facts_add(&d->facts, &d->published, key_of(d->group, WHOLE_GROUP), d->barrier);
    }
    for (uint32_t i = 0; i < d->size; i++) {
        hs_facts own = all_fenced ? 0 : d->items[i].published[HS_FOR_DEVICE];
        hs_facts_join(&d->facts, &d->published, own);
        if (own && !d->items[i].unfenced)
            hs_facts_add(&d->facts, &d->published, key_of(d->group, i), d->barrier);
        forget(d, &d->items[i]);
    }
}

void hs_order_barrier(hs_detector *d) {
    for (uint32_t i = 0; i < d->size; i++)
        if (d->items[i].clock >= d->barrier) d->barrier = d->items[i].clock + 1;
    if (d->barrier < d->grid_barrier) d->barrier = d->grid_barrier;
    if (d->barrier > d->latest_barrier) d->latest_barrier = d->barrier;
    for (uint32_t i = 0; i < d->size; i++) {
        d->items[i].clock = d->barrier;
        d->items[i].hold.lock = 0;
    }
    d->parted_warps = 0;
    if (d->fenced) pool_facts(d);
}

void hs_order_grid(hs_detector *d) { d->grid_barrier = d->latest_barrier; }

static void share_facts(hs_detector *d, hs_item *items, uint32_t lanes) {
    hs_item all = {0};
    for (int round = 0; round < 2; round++) {
        HS_EACH_BIT(lane, lanes) {
            hs_item *to = round ? &items[lane] : &all, *from = round ? &all : &items[lane];
            join_known(d, to->known, from->known);
            for (int scope = HS_FOR_GROUP; scope <= HS_FOR_DEVICE; scope++)
                hs_facts_join(&d->facts, &to->published[scope], from->published[scope]);
        }
    }
    forget(d, &all);
}

void hs_order_lanes(hs_detector *d, uint32_t first, uint32_t lanes) {
    hs_item *items = &d->items[first];
    uint32_t warp = first / HS_WARP;
    uint64_t clock = 0, bounds[HS_WARP] = {0}, (*rows)[HS_WARP] = &d->lane_bounds[first];
    HS_EACH_BIT(lane, lanes) {
        if (items[lane].clock >= clock) clock = items[lane].clock + 1;
    }
    HS_EACH_BIT(lane, lanes) items[lane].clock = clock;
    if (d->fenced) share_facts(d, items, lanes);
    if (lanes == UINT32_MAX) {
        d->warp_bounds[warp] = clock;
        return;
    }
    if (!(d->parted_warps >> warp & 1)) memset(rows, 0, HS_WARP * sizeof *rows);
    d->parted_warps |= 1u << warp;
    HS_EACH_BIT(lane, lanes) {
        for (int other = 0; other < HS_WARP; other++)
            if (rows[lane][other] > bounds[other]) bounds[other] = rows[lane][other];
        bounds[lane] = clock;
    }
    HS_EACH_BIT(lane, lanes) memcpy(rows[lane], bounds, sizeof bounds);
}

static void acquire(hs_detector *d, hs_item *item) {
    hs_facts_join(&d->facts, &item->known[HS_FENCED], d->known[HS_HEARD]);
    hs_facts_join(&d->facts, &item->known[HS_FENCED], item->known[HS_HEARD]);
}

void hs_order_fence(hs_detector *d, uint32_t number, uint32_t effects) {
    hs_item *item = &d->items[number];
    if (effects & HS_ACQUIRES)
        item->hold.unfenced_for &= effects & HS_WHOLE_DEVICE ? 0 : 1 << HS_FOR_DEVICE;
    if (effects & HS_ACQUIRES && effects & HS_WHOLE_DEVICE) acquire(d, item);
    if (!(effects & HS_RELEASES)) return;
    hs_facts *set = &item->published[HS_FOR_GROUP];
    uint32_t warp = number / HS_WARP;
    d->fenced = true;
    hs_facts_join(&d->facts, set, d->known[HS_HEARD]);
    hs_facts_join(&d->facts, set, item->known[HS_HEARD]);
    if (d->barrier) hs_facts_add(&d->facts, set, key_of(d->group, WHOLE_GROUP), d->barrier);
    for (uint32_t lane = 0; lane < HS_WARP; lane++) {
        uint64_t bound = d->parted_warps >> warp & 1 ? d->lane_bounds[number][lane] : 0;
        if (bound < d->warp_bounds[warp]) bound = d->warp_bounds[warp];
        if (bound > d->barrier)
            hs_facts_add(&d->facts, set, key_of(d->group, warp * HS_WARP + lane), bound);
    }
    hs_facts_add(&d->facts, set, key_of(d->group, number), ++item->clock);
    if (!(effects & HS_WHOLE_DEVICE)) return;
    hs_facts_join(&d->facts, &item->published[HS_FOR_DEVICE], *set);
    item->unfenced = false;
}

/* The words that find no room share one flag, which can hide a race but never invents one. */
static hs_flag *flag_of(hs_detector *d, const hs_access *access, bool create) {
    uintptr_t address = access->address, hash = address / 4 + (address >> 16) * 0x9e3779b1;
    hs_flag *flag = &d->other_flags;
    for (uint64_t i = 0; i < PROBES && flag == &d->other_flags; i++) {
        hs_flag *slot = &d->flags[(hash + i * 4099) & (d->flag_count - 1)];
        if (!slot->address && !create) return NULL;
        if (!slot->address) slot->address = address;
        if (slot->address == address) flag = slot;
    }
    if (flag->group != d->group) {
        flag->group = d->group;
        if (!(access->region->flags & HS_REGION_SHARED) && flag != &d->other_flags &&
            flag->published[HS_FOR_GROUP] != flag->published[HS_FOR_DEVICE])
            hs_facts_join(&d->facts, &flag->withheld, flag->published[HS_FOR_GROUP]);
        hs_facts_clear(&d->facts, &flag->published[HS_FOR_GROUP]);
        if (access->region->flags & HS_REGION_SHARED && flag != &d->other_flags)
            hs_facts_clear(&d->facts, &flag->published[HS_FOR_DEVICE]);
    }
    return flag;
}

__attribute__((noinline)) void hs_order_acquire(hs_detector *d, const hs_access *access) {
    const hs_flag *flag = flag_of(d, access, false);
    if (!flag) return;
    hs_item *item = &d->items[d->running];
    for (int scope = HS_FOR_GROUP; scope <= HS_FOR_DEVICE; scope++)
        hs_facts_join(&d->facts, &item->known[HS_HEARD], flag->published[scope]);
    hs_facts_join(&d->facts, &item->known[HS_MISSED], flag->withheld);
    /* NVIDIA's last-block reduction fences only before it takes its ticket, so that has to do. */
    if (access->event & HS_WRITE && (item->published[HS_FOR_DEVICE] || d->published))
        acquire(d, item);
}

__attribute__((noinline)) void hs_order_release(hs_detector *d, const hs_access *access) {
    const hs_item *item = &d->items[d->running];
    hs_flag *flag = flag_of(d, access, item->published[HS_FOR_GROUP] || d->published);
    if (!flag) return;
    if (!(access->event & HS_INDIVISIBLE)) hs_facts_clear(&d->facts, &flag->withheld);
    for (int scope = HS_FOR_GROUP; scope <= HS_FOR_DEVICE; scope++) {
        /* An atomic builds on the value that it finds, and a store does not. */
        if (!(access->event & HS_INDIVISIBLE) && flag != &d->other_flags)
            hs_facts_clear(&d->facts, &flag->published[scope]);
        hs_facts_join(&d->facts, &flag->published[scope], item->published[scope]);
    }
    hs_facts_join(&d->facts, &flag->published[HS_FOR_DEVICE], d->published);
}
