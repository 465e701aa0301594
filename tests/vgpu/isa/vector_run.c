/* Carries a decoded vector instruction's operands to and from its operation. */
#include "numbers.h"
#include "vector.h"
#include <float.h>

#define LOOP(lane) for (u32 lane = 0; lane < count; lane++)

static void read_bits(struct wave *w, const struct source *source, union value *x, u32 count) {
    u32 reg = source->operand - VGPR;
    if (source->type == LANE_BIT) {
        u64 mask = scalar_operand(w, source->operand, U64);
        LOOP(lane) x[lane].u = BIT(mask, lane);
    } else if (source->operand < VGPR) {
        u64 value = scalar_operand(w, source->operand, source->type);
        LOOP(lane) x[lane].u = value;
    } else if (type_bits(source->type) == 64) {
        LOOP(lane) x[lane].u = vector_pair(w, reg, lane);
    } else {
        LOOP(lane) x[lane].u = w->v[reg][lane];
    }
}

static void apply_modifiers(const struct source *source, union value *x, u32 count) {
    struct field field = source->field;
    if (field.width) LOOP(lane) x[lane].u = BITS(x[lane].u, field.shift, field.width);
    if (field.width && field.extend_sign)
        LOOP(lane) x[lane].u = (u32)sign_extend(x[lane].u, field.width);
    u64 sign = 1ull << (type_bits(source->type) - 1);
    if (source->absolute) LOOP(lane) x[lane].u &= ~sign;
    if (source->negate) LOOP(lane) x[lane].u ^= sign;
}

static void flush_denormals(union value *x, u32 count) {
    LOOP(lane) x[lane].f = fabs(x[lane].f) < FLT_MIN ? copysign(0, x[lane].f) : x[lane].f;
}

static void widen(const struct wave *w, enum type type, union value *x, u32 count) {
    switch (type) {
    case U16: LOOP(lane) x[lane].u = (u16)x[lane].u; break;
    case I16: LOOP(lane) x[lane].i = (i16)x[lane].u; break;
    case I32: LOOP(lane) x[lane].i = (i32)x[lane].u; break;
    case F16: LOOP(lane) x[lane].f = f16_value(x[lane].u); break;
    case F32: LOOP(lane) x[lane].f = f32_value(x[lane].u); break;
    default: break;
    }
    if (type == F32 && !BIT(w->mode, MODE_F32_DENORMALS_IN)) flush_denormals(x, count);
}

static void saturate(enum type type, union value *x, u32 count) {
    if (is_float(type)) {
        LOOP(lane) x[lane].f = x[lane].f > 0 ? MIN(x[lane].f, 1) : 0;
    } else if (type_bits(type) < 64) {
        i64 highest = low_mask(type_bits(type) - is_signed(type));
        i64 lowest = is_signed(type) ? -highest - 1 : 0;
        LOOP(lane) x[lane].i = MIN(MAX(x[lane].i, lowest), highest);
    }
}

static void narrow(const struct wave *w, const struct vector_instruction *in, union value *x,
                   u32 count) {
    static const double scales[] = {1, 2, 4, 0.5};
    enum type type = in->operation->result;
    if (in->output_modifier && is_float(type)) LOOP(lane) x[lane].f *= scales[in->output_modifier];
    if (in->clamp) saturate(type, x, count);
    if (type == F32 && !BIT(w->mode, MODE_F32_DENORMALS_OUT)) flush_denormals(x, count);
    switch (type) {
    case U16:
    case I16: LOOP(lane) x[lane].u = (u16)x[lane].u; break;
    case F16: LOOP(lane) x[lane].u = f16_bits(x[lane].f); break;
    case F32: LOOP(lane) x[lane].u = f32_bits(x[lane].f); break;
    default: break;
    }
}

// clang-format off
enum {
    DPP_LAST_QUAD_PERM = 0xff, DPP_ROW_SHL = 0x100, DPP_ROW_SHR = 0x110, DPP_ROW_ROR = 0x120,
    DPP_WAVE_SHL = 0x130, DPP_WAVE_ROL = 0x134, DPP_WAVE_SHR = 0x138, DPP_WAVE_ROR = 0x13c,
    DPP_ROW_MIRROR = 0x140, DPP_ROW_HALF_MIRROR, DPP_ROW_BCAST15, DPP_ROW_BCAST31,
    DPP_ROW_NEWBCAST = 0x150,
};
// clang-format on

