/* Runs a user's graph at one position of a ring.
 *
 * Instantiating a CUDA graph can wait for every running kernel, so the thread does it only with
 * nothing in flight. Until it finds such a moment, it launches the steps one by one. Any thread
 * creates a replay; from its first packet until it is destroyed, it is the engine thread's. */
#include "engine.h"
#include <stdlib.h>

enum {
    RUN = 32,           /* the cost of the single steps between two reports of progress */
    DRAIN_NS = 2000000, /* that all channels are held at most, in the hope of an idle moment */
};

struct hs_cuda_replay {
    void *graph, *executable;
    void **nodes;
    char *values; /* that the executable has */
    uint32_t value_bytes;
    bool branches, has_children;
    bool refused;                /* by the driver */
    uint64_t launches, next_try; /* at draining the channels, in launches */
    hs_cuda_channel *channel;    /* where the executable was last launched */
    uint64_t position;
    const hs_cuda_step *steps;
    uint32_t count;
};

hs_cuda_replay *hs_cuda_create_replay(const hs_cuda_step *steps, uint32_t count) {
    hs_cuda_replay shape = {.steps = steps, .count = count};
    for (uint32_t index = 0; index < count; index++) {
        const hs_cuda_step *step = &steps[index];
        shape.branches |= index && (step->edges != 1 || step->after[0] != index - 1);
        shape.has_children |= step->child != NULL;
        for (uint32_t each = 0; each < step->patch_count; each++) {
            uint32_t end = step->patches[each].source + step->patches[each].size;
            if (end > shape.value_bytes) shape.value_bytes = end;
        }
    }
    hs_cuda_replay *replay = calloc(1, sizeof shape + count * sizeof(void *) + shape.value_bytes);
    if (!replay) return NULL;
    *replay = shape;
    replay->nodes = (void **)(replay + 1);
    replay->values = (char *)(replay->nodes + count);
    return replay;
}

void hs_cuda_release_replay(hs_cuda_engine *engine, hs_cuda_replay *replay) {
    if (replay->executable) engine->setup.driver.cuGraphExecDestroy(replay->executable);
    if (replay->graph) engine->setup.driver.cuGraphDestroy(replay->graph);
    replay->executable = replay->graph = NULL;
}

void hs_cuda_destroy_replay(hs_cuda_replay *replay) { free(replay); }

bool hs_cuda_instantiated(hs_cuda_replay *replay) { return replay->executable; }

/* A step as a dispatch, until the next call. Copies and fills are kernels too, so that the graph
 * stays on one engine of the device. */
static hs_packet step_packet(hs_cuda_engine *engine, hs_cuda_replay *replay, uint32_t index,
                             const char *values, hs_own_arguments arguments) {
    const hs_cuda_step *step = &replay->steps[index];
    hs_packet packet;
    memcpy(&packet, step->image, sizeof packet);
    if (HS_TYPE(packet.header) == HS_PACKET_BARRIER_AND) return hs_cuda_placeholder(&engine->setup);
    if (HS_TYPE(packet.header) == HS_PACKET_VENDOR)
        return packet.setup == HS_COPY
                   ? hs_cuda_repeat(&engine->setup, arguments, packet.copy.target, packet.copy.size,
                                    packet.copy.source, packet.copy.size)
                   : hs_cuda_repeat(&engine->setup, arguments, packet.fill.target, packet.fill.size,
                                    step->pattern, step->period);
    for (uint32_t each = 0; each < step->patch_count; each++) {
        hs_cuda_patch patch = step->patches[each];
        memcpy(step->image + patch.target, values + patch.source, patch.size);
    }
    packet.kernarg = step->image + sizeof packet;
    return packet;
}

static bool add_node(hs_cuda_engine *engine, hs_cuda_replay *replay, uint32_t index, void **after) {
    const hs_cuda_step *step = &replay->steps[index];
    void **node = &replay->nodes[index];
    if (step->child)
        return !engine->setup.driver.cuGraphAddChildGraphNode(node, replay->graph, after,
                                                              step->edges, step->child);
    hs_own_arguments arguments;
    hs_packet packet = step_packet(engine, replay, index, replay->values, arguments);
    return hs_cuda_add_node(&engine->setup, node, replay->graph, after, step->edges, &packet);
}

static bool add_nodes(hs_cuda_engine *engine, hs_cuda_replay *replay) {
    void **after = calloc(replay->count, sizeof *after);
    bool added = after;
    for (uint32_t index = 0; added && index < replay->count; index++) {
        const hs_cuda_step *step = &replay->steps[index];
        for (uint32_t edge = 0; edge < step->edges; edge++)
            after[edge] = replay->nodes[step->after[edge]];
        added = add_node(engine, replay, index, step->edges ? after : NULL);
    }
    free(after);
    return added;
}

bool hs_cuda_build_replay(hs_cuda_engine *engine, hs_cuda_replay *replay) {
    const hs_cuda_driver *driver = &engine->setup.driver;
    void *executable = NULL;
    replay->refused = driver->cuGraphCreate(&replay->graph, 0) || !add_nodes(engine, replay) ||
                      driver->cuGraphInstantiateWithFlags(&executable, replay->graph, 0);
    if (replay->refused)
        hs_cuda_release_replay(engine, replay);
    else
        replay->executable = executable;
    return !replay->refused;
}

