/* Where the command processor hands a kernel dispatch to the interpreter. */
#pragma once
#include "vgpu.h"
#include <hsa/hsa.h>

/* The 64 bytes at a kernel's .kd symbol. */
struct descriptor {
    u32 group_size, private_size, kernarg_size, reserved0;
    i64 entry;
    u32 reserved1[5], rsrc3, rsrc1, rsrc2;
    u16 properties, preload;
    u32 reserved2;
};
_Static_assert(sizeof(struct descriptor) == 64, "kernel descriptor layout");

struct dispatch {
    hsa_kernel_dispatch_packet_t packet;
    struct descriptor kernel;
    u64 packet_address, queue_address, index;
    u32 gpu;
    const bool *stop;
    struct inspector *inspector;
    bool reports_writes, reports_reads; /* to the inspector */
};

/* strict.c */
void inspect_ring(struct inspector *in); /* looks for newly published packets */
void inspect_write(struct inspector *in, u64 address, u32 size);
void inspect_read(const struct dispatch *dispatch, u64 address, u32 size);

/* Registers and on-chip memory, kept from one dispatch to the next. One thread uses it. */
struct executor;
struct executor *executor_create(void);
void executor_destroy(struct executor *executor);
enum outcome executor_run(struct executor *executor, const struct dispatch *dispatch);
