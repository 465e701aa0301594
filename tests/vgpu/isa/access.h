/* Loads, stores and atomics on flat addresses: what the memory encodings have in common. */
#pragma once
#include "wave.h"

// clang-format off
enum atomic {
    /* In the order of the FLAT and MUBUF opcodes. */
    SWAP, CMPSWAP, ADD, SUB, SMIN, UMIN, SMAX, UMAX, AND, OR, XOR, INC, DEC,
    /* The rest. */
    RSUB, MSKOR, FADD, FMIN, FMAX, FCMPSWAP, PK_ADD_F16, PK_ADD_BF16,
};
// clang-format on

struct access {
    enum { NO_ACCESS, READ, WRITE, UPDATE } kind;
    u8 size;
    bool is_signed;
    enum { WHOLE, LOW, HIGH } half; /* of the register, for the d16 forms */
    enum atomic atomic;
};

#define READS(bytes, ...) {.kind = READ, .size = bytes, __VA_ARGS__}
#define WRITES(bytes, ...) {.kind = WRITE, .size = bytes, __VA_ARGS__}
#define UPDATES(bytes, how) {.kind = UPDATE, .size = bytes, .atomic = how}

struct request {
    struct access access;
    u64 lanes;
    u32 data, second_data; /* registers; the second is a comparand, or the bits for MSKOR */
    u32 result;            /* a register; an atomic writes it only if `returns` */
    bool returns;
    u64 addresses[LANES];
};

enum outcome perform(struct wave *w, const struct request *request);

/* Such an address never reaches the page table, so it is the queue's error and no memory fault. */
static inline bool outside_apertures(u64 address) {
    return address >> 48 > SCRATCH_BASE >> 48 && address >> 48 != 0xffff;
}
