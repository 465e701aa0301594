/* What hiprtc lacks of the C library and of CUDA. It goes before every source. */

typedef __INTPTR_TYPE__ intptr_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

/* hiprtc has malloc, but leaves new and delete undefined. Under their linker names, these give way
 * to any definition that a header or the source has. */
#define HS_OPERATOR extern "C" __device__ inline
HS_OPERATOR void *_Znwm(size_t size) { return malloc(size ? size : 1); }
HS_OPERATOR void *_Znam(size_t size) { return ::operator new(size); }
HS_OPERATOR void _ZdlPv(void *block) { free(block); }
HS_OPERATOR void _ZdaPv(void *block) { ::operator delete(block); }
HS_OPERATOR void _ZdlPvm(void *block, size_t) { ::operator delete(block); }
HS_OPERATOR void _ZdaPvm(void *block, size_t) { ::operator delete[](block); }
/* For over-aligned types. The word before the object remembers where its block starts. */
__device__ inline void *hs_new_aligned(size_t size, size_t alignment) {
    size_t room = size + alignment + sizeof(void *);
    void *block = room > size ? malloc(room) : nullptr;
    if (!block) return nullptr;
    void **object = (void **)(((uintptr_t)block + sizeof(void *) + alignment - 1) & -alignment);
    object[-1] = block;
    return object;
}
__device__ inline void hs_delete_aligned(void *object) {
    if (object) free(((void **)object)[-1]);
}
HS_OPERATOR void *_ZnwmSt11align_val_t(size_t size, size_t to) { return hs_new_aligned(size, to); }
HS_OPERATOR void *_ZnamSt11align_val_t(size_t size, size_t to) { return hs_new_aligned(size, to); }
HS_OPERATOR void _ZdlPvSt11align_val_t(void *at, size_t) { hs_delete_aligned(at); }
HS_OPERATOR void _ZdaPvSt11align_val_t(void *at, size_t) { hs_delete_aligned(at); }
HS_OPERATOR void _ZdlPvmSt11align_val_t(void *at, size_t, size_t) { hs_delete_aligned(at); }
HS_OPERATOR void _ZdaPvmSt11align_val_t(void *at, size_t, size_t) { hs_delete_aligned(at); }
#undef HS_OPERATOR
/* Placement. As templates, these give way too. */
template <class = void> __device__ inline void *operator new(size_t, void *at) noexcept {
    return at;
}
template <class = void> __device__ inline void *operator new[](size_t, void *at) noexcept {
    return at;
}

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

