// One complex<T> for every backend, laid out as NumPy's. Division and magnitude do not overflow on
// the way. Names are reserved ones, because the user's macros come first.
#pragma once

namespace thrust {

template <class _T> struct alignas(2 * sizeof(_T)) complex {
    typedef _T value_type;
    _T __re, __im;

    complex() = default; // trivial, so that it can be __shared__
    __device__ constexpr complex(_T __x, _T __y = _T()) : __re(__x), __im(__y) {}
    template <class _U>
    __device__ constexpr complex(const complex<_U> &__z) : __re(__z.__re), __im(__z.__im) {}

    __device__ constexpr _T real() const { return __re; }
    __device__ constexpr _T imag() const { return __im; }
    __device__ _T real() const volatile { return __re; }
    __device__ _T imag() const volatile { return __im; }
    __device__ constexpr void real(_T __x) { __re = __x; }
    __device__ constexpr void imag(_T __y) { __im = __y; }
    __device__ void real(_T __x) volatile { __re = __x; }
    __device__ void imag(_T __y) volatile { __im = __y; }

#define HS_COMPOUND(op)                                                                            \
    template <class _U> __device__ constexpr complex &operator op##=(const complex<_U> &__z) {     \
        return *this = *this op __z;                                                               \
    }                                                                                              \
    __device__ constexpr complex &operator op##=(_T __x) { return *this = *this op __x; }
    HS_COMPOUND(+)
    HS_COMPOUND(-)
    HS_COMPOUND(*)
    HS_COMPOUND(/)
#undef HS_COMPOUND
};

// The type in which two numbers meet. Unary plus leaves out what is not a real number.
template <class _T, class _U> struct __real_sum {};
#define HS_MEET(Real)                                                                              \
    template <class _T> struct __real_sum<_T, Real> {                                              \
        typedef complex<decltype(_T() + (Real)0)> __type;                                          \
    };
// clang-format off
HS_MEET(int) HS_MEET(unsigned) HS_MEET(long) HS_MEET(unsigned long) HS_MEET(long long)
HS_MEET(unsigned long long) HS_MEET(float) HS_MEET(double)
#undef HS_MEET
template <class _T, class _U> using __meet = typename __real_sum<_T, decltype(+_U())>::__type;

// Each takes two complex numbers, a complex and a real one, or a real and a complex one.
#define HS_OF_PAIR(Result, name, both, left, right)                                                \
    template <class _T, class _U, class _Z = __meet<_T, _U>>                                       \
    __device__ constexpr Result name(const complex<_T> &__first, const complex<_U> &__second) {    \
        const _Z __a = __first, __b = __second;                                                    \
        return both;                                                                               \
    }                                                                                              \
    template <class _T, class _U, class _Z = __meet<_T, _U>>                                       \
    __device__ constexpr Result name(const complex<_T> &__first, const _U &__second) {             \
        const _Z __a = __first, __b = typename _Z::value_type(__second);                           \
        return left;                                                                               \
    }                                                                                              \
    template <class _T, class _U, class _Z = __meet<_T, _U>>                                       \
    __device__ constexpr Result name(const _U &__first, const complex<_T> &__second) {             \
        const _Z __a = typename _Z::value_type(__first), __b = __second;                           \
        return right;                                                                              \
    }
#define HS_OF_Z(Result, name)                                                                     \
    template <class _T> __device__ inline Result name(const complex<_T> &__z)

template <class _T> __device__ constexpr complex<_T> __quotient(complex<_T> __a, complex<_T> __b) {
    if (__b.__im == 0) return {__a.__re / __b.__re, __a.__im / __b.__re};
    if ((__b.__re < 0 ? -__b.__re : __b.__re) < (__b.__im < 0 ? -__b.__im : __b.__im))
        __a = {__a.__im, -__a.__re}, __b = {__b.__im, -__b.__re};
    const _T __ratio = __b.__im / __b.__re, __scale = __b.__re + __b.__im * __ratio;
    return {(__a.__re + __a.__im * __ratio) / __scale, (__a.__im - __a.__re * __ratio) / __scale};
}

HS_OF_PAIR(_Z, operator+, _Z(__a.__re + __b.__re, __a.__im + __b.__im),
         _Z(__a.__re + __b.__re, __a.__im), _Z(__a.__re + __b.__re, __b.__im))
HS_OF_PAIR(_Z, operator-, _Z(__a.__re - __b.__re, __a.__im - __b.__im),
         _Z(__a.__re - __b.__re, __a.__im), _Z(__a.__re - __b.__re, -__b.__im))
HS_OF_PAIR(_Z, operator*,
         _Z(__a.__re * __b.__re - __a.__im * __b.__im, __a.__re * __b.__im + __a.__im * __b.__re),
         _Z(__a.__re * __b.__re, __a.__im * __b.__re), _Z(__a.__re * __b.__re, __a.__re * __b.__im))
HS_OF_PAIR(_Z, operator/, __quotient(__a, __b), __quotient(__a, __b), __quotient(__a, __b))
HS_OF_PAIR(bool, operator==, __a.__re == __b.__re && __a.__im == __b.__im, __a == __b, __a == __b)
HS_OF_PAIR(bool, operator!=, !(__a == __b), !(__a == __b), !(__a == __b))

