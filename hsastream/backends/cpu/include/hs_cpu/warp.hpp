// Shuffles and votes: CUDA's, which name their lanes, and HIP's, which meet those on their line.
#pragma once
#include "fibers.hpp"

namespace hs_cpu {

// Waits for the other lanes, after which `group` has what each offered. Returns this lane's number.
HS_INLINE unsigned meet(unsigned mask, unsigned site, uint64_t value, bool vote) {
    Fiber *fiber = this_fiber();
    fiber->mask = mask;
    fiber->site = site;
    group->offered[fiber->lane] = value;
    group->offered_votes |= unsigned(vote) << fiber->lane;
    group->waiting |= 1u << fiber->lane;
    suspend(fiber);
    return running->lane;
}

HS_INLINE unsigned ballot(unsigned mask, unsigned site, bool vote) {
    meet(mask, site, 0, vote);
    return group->votes;
}

template <class T> HS_INLINE uint64_t widen(T value) {
    static_assert(sizeof value <= sizeof(uint64_t), "a warp operation moves at most 8 bytes");
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    return bits;
}

template <class T> HS_INLINE T value_of(unsigned lane, T otherwise) {
    if (group->active >> lane & 1) __builtin_memcpy(&otherwise, &group->values[lane], sizeof(T));
    return otherwise;
}

HS_INLINE unsigned lane_at(unsigned lane, unsigned source, unsigned width) {
    return (lane & -width) | (source & (width - 1));
}
HS_INLINE unsigned lane_below(unsigned lane, unsigned delta, unsigned width) {
    return delta <= (lane & (width - 1)) ? lane - delta : lane;
}
HS_INLINE unsigned lane_above(unsigned lane, unsigned delta, unsigned width) {
    return delta < width - (lane & (width - 1)) ? lane + delta : lane;
}
HS_INLINE unsigned lane_across(unsigned lane, unsigned bits, unsigned width) {
    return (lane ^ bits) < (lane & -width) + width ? lane ^ bits : lane;
}

} // namespace hs_cpu

#define HS_SITE unsigned site = __builtin_LINE()

#define HS_SHUFFLE(name, source)                                                                   \
    template <class T>                                                                             \
    HS_INLINE T name(T value, unsigned operand, int width = warpSize, HS_SITE) {                   \
        unsigned lane = hs_cpu::meet(~0u, site, hs_cpu::widen(value), false);                      \
        unsigned from = hs_cpu::source(lane, operand, width);                                      \
        return from < warpSize ? hs_cpu::value_of(from, value) : value;                            \
    }                                                                                              \
    template <class T>                                                                             \
    HS_INLINE T name##_sync(uint64_t mask, T value, unsigned operand, int width = warpSize) {      \
        unsigned lane = hs_cpu::meet(mask, hs_cpu::any_site, hs_cpu::widen(value), false);         \
        unsigned from = hs_cpu::source(lane, operand, width);                                      \
        return from < warpSize ? hs_cpu::value_of(from, value) : value;                            \
    }

HS_SHUFFLE(__shfl, lane_at)
HS_SHUFFLE(__shfl_up, lane_below)
HS_SHUFFLE(__shfl_down, lane_above)
HS_SHUFFLE(__shfl_xor, lane_across)

HS_INLINE unsigned long long __ballot(int vote, HS_SITE) { return hs_cpu::ballot(~0u, site, vote); }
HS_INLINE int __any(int vote, HS_SITE) { return hs_cpu::ballot(~0u, site, vote) != 0; }
HS_INLINE int __all(int vote, HS_SITE) { return hs_cpu::ballot(~0u, site, !vote) == 0; }
HS_INLINE unsigned __activemask(HS_SITE) { return hs_cpu::ballot(~0u, site, true); }
HS_INLINE unsigned __lane_id() { return hs_cpu::this_fiber()->lane; }

HS_INLINE unsigned __ballot_sync(uint64_t mask, int vote) {
    return hs_cpu::ballot(mask, hs_cpu::any_site, vote);
}
HS_INLINE int __any_sync(uint64_t mask, int vote) { return __ballot_sync(mask, vote) != 0; }
HS_INLINE int __all_sync(uint64_t mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
HS_INLINE void __syncwarp(uint64_t mask = ~0u) { __ballot_sync(mask, false); }

template <class T> HS_INLINE unsigned __match_any_sync(uint64_t mask, T value) {
    uint64_t mine = hs_cpu::widen(value);
    hs_cpu::meet(mask, hs_cpu::any_site, mine, false);
    unsigned alike = 0;
    HS_EACH_LANE(lane, hs_cpu::group->active) {
        alike |= unsigned(hs_cpu::group->values[lane] == mine) << lane;
    }
    return alike;
}
