#pragma GCC diagnostic ignored "-Wparentheses"
#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
/* A small wave64 interpreter for gfx90a and gfx942. Work-groups run one after another; the waves
 * of a group take turns at barriers and sleeps. Anything unknown is an illegal instruction. */
#include "dispatch.h"
#include <unistd.h>
#define gpu_copy(host, at, size, store)                                                            \
    ((store) ? gpu_write(w->d->gpu, at, host, size) : gpu_read(w->d->gpu, at, host, size))
#include <math.h>
#include <sched.h>

enum { VCC = 106, M0 = 124, EXEC = 126, LITERAL = 255, VGPR = 256 };

struct wave {
    u32 s[128 + 16], v[256 + 4][64], literal;
    u64 pc;
    bool scc, unknown_operand;
    enum { READY, SLEEPING, AT_BARRIER, ENDED } state;
    u8 *lds, *scratch;
    const struct dispatch *d;
};

#define EACH_LANE(w)                                                                               \
    for (u64 left = pair(w, EXEC), lane; left && (lane = __builtin_ctzll(left), 1);                \
         left &= left - 1)

static float as_float(u32 bits) {
    float f;
    return memcpy(&f, &bits, 4), f;
}
static u32 as_bits(float f) {
    u32 bits;
    return memcpy(&bits, &f, 4), bits;
}
static u64 pair(struct wave *w, u32 r) { return w->s[r] | (u64)w->s[r + 1] << 32; }

static void put(struct wave *w, u32 r, u64 value, bool wide) {
    w->s[r] = value;
    if (wide) w->s[r + 1] = value >> 32;
}

static u64 get(struct wave *w, u32 r, u32 lane, bool wide) {
    static const float constants[] = {0.5f, -0.5f, 1, -1, 2, -2, 4, -4};
    if (r >= VGPR) return w->v[r - VGPR][lane] | (wide ? (u64)w->v[r - VGPR + 1][lane] << 32 : 0);
    if (r < 128) return wide ? pair(w, r) : w->s[r];
    if (r <= 192) return r - 128;
    if (r <= 208) return wide ? 192 - (u64)r : 192 - r;
    if (wide && (r == 235 || r == 237)) return r == 235 ? LDS_BASE : SCRATCH_BASE;
    if (!wide && r >= 240 && r < 248) return as_bits(constants[r - 240]);
    if (r != LITERAL) w->unknown_operand = true; /* SDWA and DPP end up here too */
    return w->literal;
}

/* ---- scalar instructions ---- */

static bool scalar_compare(u32 op, u32 a, u32 b) {
    int64_t x = op < 6 ? (int64_t)(int32_t)a : a, y = op < 6 ? (int64_t)(int32_t)b : b;
    return (bool[]){x == y, x != y, x > y, x >= y, x < y, x <= y}[op % 6];
}

static enum outcome sop2(struct wave *w, u32 i) {
    u32 op = BITS(i, 23, 7);
    bool wide = op >= 11 && op <= 33 && op & 1;
    u64 a = get(w, i & 255, 0, wide), b = get(w, BITS(i, 8, 8), 0, wide && op < 28), r;
    int32_t signed_result;
    switch (op) {
    case 0:
    case 4: r = a + b + (op == 4 && w->scc), w->scc = r >> 32; break; /* s_add_u32, s_addc_u32 */
    case 1:
    case 5: r = a - b - (op == 5 && w->scc), w->scc = r >> 32; break; /* s_sub_u32, s_subb_u32 */
    case 2:
        w->scc = __builtin_add_overflow((int32_t)a, (int32_t)b, &signed_result), r = signed_result;
        break;
    case 3:
        w->scc = __builtin_sub_overflow((int32_t)a, (int32_t)b, &signed_result), r = signed_result;
        break;
    case 7: r = (w->scc = a < b) ? a : b; break; /* s_min_u32 */
    case 10:
    case 11: r = w->scc ? a : b; break; /* s_cselect */
    case 12:
    case 13: r = a & b; break;
    case 14:
    case 15: r = a | b; break;
    case 16:
    case 17: r = a ^ b; break;
    case 18:
    case 19: r = a & ~b; break;
    case 20:
    case 21: r = a | ~b; break;
    case 28:
    case 29: r = a << (b & (wide ? 63 : 31)); break;
    case 30:
    case 31: r = a >> (b & (wide ? 63 : 31)); break;
    case 32: r = (int32_t)a >> (b & 31); break;
    case 36: r = a * b; break;
    case 44: r = a * b >> 32; break;
    default: return BAD_INSTRUCTION;
    }
    if (op >= 12 && op <= 33) w->scc = wide ? r : (u32)r;
    return put(w, BITS(i, 16, 7), r, wide), OK;
}

