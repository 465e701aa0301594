#include "transfer.h"
#include <string.h>

enum { PIECE_SIZE = 256 << 10, FILL_STEP = 16 << 10 };

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* A whole number of patterns. */
static uint64_t fill_piece_size(const hs_packet *packet) {
    uint64_t pattern_size = packet->grid_size[0];
    return (PIECE_SIZE + pattern_size - 1) / pattern_size * pattern_size;
}

uint64_t hs_transfer_pieces(const hs_packet *packet) {
    if (packet->setup == HS_COPY) return (packet->copy.size - 1) / PIECE_SIZE + 1;
    return (packet->fill.size - 1) / fill_piece_size(packet) + 1;
}

static void copy(const hs_cpu_work *work, uint64_t first, uint64_t end) {
    const hs_packet *packet = (const hs_packet *)work->kernarg;
    uint64_t start = first * PIECE_SIZE;
    memcpy((char *)packet->copy.target + start, (const char *)packet->copy.source + start,
           smaller(end * PIECE_SIZE, packet->copy.size) - start);
}

static void fill(const hs_cpu_work *work, uint64_t first, uint64_t end) {
    const hs_packet *packet = (const hs_packet *)work->kernarg;
    const char *pattern = packet->fill.pattern;
    uint64_t piece = fill_piece_size(packet), step = packet->grid_size[0];
    uint64_t size = smaller(end * piece, packet->fill.size) - first * piece;
    char *target = (char *)packet->fill.target + first * piece;
    if (!memcmp(pattern, pattern + 1, step - 1)) {
        memset(target, *pattern, size);
        return;
    }
    /* Doubles what is written, up to a length that stays in the cache, and then repeats that. */
    memcpy(target, pattern, step);
    for (uint64_t done = step; done < size;) {
        memcpy(target + done, target, smaller(step, size - done));
        done += step;
        if (step < FILL_STEP) step = done;
    }
}

hs_cpu_kernel hs_copy_kernel = {.run = copy, .group_nanoseconds = 10000};
hs_cpu_kernel hs_fill_kernel = {.run = fill, .group_nanoseconds = 10000};
