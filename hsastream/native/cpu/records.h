/* Reads the record of an access. */
#pragma once
#include "detector.h"

enum { SITE_SHIFT = HS_STAMP_BITS + 2, BYTES_SHIFT = SITE_SHIFT + HS_SITE_BITS, FORM_SHIFT = 62 };
#define BELOW(bits) ((1ull << (bits)) - 1)

static inline uint32_t site_in(hs_record record) {
    return record >> SITE_SHIFT & BELOW(HS_SITE_BITS);
}
static inline uint32_t event_in(hs_record record) { return record >> HS_STAMP_BITS & 3; }
static inline uint32_t item_in(const hs_detector *d, hs_record record) {
    return record & BELOW(d->item_bits);
}
static inline uint64_t group_in(const hs_detector *d, hs_record record) {
    return (record & BELOW(d->id_bits)) >> d->item_bits;
}
static inline uint64_t clock_in(const hs_detector *d, hs_record record) {
    return (record & BELOW(HS_STAMP_BITS)) >> d->id_bits;
}
static inline bool is_atomic(const hs_detector *d, hs_record record) {
    return d->sites[site_in(record)].event & HS_INDIVISIBLE;
}

static inline bool knows(const hs_detector *d, hs_knowledge kind, hs_record record) {
    return d->fenced &&
           hs_order_knows(d, kind, group_in(d, record), item_in(d, record), clock_in(d, record));
}

/* Whether it is a strong access that came just after a fence which the running work-item has heard
 * of. That fence's facts do not cover it, but it may be the write that passed them on. */
static inline bool follows_known_fence(const hs_detector *d, hs_record record) {
    return event_in(record) & HS_STRONG && clock_in(d, record) &&
           knows(d, HS_HEARD, record - (1ull << d->id_bits));
}

/* For a record of the running group: whether it needs no flag to come before what runs now. */
static inline bool ordered_in_group(const hs_detector *d, hs_record record) {
    uint64_t clock = clock_in(d, record);
    uint32_t item = item_in(d, record), warp = item / HS_WARP;
    if (item == d->running || clock < d->barrier) return true;
    return warp == d->running / HS_WARP &&
           (clock < d->warp_bounds[warp] ||
            (d->parted_warps >> warp & 1 && clock < d->lane_bounds[d->running][item % HS_WARP]));
}

/* Whether it happens before what the running work-item does now. */
static inline bool ordered(const hs_detector *d, hs_record record, hs_knowledge kind) {
    return (group_in(d, record) == d->group && ordered_in_group(d, record)) ||
           clock_in(d, record) < d->grid_barrier || knows(d, kind, record);
}
