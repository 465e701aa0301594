/* Races among volatile and atomic accesses to global memory.
 *
 * Flags and locks are made of such accesses, so two that nothing orders are no fault as such. These
 * are: a scope that leaves the other group out, and a volatile store that destroys another write.
 */
#include "records.h"

static uint32_t whole_event(const hs_detector *d, hs_record record) {
    return d->sites[site_in(record)].event;
}

static bool is_volatile(uint32_t event) { return (event & ~HS_WRITE) == HS_STRONG; }

/* An update is a volatile read and then a store to the same word, with no write or order between.
 */
void hs_strong_note(hs_detector *d, const hs_access *access, hs_record mine) {
    uint64_t clock = d->items[d->running].clock;
    bool same = d->volatile_read.address == access->address && d->volatile_read.clock == clock;
    if (access->event & HS_WRITE) {
        d->volatile_read.address = 0;
        if (!same || !is_volatile(access->event)) return;
        d->sites[access->site].updates = true;
        if (d->volatile_read.other)
            hs_shadow_doubt_store(d, access, mine, d->volatile_read.other, access->address,
                                  HS_LOST_UPDATE);
    } else if (is_volatile(access->event)) {
        d->volatile_read.address = access->address;
        d->volatile_read.clock = clock;
        d->volatile_read.other = 0;
    }
}

/* Whether the word has been looked at by this work-item, or by one that it follows. */
static bool has_seen(const hs_detector *d, const hs_access *access, const hs_cell *cell,
                     unsigned before) {
    HS_EACH_BIT(slot, before) {
        hs_record record = cell->records[slot];
        if (event_in(record) == HS_STRONG || is_atomic(d, record)) return true;
    }
    return access->familiar;
}

/* Whether this volatile store can destroy `other`, an unordered write that it has not seen. */
static bool overwrites(const hs_detector *d, const hs_cell *cell, hs_record other) {
    bool fenced = d->items[d->running].published[HS_FOR_GROUP] || d->published;
    for (int slot = 1; slot < 3; slot++) { /* a word that others poll is a flag or a lock */
        uint32_t event = whole_event(d, cell->records[slot]);
        if (event == HS_STRONG || (event & HS_INDIVISIBLE && (fenced || !is_atomic(d, other))))
            return false;
    }
    /* Older code counts on lockstep within a warp. */
    return group_in(d, other) != d->group || item_in(d, other) / HS_WARP != d->running / HS_WARP;
}

void hs_strong_compare(hs_detector *d, const hs_access *access, const hs_cell *cell, hs_record mine,
                       unsigned loose, unsigned before, uintptr_t at) {
    HS_EACH_BIT(slot, loose) {
        hs_record other = cell->records[slot];
        uint32_t event = whole_event(d, other);
        if ((access->event | event) & HS_IN_GROUP && group_in(d, other) != d->group)
            return hs_shadow_race(d, access, mine, other, at, HS_NARROW_ATOMIC);
        if (!is_volatile(access->event) || !(event & HS_WRITE) || event & HS_ATOMIC_STORE) continue;
        bool may_be_flag = follows_known_fence(d, other);
        if (is_volatile(event) && !may_be_flag && knows(d, HS_MISSED, other))
            return hs_shadow_race(d, access, mine, other, at, HS_NARROW_FENCE);
        if (has_seen(d, access, cell, before)) continue;
        if (access->event & HS_WRITE) {
            if (overwrites(d, cell, other))
                hs_shadow_doubt_store(d, access, mine, other, at, HS_UNORDERED);
        } else if (!may_be_flag && d->sites[site_in(other)].updates &&
                   !d->sites[access->site].polls) {
            d->volatile_read.other = other;
        }
    }
}
