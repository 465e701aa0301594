/* Decodes FLAT (with GLOBAL and SCRATCH), MUBUF and SMEM. */
#include "access.h"

/* FLAT and MUBUF number these alike. */
// clang-format off
enum {
    LOAD_UBYTE = 16, LOAD_SBYTE, LOAD_USHORT, LOAD_SSHORT,
    LOAD_DWORD, LOAD_DWORDX2, LOAD_DWORDX3, LOAD_DWORDX4,
    STORE_BYTE, STORE_BYTE_D16_HI, STORE_SHORT, STORE_SHORT_D16_HI,
    STORE_DWORD, STORE_DWORDX2, STORE_DWORDX3, STORE_DWORDX4,
    LOAD_UBYTE_D16, LOAD_UBYTE_D16_HI, LOAD_SBYTE_D16, LOAD_SBYTE_D16_HI,
    LOAD_SHORT_D16, LOAD_SHORT_D16_HI,
    ATOMIC_SWAP = 64, ATOMIC_DEC = 76, ATOMIC_ADD_F32, ATOMIC_PK_ADD_F16,
    ATOMIC_ADD_F64, ATOMIC_MIN_F64, ATOMIC_MAX_F64, ATOMIC_PK_ADD_BF16,
    ATOMIC_SWAP_X2 = 96, ATOMIC_DEC_X2 = 108,
};
enum { GLOBAL_LOAD_LDS_UBYTE = 38, GLOBAL_LOAD_LDS_DWORD = 42 }; /* in the order of LOAD_UBYTE on */
enum { BUFFER_WBL2 = 40, BUFFER_INV, BUFFER_WBINVL1 = 62, BUFFER_WBINVL1_VOL };
// clang-format on

static struct access find_access(u32 op) {
    static const struct access accesses[128] = {
        [LOAD_UBYTE] = READS(1),
        [LOAD_SBYTE] = READS(1, .is_signed = true),
        [LOAD_USHORT] = READS(2),
        [LOAD_SSHORT] = READS(2, .is_signed = true),
        [LOAD_DWORD] = READS(4),
        [LOAD_DWORDX2] = READS(8),
        [LOAD_DWORDX3] = READS(12),
        [LOAD_DWORDX4] = READS(16),
        [STORE_BYTE] = WRITES(1),
        [STORE_BYTE_D16_HI] = WRITES(1, .half = HIGH),
        [STORE_SHORT] = WRITES(2),
        [STORE_SHORT_D16_HI] = WRITES(2, .half = HIGH),
        [STORE_DWORD] = WRITES(4),
        [STORE_DWORDX2] = WRITES(8),
        [STORE_DWORDX3] = WRITES(12),
        [STORE_DWORDX4] = WRITES(16),
        [LOAD_UBYTE_D16] = READS(1, .half = LOW),
        [LOAD_UBYTE_D16_HI] = READS(1, .half = HIGH),
        [LOAD_SBYTE_D16] = READS(1, .is_signed = true, .half = LOW),
        [LOAD_SBYTE_D16_HI] = READS(1, .is_signed = true, .half = HIGH),
        [LOAD_SHORT_D16] = READS(2, .half = LOW),
        [LOAD_SHORT_D16_HI] = READS(2, .half = HIGH),
        [ATOMIC_ADD_F32] = UPDATES(4, FADD),
        [ATOMIC_PK_ADD_F16] = UPDATES(4, PK_ADD_F16),
        [ATOMIC_ADD_F64] = UPDATES(8, FADD),
        [ATOMIC_MIN_F64] = UPDATES(8, FMIN),
        [ATOMIC_MAX_F64] = UPDATES(8, FMAX),
        [ATOMIC_PK_ADD_BF16] = UPDATES(4, PK_ADD_BF16),
    };
    switch (op) {
    case ATOMIC_SWAP ... ATOMIC_DEC: return (struct access)UPDATES(4, op - ATOMIC_SWAP);
    case ATOMIC_SWAP_X2 ... ATOMIC_DEC_X2: return (struct access)UPDATES(8, op - ATOMIC_SWAP_X2);
    default: return accesses[op];
    }
}

static void begin_request(const struct wave *w, struct request *request, u32 op, u32 result) {
    u32 file = BIT(w->word[1], 23) ? AGPR : 0;
    request->access = find_access(op);
    request->lanes = exec_mask(w);
    request->data = file + BITS(w->word[1], 8, 8);
    request->second_data = request->data + request->access.size / 4;
    request->result = file + result;
}

/* A load whose result goes to LDS passes through a register that no program can name. */
#define TRANSIT (2 * AGPR + OVERHANG / 2)

