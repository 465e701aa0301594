/* Cooperative launches, clusters and tensor maps are checked, and change nothing in a kernel. */
#include "fake.h"

enum {
    COOPERATIVE = 2,
    CLUSTER_DIMENSION = 4,
    UNITS = 2,
    ITEMS_A_UNIT = 2048,
    MOST_IN_CLUSTER = 8
};

typedef struct {
    int id, padding;
    unsigned value[16];
} attribute;

typedef struct {
    unsigned groups[3], block[3], shared;
    stream *stream;
    const attribute *attributes;
    unsigned count;
} config;

static uint64_t product(const unsigned *sizes) { return (uint64_t)sizes[0] * sizes[1] * sizes[2]; }

int check_attribute(const op *kernel, int id, const unsigned *value) {
    if (id == COOPERATIVE)
        return product(kernel->groups) > UNITS * (ITEMS_A_UNIT / product(kernel->block))
                   ? INVALID_VALUE
                   : 0;
    if (id != CLUSTER_DIMENSION) return NOT_SUPPORTED;
    for (int axis = 0; axis < 3; axis++)
        if (kernel->groups[axis] % value[axis]) return INVALID_VALUE;
    return product(value) > MOST_IN_CLUSTER ? INVALID_VALUE : 0;
}

API cuLaunchKernelEx(const config *config, const function *function, void **parameters,
                     void **extra) {
    CALL(CURRENT);
    launch launch = {
        .function = function, .shared = config->shared, .parameters = parameters, .extra = extra};
    memcpy(launch.groups, config->groups, sizeof launch.groups);
    memcpy(launch.block, config->block, sizeof launch.block);
    op *made;
    TRY(kernel_op(&made, &launch));
    for (const attribute *each = config->attributes; each < config->attributes + config->count;
         each++) {
        int status = check_attribute(made, each->id, each->value);
        if (each->id == COOPERATIVE && extra) status = INVALID_VALUE; /* as a capture would */
        if (status) return free(made), status;
    }
    return submit(config->stream, made);
}

API cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, const function *function, int block,
                                                size_t shared) {
    CALL(CURRENT);
    *count = shared > (size_t)function->most_dynamic_shared ? 0 : ITEMS_A_UNIT / block;
    return 0;
}

API cuOccupancyMaxActiveClusters(int *count, const function *function, const config *config) {
    CALL(CURRENT);
    uint64_t groups = product(config->attributes->value);
    if (!function || groups > MOST_IN_CLUSTER) return INVALID_VALUE;
    *count = UNITS * (ITEMS_A_UNIT / product(config->block)) / groups;
    return 0;
}

/* Its first words are the address, and the shape as it was given. */
API cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned axes, uint64_t address,
                           const uint64_t *shape) {
    CALL(CURRENT);
    if ((uint64_t)map % 64 || type < 0) return INVALID_VALUE;
    memset(map, 0, 128);
    *map = address;
    memcpy(map + 1, shape, axes * sizeof *shape);
    return 0;
}