HS_OF_Z(complex<_T>, operator+) { return __z; }
HS_OF_Z(complex<_T>, operator-) { return {-__z.__re, -__z.__im}; }
HS_OF_Z(complex<_T>, conj) { return {__z.__re, -__z.__im}; }
HS_OF_Z(complex<_T>, __times_i) { return {-__z.__im, __z.__re}; }
HS_OF_Z(complex<_T>, __over_i) { return {__z.__im, -__z.__re}; }
HS_OF_Z(_T, real) { return __z.__re; }
HS_OF_Z(_T, imag) { return __z.__im; }
HS_OF_Z(_T, abs) { return ::hypot(__z.__re, __z.__im); }
HS_OF_Z(_T, arg) { return ::atan2(__z.__im, __z.__re); }
HS_OF_Z(_T, norm) { return __z.__re * __z.__re + __z.__im * __z.__im; }
HS_OF_Z(bool, isnan) { return ::isnan(__z.__re) || ::isnan(__z.__im); }
HS_OF_Z(bool, isinf) { return ::isinf(__z.__re) || ::isinf(__z.__im); }
HS_OF_Z(bool, isfinite) { return ::isfinite(__z.__re) && ::isfinite(__z.__im); }
HS_OF_Z(complex<_T>, proj) {
    return isinf(__z) ? complex<_T>(INFINITY, ::copysign(_T(0), __z.__im)) : __z;
}

template <class _T, class _U = _T, class _Z = __meet<_T, _U>>
__device__ inline _Z polar(const _T &__length, const _U &__angle = _U()) {
    const typename _Z::value_type __turn = __angle;
    return _Z(__length * ::cos(__turn), __turn == 0 ? __turn : __length * ::sin(__turn));
}
HS_OF_Z(complex<_T>, exp) { return polar(_T(::exp(__z.__re)), __z.__im); }
HS_OF_Z(complex<_T>, log) { return {_T(::log(abs(__z))), arg(__z)}; }
HS_OF_Z(complex<_T>, log10) { return log(__z) / _T(M_LN10); }
HS_OF_Z(complex<_T>, sqrt) {
    if (__z == 0) return {0, __z.__im};
    if (::isinf(__z.__im)) return {INFINITY, __z.__im};
    const _T __large = ::sqrt(abs(__z) / 2 + ::fabs(__z.__re) / 2);
    const _T __small = __z.__im / __large / 2;
    if (__z.__re >= 0) return {__large, __small};
    return {::fabs(__small), ::copysign(__large, __z.__im)};
}
template <class _T> __device__ inline complex<_T> __power(complex<_T> __a, complex<_T> __b) {
    return __b == 0 ? complex<_T>(1) : __a == 0 && __b.__re > 0 ? __a : exp(log(__a) * __b);
}
HS_OF_PAIR(_Z, pow, __power(__a, __b), __power(__a, __b), __power(__a, __b))

HS_OF_Z(complex<_T>, sinh) {
    return {::sinh(__z.__re) * ::cos(__z.__im), ::cosh(__z.__re) * ::sin(__z.__im)};
}
HS_OF_Z(complex<_T>, cosh) {
    return {::cosh(__z.__re) * ::cos(__z.__im), ::sinh(__z.__re) * ::sin(__z.__im)};
}
HS_OF_Z(complex<_T>, tanh) {
    const _T __x = ::tanh(__z.__re), __y = ::tan(__z.__im), __cosh = ::cosh(__z.__re);
    return complex<_T>(__x * (1 + __y * __y), __y / __cosh / __cosh) / (1 + __x * __x * __y * __y);
}
HS_OF_Z(complex<_T>, sin) { return __over_i(sinh(__times_i(__z))); }
HS_OF_Z(complex<_T>, cos) { return cosh(__times_i(__z)); }
HS_OF_Z(complex<_T>, tan) { return __over_i(tanh(__times_i(__z))); }

// Products of square roots keep the digits of small arguments, and the side of a branch cut.
HS_OF_Z(complex<_T>, asin) {
    const complex<_T> __a = sqrt(1 - __z), __b = sqrt(1 + __z);
    return {::atan2(__z.__re, (__a * __b).__re), ::asinh((conj(__a) * __b).__im)};
}
HS_OF_Z(complex<_T>, acos) {
    const complex<_T> __a = sqrt(1 - __z), __b = sqrt(1 + __z);
    return {2 * ::atan2(__a.__re, __b.__re), ::asinh((conj(__b) * __a).__im)};
}
HS_OF_Z(complex<_T>, acosh) {
    const complex<_T> __angle = acos(__z);
    return {::fabs(__angle.__im), ::copysign(__angle.__re, __z.__im)};
}
HS_OF_Z(complex<_T>, atanh) {
    const _T __x = ::fabs(__z.__re), __y = __z.__im;
    return {::copysign(::log1p(4 * __x / norm(complex<_T>(1 - __x, __y))) / 4, __z.__re),
            ::atan2(2 * __y, (1 - __x) * (1 + __x) - __y * __y) / 2};
}
HS_OF_Z(complex<_T>, asinh) { return __over_i(asin(__times_i(__z))); }
HS_OF_Z(complex<_T>, atan) { return __over_i(atanh(__times_i(__z))); }
// clang-format on

#undef HS_OF_PAIR
#undef HS_OF_Z
} // namespace thrust
