// Bit tricks, conversions, rounded arithmetic and clocks.
#pragma once
#include "math.hpp"
#include "state.hpp"

HS_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
HS_INLINE int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
HS_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
HS_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
HS_INLINE int __ffs(int x) { return __builtin_ffs(x); }
HS_INLINE int __ffsll(long long x) { return __builtin_ffsll(x); }

HS_INLINE unsigned __brev(unsigned x) {
    x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
    x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
    return __builtin_bswap32((x & 0x0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f));
}
HS_INLINE unsigned long long __brevll(unsigned long long x) {
    return uint64_t(__brev(x)) << 32 | __brev(x >> 32);
}
HS_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}
HS_INLINE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) << (shift & 31) >> 32;
}
HS_INLINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) >> (shift & 31);
}

HS_INLINE int __mulhi(int x, int y) { return int64_t(x) * y >> 32; }
HS_INLINE unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }
HS_INLINE long long __mul64hi(long long x, long long y) { return __int128_t(x) * y >> 64; }
HS_INLINE unsigned long long __umul64hi(uint64_t x, uint64_t y) { return __uint128_t(x) * y >> 64; }
HS_INLINE unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }
HS_INLINE int __mul24(unsigned x, unsigned y) {
    return unsigned(int(x << 8) >> 8) * unsigned(int(y << 8) >> 8);
}
HS_INLINE unsigned __sad(int x, int y, unsigned z) { return z + max(x, y) - min(x, y); }
HS_INLINE unsigned __usad(unsigned x, unsigned y, unsigned z) { return z + max(x, y) - min(x, y); }

HS_INLINE int __float_as_int(float x) { return hs_cpu::bit_cast<int>(x); }
HS_INLINE unsigned __float_as_uint(float x) { return hs_cpu::bit_cast<unsigned>(x); }
HS_INLINE float __int_as_float(int x) { return hs_cpu::bit_cast<float>(x); }
HS_INLINE float __uint_as_float(unsigned x) { return hs_cpu::bit_cast<float>(x); }
HS_INLINE long long __double_as_longlong(double x) { return hs_cpu::bit_cast<long long>(x); }
HS_INLINE double __longlong_as_double(long long x) { return hs_cpu::bit_cast<double>(x); }
HS_INLINE int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
HS_INLINE int __double2loint(double x) { return __double_as_longlong(x); }
HS_INLINE double __hiloint2double(unsigned high, unsigned low) {
    return __longlong_as_double(uint64_t(high) << 32 | low);
}

namespace hs_cpu {
// GPUs clamp a conversion that C++ leaves undefined.
template <class To, class From> HS_INLINE To saturate(From x) {
    constexpr bool is_signed = To(-1) < 0;
    constexpr To highest = To(~0ull >> (64 - 8 * sizeof(To) + is_signed)), lowest = ~highest;
    return x != x ? 0 : x >= From(highest) ? highest : x <= From(lowest) ? lowest : To(x);
}
} // namespace hs_cpu

#define HS_CONVERSIONS(Real, name, Whole)                                                          \
    HS_INLINE Whole __##Real##2##name##_rn(Real x) { return hs_cpu::saturate<Whole>(rint(x)); }    \
    HS_INLINE Whole __##Real##2##name##_rz(Real x) { return hs_cpu::saturate<Whole>(trunc(x)); }   \
    HS_INLINE Whole __##Real##2##name##_ru(Real x) { return hs_cpu::saturate<Whole>(ceil(x)); }    \
    HS_INLINE Whole __##Real##2##name##_rd(Real x) { return hs_cpu::saturate<Whole>(floor(x)); }   \
    HS_INLINE Real __##name##2##Real##_rn(Whole x) { return x; }

namespace hs_cpu {
// Hides where a value came from, so that it is not fused into a multiply-add.
template <class T> HS_INLINE T rounded(T x) {
#ifdef __x86_64__
    asm("" : "+x"(x));
#else
    asm("" : "+w"(x));
#endif
    return x;
}
} // namespace hs_cpu

#define HS_REAL_INTRINSICS(T, letter)                                                              \
    HS_CONVERSIONS(T, int, int)                                                                    \
    HS_CONVERSIONS(T, uint, unsigned)                                                              \
    HS_CONVERSIONS(T, ll, long long)                                                               \
    HS_CONVERSIONS(T, ull, unsigned long long)                                                     \
    HS_INLINE T __##letter##add_rn(T x, T y) { return hs_cpu::rounded(x) + hs_cpu::rounded(y); }   \
    HS_INLINE T __##letter##sub_rn(T x, T y) { return hs_cpu::rounded(x) - hs_cpu::rounded(y); }   \
    HS_INLINE T __##letter##mul_rn(T x, T y) { return hs_cpu::rounded(x * y); }                    \
    HS_INLINE T __##letter##div_rn(T x, T y) { return x / y; }                                     \
    HS_INLINE T __##letter##rcp_rn(T x) { return 1 / x; }                                          \
    HS_INLINE T __##letter##sqrt_rn(T x) { return sqrt(x); }

HS_REAL_INTRINSICS(float, f)
HS_REAL_INTRINSICS(double, d)

HS_INLINE float __double2float_rn(double x) { return x; }
HS_INLINE float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
HS_INLINE double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
HS_INLINE float __frsqrt_rn(float x) { return rsqrt(double(x)); }
HS_INLINE float __fdividef(float x, float y) { return x / y; }
HS_INLINE float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }

template <class T> HS_INLINE T __ldg(const T *address) { return *address; }

// The clock ticks in nanoseconds.
HS_INLINE long long clock64() { return hs_cpu::work->nanoseconds(); }
HS_INLINE long long wall_clock64() { return clock64(); }
HS_INLINE void __nanosleep(unsigned nanoseconds) { hs_cpu::work->sleep(nanoseconds); }
