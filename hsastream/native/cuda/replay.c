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
    void *executable;
    bool branches;
    bool refused;                /* by the driver */
    uint64_t launches, next_try; /* at draining the channels, in launches */
    hs_cuda_channel *channel;    /* where the executable was last launched */
    uint64_t position;
    const hs_cuda_step *steps;
    uint32_t count;
};

hs_cuda_replay *hs_cuda_create_replay(const hs_cuda_step *steps, uint32_t count) {
    hs_cuda_replay *replay = malloc(sizeof *replay);
    if (!replay) return NULL;
    *replay = (hs_cuda_replay){.steps = steps, .count = count};
    for (uint32_t index = 1; index < count; index++)
        replay->branches |= steps[index].edges != 1 || steps[index].after[0] != index - 1;
    return replay;
}

void hs_cuda_release_replay(hs_cuda_engine *engine, hs_cuda_replay *replay) {
    if (replay->executable) engine->setup.driver.cuGraphExecDestroy(replay->executable);
    replay->executable = NULL;
}

void hs_cuda_destroy_replay(hs_cuda_replay *replay) { free(replay); }

bool hs_cuda_instantiated(hs_cuda_replay *replay) { return replay->executable; }

static hs_packet step_packet(hs_cuda_engine *engine, const hs_cuda_step *step) {
    hs_packet packet;
    memcpy(&packet, step->image, sizeof packet);
    if (HS_TYPE(packet.header) != HS_PACKET_DISPATCH) return hs_cuda_placeholder(&engine->setup);
    packet.kernarg = (void *)(step->image + sizeof packet);
    return packet;
}

static bool add_nodes(hs_cuda_engine *engine, const hs_cuda_replay *replay, void *graph) {
    void **nodes = calloc(replay->count, 2 * sizeof *nodes);
    bool added = nodes;
    for (uint32_t index = 0; added && index < replay->count; index++) {
        const hs_cuda_step *step = &replay->steps[index];
        void **after = nodes + replay->count;
        for (uint32_t edge = 0; edge < step->edges; edge++)
            after[edge] = nodes[step->after[edge]];
        hs_packet packet = step_packet(engine, step);
        added = hs_cuda_add_node(&engine->setup, &nodes[index], graph, step->edges ? after : NULL,
                                 step->edges, &packet);
    }
    free(nodes);
    return added;
}

static void instantiate(hs_cuda_engine *engine, hs_cuda_replay *replay) {
    const hs_cuda_driver *driver = &engine->setup.driver;
    void *graph = NULL, *executable = NULL;
    replay->refused = driver->cuGraphCreate(&graph, 0) || !add_nodes(engine, replay, graph) ||
                      driver->cuGraphInstantiateWithFlags(&executable, graph, 0);
    if (!replay->refused) replay->executable = executable;
    if (graph) driver->cuGraphDestroy(graph);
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

/* The driver orders the launches of one executable, which must not tie two free streams. */
static bool available(const hs_cuda_channel *channel, const hs_cuda_replay *replay) {
    const hs_cuda_channel *last = replay->channel;
    if (!last || last == channel || last->completed >= replay->position) return replay->executable;
    return channel->awaited == last && channel->awaited_position >= replay->position;
}

static bool launch_whole(hs_cuda_channel *channel, hs_cuda_replay *replay) {
    replay->channel = channel;
    replay->position = channel->submitted + 1;
    return HS_CALL(channel->engine, cuGraphLaunch, replay->executable, channel->stream);
}

/* The word after the mark tells how much of `stepped` has left the driver's queue. */
static bool launch_run(hs_cuda_channel *channel, hs_cuda_replay *replay) {
    for (uint64_t end = channel->stepped + RUN;
         channel->step < replay->count && channel->stepped < end;) {
        hs_packet packet = step_packet(channel->engine, &replay->steps[channel->step++]);
        if (!hs_cuda_dispatch(channel, &packet)) return false;
        channel->stepped += hs_dispatch_cost(&packet);
    }
    return hs_cuda_store(channel, channel->mark + 1, channel->stepped);
}

static bool has_room(hs_cuda_channel *channel) {
    return channel->stepped - atomic_load(channel->mark + 1) + RUN <= HS_WINDOW;
}

bool hs_cuda_submit_replay(hs_cuda_channel *channel, const hs_packet *packet) {
    hs_cuda_replay *replay = (hs_cuda_replay *)packet->kernel_object;
    uint32_t cost = replay->count < HS_WINDOW / 4 ? replay->count + 2 : HS_WINDOW / 4;
    if (!channel->step) {
        if (channel->cost + cost > HS_WINDOW) return false;
        if (!replay->executable && !replay->refused) {
            if (!hs_cuda_in_flight(channel->engine))
                instantiate(channel->engine, replay);
            else if (worth_draining(channel, replay))
                return false;
        }
        bool whole = available(channel, replay);
        /* Branches spread over hardware queues, where their waits would hold up other streams. */
        if (whole && replay->branches && hs_channel_working(channel)) return false;
        if (!(whole || has_room(channel)) || !hs_cuda_begin(channel, packet)) return false;
        replay->launches++;
        if (whole) return launch_whole(channel, replay) && hs_cuda_finish(channel, packet, cost);
    }
    if (!has_room(channel) || !launch_run(channel, replay)) return false;
    channel->engine->active_at = hs_nanoseconds();
    if (channel->step < replay->count) return false;
    channel->step = 0;
    return hs_cuda_finish(channel, packet, cost);
}
