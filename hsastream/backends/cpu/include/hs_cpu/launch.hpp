// Turns a kernel into the function that the device calls for a run of groups.
#pragma once
#include "polling.hpp"
#include "scheduler.hpp"
#if defined(HS_CPU_HOOKED) || defined(HS_CPU_CHECKED)
#include "hooks.hpp"
#endif

namespace hs_cpu {

template <class T> constexpr bool is_pointer(T **) { return true; }
constexpr bool is_pointer(const void *) { return false; }

// Each parameter sits at its natural alignment, as on a GPU.
template <size_t Count> struct Layout {
    hs_cpu_parameter parameters[Count + 1];
    uint32_t size, alignment;
};

template <class... Parameters> constexpr Layout<sizeof...(Parameters)> lay_out() {
    const uint32_t sizes[] = {sizeof(Parameters)..., 0}, alignments[] = {alignof(Parameters)..., 0};
    const bool pointers[] = {is_pointer((Parameters *)nullptr)..., false};
    Layout<sizeof...(Parameters)> layout = {{}, 0, 16};
    for (size_t i = 0; i < sizeof...(Parameters); i++) {
        uint32_t offset = (layout.size + alignments[i] - 1) & -alignments[i];
        layout.parameters[i] = {offset, sizes[i], pointers[i]};
        layout.size = offset + sizes[i];
        if (alignments[i] > layout.alignment) layout.alignment = alignments[i];
    }
    return layout;
}

template <size_t... Each> struct Indices {};
template <size_t Count, size_t... Each> struct CountTo : CountTo<Count - 1, Count - 1, Each...> {};
template <size_t... Each> struct CountTo<0, Each...> {
    using type = Indices<Each...>;
};

// A thread's first use of a thread-local allocates them all, and before glibc 2.40 that destroys
// vector registers behind the compiler's back. So it comes before anything is loaded.
HS_INLINE void enter_module(const hs_cpu_work *launch) {
    work = launch;
    HS_IF_CHECKED(watcher.work = nullptr, running = nullptr, detector = launch->detector);
    asm volatile("" ::: "memory");
}

HS_INLINE uint3 enter_launch(const hs_cpu_work *launch, uint64_t first) {
    running = nullptr;
    blockDim = {launch->block[0], launch->block[1], launch->block[2]};
    gridDim = {launch->groups[0], launch->groups[1], launch->groups[2]};
    if (first < gridDim.x) return {unsigned(first), 0, 0};
    uint64_t row = first / gridDim.x;
    return {unsigned(first % gridDim.x), unsigned(row % gridDim.y), unsigned(row / gridDim.y)};
}

HS_INLINE unsigned extent_of(unsigned items, unsigned index, unsigned size) {
    unsigned left = items - index * size;
    return left < size ? left : size;
}

// Enters the group `next` and moves that on. Returns its size, which is less at a partial edge.
HS_INLINE uint3 enter_group(uint3 &next) {
    blockIdx.x = next.x, blockIdx.y = next.y, blockIdx.z = next.z;
    if (++next.x == gridDim.x) {
        next.x = 0;
        if (++next.y == gridDim.y) next.y = 0, next.z++;
    }
    return {extent_of(work->items[0], blockIdx.x, blockDim.x),
            extent_of(work->items[1], blockIdx.y, blockDim.y),
            extent_of(work->items[2], blockIdx.z, blockDim.z)};
}

// As `Fibers` in symbols.py.
enum FiberUse { never, to_poll, always };

HS_UNTRACED __attribute__((noinline, unused)) static void run_fibers(const hs_cpu_work *launch,
                                                                     uint64_t first, uint64_t end,
                                                                     void (*main)(Fiber *),
                                                                     bool only_polls) {
    Group g;
    g.counting = {};
    group = &g;
#ifdef HS_CPU_TRACED
    traced_stacks = launch->stacks;
#endif
    uint3 next = enter_launch(launch, first), created = {};
    for (; first < end; first++) {
        uint3 extent = enter_group(next);
        HS_IF_CHECKED(watcher.work = nullptr);
        if (extent != created) create_fibers(g, created = extent, main);
        unsigned size = extent.x * extent.y * extent.z;
        HS_IF_CHECKED(start_group(first, size));
        if (only_polls && run_alone(g, size)) continue;
        if (!run_group(g, size)) created = {};
    }
}

template <class Pointer> struct Signature {
    static_assert(!sizeof(Pointer), "a __global__ function returns void");
};

template <class... Parameters> struct Signature<void (*)(Parameters...)> {
    using Pointer = void (*)(Parameters...);
    using Each = typename CountTo<sizeof...(Parameters)>::type;
    static constexpr uint32_t count = sizeof...(Parameters);
    static constexpr Layout<count> layout = lay_out<Parameters...>();
};
#if __cplusplus < 201703L
template <class... Parameters>
constexpr Layout<Signature<void (*)(Parameters...)>::count>
    Signature<void (*)(Parameters...)>::layout;
#endif

// Drops `noexcept` from a kernel's type.
template <class Result, class... Parameters>
auto plain_type(Result (*)(Parameters...)) -> Result (*)(Parameters...);

template <class Pointer, Pointer Function, int Fibers, class = typename Signature<Pointer>::Each>
struct Runner;

#define HS_ARGUMENTS(kernarg)                                                                      \
    *(Parameters *)(kernarg + Signature<void (*)(Parameters...)>::layout.parameters[Each].offset)...

template <class... Parameters, void (*Function)(Parameters...), size_t... Each>
struct Runner<void (*)(Parameters...), Function, never, Indices<Each...>> {
    __attribute__((flatten, noinline)) static void loop(const hs_cpu_work *launch, uint64_t first,
                                                        uint64_t end, Parameters... arguments) {
        uint3 next = enter_launch(launch, first);
        for (; first < end; first++) {
            uint3 extent = enter_group(next);
            for (unsigned z = 0; z < extent.z; z++)
                for (unsigned y = 0; y < extent.y; y++) {
                    threadIdx.y = y, threadIdx.z = z;
                    row(extent.x, arguments...);
                }
        }
    }

