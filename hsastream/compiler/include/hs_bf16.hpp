// bfloat16 under HIP's and CUDA's names, for compilers that come without it.
#pragma once
#include <hs_rounding.hpp>

struct __hip_bfloat16 {
    unsigned short bits;

    __hip_bfloat16() = default;
    __device__ __hip_bfloat16(float __x) {
        unsigned __wide = __float_as_uint(__x);
        bits = __x != __x ? 0x7fff : (__wide + 0x7fff + (__wide >> 16 & 1)) >> 16; // half to even
    }
    template <class _Number, class = decltype(double(_Number() * 1))>
    __device__ __hip_bfloat16(_Number __x) : __hip_bfloat16(hs_detail::odd_float(double(__x))) {}
    __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
    __device__ __hip_bfloat16 &operator+=(__hip_bfloat16 __x) {
        return *this = float(*this) + float(__x);
    }
    __device__ __hip_bfloat16 &operator-=(__hip_bfloat16 __x) {
        return *this = float(*this) - float(__x);
    }
    __device__ __hip_bfloat16 &operator*=(__hip_bfloat16 __x) {
        return *this = float(*this) * float(__x);
    }
    __device__ __hip_bfloat16 &operator/=(__hip_bfloat16 __x) {
        return *this = float(*this) / float(__x);
    }
};

struct alignas(4) __hip_bfloat162 {
    __hip_bfloat16 x, y;
};

namespace hs_detail {
// Matches with no conversion, which leaves mixed arithmetic to float's operators.
template <class> struct bfloat16_only {};
template <> struct bfloat16_only<__hip_bfloat16> {
    typedef __hip_bfloat16 type;
};
} // namespace hs_detail

#define HS_OPERATOR(op)                                                                            \
    template <class _Real>                                                                         \
    __device__ inline typename hs_detail::bfloat16_only<_Real>::type operator op(_Real __a,        \
                                                                                 _Real __b) {      \
        return __a op## = __b;                                                                     \
    }                                                                                              \
    __device__ inline __hip_bfloat162 operator op(__hip_bfloat162 __a, __hip_bfloat162 __b) {      \
        return {__a.x op __b.x, __a.y op __b.y};                                                   \
    }                                                                                              \
    __device__ inline __hip_bfloat162 &operator op##=(__hip_bfloat162 & __a,                       \
                                                      __hip_bfloat162 __b) {                       \
        return __a = __a op __b;                                                                   \
    }
HS_OPERATOR(+)
HS_OPERATOR(-)
HS_OPERATOR(*)
HS_OPERATOR(/)
#undef HS_OPERATOR
template <class _Real>
__device__ inline typename hs_detail::bfloat16_only<_Real>::type operator-(_Real __a) {
    return -float(__a);
}
__device__ inline __hip_bfloat162 operator-(__hip_bfloat162 __a) { return {-__a.x, -__a.y}; }

#define HS_ONE __hip_bfloat16
#define HS_TWO __hip_bfloat162
#define HS_NAME(before, after) before##bfloat16##after
#include <hs_float16.hpp>

HS_INTRINSIC __hip_bfloat162 __bfloat162bfloat162(__hip_bfloat16 __a) { return {__a, __a}; }
