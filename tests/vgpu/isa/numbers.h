/* Bit patterns of floating-point numbers, and bit counts that both ALUs need. */
#pragma once
#include "vgpu.h"
#include <math.h>

static inline float f32_value(u32 bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline u32 f32_bits(float value) {
    u32 bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline double f64_value(u64 bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline u64 f64_bits(double value) {
    u64 bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline double f16_value(u16 bits) {
    u32 exponent = BITS(bits, 10, 5), fraction = BITS(bits, 0, 10);
    double size = exponent ? (double)((u64)(1024 + fraction) << (exponent - 1)) : fraction;
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return (BIT(bits, 15) ? -size : size) * 0x1p-24;
}

static inline u16 f16_round(double value, bool toward_zero) {
    enum { LARGEST = 0x7bff, INFINITE = 0x7c00, QUIET_NAN = 0x7e00 };
    u16 sign = signbit(value) ? 0x8000 : 0;
    if (!isfinite(value)) return sign | (isnan(value) ? QUIET_NAN : INFINITE);
    int exponent = MAX((int)BITS(f64_bits(value), 52, 11) - 1023, -14);
    double scaled = ldexp(fabs(value), 10 - exponent);
    /* The leading 1, and a carry out of the fraction, land in the exponent field. */
    u32 size = ((exponent + 14) << 10) + (u32)(toward_zero ? scaled : rint(scaled));
    return sign | MIN(size, toward_zero ? (u32)LARGEST : (u32)INFINITE);
}

static inline u16 f16_bits(double value) { return f16_round(value, false); }

static inline u16 bf16_bits(float value) {
    u32 bits = f32_bits(value);
    return isnan(value) ? 0x7fc0 : (bits + 0x7fff + BIT(bits, 16)) >> 16;
}

/* The 8-bit floats of gfx942 have no infinity, and their one NaN is where -0 would be. */
enum { FP8_FRACTION = 3, BF8_FRACTION = 2, F8_NAN = 0x80 };

static inline int f8_least_exponent(int fraction_bits) { return 1 - (64 >> fraction_bits); }

static inline double f8_value(u8 bits, int fraction_bits) {
    if (bits == F8_NAN) return NAN;
    int exponent = BITS(bits, 0, 7) >> fraction_bits;
    u32 digits = BITS(bits, 0, fraction_bits) | (exponent > 0) << fraction_bits;
    double size =
        ldexp(digits, MAX(exponent - 1, 0) + f8_least_exponent(fraction_bits) - fraction_bits);
    return BIT(bits, 7) ? -size : size;
}

static inline u8 f8_bits(double value, int fraction_bits) {
    if (!isfinite(value)) return F8_NAN;
    int least = f8_least_exponent(fraction_bits), exponent = MAX(ilogb(value), least);
    u32 size = ((exponent - least) << fraction_bits) +
               (u32)rint(ldexp(fabs(value), fraction_bits - exponent));
    if (size >= F8_NAN) return F8_NAN;
    return size && value < 0 ? size | 0x80 : size;
}

/* These two give -1 when no bit is set. */
static inline i32 leading_zeros(u64 value, u32 bits) {
    return value ? __builtin_clzll(value << (64 - bits)) : -1;
}

static inline i32 trailing_zeros(u64 value) { return value ? __builtin_ctzll(value) : -1; }

static inline u64 reverse_bits(u64 value, u32 bits) {
    u64 reversed = 0;
    for (u32 i = 0; i < bits; i++)
        reversed = reversed << 1 | BIT(value, i);
    return reversed;
}
