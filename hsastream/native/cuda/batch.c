/* Submits a backlog of dispatches as one launch of a graph, which costs a fraction of theirs.
 *
 * A graph is a chain with a kernel between any two dispatches that stores the channel's mark.
 * Building one can wait for every running kernel, so all are built as the device opens, around
 * placeholders. A graph is updated only while it is not in flight, and only in the nodes that
 * differ. What the driver will not have in a graph goes out packet by packet.
 *
 * A misaligned store just before a warp exits halts only its multiprocessor, and a chain runs on
 * until it next needs that one. So the last mark is the stream's own store, which no fault passes.
 *
 * A mark that starts early, beside its dispatch, hides its own launch. But it lands on another
 * multiprocessor, and would pass that fault even in one block. So only a batch that has already
 * run, with the same arguments, gets early marks. */
#include "engine.h"
#include <stdlib.h>

enum {
    LEAST_BATCH = 4,
    MOST_BATCH = 32,
    MOST_ARGUMENT_BYTES = 512, /* what the placeholder of marks.py takes */
    MOMENT_NS = 30000,         /* that a busy channel waits for its batch to fill */
};

static const unsigned SIZES[] = {MOST_BATCH, MOST_BATCH, MOST_BATCH, MOST_BATCH,  16,
                                 16,         8,          8,          LEAST_BATCH, LEAST_BATCH};
#define LATE_GRAPHS (sizeof SIZES / sizeof *SIZES)
#define EARLY_GRAPHS 3 /* of MOST_BATCH each */
#define GRAPHS (LATE_GRAPHS + EARLY_GRAPHS)

/* A dispatch, as the executable graph has it. */
typedef struct {
    void *node;
    hs_packet packet;
    char arguments[MOST_ARGUMENT_BYTES];
} step;

typedef struct {
    void *graph, *executable, *first_marker;
    uint64_t last;  /* position of its latest launch */
    unsigned count; /* 0 for one that the GPU or the driver cannot have */
    bool early;
    step *steps;
} hs_graph;

struct hs_cuda_graphs {
    hs_graph all[GRAPHS];
    step steps[];
};

/* A node's parameters, with what they point to. */
typedef struct {
    hs_cuda_node node;
    void *extra[5];
    size_t size;
    uint64_t words[2];
} launch;

static const hs_cuda_node *with_arguments(launch *launch, void *arguments, size_t size) {
    void *extra[] = {HS_LAUNCH_PARAM_BUFFER_POINTER, arguments, HS_LAUNCH_PARAM_BUFFER_SIZE,
                     &launch->size, NULL};
    launch->size = size;
    launch->node.extra = size ? memcpy(launch->extra, extra, sizeof extra) : NULL;
    return &launch->node;
}

static const hs_cuda_node *dispatch_node(launch *launch, const hs_packet *packet) {
    const uint32_t *groups = packet->grid_size;
    const uint16_t *block = packet->group_size;
    launch->node = (hs_cuda_node){.function = (void *)packet->kernel_object,
                                  .groups = {groups[0], groups[1], groups[2]},
                                  .block = {block[0], block[1], block[2]},
                                  .shared = packet->group_segment_size};
    return with_arguments(launch, packet->kernarg, hs_argument_bytes(packet));
}

static const hs_cuda_node *marker_node(launch *launch, void *function, uint64_t mark,
                                       uint64_t value) {
    launch->node = (hs_cuda_node){.function = function, .groups = {1, 1, 1}, .block = {1, 1, 1}};
    launch->words[0] = mark;
    launch->words[1] = value;
    return with_arguments(launch, launch->words, sizeof launch->words);
}

hs_packet hs_cuda_placeholder(const hs_cuda_setup *setup) {
    static char zeros[MOST_ARGUMENT_BYTES];
    return (hs_packet){.group_size = {1, 1, 1},
                       .grid_size = {1, 1, 1},
                       .private_segment_size = sizeof zeros,
                       .kernel_object = (uint64_t)setup->placeholder,
                       .kernarg = zeros};
}

bool hs_cuda_add_node(const hs_cuda_setup *setup, void **node, void *graph, void **after,
                      size_t count, const hs_packet *packet) {
    launch launch;
    return !setup->driver.cuGraphAddKernelNode_v2(node, graph, after, count,
                                                  dispatch_node(&launch, packet));
}

