// Work-items as fibers, for kernels that reach a barrier, a warp operation or an atomic.
//
// One thread runs a whole group, so nothing here is atomic. A fiber runs until it must wait, and
// jumps straight to the next in the group. scheduler.hpp decides where such a run starts and ends.
#pragma once
#include "paths.hpp"

namespace hs_cpu {

// The warp operation that a fiber waits in. Its address also stands for the fiber.
struct alignas(8) Fiber {
    unsigned mask, site;
};

// The site of a fiber that runs or is at a barrier, so that a barrier need not write one.
constexpr unsigned barrier_site = ~3u;
constexpr unsigned returned_site = ~2u;
// The site of a lane that seems to wait for another, and so lets all others go first.
constexpr unsigned spin_site = ~1u;
// The site of an operation that names its lanes, and so may meet them anywhere in the source.
constexpr unsigned any_site = ~0u;
// The mask of a spinning lane for which operations with no mask must still wait.
constexpr unsigned holds_its_warp = 0;

constexpr unsigned look_ahead = 6;

// The fibers' state is in columns of 8 bytes each. A switch then touches few cache lines, finds all
// at fixed distances from one register, and follows no pointer to the next fiber.
struct alignas(warpSize * sizeof(Fiber)) Group {
    // The spare rows keep the columns from sharing the low bits of their addresses.
    static constexpr unsigned rows = HS_CPU_MAX_GROUP + 72;
    Fiber fibers[rows];
    void *stacks[rows], *frames[rows], *resumes[rows];
    struct Index {
        unsigned x, y;
    } indices[rows];
    uint64_t layers[rows]; // the index in z
    // What each lane brings to its warp operation, and what it brought to the one last released.
    uint64_t offered[rows], values[rows];
    // The lanes and votes of that operation, in the row of the warp's first lane.
    struct Meeting {
        unsigned active, votes;
    } meetings[rows];
    // The barrier being reached, and the one last passed.
    struct Tally {
        int yes, no;
    } counting, counted;
};

#define HS_COLUMN(name) __builtin_offsetof(hs_cpu::Group, name)
// A fiber's element of a column.
#define HS_OF(fiber, name) (*(decltype(+hs_cpu::group->name))((char *)(fiber) + HS_COLUMN(name)))

static __thread Group *group;
static __thread Fiber *running;

HS_INLINE unsigned lane_of(const Fiber *fiber) {
    return uintptr_t(fiber) / sizeof(Fiber) % warpSize;
}
HS_INLINE Fiber *warp_of(const Fiber *fiber) {
    return (Fiber *)(uintptr_t(fiber) & -(warpSize * sizeof(Fiber)));
}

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
                 "mov %%rsp, %c2(%1)\n mov %%rbp, %c3(%1)\n mov %%rax, %c4(%1)\n"
                 "mov %c2(%0), %%rsp\n mov %c3(%0), %%rbp\n jmp *%c4(%0)\n"
                 "1:"
                 : "+D"(to), "+S"(from)
                 : "i"(HS_COLUMN(stacks)), "i"(HS_COLUMN(frames)), "i"(HS_COLUMN(resumes))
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
    asm volatile("adr x16, 1f\n mov x17, sp\n"
                 "str x17, [x1, %2]\n str x29, [x1, %3]\n str x16, [x1, %4]\n"
                 "ldr x17, [x0, %2]\n ldr x29, [x0, %3]\n ldr x16, [x0, %4]\n"
                 "mov sp, x17\n br x16\n"
                 "1: hint 36" // bti j
                 : "+r"(x0), "+r"(x1)
                 : "i"(HS_COLUMN(stacks)), "i"(HS_COLUMN(frames)), "i"(HS_COLUMN(resumes))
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

HS_UNCHECKED void leave_warp() { *running = {0, returned_site}; }

HS_UNTRACED HS_INLINE void take_index(const Fiber *row) {
    threadIdx.x = HS_OF(row, indices).x;
    threadIdx.y = HS_OF(row, indices).y;
    threadIdx.z = HS_OF(row, layers);
}

HS_UNCHECKED void become(Fiber *fiber) {
    if (!fiber) __builtin_unreachable(); // spares the later barriers this_fiber()'s test
    HS_IF_CHECKED(watcher.item = fiber - group->fibers);
    running = fiber;
    take_index(fiber);
}

// A destructor tells GCC that a value is dead, so it drops the stores that only a call would read.
// The calls to hooks are added too late to count.
template <class T> HS_INLINE void forget(T &variable) {
#if !defined(HS_CPU_TRACED) && !defined(HS_CPU_HOOKED) && !defined(HS_CPU_CHECKED)
    struct Ending {
        T value;
        __attribute__((always_inline)) ~Ending() {}
    };
    ((Ending *)&variable)->~Ending();
#endif
}

HS_UNCHECKED void suspend(Fiber *fiber) {
    // A large group's frames outgrow the first cache, so those that are due soon are fetched now.
    __builtin_prefetch(HS_OF(fiber + look_ahead, stacks));
    forget(running);
    forget(threadIdx);
    become(jump(fiber, fiber + 1));
}

#define HS_EACH_LANE(lane, lanes)                                                                  \
    for (unsigned rest_ = (lanes), lane; rest_ && (lane = __builtin_ctz(rest_), true);             \
         rest_ &= rest_ - 1)

HS_INLINE void wait_at_barrier(Fiber *fiber) {
    HS_IF_CHECKED(*fiber = {0, barrier_site}, arrive(HS_AT_BARRIER));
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
