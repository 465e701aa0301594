/* The scalar ALU and program control: SOP2, SOP1, SOPK, SOPC and SOPP. */
#include "numbers.h"
#include "wave.h"

static enum outcome write_result(struct wave *w, u64 value, bool wide) {
    u32 reg = BITS(w->word[0], 16, 7);
    w->s[reg] = value;
    if (wide) w->s[reg + 1] = value >> 32;
    return OK;
}

static enum outcome write_with_scc(struct wave *w, u64 value, bool wide, bool scc) {
    w->scc = scc;
    return write_result(w, value, wide);
}

static enum outcome write_logical(struct wave *w, u64 value, bool wide) {
    return write_with_scc(w, value, wide, wide ? value != 0 : (u32)value != 0);
}

static enum outcome write_carrying(struct wave *w, u64 value) {
    return write_with_scc(w, value, false, value >> 32);
}

static enum outcome write_overflowing(struct wave *w, i64 value) {
    return write_with_scc(w, value, false, value != (i32)value);
}

static enum outcome write_choice(struct wave *w, bool first, u32 a, u32 b) {
    return write_with_scc(w, first ? a : b, false, first);
}

static u64 source(struct wave *w, u32 index, enum type type) {
    return scalar_operand(w, BITS(w->word[0], 8 * index, 8), type);
}

/* ---- SOP2 ---- */

// clang-format off
enum {
    S_ADD_U32, S_SUB_U32, S_ADD_I32, S_SUB_I32, S_ADDC_U32, S_SUBB_U32,
    S_MIN_I32, S_MIN_U32, S_MAX_I32, S_MAX_U32,
    /* Each of these has its 32-bit form at the number given, and its 64-bit form at the next. */
    S_CSELECT = 10, S_AND = 12, S_OR = 14, S_XOR = 16, S_ANDN2 = 18, S_ORN2 = 20, S_NAND = 22,
    S_NOR = 24, S_XNOR = 26, S_LSHL = 28, S_LSHR = 30, S_ASHR = 32, S_BFM = 34,
    S_MUL_I32 = 36, S_BFE_U32, S_BFE_I32, S_BFE_U64, S_BFE_I64,
    S_ABSDIFF_I32 = 42, S_MUL_HI_U32 = 44, S_MUL_HI_I32,
    S_LSHL1_ADD_U32, S_LSHL2_ADD_U32, S_LSHL3_ADD_U32, S_LSHL4_ADD_U32,
    S_PACK_LL_B32_B16, S_PACK_LH_B32_B16, S_PACK_HH_B32_B16,
};
// clang-format on

static u64 bitwise(u32 op, u64 a, u64 b) {
    switch (op) {
    case S_AND: return a & b;
    case S_OR: return a | b;
    case S_XOR: return a ^ b;
    case S_ANDN2: return a & ~b;
    case S_ORN2: return a | ~b;
    case S_NAND: return ~(a & b);
    case S_NOR: return ~(a | b);
    default: return ~(a ^ b);
    }
}

static enum outcome sop2_either_width(struct wave *w, u32 op, bool wide) {
    u32 bits = wide ? 64 : 32;
    enum type type = !wide ? U32 : op == S_ASHR ? I64 : U64;
    u64 a = source(w, 0, type), b = source(w, 1, type);
    switch (op) {
    case S_CSELECT: return write_result(w, w->scc ? a : b, wide);
    case S_LSHL: return write_logical(w, a << b % bits, wide);
    case S_LSHR: return write_logical(w, a >> b % bits, wide);
    case S_ASHR: return write_logical(w, sign_extend(a, bits) >> b % bits, wide);
    case S_BFM: return write_result(w, low_mask(a % bits) << b % bits, wide);
    default: return write_logical(w, bitwise(op, a, b), wide);
    }
}

static enum outcome extract_field(struct wave *w, enum type type) {
    u32 bits = type_bits(type), control = source(w, 1, U32);
    u32 offset = control % bits, width = MIN(BITS(control, 16, 7), bits - offset);
    u64 field = source(w, 0, type) >> offset & low_mask(width);
    return write_logical(w, is_signed(type) ? (u64)sign_extend(field, width) : field, bits == 64);
}