static enum outcome sop1(struct wave *w, u32 i) {
    u32 op = BITS(i, 8, 8), to = BITS(i, 16, 7);
    u64 a = get(w, i & 255, 0, op != 0), exec = pair(w, EXEC);
    switch (op) {
    case 0:
    case 1: return put(w, to, a, op), OK; /* s_mov */
    case 22: return put(w, to, (int8_t)a, false), OK;
    case 23: return put(w, to, (int16_t)a, false), OK;
    case 13: return w->scc = w->s[to] = __builtin_popcountll(a), OK; /* s_bcnt1_i32_b64 */
    case 28: return put(w, to, w->pc, true), OK;                     /* s_getpc_b64 */
    case 29: return w->pc = a, OK;                                   /* s_setpc_b64 */
    case 30: return put(w, to, w->pc, true), w->pc = a, OK;          /* s_swappc_b64 */
    case 32 ... 35:                                                  /* s_*_saveexec_b64 */
        a = (u64[]){a & exec, a | exec, a ^ exec, a & ~exec}[op - 32];
        return put(w, to, exec, true), put(w, EXEC, a, true), w->scc = a, OK;
    }
    return BAD_INSTRUCTION;
}

static enum outcome sopk(struct wave *w, u32 i) {
    u32 op = BITS(i, 23, 5), *r = &w->s[BITS(i, 16, 7)];
    if (op == 0) return *r = (int16_t)i, OK;
    if (op >= 2 && op <= 13)
        return w->scc = scalar_compare(op - 2, *r, op < 8 ? (int16_t)i : (u16)i), OK;
    return BAD_INSTRUCTION;
}

static enum outcome sopc(struct wave *w, u32 i) {
    u32 op = BITS(i, 16, 7);
    u64 a = get(w, i & 255, 0, op >= 18), b = get(w, BITS(i, 8, 8), 0, op >= 18);
    if (op < 12) return w->scc = scalar_compare(op, a, b), OK;
    if (op == 18 || op == 19) return w->scc = (a == b) == (op == 18), OK;
    return BAD_INSTRUCTION;
}

static enum outcome sopp(struct wave *w, u32 i) {
    u32 op = BITS(i, 16, 7);
    u64 vcc = pair(w, VCC), exec = pair(w, EXEC);
    switch (op) {
    case 0:
    case 12: return OK; /* s_nop, s_waitcnt */
    case 1: return w->state = ENDED, OK;
    case 2:
    case 4 ... 9:
        if (op == 2 || (bool[]){!w->scc, w->scc, !vcc, vcc, !exec, exec}[op - 4])
            w->pc += 4 * (int16_t)i;
        return LOAD(w->d->stop) ? STOPPED : OK;
    case 10: return w->state = AT_BARRIER, OK;
    case 14: return w->state = SLEEPING, OK;
    case 16: return raise_interrupt(w->s[M0]), OK; /* s_sendmsg */
    case 18: return TRAPPED;
    }
    return BAD_INSTRUCTION;
}

