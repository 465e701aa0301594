/* Numbers each place in the code together with its callers, so that a report can step out of our
 * headers to the user's line, and a barrier in a function is another for each call of it. */
#include "detector.h"

/* Returns the depth. A fiber's first frame has no caller. */
__attribute__((no_sanitize_address)) static inline uint32_t
walk(const hs_detector *d, const uintptr_t *frame, uint64_t *calls, uint64_t *hash) {
    hs_range stack = hs_running_stack(d, d->running);
    uint32_t depth = 0;
    for (; depth < HS_MOST_CALLS && frame[0] - stack.start < stack.size; depth++) {
        if (calls) calls[depth] = frame[1];
        *hash = (*hash ^ *hash >> 29 ^ frame[1]) * 0x9e3779b97f4a7c15;
        frame = (const uintptr_t *)frame[0];
    }
    return depth;
}

uint32_t hs_site_of(hs_detector *d, uint32_t event, void *frame) {
    uint64_t hash = (uint64_t)event << 55;
    walk(d, frame, NULL, &hash);
    uint32_t slot = hash >> (63 - HS_SITE_BITS);
    for (; d->site_table[slot]; slot = (slot + 1) % (2 * HS_SITES))
        if (d->sites[d->site_table[slot]].hash == hash) return d->site_table[slot];

    /* The last sites have no place. Each stands for all further ones of one event. */
    if (d->site_count + 1 == HS_SITES - HS_RETURNED) {
        d->sites[HS_SITES - HS_RETURNED + event].event = event;
        return HS_SITES - HS_RETURNED + event;
    }
    hs_site *site = &d->sites[d->site_table[slot] = ++d->site_count];
    site->hash = hash;
    site->event = event;
    site->depth = walk(d, frame, site->calls, &hash);
    return d->site_count;
}

/* Checked code is laid out in the order of its source. */
bool hs_site_follows(const hs_detector *d, uint32_t a, uint32_t b) {
    const hs_site *x = &d->sites[a], *y = &d->sites[b];
    if (!x->depth || x->depth == HS_MOST_CALLS || y->depth == HS_MOST_CALLS) return false;
    for (uint32_t i = x->depth, j = y->depth; i-- && j--;)
        if (x->calls[i] != y->calls[j]) return x->calls[i] > y->calls[j];
    return !b;
}
