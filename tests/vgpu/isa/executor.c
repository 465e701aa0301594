/* Starts a dispatch's work-groups and shares one thread among their waves.
 *
 * Waves take turns. A group normally runs to its end alone; while one sleeps or outlasts its turn,
 * more are started, up to what the device could hold, in case it is waiting for them. */
#include "wave.h"
#include <time.h>

#define RESIDENT_WAVES 128 /* as in topology.py: 16 SIMDs of 8 waves */
#define TURN 4096          /* instructions */
#define SLICE 16           /* instructions */
#define POISON 0xcd

struct executor {
    struct wave *waves[RESIDENT_WAVES]; /* allocated when first needed */
};

struct group {
    struct wave **waves;
    u32 count;  /* 0 when the place is free */
    u8 *memory; /* LDS, then each wave's scratch */
};

struct run {
    struct executor *executor;
    const struct dispatch *dispatch;
    u32 grid[3], full_size[3], groups[3];
    u32 next[3]; /* the first group not yet started */
    bool all_started;
    u32 waves_per_group, places, places_used, resident;
    struct group group[RESIDENT_WAVES];
    u64 idle_since; /* 0 while there is progress */
};

/* What happened while every resident wave had one turn. */
struct round {
    bool slept, polled, preempted, progressed;
};

struct executor *executor_create(void) { return zeroed(sizeof(struct executor)); }

void executor_destroy(struct executor *executor) {
    for (u32 i = 0; i < RESIDENT_WAVES; i++)
        free(executor->waves[i]);
    free(executor);
}

static u32 divide_up(u64 value, u32 divisor) { return (value + divisor - 1) / divisor; }

/* ---- A wave's first state, as the kernel descriptor asks for it ---- */

static bool load_user_registers(struct wave *w) {
    const struct dispatch *d = w->dispatch;
    u64 kernarg = (u64)d->packet.kernarg_address;
    const struct {
        u64 value[2];
        u32 words;
    } offered[] = {
        {{0, (u64)BUFFER_ADDS_LANE << 32 | UINT32_MAX}, 4}, /* the private segment's descriptor */
        {{d->packet_address}, 2},
        {{d->queue_address}, 2},
        {{kernarg}, 2},
        {{d->index}, 2},
        {{0}, 2}, /* the flat scratch base */
        {{d->packet.private_segment_size}, 1},
    };
    u32 reg = 0;
    for (u32 k = 0; k < LENGTH(offered); k++) {
        if (!BIT(d->kernel.properties, k)) continue;
        memcpy(&w->s[reg], offered[k].value, 4 * offered[k].words);
        reg += offered[k].words;
    }
    u32 preloaded = BITS(d->kernel.preload, 0, 7), skipped = BITS(d->kernel.preload, 7, 9);
    if (preloaded) w->pc += 256; /* past the code that loads them where firmware does not */
    return gpu_read(d->gpu, kernarg + 4 * skipped, &w->s[reg], 4 * preloaded);
}

static void load_group_registers(struct wave *w, const u32 id[3], u32 index, u32 waves) {
    u32 rsrc2 = w->dispatch->kernel.rsrc2, reg = BITS(rsrc2, 1, 5);
    for (u32 k = 0; k < 3; k++) {
        if (BIT(rsrc2, 7 + k)) w->s[reg++] = id[k];
    }
    if (BIT(rsrc2, 10)) w->s[reg] = (u32)(index == 0) << 31 | waves;
}

/* All three coordinates arrive in v0, ten bits each. */
static void load_item_ids(struct wave *w, const u32 size[3], u32 first) {
    u32 count = MIN(size[0] * size[1] * size[2] - first, LANES);
    u32 wanted = low_mask(10 * (BITS(w->dispatch->kernel.rsrc2, 11, 2) + 1));
    u32 x = first % size[0], y = first / size[0] % size[1], z = first / size[0] / size[1];
    for (u32 lane = 0; lane < count; lane++) {
        w->v[0][lane] = (x | y << 10 | z << 20) & wanted;
        if (++x < size[0]) continue;
        x = 0;
        if (++y < size[1]) continue;
        y = 0;
        z++;
    }
    set_scalar_pair(w, EXEC, low_mask(count));
}

static void reset_wave(struct wave *w, const struct dispatch *d) {
    u32 rsrc1 = d->kernel.rsrc1;
    memset(w, 0, offsetof(struct wave, v));
    w->dispatch = d;
    w->pc = d->packet.kernel_object + d->kernel.entry;
    w->mode = BITS(rsrc1, 12, 8) | BIT(rsrc1, 21) << 8 | BIT(rsrc1, 23) << 9;
    w->state = READY;
}

/* ---- Groups ---- */

static size_t lds_bytes(const struct run *run) {
    return divide_up(run->dispatch->packet.group_segment_size, 16) * 16;
}

static size_t scratch_bytes(const struct run *run) {
    return (size_t)LANES * run->dispatch->packet.private_segment_size;
}

static struct group *find_place(struct run *run) {
    for (u32 place = 0; place < run->places_used; place++) {
        if (!run->group[place].count) return &run->group[place];
    }
    struct group *group = &run->group[run->places_used];
    group->waves = &run->executor->waves[run->places_used++ * run->waves_per_group];
    group->memory = zeroed(lds_bytes(run) + run->waves_per_group * scratch_bytes(run));
    for (u32 i = 0; i < run->waves_per_group; i++) {
        if (!group->waves[i]) group->waves[i] = zeroed(sizeof(struct wave));
    }
    return group;
}

