/* The dense matrix instructions (MFMA): D = A * B + C, for each of several square blocks.
 *
 * The layouts are those that AMD's matrix instruction calculator gives. EXEC has no effect. */
#include "numbers.h"
#include "wave.h"

enum factor { INT8, FP8, BF8, HALF, BFLOAT, SINGLE, XF32, DOUBLE };
enum { GFX90A = 1, GFX942 = 2, BOTH = 3 };
enum { MOST_FACTORS = 8 * LANES, MOST_RESULTS = 32 * LANES };

struct shape {
    u8 processors; /* 0 where there is no such instruction */
    u8 size, depth, blocks;
    enum factor a, b;
};

// clang-format off
#define OF(type) type, type
static const struct shape shapes[128] = {
    [0x3e] = {GFX942, 16,  8,  1, OF(XF32)},   [0x3f] = {GFX942, 32,  4, 1, OF(XF32)},
    [0x40] = {BOTH,   32,  1,  2, OF(SINGLE)}, [0x41] = {BOTH,   16,  1, 4, OF(SINGLE)},
    [0x42] = {BOTH,    4,  1, 16, OF(SINGLE)},
    [0x44] = {BOTH,   32,  2,  1, OF(SINGLE)}, [0x45] = {BOTH,   16,  4, 1, OF(SINGLE)},
    [0x48] = {BOTH,   32,  4,  2, OF(HALF)},   [0x49] = {BOTH,   16,  4, 4, OF(HALF)},
    [0x4a] = {BOTH,    4,  4, 16, OF(HALF)},
    [0x4c] = {BOTH,   32,  8,  1, OF(HALF)},   [0x4d] = {BOTH,   16, 16, 1, OF(HALF)},
    [0x50] = {BOTH,   32,  4,  2, OF(INT8)},   [0x51] = {BOTH,   16,  4, 4, OF(INT8)},
    [0x52] = {BOTH,    4,  4, 16, OF(INT8)},
    [0x54] = {GFX90A, 32,  8,  1, OF(INT8)},   [0x55] = {GFX90A, 16, 16, 1, OF(INT8)},
    [0x56] = {GFX942, 32, 16,  1, OF(INT8)},   [0x57] = {GFX942, 16, 32, 1, OF(INT8)},
    [0x5d] = {GFX942, 32,  4,  2, OF(BFLOAT)}, [0x5e] = {GFX942, 16,  4, 4, OF(BFLOAT)},
    [0x5f] = {GFX942,  4,  4, 16, OF(BFLOAT)},
    [0x60] = {GFX942, 32,  8,  1, OF(BFLOAT)}, [0x61] = {GFX942, 16, 16, 1, OF(BFLOAT)},
    [0x63] = {GFX90A, 32,  4,  2, OF(BFLOAT)}, [0x64] = {GFX90A, 16,  4, 4, OF(BFLOAT)},
    [0x65] = {GFX90A,  4,  4, 16, OF(BFLOAT)},
    [0x66] = {GFX90A, 32,  8,  1, OF(BFLOAT)}, [0x67] = {GFX90A, 16, 16, 1, OF(BFLOAT)},
    [0x68] = {GFX90A, 32,  2,  2, OF(BFLOAT)}, [0x69] = {GFX90A, 16,  2, 4, OF(BFLOAT)},
    [0x6b] = {GFX90A,  4,  2, 16, OF(BFLOAT)},
    [0x6c] = {GFX90A, 32,  4,  1, OF(BFLOAT)}, [0x6d] = {GFX90A, 16,  8, 1, OF(BFLOAT)},
    [0x6e] = {BOTH,   16,  4,  1, OF(DOUBLE)}, [0x6f] = {BOTH,    4,  4, 4, OF(DOUBLE)},
    [0x70] = {GFX942, 16, 32,  1, BF8, BF8},   [0x71] = {GFX942, 16, 32, 1, BF8, FP8},
    [0x72] = {GFX942, 16, 32,  1, FP8, BF8},   [0x73] = {GFX942, 16, 32, 1, FP8, FP8},
    [0x74] = {GFX942, 32, 16,  1, BF8, BF8},   [0x75] = {GFX942, 32, 16, 1, BF8, FP8},
    [0x76] = {GFX942, 32, 16,  1, FP8, BF8},   [0x77] = {GFX942, 32, 16, 1, FP8, FP8},
};
// clang-format on

struct place {
    u32 reg, lane;
};

static const struct shape *find_shape(u32 word) {
    const struct shape *shape = &shapes[BITS(word, 16, 7)];
    return shape->processors & (settings.gfx942 ? GFX942 : GFX90A) ? shape : NULL;
}

bool is_matrix(u32 word) { return find_shape(word); }

