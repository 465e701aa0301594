/* Decodes VOP1, VOP2, VOPC (each also with SDWA or DPP), VOP3 and VOP3P. */
#include "vector.h"

/* The instructions that do more than compute a result in each lane. */
enum {
    V_NOP = VOP1 + 0,
    V_READFIRSTLANE_B32 = VOP1 + 2,
    V_CLREXCP = VOP1 + 53,
    V_SWAP_B32 = VOP1 + 81,
    V_ACCVGPR_MOV_B32 = VOP1 + 82,
    V_READLANE_B32 = 649,
    V_WRITELANE_B32 = 650,
    V_PK_MOV_B32 = VOP3P + 51,
    V_ACCVGPR_READ_B32 = VOP3P + 88,
    V_ACCVGPR_WRITE_B32 = VOP3P + 89,
};

static u32 lane_value(struct wave *w, u32 operand, u32 lane) {
    return operand >= VGPR ? w->v[operand - VGPR][lane] : scalar_operand(w, operand, U32);
}

static enum outcome copy_lanes(struct wave *w, u32 to, u32 operand) {
    EACH_LANE(lane, exec_mask(w)) w->v[to][lane] = lane_value(w, operand, lane);
    return OK;
}

static enum outcome swap_lanes(struct wave *w, u32 *first, u32 *second) {
    EACH_LANE(lane, exec_mask(w)) {
        u32 value = first[lane];
        first[lane] = second[lane];
        second[lane] = value;
    }
    return OK;
}

/* After s_set_gpr_idx_on, M0 holds an index and says which vector operands it is added to. */
static void apply_indexing(const struct wave *w, struct vector_instruction *in) {
    if (!BIT(w->mode, MODE_GPR_INDEXING)) return;
    u32 index = BITS(w->s[M0], 0, 8);
    for (u32 k = 0; k < 3; k++) {
        u32 *operand = &in->sources[k].operand;
        if (BIT(w->s[M0], 12 + k) && *operand >= VGPR) *operand = VGPR + (*operand + index) % VGPR;
    }
    bool to_scalar = in->opcode == V_READLANE_B32 || in->opcode == V_READFIRSTLANE_B32;
    if (BIT(w->s[M0], 15) && !to_scalar) in->destination = (in->destination + index) % VGPR;
    if (in->operation && in->operation->flags & ACCUMULATES)
        in->sources[2].operand = VGPR + in->destination;
}

static enum outcome run_special(struct wave *w, struct vector_instruction *in) {
    apply_indexing(w, in);
    u32 to = in->destination, a = in->sources[0].operand, b = in->sources[1].operand;
    u64 exec = exec_mask(w);
    switch (in->opcode) {
    case V_NOP:
    case V_CLREXCP: return OK;
    case V_READFIRSTLANE_B32:
        w->s[to % CONSTANT_ZERO] = lane_value(w, a, exec ? __builtin_ctzll(exec) : 0);
        return OK;
    case V_READLANE_B32:
        w->s[to % CONSTANT_ZERO] = lane_value(w, a, scalar_operand(w, b, U32) % LANES);
        return OK;
    case V_WRITELANE_B32:
        w->v[to][scalar_operand(w, b, U32) % LANES] = scalar_operand(w, a, U32);
        return OK;
    case V_SWAP_B32: return swap_lanes(w, w->v[to], w->v[a % VGPR]);
    case V_ACCVGPR_MOV_B32: return copy_lanes(w, AGPR + to, VGPR + AGPR + a % VGPR);
    case V_ACCVGPR_READ_B32: return copy_lanes(w, to, VGPR + AGPR + a % VGPR);
    case V_ACCVGPR_WRITE_B32: return copy_lanes(w, AGPR + to, a);
    default: return BAD_INSTRUCTION;
    }
}

/* Looks the opcode up, and sets what follows from the operation alone. */
static bool bind_operation(struct vector_instruction *in) {
    const struct operation *operation = in->operation = find_operation(in->opcode);
    if (!operation) return false;
    for (u32 k = 0; k < 3; k++)
        in->sources[k].type = operation->sources[k];
    if (operation->flags & ACCUMULATES) in->sources[2].operand = VGPR + in->destination;
    if (operation->flags & KEEPS_HALF) {
        in->field = (struct field){.shift = operation->flags & HIGH_HALF ? 16 : 0, .width = 16};
        in->preserve = true;
    }
    return true;
}

