/* The warp functions of CUDA and HIP. This follows the prelude.
 *
 * On a wave of 64, CUDA's warp is the caller's half, and HIP's is the wave. With no language, a
 * warp is the half, and whatever would show that is refused. `compiler/languages.py` knows the
 * words. */
#define HS_UNCLEAR "the language is unclear: on this GPU a warp has 32 lanes in CUDA, and 64 in HIP"

/* In ROCm 7 warpSize is no constant, and later compilers have no macro for it. */
#if __has_builtin(__builtin_amdgcn_ballot_w32)
#define HS_WAVE_LANES 32
#else
#define HS_WAVE_LANES 64
#endif

#ifdef HS_WARPS_OF_hip
#define HS_WARP_LANES HS_WAVE_LANES
#else
#define HS_WARP_LANES 32
#endif

#if HS_WAVE_LANES == 32
#define HS_SHOWS_SIZE
#define HS_TOO_WIDE "a shuffle counts on 64 lanes, but this GPU's waves have 32: use warpSize"
#elif defined(HS_WARPS_OF_cuda) || defined(HS_WARPS_OF_hip)
#define HS_SHOWS_SIZE
#define HS_TOO_WIDE "this counts on 64 lanes, but CUDA's warp has 32: pass language=\"hip\""
#else
#define HS_SHOWS_SIZE __attribute__((unavailable(HS_UNCLEAR)))
#define HS_TOO_WIDE HS_UNCLEAR ". This counts on 64: pass language=\"hip\""
#endif

/* Refuses the caller's line, if the condition is a constant expression there. */
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wgcc-compat"
#define HS_REFUSE(condition, why) __attribute__((diagnose_if(condition, why, "error")))
#if HS_WARP_LANES == 64
#define HS_MASK_FITS                                                                               \
    HS_REFUSE(sizeof(Mask) < 8, "HIP's masks have 64 bits: write ~0ull, or pass "                  \
                                "language=\"cuda\"")
#else
#define HS_MASK_FITS HS_REFUSE(hs_warp::names_other_warp(mask), HS_TOO_WIDE)
#endif
#define HS_INLINE __device__ inline __attribute__((always_inline))
#define HS_SITE site at = {__builtin_FILE(), __builtin_LINE()}