static enum outcome smem(struct wave *w, u32 i, u32 j) {
    u32 op = BITS(i, 18, 8);
    if (op > 4 || BITS(i, 14, 1)) return BAD_INSTRUCTION;
    u64 address = pair(w, 2 * BITS(i, 0, 6)) +
                  (BITS(i, 17, 1) ? (int64_t)((int32_t)(j << 11) >> 11) : w->s[j & 127]);
    return gpu_copy(&w->s[BITS(i, 6, 7)], address & ~3ull, 4 << op, false) ? OK : MEMORY_FAULT;
}

/* ---- vector arithmetic; every encoding is mapped to its VOP3 opcode ---- */

struct valu {
    u32 op, to, mask_to, from[3], negate, absolute;
};

static enum outcome valu(struct wave *w, struct valu n) {
    u32 op = n.op;
    u64 exec = pair(w, EXEC), mask = 0;
    if (op == 0x142)
        return w->s[n.to & 127] = get(w, n.from[0], exec ? __builtin_ctzll(exec) : 0, false), OK;
    if (op == 0x289)
        return w->s[n.to & 127] = get(w, n.from[0], get(w, n.from[1], 0, false) & 63, false), OK;
    if (op == 0x28a)
        return w->v[n.to][get(w, n.from[1], 0, false) & 63] = get(w, n.from[0], 0, false), OK;
    bool compare = op < 0x100, carry = (op >= 0x119 && op <= 0x11e) || op == 0x1e8;
    /* Bits 0-2: which sources have 64 bits. Bit 3: the result has. */
    u32 wide = op >= 0xe0 && compare                         ? 3
               : op == 0x100 || (op >= 0x11c && op <= 0x11e) ? 4
               : op == 0x178                                 ? 9
               : op == 0x1e8                                 ? 12
               : op == 0x208                                 ? 13
               : op == 0x28f || op == 0x290                  ? 10
                                                             : 0;
    EACH_LANE(w) {
        u64 x[3], r;
        for (int k = 0; k < 3; k++)
            x[k] = (get(w, n.from[k], lane, wide >> k & 1) & ~(BITS(n.absolute, k, 1) << 31)) ^
                   BITS(n.negate, k, 1) << 31;
        u64 a = x[0], b = x[1], c = x[2], in = c >> lane & 1;
        float fa = as_float(a), fb = as_float(b);
#define ORDER(p, q) (op >> ((p) < (q) ? 0 : (p) == (q) ? 1 : (p) > (q) ? 2 : 3) & 1)
        switch (op) {
        case 0x40 ... 0x4f: r = ORDER(fa, fb); break;
        case 0xc0 ... 0xc7: r = ORDER((int32_t)a, (int32_t)b); break;
        case 0xe0 ... 0xe7: r = ORDER((int64_t)a, (int64_t)b); break;
        case 0xc8 ... 0xcf:
        case 0xe8 ... 0xef: r = ORDER(a, b); break;
        case 0xa8 ... 0xaf: r = ORDER((u16)a, (u16)b); break;
        case 0x16c:
            r = 0;
            for (int k = 0; k < 32; k++)
                r |= (a >> k & 1) << (31 - k);
            break;
        case 0x16b: r = ~a; break;
        case 0x10e: r = a < b ? a : b; break;
        case 0x202: r = a | b | c; break;
        case 0x1fe: r = (a + b) << (c & 31); break;
        case 0x12a: r = (u16)(b << (a & 15)); break;
        case 0x100: r = in ? b : a; break; /* v_cndmask_b32 */
        case 0x101: r = as_bits(fa + fb); break;
        case 0x102: r = as_bits(fa - fb); break;
        case 0x105: r = as_bits(fa * fb); break;
        case 0x108: r = BITS(a, 0, 24) * BITS(b, 0, 24); break;
        case 0x110: r = b >> (a & 31); break;
        case 0x111: r = (int32_t)b >> (a & 31); break;
        case 0x112: r = b << (a & 31); break;
        case 0x113: r = a & b; break;
        case 0x114: r = a | b; break;
        case 0x115: r = a ^ b; break;
        case 0x119:
        case 0x134: r = a + b; break;
        case 0x11a:
        case 0x135: r = a - b; break;
        case 0x11b:
        case 0x136: r = b - a; break;
        case 0x11c: r = a + b + in; break;
        case 0x11d: r = a - b - in; break;
        case 0x13b: r = as_bits(fmaf(fa, fb, as_float(w->v[n.to][lane]))); break; /* v_fmac_f32 */
        case 0x141:
        case 0x178: r = a; break;                       /* v_mov */
        case 0x1c8: r = BITS(a, b & 31, c & 31); break; /* v_bfe_u32 */
        case 0x1cb: r = as_bits(fmaf(fa, fb, as_float(c))); break;
        case 0x1ce: r = (a << 32 | b) >> (c & 31); break; /* v_alignbit_b32 */
        case 0x1e8: r = a * b + c; break;                 /* v_mad_u64_u32 */
        case 0x1fd: r = (a << (b & 31)) + c; break;
        case 0x1ff: r = a + b + c; break;
        case 0x200: r = a << (b & 31) | c; break;
        case 0x201: r = (a & b) | c; break;
        case 0x208: r = (a << (b & 7)) + c; break; /* v_lshl_add_u64 */
        case 0x285: r = a * b; break;
        case 0x286: r = a * b >> 32; break;
        case 0x28c: r = __builtin_popcount(a & ((1ull << lane) - 1)) + b; break; /* v_mbcnt_lo */
        case 0x28d:
            r = __builtin_popcount(a & ((1ull << lane) - 1) >> 32) + b;
            break; /* v_mbcnt_hi */
        case 0x28f: r = b << (a & 63); break;
        case 0x290: r = b >> (a & 63); break;
        default: return BAD_INSTRUCTION;
        }
        mask |= (compare ? r : op == 0x1e8 ? r < c : r >> 32 & 1) << lane;
        if (!compare) w->v[n.to][lane] = r;
        if (wide & 8) w->v[n.to + 1][lane] = r >> 32;
    }
    if (compare || carry) put(w, n.mask_to, mask, true);
    return OK;
}

