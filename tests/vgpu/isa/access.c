/* Performs a wave's memory request in global memory, LDS or scratch. */
#include "access.h"
#include "numbers.h"

#define WIDEST 16

/* The global page that the last lane used. It lasts for one request, as pages can be unmapped. */
struct page_cache {
    u64 address;
    u8 *host;
};

static bool in_aperture(u64 address, u64 base) { return address >> 32 == base >> 32; }
static bool is_global(u64 address) { return address < LDS_BASE; }

static bool beyond_lds(const struct wave *w, u64 address, u32 size) {
    return in_aperture(address, LDS_BASE) &&
           address - LDS_BASE + size > w->dispatch->packet.group_segment_size;
}

/* Segment bounds are stricter than hardware's, so that a packet with a wrong size is noticed. */
static u8 *locate_slowly(struct wave *w, struct page_cache *cache, u32 lane, u64 address,
                         u32 size) {
    u64 offset = (u32)address, per_lane = w->dispatch->packet.private_segment_size;
    if (in_aperture(address, LDS_BASE) && !beyond_lds(w, address, size)) return w->lds + offset;
    if (in_aperture(address, SCRATCH_BASE) && offset + size <= per_lane)
        return w->scratch + lane * per_lane + offset;
    u8 *host = gpu_access(w->dispatch->gpu, address);
    if (host) *cache = (struct page_cache){address - address % PAGE, host - address % PAGE};
    return host;
}

static inline u8 *locate(struct wave *w, struct page_cache *cache, u32 lane, u64 address,
                         u32 size) {
    if (cache->host && address - cache->address < PAGE) return cache->host + address % PAGE;
    return locate_slowly(w, cache, lane, address, size);
}

static bool straddles_pages(u64 address, u32 size) {
    return address % PAGE + size > PAGE && is_global(address);
}

/* Constant sizes become single moves, so that the host never sees half of a value. */
static inline void move(void *to, const void *from, u32 size) {
    switch (size) {
    case 1: memcpy(to, from, 1); break;
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    case 8: memcpy(to, from, 8); break;
    case 12: memcpy(to, from, 12); break;
    default: memcpy(to, from, WIDEST); break;
    }
}

/* With SRAM ECC, which both processors have, a d16 load clears the register's other half. */
static u32 place_narrow(struct access access, u32 value) {
    if (access.is_signed) value = sign_extend(value, 8 * access.size);
    if (access.half == LOW) return value & 0xffff;
    return access.half == HIGH ? value << 16 : value;
}

static enum outcome load(struct wave *w, const struct request *request) {
    struct page_cache cache = {0};
    u32 size = request->access.size;
    EACH_LANE(lane, request->lanes) {
        u64 address = request->addresses[lane];
        u32 data[WIDEST / 4] = {0};
        if (straddles_pages(address, size)) {
            if (!gpu_read(w->dispatch->gpu, address, data, size)) return MEMORY_FAULT;
        } else if (!beyond_lds(w, address, size)) { /* compilers count on such reads being safe */
            u8 *host = locate(w, &cache, lane, address, size);
            if (!host) return MEMORY_FAULT;
            move(data, host, size);
        }
        u32 *first = &w->v[request->result][lane];
        *first = size < 4 ? place_narrow(request->access, data[0]) : data[0];
        for (u32 k = 1; k < size / 4; k++)
            w->v[request->result + k][lane] = data[k];
    }
    w->observed |= cache.host != NULL;
    return OK;
}

static enum outcome store(struct wave *w, const struct request *request) {
    struct page_cache cache = {0};
    u32 size = request->access.size;
    EACH_LANE(lane, request->lanes) {
        u64 address = request->addresses[lane];
        u32 data[WIDEST / 4];
        for (u32 k = 0; k < LENGTH(data); k++)
            data[k] = w->v[request->data + k][lane];
        if (request->access.half == HIGH) data[0] >>= 16;
        if (straddles_pages(address, size)) {
            if (!gpu_write(w->dispatch->gpu, address, data, size)) return MEMORY_FAULT;
        } else {
            u8 *host = locate(w, &cache, lane, address, size);
            if (!host) return MEMORY_FAULT;
            move(host, data, size);
        }
    }
    w->produced |= cache.host != NULL;
    return OK;
}

