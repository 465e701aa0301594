/* What the vector operations compute, lane by lane. Only vector_ops.c includes this.
 *
 * Integers arrive extended to 64 bits, so a result that overflows its type can still be clamped.
 * Floats arrive as doubles, which hold enough bits for one more rounding to be the right one. */
#pragma once
#include "numbers.h"
#include "vector.h"

/* Defines an operation whose result's `member` is `expression` of the sources a, b and c. */
#define OPERATION(name, member, expression)                                                        \
    static void name(struct lanes *lanes) {                                                        \
        for (u32 lane = 0, count = lanes->count; lane < count; lane++) {                           \
            __attribute__((unused)) union value a = lanes->in[0][lane], b = lanes->in[1][lane],    \
                                                c = lanes->in[2][lane];                            \
            lanes->out[lane].member = (expression);                                                \
        }                                                                                          \
    }

/* The same, for an operation that computes in 128 bits and carries out of `bits` of them. */
#define CARRYING(name, bits, expression)                                                           \
    static void name(struct lanes *lanes) {                                                        \
        u64 carries = 0;                                                                           \
        for (u32 lane = 0, count = lanes->count; lane < count; lane++) {                           \
            __attribute__((unused)) union value a = lanes->in[0][lane], b = lanes->in[1][lane],    \
                                                c = lanes->in[2][lane];                            \
            __int128 result = (expression);                                                        \
            lanes->out[lane].u = result;                                                           \
            carries |= (u64)BIT(result, bits) << lane;                                             \
        }                                                                                          \
        lanes->carries = carries;                                                                  \
    }

/* ---- Integers ---- */

static i64 median(i64 a, i64 b, i64 c) { return MAX(MIN(a, b), MIN(MAX(a, b), c)); }
static u32 pack(u16 low, u16 high) { return low | (u32)high << 16; }

static i64 element(u32 word, u32 index, u32 bits, bool is_signed) {
    u64 value = BITS(word, index * bits, bits);
    return is_signed ? sign_extend(value, bits) : (i64)value;
}

static i64 dot(u32 a, u32 b, u32 bits, bool is_signed) {
    i64 sum = 0;
    for (u32 i = 0; i < 32 / bits; i++)
        sum += element(a, i, bits, is_signed) * element(b, i, bits, is_signed);
    return sum;
}

static i64 differences(u32 a, u32 b, u32 bits, bool skip_zeros) {
    i64 sum = 0;
    for (u32 i = 0; i < 32 / bits; i++) {
        i64 reference = element(b, i, bits, false);
        if (reference || !skip_zeros) sum += llabs(element(a, i, bits, false) - reference);
    }
    return sum;
}

static u32 average_bytes(u32 a, u32 b, u32 round_up) {
    u32 result = 0;
    for (u32 at = 0; at < 32; at += 8)
        result |= (BITS(a, at, 8) + BITS(b, at, 8) + BIT(round_up, at)) / 2 << at;
    return result;
}

static u8 pick_byte(u64 bytes, u8 selector) {
    if (selector < 8) return bytes >> 8 * selector;
    if (selector < 12) return -BIT(bytes, 16 * (selector - 8) + 15);
    return selector == 12 ? 0 : 0xff;
}

static u32 pick_bytes(u64 bytes, u32 selectors) {
    u32 result = 0;
    for (u32 at = 0; at < 32; at += 8)
        result |= (u32)pick_byte(bytes, selectors >> at) << at;
    return result;
}