#undef assert
#ifdef NDEBUG
#define assert(condition) ((void)0)
#else
#define assert(condition)                                                                          \
    ((condition) ? (void)0 : __assert_fail(#condition, __FILE__, __LINE__, __PRETTY_FUNCTION__))
#endif

#define __trap() __builtin_trap()
/* A sleep of 16 takes about 1,000 cycles. */
__device__ inline void __nanosleep(unsigned nanoseconds) {
    for (unsigned slept = 0; slept <= nanoseconds / 512 && slept < 2048; slept++)
        __builtin_amdgcn_s_sleep(16);
}

/* CUDA's warp functions. With a 32-bit mask they act on 32 lanes, which on a wave of 64 are the
 * caller's half. With a 64-bit mask, as with none, they act on the wave.
 *
 * HS_WARP says what warpSize, __lane_id and __activemask speak of on a wave of 64. A source that
 * does not fit one value is refused with HS_MISFIT, and warps.py tries the next. */
#define HS_WARP_WAVE 1        /* The wave, if nothing hints at 32 lanes. */
#define HS_WARP_HALF 2        /* The half, if nothing acts on the wave. */
#define HS_WARP_WAVE_FIRMLY 3 /* The wave, if no mask has 32 bits. */
#define HS_WARP_BY_MASK 4     /* Neither, so the source may not use them. */
#define HS_MISFIT                                                                                  \
    "the size of a warp is unclear: this GPU's waves have 64 lanes, and the source uses "          \
    "warpSize, __lane_id or __activemask with both 32-bit masks and functions of the whole wave "  \
    "(those with a 64-bit mask or none). Use one kind throughout, or compile them apart"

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

namespace hs_warp {

/* A ballot is as wide as its mask, so that its complement has no lanes beyond the mask's. */
template <size_t Bytes> struct of_mask {
    static_assert(Bytes == 8 ? HS_WARP != HS_WARP_HALF
                             : HS_WARP != HS_WARP_WAVE && HS_WARP != HS_WARP_WAVE_FIRMLY,
                  HS_MISFIT);
    typedef decltype(__builtin_choose_expr(Bytes == 8, 0ull, 0u)) bits;
    static constexpr int lanes = Bytes == 8 ? HS_WAVE_LANES : 32;
};
template <class Mask> using bits = typename of_mask<sizeof(Mask)>::bits;
template <class Mask> constexpr int lanes = of_mask<sizeof(Mask)>::lanes;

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

template <class Mask, class T>
__device__ inline T shfl_sync(Mask, T value, int source, int width = lanes<Mask>) {
    return shfl(value, source, width);
}
template <class Mask, class T>
__device__ inline T shfl_up_sync(Mask, T value, int by, int width = lanes<Mask>) {
    return shfl_up(value, by, width);
}
/* No code for 32 lanes steps by 32. A reduction over the wave starts so, whatever its mask. */
#define HS_SHUFFLE(name)                                                                           \
    template <class Mask, class T> __device__ inline T name##_sync(Mask, T value, int by) {        \
        return name(value, by, by == 32 ? HS_WAVE_LANES : lanes<Mask>);                            \
    }                                                                                              \
    template <class Mask, class T>                                                                 \
    __device__ inline T name##_sync(Mask, T value, int by, int width) {                            \
        static_assert(lanes<Mask> > 0, "naming the mask's lanes checks that it fits the source");  \
        return name(value, by, width);                                                             \
    }
HS_SHUFFLE(shfl_down)
HS_SHUFFLE(shfl_xor)
#undef HS_SHUFFLE

template <class Mask> __device__ inline bits<Mask> ballot_sync(Mask mask, int vote) {
    return ballot<lanes<Mask>>(vote) & mask;
}
template <class Mask> __device__ inline int any_sync(Mask mask, int vote) {
    return ballot_sync(mask, vote) != 0;
}
template <class Mask> __device__ inline int all_sync(Mask mask, int vote) {
    return ballot_sync(mask, !vote) == 0;
}
template <class Mask> __device__ inline int uni_sync(Mask mask, int vote) {
    return all_sync(mask, vote) | !any_sync(mask, vote);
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
template <class Mask, class T> __device__ inline bits<Mask> match_any_sync(Mask mask, T value) {
    return match<lanes<Mask>>(value) & mask;
}
template <class Mask, class T>
__device__ inline bits<Mask> match_all_sync(Mask mask, T value, int *agreed) {
    bits<Mask> present = ballot_sync(mask, 1);
    *agreed = match_any_sync(mask, value) == present;
    return *agreed ? mask : 0;
}

template <class Mask, class T, class Op> __device__ inline T reduce(Mask mask, T value, Op op) {
    bits<Mask> present = ballot_sync(mask, 1);
    if (__all(__builtin_popcountll(present) == lanes<Mask>)) {
        for (int by = lanes<Mask> / 2; by; by /= 2)
            value = op(value, shfl_xor(value, by, lanes<Mask>));
        return value;
    }
    T total = value;
    present &= ~(1ull << lane() % lanes<Mask>);
    for (int source = 0; source < lanes<Mask>; source++) {
        T other = shfl(value, source, lanes<Mask>);
        total = present >> source & 1 ? op(total, other) : total;
    }
    return total;
}
#define HS_REDUCE(name, T, result)                                                                 \
    template <class Mask> __device__ inline T reduce_##name##_sync(Mask mask, T value) {           \
        return reduce(mask, value, [](T a, T b) -> T { return result; });                          \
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

/* A wave runs in lockstep, so the mask has nothing to say. */
__device__ inline void syncwarp(unsigned long long = 0) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

#if HS_WARP == HS_WARP_HALF
__device__ inline unsigned activemask() { return ballot<32>(1); }
#elif HS_WARP == HS_WARP_WAVE || HS_WARP == HS_WARP_BY_MASK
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
#define __syncwarp hs_warp::syncwarp

/* These only rename, so a source may still have a variable of its own called warpSize. */
#if HS_WARP == HS_WARP_HALF
static constexpr int hs_warpSize __attribute__((unused)) = 32;
__device__ inline unsigned hs_lane_id() { return hs_warp::lane() % 32; }
template <class... Any>
__device__ int hs_whole_wave(Any...) __attribute__((unavailable(HS_MISFIT)));
#define __shfl hs_whole_wave
#define __shfl_up hs_whole_wave
#define __shfl_down hs_whole_wave
#define __shfl_xor hs_whole_wave
#define __ballot hs_whole_wave
#define __ballot64 hs_whole_wave
#define __any hs_whole_wave
#define __all hs_whole_wave
#elif HS_WARP == HS_WARP_BY_MASK
static constexpr int hs_warpSize __attribute__((unused, unavailable(HS_MISFIT))) = 0;
__device__ unsigned hs_lane_id() __attribute__((unavailable(HS_MISFIT)));
#endif
#if HS_WARP == HS_WARP_HALF || HS_WARP == HS_WARP_BY_MASK
#define warpSize hs_warpSize
#define __lane_id hs_lane_id
#endif

/* Clang puts these among the writable variables. A section of their own tells us that kernels only
 * read them, so that their readers can overlap. */
#undef __constant__
#define HS_TEXT_(x) #x
#define HS_TEXT(x) HS_TEXT_(x)
#define __constant__ __attribute__((constant, section(".hs_constant." HS_TEXT(__COUNTER__))))
