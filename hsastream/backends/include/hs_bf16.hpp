// bfloat16 under HIP's and CUDA's names, for compilers that come without it. Arithmetic is in
// float.
#pragma once

struct __hip_bfloat16 {
    unsigned short bits;

    __hip_bfloat16() = default;
    __device__ __hip_bfloat16(float value) {
        unsigned wide = __float_as_uint(value);
        bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16; // half to even
    }
    __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
    __device__ __hip_bfloat16 &operator+=(float other) { return *this = float(*this) + other; }
    __device__ __hip_bfloat16 &operator-=(float other) { return *this = float(*this) - other; }
    __device__ __hip_bfloat16 &operator*=(float other) { return *this = float(*this) * other; }
    __device__ __hip_bfloat16 &operator/=(float other) { return *this = float(*this) / other; }
};
typedef __hip_bfloat16 __nv_bfloat16, nv_bfloat16;

__device__ inline __hip_bfloat16 __float2bfloat16(float value) { return value; }
__device__ inline __hip_bfloat16 __float2bfloat16_rn(float value) { return value; }
__device__ inline float __bfloat162float(__hip_bfloat16 value) { return value; }