static void advance(struct run *run) {
    for (u32 k = 0; k < 3; k++) {
        if (++run->next[k] < run->groups[k]) return;
        run->next[k] = 0;
    }
    run->all_started = true;
}

static enum outcome start_group(struct run *run) {
    struct group *group = find_place(run);
    u32 size[3];
    for (u32 k = 0; k < 3; k++)
        size[k] = MIN(run->full_size[k], run->grid[k] - run->next[k] * run->full_size[k]);
    group->count = divide_up(size[0] * size[1] * size[2], LANES);
    memset(group->memory, POISON, lds_bytes(run));
    for (u32 i = 0; i < group->count; i++) {
        struct wave *w = group->waves[i];
        reset_wave(w, run->dispatch);
        w->slot = &group->waves[i] - run->executor->waves;
        w->lds = group->memory;
        w->scratch = group->memory + lds_bytes(run) + i * scratch_bytes(run);
        if (!load_user_registers(w)) return MEMORY_FAULT;
        load_group_registers(w, run->next, i, group->count);
        load_item_ids(w, size, i * LANES);
    }
    run->resident++;
    advance(run);
    return OK;
}

/* ---- Scheduling ---- */

/* A group's waves run side by side on hardware, and published kernels with a missing barrier count
 * on that. So they share their turn in short slices. */
static enum outcome take_turn(struct group *group) {
    bool ready = true;
    for (u32 used = 0; ready && used < TURN; used += SLICE) {
        ready = false;
        for (u32 i = 0; i < group->count; i++) {
            struct wave *w = group->waves[i];
            for (u32 step = 0; step < SLICE && w->state == READY; step++) {
                enum outcome outcome = wave_step(w);
                if (outcome != OK) return outcome;
            }
            ready |= w->state == READY;
        }
    }
    return OK;
}

static void end_turn(struct wave *w, struct round *round) {
    round->preempted |= w->state == READY;
    round->progressed |= w->produced || w->state == ENDED;
    w->produced = false;
    if (w->state == SLEEPING) {
        round->slept = true;
        round->polled |= w->observed;
        w->observed = false;
        w->state = READY;
    }
}

static enum outcome run_group(struct run *run, struct group *group, struct round *round) {
    bool was_ready[RESIDENT_WAVES];
    for (u32 i = 0; i < group->count; i++)
        was_ready[i] = group->waves[i]->state == READY;
    enum outcome outcome = take_turn(group);
    if (outcome != OK) return outcome;
    u32 ended = 0, waiting = 0;
    for (u32 i = 0; i < group->count; i++) {
        struct wave *w = group->waves[i];
        if (was_ready[i]) end_turn(w, round);
        ended += w->state == ENDED;
        waiting += w->state == AT_BARRIER;
    }
    if (ended == group->count) {
        group->count = 0;
        run->resident--;
    } else if (ended + waiting == group->count) {
        for (u32 i = 0; i < group->count; i++) {
            if (group->waves[i]->state == AT_BARRIER) group->waves[i]->state = READY;
        }
    }
    return OK;
}

/* Waves that only look at memory and sleep are waiting for someone else, so the thread sleeps. */
static void rest(struct run *run, struct round round) {
    if (round.progressed || round.preempted) {
        run->idle_since = 0;
    } else if (round.polled) {
        u64 time = now();
        if (!run->idle_since) run->idle_since = time;
        nanosleep(&(struct timespec){.tv_nsec = idle_pause(time - run->idle_since)}, NULL);
    }
}

static enum outcome schedule(struct run *run) {
    u32 rounds_since_start = 0;
    while (run->resident || !run->all_started) {
        if (LOAD(run->dispatch->stop)) return STOPPED;
        inspect_ring(run->dispatch->inspector);
        struct round round = {0};
        for (u32 place = 0; place < run->places_used; place++) {
            struct group *group = &run->group[place];
            enum outcome outcome = group->count ? run_group(run, group, &round) : OK;
            if (outcome != OK) return outcome;
        }
        /* A loop around a barrier ends every turn early, so only its length gives it away. */
        bool held_up = round.slept || round.preempted || ++rounds_since_start > TURN;
        if (!run->all_started && run->resident < run->places && (!run->resident || held_up)) {
            rounds_since_start = 0;
            if (start_group(run) != OK) return MEMORY_FAULT;
        } else {
            rest(run, round);
        }
    }
    return OK;
}

enum outcome executor_run(struct executor *executor, const struct dispatch *dispatch) {
    const hsa_kernel_dispatch_packet_t *p = &dispatch->packet;
    struct run run = {
        .executor = executor,
        .dispatch = dispatch,
        .grid = {p->grid_size_x, p->grid_size_y, p->grid_size_z},
        .full_size = {p->workgroup_size_x, p->workgroup_size_y, p->workgroup_size_z},
        .all_started = !p->grid_size_x || !p->grid_size_y || !p->grid_size_z,
    };
    for (u32 k = 0; k < 3; k++)
        run.groups[k] = divide_up(run.grid[k], run.full_size[k]);
    run.waves_per_group = divide_up(run.full_size[0] * run.full_size[1] * run.full_size[2], LANES);
    run.places = RESIDENT_WAVES / run.waves_per_group;
    enum outcome outcome = schedule(&run);
    for (u32 place = 0; place < run.places_used; place++)
        free(run.group[place].memory);
    return outcome;
}
