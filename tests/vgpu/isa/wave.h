/* A wavefront of gfx90a or gfx942, and the units that execute its instructions. */
#pragma once
#include "dispatch.h"

#define LANES 64
#define AGPR 256    /* where the accumulation registers start in a wave's vector file */
#define OVERHANG 32 /* spare registers, so that a wide operand cannot leave its array */

/* Operand numbers, as instructions encode them. Those below 128 are scalar registers. */
enum {
    VCC = 106,
    M0 = 124,
    EXEC = 126,
    CONSTANT_ZERO = 128,
    CONSTANT_64 = 192,
    CONSTANT_MINUS_16 = 208,
    SHARED_BASE = 235,
    SHARED_LIMIT,
    PRIVATE_BASE,
    PRIVATE_LIMIT,
    FIRST_FLOAT_CONSTANT = 240,
    LAST_FLOAT_CONSTANT = 248,
    SDWA_FOLLOWS,
    DPP_FOLLOWS,
    VCC_IS_ZERO,
    EXEC_IS_ZERO,
    SCC,
    LITERAL = 255,
    VGPR = 256,
};

/* Bits of the MODE register. */
enum { MODE_F32_DENORMALS_IN = 4, MODE_F32_DENORMALS_OUT = 5, MODE_GPR_INDEXING = 27 };

/* In a buffer descriptor's last word. Only the private segment's descriptor has it. */
#define BUFFER_ADDS_LANE (1u << 23)

enum type { NONE, U16, I16, F16, U32, I32, F32, U64, I64, F64, LANE_BIT };

struct wave {
    u32 s[CONSTANT_ZERO + OVERHANG];
    u64 pc;
    u32 word[2]; /* the instruction in hand; the second may be a literal */
    u32 mode, slot;
    bool scc;
    bool bad_operand;
    bool observed; /* it has read something that the world outside can change */
    bool produced; /* it has written something that the world outside can see */
    enum { READY, SLEEPING, AT_BARRIER, ENDED } state;
    u8 *lds, *scratch;
    const struct dispatch *dispatch;
    u32 v[2 * AGPR + OVERHANG][LANES];
};

#define EACH_LANE(lane, mask)                                                                      \
    for (u64 left_ = (mask), lane; left_ && (lane = __builtin_ctzll(left_), true);                 \
         left_ &= left_ - 1)

static inline u32 type_bits(enum type type) { return type <= F16 ? 16 : type <= F32 ? 32 : 64; }
static inline bool is_float(enum type type) { return type == F16 || type == F32 || type == F64; }
static inline bool is_signed(enum type type) { return type == I16 || type == I32 || type == I64; }
static inline u64 low_mask(u32 bits) { return bits >= 64 ? UINT64_MAX : (1ull << bits) - 1; }

static inline i64 sign_extend(u64 value, u32 bits) {
    return bits ? (i64)(value << (64 - bits)) >> (64 - bits) : 0;
}

static inline u64 scalar_pair(const struct wave *w, u32 reg) {
    return w->s[reg] | (u64)w->s[reg + 1] << 32;
}

static inline void set_scalar_pair(struct wave *w, u32 reg, u64 value) {
    w->s[reg] = value;
    w->s[reg + 1] = value >> 32;
}

static inline u64 vector_pair(const struct wave *w, u32 reg, u32 lane) {
    return w->v[reg][lane] | (u64)w->v[reg + 1][lane] << 32;
}

static inline u64 exec_mask(const struct wave *w) { return scalar_pair(w, EXEC); }

/* decode.c */
enum outcome wave_step(struct wave *w);
u64 scalar_operand(struct wave *w, u32 operand, enum type type);

/* One for each encoding: scalar.c, vector_decode.c, lds.c and memory_ops.c */
enum outcome run_sop1(struct wave *w);
enum outcome run_sop2(struct wave *w);
enum outcome run_sopk(struct wave *w);
enum outcome run_sopc(struct wave *w);
enum outcome run_sopp(struct wave *w);
enum outcome run_vop1(struct wave *w);
enum outcome run_vop2(struct wave *w);
enum outcome run_vopc(struct wave *w);
enum outcome run_vop3(struct wave *w);
enum outcome run_vop3p(struct wave *w);
enum outcome run_ds(struct wave *w);
enum outcome run_smem(struct wave *w);
enum outcome run_flat(struct wave *w);
enum outcome run_mubuf(struct wave *w);
bool vop2_has_constant(u32 word);
bool sopk_has_constant(u32 word);

/* matrix.c. These share VOP3P's encoding. */
bool is_matrix(u32 word);
enum outcome run_matrix(struct wave *w);