OPERATION(mov, u, a.u)
OPERATION(cndmask, u, c.u ? b.u : a.u)
OPERATION(add, i, a.i + b.i)
OPERATION(sub, i, a.i - b.i)
OPERATION(subrev, i, b.i - a.i)
OPERATION(add3, i, a.i + b.i + c.i)
CARRYING(add_co, 32, a.i + b.i)
CARRYING(sub_co, 32, a.i - b.i)
CARRYING(subrev_co, 32, b.i - a.i)
CARRYING(addc_co, 32, a.i + b.i + c.i)
CARRYING(subb_co, 32, a.i - b.i - c.i)
CARRYING(subbrev_co, 32, b.i - a.i - c.i)
CARRYING(mad_u64, 64, (__int128)(a.u *b.u) + c.u)
CARRYING(mad_i64, 64, (__int128)(a.i *b.i) + c.i)
OPERATION(mul, i, (a.i * b.i))
OPERATION(mul_hi, i, (a.i * b.i) >> 32)
OPERATION(mad, i, (a.i * b.i) + c.i)
OPERATION(mul_i24, i, sign_extend(a.u, 24) * sign_extend(b.u, 24))
OPERATION(mul_u24, u, BITS(a.u, 0, 24) * BITS(b.u, 0, 24))
OPERATION(mul_hi_i24, i, sign_extend(a.u, 24) * sign_extend(b.u, 24) >> 32)
OPERATION(mul_hi_u24, u, BITS(a.u, 0, 24) * BITS(b.u, 0, 24) >> 32)
OPERATION(mad_i24, i, sign_extend(a.u, 24) * sign_extend(b.u, 24) + c.i)
OPERATION(mad_u24, u, BITS(a.u, 0, 24) * BITS(b.u, 0, 24) + c.u)
OPERATION(min, i, MIN(a.i, b.i))
OPERATION(max, i, MAX(a.i, b.i))
OPERATION(min3, i, MIN(MIN(a.i, b.i), c.i))
OPERATION(max3, i, MAX(MAX(a.i, b.i), c.i))
OPERATION(med3, i, median(a.i, b.i, c.i))
OPERATION(bit_and, u, (a.u & b.u))
OPERATION(bit_or, u, a.u | b.u)
OPERATION(bit_xor, u, a.u ^ b.u)
OPERATION(bit_xnor, u, ~(a.u ^ b.u))
OPERATION(bit_not, u, ~a.u)
OPERATION(or3, u, a.u | b.u | c.u)
OPERATION(and_or, u, (a.u & b.u) | c.u)
OPERATION(xad, u, (a.u ^ b.u) + c.u)
OPERATION(lshlrev16, u, b.u << a.u % 16)
OPERATION(lshlrev32, u, b.u << a.u % 32)
OPERATION(lshlrev64, u, b.u << a.u % 64)
OPERATION(shrrev16, i, b.i >> a.u % 16)
OPERATION(shrrev32, i, b.i >> a.u % 32)
OPERATION(lshrrev64, u, b.u >> a.u % 64)
OPERATION(ashrrev64, i, b.i >> a.u % 64)
OPERATION(lshl_add32, u, (a.u << b.u % 32) + c.u)
OPERATION(lshl_add64, u, (a.u << b.u % 8) + c.u)
OPERATION(add_lshl, u, (a.u + b.u) << c.u % 32)
OPERATION(lshl_or, u, a.u << b.u % 32 | c.u)
OPERATION(bfe_unsigned, u, BITS(a.u, b.u % 32, c.u % 32))
OPERATION(bfe_signed, i, sign_extend(a.i >> b.u % 32, c.u % 32))
OPERATION(bfi, u, (a.u & b.u) | (~a.u & c.u))
OPERATION(bfm, u, low_mask(a.u % 32) << b.u % 32)
OPERATION(bfrev, u, reverse_bits(a.u, 32))
OPERATION(ffbh_unsigned, i, leading_zeros(a.u, 32))
OPERATION(ffbh_signed, i, leading_zeros(a.i < 0 ? ~a.u : a.u, 32))
OPERATION(ffbl, i, trailing_zeros(a.u))
OPERATION(bcnt, u, __builtin_popcount(a.u) + b.u)
OPERATION(mbcnt_lo, u, __builtin_popcount(a.u &low_mask(lane)) + b.u)
OPERATION(mbcnt_hi, u, __builtin_popcount(a.u &low_mask(lane) >> 32) + b.u)
OPERATION(alignbit, u, (a.u << 32 | b.u) >> c.u % 32)
OPERATION(alignbyte, u, (a.u << 32 | b.u) >> c.u % 4 * 8)
OPERATION(perm, u, pick_bytes(a.u << 32 | b.u, c.u))
OPERATION(lerp, u, average_bytes(a.u, b.u, c.u))
OPERATION(sad8, i, differences(a.u, b.u, 8, false) + c.i)
OPERATION(sad8_hi, i, (differences(a.u, b.u, 8, false) << 16) + c.i)
OPERATION(sad16, i, differences(a.u, b.u, 16, false) + c.i)
OPERATION(sad32, i, llabs(a.i - b.i) + c.i)
OPERATION(msad8, i, differences(a.u, b.u, 8, true) + c.i)
OPERATION(dot_i16, i, dot(a.u, b.u, 16, true) + c.i)
OPERATION(dot_u16, i, dot(a.u, b.u, 16, false) + c.i)
OPERATION(dot_i8, i, dot(a.u, b.u, 8, true) + c.i)
OPERATION(dot_u8, i, dot(a.u, b.u, 8, false) + c.i)
OPERATION(dot_i4, i, dot(a.u, b.u, 4, true) + c.i)
OPERATION(dot_u4, i, dot(a.u, b.u, 4, false) + c.i)
OPERATION(pack_u16, u, pack(MIN(a.u, UINT16_MAX), MIN(b.u, UINT16_MAX)))
OPERATION(pack_i16, u, pack(median(a.i, INT16_MIN, INT16_MAX), median(b.i, INT16_MIN, INT16_MAX)))
OPERATION(sat_pk_u8, u, median((i16)a.u, 0, 255) | median((i16)(a.u >> 16), 0, 255) << 8)

