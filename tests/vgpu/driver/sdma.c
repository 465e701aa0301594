/* A copy engine: takes SDMA packets from a ring whose pointers count bytes. */
#include "driver.h"

#define LONGEST_PACKET 13

struct engine {
    struct queue *queue;
    u32 gpu;
    u64 position;
    u32 words[LONGEST_PACKET]; /* the packet in hand */
    bool faulted;
};

static u64 pair(const struct engine *e, u32 first) {
    return e->words[first] | (u64)e->words[first + 1] << 32;
}

static enum outcome move(struct engine *e, u64 to, u64 from, u64 size) {
    while (size) {
        void *source = gpu_access(e->gpu, from);
        u64 step = MIN(size, PAGE - from % PAGE);
        inspect_copy(e->gpu, from, step, false);
        inspect_copy(e->gpu, to, step, true);
        if (!source || !gpu_write(e->gpu, to, source, step)) return MEMORY_FAULT;
        to += step;
        from += step;
        size -= step;
    }
    return OK;
}

static enum outcome copy_linear(struct engine *e) {
    return move(e, pair(e, 5), pair(e, 3), BITS(e->words[1], 0, 30) + 1);
}

/* Five words give an address, an origin and two pitches, all but the first in elements. */
static u64 row_address(const struct engine *e, u32 first, u64 row, u64 slice) {
    const u32 *words = &e->words[first];
    u64 x = BITS(words[2], 0, 14), y = BITS(words[2], 16, 14), z = BITS(words[3], 0, 11);
    u64 row_pitch = BITS(words[3], 13, 19) + 1, slice_pitch = BITS(words[4], 0, 28) + 1;
    u64 element = x + (y + row) * row_pitch + (z + slice) * slice_pitch;
    return pair(e, first) + (element << BITS(e->words[0], 29, 3));
}

static enum outcome copy_rectangle(struct engine *e) {
    u64 width = (BITS(e->words[11], 0, 14) + 1) << BITS(e->words[0], 29, 3);
    for (u64 slice = 0; slice <= BITS(e->words[12], 0, 11); slice++) {
        for (u64 row = 0; row <= BITS(e->words[11], 16, 14); row++) {
            if (move(e, row_address(e, 6, row, slice), row_address(e, 1, row, slice), width) != OK)
                return MEMORY_FAULT;
        }
    }
    return OK;
}

static enum outcome fill(struct engine *e) {
    u32 unit = 1 << BITS(e->words[0], 30, 2);
    u64 size = BITS(e->words[4], 0, 30) / unit * unit + unit;
    u8 pattern[PAGE];
    for (u32 i = 0; i < PAGE; i++)
        pattern[i] = e->words[3] >> 8 * (i % unit % 4);
    for (u64 done = 0; done < size; done += PAGE) {
        inspect_copy(e->gpu, pair(e, 1) + done, MIN(size - done, PAGE), true);
        if (!gpu_write(e->gpu, pair(e, 1) + done, pattern, MIN(size - done, PAGE)))
            return MEMORY_FAULT;
    }
    return OK;
}

static enum outcome fence(struct engine *e) {
    u32 *target = gpu_access(e->gpu, pair(e, 1));
    if (!target) return MEMORY_FAULT;
    STORE(target, e->words[3]);
    return OK;
}

static enum outcome trap(struct engine *e) {
    raise_interrupt(e->words[1]);
    return OK;
}

static bool value_matches(void *argument) {
    struct engine *e = argument;
    u32 *target = gpu_access(e->gpu, pair(e, 1));
    e->faulted = !target;
    return !target || (LOAD(target) & e->words[4]) == e->words[3];
}

/* ROCr polls memory only for equality. Polling a register is its flush of the host data path. */
static enum outcome poll(struct engine *e) {
    if (!BIT(e->words[0], 31)) return OK;
    if (!idle_until(value_matches, e, &e->queue->stop)) return STOPPED;
    return e->faulted ? MEMORY_FAULT : OK;
}

static enum outcome atomic_add(struct engine *e) {
    u64 *target = gpu_access(e->gpu, pair(e, 1));
    if (!target) return MEMORY_FAULT;
    __atomic_fetch_add(target, pair(e, 3), __ATOMIC_SEQ_CST);
    return OK;
}

static enum outcome timestamp(struct engine *e) {
    u64 time = gpu_clock();
    return gpu_write(e->gpu, pair(e, 1), &time, sizeof time) ? OK : MEMORY_FAULT;
}

/* ROCr pads the end of the ring with these, so that no packet wraps. */
static enum outcome no_op(struct engine *e) {
    e->position += sizeof(u32) * BITS(e->words[0], 16, 14);
    return OK;
}

static const struct command {
    u8 op, sub_op, length;
    const char *name;
    enum outcome (*run)(struct engine *e);
} commands[] = {
    {0, 0, 1, "no-op", no_op},
    {1, 0, 7, "linear copy", copy_linear},
    {1, 4, 13, "rectangle copy", copy_rectangle},
    {5, 0, 4, "fence", fence},
    {6, 0, 2, "trap", trap},
    {8, 0, 6, "poll", poll},
    {10, 0, 8, "atomic add", atomic_add},
    {11, 0, 5, "fill", fill},
    {13, 2, 3, "timestamp", timestamp},
};

static const struct command *find_command(u32 header) {
    for (const struct command *c = commands; c < commands + LENGTH(commands); c++) {
        if (c->op == BITS(header, 0, 8) && c->sub_op == BITS(header, 8, 8)) return c;
    }
    die("unknown SDMA packet %#x", header);
}

static u32 next_word(struct engine *e) {
    const struct kfd_ioctl_create_queue_args *args = &e->queue->args;
    u32 word = *(u32 *)(args->ring_base_address + e->position % args->ring_size);
    e->position += sizeof word;
    return word;
}

static bool has_work(void *argument) {
    struct engine *e = argument;
    u64 doorbell = LOAD(e->queue->doorbell);
    return doorbell != SILENT && doorbell > e->position;
}

void sdma_run(struct queue *queue) {
    struct engine e = {.queue = queue, .gpu = queue->gpu};
    while (idle_until(has_work, &e, &queue->stop)) {
        e.words[0] = next_word(&e);
        const struct command *command = find_command(e.words[0]);
        for (u32 i = 1; i < command->length; i++)
            e.words[i] = next_word(&e);
        TRACE("queue %u, SDMA %s", queue->args.queue_id, command->name);
        if (command->run(&e) != OK) return;
        STORE((u64 *)queue->args.read_pointer_address, e.position);
        STORE(&queue->finished, e.position);
    }
}