static bool differs(const hs_cuda_step *step, const char *old, const char *new) {
    for (uint32_t each = 0; each < step->patch_count; each++) {
        hs_cuda_patch patch = step->patches[each];
        if (memcmp(old + patch.source, new + patch.source, patch.size)) return true;
    }
    return false;
}

static bool set_node(hs_cuda_engine *engine, hs_cuda_replay *replay, uint32_t index,
                     const char *values) {
    hs_own_arguments arguments;
    hs_packet packet = step_packet(engine, replay, index, values, arguments);
    hs_launch launch;
    return HS_CALL(engine, cuGraphExecKernelNodeSetParams_v2, replay->executable,
                   replay->nodes[index], hs_cuda_describe(&launch, &packet));
}

/* The driver leaves the launches that it already has as they are. */
static bool update(hs_cuda_engine *engine, hs_cuda_replay *replay, const char *values) {
    if (!replay->value_bytes) return true;
    for (uint32_t index = 0; index < replay->count; index++)
        if (differs(&replay->steps[index], replay->values, values) &&
            !set_node(engine, replay, index, values))
            return false;
    memcpy(replay->values, values, replay->value_bytes);
    return true;
}

bool hs_cuda_draining(hs_cuda_engine *engine) {
    hs_cuda_channel *channel = engine->drainer;
    if (!channel) return false;
    bool busy = hs_cuda_in_flight(engine);
    if (busy && hs_nanoseconds() < engine->drain_until) return true;
    engine->drainer = NULL;
    if (!busy) hs_cuda_submit(channel); /* before another channel can start a long kernel */
    return false;
}

/* Whether the launch should wait for the channels to drain. Each try comes twice as late. */
static bool worth_draining(hs_cuda_channel *channel, hs_cuda_replay *replay) {
    hs_cuda_engine *engine = channel->engine;
    if (engine->drainer) return true;
    if (replay->launches < replay->next_try) return false;
    replay->next_try = 2 * replay->launches + 1;
    engine->drainer = channel;
    engine->drain_until = hs_nanoseconds() + DRAIN_NS;
    return true;
}

/* The driver orders the launches of one executable, which must not tie two free streams. Children
 * have no other way to run, and their scratch memory needs that order. */
static bool available(const hs_cuda_channel *channel, const hs_cuda_replay *replay) {
    if (replay->has_children) return true;
    const hs_cuda_channel *last = replay->channel;
    if (!last || last == channel || last->completed >= replay->position) return replay->executable;
    return channel->awaited == last && channel->awaited_position >= replay->position;
}

static bool launch_whole(hs_cuda_channel *channel, hs_cuda_replay *replay, const char *values) {
    if (!update(channel->engine, replay, values)) return false;
    replay->channel = channel;
    replay->position = channel->submitted + 1;
    return HS_CALL(channel->engine, cuGraphLaunch, replay->executable, channel->stream);
}

/* The word after the mark tells how much of `stepped` has left the driver's queue. */
static bool launch_run(hs_cuda_channel *channel, hs_cuda_replay *replay, const char *values) {
    for (uint64_t end = channel->stepped + RUN;
         channel->step < replay->count && channel->stepped < end;) {
        hs_own_arguments arguments;
        hs_packet packet = step_packet(channel->engine, replay, channel->step++, values, arguments);
        if (!hs_cuda_dispatch(channel, &packet)) return false;
        channel->stepped += hs_dispatch_cost(&packet);
    }
    return hs_cuda_store(channel, channel->mark + 1, channel->stepped);
}

static bool has_room(hs_cuda_channel *channel) {
    return channel->stepped - atomic_load(channel->mark + 1) + RUN <= HS_MOST_COST;
}

bool hs_cuda_submit_replay(hs_cuda_channel *channel, const hs_packet *packet) {
    hs_cuda_replay *replay = (hs_cuda_replay *)packet->kernel_object;
    uint32_t cost = replay->count < HS_MOST_COST / 4 ? replay->count + 2 : HS_MOST_COST / 4;
    if (!channel->step) {
        if (channel->cost + cost > HS_MOST_COST) return false;
        if (!replay->executable && !replay->refused) {
            if (!hs_cuda_in_flight(channel->engine))
                hs_cuda_build_replay(channel->engine, replay);
            else if (worth_draining(channel, replay))
                return false;
        }
        bool whole = available(channel, replay);
        /* Branches spread over hardware queues, where their waits would hold up other streams. */
        if (whole && replay->branches && hs_channel_working(channel)) return false;
        if (!(whole || has_room(channel)) || !hs_cuda_begin(channel, packet)) return false;
        replay->launches++;
        if (whole)
            return launch_whole(channel, replay, packet->kernarg) &&
                   hs_cuda_finish(channel, packet, cost);
    }
    if (!has_room(channel) || !launch_run(channel, replay, packet->kernarg)) return false;
    channel->engine->active_at = hs_nanoseconds();
    if (channel->step < replay->count) return false;
    channel->step = 0;
    return hs_cuda_finish(channel, packet, cost);
}