enum outcome run_sop2(struct wave *w) {
    u32 op = BITS(w->word[0], 23, 7);
    if (op >= S_CSELECT && op < S_MUL_I32) return sop2_either_width(w, op & ~1, op & 1);
    u64 a = source(w, 0, U32), b = source(w, 1, U32);
    i64 signed_a = (i32)a, signed_b = (i32)b;
    switch (op) {
    case S_ADD_U32: return write_carrying(w, a + b);
    case S_SUB_U32: return write_carrying(w, a - b);
    case S_ADD_I32: return write_overflowing(w, signed_a + signed_b);
    case S_SUB_I32: return write_overflowing(w, signed_a - signed_b);
    case S_ADDC_U32: return write_carrying(w, a + b + w->scc);
    case S_SUBB_U32: return write_carrying(w, a - b - w->scc);
    case S_MIN_I32: return write_choice(w, signed_a < signed_b, a, b);
    case S_MIN_U32: return write_choice(w, a < b, a, b);
    case S_MAX_I32: return write_choice(w, signed_a > signed_b, a, b);
    case S_MAX_U32: return write_choice(w, a > b, a, b);
    case S_MUL_I32: return write_result(w, a * b, false);
    case S_BFE_U32: return extract_field(w, U32);
    case S_BFE_I32: return extract_field(w, I32);
    case S_BFE_U64: return extract_field(w, U64);
    case S_BFE_I64: return extract_field(w, I64);
    case S_ABSDIFF_I32: return write_logical(w, llabs((i32)(a - b)), false);
    case S_MUL_HI_U32: return write_result(w, a * b >> 32, false);
    case S_MUL_HI_I32: return write_result(w, signed_a * signed_b >> 32, false);
    case S_LSHL1_ADD_U32 ... S_LSHL4_ADD_U32:
        return write_carrying(w, (a << (op - S_LSHL1_ADD_U32 + 1)) + b);
    case S_PACK_LL_B32_B16: return write_result(w, (a & 0xffff) | b << 16, false);
    case S_PACK_LH_B32_B16: return write_result(w, (a & 0xffff) | (b & 0xffff0000), false);
    case S_PACK_HH_B32_B16: return write_result(w, a >> 16 | (b & 0xffff0000), false);
    default: return BAD_INSTRUCTION;
    }
}

/* ---- SOP1 ---- */

// clang-format off
enum {
    /* These too have a 32-bit form, followed by a 64-bit one. */
    S_MOV = 0, S_CMOV = 2, S_NOT = 4, S_WQM = 6, S_BREV = 8, S_BCNT0 = 10, S_BCNT1 = 12,
    S_FF0 = 14, S_FF1 = 16, S_FLBIT = 18, S_FLBIT_SIGNED = 20, S_BITSET0 = 24, S_BITSET1 = 26,
    S_QUADMASK = 40, S_MOVRELS = 42, S_MOVRELD = 44,
    /* These have one form. */
    S_SEXT_I32_I8 = 22, S_SEXT_I32_I16, S_GETPC_B64 = 28, S_SETPC_B64, S_SWAPPC_B64,
    S_AND_SAVEEXEC_B64 = 32, S_XNOR_SAVEEXEC_B64 = 39, /* in the order of S_AND to S_XNOR */
    S_ABS_I32 = 48, S_SET_GPR_IDX_IDX = 50, S_ANDN1_SAVEEXEC_B64, S_ORN1_SAVEEXEC_B64,
    S_ANDN1_WREXEC_B64, S_ANDN2_WREXEC_B64, S_BITREPLICATE_B64_B32,
};
// clang-format on

/* Turns each group of `from` bits into `to` bits, all set if any of the group was. */
static u64 regroup(u64 value, u32 from, u32 to) {
    u64 result = 0;
    for (u32 group = 0; group < 64 / MAX(from, to); group++) {
        if (BITS(value, group * from, from)) result |= low_mask(to) << group * to;
    }
    return result;
}

