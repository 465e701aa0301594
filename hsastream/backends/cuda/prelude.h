/* What NVRTC lacks of the C library and of HIP. It goes before every source. */

/* These are the types that libcu++ declares under NVRTC, so its headers can follow. */
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef int64_t intptr_t;
typedef uint64_t uintptr_t;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

namespace std {
using ::abs, ::fabs, ::fmin, ::fmax, ::fmod, ::fma, ::copysign, ::isnan, ::isinf, ::isfinite;
using ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::pow, ::sqrt, ::cbrt, ::hypot;
using ::floor, ::ceil, ::round, ::trunc, ::rint, ::erf, ::erfc;
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::intptr_t, ::uintptr_t, ::size_t, ::ptrdiff_t, ::memcpy, ::memset, ::printf;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh;
} // namespace std

#pragma nv_diag_suppress 47 /* libcu++ defines these again, in other words */
#define CHAR_BIT 8
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffff
#define LLONG_MAX 0x7fffffffffffffffLL
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 0xffffffffffffffffULL
#define INT8_MAX 127
#define INT8_MIN (-128)
#define UINT8_MAX 255
#define INT16_MAX 32767
#define INT16_MIN (-32768)
#define UINT16_MAX 65535
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LLONG_MAX
#define INT64_MIN LLONG_MIN
#define UINT64_MAX ULLONG_MAX
#define SIZE_MAX ULLONG_MAX
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define M_E 2.7182818284590452354
#define M_LN2 0.69314718055994530942
#define M_PI 3.14159265358979323846
#define M_SQRT2 1.41421356237309504880

/* HIP's warp functions act on the lanes that are running. */
#define HS_SHUFFLE(name)                                                                           \
    template <class T> __device__ __forceinline__ T hs_##name(T value, int lane, int width = 32) { \
        return __##name##_sync(__activemask(), value, lane, width);                                \
    }
HS_SHUFFLE(shfl)
HS_SHUFFLE(shfl_up)
HS_SHUFFLE(shfl_down)
HS_SHUFFLE(shfl_xor)
#undef HS_SHUFFLE
__device__ __forceinline__ uint64_t hs_ballot(int vote) {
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

#define HIP_DYNAMIC_SHARED(type, name) extern __shared__ type name[];