static enum outcome forward_to_lds(struct wave *w, i32 offset) {
    struct request request = {.access = WRITES(4), .lanes = exec_mask(w), .data = TRANSIT};
    EACH_LANE(lane, request.lanes)
    request.addresses[lane] = LDS_BASE + (u32)((u16)w->s[M0] + offset + 4 * lane);
    return perform(w, &request);
}

/* ---- FLAT ---- */

enum { SEGMENT_FLAT, SEGMENT_SCRATCH, SEGMENT_GLOBAL };
enum { NO_SCALAR_BASE = 127 };

static void flat_addresses(const struct wave *w, struct request *request, u32 segment, i32 offset) {
    u32 reg = BITS(w->word[1], 0, 8), scalar = BITS(w->word[1], 16, 7);
    bool based = segment != SEGMENT_FLAT && scalar != NO_SCALAR_BASE;
    u64 base = (based ? scalar_pair(w, scalar) : 0) + offset, *addresses = request->addresses;
    if (segment == SEGMENT_SCRATCH) {
        bool indexed = settings.gfx942 ? BIT(w->word[0], 13) : !based;
        for (u32 lane = 0; lane < LANES; lane++)
            addresses[lane] = SCRATCH_BASE + (u32)(base + (indexed ? w->v[reg][lane] : 0));
    } else if (based) {
        for (u32 lane = 0; lane < LANES; lane++)
            addresses[lane] = base + w->v[reg][lane];
    } else {
        for (u32 lane = 0; lane < LANES; lane++)
            addresses[lane] = base + vector_pair(w, reg, lane);
    }
}

enum outcome run_flat(struct wave *w) {
    u32 op = BITS(w->word[0], 18, 7), segment = BITS(w->word[0], 14, 2);
    i32 offset =
        segment == SEGMENT_FLAT ? (i64)BITS(w->word[0], 0, 12) : sign_extend(w->word[0], 13);
    bool to_lds = !settings.gfx942 && BIT(w->word[0], 13);
    if (op >= GLOBAL_LOAD_LDS_UBYTE && op <= GLOBAL_LOAD_LDS_DWORD) {
        op += LOAD_UBYTE - GLOBAL_LOAD_LDS_UBYTE;
        to_lds = true;
    }
    struct request request;
    begin_request(w, &request, op, BITS(w->word[1], 24, 8));
    request.returns = BIT(w->word[0], 16);
    if (to_lds) request.result = TRANSIT;
    flat_addresses(w, &request, segment, offset);
    enum outcome outcome = perform(w, &request);
    return outcome == OK && to_lds ? forward_to_lds(w, offset) : outcome;
}

/* ---- MUBUF ---- */

struct resource {
    u64 base;
    u32 stride, records;
    bool is_private;
};

static struct resource read_resource(const struct wave *w, u32 reg) {
    return (struct resource){.base = BITS(scalar_pair(w, reg), 0, 48),
                             .stride = BITS(w->s[reg + 1], 16, 14),
                             .records = w->s[reg + 2],
                             .is_private = w->s[reg + 3] & BUFFER_ADDS_LANE};
}

/* Finds each lane's address, and how many bytes lie between it and the buffer's end. */
static void buffer_addresses(struct wave *w, u64 addresses[LANES], i64 room[LANES]) {
    struct resource resource = read_resource(w, 4 * BITS(w->word[1], 16, 5));
    bool has_offset = BIT(w->word[0], 12), has_index = BIT(w->word[0], 13);
    u32 reg = BITS(w->word[1], 0, 8);
    u64 base = resource.base + scalar_operand(w, BITS(w->word[1], 24, 8), U32);
    EACH_LANE(lane, exec_mask(w)) {
        u32 index = has_index ? w->v[reg][lane] : 0;
        u32 offset = BITS(w->word[0], 0, 12) + (has_offset ? w->v[reg + has_index][lane] : 0);
        if (resource.is_private) {
            /* Hardware interleaves the lanes, so the scalar part counts bytes of the whole wave. */
            addresses[lane] = SCRATCH_BASE + (u32)(base / LANES + offset);
            room[lane] = INT64_MAX;
        } else if (resource.stride) {
            addresses[lane] = base + (u64)index * resource.stride + offset;
            room[lane] = index < resource.records ? INT64_MAX : 0;
        } else {
            addresses[lane] = base + offset;
            room[lane] = (i64)resource.records - offset;
        }
    }
}