namespace hs_warp {

struct site {
    const char *file;
    unsigned line;
};

/* A ballot is as wide as its mask, so that its complement has no lanes beyond the mask's. */
template <size_t Bytes> struct of_mask {
    typedef decltype(__builtin_choose_expr(Bytes == 8, 0ull, 0u)) bits;
};
template <class Mask> using bits = typename of_mask<sizeof(Mask)>::bits;

template <class Mask> __device__ constexpr bool is_wide(Mask mask) {
    return (unsigned long long)(bits<Mask>)mask >> 32;
}
template <class Mask> __device__ constexpr bool names_other_warp(Mask mask) {
    return HS_WARP_LANES < HS_WAVE_LANES && is_wide(mask);
}

/* This needs the host's printf service, so the test before it must fold away in ordinary code.
 * A loop would not be unrolled for that, if the optimiser saw that this never returns. */
__device__ inline __attribute__((noinline, optnone)) void fail(const char *why, site at) {
    __assert_fail(why, at.file, at.line, "a warp function");
}

__device__ inline unsigned lane() { return __lane_id(); }

/* The votes of the caller's group of `Lanes`, from bit 0. */
template <int Lanes> __device__ inline unsigned long long ballot(int vote) {
    unsigned long long votes = __ballot(vote);
    if (Lanes == HS_WAVE_LANES) return votes;
    return votes >> (lane() & -Lanes) & ~0ull >> (64 - Lanes);
}

/* HIP shuffles numbers. A struct goes a word at a time. */
template <class T, class Move> __device__ inline auto shuffle(T value, Move move) {
    if constexpr (__is_class(T) && !__is_empty(T)) {
        int words[(sizeof(T) + 3) / 4] = {};
        __builtin_memcpy(words, &value, sizeof(T));
        for (int &word : words)
            word = move(word);
        __builtin_memcpy((void *)&value, words, sizeof(T));
        return value;
    } else {
        return move(value);
    }
}
#define HS_SHUFFLE(name)                                                                           \
    template <class T> __device__ inline auto name(T value, int by, int width) {                   \
        return shuffle(value, [=](auto part) { return __##name(part, by, width); });               \
    }
HS_SHUFFLE(shfl)
HS_SHUFFLE(shfl_up)
HS_SHUFFLE(shfl_down)
HS_SHUFFLE(shfl_xor)
#undef HS_SHUFFLE

#if defined(HS_CHECK_WARPS) && !HS_CHECK_WARPS
HS_INLINE void meet(unsigned long long, site) {}
#else
/* A wave runs the arms of a branch in turn, so calls in different arms cannot meet. A lane that a
 * call names and does not find may just have exited. So it is noted, and fails if it later makes
 * a call that names a lane which went on without it. */
__device__ unsigned long long dispatch_id() __asm("llvm.amdgcn.dispatch.id");
struct absences {
    unsigned long long owner;
    of_mask<HS_WAVE_LANES / 8>::bits lanes, callers; /* who was missed, and by whom */
};
HS_INLINE volatile absences &notes() {
    __shared__ volatile absences of_wave[1024 / HS_WAVE_LANES];
    /* From the packet, as `blockDim` here would give the kernel every hidden argument. */
    const unsigned short *size = (const unsigned short *)__builtin_amdgcn_dispatch_ptr() + 2;
    unsigned thread = (threadIdx.z * size[1] + threadIdx.y) * size[0] + threadIdx.x;
    return of_wave[thread / HS_WAVE_LANES];
}
__device__ inline __attribute__((noinline, nomerge)) void
note(unsigned long long named, unsigned long long absent, [[maybe_unused]] site at) {
    volatile absences &noted = notes();
    /* Nothing clears shared memory, so a note carries a hash of its launch and its block. A new
     * queue may repeat the packets' addresses and ids of an old one, but not those of its
     * arguments.
     */
    const unsigned long long *packet = (const unsigned long long *)__builtin_amdgcn_dispatch_ptr();
    unsigned long long owner = (uintptr_t)packet, arguments = packet[5];
    const unsigned long long parts[] = {arguments, dispatch_id(), blockIdx.x, blockIdx.y,
                                        blockIdx.z};
    for (unsigned long long part : parts)
        owner = owner * 0x9e3779b97f4a7c15 + part;
    if (noted.owner != owner) noted.lanes = 0, noted.callers = 0, noted.owner = owner;
    if (noted.lanes >> lane() & 1 && noted.callers & named) {
#ifdef HS_CHECK_WARPS
        fail("an earlier _sync call named this lane and ran without it. On AMD GPUs, calls in "
             "different arms of a branch do not meet: move the call out of the branch, or name "
             "only the lanes that take it",
             at);
#endif
        __builtin_trap();
    }
    __atomic_fetch_or(&noted.lanes, absent, __ATOMIC_RELAXED);
    __atomic_fetch_or(&noted.callers, absent ? 1ull << lane() : 0, __ATOMIC_RELAXED);
}

/* `named` has a bit for each lane of the wave. A call that has them all may still be too late for
 * one that ran without some. What another block left in the note is cleared at the first call. */
HS_INLINE void meet(unsigned long long named, site at) {
#ifndef HS_CHECK_WARPS
    at = {}; /* so that the module holds no names of files */
#endif
    unsigned long long present;
    /* Or the optimiser could hoist the tests of two arms out of their branch. */
    [[clang::nomerge]] present = __builtin_amdgcn_uicmp(1, 0, 33 /* not equal */);
    unsigned long long absent = named & ~present;
    if (__builtin_expect((absent | notes().lanes) != 0, 0)) note(named, absent, at);
}
#endif

/* Every function with a mask starts here. */
template <class Mask> HS_INLINE void enter(Mask mask, site at) {
    unsigned long long named = (bits<Mask>)mask & ~0ull >> (64 - HS_WARP_LANES);
    if (names_other_warp(mask)) fail(HS_TOO_WIDE, at);
    if (HS_WARP_LANES == 64 && named == 0xffffffff && lane() >= 32)
        fail("the mask is of 32 lanes, but HIP's warp has 64: pass language=\"cuda\"", at);
    meet(named << (lane() & -HS_WARP_LANES), at);
}

/* NVIDIA's GPUs read only the low five bits of the operand, so a step of 32 goes nowhere. But with
 * a mask of 64 lanes, or with none, it is the start of a reduction over a wave. */
#define HS_SHUFFLE(name, reduces)                                                                  \
    template <class T>                                                                             \
    HS_INLINE auto name##_in_warp(T value, int by, int width, bool wide, site at) {                \
        if (HS_WARP_LANES == 32 && (width > 32 || (reduces && wide && by & 32)))                   \
            fail(HS_TOO_WIDE, at);                                                                 \
        return name(value, by & (HS_WARP_LANES - 1), width);                                       \
    }                                                                                              \
    template <class Mask, class T>                                                                 \
    HS_INLINE T name##_sync(Mask mask, T value, int by, int width = HS_WARP_LANES, HS_SITE)        \
        HS_MASK_FITS {                                                                             \
        enter(mask, at);                                                                           \
        return name##_in_warp(value, by, width, is_wide(mask), at);                                \
    }
HS_SHUFFLE(shfl, false)
HS_SHUFFLE(shfl_up, false)
HS_SHUFFLE(shfl_down, true)
HS_SHUFFLE(shfl_xor, true)
#undef HS_SHUFFLE

template <class Mask> HS_INLINE bits<Mask> votes(Mask mask, int vote) {
    return ballot<HS_WARP_LANES>(vote) & mask;
}
template <class Mask> HS_INLINE bits<Mask> ballot_sync(Mask mask, int vote, HS_SITE) HS_MASK_FITS {
    enter(mask, at);
    return votes(mask, vote);
}
template <class Mask> HS_INLINE int any_sync(Mask mask, int vote, HS_SITE) HS_MASK_FITS {
    return ballot_sync(mask, vote, at) != 0;
}
template <class Mask> HS_INLINE int all_sync(Mask mask, int vote, HS_SITE) HS_MASK_FITS {
    return ballot_sync(mask, !vote, at) == 0;
}
template <class Mask> HS_INLINE int uni_sync(Mask mask, int vote, HS_SITE) HS_MASK_FITS {
    return all_sync(mask, vote, at) | !votes(mask, vote);
}

/* The running lanes of the caller's group that hold the same bits. Each turn settles one value, and
 * the whole wave takes the same turns. */
template <int Lanes, class T> __device__ inline unsigned long long match(T value) {
    static_assert(sizeof(T) <= 8, "a match compares at most 8 bytes");
    unsigned long long mine = 0, found = 0;
    __builtin_memcpy(&mine, &value, sizeof(T));
    for (unsigned long long left = __ballot(1); left;) {
        bool same = mine == __shfl(mine, __builtin_ctzll(left), HS_WAVE_LANES);
        unsigned long long alike = __ballot(same);
        found = same ? alike : found;
        left &= ~alike;
    }
    return found >> (lane() & -Lanes) & ~0ull >> (64 - Lanes);
}
template <class Mask, class T>
HS_INLINE bits<Mask> match_any_sync(Mask mask, T value, HS_SITE) HS_MASK_FITS {
    enter(mask, at);
    return match<HS_WARP_LANES>(value) & mask;
}
template <class Mask, class T>
HS_INLINE bits<Mask> match_all_sync(Mask mask, T value, int *agreed, HS_SITE) HS_MASK_FITS {
    bits<Mask> present = votes(mask, 1);
    *agreed = match_any_sync(mask, value, at) == present;
    return *agreed ? mask : 0;
}

template <class Mask, class T, class Op> HS_INLINE T reduce(Mask mask, T value, Op op, site at) {
    constexpr int group = HS_WARP_LANES;
    enter(mask, at);
    bits<Mask> present = votes(mask, 1);
    if (__all(__builtin_popcountll(present) == group)) {
        for (int by = group / 2; by; by /= 2)
            value = op(value, shfl_xor(value, by, group));
        return value;
    }
    T total = value;
    present &= ~(1ull << lane() % group);
    /* The count is the same in every lane, so that none leaves while another still reads it. */
    for (int source = 0; source < group; source++) {
        T other = shfl(value, source, group);
        total = present >> source & 1 ? op(total, other) : total;
    }
    return total;
}
#define HS_REDUCE(name, T, result)                                                                 \
    template <class Mask>                                                                          \
    HS_INLINE T reduce_##name##_sync(Mask mask, T value, HS_SITE) HS_MASK_FITS {                   \
        return reduce(mask, value, [](T a, T b) -> T { return result; }, at);                      \
    }
HS_REDUCE(add, int, (unsigned)a + b)
HS_REDUCE(add, unsigned, a + b)
HS_REDUCE(min, int, a < b ? a : b)
HS_REDUCE(min, unsigned, a < b ? a : b)
HS_REDUCE(max, int, a < b ? b : a)
HS_REDUCE(max, unsigned, a < b ? b : a)
HS_REDUCE(and, unsigned, (a & b))
HS_REDUCE(or, unsigned, a | b)
HS_REDUCE(xor, unsigned, a ^ b)
#undef HS_REDUCE

/* A wave runs in lockstep, so there is nothing to wait for. */
__device__ inline void syncwarp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <class Mask> HS_INLINE void syncwarp_of(Mask mask, HS_SITE) HS_MASK_FITS {
    enter(mask, at);
    syncwarp();
}
HS_INLINE void syncwarp_of(HS_SITE) { syncwarp_of(~0ull >> (64 - HS_WARP_LANES), at); }

/* HIP's has 64 bits on any wave. */
#ifdef HS_WARPS_OF_hip
__device__ inline unsigned long long activemask() { return __ballot(1); }
#else
HS_SHOWS_SIZE __device__ inline unsigned activemask() { return ballot<32>(1); }
#endif

} // namespace hs_warp