static const hs_packet *upcoming(hs_cuda_channel *channel, unsigned index) {
    return hs_ring_slot(channel->ring, channel->submitted + 1 + index);
}

static void remember(step *step, const hs_packet *packet) {
    step->packet = *packet;
    memcpy(step->arguments, packet->kernarg, hs_argument_bytes(packet));
}

static bool unchanged(const step *step, const hs_packet *packet) {
    return !memcmp(&step->packet, packet, offsetof(hs_packet, kernarg)) &&
           !memcmp(step->arguments, packet->kernarg, hs_argument_bytes(packet));
}

static bool link_marker(const hs_cuda_setup *setup, hs_graph *graph, void *dispatch, void *marker) {
    hs_cuda_edge edge = {0};
    if (graph->early)
        edge = (hs_cuda_edge){.from_port = HS_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER,
                              .type = HS_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    return !setup->driver.cuGraphAddDependencies_v2(graph->graph, &dispatch, &marker, &edge, 1);
}

static bool build(const hs_cuda_setup *setup, hs_graph *graph, uint64_t mark) {
    const hs_cuda_driver *driver = &setup->driver;
    if (driver->cuGraphCreate(&graph->graph, 0)) return false;
    hs_packet nothing = hs_cuda_placeholder(setup);
    void *marker = NULL;
    launch launch;
    for (unsigned index = 0; index < graph->count; index++) {
        step *step = &graph->steps[index];
        void *function = index ? setup->mark_next : setup->mark_first;
        remember(step, &nothing);
        if (!hs_cuda_add_node(setup, &step->node, graph->graph, marker ? &marker : NULL,
                              marker != NULL, &nothing))
            return false;
        if (index + 1 == graph->count) break;
        if (driver->cuGraphAddKernelNode_v2(&marker, graph->graph, NULL, 0,
                                            marker_node(&launch, function, mark, index)) ||
            !link_marker(setup, graph, step->node, marker))
            return false;
        if (!index) graph->first_marker = marker;
    }
    return !driver->cuGraphInstantiateWithFlags(&graph->executable, graph->graph, 0);
}

hs_cuda_graphs *hs_cuda_build_graphs(hs_cuda_engine *engine, void *stream, uint64_t mark) {
    hs_cuda_graphs *graphs = calloc(1, sizeof *graphs + GRAPHS * MOST_BATCH * sizeof(step));
    unsigned wanted = engine->setup.early_marks ? GRAPHS : LATE_GRAPHS;
    for (unsigned index = 0; graphs && index < wanted; index++) {
        hs_graph *graph = &graphs->all[index];
        bool early = index >= LATE_GRAPHS;
        *graph = (hs_graph){.count = early ? MOST_BATCH : SIZES[index],
                            .early = early,
                            .steps = graphs->steps + index * MOST_BATCH};
        /* The first launch allocates too. */
        if (build(&engine->setup, graph, mark) &&
            !engine->setup.driver.cuGraphLaunch(graph->executable, stream))
            continue;
        graph->count = 0;
        if (early) break;
        hs_cuda_destroy_graphs(engine, graphs);
        return NULL;
    }
    return graphs;
}

void hs_cuda_destroy_graphs(hs_cuda_engine *engine, hs_cuda_graphs *graphs) {
    const hs_cuda_driver *driver = &engine->setup.driver;
    if (!graphs) return;
    for (hs_graph *graph = graphs->all; graph < graphs->all + GRAPHS; graph++) {
        if (graph->executable) driver->cuGraphExecDestroy(graph->executable);
        if (graph->graph) driver->cuGraphDestroy(graph->graph);
    }
    free(graphs);
}

static bool set_node(hs_cuda_channel *channel, hs_graph *graph, void *node,
                     const hs_cuda_node *to) {
    const hs_cuda_driver *driver = &channel->engine->setup.driver;
    return !driver->cuGraphExecKernelNodeSetParams_v2(graph->executable, node, to);
}

static bool set_step(hs_cuda_channel *channel, hs_graph *graph, unsigned index,
                     const hs_packet *packet) {
    step *step = &graph->steps[index];
    launch launch;
    if (unchanged(step, packet)) return true;
    step->packet.header = HS_PACKET_INVALID; /* equals nothing, should the update fail halfway */
    if (!set_node(channel, graph, step->node, dispatch_node(&launch, packet))) return false;
    remember(step, packet);
    return true;
}

void hs_cuda_clear_graphs(hs_cuda_channel *channel) {
    if (!channel->graphs) return;
    hs_packet nothing = hs_cuda_placeholder(&channel->engine->setup);
    for (hs_graph *graph = channel->graphs->all; graph < channel->graphs->all + GRAPHS; graph++)
        for (unsigned index = 0; index < graph->count; index++)
            set_step(channel, graph, index, &nothing);
}

static bool update(hs_cuda_channel *channel, hs_graph *graph) {
    for (unsigned index = 0; index < graph->count; index++)
        if (!set_step(channel, graph, index, upcoming(channel, index))) return false;
    void *function = channel->engine->setup.mark_first;
    uint64_t first = hs_mark(channel->submitted + 1, 0);
    launch launch;
    return set_node(channel, graph, graph->first_marker,
                    marker_node(&launch, function, (uint64_t)channel->mark, first));
}

static bool idle(const hs_cuda_channel *channel, const hs_graph *graph, unsigned count) {
    return graph->count == count && graph->last <= channel->completed;
}

static bool holds_upcoming(hs_cuda_channel *channel, const hs_graph *graph) {
    for (unsigned index = 0; index < graph->count; index++)
        if (!unchanged(&graph->steps[index], upcoming(channel, index))) return false;
    return true;
}

static bool has_run_before(hs_cuda_channel *channel) {
    for (hs_graph *graph = channel->graphs->all; graph < channel->graphs->all + GRAPHS; graph++)
        if (idle(channel, graph, MOST_BATCH) && holds_upcoming(channel, graph)) return true;
    return false;
}

static hs_graph *spare_graph(hs_cuda_channel *channel, unsigned count) {
    bool early = count == channel->graphs->all[LATE_GRAPHS].count && has_run_before(channel);
    for (hs_graph *graph = channel->graphs->all; graph < channel->graphs->all + GRAPHS; graph++)
        if (graph->early == early && idle(channel, graph, count)) return graph;
    return NULL;
}

/* With no graph to spare the stream has work enough, and the packets can wait for one. */
static bool submit_batch(hs_cuda_channel *channel, unsigned count) {
    hs_graph *graph = spare_graph(channel, count);
    if (!graph || channel->cost + count > HS_WINDOW) return false;
    if (!update(channel, graph)) {
        graph->steps[0].packet.header = HS_PACKET_INVALID; /* what it holds has not run */
        channel->unbatched = channel->submitted + count;
        return hs_cuda_submit(channel);
    }
    if (!HS_CALL(channel->engine, cuGraphLaunch, graph->executable, channel->stream)) return false;
    uint64_t first = channel->submitted + 1;
    bool stored = hs_cuda_store(channel, channel->mark, hs_mark(first, count - 1));
    /* Even if that failed, the graph's own marks count these packets. */
    for (unsigned index = 0; index < count; index++)
        hs_channel_advance(channel, hs_mark(first, index), 1);
    graph->last = channel->submitted;
    return stored;
}

static bool plain(const hs_packet *packet) {
    return HS_TYPE(packet->header) == HS_PACKET_DISPATCH && !(packet->flags & HS_TIMED) &&
           !packet->reserved && hs_argument_bytes(packet) <= MOST_ARGUMENT_BYTES;
}

bool hs_cuda_submit_some(hs_cuda_channel *channel) {
    if (!hs_cuda_catch_up(channel)) return false;
    if (!channel->graphs || channel->submitted < channel->unbatched) return hs_cuda_submit(channel);
    uint64_t backlog = channel->seen - channel->submitted;
    unsigned count = 0;
    while (count < MOST_BATCH && count < backlog && plain(upcoming(channel, count)))
        count++;
    bool growing = count == backlog && count < MOST_BATCH;
    if (growing && hs_channel_busy(channel) && hs_nanoseconds() - channel->seen_at < MOMENT_NS)
        return false;
    if (count < LEAST_BATCH) return hs_cuda_submit(channel);
    return submit_batch(channel, 1u << (31 - __builtin_clz(count)));
}