static enum outcome vop3(struct wave *w, u32 i, u32 j) {
    struct valu n = {
        BITS(i, 16, 10), i & 255, i & 127, {BITS(j, 0, 9), BITS(j, 9, 9), BITS(j, 18, 9)}, j >> 29};
    if (n.op >= 0x3b0 &&
        n.op <= 0x3b3) { /* v_pk_fma_f32, v_pk_mul_f32, v_pk_add_f32, v_pk_mov_b32 */
        u32 select[2] = {BITS(i, 11, 3), BITS(j, 27, 2) | BITS(i, 14, 1) << 2},
            negate[2] = {n.negate, BITS(i, 8, 3)};
        if (BITS(i, 15, 1)) return BAD_INSTRUCTION;
        if (n.op == 0x3b3)
            select[1] = select[0]; /* each half of the result picks a half of its own source */
        EACH_LANE(w) {
            float r[2], x[3];
            for (int half = 0; half < 2; half++) {
                for (int k = 0; k < 3; k++) {
                    bool high = select[half] >> k & 1;
                    x[k] = as_float(get(w, n.from[k], lane, high) >> 32 * high ^
                                    BITS(negate[half], k, 1) << 31);
                }
                r[half] = n.op == 0x3b0   ? fmaf(x[0], x[1], x[2])
                          : n.op == 0x3b1 ? x[0] * x[1]
                          : n.op == 0x3b2 ? x[0] + x[1]
                                          : x[half];
            }
            w->v[n.to][lane] = as_bits(r[0]), w->v[n.to + 1][lane] = as_bits(r[1]);
        }
        return OK;
    }
    if ((n.op >= 0x119 && n.op <= 0x11e) || n.op == 0x1e8)
        n.mask_to = BITS(i, 8, 7);
    else if (BITS(i, 11, 4))
        return BAD_INSTRUCTION; /* op_sel */
    else
        n.absolute = BITS(i, 8, 3);
    return BITS(i, 15, 1) || BITS(j, 27, 2) ? BAD_INSTRUCTION
                                            : valu(w, n); /* clamp, output modifier */
}