static enum outcome move_relative(struct wave *w, u32 from, u32 to, bool wide) {
    if (from >= CONSTANT_ZERO || to >= CONSTANT_ZERO) return BAD_INSTRUCTION;
    memmove(&w->s[to], &w->s[from], wide ? sizeof(u64) : sizeof(u32));
    return OK;
}

static enum outcome sop1_either_width(struct wave *w, u32 op, bool wide) {
    u32 bits = wide ? 64 : 32, from = BITS(w->word[0], 0, 8), to = BITS(w->word[0], 16, 7);
    u64 a = source(w, 0, wide ? U64 : U32), not_a = ~a & low_mask(bits);
    switch (op) {
    case S_MOV: return write_result(w, a, wide);
    case S_CMOV: return w->scc ? write_result(w, a, wide) : OK;
    case S_NOT: return write_logical(w, not_a, wide);
    case S_WQM: return write_logical(w, regroup(a, 4, 4), wide);
    case S_BREV: return write_result(w, reverse_bits(a, bits), wide);
    case S_BCNT0: return write_logical(w, __builtin_popcountll(not_a), false);
    case S_BCNT1: return write_logical(w, __builtin_popcountll(a), false);
    case S_FF0: return write_result(w, trailing_zeros(not_a), false);
    case S_FF1: return write_result(w, trailing_zeros(a), false);
    case S_FLBIT: return write_result(w, leading_zeros(a, bits), false);
    case S_FLBIT_SIGNED: return write_result(w, leading_zeros(MIN(a, not_a), bits), false);
    case S_BITSET0: return write_result(w, scalar_pair(w, to) & ~(1ull << a % bits), wide);
    case S_BITSET1: return write_result(w, scalar_pair(w, to) | 1ull << a % bits, wide);
    case S_QUADMASK: return write_logical(w, regroup(a, 4, 1), wide);
    case S_MOVRELS: return move_relative(w, from + w->s[M0], to, wide);
    case S_MOVRELD: return move_relative(w, from, to + w->s[M0], wide);
    default: return BAD_INSTRUCTION;
    }
}

static enum outcome change_exec(struct wave *w, u64 mask, u64 result) {
    write_with_scc(w, result, true, mask != 0);
    set_scalar_pair(w, EXEC, mask);
    return OK;
}

static enum outcome jump(struct wave *w, u64 target) {
    w->pc = target;
    return OK;
}

static enum outcome call(struct wave *w, u64 target) {
    write_result(w, w->pc, true);
    return jump(w, target);
}

static enum outcome set_field(u32 *reg, u32 offset, u32 width, u32 value) {
    u32 mask = low_mask(width) << offset;
    *reg = (*reg & ~mask) | (value << offset & mask);
    return OK;
}

enum outcome run_sop1(struct wave *w) {
    u32 op = BITS(w->word[0], 8, 8);
    u64 a = source(w, 0, U64), exec = exec_mask(w);
    switch (op) {
    case S_SEXT_I32_I8: return write_result(w, (i8)a, false);
    case S_SEXT_I32_I16: return write_result(w, (i16)a, false);
    case S_GETPC_B64: return write_result(w, w->pc, true);
    case S_SETPC_B64: return jump(w, a);
    case S_SWAPPC_B64: return call(w, a);
    case S_AND_SAVEEXEC_B64 ... S_XNOR_SAVEEXEC_B64:
        return change_exec(w, bitwise(S_AND + 2 * (op - S_AND_SAVEEXEC_B64), a, exec), exec);
    case S_ABS_I32: return write_logical(w, llabs((i32)a), false);
    case S_SET_GPR_IDX_IDX: return set_field(&w->s[M0], 0, 8, a);
    case S_ANDN1_SAVEEXEC_B64: return change_exec(w, ~a & exec, exec);
    case S_ORN1_SAVEEXEC_B64: return change_exec(w, ~a | exec, exec);
    case S_ANDN1_WREXEC_B64: return change_exec(w, ~a & exec, ~a & exec);
    case S_ANDN2_WREXEC_B64: return change_exec(w, a & ~exec, a & ~exec);
    case S_BITREPLICATE_B64_B32: return write_result(w, regroup(a, 1, 2), true);
    default: return sop1_either_width(w, op & ~1, op & 1);
    }
}

