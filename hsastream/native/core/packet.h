/* The 64-byte AQL packets that every ring holds. */
#pragma once
#include <stdint.h>

enum hs_packet_type {
    HS_PACKET_VENDOR = 0,
    HS_PACKET_INVALID = 1,
    HS_PACKET_DISPATCH = 2,
    HS_PACKET_BARRIER_AND = 3, /* with no dependencies: does nothing, in order */
};

/* Our own vendor packets, named by `setup`. They never reach an AMD command processor. */
enum hs_vendor_format { HS_COPY = 0x80, HS_FILL, HS_WAIT };

/* The barrier bit, and acquire and release fences of system scope. */
#define HS_HEADER(type) ((type) | 1 << 8 | 2 << 9 | 2 << 11)
#define HS_TYPE(header) ((header) & 0xff)

/* In `flags`: the consumer records when the packet starts and ends. */
#define HS_TIMED 1
/* In `flags`: an earlier packet of this ring had the same kernarg block, which has not changed. */
#define HS_SHARED 2

/* In `flags`: the kernel, copy or fill may touch the host's memory, as a kernel does for RPC. */
#define HS_HOST_MEMORY 4
/* In `flags`: the kernel may wait for the host or for another stream, which may in turn be waiting
 * for the packet before it. */
#define HS_MAY_WAIT 8
/* In `flags`: the copy's source is another device's memory. It has HS_HOST_MEMORY too. */
#define HS_PEER_MEMORY 16

struct hs_ring;

typedef struct hs_packet {
    uint16_t header, setup;
    uint16_t group_size[3], reserved;
    uint32_t grid_size[3];
    union {
        struct { /* HS_PACKET_DISPATCH */
            uint32_t private_segment_size, group_segment_size;
            uint64_t kernel_object; /* whatever the backend put in the plan */
            void *kernarg;
        };
        struct { /* the ranges do not overlap, and `size` is not 0 */
            uint64_t target, source, size;
        } copy;
        struct { /* `pattern` is in the slab; its size, `grid_size[0]`, divides `size` */
            uint64_t target, size;
            const void *pattern;
        } fill;
        struct { /* holds this ring until `ring` has completed `position`, which is published */
            struct hs_ring *ring;
            uint64_t position;
        } wait;
    };
    uint32_t flags, kernarg_size; /* reserved in AQL */
    uint64_t completion_signal;   /* the backend's to use */
} hs_packet;

_Static_assert(sizeof(hs_packet) == 64, "an AQL packet has 64 bytes");
