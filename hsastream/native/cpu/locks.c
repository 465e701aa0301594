/* Finds a lock in global memory that its holder does not follow with a fence.
 *
 * The order of accesses cannot show that for the holder who happens to come first. So each site
 * remembers how it last ran under a lock, for the next holder to look at. */
#include "records.h"

void hs_lock_taken(hs_detector *d, uint32_t item, uintptr_t address) {
    const hs_region *region = d->sites[d->latest_site].region;
    if (!region || region->flags & HS_REGION_SHARED ||
        !hs_within((hs_range){region->address, region->size}, address, 1))
        return;
    d->items[item].hold = (hs_hold){address, 1 << HS_FOR_GROUP | 1 << HS_FOR_DEVICE};
}

void hs_lock_note(hs_detector *d, const hs_access *access) {
    hs_hold *hold = &d->items[d->running].hold;
    if (access->address == hold->lock) {
        if (access->event & HS_WRITE) hold->lock = 0;
    } else if (!(access->event & (HS_INDIVISIBLE | HS_ATOMIC_STORE))) {
        d->sites[access->site].lock = hold->lock;
        d->sites[access->site].unfenced_for = hold->unfenced_for;
    }
}

void hs_lock_compare(hs_detector *d, const hs_access *access, const hs_cell *cell, hs_record mine,
                     unsigned before, uintptr_t at) {
    const hs_hold *hold = &d->items[d->running].hold;
    if (d->sites[access->site].lock != hold->lock) return;
    HS_EACH_BIT(slot, before) {
        hs_record other = cell->records[slot];
        const hs_site *site = &d->sites[site_in(other)];
        bool same_group = group_in(d, other) == d->group;
        if (site->lock != hold->lock || !((access->event | site->event) & HS_WRITE)) continue;
        if (clock_in(d, other) < d->grid_barrier) continue;
        if (same_group && ordered_in_group(d, other)) continue;
        if ((hold->unfenced_for | site->unfenced_for) >>
                (same_group ? HS_FOR_GROUP : HS_FOR_DEVICE) &
            1)
            hs_shadow_race(d, access, mine, other, at, HS_LOCK_UNFENCED);
    }
}