/* Macros, because later releases declare some of these names. */
#define __shfl_sync hs_warp::shfl_sync
#define __shfl_up_sync hs_warp::shfl_up_sync
#define __shfl_down_sync hs_warp::shfl_down_sync
#define __shfl_xor_sync hs_warp::shfl_xor_sync
#define __ballot_sync hs_warp::ballot_sync
#define __any_sync hs_warp::any_sync
#define __all_sync hs_warp::all_sync
#define __uni_sync hs_warp::uni_sync
#define __match_any_sync hs_warp::match_any_sync
#define __match_all_sync hs_warp::match_all_sync
#define __reduce_add_sync hs_warp::reduce_add_sync
#define __reduce_min_sync hs_warp::reduce_min_sync
#define __reduce_max_sync hs_warp::reduce_max_sync
#define __reduce_and_sync hs_warp::reduce_and_sync
#define __reduce_or_sync hs_warp::reduce_or_sync
#define __reduce_xor_sync hs_warp::reduce_xor_sync
#define __activemask hs_warp::activemask
#define __syncwarp hs_warp::syncwarp_of

/* These only rename, so a source may still have a variable of its own called warpSize. */
HS_SHOWS_SIZE static constexpr int hs_warpSize __attribute__((unused)) = HS_WARP_LANES;
HS_SHOWS_SIZE __device__ inline unsigned hs_lane_id() { return hs_warp::lane() % HS_WARP_LANES; }
#define warpSize hs_warpSize
#define __lane_id hs_lane_id

