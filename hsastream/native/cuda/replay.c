/* Runs a user's graph at one position of a ring.
 *
 * Instantiating a CUDA graph can wait for every running kernel, so the thread does it only with
 * nothing in flight. Until it finds such a moment, it launches the steps one by one. Any thread
 * creates a replay; from its first packet until it is destroyed, it is the engine thread's. */
#include "engine.h"
#include <stdlib.h>

enum {
    RUN = 32,           /* the cost of the single steps between two reports of progress */
    DRAIN_NS = 2000000, /* that all lanes are held at most, in the hope of an idle moment */
};

struct hs_cuda_replay {
    void *executable;
    bool branches;
    bool refused;                /* by the driver */
    uint64_t launches, next_try; /* at draining the lanes, in launches */
    hs_cuda_lane *lane;          /* where the executable was last launched */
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
    hs_cuda_lane *lane = engine->drainer;
    if (!lane) return false;
    bool busy = hs_cuda_in_flight(engine);
    if (busy && hs_nanoseconds() < engine->drain_until) return true;
    engine->drainer = NULL;
    if (!busy) hs_cuda_submit(lane); /* before another lane can start a long kernel */
    return false;
}

/* Whether the launch should wait for the lanes to drain. Each try comes twice as late. */
static bool worth_draining(hs_cuda_lane *lane, hs_cuda_replay *replay) {
    hs_cuda_engine *engine = lane->engine;
    if (engine->drainer) return true;
    if (replay->launches < replay->next_try) return false;
    replay->next_try = 2 * replay->launches + 1;
    engine->drainer = lane;
    engine->drain_until = hs_nanoseconds() + DRAIN_NS;
    return true;
}

/* The driver orders the launches of one executable, which must not tie two free streams. */
static bool available(const hs_cuda_lane *lane, const hs_cuda_replay *replay) {
    const hs_cuda_lane *last = replay->lane;
    if (!last || last == lane || last->completed >= replay->position) return replay->executable;
    return lane->awaited == last && lane->awaited_position >= replay->position;
}

static bool launch_whole(hs_cuda_lane *lane, hs_cuda_replay *replay) {
    replay->lane = lane;
    replay->position = lane->submitted + 1;
    return HS_CALL(lane->engine, cuGraphLaunch, replay->executable, lane->stream);
}

/* The word after the mark tells how much of `stepped` has left the driver's queue. */
static bool launch_run(hs_cuda_lane *lane, hs_cuda_replay *replay) {
    for (uint64_t end = lane->stepped + RUN; lane->step < replay->count && lane->stepped < end;) {
        hs_packet packet = step_packet(lane->engine, &replay->steps[lane->step++]);
        if (!hs_cuda_dispatch(lane, &packet)) return false;
        lane->stepped += hs_dispatch_cost(&packet);
    }
    return hs_cuda_store(lane, lane->mark + 1, lane->stepped);
}

static bool has_room(hs_cuda_lane *lane) {
    return lane->stepped - atomic_load(lane->mark + 1) + RUN <= HS_WINDOW;
}

bool hs_cuda_submit_replay(hs_cuda_lane *lane, const hs_packet *packet) {
    hs_cuda_replay *replay = (hs_cuda_replay *)packet->kernel_object;
    uint32_t cost = replay->count < HS_WINDOW / 4 ? replay->count + 2 : HS_WINDOW / 4;
    if (!lane->step) {
        if (lane->cost + cost > HS_WINDOW) return false;
        if (!replay->executable && !replay->refused) {
            if (!hs_cuda_in_flight(lane->engine))
                instantiate(lane->engine, replay);
            else if (worth_draining(lane, replay))
                return false;
        }
        bool whole = available(lane, replay);
        /* Branches spread over hardware queues, where their waits would hold up other streams. */
        if (whole && replay->branches && hs_lane_working(lane)) return false;
        if (!(whole || has_room(lane)) || !hs_cuda_begin(lane, packet)) return false;
        replay->launches++;
        if (whole) return launch_whole(lane, replay) && hs_cuda_finish(lane, packet, cost);
    }
    if (!has_room(lane) || !launch_run(lane, replay)) return false;
    lane->engine->active_at = hs_nanoseconds();
    if (lane->step < replay->count) return false;
    lane->step = 0;
    return hs_cuda_finish(lane, packet, cost);
}
