/* Decodes DS: accesses to the local data share, and the permutations that pass through it. */
#include "access.h"

enum { RETURNS = 1, PAIR = 2, STRIDE_64 = 4 };
enum { DS_NOP = 20, DS_SWIZZLE_B32 = 61, DS_PERMUTE_B32, DS_BPERMUTE_B32 };

#define OP(opcode, mnemonic, flags, ...) [opcode] = {__VA_ARGS__, flags}
static const struct lds_operation {
    struct access access;
    u32 flags;
} operations[256] = {
    OP(0, ds_add_u32, 0, UPDATES(4, ADD)),
    OP(1, ds_sub_u32, 0, UPDATES(4, SUB)),
    OP(2, ds_rsub_u32, 0, UPDATES(4, RSUB)),
    OP(3, ds_inc_u32, 0, UPDATES(4, INC)),
    OP(4, ds_dec_u32, 0, UPDATES(4, DEC)),
    OP(5, ds_min_i32, 0, UPDATES(4, SMIN)),
    OP(6, ds_max_i32, 0, UPDATES(4, SMAX)),
    OP(7, ds_min_u32, 0, UPDATES(4, UMIN)),
    OP(8, ds_max_u32, 0, UPDATES(4, UMAX)),
    OP(9, ds_and_b32, 0, UPDATES(4, AND)),
    OP(10, ds_or_b32, 0, UPDATES(4, OR)),
    OP(11, ds_xor_b32, 0, UPDATES(4, XOR)),
    OP(12, ds_mskor_b32, 0, UPDATES(4, MSKOR)),
    OP(13, ds_write_b32, 0, WRITES(4)),
    OP(14, ds_write2_b32, PAIR, WRITES(4)),
    OP(15, ds_write2st64_b32, PAIR | STRIDE_64, WRITES(4)),
    OP(16, ds_cmpst_b32, 0, UPDATES(4, CMPSWAP)),
    OP(17, ds_cmpst_f32, 0, UPDATES(4, FCMPSWAP)),
    OP(18, ds_min_f32, 0, UPDATES(4, FMIN)),
    OP(19, ds_max_f32, 0, UPDATES(4, FMAX)),
    OP(21, ds_add_f32, 0, UPDATES(4, FADD)),
    OP(23, ds_pk_add_f16, 0, UPDATES(4, PK_ADD_F16)),
    OP(24, ds_pk_add_bf16, 0, UPDATES(4, PK_ADD_BF16)),
    OP(30, ds_write_b8, 0, WRITES(1)),
    OP(31, ds_write_b16, 0, WRITES(2)),
    OP(32, ds_add_rtn_u32, RETURNS, UPDATES(4, ADD)),
    OP(33, ds_sub_rtn_u32, RETURNS, UPDATES(4, SUB)),
    OP(34, ds_rsub_rtn_u32, RETURNS, UPDATES(4, RSUB)),
    OP(35, ds_inc_rtn_u32, RETURNS, UPDATES(4, INC)),
    OP(36, ds_dec_rtn_u32, RETURNS, UPDATES(4, DEC)),
    OP(37, ds_min_rtn_i32, RETURNS, UPDATES(4, SMIN)),
    OP(38, ds_max_rtn_i32, RETURNS, UPDATES(4, SMAX)),
    OP(39, ds_min_rtn_u32, RETURNS, UPDATES(4, UMIN)),
    OP(40, ds_max_rtn_u32, RETURNS, UPDATES(4, UMAX)),
    OP(41, ds_and_rtn_b32, RETURNS, UPDATES(4, AND)),
    OP(42, ds_or_rtn_b32, RETURNS, UPDATES(4, OR)),
    OP(43, ds_xor_rtn_b32, RETURNS, UPDATES(4, XOR)),
    OP(44, ds_mskor_rtn_b32, RETURNS, UPDATES(4, MSKOR)),
    OP(45, ds_wrxchg_rtn_b32, RETURNS, UPDATES(4, SWAP)),
    OP(46, ds_wrxchg2_rtn_b32, PAIR | RETURNS, UPDATES(4, SWAP)),
    OP(47, ds_wrxchg2st64_rtn_b32, PAIR | STRIDE_64 | RETURNS, UPDATES(4, SWAP)),
    OP(48, ds_cmpst_rtn_b32, RETURNS, UPDATES(4, CMPSWAP)),
    OP(49, ds_cmpst_rtn_f32, RETURNS, UPDATES(4, FCMPSWAP)),
    OP(50, ds_min_rtn_f32, RETURNS, UPDATES(4, FMIN)),
    OP(51, ds_max_rtn_f32, RETURNS, UPDATES(4, FMAX)),
    OP(53, ds_add_rtn_f32, RETURNS, UPDATES(4, FADD)),
    OP(54, ds_read_b32, 0, READS(4)),
    OP(55, ds_read2_b32, PAIR, READS(4)),
    OP(56, ds_read2st64_b32, PAIR | STRIDE_64, READS(4)),
    OP(57, ds_read_i8, 0, READS(1, .is_signed = true)),
    OP(58, ds_read_u8, 0, READS(1)),
    OP(59, ds_read_i16, 0, READS(2, .is_signed = true)),
    OP(60, ds_read_u16, 0, READS(2)),
    OP(64, ds_add_u64, 0, UPDATES(8, ADD)),
    OP(65, ds_sub_u64, 0, UPDATES(8, SUB)),
    OP(66, ds_rsub_u64, 0, UPDATES(8, RSUB)),
    OP(67, ds_inc_u64, 0, UPDATES(8, INC)),
    OP(68, ds_dec_u64, 0, UPDATES(8, DEC)),
    OP(69, ds_min_i64, 0, UPDATES(8, SMIN)),
    OP(70, ds_max_i64, 0, UPDATES(8, SMAX)),
    OP(71, ds_min_u64, 0, UPDATES(8, UMIN)),
    OP(72, ds_max_u64, 0, UPDATES(8, UMAX)),
    OP(73, ds_and_b64, 0, UPDATES(8, AND)),
    OP(74, ds_or_b64, 0, UPDATES(8, OR)),
    OP(75, ds_xor_b64, 0, UPDATES(8, XOR)),
    OP(76, ds_mskor_b64, 0, UPDATES(8, MSKOR)),
    OP(77, ds_write_b64, 0, WRITES(8)),
    OP(78, ds_write2_b64, PAIR, WRITES(8)),
    OP(79, ds_write2st64_b64, PAIR | STRIDE_64, WRITES(8)),
    OP(80, ds_cmpst_b64, 0, UPDATES(8, CMPSWAP)),
    OP(81, ds_cmpst_f64, 0, UPDATES(8, FCMPSWAP)),
    OP(82, ds_min_f64, 0, UPDATES(8, FMIN)),
    OP(83, ds_max_f64, 0, UPDATES(8, FMAX)),
    OP(84, ds_write_b8_d16_hi, 0, WRITES(1, .half = HIGH)),
    OP(85, ds_write_b16_d16_hi, 0, WRITES(2, .half = HIGH)),
    OP(86, ds_read_u8_d16, 0, READS(1, .half = LOW)),
    OP(87, ds_read_u8_d16_hi, 0, READS(1, .half = HIGH)),
    OP(88, ds_read_i8_d16, 0, READS(1, .is_signed = true, .half = LOW)),
    OP(89, ds_read_i8_d16_hi, 0, READS(1, .is_signed = true, .half = HIGH)),
    OP(90, ds_read_u16_d16, 0, READS(2, .half = LOW)),
    OP(91, ds_read_u16_d16_hi, 0, READS(2, .half = HIGH)),
    OP(92, ds_add_f64, 0, UPDATES(8, FADD)),
    OP(96, ds_add_rtn_u64, RETURNS, UPDATES(8, ADD)),
    OP(97, ds_sub_rtn_u64, RETURNS, UPDATES(8, SUB)),
    OP(98, ds_rsub_rtn_u64, RETURNS, UPDATES(8, RSUB)),
    OP(99, ds_inc_rtn_u64, RETURNS, UPDATES(8, INC)),
    OP(100, ds_dec_rtn_u64, RETURNS, UPDATES(8, DEC)),
    OP(101, ds_min_rtn_i64, RETURNS, UPDATES(8, SMIN)),
    OP(102, ds_max_rtn_i64, RETURNS, UPDATES(8, SMAX)),
    OP(103, ds_min_rtn_u64, RETURNS, UPDATES(8, UMIN)),
    OP(104, ds_max_rtn_u64, RETURNS, UPDATES(8, UMAX)),
    OP(105, ds_and_rtn_b64, RETURNS, UPDATES(8, AND)),
    OP(106, ds_or_rtn_b64, RETURNS, UPDATES(8, OR)),
    OP(107, ds_xor_rtn_b64, RETURNS, UPDATES(8, XOR)),
    OP(108, ds_mskor_rtn_b64, RETURNS, UPDATES(8, MSKOR)),
    OP(109, ds_wrxchg_rtn_b64, RETURNS, UPDATES(8, SWAP)),
    OP(110, ds_wrxchg2_rtn_b64, PAIR | RETURNS, UPDATES(8, SWAP)),
    OP(111, ds_wrxchg2st64_rtn_b64, PAIR | STRIDE_64 | RETURNS, UPDATES(8, SWAP)),
    OP(112, ds_cmpst_rtn_b64, RETURNS, UPDATES(8, CMPSWAP)),
    OP(113, ds_cmpst_rtn_f64, RETURNS, UPDATES(8, FCMPSWAP)),
    OP(114, ds_min_rtn_f64, RETURNS, UPDATES(8, FMIN)),
    OP(115, ds_max_rtn_f64, RETURNS, UPDATES(8, FMAX)),
    OP(118, ds_read_b64, 0, READS(8)),
    OP(119, ds_read2_b64, PAIR, READS(8)),
    OP(120, ds_read2st64_b64, PAIR | STRIDE_64, READS(8)),
    OP(124, ds_add_rtn_f64, RETURNS, UPDATES(8, FADD)),
    OP(183, ds_pk_add_rtn_f16, RETURNS, UPDATES(4, PK_ADD_F16)),
    OP(184, ds_pk_add_rtn_bf16, RETURNS, UPDATES(4, PK_ADD_BF16)),
    OP(222, ds_write_b96, 0, WRITES(12)),
    OP(223, ds_write_b128, 0, WRITES(16)),
    OP(254, ds_read_b96, 0, READS(12)),
    OP(255, ds_read_b128, 0, READS(16)),
};