/* ---- SOPC ---- */

// clang-format off
enum {
    S_CMP_EQ_I32, S_CMP_LG_I32, S_CMP_GT_I32, S_CMP_GE_I32, S_CMP_LT_I32, S_CMP_LE_I32,
    S_CMP_EQ_U32, S_CMP_LG_U32, S_CMP_GT_U32, S_CMP_GE_U32, S_CMP_LT_U32, S_CMP_LE_U32,
    S_BITCMP0_B32, S_BITCMP1_B32, S_BITCMP0_B64, S_BITCMP1_B64,
    S_SET_GPR_IDX_ON = 17, S_CMP_EQ_U64, S_CMP_LG_U64,
};
// clang-format on

static bool compare(u32 op, u32 a, u32 b) {
    bool less = op < S_CMP_EQ_U32 ? (i32)a < (i32)b : a < b;
    switch (op % S_CMP_EQ_U32) {
    case S_CMP_EQ_I32: return a == b;
    case S_CMP_LG_I32: return a != b;
    case S_CMP_GT_I32: return !less && a != b;
    case S_CMP_GE_I32: return !less;
    case S_CMP_LT_I32: return less;
    default: return less || a == b;
    }
}

enum outcome run_sopc(struct wave *w) {
    u32 op = BITS(w->word[0], 16, 7);
    enum type type = op <= S_BITCMP1_B32 ? U32 : U64;
    u64 a = source(w, 0, type), b = source(w, 1, type);
    switch (op) {
    case S_CMP_EQ_I32 ... S_CMP_LE_U32: w->scc = compare(op, a, b); return OK;
    case S_BITCMP0_B32:
    case S_BITCMP0_B64: w->scc = !BIT(a, b % type_bits(type)); return OK;
    case S_BITCMP1_B32:
    case S_BITCMP1_B64: w->scc = BIT(a, b % type_bits(type)); return OK;
    case S_CMP_EQ_U64: w->scc = a == b; return OK;
    case S_CMP_LG_U64: w->scc = a != b; return OK;
    case S_SET_GPR_IDX_ON:
        set_field(&w->s[M0], 0, 8, a);
        set_field(&w->s[M0], 12, 4, BITS(w->word[0], 8, 4));
        return set_field(&w->mode, MODE_GPR_INDEXING, 1, true);
    default: return BAD_INSTRUCTION;
    }
}

/* ---- SOPK ---- */

// clang-format off
enum {
    S_MOVK_I32, S_CMOVK_I32,
    S_CMPK_EQ_I32 = 2, S_CMPK_LE_I32 = 7, S_CMPK_EQ_U32, S_CMPK_LE_U32 = 13, /* ordered as S_CMP */
    S_ADDK_I32, S_MULK_I32, S_GETREG_B32 = 17, S_SETREG_B32, S_SETREG_IMM32_B32 = 20, S_CALL_B64,
};
// clang-format on
enum { HW_REG_MODE = 1, HW_REG_HW_ID = 4, HW_REG_SH_MEM_BASES = 15 };

bool sopk_has_constant(u32 word) { return BITS(word, 23, 5) == S_SETREG_IMM32_B32; }

static u32 hardware_register(const struct wave *w, u32 id) {
    switch (id) {
    case HW_REG_MODE: return w->mode;
    case HW_REG_HW_ID: /* wave, SIMD and compute unit */
        return BITS(w->slot, 0, 3) | BITS(w->slot, 3, 2) << 4 | BITS(w->slot, 5, 2) << 8;
    case HW_REG_SH_MEM_BASES: return SCRATCH_BASE >> 48 | LDS_BASE >> 48 << 16;
    default: return 0;
    }
}

