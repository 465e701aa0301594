/* What NVRTC lacks of the C library and of HIP. It goes before every source. */

/* These are the types that libcu++ declares under NVRTC, so its headers can follow. */
typedef long long intptr_t;
typedef unsigned long long uintptr_t;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

#pragma nv_diag_suppress 47    /* libcu++ defines our macros again, in other words */
#if __CUDACC_VER_MAJOR__ >= 13 /* where they can be constants */
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#else
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#endif

/* HIP's warp functions act on the lanes that are running. */
#define HS_SHUFFLE(name, reduces)                                                                  \
    template <class T> __device__ __forceinline__ T hs_##name(T value, int lane, int width = 32) { \
        if (width > 32 || (reduces && lane == 32)) __trap(); /* it counts on 64 lanes */           \
        return __##name##_sync(__activemask(), value, lane, width);                                \
    }
HS_SHUFFLE(shfl, false)
HS_SHUFFLE(shfl_up, false)
HS_SHUFFLE(shfl_down, true)
HS_SHUFFLE(shfl_xor, true)
#undef HS_SHUFFLE
__device__ __forceinline__ unsigned long long hs_ballot(int vote) {
    return __ballot_sync(__activemask(), vote);
}
__device__ __forceinline__ int hs_any(int vote) { return __any_sync(__activemask(), vote); }
__device__ __forceinline__ int hs_all(int vote) { return __all_sync(__activemask(), vote); }
/* NVRTC declares these names for old GPUs, and libcu++ has a class called __any. */
#define __shfl hs_shfl
#define __shfl_up hs_shfl_up
#define __shfl_down hs_shfl_down
#define __shfl_xor hs_shfl_xor
#define __ballot hs_ballot
#define __any hs_any
#define __all hs_all
