/* Remembers who has used each byte, and finds two accesses that nothing orders.
 *
 * A word of memory has one cell. While its bytes are used together, the cell holds plain records.
 * Otherwise each record is packed: it says which bytes it is for, and whether they went to one
 * work-item or to neighbours. A word that fits neither form gets four cells from a pool, and when
 * that is empty it forgets the accesses that do not fit. */
#include "records.h"

enum { ONE_ITEM, ITEM_EACH_BYTE, ITEM_EACH_HALF, IN_POOL };
/* Global memory leaves this many cells of the pool to shared memory. */
#define KEPT_FOR_SHARED (64 << 10)

/* A clock that outgrows its bits makes the access look earlier, so it raises no false alarm. */
static hs_record record_of(const hs_detector *d, const hs_access *access) {
    uint64_t clock = d->items[d->running].clock, most = BELOW(HS_STAMP_BITS - d->id_bits);
    return (uint64_t)access->site << SITE_SHIFT | (uint64_t)(access->event & 3) << HS_STAMP_BITS |
           (clock < most ? clock : most) << d->id_bits | d->group << d->item_bits | d->running;
}

static bool reads_unwritten(const hs_access *access, hs_record other, uintptr_t at) {
    const hs_region *region = access->region;
    return event_in(other) != HS_WRITE && region->written && !region->written[at - region->address];
}

void hs_shadow_race(hs_detector *d, const hs_access *access, hs_record mine, hs_record other,
                    uintptr_t at, uint32_t cause) {
    /* A write that comes too late is a better account of an unwritten read, above all the first. */
    bool explains = d->first_unwritten && reads_unwritten(access, other, at);
    bool first = explains && d->first_unwritten - access->address < access->size;
    if (hs_found(d) && !d->suspect && !first && !(explains && hs_found(d) == HS_UNWRITTEN)) return;
    if (first) d->first_unwritten = 0;
    hs_find(d, HS_RACE, access->region, at)->cause = cause;
    bool read_first = !(event_in(other) & HS_WRITE);
    for (int i = 0; i < 2; i++) {
        hs_record record = i == read_first ? mine : other;
        hs_add_witness(d, site_in(record), group_in(d, record), item_in(d, record));
    }
}

HS_AS_KERNEL static uint64_t hash_of(const hs_access *access) {
    uint64_t hash = 0;
    for (uint64_t i = 0; i < access->size; i++)
        hash = (hash ^ hash >> 29 ^ ((const uint8_t *)access->address)[i]) * 0x9e3779b97f4a7c15;
    return hash;
}

__attribute__((noinline)) void hs_shadow_settle(hs_detector *d) {
    if (hash_of(&d->store.access) != d->store.hash)
        hs_shadow_race(d, &d->store.access, d->store.mine, d->store.other, d->store.at,
                       d->store.cause);
    d->store.access.size = 0;
}

void hs_shadow_doubt_store(hs_detector *d, const hs_access *access, hs_record mine, hs_record other,
                           uintptr_t at, uint32_t cause) {
    if (d->store.access.size) return;
    d->store.access = *access;
    d->store.mine = mine;
    d->store.other = other;
    d->store.at = at;
    d->store.cause = cause;
    d->store.hash = hash_of(access);
}

/* A plain read can find an old copy in its group's cache, until its work-item fences. */
static inline hs_knowledge needed(const hs_detector *d, const hs_access *access, hs_record other) {
    bool cached = access->event == HS_READ && event_in(other) & HS_WRITE;
    return cached && group_in(d, other) != d->group ? HS_FENCED : HS_HEARD;
}

/* Two accesses that are not ordered, of which one writes and one is plain. Two uses are let pass:
 * stores of one value, and a plain read that only prepares an atomic, as in a loop of atomicCAS. */
