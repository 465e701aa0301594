// Runs a group's fibers in rounds. In each, every warp passes one warp operation, or if none waits
// in one, the group passes its barrier.
//
// So warps leave a barrier together, as on a GPU, and all have read a shared value before any has
// reduced and overwritten it. Published kernels that lack a second barrier count on that.
#pragma once
#include "fibers.hpp"

namespace hs_cpu {

constexpr unsigned all_lanes = ~0u;

// GCC vectorises a loop that reads these, and none that shifts by its counter.
static constexpr struct LaneBits {
    uint64_t of[warpSize];
} lane_bits = {{
#define HS_FOUR_BITS(first) 1u << first, 2u << first, 4u << first, 8u << first
    HS_FOUR_BITS(0), HS_FOUR_BITS(4), HS_FOUR_BITS(8), HS_FOUR_BITS(12), HS_FOUR_BITS(16),
    HS_FOUR_BITS(20), HS_FOUR_BITS(24), HS_FOUR_BITS(28)}};

// Runs each fiber of a range once. The last jumps to the row after, which is borrowed meanwhile.
HS_UNTRACED __attribute__((noinline)) static void run_range(Fiber *first, Fiber *end) {
    void *stack = HS_OF(end, stacks), *frame = HS_OF(end, frames), *resume = HS_OF(end, resumes);
    jump(end, first);
    HS_OF(end, stacks) = stack, HS_OF(end, frames) = frame, HS_OF(end, resumes) = resume;
}

// Runs the given lanes of each warp, in as few ranges as they allow.
HS_UNTRACED static inline void run_lanes(Group &g, const unsigned *lanes, unsigned warps) {
    unsigned first = 0, end = 0;
    for (unsigned warp = 0; warp < warps; warp++)
        for (uint64_t rest = lanes[warp]; rest;) {
            uint64_t carried = rest + (rest & -rest); // clears the lowest row of ones
            unsigned start = warp * warpSize + __builtin_ctzll(rest);
            if (start != end) {
                if (first != end) run_range(g.fibers + first, g.fibers + end);
                first = start;
            }
            end = warp * warpSize + __builtin_ctzll(carried);
            rest &= carried;
        }
    if (first != end) run_range(g.fibers + first, g.fibers + end);
}

typedef uint64_t __attribute__((may_alias)) FiberBits;

// Whether all wait in the same way, as they mostly do.
HS_UNTRACED HS_INLINE bool all_alike(const Fiber *warp) {
    const FiberBits *bits = (const FiberBits *)warp;
    uint64_t differences = 0;
    for (unsigned i = 0; i < warpSize; i++)
        differences |= bits[i] ^ bits[0];
    return !differences;
}

HS_UNTRACED HS_INLINE unsigned lanes_like(const Fiber *warp, Fiber model) {
    uint64_t lanes = 0, bits;
    __builtin_memcpy(&bits, &model, sizeof bits);
    for (uint64_t lane = 0; lane < warpSize; lane++)
        lanes |= uint64_t(-(((const FiberBits *)warp)[lane] == bits)) & lane_bits.of[lane];
    return lanes;
}

// Of the lanes that wait with no mask, those that are furthest behind. The others have skipped a
// branch or left a loop, and a GPU would hold them until these catch up.
HS_UNTRACED static inline unsigned hindmost(const Fiber *warp, unsigned lanes) {
    const Fiber *leader = &warp[__builtin_ctz(lanes)];
    unsigned chosen = 0;
    HS_EACH_LANE(lane, lanes) {
        const Fiber *fiber = &warp[lane];
#ifdef HS_CPU_TRACED
        const Path &path = path_of(fiber - group->fibers);
        if (path.depth == Path::capacity)
            fail_at(fiber->site, "a warp operation with no mask is nested too deeply");
        int order = compare(path, path_of(leader - group->fibers));
        if (order < 0) leader = fiber, chosen = 0;
        if (order > 0) continue;
#else
        if (fiber->site != leader->site)
            fail_at(fiber->site, "lanes have diverged at a warp operation with no mask; use its "
                                 "_sync form, or compile with GCC 12, Clang 14 or later,");
#endif
        chosen |= 1u << lane;
    }
    return chosen;
}

// Which waiting lanes go on together: a set whose mask is complete, or else some that have no mask.
// Failing both, the lanes that a mask lacks are at a barrier, and count as absent.
HS_UNTRACED static inline unsigned choose_lanes(const Fiber *warp, unsigned waiting,
                                                unsigned live) {
    unsigned maskless = 0, spinning = 0, incomplete = 0;
    bool held = false;
    while (waiting) {
        const Fiber &leader = warp[__builtin_ctz(waiting)];
        unsigned alike = lanes_like(warp, leader);
        if (leader.site == spin_site)
            spinning |= alike, held |= leader.mask == holds_its_warp;
        else if (leader.site != any_site)
            maskless |= alike;
        else if (!(leader.mask & live & ~alike))
            return alike;
        else if (!incomplete)
            incomplete = alike;
        waiting &= ~alike;
    }
    return maskless && !held ? hindmost(warp, maskless) : spinning ? spinning : incomplete;
}

// Shows the lanes what each other offered. One that takes no part gives 0, as on a GPU.
HS_UNTRACED HS_INLINE void release(Fiber *warp, unsigned active) {
    const uint64_t *offered = &HS_OF(warp, offered);
    uint64_t *values = &HS_OF(warp, values), votes = 0;
    __builtin_memcpy(values, offered, warpSize * sizeof *values);
    HS_EACH_LANE(lane, ~active) values[lane] = 0;
    for (unsigned lane = 0; lane < warpSize; lane++)
        votes |= -(values[lane] & 1) & lane_bits.of[lane];
    HS_OF(warp, meetings) = {active, unsigned(votes)};
#ifndef HS_CPU_CHECKED // which still reads the operation
    if (active == all_lanes)
        for (unsigned lane = 0; lane < warpSize; lane++)
            warp[lane] = {0, barrier_site};
    else
        HS_EACH_LANE(lane, active) warp[lane] = {0, barrier_site};
#endif
}

// Returns the lanes that have passed a warp operation, and finds those that have not returned.
HS_UNTRACED static inline unsigned pass_operation(Fiber *warp, unsigned &live) {
    bool alike = all_alike(warp);
    if (alike && warp->site == returned_site) return live = 0;
    if (alike && warp->site == barrier_site) return 0;
    unsigned active = all_lanes;
    if (!alike || warp->site != any_site) {
        live = ~lanes_like(warp, {0, returned_site});
        unsigned waiting = live & ~lanes_like(warp, {0, barrier_site});
        if (!waiting) return 0;
        active = choose_lanes(warp, waiting, live);
    }
#ifdef HS_CPU_CHECKED
    if (!pass_warp(warp, active)) {
        HS_EACH_LANE(lane, active) warp[lane] = {0, returned_site};
        return pass_operation(warp, live);
    }
#endif
    release(warp, active);
    return active;
}

// False if the check has abandoned some of its fibers.
HS_UNTRACED static inline bool run_group(Group &g, unsigned size) {
    unsigned warps = (size + warpSize - 1) / warpSize;
    unsigned live[HS_CPU_MAX_GROUP / warpSize], passed[HS_CPU_MAX_GROUP / warpSize];
    for (unsigned i = 0; i < size; i++)
        g.fibers[i] = {0, barrier_site};
    for (unsigned i = size; i < warps * warpSize; i++)
        g.fibers[i] = {0, returned_site};
    for (unsigned i = 0; i < warps; i++)
        live[i] = size - i * warpSize < warpSize ? (1u << size % warpSize) - 1 : all_lanes;
    for (unsigned unfinished = true; unfinished;) {
        g.counted = g.counting;
        g.counting = {};
        run_lanes(g, live, warps);
        for (unsigned moving = true; moving;) {
            moving = unfinished = 0;
            for (unsigned i = 0; i < warps; i++) {
                moving |= passed[i] =
                    live[i] ? pass_operation(g.fibers + i * warpSize, live[i]) : 0;
                unfinished |= live[i];
            }
            if (moving) run_lanes(g, passed, warps);
        }
        HS_IF_CHECKED(if (!pass_barrier()) return false);
    }
    return true;
}

// The work-items that no fiber has begun, if the kernel only polls.
static __thread Fiber *unclaimed, *unclaimed_end;

// Tries a group that only polls on its first fiber alone. False if that had to give way.
HS_UNTRACED static inline bool run_alone(Group &g, unsigned size) {
    unclaimed = g.fibers, unclaimed_end = g.fibers + size;
    run_range(g.fibers, g.fibers + 1);
    return g.fibers[0].site == returned_site;
}

HS_UNTRACED static inline void create_fibers(Group &g, uint3 extent, void (*main)(Fiber *)) {
    unsigned i = 0;
    for (unsigned z = 0; z < extent.z; z++)
        for (unsigned y = 0; y < extent.y; y++)
            for (unsigned x = 0; x < extent.x; x++, i++) {
                char *top = stack_top(i);
#ifdef HS_CPU_TRACED
                path_of(i).depth = 0;
                top = (char *)&path_of(i);
#endif
#ifdef __x86_64__
                top -= sizeof(void *); // as if a call had pushed its return address
#endif
                g.stacks[i] = top, g.frames[i] = nullptr, g.resumes[i] = (void *)main;
                g.indices[i] = {x, y}, g.layers[i] = z;
            }
    for (unsigned spare = 0; spare < look_ahead; spare++)
        g.stacks[i + spare] = work->stacks;
}

} // namespace hs_cpu