/* ---- memory instructions ---- */

/* Move bytes between one lane's registers and a flat address. */
static bool transfer(struct wave *w, u32 lane, u64 address, u32 reg, u32 size, bool store) {
    u32 data[4] = {0}, offset = address, words = (size + 3) / 4,
        per_lane = w->d->packet.private_segment_size;
    for (u32 k = 0; store && k < words; k++)
        data[k] = w->v[reg + k][lane];
    bool lds = address - offset == LDS_BASE;
    if (lds || address - offset == SCRATCH_BASE) {
        /* Stricter than hardware, so that a packet with a wrong segment size is noticed. */
        if ((u64)offset + size > (lds ? w->d->packet.group_segment_size : per_lane))
            return raise_memory_fault(w->d->gpu, address), false;
        u8 *there = (lds ? w->lds : w->scratch + lane * per_lane) + offset;
        memcpy(store ? there : (u8 *)data, store ? (u8 *)data : there, size);
    } else if (!gpu_copy(data, address, size, store)) {
        return false;
    }
    for (u32 k = 0; !store && k < words; k++)
        w->v[reg + k][lane] = data[k];
    return true;
}

static enum outcome ds(struct wave *w, u32 i, u32 j) {
    u32 op = BITS(i, 17, 8), data = BITS(j, 8, 8), to = j >> 24;
    EACH_LANE(w) {
        u32 base = w->v[j & 255][lane], *spare = &w->v[256][lane];
#define MOVE(offset, reg, size, store)                                                             \
    transfer(w, lane, LDS_BASE + (u32)(base + (offset)), reg, size, store)
        bool ok;
        switch (op) {
        case 0:
            ok = MOVE((u16)i, 256, 4, false) &&
                 (*spare += w->v[data][lane], MOVE((u16)i, 256, 4, true));
            break;
        case 13: ok = MOVE((u16)i, data, 4, true); break;
        case 54:
        case 118:
        case 255: ok = MOVE((u16)i, to, op == 54 ? 4 : op == 118 ? 8 : 16, false); break;
        case 55:
            ok = MOVE(4 * BITS(i, 0, 8), to, 4, false) && MOVE(4 * BITS(i, 8, 8), to + 1, 4, false);
            break;
        default: return BAD_INSTRUCTION;
        }
        if (!ok) return MEMORY_FAULT;
    }
    return OK;
}

static enum outcome flat(struct wave *w, u32 i, u32 j) {
    static const u8 sizes[16] = {1, 0, 2, 0, 4, 8, 12, 16, 1, 0, 2, 0, 4, 8, 12, 16};
    u32 op = BITS(i, 18, 7), segment = BITS(i, 14, 2), base = BITS(j, 16, 7), data = BITS(j, 8, 8),
        to = j >> 24;
    int32_t offset = segment ? (int32_t)(i << 19) >> 19 : (int32_t)BITS(i, 0, 12);
    EACH_LANE(w) {
        bool based = segment == 2 && base != 127, wide = op >= 96;
        u64 address = get(w, VGPR + (j & 255), lane, !based) + (based ? pair(w, base) : 0) + offset;
        if (segment == 1)
            address = SCRATCH_BASE + (u32)((BITS(i, 13, 1) ? w->v[j & 255][lane] : 0) +
                                           (base != 127 ? w->s[base] : 0) + offset);
        if (op >= 16 && op < 32 && sizes[op - 16]) {
            if (!transfer(w, lane, address, op >= 24 ? data : to, sizes[op - 16], op >= 24))
                return MEMORY_FAULT;
            continue;
        }
        if (op != 65 && op != 66 && op != 97 && op != 98)
            return BAD_INSTRUCTION; /* compare-and-swap, add */
        void *there = gpu_pointer(w->d->gpu, address);
        if (!there) return raise_memory_fault(w->d->gpu, address), MEMORY_FAULT;
        u64 value = get(w, VGPR + data, lane, wide),
            expected = get(w, VGPR + data + 1 + wide, lane, wide);
#define ATOMIC(type)                                                                               \
    (op & 1 ? __sync_val_compare_and_swap((type *)there, expected, value)                          \
            : __sync_fetch_and_add((type *)there, value))
        u64 old = wide ? ATOMIC(u64) : ATOMIC(u32);
        for (u32 k = 0; BITS(i, 16, 1) && k <= wide; k++)
            w->v[to + k][lane] = old >> 32 * k;
    }
    return OK;
}

