/* The warp functions of CUDA and HIP. This follows the prelude.
 *
 * A mask that names no lane above 31 means 32 lanes, which on a wave of 64 are the caller's half.
 * HS_WARP says what is meant there by the functions with no mask, and by warpSize, __lane_id and
 * __activemask. A source that does not fit one value is refused with HS_MISFIT, and warps.py tries
 * the next. */
#define HS_WARP_WAVE 1         /* The wave, if nothing hints at 32 lanes. */
#define HS_WARP_HALF 2         /* The half, if nothing names a lane above 31. */
#define HS_WARP_WAVE_FIRMLY 3  /* The wave, if no mask is of 32 lanes. */
#define HS_WARP_UNSIZED_WAVE 4 /* The wave, if the source does not ask for the size. */
#define HS_WARP_UNSIZED_HALF 5 /* The half, if it neither asks nor names a lane above 31. */
#define HS_MISFIT                                                                                  \
    "the size of a warp is unclear: this GPU's waves have 64 lanes, and the source mixes code "    \
    "for 32 (a mask or a ballot of 32 bits) with code for 64 (a mask, lane or width beyond 32). "  \
    "Use one kind throughout, or compile them apart"

/* In ROCm 7 warpSize is no constant, and later compilers have no macro for it. */
#if __has_builtin(__builtin_amdgcn_ballot_w32)
#define HS_WAVE_LANES 32
#undef HS_WARP
#define HS_WARP 0
#else
#define HS_WAVE_LANES 64
#ifndef HS_WARP
#define HS_WARP HS_WARP_WAVE
#endif
#endif

#define HS_WARP_IS_HALF (HS_WARP == HS_WARP_HALF || HS_WARP == HS_WARP_UNSIZED_HALF)
#define HS_WARP_IS_WAVE (HS_WARP == HS_WARP_WAVE || HS_WARP == HS_WARP_WAVE_FIRMLY)
#define HS_WARP_IS_UNSIZED (HS_WARP == HS_WARP_UNSIZED_WAVE || HS_WARP == HS_WARP_UNSIZED_HALF)
#ifndef HS_CHECK_WARPS
#define HS_CHECK_WARPS 0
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
    static_assert(Bytes == 8 || !HS_WARP_IS_WAVE, HS_MISFIT);
    typedef decltype(__builtin_choose_expr(Bytes == 8, 0ull, 0u)) bits;
};
template <class Mask> using bits = typename of_mask<sizeof(Mask)>::bits;

/* Refuses what the optimiser can prove, which includes constants in variables. */
__device__ void misfit() __attribute__((error(HS_MISFIT)));
HS_INLINE void refuse_if_known(bool wrong) {
    if (__builtin_constant_p(wrong) && wrong) misfit();
}

/* This needs the host's printf service, so the test before it must fold away in ordinary code. */
HS_INLINE void fail(const char *why, site at) {
    __assert_fail(why, at.file, at.line, "a warp function");
}

