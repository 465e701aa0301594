// Rounding to odd, after which a second rounding to fewer bits gives what one rounding would.
#pragma once

namespace hs_detail {
__device__ inline float odd_float(double __x) {
    float __near = __double2float_rz(__x);
    return __uint_as_float(__float_as_uint(__near) | (__near != __x));
}
__device__ inline float odd_fma(float __x, float __y, float __z) {
    bool __exact = __fmaf_rd(__x, __y, __z) == __fmaf_ru(__x, __y, __z);
    return __uint_as_float(__float_as_uint(__fmaf_rz(__x, __y, __z)) | !__exact);
}
} // namespace hs_detail