static enum outcome run(struct wave *w, struct vector_instruction *in) {
    struct lanes lanes;
    apply_indexing(w, in);
    vector_write(w, in, &lanes, vector_compute(w, in, &lanes));
    return OK;
}

/* ---- The short encodings ---- */

static struct field sdwa_field(u32 select, bool extend_sign) {
    enum { WORD_0 = 4, DWORD = 6 };
    if (select >= DWORD) return (struct field){0};
    if (select >= WORD_0) return (struct field){16 * (select - WORD_0), 16, extend_sign};
    return (struct field){8 * select, 8, extend_sign};
}

static void decode_sdwa(struct vector_instruction *in, u32 word) {
    enum { UNUSED_SEXT = 1, UNUSED_PRESERVE = 2 };
    in->sources[0].operand = VGPR + BITS(word, 0, 8);
    for (u32 k = 0; k < 2; k++) {
        u32 control = BITS(word, 16 + 8 * k, 8);
        in->sources[k].field = sdwa_field(BITS(control, 0, 3), BIT(control, 3));
        in->sources[k].negate = BIT(control, 4);
        in->sources[k].absolute = BIT(control, 5);
        if (BIT(control, 7)) in->sources[k].operand -= VGPR;
    }
    if (in->operation->result == LANE_BIT) {
        if (BIT(word, 15)) in->mask_destination = BITS(word, 8, 7);
        return;
    }
    in->field = sdwa_field(BITS(word, 8, 3), BITS(word, 11, 2) == UNUSED_SEXT);
    in->preserve = BITS(word, 11, 2) == UNUSED_PRESERVE;
    in->clamp = BIT(word, 13);
    in->output_modifier = BITS(word, 14, 2);
}

static void decode_dpp(struct vector_instruction *in, u32 word) {
    in->has_dpp = true;
    in->dpp = word;
    in->sources[0].operand = VGPR + BITS(word, 0, 8);
    for (u32 k = 0; k < 2; k++) {
        in->sources[k].negate = BIT(word, 20 + 2 * k);
        in->sources[k].absolute = BIT(word, 21 + 2 * k);
    }
}

static enum outcome run_short(struct wave *w, u32 opcode) {
    u32 word = w->word[0], first = BITS(word, 0, 9), second = VGPR + BITS(word, 9, 8);
    struct vector_instruction in = {.opcode = opcode,
                                    .sources = {{.operand = first}, {.operand = second}},
                                    .destination = BITS(word, 17, 8),
                                    .mask_destination = VCC};
    if (!bind_operation(&in)) return run_special(w, &in);
    if (in.operation->flags & READS_VCC) in.sources[2].operand = VCC;
    if (in.operation->flags & CONSTANT_THIRD) in.sources[2].operand = LITERAL;
    if (in.operation->flags & CONSTANT_SECOND) {
        in.sources[1].operand = LITERAL;
        in.sources[2].operand = second;
    }
    if (first == SDWA_FOLLOWS) decode_sdwa(&in, w->word[1]);
    if (first == DPP_FOLLOWS) decode_dpp(&in, w->word[1]);
    return run(w, &in);
}

bool vop2_has_constant(u32 word) {
    const struct operation *operation = find_operation(VOP2 + BITS(word, 25, 6));
    return operation && operation->flags & (CONSTANT_SECOND | CONSTANT_THIRD);
}

enum outcome run_vop1(struct wave *w) {
    u32 opcode = VOP1 + BITS(w->word[0], 9, 8);
    return opcode < VOP3_ONLY ? run_short(w, opcode) : BAD_INSTRUCTION;
}

enum outcome run_vop2(struct wave *w) { return run_short(w, VOP2 + BITS(w->word[0], 25, 6)); }
enum outcome run_vopc(struct wave *w) { return run_short(w, BITS(w->word[0], 17, 8)); }

/* ---- The long encodings ---- */

static const struct field halves[] = {{.shift = 0, .width = 16}, {.shift = 16, .width = 16}};

