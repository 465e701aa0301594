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

/* CUDA's warp functions. A wave runs in lockstep, so masks have nothing to say. These shuffles mean
 * the same to code that takes a warp for 32 lanes; the rest need a bit for each lane. */
#define HS_SHUFFLE(name)                                                                           \
    template <class T>                                                                             \
    __device__ inline T hs_##name##_sync(unsigned long long, T value, int by,                      \
                                         int width = warpSize) {                                   \
        return __##name(value, by, width);                                                         \
    }
HS_SHUFFLE(shfl_up)
HS_SHUFFLE(shfl_down)
HS_SHUFFLE(shfl_xor)
#undef HS_SHUFFLE

/* In ROCm 7 warpSize is no constant, and later compilers have no macro for it. */
#if __has_builtin(__builtin_amdgcn_ballot_w32)
#define HS_MASK_BYTES 4
#else
#define HS_MASK_BYTES 8
#endif
/* A ballot is as wide as its mask, so that its complement has no lanes beyond the mask's. */
template <size_t Bytes> struct hs_unsigned {
    typedef unsigned long long type;
};
template <> struct hs_unsigned<4> {
    typedef unsigned type;
};
template <class Mask> using hs_lanes = typename hs_unsigned<sizeof(Mask)>::type;
template <class Mask> __device__ inline hs_lanes<Mask> hs_wave_mask(Mask mask) {
    static_assert(sizeof(Mask) >= HS_MASK_BYTES,
                  "this GPU's waves have more lanes than the mask has bits: check that the code "
                  "allows for 64, and pass a 64-bit mask such as ~0ull");
    return mask;
}
#undef HS_MASK_BYTES
template <class Mask, class T>
__device__ inline T hs_shfl_sync(Mask mask, T value, int lane, int width = warpSize) {
    hs_wave_mask(mask);
    return __shfl(value, lane, width);
}
template <class Mask> __device__ inline hs_lanes<Mask> hs_ballot_sync(Mask mask, int vote) {
    return __ballot(vote) & hs_wave_mask(mask);
}
__device__ inline void hs_syncwarp(unsigned long long = 0) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
/* Macros, because later releases declare some of these names. */
#define __shfl_sync hs_shfl_sync
#define __shfl_up_sync hs_shfl_up_sync
#define __shfl_down_sync hs_shfl_down_sync
#define __shfl_xor_sync hs_shfl_xor_sync
#define __ballot_sync hs_ballot_sync
#define __any_sync(mask, vote) (hs_ballot_sync(mask, vote) != 0)
#define __all_sync(mask, vote) (hs_ballot_sync(mask, !(vote)) == 0)
#define __activemask() __ballot(1)
#define __syncwarp hs_syncwarp

/* Clang puts these among the writable variables. A section of their own tells us that kernels only
 * read them, so that their readers can overlap. */
#undef __constant__
#define HS_TEXT_(x) #x
#define HS_TEXT(x) HS_TEXT_(x)
#define __constant__ __attribute__((constant, section(".hs_constant." HS_TEXT(__COUNTER__))))
