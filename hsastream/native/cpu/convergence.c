/* Finds barriers and masks that count on work-items which do not come.
 *
 * A GPU does not wait for a work-item that has returned, and kernels rely on that. So one that has
 * ended is at fault only if it went round the operation: it used memory further on in the code,
 * where none of those that wait has been. */
#include "detector.h"

void hs_arrive(hs_detector *d, uint32_t item, uint32_t event, void *frame) {
    hs_access_turn_to(d, item);
    d->items[item].state = event;
    if (event == HS_RETURNED)
        d->has_returned = true;
    else
        d->items[item].place = hs_site_of(d, event, frame);
}

static uint32_t later(const hs_detector *d, uint32_t a, uint32_t b) {
    return a != b && hs_site_follows(d, b, a) ? b : a;
}

/* `front` is the furthest site of those that wait. */
static bool went_round(const hs_detector *d, const hs_item *item, uint32_t front) {
    return item->state == HS_RETURNED && !item->excused &&
           hs_site_follows(d, item->furthest, front);
}

static void add_waiting(hs_detector *d, uint32_t item) {
    const hs_item *it = &d->items[item];
    hs_add_witness(d, it->state == HS_RETURNED ? it->furthest : it->place, d->group, item);
}

static void absent(hs_detector *d, uint32_t item, uint32_t mask, uint32_t lanes) {
    hs_finding *finding = hs_find(d, HS_ABSENT, NULL, 0);
    finding->mask = mask;
    finding->lanes = lanes;
    add_waiting(d, item);
}

hs_verdict hs_pass_warp(hs_detector *d, uint32_t first, uint32_t lanes, uint32_t mask) {
    hs_item *items = &d->items[first];
    uint32_t existing = d->size - first < HS_WARP ? (1u << (d->size - first)) - 1 : UINT32_MAX;
    if (lanes & ~mask) {
        if (!hs_found(d)) absent(d, first + __builtin_ctz(lanes & ~mask), mask, lanes & ~mask);
        return HS_STOP;
    }
    uint32_t lacking = mask & existing & ~lanes, missing = 0, front = 0;
    HS_EACH_BIT(lane, lacking ? lanes : 0) {
        front = later(d, later(d, front, items[lane].place), items[lane].furthest);
    }
    HS_EACH_BIT(lane, lacking) {
        if (items[lane].state == HS_ABANDONED) {
            HS_EACH_BIT(each, lanes) items[each].state = HS_ABANDONED;
            return HS_ABANDON;
        }
        if (items[lane].state != HS_RETURNED || went_round(d, &items[lane], front))
            missing |= 1u << lane;
    }
    if (missing) {
        absent(d, first + __builtin_ctz(lanes), mask, missing);
        add_waiting(d, first + __builtin_ctz(missing));
        return HS_STOP;
    }
    HS_EACH_BIT(lane, lanes) items[lane].state = 0;
    hs_order_lanes(d, first, lanes | lacking);
    return HS_GO;
}

/* A lane outside the mask gives a value that the kernel knows not to use. */
hs_verdict hs_read_absent(hs_detector *d, uint32_t item, uint32_t lane, uint32_t mask) {
    if (!(mask >> lane & 1)) return HS_GO;
    if (!hs_found(d)) absent(d, item, mask, 1u << lane);
    return HS_STOP;
}

static bool diverges(hs_detector *d, uint32_t leader) {
    uint32_t place = d->items[leader].place, front = place;
    for (uint32_t i = leader; i < d->size && d->has_returned; i++)
        if (d->items[i].state == HS_AT_BARRIER) front = later(d, front, d->items[i].furthest);
    for (uint32_t i = 0; i < d->size; i++) {
        hs_item *item = &d->items[i];
        if (item->state == HS_AT_BARRIER ? item->place != place : went_round(d, item, front)) {
            hs_find(d, HS_DIVERGENT, NULL, 0);
            add_waiting(d, leader);
            add_waiting(d, i);
            return true;
        }
        item->excused = item->state == HS_RETURNED;
    }
    return false;
}

hs_verdict hs_pass_barrier(hs_detector *d) {
    hs_access_turn_to(d, 0);
    uint32_t leader = 0;
    while (leader < d->size && d->items[leader].state != HS_AT_BARRIER)
        leader++;
    if (leader < d->size && diverges(d, leader)) return HS_STOP;
    /* A later group may yet write the global memory that was read too soon. */
    const hs_finding *finding = &d->check->finding;
    if (finding->kind && (finding->kind != HS_UNWRITTEN ||
                          d->check->regions[finding->region].flags & HS_REGION_SHARED))
        return HS_STOP;
    if (d->has_abandoned) return HS_ABANDON;
    if (leader == d->size) return HS_GO;
    for (uint32_t i = leader; i < d->size; i++)
        if (d->items[i].state == HS_AT_BARRIER) d->items[i].state = 0;
    hs_order_barrier(d);
    return HS_GO;
}