/* The functions with no mask. Scans for 32 lanes often end with a step up of 32, and a lane's
 * number may wrap. */
#define HS_SHUFFLE(name, picks)                                                                    \
    template <class T>                                                                             \
    HS_INLINE auto hs_##name(T value, int by, int width, hs_warp::HS_SITE)                         \
        HS_REFUSE(HS_WARP_LANES < HS_WAVE_LANES && width > 32, HS_TOO_WIDE) {                      \
        return hs_warp::name##_in_warp(value, by, width, true, at);                                \
    }                                                                                              \
    template <class T> HS_SHOWS_SIZE HS_INLINE auto hs_##name(T value, int by, hs_warp::HS_SITE) { \
        bool beyond = by > 32 - __builtin_constant_p(by) && by < 64 && hs_warp::lane() < 32;       \
        if (picks && HS_WARP_LANES == 32 && beyond) hs_warp::fail(HS_TOO_WIDE, at);                \
        return hs_warp::name##_in_warp(value, by, HS_WARP_LANES, true, at);                        \
    }
HS_SHUFFLE(shfl, true)
HS_SHUFFLE(shfl_up, false)
HS_SHUFFLE(shfl_down, false)
HS_SHUFFLE(shfl_xor, false)
#undef HS_SHUFFLE
HS_SHOWS_SIZE HS_INLINE unsigned long long hs_ballot(int vote) {
    return hs_warp::ballot<HS_WARP_LANES>(vote);
}
HS_SHOWS_SIZE HS_INLINE int hs_any(int vote) { return hs_warp::ballot<HS_WARP_LANES>(vote) != 0; }
HS_SHOWS_SIZE HS_INLINE int hs_all(int vote) { return hs_warp::ballot<HS_WARP_LANES>(!vote) == 0; }
#define __shfl hs_shfl
#define __shfl_up hs_shfl_up
#define __shfl_down hs_shfl_down
#define __shfl_xor hs_shfl_xor
#define __ballot hs_ballot
#define __any hs_any
#define __all hs_all

#pragma clang diagnostic pop
#undef HS_INLINE
#undef HS_SITE