static u32 add_packed(enum atomic atomic, u32 a, u32 b) {
    u32 sum = 0;
    for (u32 at = 0; at < 32; at += 16) {
        u16 half = atomic == PK_ADD_F16
                       ? f16_bits(f16_value(a >> at) + f16_value(b >> at))
                       : bf16_bits(f32_value(a >> at << 16) + f32_value(b >> at << 16));
        sum |= (u32)half << at;
    }
    return sum;
}

static u64 combine(struct access access, u64 old, u64 data, u64 second) {
    bool wide = access.size == 8;
    bool signed_less = sign_extend(data, 8 * access.size) < sign_extend(old, 8 * access.size);
    double x = wide ? f64_value(old) : f32_value(old), y = wide ? f64_value(data) : f32_value(data);
    switch (access.atomic) {
    case SWAP: return data;
    case CMPSWAP: return old == second ? data : old;
    case ADD: return old + data;
    case SUB: return old - data;
    case RSUB: return data - old;
    case SMIN: return signed_less ? data : old;
    case SMAX: return signed_less ? old : data;
    case UMIN: return MIN(old, data);
    case UMAX: return MAX(old, data);
    case AND: return old & data;
    case OR: return old | data;
    case XOR: return old ^ data;
    case INC: return old >= data ? 0 : old + 1;
    case DEC: return !old || old > data ? data : old - 1;
    case MSKOR: return (old & ~data) | second;
    case FADD: return wide ? f64_bits(x + y) : f32_bits(x + y);
    case FMIN: return y < x || isnan(x) ? data : old;
    case FMAX: return y > x || isnan(x) ? data : old;
    case FCMPSWAP: return x == (wide ? f64_value(second) : f32_value(second)) ? data : old;
    default: return add_packed(access.atomic, old, data);
    }
}

static bool replace(void *host, u32 size, u64 old, u64 new) {
    return size == 8 ? __sync_bool_compare_and_swap((u64 *)host, old, new)
                     : __sync_bool_compare_and_swap((u32 *)host, (u32)old, (u32) new);
}

static enum outcome update(struct wave *w, const struct request *request) {
    struct page_cache cache = {0};
    u32 size = request->access.size;
    u64 mask = low_mask(8 * size);
    EACH_LANE(lane, request->lanes) {
        u64 address = request->addresses[lane], old, new;
        if (address % size) { /* hardware refuses these too */
            raise_memory_fault(w->dispatch->gpu, address);
            return MEMORY_FAULT;
        }
        void *host = locate(w, &cache, lane, address, size);
        if (!host) return MEMORY_FAULT;
        u64 data = vector_pair(w, request->data, lane) & mask;
        u64 second = vector_pair(w, request->second_data, lane) & mask;
        do {
            old = size == 8 ? LOAD((u64 *)host) : LOAD((u32 *)host);
            new = combine(request->access, old, data, second) & mask;
        } while (!replace(host, size, old, new));
        for (u32 k = 0; request->returns && k < size / 4; k++)
            w->v[request->result + k][lane] = old >> 32 * k;
        w->produced |= is_global(address) && new != old;
    }
    w->observed |= cache.host != NULL;
    return OK;
}

static void report(const struct dispatch *dispatch, const struct request *request) {
    bool reads = dispatch->reports_reads && request->access.kind != WRITE;
    bool writes = dispatch->reports_writes && request->access.kind != READ;
    if (!reads && !writes) return;
    EACH_LANE(lane, request->lanes) {
        u64 address = request->addresses[lane];
        if (!is_global(address)) continue;
        if (reads) inspect_read(dispatch, address, request->access.size);
        if (writes) inspect_write(dispatch->inspector, address, request->access.size);
    }
}

enum outcome perform(struct wave *w, const struct request *request) {
    EACH_LANE(lane, request->lanes) {
        if (outside_apertures(request->addresses[lane])) return BAD_APERTURE;
    }
    report(w->dispatch, request);
    switch (request->access.kind) {
    case READ: return load(w, request);
    case WRITE: return store(w, request);
    case UPDATE: return update(w, request);
    default: return BAD_INSTRUCTION;
    }
}
