// Work-items as fibers, for kernels that reach a barrier or a warp operation.
//
// One thread runs a whole group, so nothing here is atomic. The scheduler chains the lanes of a
// warp that can go on. Each runs until it must wait and jumps to the next, and the last jumps back.
#pragma once
#include "paths.hpp"

namespace hs_cpu {

struct alignas(64) Fiber {
    void *stack, *frame, *resume; // jump() knows these offsets
    Fiber *next;
    uint3 index;
    unsigned lane;
    unsigned mask, site; // of the warp operation that it waits in
};

// The site of an operation that names its lanes, and so may meet them anywhere in the source.
constexpr unsigned any_site = ~0u;
// The site of a lane that seems to wait for another, and so lets all others go first.
constexpr unsigned spin_site = ~1u;
// The mask of such a lane if operations with no mask must still wait for it.
constexpr unsigned holds_its_warp = 0;
constexpr unsigned look_ahead = 4;

struct Group {
    Fiber scheduler, fibers[HS_CPU_MAX_GROUP + look_ahead];
    // Of the running warp, a bit or an element for each lane.
    unsigned live, waiting, offered_votes;
    uint64_t offered[warpSize];
    // The warp operation that was last released.
    unsigned active, votes;
    uint64_t values[warpSize];
    // The barrier being reached, and the one last passed.
    struct Tally {
        int yes, no;
    } counting, counted;
};

static __thread Group *group;
static __thread Fiber *running;

} // namespace hs_cpu

#ifdef HS_CPU_CHECKED
#include "checked.hpp"
#define HS_IF_CHECKED(...) __VA_ARGS__
#else
#define HS_IF_CHECKED(...)
#endif

