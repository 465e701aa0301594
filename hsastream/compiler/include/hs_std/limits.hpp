// <limits> for hiprtc and NVRTC.
#pragma once
#include <hs_std/type_traits.hpp>

namespace std {
// A type that is not described has no members, so that asking for one fails and does not give zero.
template <class _T> struct numeric_limits {
    static constexpr bool is_specialized = false;
};
template <class _T> struct numeric_limits<const _T> : numeric_limits<_T> {};
template <class _T> struct numeric_limits<volatile _T> : numeric_limits<_T> {};
template <class _T> struct numeric_limits<const volatile _T> : numeric_limits<_T> {};

#define HS_LIMIT(Type, name, value)                                                                \
    __device__ static constexpr Type name() noexcept { return value; }

template <class _T> struct __integer_limits {
    static constexpr bool is_specialized = true, is_integer = true, is_exact = true;
    static constexpr bool is_bounded = true, is_iec559 = false, has_infinity = false;
    static constexpr bool has_quiet_NaN = false, has_signaling_NaN = false;
    static constexpr bool is_signed = is_signed_v<_T>,
                          is_modulo = !is_signed && !is_same_v<_T, bool>;
    static constexpr int radix = 2, digits = is_same_v<_T, bool> ? 1 : 8 * sizeof(_T) - is_signed;
    static constexpr int digits10 = digits * 3 / 10, max_digits10 = 0;
    static constexpr int min_exponent = 0, max_exponent = 0, min_exponent10 = 0, max_exponent10 = 0;
    HS_LIMIT(_T, max, _T(~0ull >> (64 - digits)))
    HS_LIMIT(_T, min, _T(is_signed ? ~0ull << (digits & 63) : 0))
    HS_LIMIT(_T, lowest, min())
    HS_LIMIT(_T, epsilon, 0)
    HS_LIMIT(_T, round_error, 0)
    HS_LIMIT(_T, infinity, 0)
    HS_LIMIT(_T, quiet_NaN, 0)
    HS_LIMIT(_T, signaling_NaN, 0)
    HS_LIMIT(_T, denorm_min, 0)
};
#define HS_INTEGER(Type)                                                                           \
    template <> struct numeric_limits<Type> : __integer_limits<Type> {};
#define HS_INTEGERS(Type) HS_INTEGER(signed Type) HS_INTEGER(unsigned Type)

// NVRTC 12 has no constant for infinity or NaN.
#if defined(__CUDACC_RTC__) && __CUDACC_VER_MAJOR__ < 13
#define HS_NOT_FINITE(Type, name, value)                                                           \
    __device__ static Type name() noexcept { return value; }
#else
#define HS_NOT_FINITE HS_LIMIT
#endif
#define HS_REAL(Type, PREFIX)                                                                      \
    template <> struct numeric_limits<Type> {                                                      \
        static constexpr bool is_specialized = true, is_integer = false, is_exact = false;         \
        static constexpr bool is_bounded = true, is_iec559 = true, has_infinity = true;            \
        static constexpr bool has_quiet_NaN = true;                                                \
        static constexpr bool is_signed = true, is_modulo = false;                                 \
        static constexpr int radix = 2, digits = PREFIX##_MANT_DIG;                                \
        static constexpr int digits10 = PREFIX##_DIG, max_digits10 = PREFIX##_DECIMAL_DIG;         \
        static constexpr int min_exponent = PREFIX##_MIN_EXP, max_exponent = PREFIX##_MAX_EXP;     \
        static constexpr int min_exponent10 = PREFIX##_MIN_10_EXP;                                 \
        static constexpr int max_exponent10 = PREFIX##_MAX_10_EXP;                                 \
        HS_LIMIT(Type, max, PREFIX##_MAX)                                                          \
        HS_LIMIT(Type, min, PREFIX##_MIN)                                                          \
        HS_LIMIT(Type, lowest, -PREFIX##_MAX)                                                      \
        HS_LIMIT(Type, epsilon, PREFIX##_EPSILON)                                                  \
        HS_LIMIT(Type, round_error, 0.5)                                                           \
        HS_NOT_FINITE(Type, infinity, INFINITY)                                                    \
        HS_NOT_FINITE(Type, quiet_NaN, NAN)                                                        \
        HS_LIMIT(Type, denorm_min, PREFIX##_TRUE_MIN)                                              \
    };

// clang-format off
HS_INTEGER(bool) HS_INTEGER(char) HS_INTEGERS(char) HS_INTEGERS(short) HS_INTEGERS(int)
HS_INTEGERS(long) HS_INTEGERS(long long)
HS_REAL(float, FLT) HS_REAL(double, DBL)
// clang-format on
} // namespace std

#undef HS_LIMIT
#undef HS_INTEGER
#undef HS_INTEGERS
#undef HS_NOT_FINITE
#undef HS_REAL
