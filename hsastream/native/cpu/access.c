/* Checks one access by itself, and hands it to shadow.c to be compared with the others. */
#include "core/ring.h"
#include "detector.h"
#include <string.h>

/* A look through a volatile or an atomic counts for this many plain ones. */
#define STRONG_LOOK 256
/* A work-item waits if it has looked so often, and the whole group has looked so often, in vain. */
#define OWN_LOOKS 64
#define IDLE_LOOKS (4096 * STRONG_LOOK)
/* A cooperative group lets the next one run after so many of its work-items have waited. */
#define YIELDS_IN_A_TURN 1024
#define STUCK_NANOSECONDS 3000000000
/* After a race the group runs on for so many accesses, as a divergent barrier may be the cause. */
#define GRACE_ACCESSES (1 << 22)

void hs_access_turn_to(hs_detector *d, uint32_t item) {
    if (d->store.access.size) hs_shadow_settle(d);
    d->running = item;
    d->read_count = d->volatile_read.address = 0;
    d->misaligned.size = 0;
}

void hs_access_changed(hs_detector *d) { d->idle = d->idle_since = d->items[d->running].looks = 0; }

void hs_access_narrow(hs_detector *d, uint32_t item, bool starts) {
    d->items[item].narrow = starts;
}

/* It is a fault only if memory is then used there. */
void hs_access_misaligned(hs_detector *d, uint32_t item, uintptr_t address, uint32_t alignment) {
    if (item != d->running) hs_access_turn_to(d, item);
    if (!hs_within(hs_running_stack(d, item), address, 1))
        d->misaligned = (hs_range){address, alignment};
}

static bool covers(const hs_region *region, const hs_access *access) {
    return hs_within((hs_range){region->address, region->size}, access->address, access->size);
}

static bool allows(const hs_region *region, const hs_access *access) {
    return !(access->event & HS_WRITE) || region->flags & HS_REGION_WRITABLE;
}

/* One that allows the access if there is any, as a buffer can be given twice. */
static hs_region *find_region(const hs_detector *d, const hs_access *access) {
    hs_region *found = NULL;
    for (uint32_t i = 0; i < d->check->region_count; i++) {
        hs_region *region = &d->check->regions[i];
        if (!covers(region, access)) continue;
        if (allows(region, access)) return region;
        if (!found) found = region;
    }
    return found;
}

/* An earlier finding stands, since this one may only follow from it. */
static bool report(hs_detector *d, uint32_t kind, const hs_access *access) {
    if (hs_found(d) && !d->suspect) return false;
    hs_find(d, kind, access->region, access->address);
    hs_add_witness(d, access->site, d->group, d->running);
    return true;
}

/* Whether no byte has been written. Fewer would blame a struct's padding, or a vector's unused
 * part. The poison must be there too, as the C library writes unseen, in sincos for one. */
HS_AS_KERNEL static bool unwritten(const hs_access *access, const uint8_t *written) {
    for (uint64_t i = 0; i < access->size; i++)
        if (written[i] || ((const uint8_t *)access->address)[i] != HS_POISON) return false;
    return true;
}

static bool is_familiar(const hs_item *item, uintptr_t address, uint32_t event) {
    bool found = item->watched[0] == address;
    for (int i = 1; i < HS_RECENT && event & HS_STRONG; i++)
        found |= item->watched[i] == address;
    return found;
}

/* Whether the work-item keeps looking at the same memory, which nothing changes. */
static bool waits(hs_detector *d, hs_item *item, const hs_access *access) {
    bool strong = access->event & HS_STRONG;
    if (!access->familiar) {
        if (strong)
            memmove(item->watched + 2, item->watched + 1, (HS_RECENT - 2) * sizeof(uintptr_t));
        item->watched[strong] = access->address;
        return false;
    }
    d->idle += strong ? STRONG_LOOK : 1;
    if (item->looks) d->sites[access->site].polls = true;
    if (item->looks < OWN_LOOKS) item->looks++;
    return item->looks == OWN_LOOKS && d->idle > IDLE_LOOKS;
}

/* Unless they are cooperative, groups run one after another, so none can wait for a later one. The
 * host can end any wait. */