    // The counter is the usual `int i = blockIdx.x * blockDim.x + threadIdx.x`: only so does GCC
    // see that `i` cannot wrap and that `array[i]` is contiguous. Work-item 0 is run apart, which
    // folds `i == 0` and `i > 0` away and leaves one guard, such as `i < n`, at which to split the
    // loop.
    HS_INLINE void row(unsigned size, const Parameters &...arguments) {
        if (size > HS_CPU_MAX_GROUP) __builtin_unreachable();
        if (blockIdx.x == 0) one_by_one(1, arguments...);
        unsigned origin = blockIdx.x * blockDim.x;
        if (origin >= INT32_MAX - HS_CPU_MAX_GROUP) return one_by_one(size, arguments...);
        int start = origin, end = start + size;
        for (int i = start > 1 ? start : 1; i < end; i++) {
            threadIdx.x = i - start;
            Function(arguments...);
        }
    }

    // The hidden pointer saves compiling more inlined copies.
    HS_INLINE void one_by_one(unsigned count, const Parameters &...arguments) {
        void (*volatile function)(Parameters...) = Function;
        for (unsigned x = 0; x < count; x++) {
            threadIdx.x = x;
            function(arguments...);
        }
    }

    static void run(const hs_cpu_work *launch, uint64_t first, uint64_t end) {
        enter_module(launch);
        loop(launch, first, end, HS_ARGUMENTS(launch->kernarg));
    }
};

template <class... Parameters, void (*Function)(Parameters...), int Fibers, size_t... Each>
struct Runner<void (*)(Parameters...), Function, Fibers, Indices<Each...>> {
    // Work-items that never meet need a stack each only when one waits for another.
    //
    // No load overtakes an atomic instruction. So the index along a row is counted in a register,
    // and the cursor is only compared, which the processor predicts.
    HS_INLINE void play_unclaimed(Parameters... arguments) {
        unsigned width = extent_of(work->items[0], blockIdx.x, blockDim.x);
        while (unclaimed != unclaimed_end) {
            Fiber *next = unclaimed;
            take_index(next);
            unsigned x = threadIdx.x;
            do {
                unclaimed = ++next;
                threadIdx.x = x;
                polls = 0;
                Function(arguments...);
#ifdef HS_CPU_HOOKED // the compiler does not know that a hook lets others claim some
                asm volatile("" ::: "memory");
#endif
            } while (++x < width && unclaimed == next);
        }
    }

    // A fiber plays the same work-item in one group after another, and is then abandoned.
    __attribute__((flatten)) static void main(Fiber *fiber) {
        for (become(fiber);; suspend(running)) {
            if (Fibers == always)
                Function(HS_ARGUMENTS(work->kernarg));
            else
                play_unclaimed(HS_ARGUMENTS(work->kernarg));
            HS_IF_CHECKED(arrive(HS_RETURNED));
            leave_warp();
        }
    }

    HS_UNTRACED static void run(const hs_cpu_work *launch, uint64_t first, uint64_t end) {
        enter_module(launch);
        run_fibers(launch, first, end, main, Fibers == to_poll);
    }
};

template <class Pointer, Pointer Function, int Fibers>
constexpr hs_cpu_kernel describe(const char *name, const char *(*probe)(), uint32_t shared_size,
                                 uint32_t max_group_size, bool syncs_grid, uint32_t rpc) {
    using Type = Signature<Pointer>;
#if defined(HS_CPU_SHARED_SPAN) || defined(HS_CPU_CHECKED)
    constexpr int fibers = always; // any access may have to wait for other work-items
#else
    constexpr int fibers = Fibers;
#endif
    return {Runner<Pointer, Function, fibers>::run,
            name,
            probe,
            Type::layout.parameters,
            Type::count,
            Type::layout.size,
            Type::layout.alignment,
            shared_size,
            max_group_size,
            fibers != never,
            syncs_grid,
            rpc,
            0};
}

} // namespace hs_cpu
