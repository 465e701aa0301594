/* What hiprtc and NVRTC both lack of the C library. It follows each backend's own prelude. */

/* Where the compiler or libcu++ declares one of these too, it is as this very type. */
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;

namespace std {
using ::abs, ::fabs, ::fmin, ::fmax, ::fmod, ::fma, ::copysign, ::isnan, ::isinf, ::isfinite;
using ::asinh, ::acosh, ::atanh, ::lgamma, ::tgamma, ::fdim, ::remainder, ::remquo, ::nextafter;
using ::atanf, ::atan2f, ::sinhf, ::coshf, ::tanhf;
using ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::pow, ::sqrt, ::cbrt, ::hypot;
using ::expf, ::exp2f, ::expm1f, ::logf, ::log2f, ::log10f, ::log1pf, ::erff, ::erfcf;
using ::fabsf, ::fminf, ::fmaxf, ::fmodf, ::fmaf, ::copysignf, ::powf, ::sqrtf, ::cbrtf, ::hypotf;
using ::floor, ::ceil, ::round, ::trunc, ::rint, ::erf, ::erfc;
using ::floorf, ::ceilf, ::roundf, ::truncf, ::rintf, ::sinf, ::cosf, ::tanf, ::asinf, ::acosf;
using ::frexp, ::ldexp, ::modf, ::scalbn, ::scalbln, ::ilogb, ::logb, ::nan, ::malloc, ::free;
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::intptr_t, ::uintptr_t, ::size_t, ::ptrdiff_t, ::memcpy, ::memset, ::printf;
using ::lround, ::llround, ::lrint, ::llrint, ::nearbyint, ::signbit, ::labs, ::llabs;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh;
typedef decltype(nullptr) nullptr_t;
} // namespace std

#undef CHAR_BIT
#undef INT_MAX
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
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define LONG_MAX 0x7fffffffffffffffL
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 0xffffffffffffffffUL
#define INTPTR_MAX LLONG_MAX
#define INTPTR_MIN LLONG_MIN
#define UINTPTR_MAX ULLONG_MAX
#define PTRDIFF_MAX LONG_MAX
#define PTRDIFF_MIN LONG_MIN
#define FLT_RADIX 2
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_DECIMAL_DIG 9
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_MIN_10_EXP (-37)
#define FLT_MAX_10_EXP 38
#define FLT_TRUE_MIN 0x1p-149f
#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_DECIMAL_DIG 17
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_MIN_10_EXP (-307)
#define DBL_MAX_10_EXP 308
#define DBL_TRUE_MIN 0x1p-1074
#ifdef __CHAR_UNSIGNED__
#define CHAR_MAX UCHAR_MAX
#define CHAR_MIN 0
#else
#define CHAR_MAX SCHAR_MAX
#define CHAR_MIN SCHAR_MIN
#endif
#ifndef HUGE_VAL
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)
#endif
#ifndef NULL
#define NULL __null
#endif
#if !defined(offsetof) && defined(__CUDACC_RTC__) // not every NVRTC has the built-in
#define offsetof(type, member) ((size_t)__INTADDR__(&((type *)0)->member))
#elif !defined(offsetof)
#define offsetof(type, member) __builtin_offsetof(type, member)
#endif

#ifdef __HIPCC_RTC__
#include <hs_intrinsics.hpp>
#endif