struct operands {
    u32 address, data[2], result; /* registers */
    u16 offset;
};

static u32 swizzle_source(u16 pattern, u32 lane) {
    if (BIT(pattern, 15)) return lane - lane % 4 + BITS(pattern, lane % 4 * 2, 2);
    u32 within = ((lane & BITS(pattern, 0, 5)) | BITS(pattern, 5, 5)) ^ BITS(pattern, 10, 5);
    return lane - lane % 32 + within;
}

/* A lane that reads an inactive one, or that no lane writes to, gets 0. */
static enum outcome permute(struct wave *w, u32 op, const struct operands *in) {
    u32 moved[LANES] = {0};
    const u32 *values = w->v[op == DS_SWIZZLE_B32 ? in->address : in->data[0]];
    u64 exec = exec_mask(w);
    EACH_LANE(lane, exec) {
        u32 other = op == DS_SWIZZLE_B32 ? swizzle_source(in->offset, lane)
                                         : (w->v[in->address][lane] + in->offset) / 4 % LANES;
        if (op == DS_PERMUTE_B32)
            moved[other] = values[lane];
        else if (BIT(exec, other))
            moved[lane] = values[other];
    }
    EACH_LANE(lane, exec) w->v[in->result][lane] = moved[lane];
    return OK;
}

