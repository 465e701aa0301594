// 16-bit floats. Arithmetic is done in float and rounded back.
#pragma once
#include "intrinsics.hpp"

struct __half {
#ifdef __aarch64__
    __fp16 value;
#else
    _Float16 value;
#endif
    __half() = default;
    template <class T, class = decltype(double(T() * 1))>
    constexpr __half(T x) : value(static_cast<decltype(value)>(x)) {}
    constexpr operator float() const { return value; }
};

struct alignas(4) __half2 {
    __half x, y;
};

using half = __half;
using half2 = __half2;

namespace hs_cpu {
// Matches __half with no conversion, which leaves mixed arithmetic to float's operators.
template <class T> struct half_only {};
template <> struct half_only<__half> {
    using type = __half;
};
template <class T> using only_half = typename half_only<T>::type;
} // namespace hs_cpu

#define HS_HALF_OPERATOR(op, name)                                                                 \
    HS_INLINE __half name(__half a, __half b) { return float(a) op float(b); }                     \
    HS_INLINE __half2 name##2(__half2 a, __half2 b) { return {name(a.x, b.x), name(a.y, b.y)}; }   \
    template <class T> HS_INLINE hs_cpu::only_half<T> operator op(T a, T b) { return name(a, b); } \
    HS_INLINE __half2 operator op(__half2 a, __half2 b) { return name##2(a, b); }                  \
    HS_INLINE __half &operator op##=(__half & a, __half b) { return a = name(a, b); }              \
    HS_INLINE __half2 &operator op##=(__half2 & a, __half2 b) { return a = name##2(a, b); }

HS_HALF_OPERATOR(+, __hadd)
HS_HALF_OPERATOR(-, __hsub)
HS_HALF_OPERATOR(*, __hmul)
HS_HALF_OPERATOR(/, __hdiv)

template <class T> HS_INLINE hs_cpu::only_half<T> operator-(T a) { return -float(a); }
HS_INLINE __half __hneg(__half a) { return -a; }
HS_INLINE __half __habs(__half a) { return fabsf(a); }
HS_INLINE __half __hmin(__half a, __half b) { return fminf(a, b); }
HS_INLINE __half __hmax(__half a, __half b) { return fmaxf(a, b); }
HS_INLINE __half __hfma(__half a, __half b, __half c) { return double(a) * double(b) + double(c); }
HS_INLINE __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
    return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
HS_INLINE __half hsqrt(__half a) { return sqrtf(a); }
HS_INLINE __half hrsqrt(__half a) { return rsqrtf(a); }
HS_INLINE __half hexp(__half a) { return expf(a); }
HS_INLINE __half hlog(__half a) { return logf(a); }
HS_INLINE __half hsin(__half a) { return sinf(a); }
HS_INLINE __half hcos(__half a) { return cosf(a); }

HS_INLINE bool __heq(__half a, __half b) { return a == b; }
HS_INLINE bool __hne(__half a, __half b) { return a < b || a > b; }
HS_INLINE bool __hlt(__half a, __half b) { return a < b; }
HS_INLINE bool __hle(__half a, __half b) { return a <= b; }
HS_INLINE bool __hgt(__half a, __half b) { return a > b; }
HS_INLINE bool __hge(__half a, __half b) { return a >= b; }
HS_INLINE bool __hisnan(__half a) { return a != a; }

HS_INLINE __half __float2half(float x) { return x; }
HS_INLINE __half __float2half_rn(float x) { return x; }
HS_INLINE __half __double2half(double x) { return x; }
HS_INLINE __half __int2half_rn(int x) { return x; }
HS_INLINE float __half2float(__half x) { return x; }
HS_INLINE int __half2int_rn(__half x) { return __float2int_rn(x); }
HS_INLINE int __half2int_rz(__half x) { return __float2int_rz(x); }
HS_INLINE short __half_as_short(__half x) { return hs_cpu::bit_cast<short>(x); }
HS_INLINE unsigned short __half_as_ushort(__half x) { return __half_as_short(x); }
HS_INLINE __half __short_as_half(short x) { return hs_cpu::bit_cast<__half>(x); }
HS_INLINE __half __ushort_as_half(unsigned short x) { return __short_as_half(x); }

HS_INLINE __half2 make_half2(__half x, __half y) { return {x, y}; }
HS_INLINE __half2 __halves2half2(__half x, __half y) { return {x, y}; }
HS_INLINE __half2 __half2half2(__half x) { return {x, x}; }
HS_INLINE __half2 __float2half2_rn(float x) { return {x, x}; }
HS_INLINE __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
HS_INLINE __half2 __float22half2_rn(float2 v) { return {v.x, v.y}; }
HS_INLINE float2 __half22float2(__half2 v) { return {v.x, v.y}; }
HS_INLINE __half __low2half(__half2 v) { return v.x; }
HS_INLINE __half __high2half(__half2 v) { return v.y; }
HS_INLINE float __low2float(__half2 v) { return v.x; }
HS_INLINE float __high2float(__half2 v) { return v.y; }
