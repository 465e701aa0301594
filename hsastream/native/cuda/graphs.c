/* Each graph is a chain of kernels. Building one can wait for every running kernel, so all are
 * built as the device opens, around placeholders. A graph is updated only while it is not in
 * flight.
 *
 * Giving a node new arguments costs about 0.5 us, and a new function three times that. So a batch
 * takes a graph that already has its functions, as the batches of a loop soon all do. */
#include "graphs.h"
#include <stdlib.h>

/* A dispatch, as the executable graph has it. */
typedef struct {
    void *node;
    hs_packet packet;
    char arguments[HS_MOST_ARGUMENT_BYTES];
} step;

struct hs_graph {
    void *graph, *executable;
    const hs_cuda_channel *channel; /* of its latest launch, with that launch's last position */
    uint64_t last, used_at, functions;
    unsigned count;
    step *steps;
};

/* A loop needs a graph for each place in its body where a batch may start, and a few in flight. */
static unsigned copies_of(unsigned size) {
    return size <= 4               ? 12
           : size < HS_EXACT_BATCH ? 8
           : size == 16            ? 24
           : size == 32            ? 16
           : size == 64            ? 8
                                   : 0;
}

struct hs_cuda_graphs {
    hs_graph *by_size[HS_MOST_BATCH + 1], *end; /* each size's copies are together in `all` */
    step *steps;
    uint64_t launches;
    hs_graph all[];
};

static void remember(step *step, const hs_packet *packet) {
    step->packet = *packet;
    memcpy(step->arguments, packet->kernarg, hs_argument_bytes(packet));
}

static bool unchanged(const step *step, const hs_packet *packet) {
    return !memcmp(&step->packet, packet, offsetof(hs_packet, kernarg)) &&
           !memcmp(step->arguments, packet->kernarg, hs_argument_bytes(packet));
}

static bool build(const hs_cuda_setup *setup, hs_graph *graph, void *stream) {
    const hs_cuda_driver *driver = &setup->driver;
    if (driver->cuGraphCreate(&graph->graph, 0)) return false;
    hs_packet nothing = hs_cuda_placeholder(setup);
    for (step *step = graph->steps; step < graph->steps + graph->count; step++) {
        void **after = step > graph->steps ? &step[-1].node : NULL;
        remember(step, &nothing);
        if (!hs_cuda_add_node(setup, &step->node, graph->graph, after, after != NULL, &nothing))
            return false;
    }
    /* The first launch allocates too. */
    return !driver->cuGraphInstantiateWithFlags(&graph->executable, graph->graph, 0) &&
           !driver->cuGraphLaunch(graph->executable, stream);
}

static void destroy(const hs_cuda_driver *driver, hs_cuda_graphs *graphs) {
    for (hs_graph *graph = graphs->all; graph < graphs->end; graph++) {
        if (graph->executable) driver->cuGraphExecDestroy(graph->executable);
        if (graph->graph) driver->cuGraphDestroy(graph->graph);
    }
    free(graphs->steps);
    free(graphs);
}

void hs_cuda_build_graphs(hs_cuda_engine *engine, void *stream) {
    size_t count = 0, steps = 0;
    for (unsigned size = 1; size <= HS_MOST_BATCH; size++) {
        count += copies_of(size);
        steps += copies_of(size) * size;
    }
    hs_cuda_graphs *graphs = calloc(1, sizeof *graphs + count * sizeof(hs_graph));
    if (!graphs) return;
    step *next = graphs->steps = calloc(steps, sizeof(step));
    bool built = next;
    graphs->end = graphs->all;
    for (unsigned size = 1; size <= HS_MOST_BATCH; size++) {
        graphs->by_size[size] = graphs->end;
        for (unsigned copy = 0; built && copy < copies_of(size); copy++, next += size) {
            *graphs->end = (hs_graph){.count = size, .steps = next};
            built = build(&engine->setup, graphs->end++, stream);
        }
    }
    if (built)
        engine->graphs = graphs;
    else
        destroy(&engine->setup.driver, graphs);
}

void hs_cuda_destroy_graphs(hs_cuda_engine *engine) {
    hs_cuda_graphs *graphs = atomic_exchange(&engine->graphs, NULL);
    if (graphs) destroy(&engine->setup.driver, graphs);
}

static bool set_step(hs_cuda_engine *engine, hs_graph *graph, step *step, const hs_packet *packet) {
    hs_launch launch;
    if (unchanged(step, packet)) return true;
    step->packet.header = HS_PACKET_INVALID; /* equals nothing, should the update fail halfway */
    if (engine->setup.driver.cuGraphExecKernelNodeSetParams_v2(graph->executable, step->node,
                                                               hs_cuda_describe(&launch, packet)))
        return false;
    remember(step, packet);
    return true;
}

void hs_cuda_clear_graphs(hs_cuda_engine *engine) {
    hs_cuda_graphs *graphs = engine->graphs;
    if (!graphs) return;
    hs_packet nothing = hs_cuda_placeholder(&engine->setup);
    for (hs_graph *graph = graphs->all; graph < graphs->end; graph++) {
        for (unsigned index = 0; graph->used_at && index < graph->count; index++)
            set_step(engine, graph, &graph->steps[index], &nothing);
        graph->used_at = graph->functions = 0;
    }
}

static uint64_t hash_functions(const hs_cuda_channel *channel, unsigned count) {
    uint64_t hash = 0;
    for (unsigned index = 0; index < count; index++) {
        const hs_packet *packet = hs_upcoming(channel, index);
        bool transfers = HS_TYPE(packet->header) == HS_PACKET_VENDOR;
        hash = (hash << 7 | hash >> 57) * 31 + (transfers ? 1 : packet->kernel_object);
    }
    return hash;
}

hs_graph *hs_cuda_spare_graph(hs_cuda_channel *channel, unsigned count) {
    hs_cuda_graphs *graphs = channel->engine->graphs;
    uint64_t functions = hash_functions(channel, count);
    hs_graph *first = graphs->by_size[count], *stalest = NULL;
    for (hs_graph *graph = first; graph < first + copies_of(count); graph++) {
        if (graph->channel && graph->last > graph->channel->completed) continue;
        if (graph->functions == functions) return graph;
        if (!stalest || graph->used_at < stalest->used_at) stalest = graph;
    }
    return stalest;
}

void *hs_cuda_fill_graph(hs_cuda_channel *channel, hs_graph *graph) {
    hs_cuda_graphs *graphs = channel->engine->graphs;
    graph->used_at = ++graphs->launches;
    graph->functions = hash_functions(channel, graph->count);
    for (unsigned index = 0; index < graph->count; index++) {
        hs_own_arguments arguments;
        hs_packet packet =
            hs_cuda_as_kernel(&channel->engine->setup, arguments, hs_upcoming(channel, index));
        if (!set_step(channel->engine, graph, &graph->steps[index], &packet)) return NULL;
    }
    graph->channel = channel;
    graph->last = channel->submitted + graph->count;
    return graph->executable;
}