/* For what suggests a warp of 32, yet has a meaning in code for 64. */
template <bool Hinted = true> __device__ inline void hint_at_32() {
    static_assert(!Hinted || HS_WARP != HS_WARP_WAVE, HS_MISFIT);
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

/* How many lanes a mask is drawn from. That goes by its value, not by its type. */
template <class Mask> HS_INLINE int lanes(Mask mask) {
    return (unsigned long long)(bits<Mask>)mask >> 32 ? HS_WAVE_LANES : 32;
}
HS_INLINE unsigned long long own_part(unsigned long long wave, int lanes) {
    return lanes == HS_WAVE_LANES ? wave : (unsigned)(wave >> (lane() & -32));
}

#if HS_CHECK_WARPS
/* A wave runs the arms of a branch in turn, so calls in different arms cannot meet. A lane that a
 * call names and does not find may just have exited. So it is noted, and fails if it calls later.
 */
__device__ unsigned long long dispatch_id() __asm("llvm.amdgcn.dispatch.id");
/* The attributes keep the optimiser from hoisting the checks of two arms out of the branch. */
__device__ inline __attribute__((noinline, nomerge)) void check_meeting(unsigned long long named,
                                                                        site at) {
    struct absences {
        unsigned long long owner, lanes;
    };
    __shared__ volatile absences of_wave[1024 / HS_WAVE_LANES];
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    volatile absences &noted = of_wave[thread / HS_WAVE_LANES];
    /* Nothing clears shared memory, so a note carries a hash of its launch and its block. */
    unsigned long long owner = (uintptr_t)__builtin_amdgcn_dispatch_ptr();
    const unsigned long long parts[] = {dispatch_id(), blockIdx.x, blockIdx.y, blockIdx.z};
    for (unsigned long long part : parts)
        owner = owner * 0x9e3779b97f4a7c15 + part;
    if (noted.owner != owner) noted.lanes = 0, noted.owner = owner;
    if (noted.lanes >> lane() & 1)
        fail("an earlier _sync call named this lane and ran without it. On AMD GPUs, calls in "
             "different arms of a branch do not meet: move the call out of the branch, or name "
             "only the lanes that take it",
             at);
    if (unsigned long long absent = named & ~__ballot(1))
        __atomic_fetch_or(&noted.lanes, absent, __ATOMIC_RELAXED);
}
#endif

/* Every function with a mask starts here. Returns lanes(mask). */
template <class Mask> HS_INLINE int enter(Mask mask, site at) {
    unsigned long long named = (bits<Mask>)mask;
    if constexpr (sizeof(Mask) == 8 && (HS_WARP_IS_HALF || HS_WARP_IS_WAVE)) {
        refuse_if_known(HS_WARP_IS_HALF ? named >> 32 != 0 : named == 0xffffffff);
        if (HS_WARP == HS_WARP_HALF && named >> 32)
            fail("the mask names lanes above 31, but warpSize is 32 in this source", at);
        if (HS_WARP_IS_WAVE && named && !(named >> 32) && lane() >= 32)
            fail("the mask is of 32 lanes, but warpSize is 64 here: make the mask an unsigned", at);
    }
#if HS_CHECK_WARPS
    check_meeting(named << (lane() & -lanes(mask)), at);
#endif
    return lanes(mask);
}

/* NVIDIA's GPUs read only the low five bits of the operand, so a step of 32 goes nowhere. In a
 * source that asks for the wave, it is more likely the start of a reduction over 64 lanes. */
#define HS_SHUFFLE(name, reduces)                                                                  \
    template <class Mask, class T>                                                                 \
    HS_INLINE T name##_sync(Mask mask, T value, int by, int width = 0, HS_SITE) {                  \
        int group = enter(mask, at);                                                               \
        if (reduces && HS_WARP == HS_WARP_UNSIZED_WAVE && !width && group == 32 && by == 32)       \
            fail("a mask of 32 lanes cannot step by 32: pass ~0ull for the whole wave", at);       \
        return name(value, width > 32 ? by : by & (group - 1), width ? width : group);             \
    }
HS_SHUFFLE(shfl, false)
HS_SHUFFLE(shfl_up, false)
HS_SHUFFLE(shfl_down, true)
HS_SHUFFLE(shfl_xor, true)
#undef HS_SHUFFLE