/* Out of range, a write is dropped and a read gives 0. */
static enum outcome perform_in_range(struct wave *w, struct request *request, const i64 room[LANES],
                                     u32 skipped) {
    struct access access = request->access;
    bool has_result = access.kind == READ || (access.kind == UPDATE && request->returns);
    request->lanes = 0;
    EACH_LANE(lane, exec_mask(w)) {
        if (room[lane] >= skipped + access.size)
            request->lanes |= 1ull << lane;
        else if (has_result)
            for (u32 k = 0; 4 * k < access.size; k++)
                w->v[request->result + k][lane] = 0;
    }
    return perform(w, request);
}

/* The range check applies to each dword of a wide load or store. */
static enum outcome perform_by_dword(struct wave *w, struct request *request,
                                     const i64 room[LANES]) {
    u32 size = request->access.size;
    enum outcome outcome = OK;
    request->access.size = 4;
    for (u32 done = 0; outcome == OK && done < size; done += 4) {
        outcome = perform_in_range(w, request, room, done);
        EACH_LANE(lane, exec_mask(w)) request->addresses[lane] += 4;
        request->data++;
        request->result++;
    }
    return outcome;
}

enum outcome run_mubuf(struct wave *w) {
    u32 op = BITS(w->word[0], 18, 7);
    if (op == BUFFER_WBL2 || op == BUFFER_INV || op == BUFFER_WBINVL1 || op == BUFFER_WBINVL1_VOL) {
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
        return OK;
    }
    struct request request;
    i64 room[LANES];
    bool to_lds = BIT(w->word[0], 16);
    begin_request(w, &request, op, BITS(w->word[1], 8, 8));
    request.returns = BIT(w->word[0], 14);
    if (to_lds) request.result = TRANSIT;
    buffer_addresses(w, request.addresses, room);
    bool wide = request.access.size > 4 && request.access.kind != UPDATE;
    enum outcome outcome =
        wide ? perform_by_dword(w, &request, room) : perform_in_range(w, &request, room, 0);
    return outcome == OK && to_lds ? forward_to_lds(w, BITS(w->word[0], 0, 12)) : outcome;
}

/* ---- SMEM ---- */

// clang-format off
enum {
    S_LOAD_DWORD = 0, S_LOAD_DWORDX16 = 4, S_BUFFER_LOAD_DWORD = 8, S_BUFFER_LOAD_DWORDX16 = 12,
    S_STORE_DWORD = 16, S_STORE_DWORDX4 = 18,
    S_DCACHE_INV = 32, S_DCACHE_WB, S_DCACHE_INV_VOL, S_DCACHE_WB_VOL, S_MEMTIME, S_MEMREALTIME,
};
// clang-format on

static i64 smem_offset(const struct wave *w) {
    bool immediate = BIT(w->word[0], 17), extra_register = BIT(w->word[0], 14);
    i64 offset = immediate ? sign_extend(w->word[1], 21) : 0;
    if (extra_register) return offset + w->s[BITS(w->word[1], 25, 7)];
    return immediate ? offset : w->s[BITS(w->word[1], 0, 7)];
}

static enum outcome load_scalars(struct wave *w, u32 *to, u64 address, u32 size, i64 room) {
    u32 present = MIN(MAX(room, 0), size) & ~3u;
    memset(to, 0, size);
    w->observed = true;
    if (w->dispatch->reports_reads && present) inspect_read(w->dispatch, address & ~3ull, present);
    if (present && outside_apertures(address)) return BAD_APERTURE;
    return gpu_read(w->dispatch->gpu, address & ~3ull, to, present) ? OK : MEMORY_FAULT;
}

enum outcome run_smem(struct wave *w) {
    u32 op = BITS(w->word[0], 18, 8), base = 2 * BITS(w->word[0], 0, 6),
        reg = BITS(w->word[0], 6, 7);
    u32 size = 4 << op % 8;
    i64 offset = smem_offset(w);
    u64 address = scalar_pair(w, base) + offset;
    struct resource resource = read_resource(w, base);
    switch (op) {
    case S_LOAD_DWORD ... S_LOAD_DWORDX16: return load_scalars(w, &w->s[reg], address, size, size);
    case S_BUFFER_LOAD_DWORD ... S_BUFFER_LOAD_DWORDX16:
        return load_scalars(w, &w->s[reg], resource.base + offset, size,
                            (i64)resource.records * MAX(resource.stride, 1) - offset);
    case S_STORE_DWORD ... S_STORE_DWORDX4:
        w->produced = true;
        return gpu_write(w->dispatch->gpu, address & ~3ull, &w->s[reg], size) ? OK : MEMORY_FAULT;
    case S_DCACHE_INV ... S_DCACHE_WB_VOL: return OK;
    case S_MEMTIME:
    case S_MEMREALTIME:
        w->observed = true;
        set_scalar_pair(w, reg, op == S_MEMTIME ? now() : gpu_clock());
        return OK;
    default: return BAD_INSTRUCTION;
    }
}