static void conflict(hs_detector *d, const hs_access *access, const hs_cell *cell, hs_record mine,
                     int slot, uintptr_t at) {
    hs_record other = cell->records[slot];
    /* Whoever has heard of a fence has seen its flag, as the last group has before it resets a
     * count. */
    if (event_in(mine) == HS_WRITE && follows_known_fence(d, other)) return;
    uint32_t cause = knows(d, HS_HEARD, other)    ? HS_READER_UNFENCED
                     : knows(d, HS_MISSED, other) ? HS_NARROW_FENCE
                                                  : HS_UNORDERED;
    /* A plain write beyond the first slot stored the same value as the one in it. */
    bool many_stores = cell->records[0] && !ordered(d, cell->records[0], HS_HEARD),
         follows_one = false;
    for (int i = 1; i < 3; i++) {
        if (event_in(cell->records[i]) != HS_WRITE) continue;
        many_stores = true;
        follows_one |= ordered(d, cell->records[i], HS_HEARD);
    }
    if (is_atomic(d, mine) || is_atomic(d, other)) {
        hs_record plain = is_atomic(d, mine) ? other : mine;
        if (event_in(plain) == HS_READ) {
            if (d->sites[site_in(plain)].peeks || hs_found(d)) return;
            hs_shadow_race(d, access, mine, other, at, cause);
            d->suspect = site_in(plain); /* its atomic may be about to come */
            return;
        }
    } else if (!(access->event & HS_WRITE)) {
        if (event_in(other) == HS_WRITE && (slot || follows_one)) return;
    } else if (event_in(other) & HS_WRITE || many_stores) {
        return hs_shadow_doubt_store(d, access, mine, other, at, cause);
    }
    hs_shadow_race(d, access, mine, other, at, cause);
}

/* How much it takes to order the two: nothing, a warp operation, a barrier or a fence. */
static int distance(const hs_detector *d, hs_record a, hs_record b) {
    uint64_t differing = (a ^ b) & BELOW(d->id_bits);
    return differing >> d->item_bits ? 3 : differing >= HS_WARP ? 2 : differing != 0;
}

/* Keeps the two accesses that are furthest apart, as whoever comes next is unlikely to follow both.
 * `before` has a bit for each slot whose access happens before this one. */
static inline void keep(const hs_detector *d, hs_record *records, hs_record mine, unsigned before) {
    for (int i = 1; i < 3; i++)
        if (before >> i & 1 && event_in(records[i]) == event_in(mine)) records[i] = 0;
    int slot = 2;
    if (!records[1] || !records[2])
        slot = records[1] ? 2 : 1;
    else if (before & 6)
        slot = before & 4 && !(before & 2 && event_in(records[2]) & HS_WRITE) ? 2 : 1;
    else if (event_in(records[1]) != event_in(records[2]))
        slot = event_in(records[1]) == event_in(mine) ? 1 : 2;
    else if (event_in(records[1]) == event_in(mine) &&
             distance(d, records[1], mine) < distance(d, records[1], records[2]))
        return;
    records[slot] = mine;
}

static inline void touch(hs_detector *d, const hs_access *access, hs_cell *cell, hs_record mine,
                         uintptr_t at) {
    hs_record *records = cell->records;
    unsigned before = 0, conflicts = 0, loose = 0, event = access->event;
    for (int i = 0; i < 3; i++) {
        if (!records[i]) continue;
        unsigned other = event_in(records[i]);
        if (access->region->flags & HS_REGION_SHARED && group_in(d, records[i]) != d->group)
            records[i] = 0;
        else if (ordered(d, records[i], needed(d, access, records[i])))
            before |= 1 << i;
        else if ((event | other) & HS_WRITE)
            *(event & other & HS_STRONG ? &loose : &conflicts) |= 1 << i;
    }
    if (!(access->region->flags & HS_REGION_SHARED)) {
        if (loose) hs_strong_compare(d, access, cell, mine, loose, before, at);
        if (d->items[d->running].hold.lock) hs_lock_compare(d, access, cell, mine, before, at);
    }
    HS_EACH_BIT(slot, conflicts) conflict(d, access, cell, mine, slot, at);
    if (event != HS_WRITE) return keep(d, records, mine, before);
    for (int i = 1; i < 3; i++)
        if (before >> i & 1) records[i] = 0;
    if (conflicts & 1) keep(d, records, records[0], 0);
    records[0] = mine;
}

static uint64_t item_offset(int form, int byte) { return form == ONE_ITEM ? 0 : byte / form; }

