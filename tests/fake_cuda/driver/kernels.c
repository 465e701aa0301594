/* The backend's own PTX kernels, by name. Each does its whole grid's work in one call. */
#include "fake.h"
#include <stdatomic.h>

/* Of backends/cuda/repeat.py. */
static void repeat(const hs_cpu_work *work, size_t width) {
    const uint64_t *arguments = (const uint64_t *)work->kernarg;
    if ((arguments[0] | arguments[2]) % width) work->fail("a misaligned word");
    char *target = (char *)arguments[0];
    size_t size = arguments[1] * width, period = arguments[3] * width;
    memmove(target, (const char *)arguments[2], period < size ? period : size);
    for (size_t done = period; done < size; done *= 2)
        memcpy(target + done, target, done < size - done ? done : size - done);
}

#define KERNEL(name)                                                                               \
    static void name(const hs_cpu_work *work __attribute__((unused)),                              \
                     uint64_t first __attribute__((unused)), uint64_t end __attribute__((unused)))

KERNEL(repeat_1) { repeat(work, 1); }
KERNEL(repeat_2) { repeat(work, 2); }
KERNEL(repeat_4) { repeat(work, 4); }
KERNEL(repeat_8) { repeat(work, 8); }
KERNEL(repeat_16) { repeat(work, 16); }

KERNEL(transfer) {
    const uint64_t *arguments = (const uint64_t *)work->kernarg;
    char *target = (char *)arguments[0];
    if (arguments[2]) return (void)memcpy(target, (const char *)arguments[2], arguments[1]);
    for (uint64_t at = 0; at < arguments[1]; at++)
        target[at] = ((const char *)&arguments[3])[at % 16];
}

/* Of backends/cuda/marks.py. */
KERNEL(mark) {
    const uint64_t *arguments = (const uint64_t *)work->kernarg;
    atomic_store((_Atomic uint64_t *)arguments[0], arguments[1]);
}
KERNEL(placeholder) {}

/* The offset and size of each parameter. */
static const hs_cpu_parameter words[] = {{0, 8, 0}, {8, 8, 0}, {16, 8, 0}, {24, 8, 0}, {32, 8, 0}};
static const hs_cpu_parameter block[] = {{0, 512, 0}};

#define ROW(kernel, layout, count)                                                                 \
    {.run = kernel,                                                                                \
     .name = #kernel,                                                                              \
     .parameters = layout,                                                                         \
     .parameter_count = count,                                                                     \
     .max_group_size = HS_CPU_MAX_GROUP}

static const hs_cpu_kernel table[] = {
    ROW(repeat_1, words, 4),    ROW(repeat_2, words, 4),  ROW(repeat_4, words, 4),
    ROW(repeat_8, words, 4),    ROW(repeat_16, words, 4), ROW(mark, words, 2),
    ROW(placeholder, block, 1), ROW(transfer, words, 5),
};

const hs_cpu_kernel *own_kernel(const char *name, size_t length) {
    for (const hs_cpu_kernel *row = table; row < table + sizeof table / sizeof *table; row++)
        if (strlen(row->name) == length && !memcmp(row->name, name, length)) return row;
    return NULL;
}