/* ---- Floats ---- */

/* A number beats a NaN, and -0 is less than +0. */
static double lesser(double a, double b) {
    return isnan(b) || a < b || (a == b && signbit(a)) ? a : b;
}
static double greater(double a, double b) { return -lesser(-a, -b); }

static double middle(double a, double b, double c) {
    if (isnan(a) || isnan(b) || isnan(c)) return lesser(lesser(a, b), c);
    return greater(lesser(a, b), lesser(greater(a, b), c));
}

/* A tiny negative number's fraction would otherwise round to 1. */
static double fraction(double x, double below_one) {
    double rest = x - floor(x);
    return rest > below_one ? below_one : rest;
}

static int exponent_of(double x) { return x != 0 && isfinite(x) ? ilogb(x) + 1 : 0; }
static double radians(double turns) { return 2 * M_PI * remainder(turns, 1); }
static double half_of(u32 word, u32 index) { return f16_value(word >> 16 * index); }

static u16 fma_half(u32 a, u32 b, u32 c, u32 index) {
    return f16_bits(fma(half_of(a, index), half_of(b, index), half_of(c, index)));
}

/* 53 bits of 2 / pi, from where they matter in reducing x to a quadrant. */
static double two_over_pi_segment(double x, u32 segment) {
    static const u64 digits[] = {
        0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
        0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484,
        0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f,
        0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d, 0x7527bac7ebe5f17b,
        0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
    int exponent = BITS(f64_bits(x), 52, 11);
    int first = segment % 32 * 53 + MAX(exponent - 1077, 0);
    u64 bits = 0;
    for (u32 at = first; at < first + 53u; at++)
        bits = bits << 1 | (at / 64 < LENGTH(digits) && BIT(digits[at / 64], 63 - at % 64));
    return ldexp(bits, -53 - first + (exponent >= 1968 ? 128 : 0));
}

OPERATION(f_add, f, a.f + b.f)
OPERATION(f_sub, f, a.f - b.f)
OPERATION(f_subrev, f, b.f - a.f)
OPERATION(f_mul, f, (a.f * b.f))
OPERATION(f_mul_legacy, f, a.f == 0 || b.f == 0 ? 0 : a.f * b.f)
OPERATION(f_fma, f, fma(a.f, b.f, c.f))
OPERATION(f_fma32, f, fmaf(a.f, b.f, c.f)) /* through a double it would round twice */
OPERATION(f_mad32, f, (float)(a.f *b.f) + c.f)
OPERATION(f_mad_legacy, f, (a.f == 0 || b.f == 0 ? 0 : (float)(a.f * b.f)) + c.f)
OPERATION(f_mad16, f, f16_value(f16_bits(a.f *b.f)) + c.f)
OPERATION(f_pk_fma, u, pack(fma_half(a.u, b.u, c.u, 0), fma_half(a.u, b.u, c.u, 1)))
OPERATION(f_dot, f, half_of(a.u, 0) * half_of(b.u, 0) + half_of(a.u, 1) * half_of(b.u, 1) + c.f)
OPERATION(f_min, f, lesser(a.f, b.f))
OPERATION(f_max, f, greater(a.f, b.f))
OPERATION(f_min3, f, lesser(lesser(a.f, b.f), c.f))
OPERATION(f_max3, f, greater(greater(a.f, b.f), c.f))
OPERATION(f_med3, f, middle(a.f, b.f, c.f))
OPERATION(f_trunc, f, trunc(a.f))
OPERATION(f_ceil, f, ceil(a.f))
OPERATION(f_floor, f, floor(a.f))
OPERATION(f_rndne, f, rint(a.f))
OPERATION(f_fract16, f, fraction(a.f, 1 - 0x1p-11))
OPERATION(f_fract32, f, fraction(a.f, 1 - 0x1p-24))
OPERATION(f_fract64, f, fraction(a.f, 1 - 0x1p-53))
OPERATION(f_ldexp, f, ldexp(a.f, b.i))
OPERATION(f_exponent, i, exponent_of(a.f))
OPERATION(f_mantissa, f, ldexp(a.f, -exponent_of(a.f)))
OPERATION(f_rcp, f, 1 / a.f)
OPERATION(f_rsq, f, 1 / sqrt(a.f))
OPERATION(f_sqrt, f, sqrt(a.f))
OPERATION(f_exp, f, exp2(a.f))
OPERATION(f_log, f, log2(a.f))
OPERATION(f_sin, f, sin(radians(a.f)))
OPERATION(f_cos, f, cos(radians(a.f)))
OPERATION(f_trig_preop, f, two_over_pi_segment(a.f, b.u))

/* Division is div_scale, some refinement, div_fmas and div_fixup, and ends correctly rounded.
 * The last step is given both operands, so here it divides and the first never has to scale. */
OPERATION(f_div_fixup, f, c.f / b.f)

/* ---- Conversions ---- */

static i64 to_integer(double x, double lowest, double highest) {
    return isnan(x) ? 0 : (i64)MIN(MAX(x, lowest), highest);
}

static i64 to_snorm(double x) { return to_integer(rint(x * INT16_MAX), -INT16_MAX, INT16_MAX); }
static i64 to_unorm(double x) { return to_integer(rint(x * UINT16_MAX), 0, UINT16_MAX); }

static u32 insert_byte(u32 word, u32 index, u8 byte) {
    return (word & ~(0xffu << 8 * index)) | (u32)byte << 8 * index;
}

static u64 unpack_f8(u16 bytes, int fraction_bits) {
    return f32_bits(f8_value(bytes, fraction_bits)) |
           (u64)f32_bits(f8_value(bytes >> 8, fraction_bits)) << 32;
}

OPERATION(from_fp8, f, f8_value(a.u, FP8_FRACTION))
OPERATION(from_bf8, f, f8_value(a.u, BF8_FRACTION))
OPERATION(unpack_fp8, u, unpack_f8(a.u, FP8_FRACTION))
OPERATION(unpack_bf8, u, unpack_f8(a.u, BF8_FRACTION))
OPERATION(pack_fp8, u, f8_bits(a.f, FP8_FRACTION) | f8_bits(b.f, FP8_FRACTION) << 8)
OPERATION(pack_bf8, u, f8_bits(a.f, BF8_FRACTION) | f8_bits(b.f, BF8_FRACTION) << 8)
OPERATION(from_integer, f, a.i)
OPERATION(from_byte0, f, BITS(a.u, 0, 8))
OPERATION(from_byte1, f, BITS(a.u, 8, 8))
OPERATION(from_byte2, f, BITS(a.u, 16, 8))
OPERATION(from_byte3, f, BITS(a.u, 24, 8))
OPERATION(from_sixteenths, f, sign_extend(a.u, 4) / 16.0)
OPERATION(to_i16, i, to_integer(a.f, INT16_MIN, INT16_MAX))
OPERATION(to_u16, i, to_integer(a.f, 0, UINT16_MAX))
OPERATION(to_i32, i, to_integer(a.f, INT32_MIN, INT32_MAX))
OPERATION(to_u32, i, to_integer(a.f, 0, UINT32_MAX))
OPERATION(round_to_i32, i, to_integer(floor(a.f + 0.5), INT32_MIN, INT32_MAX))
OPERATION(floor_to_i32, i, to_integer(floor(a.f), INT32_MIN, INT32_MAX))
OPERATION(snorm, i, to_snorm(a.f))
OPERATION(unorm, i, to_unorm(a.f))
OPERATION(pack_snorm, u, pack(to_snorm(a.f), to_snorm(b.f)))
OPERATION(pack_unorm, u, pack(to_unorm(a.f), to_unorm(b.f)))
OPERATION(pack_halves, u, pack(f16_bits(a.f), f16_bits(b.f)))
OPERATION(pack_truncated, u, pack(f16_round(a.f, true), f16_round(b.f, true)))
OPERATION(pack_byte, u, insert_byte(c.u, b.u % 4, to_integer(rint(a.f), 0, 255)))

/* ---- Comparisons ---- */

/* The low bits of a comparison's opcode say which of these outcomes make it true. */
enum { LESS, EQUAL, GREATER, UNORDERED };
#define ORDER(a, b) ((a) < (b) ? LESS : (a) == (b) ? EQUAL : (a) > (b) ? GREATER : UNORDERED)

/* The bit that stands for a number's class in v_cmp_class's mask. */
static u32 class_of(u64 bits, u32 exponent_bits, u32 fraction_bits) {
    enum { SIGNALING_NAN, QUIET_NAN, MINUS_ZERO = 5, PLUS_ZERO };
    enum { ZERO, DENORMAL, NORMAL, INFINITE } size;
    u64 exponent = BITS(bits, fraction_bits, exponent_bits), rest = BITS(bits, 0, fraction_bits);
    if (exponent == low_mask(exponent_bits)) {
        if (rest) return BIT(rest, fraction_bits - 1) ? QUIET_NAN : SIGNALING_NAN;
        size = INFINITE;
    } else {
        size = exponent ? NORMAL : rest ? DENORMAL : ZERO;
    }
    return BIT(bits, exponent_bits + fraction_bits) ? MINUS_ZERO - size : PLUS_ZERO + size;
}

OPERATION(compare_floats, u, BIT(lanes->opcode, ORDER(a.f, b.f)))
OPERATION(compare_signed, u, BIT(lanes->opcode, ORDER(a.i, b.i)))
OPERATION(compare_unsigned, u, BIT(lanes->opcode, ORDER(a.u, b.u)))
OPERATION(class16, u, BIT(b.u, class_of(a.u, 5, 10)))
OPERATION(class32, u, BIT(b.u, class_of(a.u, 8, 23)))
OPERATION(class64, u, BIT(b.u, class_of(a.u, 11, 52)))
