/* Submits a run of dispatches as one launch of a graph, which costs a fraction of theirs.
 *
 * Nothing inside a graph can report progress truthfully. A misaligned store just before a warp
 * exits halts only its multiprocessor, and a chain runs on past it, marking kernels included. So a
 * batch ends in the stream's own store, and all its packets complete together.
 *
 * It therefore ends at any packet that somebody can observe. Others may come to wait for the rest
 * later, so a kernel joins earlier ones only if it cannot wait for anything and is known to be
 * short.
 */
#include "graphs.h"
#include <math.h>

enum {
    /* A batch that could still grow goes out when the producer has been silent for this long... */
    SILENCE_NS = 5000,
    /* ...or for this long, if the device has so many packets that it will not run dry meanwhile. */
    LONG_SILENCE_NS = 20000,
    PLENTY = 32,
    ONE_WAVE = 64, /* groups that take no longer than one, as they run side by side */
};

static bool plain(const hs_packet *packet) {
    return HS_TYPE(packet->header) == HS_PACKET_DISPATCH && !(packet->flags & HS_TIMED) &&
           !packet->reserved && !packet->completion_signal &&
           hs_argument_bytes(packet) <= HS_MOST_ARGUMENT_BYTES;
}

/* Its kernel's last time, scaled up if the grid has grown. */
static double expected(hs_cuda_engine *engine, const hs_packet *packet) {
    const hs_duration *last = hs_duration_of(engine, packet->kernel_object);
    if (last->function != packet->kernel_object) return INFINITY;
    double growth = (double)hs_groups(packet) / (last->groups < ONE_WAVE ? ONE_WAVE : last->groups);
    return last->nanoseconds * (growth > 1 ? growth : 1);
}

/* How many of the next packets may complete together. */
static unsigned joinable(hs_cuda_channel *channel) {
    if (!plain(hs_upcoming(channel, 0))) return 0;
    uint64_t backlog = channel->seen - channel->submitted;
    double nanoseconds = 0;
    unsigned count = 1;
    for (; count < HS_MOST_BATCH && count < backlog; count++) {
        const hs_packet *packet = hs_upcoming(channel, count);
        if (hs_ring_observed(channel->ring, channel->submitted + count) || !plain(packet) ||
            packet->flags & HS_MAY_WAIT ||
            (nanoseconds += expected(channel->engine, packet)) > HS_LONGEST_BATCH_NS)
            break;
    }
    return count;
}

/* The first packets go out soon, so that the device starts. The longer a run lasts, the less its
 * end matters, and the more each batch's fixed cost does. The sizes follow from the place in the
 * run, so that each turn of a loop is cut in the same places and finds its graphs again. */
static unsigned wanted_size(uint64_t run) {
    return run < 1 ? 1 : run < 5 ? 4 : run < 13 ? 8 : run < 128 ? 16 : run < 512 ? 32 : 64;
}

/* The largest size of graph that is no more than `count`. */
static unsigned size_for(unsigned count) {
    return count <= HS_EXACT_BATCH ? count : 1u << (31 - __builtin_clz(count));
}

static bool submit_batch(hs_cuda_channel *channel, hs_graph *graph, unsigned count) {
    uint64_t last = channel->submitted + count;
    void *executable = hs_cuda_fill_graph(channel, graph);
    if (!executable) {
        channel->unbatched = last;
        return hs_cuda_submit(channel);
    }
    if (!HS_CALL(channel->engine, cuGraphLaunch, executable, channel->stream)) return false;
    bool stored = hs_cuda_store(channel, channel->mark, last);
    while (channel->submitted < last)
        hs_channel_advance(channel, last, 1);
    return stored;
}

static bool may_grow(const hs_cuda_channel *channel, unsigned count) {
    bool plenty = channel->submitted - channel->completed >= PLENTY;
    return channel->submitted + count == channel->seen &&
           channel->looked_at - channel->seen_at < (plenty ? LONG_SILENCE_NS : SILENCE_NS);
}

bool hs_cuda_submit_some(hs_cuda_channel *channel) {
    if (channel->gathered_at == channel->looked_at || !hs_cuda_choose_stream(channel) ||
        !hs_cuda_catch_up(channel))
        return false;
    if (!channel->engine->graphs || channel->submitted < channel->unbatched)
        return hs_cuda_submit(channel);
    unsigned count = joinable(channel), wanted = wanted_size(channel->run);
    if (count && count < wanted && may_grow(channel, count)) {
        channel->gathered_at = channel->looked_at;
        return false;
    }
    if (count > wanted && count < 2 * HS_EXACT_BATCH) count = wanted;
    if (count > 1 && channel->cost + size_for(count) > HS_WINDOW) return false;
    for (count = size_for(count); count > 1; count = size_for(count - 1)) {
        hs_graph *graph = hs_cuda_spare_graph(channel, count);
        if (graph) return submit_batch(channel, graph, count);
    }
    return hs_cuda_submit(channel);
}