static void unpack(const hs_cell *cell, hs_cell bytes[4]) {
    for (int slot = 0; slot < 3; slot++) {
        hs_record packed = cell->records[slot];
        unsigned form = packed >> FORM_SHIFT, used = packed >> BYTES_SHIFT & 15;
        for (int byte = 0; byte < 4; byte++) {
            hs_record record = (packed & BELOW(BYTES_SHIFT)) + item_offset(form, byte);
            bytes[byte].records[slot] = !used || used >> byte & 1 ? record : 0;
        }
    }
}

/* Packs as many as it can of one slot's records, starting from that of byte `newest`. */
static bool pack(const hs_cell bytes[4], int slot, int newest, hs_record *packed) {
    unsigned present = 0, best = 0;
    for (int byte = 0; byte < 4; byte++)
        present |= (bytes[byte].records[slot] != 0) << byte;
    *packed = 0;
    if (!present) return true;
    if (!(present >> newest & 1)) newest = __builtin_ctz(present);
    for (int form = ONE_ITEM; form < IN_POOL && best != present; form++) {
        hs_record base = bytes[newest].records[slot] - item_offset(form, newest);
        uint64_t used = 0;
        for (int byte = 0; byte < 4; byte++)
            used |= (bytes[byte].records[slot] == base + item_offset(form, byte)) << byte;
        if (__builtin_popcount(used) <= __builtin_popcount(best)) continue;
        best = used;
        bool whole = form == ONE_ITEM && used == 15;
        *packed = whole ? base : base | used << BYTES_SHIFT | (uint64_t)form << FORM_SHIFT;
    }
    return best == present;
}

static void touch_bytes(hs_detector *d, const hs_access *access, hs_cell *cell, hs_record mine,
                        uintptr_t start, uintptr_t end) {
    hs_cell unpacked[4], *bytes = unpacked;
    if (cell->records[0] >> FORM_SHIFT == IN_POOL)
        bytes = d->byte_cells + cell->records[1];
    else
        unpack(cell, bytes);
    for (uintptr_t at = start; at < end; at++)
        touch(d, access, &bytes[at % 4], mine, at);
    if (bytes != unpacked) return;

    bool fits = true;
    for (int slot = 0; slot < 3; slot++)
        fits &= pack(bytes, slot, start % 4, &cell->records[slot]);
    uint64_t kept = access->region->flags & HS_REGION_SHARED ? 0 : KEPT_FOR_SHARED;
    if (fits || d->byte_cells_used + 4 + kept > d->byte_cell_count) return;
    *cell = (hs_cell){{(uint64_t)IN_POOL << FORM_SHIFT, d->byte_cells_used}};
    for (int byte = 0; byte < 4; byte++)
        d->byte_cells[d->byte_cells_used++] = bytes[byte];
}

/* A sum does not depend on what was read before it, so such a read is wanted for its own sake. */
static void note_peeks(hs_detector *d, const hs_access *access) {
    for (uint32_t i = 0; i < d->read_count && i < HS_RECENT && !(access->event & HS_ADDS); i++) {
        if (d->reads[i].address - access->address >= access->size) continue;
        d->sites[d->reads[i].site].peeks = true;
        if (d->suspect == d->reads[i].site) hs_find(d, HS_NOTHING, NULL, 0);
    }
}

__attribute__((noinline)) void hs_shadow_note(hs_detector *d, const hs_access *access) {
    if (access->event == HS_READ) {
        d->reads[d->read_count % HS_RECENT].address = access->address;
        d->reads[d->read_count++ % HS_RECENT].site = access->site;
    } else if (access->event & HS_WRITE) {
        if (access->event & HS_INDIVISIBLE) note_peeks(d, access);
        d->read_count = 0;
    }
    hs_record mine = record_of(d, access);
    if (d->items[d->running].hold.lock) hs_lock_note(d, access);
    if (access->event != HS_READ) hs_strong_note(d, access, mine);
    const hs_region *region = access->region;
    hs_cell *cell = d->cells + region->cell + (access->address / 4 - region->address / 4);
    for (uintptr_t at = access->address, end = at + access->size, next; at < end;
         at = next, cell++) {
        next = (at | 3) + 1 < end ? (at | 3) + 1 : end;
        if (next - at == 4 &&
            !((cell->records[0] | cell->records[1] | cell->records[2]) >> BYTES_SHIFT))
            touch(d, access, cell, mine, at);
        else
            touch_bytes(d, access, cell, mine, at, next);
    }
}
