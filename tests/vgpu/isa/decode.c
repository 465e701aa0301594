/* Fetches an instruction, finds its encoding and length, and reads its scalar operands. */
#include "numbers.h"
#include "wave.h"

static u64 float_constant(u32 operand, enum type type) {
    /* The last is 1 / 2 pi, which the hardware has one unit low in the last place. */
    static const double values[] = {0.5, -0.5, 1, -1, 2, -2, 4, -4, 0x1.45f306dc9c882p-3};
    double value = values[operand - FIRST_FLOAT_CONSTANT];
    if (type == F16) return f16_bits(value);
    return type_bits(type) == 64 ? f64_bits(value) : f32_bits(value);
}

static u64 literal(u32 word, enum type type) {
    if (type == F64) return (u64)word << 32;
    return type == I64 ? (u64)(i32)word : word;
}

static u64 special_operand(struct wave *w, u32 operand, enum type type) {
    switch (operand) {
    case CONSTANT_ZERO ... CONSTANT_64: return operand - CONSTANT_ZERO;
    case CONSTANT_64 + 1 ... CONSTANT_MINUS_16: return CONSTANT_64 - (u64)operand;
    case SHARED_BASE: return LDS_BASE;
    case SHARED_LIMIT: return LDS_BASE + UINT32_MAX;
    case PRIVATE_BASE: return SCRATCH_BASE;
    case PRIVATE_LIMIT: return SCRATCH_BASE + UINT32_MAX;
    case FIRST_FLOAT_CONSTANT ... LAST_FLOAT_CONSTANT: return float_constant(operand, type);
    case VCC_IS_ZERO: return !scalar_pair(w, VCC);
    case EXEC_IS_ZERO: return !exec_mask(w);
    case SCC: return w->scc;
    case LITERAL: return literal(w->word[1], type);
    default: w->bad_operand = true; return 0;
    }
}

/* Types narrower than 64 bits get a whole dword, because an instruction may pick a part of it. */
u64 scalar_operand(struct wave *w, u32 operand, enum type type) {
    u64 value =
        operand < CONSTANT_ZERO ? scalar_pair(w, operand) : special_operand(w, operand, type);
    return type_bits(type) == 64 ? value : (u32)value;
}

static bool one_word(u32 word) {
    (void)word;
    return false;
}

static bool two_words(u32 word) { return !one_word(word); }
static bool first_is_literal(u32 word) { return BITS(word, 0, 8) == LITERAL; }
static bool either_is_literal(u32 word) {
    return first_is_literal(word) || first_is_literal(word >> 8);
}

static bool source_is_extended(u32 word) {
    u32 source = BITS(word, 0, 9);
    return source == LITERAL || source == SDWA_FOLLOWS || source == DPP_FOLLOWS;
}

static bool vop2_is_long(u32 word) { return source_is_extended(word) || vop2_has_constant(word); }

/* By leading bits. Where one prefix begins with another, the longer comes first. */
static const struct encoding {
    u32 prefix, prefix_bits;
    bool (*is_long)(u32 word);
    enum outcome (*run)(struct wave *w);
} encodings[] = {
    {0x3f, 7, source_is_extended, run_vop1},
    {0x3e, 7, source_is_extended, run_vopc},
    {0x0, 1, vop2_is_long, run_vop2},
    {0x17f, 9, one_word, run_sopp},
    {0x17e, 9, either_is_literal, run_sopc},
    {0x17d, 9, first_is_literal, run_sop1},
    {0xb, 4, sopk_has_constant, run_sopk},
    {0x2, 2, either_is_literal, run_sop2},
    {0x1a7, 9, two_words, run_vop3p},
    {0x34, 6, two_words, run_vop3},
    {0x37, 6, two_words, run_flat},
    {0x30, 6, two_words, run_smem},
    {0x36, 6, two_words, run_ds},
    {0x38, 6, two_words, run_mubuf},
};

static const struct encoding *find_encoding(u32 word) {
    for (const struct encoding *e = encodings; e < encodings + LENGTH(encodings); e++) {
        if (word >> (32 - e->prefix_bits) == e->prefix) return e;
    }
    return NULL;
}

static bool fetch_word(struct wave *w, u32 index) {
    const u32 *word = gpu_access(w->dispatch->gpu, w->pc & ~3ull);
    if (!word) return false;
    w->word[index] = *word;
    w->pc += sizeof *word;
    return true;
}

enum outcome wave_step(struct wave *w) {
    u64 address = w->pc;
    w->word[1] = 0;
    if (!fetch_word(w, 0)) return MEMORY_FAULT;
    const struct encoding *encoding = find_encoding(w->word[0]);
    if ((!encoding || encoding->is_long(w->word[0])) && !fetch_word(w, 1)) return MEMORY_FAULT;
    enum outcome outcome = encoding ? encoding->run(w) : BAD_INSTRUCTION;
    if (outcome != BAD_INSTRUCTION && !w->bad_operand) return outcome;
    u64 entry = w->dispatch->packet.kernel_object + w->dispatch->kernel.entry;
    say("unknown instruction %08X %08X at entry%+ld", w->word[0], w->word[1],
        (i64)(address - entry));
    return BAD_INSTRUCTION;
}