static struct vector_instruction decode_long(const struct wave *w) {
    struct vector_instruction in = {.opcode = BITS(w->word[0], 16, 10),
                                    .destination = BITS(w->word[0], 0, 8),
                                    .mask_destination = BITS(w->word[0], 0, 7),
                                    .clamp = BIT(w->word[0], 15)};
    for (u32 k = 0; k < 3; k++) {
        in.sources[k].operand = BITS(w->word[1], 9 * k, 9);
        in.sources[k].negate = BIT(w->word[1], 29 + k);
    }
    return in;
}

enum outcome run_vop3(struct wave *w) {
    struct vector_instruction in = decode_long(w);
    if (!bind_operation(&in)) return run_special(w, &in);
    in.output_modifier = BITS(w->word[1], 27, 2);
    if (in.operation->flags & CARRY_OUT) {
        in.mask_destination = BITS(w->word[0], 8, 7);
        return run(w, &in);
    }
    for (u32 k = 0; k < 3; k++) {
        in.sources[k].absolute = BIT(w->word[0], 8 + k);
        if (BIT(w->word[0], 11 + k) && type_bits(in.sources[k].type) == 16)
            in.sources[k].field = halves[1];
    }
    if (BIT(w->word[0], 14) && in.operation->flags & KEEPS_HALF) in.field = halves[1];
    return run(w, &in);
}

static void select_half(struct source *source, bool high) {
    if (type_bits(source->type) == 16) {
        source->field = halves[high];
    } else if (high && (source->operand < CONSTANT_ZERO || source->operand >= VGPR)) {
        source->operand++;
    } else if (high) { /* the upper dword of a constant is its sign, as an integer */
        bool negative = source->operand > CONSTANT_64 && source->operand <= CONSTANT_MINUS_16;
        source->operand = negative ? CONSTANT_64 + 1 : CONSTANT_ZERO;
    }
}

/* Both halves are computed before either is written, since a source may be the destination. */
static enum outcome run_packed(struct wave *w, struct vector_instruction *in, const u32 select[2],
                               u32 negate_high) {
    apply_indexing(w, in);
    struct vector_instruction parts[2] = {*in, *in};
    struct lanes lanes[2];
    for (u32 half = 0; half < 2; half++) {
        struct vector_instruction *part = &parts[half];
        for (u32 k = 0; k < 3; k++) {
            select_half(&part->sources[k], BIT(select[half], k));
            if (half) part->sources[k].negate = BIT(negate_high, k);
        }
        if (type_bits(in->operation->result) == 16) {
            part->field = halves[half];
            part->preserve = true;
        } else {
            part->destination += half;
        }
        vector_compute(w, part, &lanes[half]);
    }
    for (u32 half = 0; half < 2; half++)
        vector_write(w, &parts[half], &lanes[half], exec_mask(w));
    return OK;
}

/* Each half of the result comes from a source of its own. */
static enum outcome move_packed(struct wave *w, struct vector_instruction *in, u32 select) {
    apply_indexing(w, in);
    for (u32 k = 0; k < 2; k++) {
        in->sources[k].type = U32;
        select_half(&in->sources[k], BIT(select, k));
    }
    EACH_LANE(lane, exec_mask(w)) {
        u32 high = lane_value(w, in->sources[1].operand, lane);
        w->v[in->destination][lane] = lane_value(w, in->sources[0].operand, lane);
        w->v[in->destination + 1][lane] = high;
    }
    return OK;
}

enum outcome run_vop3p(struct wave *w) {
    if (is_matrix(w->word[0])) return run_matrix(w);
    struct vector_instruction in = decode_long(w);
    u32 select[2] = {BITS(w->word[0], 11, 3), BITS(w->word[1], 27, 2) | BIT(w->word[0], 14) << 2};
    u32 negate_high = BITS(w->word[0], 8, 3);
    if (in.opcode == V_PK_MOV_B32) return move_packed(w, &in, select[0]);
    if (!bind_operation(&in)) return run_special(w, &in);
    if (in.operation->flags & PACKED) return run_packed(w, &in, select, negate_high);
    if (in.operation->flags & MIXED) {
        for (u32 k = 0; k < 3; k++) {
            in.sources[k].absolute = BIT(negate_high, k);
            if (!BIT(select[1], k)) continue;
            in.sources[k].type = F16;
            in.sources[k].field = halves[BIT(select[0], k)];
        }
    } else if (select[0] || negate_high || in.sources[0].negate || in.sources[1].negate) {
        return BAD_INSTRUCTION; /* a dot product that rearranges its factors */
    }
    return run(w, &in);
}