/* The nth of the values that a lane holds, from a register on. */
static double factor(const struct wave *w, enum factor type, u32 reg, u32 lane, u32 n) {
    u8 byte = w->v[reg + n / 4][lane] >> 8 * (n % 4);
    u16 half = w->v[reg + n / 2][lane] >> 16 * (n % 2);
    switch (type) {
    case INT8: return sign_extend(byte, 8);
    case FP8: return f8_value(byte, FP8_FRACTION);
    case BF8: return f8_value(byte, BF8_FRACTION);
    case HALF: return f16_value(half);
    case BFLOAT: return f32_value((u32)half << 16);
    case SINGLE: return f32_value(w->v[reg + n][lane]);
    case XF32: return f32_value(w->v[reg + n][lane] & ~low_mask(13));
    default: return f64_value(vector_pair(w, reg, lane));
    }
}

/* BLGP: which lane's part of B a lane gets. */
static u32 shuffled(u32 pattern, u32 lane) {
    if (pattern >= 4) return lane % 16 + 16 * (pattern - 4);
    if (pattern == 3) return (lane + 16) % LANES;
    return pattern ? lane % 32 + 32 * (pattern - 1) : lane;
}

/* Reads A by rows or B by columns, as [block][row][depth]. */
static void read_factors(const struct wave *w, const struct shape *s, u32 source, u32 pattern,
                         double *out) {
    u32 reg = BITS(w->word[1], 9 * source, 8) + AGPR * BIT(w->word[1], 27 + source);
    u32 rows = s->blocks * s->size, each = rows * s->depth / LANES;
    for (u32 row = 0; row < rows; row++) {
        for (u32 k = 0; k < s->depth; k++) {
            u32 lane = shuffled(pattern, k / each * rows + row);
            *out++ = factor(w, source ? s->b : s->a, reg, lane, k % each);
        }
    }
}

/* A lane holds runs of four rows of a column, or single rows of doubles. */
static struct place result_place(const struct shape *s, u32 block, u32 row, u32 column) {
    u32 size = s->size, height = s->a == DOUBLE ? 1 : 4, run = row / height;
    if (size == 4) return (struct place){row % height, (run * s->blocks + block) * size + column};
    u32 runs = LANES / size, n = block * size * size / LANES + run / runs * height + row % height;
    return (struct place){s->a == DOUBLE ? 2 * n : n, run % runs * size + column};
}

static double addend(struct wave *w, enum type type, u32 file, struct place at) {
    u32 operand = BITS(w->word[1], 18, 9);
    u64 bits = operand >= VGPR ? vector_pair(w, file + operand - VGPR + at.reg, at.lane)
                               : scalar_operand(w, operand, type);
    return type == F64 ? f64_value(bits) : type == F32 ? f32_value(bits) : (double)(i32)bits;
}

static void write_result(struct wave *w, enum type type, u32 first, struct place at, double sum) {
    u64 bits = type == F64 ? f64_bits(sum) : type == F32 ? f32_bits(sum) : (u64)(i64)sum;
    w->v[first + at.reg][at.lane] = bits;
    if (type == F64) w->v[first + at.reg + 1][at.lane] = bits >> 32;
}

enum outcome run_matrix(struct wave *w) {
    const struct shape *s = find_shape(w->word[0]);
    enum type type = s->a == DOUBLE ? F64 : s->a == INT8 ? I32 : F32;
    u32 size = s->size, count = s->blocks * size * size, file = AGPR * BIT(w->word[0], 15);
    /* CBSZ and ABID: the blocks of each group all take A from one of them. */
    u32 group = 1u << BITS(w->word[0], 8, 3), chosen = BITS(w->word[0], 11, 4);
    if (group > s->blocks || chosen >= group) return BAD_INSTRUCTION;
    /* For doubles, gfx942 takes BLGP's bits to negate A, B and C. */
    u32 pattern = BITS(w->word[1], 29, 3), negated = type == F64 && settings.gfx942 ? pattern : 0;
    double a[MOST_FACTORS], b[MOST_FACTORS], sums[MOST_RESULTS];
    struct place places[MOST_RESULTS];
    read_factors(w, s, 0, 0, a);
    read_factors(w, s, 1, type == F64 ? 0 : pattern, b);
    double sign = BIT(negated, 0) == BIT(negated, 1) ? 1 : -1;
    for (u32 n = 0; n < count; n++) {
        u32 block = n / size / size, row = n / size % size, column = n % size;
        const double *x = &a[((block - block % group + chosen) * size + row) * s->depth];
        const double *y = &b[(block * size + column) * s->depth];
        places[n] = result_place(s, block, row, column);
        double sum = addend(w, type, file, places[n]) * (BIT(negated, 2) ? -1 : 1);
        for (u32 k = 0; k < s->depth; k++) /* only a product of doubles can be inexact */
            sum = type == F64 ? fma(sign * x[k], y[k], sum) : sum + x[k] * y[k];
        sums[n] = sum;
    }
    for (u32 n = 0; n < count; n++) /* only now, since D may overlap C */
        write_result(w, type, file + BITS(w->word[0], 0, 8), places[n], sums[n]);
    return OK;
}
