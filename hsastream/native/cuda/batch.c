/* Submits a run of kernels and small copies as one launch of a graph, which costs a fraction of
 * theirs.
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
    /* ...or for this long, if it has only copies that nobody observes, as before a request's
       kernels. */
    COPIES_SILENCE_NS = 40000,
    PLENTY = 32,
    TRANSFER_NS = 8000,
    ONE_WAVE = 64, /* groups that take no longer than one, as they run side by side */
};

static bool is_kernel(const hs_packet *packet) {
    return HS_TYPE(packet->header) == HS_PACKET_DISPATCH;
}

bool hs_cuda_is_plain(const hs_packet *packet) {
    if (packet->flags & HS_TIMED) return false;
    if (!is_kernel(packet)) return hs_cuda_is_small_transfer(packet);
    return !packet->reserved && hs_argument_bytes(packet) <= HS_MOST_ARGUMENT_BYTES;
}

/* Its kernel's last time, scaled up if the grid has grown. */
static double expected(hs_cuda_engine *engine, const hs_packet *packet) {
    if (!is_kernel(packet)) return TRANSFER_NS;
    const hs_duration *last = hs_duration_of(engine, packet->kernel_object);
    if (last->function != packet->kernel_object) return INFINITY;
    double growth = (double)hs_groups(packet) / (last->groups < ONE_WAVE ? ONE_WAVE : last->groups);
    return last->nanoseconds * (growth > 1 ? growth : 1);
}

/* How many of the next packets may complete together. */
static unsigned joinable(hs_cuda_channel *channel, uint64_t most) {
    if (!hs_cuda_is_plain(hs_upcoming(channel, 0))) return 0;
    uint64_t backlog = channel->seen - channel->submitted;
    double nanoseconds = 0;
    unsigned count = 1;
    for (; count < HS_MOST_BATCH && count < most && count < backlog; count++) {
        const hs_packet *packet = hs_upcoming(channel, count);
        if (hs_ring_observed(channel->ring, channel->submitted + count) ||
            !hs_cuda_is_plain(packet) || packet->flags & HS_MAY_WAIT ||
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

static bool has_kernel(const hs_cuda_channel *channel, unsigned count) {
    while (count)
        if (is_kernel(hs_upcoming(channel, --count))) return true;
    return false;
}

/* A copy engine needs no compute unit, which other work may hold for ever. So a copy is a kernel
 * only if it comes with one, or straight after one. */
static bool follows_kernel(const hs_cuda_channel *channel) {
    return hs_channel_working(channel) &&
           is_kernel(hs_ring_slot(channel->ring, channel->submitted));
}

static bool may_grow(const hs_cuda_channel *channel, unsigned count, bool computes) {
    uint64_t last = channel->submitted + count, silence = SILENCE_NS;
    if (channel->submitted - channel->completed >= PLENTY) silence = LONG_SILENCE_NS;
    if (!computes && channel->ring->wake_at > last) silence = COPIES_SILENCE_NS;
    return last == channel->seen && channel->looked_at - channel->seen_at < silence;
}

/* How many of the next packets to submit now. */
static unsigned batch_size(hs_cuda_channel *channel, uint64_t most) {
    unsigned count = joinable(channel, most), wanted = wanted_size(channel->run);
    bool computes = has_kernel(channel, count);
    if (!count) return 1;
    if (!hs_channel_hurried(channel) || channel->hurried > channel->seen) {
        if (!computes) wanted = HS_EXACT_BATCH;
        if (count < wanted && may_grow(channel, count, computes)) return 0;
        if (count > wanted && count < 2 * HS_EXACT_BATCH && is_kernel(hs_upcoming(channel, 0)))
            count = wanted;
    }
    return computes || follows_kernel(channel) ? size_for(count) : 1;
}

/* How many packets may go out together now. A batch need not fit in what is left of the window, or
 * the device would run dry while that waited for the batch before it. */
static uint64_t allowance(hs_cuda_channel *channel) {
    if (channel->step) return 1;
    /* What follows a wait may have run already, on another library's stream. */
    if (hs_ring_recalls(channel->ring, channel->submitted + 1) &&
        !hs_is_wait(hs_upcoming(channel, 0))) {
        hs_cuda_stop_ring(channel);
        return 0;
    }
    if (hs_channel_demanded(channel)) return HS_MOST_BATCH;
    uint64_t window = hs_window_size(&channel->window, channel->completed, channel->looked_at);
    return channel->submitted - channel->completed < window ? window : 0;
}

bool hs_cuda_submit_some(hs_cuda_channel *channel) {
    if (channel->ring->stopped) return false;
    if (hs_is_borrowed(hs_upcoming(channel, 0))) return hs_cuda_take_over(channel);
    uint64_t most = channel->gathered_at == channel->looked_at ? 0 : allowance(channel);
    if (!most || !hs_cuda_come_home(channel) || !hs_cuda_catch_up(channel)) return false;
    if (!channel->engine->graphs || channel->submitted < channel->unbatched)
        return hs_cuda_submit(channel);
    unsigned count = batch_size(channel, most);
    if (!count) channel->gathered_at = channel->looked_at;
    if (!count || (count > 1 && channel->cost + count > HS_MOST_COST)) return false;
    /* A graph of one is the quicker way to start an idle stream, and the way to copy by kernel. */
    const hs_packet *next = hs_upcoming(channel, 0);
    bool single = hs_cuda_is_plain(next) && channel->cost < HS_MOST_COST &&
                  (is_kernel(next) ? !hs_channel_working(channel) : follows_kernel(channel));
    for (; count > 1 || (count && single); count = size_for(count - 1)) {
        hs_graph *graph = hs_cuda_spare_graph(channel, count);
        if (graph) return submit_batch(channel, graph, count);
    }
    return hs_cuda_submit(channel);
}