template <class Mask> HS_INLINE bits<Mask> votes(Mask mask, int vote) {
    return own_part(__ballot(vote), lanes(mask)) & mask;
}
template <class Mask> HS_INLINE bits<Mask> ballot_sync(Mask mask, int vote, HS_SITE) {
    enter(mask, at);
    return votes(mask, vote);
}
template <class Mask> HS_INLINE int any_sync(Mask mask, int vote, HS_SITE) {
    return ballot_sync(mask, vote, at) != 0;
}
template <class Mask> HS_INLINE int all_sync(Mask mask, int vote, HS_SITE) {
    return ballot_sync(mask, !vote, at) == 0;
}
template <class Mask> HS_INLINE int uni_sync(Mask mask, int vote, HS_SITE) {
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
template <class Mask, class T> HS_INLINE bits<Mask> match_any_sync(Mask mask, T value, HS_SITE) {
    int group = enter(mask, at);
    return own_part(match<HS_WAVE_LANES>(value), group) & mask;
}
template <class Mask, class T>
HS_INLINE bits<Mask> match_all_sync(Mask mask, T value, int *agreed, HS_SITE) {
    bits<Mask> present = votes(mask, 1);
    *agreed = match_any_sync(mask, value, at) == present;
    return *agreed ? mask : 0;
}

template <class Mask, class T, class Op> HS_INLINE T reduce(Mask mask, T value, Op op, site at) {
    int group = enter(mask, at);
    bits<Mask> present = votes(mask, 1);
    if (__all(__builtin_popcountll(present) == group)) {
        for (int by = group / 2; by; by /= 2)
            value = op(value, shfl_xor(value, by, group));
        return value;
    }
    T total = value;
    present &= ~(1ull << lane() % group);
    /* The count is the same in every lane, so that none leaves while another still reads it. */
    for (int source = 0; source < (sizeof(Mask) == 8 ? HS_WAVE_LANES : 32); source++) {
        T other = shfl(value, source, group);
        total = present >> source & 1 ? op(total, other) : total;
    }
    return total;
}
#define HS_REDUCE(name, T, result)                                                                 \
    template <class Mask> HS_INLINE T reduce_##name##_sync(Mask mask, T value, HS_SITE) {          \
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

template <class Mask = unsigned>
HS_INLINE void syncwarp_of([[maybe_unused]] Mask mask = ~0u, [[maybe_unused]] HS_SITE) {
#if HS_CHECK_WARPS
    unsigned long long named = sizeof(Mask) == 8 ? mask : (unsigned)mask;
    check_meeting(named << (lane() & -lanes(named)), at);
#endif
    syncwarp();
}

#if HS_WARP == HS_WARP_HALF
__device__ inline unsigned activemask() { return ballot<32>(1); }
#elif HS_WARP == HS_WARP_WAVE || HS_WARP_IS_UNSIZED
__device__ unsigned long long activemask() __attribute__((unavailable(HS_MISFIT)));
#else
__device__ inline unsigned long long activemask() { return __ballot(1); }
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
#if HS_WARP == HS_WARP_HALF
static constexpr int hs_warpSize __attribute__((unused)) = 32;
__device__ inline unsigned hs_lane_id() { return hs_warp::lane() % 32; }
#elif HS_WARP_IS_UNSIZED
static constexpr int hs_warpSize __attribute__((unused, unavailable(HS_MISFIT))) = 0;
__device__ unsigned hs_lane_id() __attribute__((unavailable(HS_MISFIT)));
#endif
#if HS_WARP == HS_WARP_HALF || HS_WARP_IS_UNSIZED
#define warpSize hs_warpSize
#define __lane_id hs_lane_id
#endif

/* The functions with no mask, on 32 lanes. Scans for 32 lanes often end with a step up of 32. */
#if HS_WARP_IS_HALF
#define HS_SHUFFLE(name, most, reduces, picks)                                                     \
    template <class T>                                                                             \
    HS_INLINE auto hs_##name(T value, int by, int width = 0, hs_warp::HS_SITE) {                   \
        hs_warp::refuse_if_known(width > 32);                                                      \
        hs_warp::refuse_if_known(by > most);                                                       \
        if (reduces && by == 32 && width <= 32)                                                    \
            hs_warp::fail("a warp of 32 cannot step by 32: use warpSize for the whole wave", at);  \
        if (picks && !width && by > 32 && by < 64 && hs_warp::lane() < 32)                         \
            hs_warp::fail("a warp of 32 has no such lane: pass a width of 32 or 64", at);          \
        return hs_warp::name(value, width > 32 ? by : by & 31, width ? width : 32);                \
    }
HS_SHUFFLE(shfl, 31, false, true)
HS_SHUFFLE(shfl_up, 32, false, false)
HS_SHUFFLE(shfl_down, 31, true, false)
HS_SHUFFLE(shfl_xor, 31, true, false)
#undef HS_SHUFFLE
HS_INLINE unsigned long long hs_ballot(int vote) { return hs_warp::ballot<32>(vote); }
HS_INLINE int hs_any(int vote) { return hs_ballot(vote) != 0; }
HS_INLINE int hs_all(int vote) { return hs_ballot(!vote) == 0; }
#define __shfl hs_shfl
#define __shfl_up hs_shfl_up
#define __shfl_down hs_shfl_down
#define __shfl_xor hs_shfl_xor
#define __ballot hs_ballot
#define __any hs_any
#define __all hs_all
#endif

/* A compilation that always fails, and whose errors say how many bits of each ballot are kept. */
#ifdef HS_PROBE_BALLOTS
static_assert(false, "only a probe");
#endif
#if defined(HS_PROBE_BALLOTS) && HS_WAVE_LANES == 64
struct hs_votes {
    unsigned long long as_wide_as_a_ballot;
    template <class T, char (*)[sizeof(T) == 4] = nullptr>
    __device__ operator T() const __attribute__((unavailable("a ballot is kept in 32 bits")));
    template <class T, char (*)[sizeof(T) == 8] = nullptr, class = void>
    __device__ operator T() const __attribute__((unavailable("a ballot is kept in 64 bits")));
    __device__ explicit operator bool() const;
    __device__ hs_votes operator~() const;
    template <class T> __device__ hs_votes operator&(T) const;
    template <class T> __device__ hs_votes operator<<(T) const;
};
template <class T, char (*)[!__is_class(T)] = nullptr> __device__ hs_votes operator&(T, hs_votes);
__device__ hs_votes hs_probe_ballot(int);
#undef __ballot
#define __ballot hs_probe_ballot
/* This is overloaded, which would hide the conversion. */
#define __ffsll __popcll
#endif

#undef HS_INLINE
#undef HS_SITE
