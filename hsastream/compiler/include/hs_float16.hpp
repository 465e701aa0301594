// CUDA's functions of a 16-bit float and of a pair of them. It is included once for each type, with
// HS_ONE, HS_TWO and HS_NAME defined. As templates, these give way to any that the compiler has.
// Names are reserved ones, because the user's macros come first.

#define HS_PAIR(first, second)                                                                     \
    HS_TWO { HS_ONE(first), HS_ONE(second) }
#define HS_FROM_BITS HS_NAME(__ushort_as_, )
#define HS_BITS HS_NAME(__, _as_ushort)

HS_INTRINSIC HS_ONE HS_FROM_BITS(unsigned short __bits) {
    HS_ONE __a;
    __builtin_memcpy((void *)&__a, &__bits, 2);
    return __a;
}
HS_INTRINSIC unsigned short HS_BITS(HS_ONE __a) {
    unsigned short __bits;
    __builtin_memcpy(&__bits, &__a, 2);
    return __bits;
}
HS_INTRINSIC HS_ONE HS_NAME(__short_as_, )(short __bits) { return HS_FROM_BITS(__bits); }
HS_INTRINSIC short HS_NAME(__, _as_short)(HS_ONE __a) { return HS_BITS(__a); }
HS_INTRINSIC float HS_NAME(__, 2float)(HS_ONE __a) { return __a; }
HS_INTRINSIC HS_ONE HS_NAME(__float2, )(float __x) { return __x; }
HS_INTRINSIC HS_ONE HS_NAME(__float2, _rn)(float __x) { return __x; }
HS_INTRINSIC HS_ONE HS_NAME(__double2, )(double __x) { return hs_detail::odd_float(__x); }
HS_INTRINSIC HS_ONE HS_NAME(__int2, _rn)(int __x) { return hs_detail::odd_float(__x); }
HS_INTRINSIC HS_ONE HS_NAME(__uint2, _rn)(unsigned __x) { return hs_detail::odd_float(__x); }
HS_INTRINSIC HS_ONE HS_NAME(__short2, _rn)(short __x) { return float(__x); }
HS_INTRINSIC HS_ONE HS_NAME(__ushort2, _rn)(unsigned short __x) { return float(__x); }

#define HS_ROUNDED(way, outward)                                                                   \
    HS_INTRINSIC HS_ONE HS_NAME(__float2, _##way)(float __x) {                                     \
        HS_ONE __near = __x;                                                                       \
        float __got = fabsf(float(__near)), __wanted = fabsf(__x);                                 \
        return HS_FROM_BITS(HS_BITS(__near) + (outward ? __got < __wanted : -(__got > __wanted))); \
    }