static bool stuck(hs_detector *d) {
    if (hs_found(d)) return d->idle > 8 * IDLE_LOOKS;
    if (d->check->may_wait || d->work->member || d->group + 1 == d->groups) return false;
    uint64_t now = hs_nanoseconds();
    if (!d->idle_since) d->idle_since = now;
    return now - d->idle_since > STUCK_NANOSECONDS;
}

static hs_verdict check_watched(hs_detector *d, const hs_access *access) {
    hs_item *item = &d->items[d->running];
    const hs_region *region = access->region;
    bool writes = access->event & HS_WRITE, reads = !writes || access->event & HS_INDIVISIBLE;
    if (!reads) {
        hs_access_changed(d);
    } else if (item->yielded) {
        item->yielded = false;
    } else if (!(region->flags & HS_REGION_FIXED) && waits(d, item, access)) {
        if (stuck(d)) return report(d, HS_STUCK, access), HS_STOP;
        item->yielded = true;
        if (d->work->member && ++d->yields % YIELDS_IN_A_TURN == 0)
            d->work->give_way(d->work, NULL);
        return HS_YIELD;
    }
    hs_site *site = &d->sites[access->site];
    if (site->compared != item->furthest + 1u) {
        site->compared = item->furthest + 1u;
        site->follows = hs_site_follows(d, access->site, item->furthest);
    }
    if (site->follows) item->furthest = access->site;

    bool flag = d->fenced && access->event & HS_STRONG;
    if (flag && reads) hs_order_acquire(d, access);
    if (!(region->flags & HS_REGION_FIXED)) hs_shadow_note(d, access);
    if (flag && writes) hs_order_release(d, access);
    if (!(region->flags & (HS_REGION_SHARED | HS_REGION_FIXED))) item->unfenced = true;

    if (region->written) {
        uint8_t *written = region->written + (access->address - region->address);
        if (reads && unwritten(access, written)) {
            /* If another work-item comes to write it, then this was a race. */
            if (report(d, HS_UNWRITTEN, access)) d->first_unwritten = access->address;
            item->state = HS_ABANDONED;
            d->has_abandoned = true;
            return HS_ABANDON;
        }
        for (uint64_t i = 0; writes && i < access->size; i++)
            written[i] = 1;
    }
    return hs_found(d) == HS_RACE && ++d->grace > GRACE_ACCESSES ? HS_STOP : HS_GO;
}

__attribute__((flatten)) hs_verdict hs_access_check(hs_detector *d, uint32_t item,
                                                    uintptr_t address, uint64_t size,
                                                    uint32_t event, void *frame) {
    if (address == (uintptr_t)d->work->in_rpc) return d->volatile_read.address = 0, HS_GO;
    if (hs_within(hs_running_stack(d, item), address, size) || hs_within(d->own, address, size) ||
        hs_within(d->thread_stack, address, size) || hs_within(d->kernarg, address, size) || !size)
        return HS_GO;
    if (item != d->running) hs_access_turn_to(d, item);
    if (event & HS_WRITE && d->store.access.size) hs_shadow_settle(d);

    if (event & HS_INDIVISIBLE && d->items[item].narrow) event |= HS_IN_GROUP;
    hs_access access = {address, size,
                        event,   hs_site_of(d, event, frame),
                        NULL,    is_familiar(&d->items[item], address, event)};
    hs_site *site = &d->sites[d->latest_site = access.site];
    site->size = size;
    access.region = site->region;
    if (!access.region || !covers(access.region, &access) || !allows(access.region, &access)) {
        hs_region *region = find_region(d, &access);
        if (!region && hs_heap_holds(address, size)) return HS_GO;
        if (!region) return report(d, HS_OUTSIDE, &access), HS_STOP;
        site->region = access.region = region;
        if (!allows(region, &access)) return report(d, HS_READ_ONLY, &access), HS_STOP;
    }
    if (access.region->flags & HS_REGION_UNWATCHED) return HS_GO;

    if (event & HS_INDIVISIBLE && address & (size - 1)) d->misaligned = (hs_range){address, size};
    if (hs_within(d->misaligned, address, 1)) {
        if (report(d, HS_MISALIGNED, &access)) {
            d->check->finding.address = d->misaligned.start;
            d->check->finding.alignment = d->misaligned.size;
        }
        return HS_STOP;
    }
    return check_watched(d, &access);
}
