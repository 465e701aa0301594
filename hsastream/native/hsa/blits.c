/* Turns a small copy or fill into a dispatch of a kernel from backends/hsa/blits.hip.
 *
 * Only the ring's producer calls this. It rewrites the packet in the shadow ring, so fences, timing
 * and a restart treat it as any kernel. Its arguments belong to its slot, and are free when that
 * is. They are in host memory, which needs no flush. */
#include "device.h"
#include <string.h>

enum { GROUP = 256, WIDTH = 16 }; /* work-items, and the bytes that each takes */

/* Over the bus this is HIP's limit, its GPU_FORCE_BLIT_COPY_SIZE. */
#define MOST_HOST_BYTES (16 << 10)
#define MOST_DEVICE_BYTES (1 << 20)

typedef struct {
    uint64_t target, source;
    uint32_t size, period;
    char value[WIDTH];
} blit_arguments;

_Static_assert(sizeof(blit_arguments) <= HS_HSA_BLIT_BYTES, "a slot has room for them");

void hs_hsa_device_use_blits(hs_hsa_device *device, uint64_t copy, uint64_t fill, uint64_t repeat) {
    device->blits = (hs_blits){copy, fill, repeat};
    atomic_store(&device->has_blits, true);
}

/* Such a pattern is read from the slab, on the host. */
static bool repeats(const hs_packet *packet) {
    return packet->setup == HS_FILL && WIDTH % packet->grid_size[0];
}

static uint64_t size_of(const hs_packet *packet) {
    return packet->setup == HS_FILL ? packet->fill.size : packet->copy.size;
}

bool hs_needs_copy_engine(hs_ring *ring, const hs_packet *packet) {
    const hs_hsa_queue *queue = ring->consumer;
    bool host = packet->flags & HS_HOST_MEMORY || repeats(packet);
    return !atomic_load(&queue->device->has_blits) ||
           size_of(packet) > (host ? MOST_HOST_BYTES : MOST_DEVICE_BYTES);
}

void hs_try_blit(hs_hsa_queue *queue, hs_packet *packet, uint64_t position) {
    if (hs_needs_copy_engine(queue->ring, packet)) return;
    const hs_hsa_device *device = queue->device;
    bool fill = packet->setup == HS_FILL, repeat = repeats(packet);
    uint32_t period = packet->grid_size[0];
    uint32_t flags = packet->flags | HS_BLIT | (repeat ? HS_HOST_MEMORY : 0);
    uint64_t size = size_of(packet);

    blit_arguments arguments = {.target = fill ? packet->fill.target : packet->copy.target,
                                .size = size};
    uint64_t kernel, items = (size + WIDTH - 1) / WIDTH;
    if (repeat) {
        kernel = device->blits.repeat;
        items = size;
        arguments.source = (uint64_t)packet->fill.pattern;
        arguments.period = period;
    } else if (fill) {
        kernel = device->blits.fill;
        for (uint32_t at = 0; at < WIDTH; at++)
            arguments.value[at] = ((const char *)packet->fill.pattern)[at & (period - 1)];
    } else {
        kernel = device->blits.copy;
        arguments.source = packet->copy.source;
    }
    char *block = (char *)queue->parts.blits + hs_slot_index(queue, position) * HS_HSA_BLIT_BYTES;
    *packet = (hs_packet){.header = HS_HEADER(HS_PACKET_DISPATCH),
                          .setup = 1, /* dimension */
                          .group_size = {GROUP, 1, 1},
                          .grid_size = {(items + GROUP - 1) / GROUP * GROUP, 1, 1},
                          .kernel_object = kernel,
                          .kernarg = memcpy(block, &arguments, sizeof arguments),
                          .flags = flags};
}
