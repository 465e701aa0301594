/* The reusable CUDA graphs that batches go out in, shared by all of an engine's channels. */
#pragma once
#include "engine.h"

enum {
    HS_EXACT_BATCH = 16, /* up to here there are graphs of every size, and then of powers of two */
    HS_MOST_BATCH = 64,
};

typedef struct hs_graph hs_graph;

static inline const hs_packet *hs_upcoming(const hs_cuda_channel *channel, unsigned index) {
    return hs_ring_slot(channel->ring, channel->submitted + 1 + index);
}

/* The best graph for the channel's next `count` packets among those not in flight, or NULL. */
hs_graph *hs_cuda_spare_graph(hs_cuda_channel *channel, unsigned count);
/* Puts those packets into it, and returns what to launch, or NULL if the driver refuses one. */
void *hs_cuda_fill_graph(hs_cuda_channel *channel, hs_graph *graph);
