// Shuffles and votes: CUDA's, which name their lanes, and HIP's, which meet those on their path.
#pragma once
#include "fibers.hpp"

namespace hs_cpu {

// Waits for the other lanes, and returns this lane's number.
HS_INLINE unsigned meet(unsigned mask, unsigned site, uint64_t value, bool vote) {
    Fiber *fiber = this_fiber();
    *fiber = {mask, site};
    HS_OF(fiber, offered) = value | vote;
    HS_IF_CHECKED(if (site != spin_site) arrive(HS_AT_WARP));
    suspend(fiber);
    return lane_of(running);
}

// What came of the last `meet`.
HS_INLINE const Group::Meeting &meeting() { return HS_OF(warp_of(running), meetings); }
HS_INLINE uint64_t offer_of(unsigned lane) { return HS_OF(warp_of(running) + lane, values); }

// The site of an operation with no mask.
HS_INLINE unsigned traced(unsigned line) {
#ifdef HS_CPU_FIRST_PASS
    hs_cpu_needs_paths();
#endif
    return line;
}

HS_INLINE unsigned ballot(unsigned mask, unsigned site, bool vote) {
    meet(mask, site, 0, vote);
    return meeting().votes;
}

template <class T> HS_INLINE uint64_t widen(T value) {
    static_assert(sizeof value <= sizeof(uint64_t), "a warp operation moves at most 8 bytes");
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    return bits;
}

// A lane that takes no part gives 0, as on a GPU.
template <class T> HS_INLINE T value_of(unsigned lane, T value) {
    HS_IF_CHECKED(if (!(meeting().active >> lane & 1)) read_absent(lane));
    uint64_t bits = offer_of(lane);
    __builtin_memcpy((void *)&value, &bits, sizeof value);
    return value;
}

template <class T, class Combine>
HS_INLINE T reduce_lanes(unsigned mask, T value, Combine combine) {
    unsigned self = meet(mask, any_site, widen(value), false);
    HS_EACH_LANE(lane, meeting().active & ~(1u << self)) {
        value = combine(value, value_of(lane, value));
    }
    return value;
}

[[noreturn]] static inline void too_wide(unsigned line) {
    fail_at(line, "a shuffle counts on 64 lanes, but a warp has 32; write it with warpSize,");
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

// `halves` tells the shuffles that add up the halves of a wave of 64, when given 32 and no narrow
// mask. NVIDIA reads only the low five bits of an operand.
#define HS_SHUFFLE(name, source, halves)                                                           \
    template <class T>                                                                             \
    HS_INLINE T name(T value, unsigned operand, int width = warpSize, HS_SITE) {                   \
        if (width > warpSize || (halves && operand == warpSize)) hs_cpu::too_wide(site);           \
        unsigned lane = hs_cpu::meet(~0u, hs_cpu::traced(site), hs_cpu::widen(value), false);      \
        unsigned from = hs_cpu::source(lane, operand, width);                                      \
        return from < warpSize ? hs_cpu::value_of(from, value) : value;                            \
    }                                                                                              \
    template <class Mask, class T>                                                                 \
    HS_INLINE T name##_sync(Mask mask, T value, unsigned operand, int width = warpSize, HS_SITE) { \
        bool wide = sizeof mask == 8 && uint64_t(mask) >> 32;                                      \
        if (width > warpSize || (halves && wide && operand == warpSize)) hs_cpu::too_wide(site);   \
        unsigned lane = hs_cpu::meet(mask, hs_cpu::any_site, hs_cpu::widen(value), false);         \
        unsigned from = hs_cpu::source(lane, operand % warpSize, width);                           \
        return from < warpSize ? hs_cpu::value_of(from, value) : value;                            \
    }

HS_SHUFFLE(__shfl, lane_at, false)
HS_SHUFFLE(__shfl_up, lane_below, false)
HS_SHUFFLE(__shfl_down, lane_above, true)
HS_SHUFFLE(__shfl_xor, lane_across, true)

HS_INLINE unsigned long long __ballot(int vote, HS_SITE) {
    return hs_cpu::ballot(~0u, hs_cpu::traced(site), vote);
}
HS_INLINE int __any(int vote, HS_SITE) { return __ballot(vote, site) != 0; }
HS_INLINE int __all(int vote, HS_SITE) { return __ballot(!vote, site) == 0; }
HS_INLINE unsigned __activemask(HS_SITE) { return __ballot(true, site); }
HS_INLINE unsigned __lane_id() { return hs_cpu::lane_of(hs_cpu::this_fiber()); }

HS_INLINE unsigned __ballot_sync(uint64_t mask, int vote) {
    return hs_cpu::ballot(mask, hs_cpu::any_site, vote);
}
HS_INLINE int __any_sync(uint64_t mask, int vote) { return __ballot_sync(mask, vote) != 0; }
HS_INLINE int __all_sync(uint64_t mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
HS_INLINE void __syncwarp(uint64_t mask = ~0u) {
#ifdef HS_CPU_FIRST_PASS
    hs_cpu::hs_cpu_syncs_warps();
#endif
    __ballot_sync(mask, false);
}

template <class T> HS_INLINE unsigned __match_any_sync(uint64_t mask, T value) {
    uint64_t mine = hs_cpu::widen(value);
    hs_cpu::meet(mask, hs_cpu::any_site, mine, false);
    unsigned alike = 0;
    HS_EACH_LANE(lane, hs_cpu::meeting().active) {
        alike |= unsigned(hs_cpu::offer_of(lane) == mine) << lane;
    }
    return alike;
}

template <class T> HS_INLINE unsigned __match_all_sync(uint64_t mask, T value, int *all_alike) {
    unsigned alike = __match_any_sync(mask, value);
    *all_alike = alike == hs_cpu::meeting().active;
    return *all_alike ? mask : 0;
}

#define HS_REDUCE_LANES(name, T, result)                                                           \
    HS_INLINE T __reduce_##name##_sync(uint64_t mask, T value) {                                   \
        return hs_cpu::reduce_lanes(mask, value, [](T a, T b) { return T(result); });              \
    }

HS_REDUCE_LANES(add, int, unsigned(a) + unsigned(b))
HS_REDUCE_LANES(min, int, a < b ? a : b)
HS_REDUCE_LANES(max, int, a > b ? a : b)
HS_REDUCE_LANES(add, unsigned, a + b)
HS_REDUCE_LANES(min, unsigned, a < b ? a : b)
HS_REDUCE_LANES(max, unsigned, a > b ? a : b)
HS_REDUCE_LANES(and, unsigned, (a & b))
HS_REDUCE_LANES(or, unsigned, a | b)
HS_REDUCE_LANES(xor, unsigned, a ^ b)