HS_ROUNDED(rz, false)
HS_ROUNDED(ru, __x > 0)
HS_ROUNDED(rd, __x < 0)
#define HS_WHOLE(way)                                                                              \
    HS_INTRINSIC int HS_NAME(__, 2int_##way)(HS_ONE __a) { return __float2int_##way(__a); }        \
    HS_INTRINSIC unsigned HS_NAME(__, 2uint_##way)(HS_ONE __a) { return __float2uint_##way(__a); }
HS_WHOLE(rn)
HS_WHOLE(rz)
HS_WHOLE(ru)
HS_WHOLE(rd)

HS_INTRINSIC HS_TWO HS_NAME(make_, 2)(HS_ONE __a, HS_ONE __b) { return HS_PAIR(__a, __b); }
HS_INTRINSIC HS_TWO HS_NAME(__halves2, 2)(HS_ONE __a, HS_ONE __b) { return HS_PAIR(__a, __b); }
HS_INTRINSIC HS_TWO HS_NAME(__float2, 2_rn)(float __x) { return HS_PAIR(__x, __x); }
HS_INTRINSIC HS_TWO HS_NAME(__floats2, 2_rn)(float __x, float __y) { return HS_PAIR(__x, __y); }
HS_INTRINSIC HS_TWO HS_NAME(__float22, 2_rn)(float2 __v) {
    return HS_PAIR(float(__v.x), float(__v.y));
}
HS_INTRINSIC float2 HS_NAME(__, 22float2)(HS_TWO __v) { return make_float2(__v.x, __v.y); }
HS_INTRINSIC HS_ONE HS_NAME(__low2, )(HS_TWO __v) { return __v.x; }
HS_INTRINSIC HS_ONE HS_NAME(__high2, )(HS_TWO __v) { return __v.y; }
HS_INTRINSIC HS_TWO HS_NAME(__low2, 2)(HS_TWO __v) { return HS_PAIR(__v.x, __v.x); }
HS_INTRINSIC HS_TWO HS_NAME(__high2, 2)(HS_TWO __v) { return HS_PAIR(__v.y, __v.y); }
HS_INTRINSIC HS_TWO HS_NAME(__lows2, 2)(HS_TWO __a, HS_TWO __b) { return HS_PAIR(__a.x, __b.x); }
HS_INTRINSIC HS_TWO HS_NAME(__highs2, 2)(HS_TWO __a, HS_TWO __b) { return HS_PAIR(__a.y, __b.y); }
HS_INTRINSIC HS_TWO __lowhigh2highlow(HS_TWO __v) { return HS_PAIR(__v.y, __v.x); }
HS_INTRINSIC float __low2float(HS_TWO __v) { return __v.x; }
HS_INTRINSIC float __high2float(HS_TWO __v) { return __v.y; }

#define HS_OF_ONE(one, two, result)                                                                \
    HS_INTRINSIC HS_ONE one(HS_ONE __a) {                                                          \
        float __x = __a;                                                                           \
        return result;                                                                             \
    }                                                                                              \
    HS_INTRINSIC HS_TWO two(HS_TWO __a) { return HS_PAIR(one(__a.x), one(__a.y)); }
#define HS_OF_TWO(one, two, result)                                                                \
    HS_INTRINSIC HS_ONE one(HS_ONE __a, HS_ONE __b) {                                              \
        float __x = __a, __y = __b;                                                                \
        return result;                                                                             \
    }                                                                                              \
    HS_INTRINSIC HS_TWO two(HS_TWO __a, HS_TWO __b) {                                              \
        return HS_PAIR(one(__a.x, __b.x), one(__a.y, __b.y));                                      \
    }
#define HS_OF_THREE(one, two, result)                                                              \
    HS_INTRINSIC HS_ONE one(HS_ONE __a, HS_ONE __b, HS_ONE __c) {                                  \
        float __x = hs_detail::odd_fma(__a, __b, __c);                                             \
        return result;                                                                             \
    }                                                                                              \
    HS_INTRINSIC HS_TWO two(HS_TWO __a, HS_TWO __b, HS_TWO __c) {                                  \
        return HS_PAIR(one(__a.x, __b.x, __c.x), one(__a.y, __b.y, __c.y));                        \
    }
#define HS_MATH(name) HS_OF_ONE(h##name, h2##name, name##f(__x))
#define HS_ARITHMETIC(name, result)                                                                \
    HS_OF_TWO(__h##name, __h##name##2, result)                                                     \
    HS_OF_TWO(__h##name##_rn, __h##name##2_rn, result)                                             \
    HS_OF_TWO(__h##name##_sat, __h##name##2_sat, __saturatef(result))
#define HS_COMPARE(name, result)                                                                   \
    HS_INTRINSIC bool __h##name(HS_ONE __a, HS_ONE __b) {                                          \
        float __x = __a, __y = __b;                                                                \
        return result;                                                                             \
    }                                                                                              \
    HS_INTRINSIC HS_TWO __h##name##2(HS_TWO __a, HS_TWO __b) {                                     \
        return HS_PAIR(float(__h##name(__a.x, __b.x)), float(__h##name(__a.y, __b.y)));            \
    }                                                                                              \
    HS_INTRINSIC bool __hb##name##2(HS_TWO __a, HS_TWO __b) {                                      \
        return __h##name(__a.x, __b.x) && __h##name(__a.y, __b.y);                                 \
    }                                                                                              \
    HS_INTRINSIC unsigned __h##name##2_mask(HS_TWO __a, HS_TWO __b) {                              \
        return 0xffffu * __h##name(__a.x, __b.x) | 0xffff0000u * __h##name(__a.y, __b.y);          \
    }
#define HS_COMPARES(name, result)                                                                  \
    HS_COMPARE(name, result) HS_COMPARE(name##u, __x != __x || __y != __y || result)

// clang-format off
HS_MATH(ceil) HS_MATH(floor) HS_MATH(rint) HS_MATH(trunc) HS_MATH(sqrt) HS_MATH(rsqrt)
HS_MATH(exp) HS_MATH(exp2) HS_MATH(exp10) HS_MATH(log) HS_MATH(log2) HS_MATH(log10)
HS_MATH(sin) HS_MATH(cos) HS_MATH(tanh)
HS_OF_ONE(hrcp, h2rcp, 1 / __x)
HS_OF_ONE(__hneg, __hneg2, -__x)
HS_OF_ONE(__habs, __habs2, fabsf(__x))
HS_ARITHMETIC(add, __fadd_rn(__x, __y))
HS_ARITHMETIC(sub, __fsub_rn(__x, __y))
HS_ARITHMETIC(mul, __fmul_rn(__x, __y))
HS_OF_TWO(__hdiv, __h2div, __x / __y)
HS_OF_TWO(__hmin, __hmin2, fminf(__x, __y))
HS_OF_TWO(__hmax, __hmax2, fmaxf(__x, __y))
HS_OF_TWO(__hmin_nan, __hmin2_nan, __x != __x || __x < __y ? __x : __y)
HS_OF_TWO(__hmax_nan, __hmax2_nan, __x != __x || __x > __y ? __x : __y)
HS_OF_THREE(__hfma, __hfma2, __x)
HS_OF_THREE(__hfma_sat, __hfma2_sat, __saturatef(__x))
HS_OF_THREE(__hfma_relu, __hfma2_relu, __x < 0 ? 0.0f : __x)
HS_COMPARES(eq, __x == __y) HS_COMPARES(ne, __x < __y || __x > __y)
HS_COMPARES(lt, __x < __y) HS_COMPARES(le, __x <= __y)
HS_COMPARES(gt, __x > __y) HS_COMPARES(ge, __x >= __y)
// clang-format on
#undef HS_COMPARES

                                                        HS_INTRINSIC bool __hisnan(HS_ONE __a) {
    return float(__a) != float(__a);
}
HS_INTRINSIC int __hisinf(HS_ONE __a) {
    return (float(__a) == INFINITY) - (float(__a) == -INFINITY);
}
HS_INTRINSIC HS_TWO __hisnan2(HS_TWO __a) {
    return HS_PAIR(float(__hisnan(__a.x)), float(__hisnan(__a.y)));
}

// Each element is added atomically by itself, which is all that CUDA promises of a pair.
HS_INTRINSIC HS_ONE atomicAdd(HS_ONE *__at, HS_ONE __a) {
    unsigned short *__bits = (unsigned short *)__at,
                   __old = __atomic_load_n(__bits, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(__bits, &__old, HS_BITS(__hadd(HS_FROM_BITS(__old), __a)),
                                        true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
    return HS_FROM_BITS(__old);
}
HS_INTRINSIC HS_TWO atomicAdd(HS_TWO *__at, HS_TWO __a) {
    return HS_PAIR(atomicAdd(&__at->x, __a.x), atomicAdd(&__at->y, __a.y));
}

#undef HS_PAIR
#undef HS_FROM_BITS
#undef HS_BITS
#undef HS_ROUNDED
#undef HS_WHOLE
#undef HS_OF_ONE
#undef HS_OF_TWO
#undef HS_OF_THREE
#undef HS_MATH
#undef HS_ARITHMETIC
#undef HS_COMPARE
#undef HS_ONE
#undef HS_TWO
#undef HS_NAME