/* The lane that `lane` reads, or a number that is no lane's. */
static u32 dpp_source(struct wave *w, u32 control, u32 lane) {
    u32 column = lane % 16, row = lane - column, n = control % 16;
    switch (control) {
    case 0 ... DPP_LAST_QUAD_PERM: return lane - lane % 4 + BITS(control, lane % 4 * 2, 2);
    case DPP_ROW_SHL + 1 ... DPP_ROW_SHL + 15: return column + n < 16 ? lane + n : LANES;
    case DPP_ROW_SHR + 1 ... DPP_ROW_SHR + 15: return column >= n ? lane - n : LANES;
    case DPP_ROW_ROR + 1 ... DPP_ROW_ROR + 15: return row + (column - n) % 16;
    case DPP_WAVE_SHL: return lane + 1;
    case DPP_WAVE_ROL: return (lane + 1) % LANES;
    case DPP_WAVE_SHR: return lane - 1;
    case DPP_WAVE_ROR: return (lane - 1) % LANES;
    case DPP_ROW_MIRROR: return lane ^ 15;
    case DPP_ROW_HALF_MIRROR: return lane ^ 7;
    case DPP_ROW_BCAST15: return row - 1;
    case DPP_ROW_BCAST31: return lane >= 32 ? 31 : LANES;
    case DPP_ROW_NEWBCAST ... DPP_ROW_NEWBCAST + 15: return row + n;
    default: w->bad_operand = true; return LANES;
    }
}

/* Moves the first source between lanes. Returns the lanes that still get a result. */
static u64 apply_dpp(struct wave *w, u32 dpp, union value *x) {
    union value before[LANES];
    memcpy(before, x, sizeof before);
    u64 exec = exec_mask(w), enabled = 0;
    EACH_LANE(lane, exec) {
        u32 from = dpp_source(w, BITS(dpp, 8, 9), lane);
        bool present = from < LANES && BIT(exec, from), zero_if_absent = BIT(dpp, 19);
        bool selected = BIT(dpp, 28 + lane / 16) && BIT(dpp, 24 + lane / 4 % 4);
        x[lane].u = present ? before[from].u : 0;
        enabled |= (u64)(selected && (present || zero_if_absent)) << lane;
    }
    return enabled;
}

u64 vector_compute(struct wave *w, const struct vector_instruction *in, struct lanes *lanes) {
    u64 mask = exec_mask(w);
    u32 count = mask ? LANES - __builtin_clzll(mask) : 0;
    lanes->count = count;
    lanes->opcode = in->opcode;
    lanes->carries = 0;
    for (u32 k = 0; k < 3 && in->sources[k].type != NONE; k++) {
        read_bits(w, &in->sources[k], lanes->in[k], count);
        if (k == 0 && in->has_dpp) mask = apply_dpp(w, in->dpp, lanes->in[k]);
        apply_modifiers(&in->sources[k], lanes->in[k], count);
        widen(w, in->sources[k].type, lanes->in[k], count);
    }
    in->operation->compute(lanes);
    narrow(w, in, lanes->out, count);
    return mask;
}

static void write_field(u32 *reg, const struct vector_instruction *in, const union value *x,
                        u64 mask) {
    struct field field = in->field;
    u32 kept = in->preserve ? ~(low_mask(field.width) << field.shift) : 0;
    EACH_LANE(lane, mask) {
        u32 part = BITS(x[lane].u, 0, field.width);
        if (field.extend_sign) part = sign_extend(part, field.width);
        reg[lane] = (reg[lane] & kept) | part << field.shift;
    }
}

static void write_dword(u32 *reg, const union value *x, u32 shift, u64 mask) {
    if (mask == UINT64_MAX) {
        for (u32 lane = 0; lane < LANES; lane++)
            reg[lane] = x[lane].u >> shift;
    } else {
        EACH_LANE(lane, mask) reg[lane] = x[lane].u >> shift;
    }
}

void vector_write(struct wave *w, const struct vector_instruction *in, const struct lanes *lanes,
                  u64 mask) {
    const struct operation *operation = in->operation;
    if (operation->result == LANE_BIT) {
        u64 result = 0;
        EACH_LANE(lane, mask) result |= lanes->out[lane].u << lane;
        set_scalar_pair(w, in->mask_destination, result);
        if (operation->flags & WRITES_EXEC) set_scalar_pair(w, EXEC, result);
        return;
    }
    if (in->field.width)
        write_field(w->v[in->destination], in, lanes->out, mask);
    else
        write_dword(w->v[in->destination], lanes->out, 0, mask);
    if (type_bits(operation->result) == 64)
        write_dword(w->v[in->destination + 1], lanes->out, 32, mask);
    if (operation->flags & CARRY_OUT)
        set_scalar_pair(w, in->mask_destination, lanes->carries & mask);
}
