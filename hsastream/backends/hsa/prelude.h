/* What hiprtc lacks of the C library and of CUDA. It goes before every source. */

typedef __INTPTR_TYPE__ intptr_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

/* This release has malloc, but leaves these undefined. In one that has them they would clash. */
#if HIP_VERSION_MAJOR == 6 && HIP_VERSION_MINOR == 3 && !defined(__CLANG_CUDA_WRAPPERS_NEW)
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Winline-new-delete"
__device__ inline void *operator new(size_t size) { return malloc(size ? size : 1); }
__device__ inline void *operator new[](size_t size) { return operator new(size); }
__device__ inline void operator delete(void *block) noexcept { free(block); }
__device__ inline void operator delete[](void *block) noexcept { free(block); }
__device__ inline void operator delete(void *block, size_t) noexcept { free(block); }
__device__ inline void operator delete[](void *block, size_t) noexcept { free(block); }
#pragma clang diagnostic pop
#endif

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
 * the same to code that takes a warp for 32 lanes; the rest do not, and need a 64-bit mask. */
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

template <class Mask> __device__ inline unsigned long long hs_wave_mask(Mask mask) {
    static_assert(sizeof(Mask) == 8,
                  "an AMD wave can have 64 lanes: check that the code allows for "
                  "that, and pass a 64-bit mask such as ~0ull");
    return mask;
}
template <class Mask, class T>
__device__ inline T hs_shfl_sync(Mask mask, T value, int lane, int width = warpSize) {
    hs_wave_mask(mask);
    return __shfl(value, lane, width);
}
template <class Mask> __device__ inline unsigned long long hs_ballot_sync(Mask mask, int vote) {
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
