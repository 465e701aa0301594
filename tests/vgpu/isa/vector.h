/* The vector ALU. Every encoding is decoded to one form, and runs in three passes over the lanes:
 * sources are widened to 64-bit integers or doubles, one loop computes, and results are narrowed.
 * So one function serves an operation at every width, and modifiers are written once. */
#pragma once
#include "wave.h"

/* Where the short encodings lie among VOP3's opcodes. VOPC starts at 0. */
enum { VOP2 = 0x100, VOP1 = 0x140, VOP3_ONLY = 0x1c0, VOP3P = 0x380, VECTOR_OPCODES = 0x400 };

union value {
    u64 u;
    i64 i;
    double f;
};

struct lanes {
    union value in[3][LANES], out[LANES];
    u64 carries; /* set by operations that have CARRY_OUT */
    u32 count;   /* no lane from here on is active */
    u32 opcode;
};

enum {
    CARRY_OUT = 1 << 0,       /* also writes a lane mask */
    ACCUMULATES = 1 << 1,     /* the destination is the third source */
    READS_VCC = 1 << 2,       /* VCC is the third source of the short encoding */
    CONSTANT_SECOND = 1 << 3, /* a literal is the second source */
    CONSTANT_THIRD = 1 << 4,
    KEEPS_HALF = 1 << 5, /* a 16-bit result leaves the register's other half alone */
    WRITES_EXEC = 1 << 6,
    PACKED = 1 << 7, /* runs once for each half of its operands */
    MIXED = 1 << 8,  /* each source is a float or a half, as the instruction says */
    HIGH_HALF = 1 << 9,
};

struct operation {
    void (*compute)(struct lanes *lanes);
    enum type result, sources[3];
    u32 flags;
};

/* A part of a dword. A width of 0 means the whole operand. */
struct field {
    u8 shift, width;
    bool extend_sign;
};

struct source {
    u32 operand;
    enum type type;
    struct field field;
    bool absolute, negate;
};

struct vector_instruction {
    const struct operation *operation;
    u32 opcode;
    struct source sources[3];
    u32 destination, mask_destination;
    struct field field;
    bool preserve; /* the destination's bits outside the field */
    bool clamp;
    u8 output_modifier;
    u32 dpp; /* the DPP word, if has_dpp */
    bool has_dpp;
};

/* vector_ops.c */
const struct operation *find_operation(u32 opcode); /* NULL if there is none */

/* vector_run.c. Computing writes no vector register; it returns the lanes to write. */
u64 vector_compute(struct wave *w, const struct vector_instruction *in, struct lanes *lanes);
void vector_write(struct wave *w, const struct vector_instruction *in, const struct lanes *lanes,
                  u64 mask);
