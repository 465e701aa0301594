/* What the driver takes for a kernel, built in one place; and copies and fills as kernels. */
#include "engine.h"

enum { BLOCK = 256, WIDEST_WORD = 16 };

static void add_attributes(hs_launch *launch, unsigned mode) {
    hs_cuda_attribute *next = launch->attributes;
    if (mode & HS_CUDA_COOPERATIVE)
        *next++ = (hs_cuda_attribute){HS_LAUNCH_ATTRIBUTE_COOPERATIVE, .value = {1}};
    if (mode & HS_CUDA_CLUSTERS)
        *next++ = (hs_cuda_attribute){
            HS_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            .value = {(mode >> 4 & 15) + 1, (mode >> 8 & 15) + 1, (mode >> 12) + 1}};
    launch->attribute_count = next - launch->attributes;
}

const hs_cuda_node *hs_cuda_describe(hs_launch *launch, const hs_packet *packet) {
    const uint32_t *groups = packet->grid_size;
    const uint16_t *block = packet->group_size;
    void *extra[] = {HS_LAUNCH_PARAM_BUFFER_POINTER, packet->kernarg, HS_LAUNCH_PARAM_BUFFER_SIZE,
                     &launch->size, NULL};
    launch->size = hs_argument_bytes(packet);
    launch->node = (hs_cuda_node){.function = (void *)packet->kernel_object,
                                  .groups = {groups[0], groups[1], groups[2]},
                                  .block = {block[0], block[1], block[2]},
                                  .shared = packet->group_segment_size};
    if (launch->size) launch->node.extra = memcpy(launch->extra, extra, sizeof extra);
    add_attributes(launch, packet->reserved);
    return &launch->node;
}

/* A capture refuses a cooperative launch whose arguments are one buffer. */
static int launch_by_parameters(const hs_cuda_driver *driver, const hs_cuda_config *config,
                                const hs_packet *packet) {
    void *function = (void *)packet->kernel_object;
    size_t bytes = hs_argument_bytes(packet), offset = 0, size = 0;
    void *parameters[bytes + 1];
    for (size_t index = 0; offset + size < bytes; index++) {
        int status = driver->cuFuncGetParamInfo(function, index, &offset, &size);
        if (status) return status;
        parameters[index] = (char *)packet->kernarg + offset;
    }
    return driver->cuLaunchKernelEx(config, function, parameters, NULL);
}

int hs_cuda_launch(const hs_cuda_driver *driver, const hs_packet *packet, void *stream) {
    hs_launch launch;
    const hs_cuda_node *node = hs_cuda_describe(&launch, packet);
    const unsigned *groups = node->groups, *block = node->block;
    if (!launch.attribute_count)
        return driver->cuLaunchKernel(node->function, groups[0], groups[1], groups[2], block[0],
                                      block[1], block[2], node->shared, stream, NULL, node->extra);
    hs_cuda_config config = {{groups[0], groups[1], groups[2]},
                             {block[0], block[1], block[2]},
                             node->shared,
                             stream,
                             launch.attributes,
                             launch.attribute_count};
    return launch_by_parameters(driver, &config, packet);
}

bool hs_cuda_dispatch(hs_cuda_channel *channel, const hs_packet *packet) {
    hs_cuda_engine *engine = channel->engine;
    return hs_cuda_check(engine, "cuLaunchKernel",
                         hs_cuda_launch(&engine->setup.driver, packet, channel->stream));
}

bool hs_cuda_add_node(const hs_cuda_setup *setup, void **node, void *graph, void **after,
                      size_t count, const hs_packet *packet) {
    hs_launch launch;
    const hs_cuda_driver *driver = &setup->driver;
    int status = driver->cuGraphAddKernelNode_v2(node, graph, after, count,
                                                 hs_cuda_describe(&launch, packet));
    for (unsigned index = 0; !status && index < launch.attribute_count; index++)
        status = driver->cuGraphKernelNodeSetAttribute(*node, launch.attributes[index].id,
                                                       launch.attributes[index].value);
    return !status;
}

hs_packet hs_cuda_placeholder(const hs_cuda_setup *setup) {
    static char zeros[HS_MOST_ARGUMENT_BYTES];
    return (hs_packet){.group_size = {1, 1, 1},
                       .grid_size = {1, 1, 1},
                       .private_segment_size = sizeof zeros,
                       .kernel_object = (uint64_t)setup->placeholder,
                       .kernarg = zeros};
}

static hs_packet own_kernel(const hs_cuda_setup *setup, void *function, uint64_t words,
                            hs_own_arguments arguments, uint32_t count) {
    uint64_t groups = (words + BLOCK - 1) / BLOCK;
    return (hs_packet){
        .header = HS_HEADER(HS_PACKET_DISPATCH),
        .group_size = {BLOCK, 1, 1},
        .grid_size = {groups < setup->repeat_groups ? groups : setup->repeat_groups, 1, 1},
        .private_segment_size = count * sizeof *arguments,
        .kernel_object = (uint64_t)function,
        .kernarg = arguments};
}

hs_packet hs_cuda_repeat(const hs_cuda_setup *setup, hs_own_arguments arguments, uint64_t target,
                         uint64_t size, uint64_t source, uint64_t period) {
    int shift = __builtin_ctzll(target | size | source | period | WIDEST_WORD);
    memcpy(arguments, (uint64_t[]){target, size >> shift, source, period >> shift},
           4 * sizeof size);
    return own_kernel(setup, setup->repeat[shift], size >> shift, arguments, 4);
}

bool hs_cuda_is_small_transfer(const hs_packet *packet) {
    if (hs_is_vendor(packet, HS_COPY)) return packet->copy.size <= HS_SMALL_TRANSFER;
    return hs_is_vendor(packet, HS_FILL) && packet->fill.size <= HS_SMALL_TRANSFER &&
           WIDEST_WORD % packet->grid_size[0] == 0;
}

hs_packet hs_cuda_as_kernel(const hs_cuda_setup *setup, hs_own_arguments arguments,
                            const hs_packet *packet) {
    if (HS_TYPE(packet->header) == HS_PACKET_DISPATCH) return *packet;
    bool fills = packet->setup == HS_FILL;
    uint64_t target = arguments[0] = fills ? packet->fill.target : packet->copy.target;
    uint64_t size = arguments[1] = fills ? packet->fill.size : packet->copy.size;
    uint64_t source = arguments[2] = fills ? 0 : packet->copy.source;
    arguments[3] = arguments[4] = 0;
    for (uint32_t at = 0; fills && at < WIDEST_WORD; at += packet->grid_size[0])
        memcpy((char *)&arguments[3] + at, packet->fill.pattern, packet->grid_size[0]);
    uint64_t words = (target | source) % WIDEST_WORD ? size : size / WIDEST_WORD + 1;
    return own_kernel(setup, setup->transfer, words, arguments, 5);
}