enum outcome run_sopk(struct wave *w) {
    u32 op = BITS(w->word[0], 23, 5), value = w->s[BITS(w->word[0], 16, 7)];
    i64 k = (i16)w->word[0];
    u32 id = BITS(k, 0, 6), offset = BITS(k, 6, 5), width = BITS(k, 11, 5) + 1;
    switch (op) {
    case S_MOVK_I32: return write_result(w, k, false);
    case S_CMOVK_I32: return w->scc ? write_result(w, k, false) : OK;
    case S_CMPK_EQ_I32 ... S_CMPK_LE_U32:
        w->scc = compare(op - S_CMPK_EQ_I32, value, op <= S_CMPK_LE_I32 ? k : (u16)k);
        return OK;
    case S_ADDK_I32: return write_overflowing(w, (i32)value + k);
    case S_MULK_I32: return write_result(w, value * k, false);
    case S_GETREG_B32: return write_result(w, BITS(hardware_register(w, id), offset, width), false);
    case S_SETREG_B32:
    case S_SETREG_IMM32_B32:
        if (id != HW_REG_MODE) return OK;
        return set_field(&w->mode, offset, width, op == S_SETREG_B32 ? value : w->word[1]);
    case S_CALL_B64: return call(w, w->pc + 4 * k);
    default: return BAD_INSTRUCTION;
    }
}

/* ---- SOPP ---- */

// clang-format off
enum {
    S_NOP, S_ENDPGM, S_BRANCH, S_WAKEUP, S_CBRANCH_SCC0, S_CBRANCH_SCC1, S_CBRANCH_VCCZ,
    S_CBRANCH_VCCNZ, S_CBRANCH_EXECZ, S_CBRANCH_EXECNZ, S_BARRIER, S_WAITCNT = 12, S_SLEEP = 14,
    S_SETPRIO, S_SENDMSG, S_TRAP = 18, S_ICACHE_INV, S_INCPERFLEVEL, S_DECPERFLEVEL, S_TTRACEDATA,
    S_SET_GPR_IDX_OFF = 28, S_SET_GPR_IDX_MODE,
};
// clang-format on
enum { MESSAGE_INTERRUPT = 1, TRAP_FOR_DEBUGGER = 3 };

static enum outcome branch_if(struct wave *w, bool taken) {
    return taken ? jump(w, w->pc + 4 * (i16)w->word[0]) : OK;
}

enum outcome run_sopp(struct wave *w) {
    u16 k = w->word[0];
    switch (BITS(w->word[0], 16, 7)) {
    case S_NOP:
    case S_WAKEUP:
    case S_WAITCNT:
    case S_SETPRIO:
    case S_ICACHE_INV ... S_TTRACEDATA: return OK;
    case S_BRANCH: return branch_if(w, true);
    case S_CBRANCH_SCC0: return branch_if(w, !w->scc);
    case S_CBRANCH_SCC1: return branch_if(w, w->scc);
    case S_CBRANCH_VCCZ: return branch_if(w, !scalar_pair(w, VCC));
    case S_CBRANCH_VCCNZ: return branch_if(w, scalar_pair(w, VCC));
    case S_CBRANCH_EXECZ: return branch_if(w, !exec_mask(w));
    case S_CBRANCH_EXECNZ: return branch_if(w, exec_mask(w));
    case S_ENDPGM: w->state = ENDED; return OK;
    case S_BARRIER: w->state = AT_BARRIER; return OK;
    case S_SLEEP: w->state = SLEEPING; return OK;
    case S_SENDMSG:
        if (BITS(k, 0, 4) != MESSAGE_INTERRUPT) return BAD_INSTRUCTION;
        raise_interrupt(w->s[M0]);
        return OK;
    case S_TRAP: return k == TRAP_FOR_DEBUGGER ? OK : TRAPPED;
    case S_SET_GPR_IDX_OFF: return set_field(&w->mode, MODE_GPR_INDEXING, 1, false);
    case S_SET_GPR_IDX_MODE: return set_field(&w->s[M0], 12, 4, k);
    default: return BAD_INSTRUCTION;
    }
}
