/* Complex numbers under CUDA's names. Division and magnitude do not overflow on the way. */
#ifndef CU_COMPLEX_H_
#define CU_COMPLEX_H_

typedef float2 cuFloatComplex, cuComplex;
typedef double2 cuDoubleComplex;

#define HS_COMPLEX(Z, Real, f)                                                                     \
    __device__ inline Z make_##Z(Real __re, Real __im) { return make_##Real##2(__re, __im); }      \
    __device__ inline Real cuCreal##f(Z __z) { return __z.x; }                                     \
    __device__ inline Real cuCimag##f(Z __z) { return __z.y; }                                     \
    __device__ inline Real cuCabs##f(Z __z) { return hypot##f(__z.x, __z.y); }                     \
    __device__ inline Z cuConj##f(Z __z) { return make_##Z(__z.x, -__z.y); }                       \
    __device__ inline Z cuCadd##f(Z __a, Z __b) { return make_##Z(__a.x + __b.x, __a.y + __b.y); } \
    __device__ inline Z cuCsub##f(Z __a, Z __b) { return make_##Z(__a.x - __b.x, __a.y - __b.y); } \
    __device__ inline Z cuCmul##f(Z __a, Z __b) {                                                  \
        return make_##Z(__a.x * __b.x - __a.y * __b.y, __a.x * __b.y + __a.y * __b.x);             \
    }                                                                                              \
    __device__ inline Z cuCfma##f(Z __a, Z __b, Z __c) {                                           \
        return cuCadd##f(cuCmul##f(__a, __b), __c);                                                \
    }                                                                                              \
    __device__ inline Z cuCdiv##f(Z __a, Z __b) {                                                  \
        Real __scale = fabs##f(__b.x) + fabs##f(__b.y);                                            \
        Real __re = __b.x / __scale, __im = __b.y / __scale, __norm = __re * __re + __im * __im;   \
        Z __top = cuCmul##f(make_##Z(__a.x / __scale, __a.y / __scale), make_##Z(__re, -__im));    \
        return make_##Z(__top.x / __norm, __top.y / __norm);                                       \
    }
HS_COMPLEX(cuFloatComplex, float, f)
HS_COMPLEX(cuDoubleComplex, double, )
#undef HS_COMPLEX

__device__ inline cuComplex make_cuComplex(float __re, float __im) {
    return make_float2(__re, __im);
}
__device__ inline cuDoubleComplex cuComplexFloatToDouble(cuComplex __z) {
    return make_double2(__z.x, __z.y);
}
__device__ inline cuComplex cuComplexDoubleToFloat(cuDoubleComplex __z) {
    return make_float2(__z.x, __z.y);
}
#endif
