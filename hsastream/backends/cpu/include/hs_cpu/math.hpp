// libm, declared as <math.h> declares it. Our overloads are templates, so that they give way to the
// standard library's when the source includes that.
#pragma once
#include "traits.hpp"

#define INFINITY (__builtin_inff())
#define NAN (__builtin_nanf(""))
#define HUGE_VALF (__builtin_huge_valf())
#define HUGE_VAL (__builtin_huge_val())

#define HS_OVERLOAD template <class = void> HS_INLINE

#define HS_LIBM(Single, Double, name, singles, doubles, arguments)                                 \
    extern "C" Single name##f singles noexcept;                                                    \
    extern "C" Double name doubles noexcept;                                                       \
    HS_OVERLOAD Single name singles { return name##f arguments; }
#define HS_UNARY(name) HS_LIBM(float, double, name, (float x), (double x), (x))
#define HS_TO_INTEGER(T, name) HS_LIBM(T, T, name, (float x), (double x), (x))
#define HS_WITH(T, name) HS_LIBM(float, double, name, (float x, T y), (double x, T y), (x, y))
#define HS_BINARY(name)                                                                            \
    HS_LIBM(float, double, name, (float x, float y), (double x, double y), (x, y))                 \
    HS_OVERLOAD double name(float x, double y) { return name(double(x), y); }                      \
    HS_OVERLOAD double name(double x, float y) { return name(x, double(y)); }

// clang-format off
HS_UNARY(acos) HS_UNARY(acosh) HS_UNARY(asin) HS_UNARY(asinh) HS_UNARY(atan) HS_UNARY(atanh)
HS_UNARY(cbrt) HS_UNARY(ceil) HS_UNARY(cos) HS_UNARY(cosh) HS_UNARY(erf) HS_UNARY(erfc)
HS_UNARY(exp) HS_UNARY(exp10) HS_UNARY(exp2) HS_UNARY(expm1) HS_UNARY(fabs) HS_UNARY(floor)
HS_UNARY(lgamma) HS_UNARY(log) HS_UNARY(log10) HS_UNARY(log1p) HS_UNARY(log2) HS_UNARY(logb)
HS_UNARY(nearbyint) HS_UNARY(rint) HS_UNARY(round) HS_UNARY(sin) HS_UNARY(sinh) HS_UNARY(sqrt)
HS_UNARY(tan) HS_UNARY(tanh) HS_UNARY(tgamma) HS_UNARY(trunc)
HS_BINARY(atan2) HS_BINARY(copysign) HS_BINARY(fdim) HS_BINARY(fmax) HS_BINARY(fmin)
HS_BINARY(fmod) HS_BINARY(hypot) HS_BINARY(nextafter) HS_BINARY(pow) HS_BINARY(remainder)
HS_TO_INTEGER(int, ilogb) HS_TO_INTEGER(long, lrint) HS_TO_INTEGER(long, lround)
HS_TO_INTEGER(long long, llrint) HS_TO_INTEGER(long long, llround)
HS_WITH(long, scalbln) HS_WITH(int, ldexp) HS_WITH(int, scalbn) HS_WITH(int *, frexp)
HS_LIBM(float, double, modf, (float x, float *y), (double x, double *y), (x, y))
HS_LIBM(float, double, fma, (float x, float y, float z), (double x, double y, double z), (x, y, z))
HS_LIBM(float, double, remquo, (float x, float y, int *q), (double x, double y, int *q), (x, y, q))
HS_LIBM(void, void, sincos, (float x, float *s, float *c), (double x, double *s, double *c), (x, s, c))
    // clang-format on

    extern "C" int abs(int) noexcept;
extern "C" float nanf(const char *) noexcept;
extern "C" double nan(const char *) noexcept;
extern "C" long labs(long) noexcept;
extern "C" long long llabs(long long) noexcept;
template <class Whole, class = decltype(Whole() % 2)> HS_INLINE float pow(float x, Whole y) {
    return powf(x, y);
}
HS_OVERLOAD long abs(long x) { return labs(x); }
HS_OVERLOAD long long abs(long long x) { return llabs(x); }

#if defined(__x86_64__) && !defined(__clang__)
// GCC would call libm for these, which keeps a loop from being vectorised.
#define HS_EXTREME(T, name, op)                                                                    \
    extern "C" inline __attribute__((gnu_inline, always_inline)) T name(T x, T y) noexcept {       \
        return (x op y) | (y != y) ? x : y;                                                        \
    }
HS_EXTREME(float, fminf, <)
HS_EXTREME(float, fmaxf, >)
HS_EXTREME(double, fmin, <)
HS_EXTREME(double, fmax, >)
#endif

#define HS_CLASSIFY(T)                                                                             \
    HS_OVERLOAD T abs(T x) { return fabs(x); }                                                     \
    HS_OVERLOAD bool isnan(T x) { return __builtin_isnan(x); }                                     \
    HS_OVERLOAD bool isinf(T x) { return __builtin_isinf(x); }                                     \
    HS_OVERLOAD bool isfinite(T x) { return __builtin_isfinite(x); }                               \
    HS_OVERLOAD bool signbit(T x) { return __builtin_signbit(x); }
HS_CLASSIFY(float)
HS_CLASSIFY(double)

namespace hs_cpu {
template <class T> HS_INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> HS_INLINE T most(T a, T b) { return a < b ? b : a; }
HS_INLINE float least(float a, float b) { return fminf(a, b); }
HS_INLINE float most(float a, float b) { return fmaxf(a, b); }
HS_INLINE double least(double a, double b) { return fmin(a, b); }
HS_INLINE double most(double a, double b) { return fmax(a, b); }

// The sine of pi times x, where x is within 1.5 of zero; exact at the whole numbers.
HS_INLINE double sine_of_turn(double x) {
    return sin(3.14159265358979323846 * (fabs(x) > 0.5 ? copysign(1.0, x) - x : x));
}

// exp(x * x) * erfc(x). The factors leave the range of a double, so far out it is a fraction.
HS_OVERLOAD double scaled_erfc(double x) {
    if (!(x > 10)) return x < -27 ? HUGE_VAL : exp(x * x) * (1 + fma(x, x, -x * x)) * erfc(x);
    double fraction = x;
    for (int k = 20; k > 0; k--)
        fraction = x + k / 2.0 / fraction;
    return 0.56418958354775628695 / fraction;
}
// Newton's method on the logarithm of erfc, which is concave, so it converges from any start.
HS_OVERLOAD double inverse_of_tail(double y) {
    if (y == 0) return HUGE_VAL;
    double target = log(y), x = sqrt(-target);
    for (int step = 0; step < 6; step++) {
        double scaled = scaled_erfc(x);
        x += (log(scaled) - x * x - target) * scaled * 0.88622692545275801365;
    }
    return x;
}
HS_OVERLOAD double inverse_erf(double y) {
    if (!(fabs(y) <= 0.5)) return copysign(inverse_of_tail(1 - fabs(y)), y);
    double x = y;
    for (int step = 0; step < 5; step++)
        x -= (erf(x) - y) * exp(x * x) * 0.88622692545275801365;
    return x;
}
HS_OVERLOAD double inverse_erfc(double y) {
    return y < 0.5 ? inverse_of_tail(y) : inverse_erf(1 - y);
}
} // namespace hs_cpu

template <class A, class B> HS_INLINE auto min(A a, B b) -> decltype(a + b) {
    return hs_cpu::least(decltype(a + b)(a), decltype(a + b)(b));
}
template <class A, class B> HS_INLINE auto max(A a, B b) -> decltype(a + b) {
    return hs_cpu::most(decltype(a + b)(a), decltype(a + b)(b));
}

// What GPUs have beyond libm.
#define HS_EXTRA(name, result)                                                                     \
    HS_OVERLOAD double name(double x) { return result; }                                           \
    HS_OVERLOAD float name(float x) { return result; }                                             \
    HS_OVERLOAD float name##f(float x) { return result; }
HS_EXTRA(rsqrt, 1 / sqrt(x))
HS_EXTRA(rcbrt, 1 / cbrt(x))
HS_EXTRA(sinpi, hs_cpu::sine_of_turn(remainder(x, 2.0)))
HS_EXTRA(cospi, hs_cpu::sine_of_turn(0.5 - fabs(remainder(x, 2.0))))
HS_EXTRA(normcdf, erfc(x * -0.70710678118654752440) / 2)
HS_EXTRA(erfcx, hs_cpu::scaled_erfc(x))
HS_EXTRA(erfinv, hs_cpu::inverse_erf(x))
HS_EXTRA(erfcinv, hs_cpu::inverse_erfc(x))
HS_EXTRA(normcdfinv, -1.41421356237309504880 * hs_cpu::inverse_erfc(2.0 * x))

HS_OVERLOAD void sincospif(float x, float *s, float *c) { *s = sinpif(x), *c = cospif(x); }
HS_OVERLOAD void sincospi(double x, double *s, double *c) { *s = sinpi(x), *c = cospi(x); }
HS_OVERLOAD float rhypotf(float x, float y) { return 1 / hypotf(x, y); }
HS_OVERLOAD float norm3df(float x, float y, float z) { return hypotf(hypotf(x, y), z); }
HS_OVERLOAD float rnorm3df(float x, float y, float z) { return 1 / norm3df(x, y, z); }
HS_OVERLOAD float norm4df(float x, float y, float z, float w) {
    return hypotf(norm3df(x, y, z), w);
}
HS_OVERLOAD float rnorm4df(float x, float y, float z, float w) { return 1 / norm4df(x, y, z, w); }
HS_OVERLOAD double rhypot(double x, double y) { return 1 / hypot(x, y); }
HS_OVERLOAD double norm3d(double x, double y, double z) { return hypot(hypot(x, y), z); }
HS_OVERLOAD double rnorm3d(double x, double y, double z) { return 1 / norm3d(x, y, z); }
HS_OVERLOAD double norm4d(double x, double y, double z, double w) {
    return hypot(norm3d(x, y, z), w);
}
HS_OVERLOAD double rnorm4d(double x, double y, double z, double w) {
    return 1 / norm4d(x, y, z, w);
}
HS_OVERLOAD float fdividef(float x, float y) { return x / y; }

// glibc declares these names and does not export them, so they are given libm's symbols.
extern "C" {
float __expf(float) noexcept asm("expf");
float __exp10f(float) noexcept asm("exp10f");
float __logf(float) noexcept asm("logf");
float __log2f(float) noexcept asm("log2f");
float __log10f(float) noexcept asm("log10f");
float __sinf(float) noexcept asm("sinf");
float __cosf(float) noexcept asm("cosf");
float __tanf(float) noexcept asm("tanf");
float __powf(float, float) noexcept asm("powf");
void __sincosf(float, float *, float *) noexcept asm("sincosf");
}