/* ---- decoding and scheduling ---- */

static enum outcome step(struct wave *w) {
    u64 pc = w->pc;
    u32 i, j = 0;
    if (!gpu_copy(&i, pc, 4, false)) return MEMORY_FAULT;
    u32 top = i >> 23;
    bool vector = top < 0x100, two_sources = (top >= 0x100 && top < 0x160) || top == 0x17e;
    bool literal = vector ? BITS(i, 0, 9) == LITERAL
                          : ((two_sources || top == 0x17d) && (u8)i == LITERAL) ||
                                (two_sources && (u8)(i >> 8) == LITERAL);
    w->pc += literal || top >= 0x180 ? 8 : 4;
    if (w->pc == pc + 8 && !gpu_copy(&j, pc + 4, 4, false)) return MEMORY_FAULT;
    w->literal = j;
    struct valu n = {
        0x100 + (i >> 25), BITS(i, 17, 8), VCC, {BITS(i, 0, 9), VGPR + BITS(i, 9, 8), VCC}};
    if (i >> 25 == 0x3e) n.op = BITS(i, 17, 8);
    if (i >> 25 == 0x3f) n.op = 0x140 + BITS(i, 9, 8);
    u32 buffer_op = BITS(i, 18, 7);
    enum outcome result =
        vector            ? valu(w, n)
        : top < 0x160     ? sop2(w, i)
        : top < 0x17d     ? sopk(w, i)
        : top == 0x17d    ? sop1(w, i)
        : top == 0x17e    ? sopc(w, i)
        : top == 0x17f    ? sopp(w, i)
        : i >> 26 == 0x30 ? smem(w, i, j)
        : i >> 26 == 0x34 ? vop3(w, i, j)
        : i >> 26 == 0x36 ? ds(w, i, j)
        : i >> 26 == 0x37 ? flat(w, i, j)
        : i >> 26 == 0x38 && (buffer_op == 40 || buffer_op == 41 || buffer_op >> 1 == 31)
            ? (__sync_synchronize(), OK)
            : BAD_INSTRUCTION;
    if (w->unknown_operand) result = BAD_INSTRUCTION;
    if (result == BAD_INSTRUCTION)
        say("no such instruction here: %08x %08x at entry%+ld", i, j,
            pc - w->d->packet.kernel_object - w->d->kernel.entry);
    return result;
}