static void prepare(const struct wave *w, struct request *request,
                    const struct lds_operation *operation, const struct operands *in, u32 part) {
    struct access access = operation->access;
    u32 unit = access.size * (operation->flags & STRIDE_64 ? 64 : 1);
    u32 offset = operation->flags & PAIR ? BITS(in->offset, 8 * part, 8) * unit : in->offset;
    bool comparand_first = access.atomic == CMPSWAP || access.atomic == FCMPSWAP;
    request->access = access;
    request->lanes = exec_mask(w);
    request->data = in->data[comparand_first ? 1 : part];
    request->second_data = in->data[comparand_first ? 0 : 1];
    request->result = in->result + part * access.size / 4;
    request->returns = operation->flags & RETURNS;
    for (u32 lane = 0; lane < LANES; lane++)
        request->addresses[lane] = LDS_BASE + (u32)(w->v[in->address][lane] + offset);
}

enum outcome run_ds(struct wave *w) {
    u32 op = BITS(w->word[0], 17, 8), file = BIT(w->word[0], 25) ? AGPR : 0;
    struct operands in = {.address = BITS(w->word[1], 0, 8),
                          .data = {file + BITS(w->word[1], 8, 8), file + BITS(w->word[1], 16, 8)},
                          .result = file + BITS(w->word[1], 24, 8),
                          .offset = w->word[0]};
    bool global_data_share = BIT(w->word[0], 16);
    if (global_data_share) return BAD_INSTRUCTION;
    if (op == DS_NOP) return OK;
    if (op >= DS_SWIZZLE_B32 && op <= DS_BPERMUTE_B32) return permute(w, op, &in);

    /* Both addresses are found first, since the first read may overwrite their register. */
    struct request requests[2];
    u32 parts = operations[op].flags & PAIR ? 2 : 1;
    for (u32 part = 0; part < parts; part++)
        prepare(w, &requests[part], &operations[op], &in, part);
    enum outcome outcome = perform(w, &requests[0]);
    return outcome == OK && parts == 2 ? perform(w, &requests[1]) : outcome;
}
