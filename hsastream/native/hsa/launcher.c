/* The direct call's launcher: one dispatch through HIP, which fills the hidden arguments. */
#include "core/launcher.h"
#include "hsa/api.h"

#include <stdlib.h>

enum { BUFFER_POINTER = 1, BUFFER_SIZE, END }; /* the keys of hipModuleLaunchKernel's `extra` */
#define LEGACY_STREAM ((void *)1)              /* which parts of HIP 6 take for an address */

typedef struct {
    hs_launcher base;
    hs_hip_calls hip;
    int device;
} hip_launcher;

static int dispatch(const hs_hip_calls *hip, const hs_packet *packet, void *stream) {
    size_t size = packet->kernarg_size;
    void *extra[] = {(void *)BUFFER_POINTER, packet->kernarg, (void *)BUFFER_SIZE, &size,
                     (void *)END};
    const uint32_t *grid = packet->grid_size;
    const uint16_t *block = packet->group_size;
    return hip->hipModuleLaunchKernel((void *)packet->kernel_object, grid[0], grid[1], grid[2],
                                      block[0], block[1], block[2], packet->group_segment_size,
                                      stream == LEGACY_STREAM ? NULL : stream, NULL,
                                      size ? extra : NULL);
}

/* The current device says whose null stream is meant, and whose kernel a capture records. */
static int launch(const hs_launcher *base, const hs_packet *packet, void *stream) {
    const hip_launcher *self = (const hip_launcher *)base;
    const hs_hip_calls *hip = &self->hip;
    int previous = self->device, status = hip->hipGetDevice(&previous);
    if (previous != self->device) status = hip->hipSetDevice(self->device);
    if (!status) status = dispatch(hip, packet, stream);
    if (status) hip->hipGetLastError(); /* or the library's next check would find ours */
    if (previous != self->device) hip->hipSetDevice(previous);
    return status;
}

uintptr_t hs_hip_launcher_create(const hs_hip_calls *hip, int device) {
    hip_launcher *self = malloc(sizeof *self);
    if (self) *self = (hip_launcher){{launch}, *hip, device};
    return (uintptr_t)self;
}