namespace hs_cpu {

// Every register is declared lost, so the compiler saves only the live ones, and no return address
// is left to be mispredicted. Returns `from` when it resumes. A new fiber gets `to` as its
// argument.
HS_INLINE Fiber *jump(Fiber *from, Fiber *to) {
#if defined(__x86_64__)
    asm volatile("lea 1f(%%rip), %%rax\n"
                 "mov %%rsp, (%1)\n mov %%rbp, 8(%1)\n mov %%rax, 16(%1)\n"
                 "mov (%0), %%rsp\n mov 8(%0), %%rbp\n jmp *16(%0)\n"
                 "1:"
                 : "+D"(to), "+S"(from)
                 :
                 : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
                   "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
#ifdef __AVX512F__
                   "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24",
                   "xmm25", "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31", "k0", "k1", "k2",
                   "k3", "k4", "k5", "k6", "k7",
#endif
#ifdef __APX_F__
                   "r16", "r17", "r18", "r19", "r20", "r21", "r22", "r23", "r24", "r25", "r26",
                   "r27", "r28", "r29", "r30", "r31",
#endif
                   "st", "st(1)", "st(2)", "st(3)", "st(4)", "st(5)", "st(6)", "st(7)", "cc",
                   "memory");
    return to;
#elif defined(__aarch64__)
    register Fiber *x0 asm("x0") = to;
    register Fiber *x1 asm("x1") = from;
    asm volatile("adr x16, 1f\n mov x17, sp\n stp x17, x29, [x1]\n str x16, [x1, 16]\n"
                 "ldp x17, x29, [x0]\n ldr x16, [x0, 16]\n mov sp, x17\n br x16\n"
                 "1: hint 36" // bti j
                 : "+r"(x0), "+r"(x1)
                 :
                 : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13",
                   "x14", "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24",
                   "x25", "x26", "x27", "x28", "x30", "v0", "v1", "v2", "v3", "v4", "v5", "v6",
                   "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17", "v18",
                   "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29",
                   "v30", "v31",
#ifdef __ARM_FEATURE_SVE
                   "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8", "p9", "p10", "p11", "p12",
                   "p13", "p14", "p15",
#endif
                   "cc", "memory");
    return x0;
#else
#error "the cpu backend needs x86-64 or aarch64"
#endif
}

// A kernel gets fibers if symbols.py finds a path from it to this symbol.
extern "C" void hs_cpu_needs_fibers();
// A module is traced if it uses this one.
extern "C" void hs_cpu_needs_paths();
// A kernel that reaches this one keeps its own warps in step.
extern "C" void hs_cpu_syncs_warps();

HS_INLINE Fiber *this_fiber() {
#ifdef HS_CPU_FIRST_PASS
    hs_cpu_needs_fibers();
#endif
    if (!running) fail("a barrier or warp operation behind a function pointer from another kernel");
    return running;
}

// A checked module calls these, as inlined they would be instrumented.
#ifdef HS_CPU_CHECKED
#define HS_UNCHECKED HS_UNTRACED __attribute__((noinline, unused)) static
#else
#define HS_UNCHECKED HS_INLINE
#endif

HS_UNCHECKED void leave_warp() { group->live &= ~(1u << running->lane); }

HS_UNCHECKED void become(Fiber *fiber) {
    if (!fiber) __builtin_unreachable(); // spares the later barriers this_fiber()'s test
    HS_IF_CHECKED(watcher.item = fiber - group->fibers);
    running = fiber;
    threadIdx.x = fiber->index.x;
    threadIdx.y = fiber->index.y;
    threadIdx.z = fiber->index.z;
}

HS_UNCHECKED void suspend(Fiber *fiber) {
    // A large group's frames outgrow the first cache, so those that are due soon are fetched now.
    // Fetching more than a line of each costs more than it saves.
    __builtin_prefetch(fiber[look_ahead].stack);
    become(jump(fiber, fiber->next));
}

#define HS_EACH_LANE(lane, lanes)                                                                  \
    for (unsigned rest_ = (lanes), lane; rest_ && (lane = __builtin_ctz(rest_), true);             \
         rest_ &= rest_ - 1)

struct Warp {
    Fiber *lanes;
    unsigned live, chained;
    // What its lanes offered at their first warp operation, kept while other warps reach theirs.
    unsigned waiting, offered_votes;
    uint64_t offered[warpSize];
};

HS_UNTRACED static inline void run_lanes(Group &g, Warp &warp, unsigned lanes) {
    if (lanes != warp.chained) {
        Fiber **link = &g.scheduler.next;
        HS_EACH_LANE(lane, lanes) {
            *link = &warp.lanes[lane];
            link = &warp.lanes[lane].next;
        }
        *link = &g.scheduler;
        warp.chained = lanes;
    }
    jump(&g.scheduler, &warp.lanes[__builtin_ctz(lanes)]);
}

// Of the lanes that wait with no mask, those that are furthest behind. The others have skipped a
// branch or left a loop, and a GPU would hold them until these catch up.
HS_UNTRACED static inline unsigned hindmost(const Warp &warp, unsigned lanes) {
    const Fiber *leader = &warp.lanes[__builtin_ctz(lanes)];
    unsigned chosen = 0;
    HS_EACH_LANE(lane, lanes) {
        const Fiber *fiber = &warp.lanes[lane];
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
HS_UNTRACED static inline unsigned choose_lanes(const Group &g, const Warp &warp) {
    unsigned maskless = 0, spinning = 0, incomplete = 0;
    bool held = false;
    for (unsigned left = g.waiting; left;) {
        const Fiber &leader = warp.lanes[__builtin_ctz(left)];
        unsigned alike = 0;
        HS_EACH_LANE(lane, left) {
            const Fiber &fiber = warp.lanes[lane];
            alike |= unsigned(fiber.mask == leader.mask && fiber.site == leader.site) << lane;
        }
        if (leader.site == spin_site)
            spinning |= alike, held |= leader.mask == holds_its_warp;
        else if (leader.site != any_site)
            maskless |= alike;
        else if (!(leader.mask & g.live & ~alike))
            return alike;
        else if (!incomplete)
            incomplete = alike;
        left &= ~alike;
    }
    return maskless && !held ? hindmost(warp, maskless) : spinning ? spinning : incomplete;
}

HS_UNTRACED HS_INLINE void set_aside(Group &g, Warp &warp) {
    warp.live = g.live;
    warp.waiting = g.waiting;
    if (!g.waiting) return;
    warp.offered_votes = g.offered_votes;
    __builtin_memcpy(warp.offered, g.offered, sizeof g.offered);
    g.waiting = g.offered_votes = 0;
}

// Runs a warp until each of its lanes is at a barrier or a warp operation, or has returned.
HS_UNTRACED static inline void start_warp(Group &g, Warp &warp) {
    g.live = warp.live;
    run_lanes(g, warp, warp.live);
    set_aside(g, warp);
}

// Runs a started warp until each of its lanes is at a barrier or has returned, or until some
// seem to wait for another warp.
HS_UNTRACED static inline void finish_warp(Group &g, Warp &warp) {
    g.live = warp.live;
    g.waiting = warp.waiting;
    g.offered_votes = warp.offered_votes;
    __builtin_memcpy(g.offered, warp.offered, sizeof g.offered);
    while (g.waiting) {
        g.active = choose_lanes(g, warp);
        g.votes = g.offered_votes & g.active;
        g.waiting &= ~g.active;
        g.offered_votes &= ~g.active;
        __builtin_memcpy(g.values, g.offered, sizeof g.values);
        bool spinning = warp.lanes[__builtin_ctz(g.active)].site == spin_site;
#ifdef HS_CPU_CHECKED
        if (pass_warp(warp.lanes, g.active))
            run_lanes(g, warp, g.active);
        else
            g.live &= ~g.active;
#else
        run_lanes(g, warp, g.active);
#endif
        if (spinning) break;
    }
    set_aside(g, warp);
}

// False if the check has abandoned some of its fibers.
HS_UNTRACED static inline bool run_group(Group &g, unsigned size) {
    Warp warps[HS_CPU_MAX_GROUP / warpSize];
    unsigned count = 0;
    for (unsigned first = 0; first < size; first += warpSize) {
        Warp &warp = warps[count++];
        warp.lanes = g.fibers + first;
        warp.live = size - first < 32 ? (1u << (size - first)) - 1 : ~0u;
        warp.chained = 0;
    }
    for (bool unfinished = true; unfinished;) {
        g.counted = g.counting;
        g.counting = {};
        // A GPU's warps leave a barrier together, so all have read a shared value before any has
        // reduced and overwritten it. Published kernels that lack a second barrier count on that.
        for (unsigned i = 0; i < count; i++)
            if (warps[i].live) start_warp(g, warps[i]);
        for (bool waiting = true; waiting;) {
            waiting = unfinished = false;
            for (unsigned i = 0; i < count; i++) {
                if (warps[i].live && warps[i].waiting) finish_warp(g, warps[i]);
                unfinished |= warps[i].live != 0;
                waiting |= warps[i].live && warps[i].waiting;
            }
        }
        HS_IF_CHECKED(if (!pass_barrier()) return false);
    }
    return true;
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
                g.fibers[i] = {top, nullptr, (void *)main, nullptr, {x, y, z}, i % warpSize, 0, 0};
            }
    for (unsigned spare = 0; spare < look_ahead; spare++)
        g.fibers[i + spare].stack = work->stacks;
}

HS_INLINE void wait_at_barrier(Fiber *fiber) {
    HS_IF_CHECKED(arrive(HS_AT_BARRIER));
    suspend(fiber);
}

HS_INLINE Group::Tally count_at_barrier(bool predicate) {
    Fiber *fiber = this_fiber();
    (predicate ? group->counting.yes : group->counting.no)++;
    wait_at_barrier(fiber);
    return group->counted;
}

} // namespace hs_cpu

HS_INLINE void __syncthreads() { hs_cpu::wait_at_barrier(hs_cpu::this_fiber()); }
HS_INLINE int __syncthreads_count(int predicate) { return hs_cpu::count_at_barrier(predicate).yes; }
HS_INLINE int __syncthreads_and(int predicate) { return !hs_cpu::count_at_barrier(predicate).no; }
HS_INLINE int __syncthreads_or(int predicate) { return !!hs_cpu::count_at_barrier(predicate).yes; }