/* Fill a wave's registers as the kernel descriptor asks. */
static bool start_wave(struct wave *w, const u32 group[3], const u32 size[3], u32 first) {
    const struct dispatch *d = w->d;
    const struct {
        u64 value;
        u32 words;
    } user[] = {{0, 4},
                {d->packet_address, 2},
                {d->queue_address, 2},
                {(u64)d->packet.kernarg_address, 2},
                {d->index, 2},
                {0, 2},
                {d->packet.private_segment_size, 1}};
    u32 r = 0;
    u64 exec = 0;
    memset(w->s, 0, sizeof w->s);
    for (int k = 0; k < 7; k++)
        if (d->kernel.properties >> k & 1)
            put(w, r, user[k].value, user[k].words > 1), r += user[k].words;
    u32 preloaded = BITS(d->kernel.preload, 0, 7); /* leading arguments that arrive in registers */
    if (!gpu_copy(&w->s[r], (u64)d->packet.kernarg_address + 4 * (d->kernel.preload >> 7),
                  4 * preloaded, false))
        return false;
    r = BITS(d->kernel.rsrc2, 1, 5);
    for (int k = 0; k < 3; k++)
        if (d->kernel.rsrc2 >> (7 + k) & 1) w->s[r++] = group[k];
    u32 id_mask = (1u << 10 * (BITS(d->kernel.rsrc2, 11, 2) % 3 + 1)) - 1;
    for (u32 lane = 0, t = first; lane < 64 && t < size[0] * size[1] * size[2]; lane++, t++) {
        w->v[0][lane] =
            (t % size[0] | t / size[0] % size[1] << 10 | t / size[0] / size[1] << 20) & id_mask;
        exec |= 1ull << lane;
    }
    put(w, EXEC, exec, true);
    w->pc = d->packet.kernel_object + d->kernel.entry +
            (preloaded ? 256 : 0); /* skip the code for old firmware */
    w->state = READY;
    return true;
}

static enum outcome run_group(struct wave *waves, u32 count) {
    for (u32 ended = 0; ended < count;) {
        u32 waiting = 0;
        ended = 0;
        for (struct wave *w = waves; w < waves + count; w++) {
            for (enum outcome result; w->state == READY;)
                if ((result = step(w)) != OK) return result;
            if (w->state == SLEEPING) w->state = READY, usleep(200);
            waiting += w->state == AT_BARRIER, ended += w->state == ENDED;
        }
        for (u32 k = 0; waiting + ended == count && k < count; k++)
            if (waves[k].state == AT_BARRIER) waves[k].state = READY;
    }
    return OK;
}

struct executor *executor_create(void) { return NULL; }
void executor_destroy(struct executor *e) { (void)e; }
enum outcome executor_run(struct executor *e, const struct dispatch *d) {
    (void)e;
    const hsa_kernel_dispatch_packet_t *p = &d->packet;
    u32 grid[3] = {p->grid_size_x, p->grid_size_y, p->grid_size_z}, groups[3];
    u32 full[3] = {p->workgroup_size_x, p->workgroup_size_y, p->workgroup_size_z};
    u32 most = (full[0] * full[1] * full[2] + 63) / 64;
    for (int k = 0; k < 3; k++)
        groups[k] = ((u64)grid[k] + full[k] - 1) / full[k];
    struct wave *waves = calloc(most, sizeof *waves);
    u8 *lds = malloc(p->group_segment_size + 1),
       *scratch = malloc(64ull * most * p->private_segment_size + 1);
    enum outcome result = OK;
    for (u64 g = 0; result == OK && g < (u64)groups[0] * groups[1] * groups[2]; g++) {
        u32 group[3] = {g % groups[0], g / groups[0] % groups[1], g / groups[0] / groups[1]},
            size[3];
        for (int k = 0; k < 3; k++)
            size[k] =
                grid[k] - group[k] * full[k] < full[k] ? grid[k] - group[k] * full[k] : full[k];
        u32 count = (size[0] * size[1] * size[2] + 63) / 64;
        memset(lds, 0xcd, p->group_segment_size);
        for (u32 k = 0; k < count; k++) {
            waves[k].d = d, waves[k].lds = lds,
            waves[k].scratch = scratch + 64ull * k * p->private_segment_size;
            if (!start_wave(&waves[k], group, size, 64 * k)) result = MEMORY_FAULT;
        }
        if (result == OK) result = run_group(waves, count);
    }
    free(waves), free(lds), free(scratch);
    return result;
}
