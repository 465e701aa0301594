/* The direct call's launcher: one dispatch through HIP, which fills the hidden arguments. */
#include "core/launcher.h"
#include "hsa/api.h"

#include <stdlib.h>
#include <string.h>

enum { CAPTURE_UNSUPPORTED = 900 };
enum { BUFFER_POINTER = 1, BUFFER_SIZE, END }; /* the keys of hipModuleLaunchKernel's `extra` */
#define LEGACY_STREAM ((void *)1)              /* which parts of HIP 6 take for an address */

typedef struct {
    hs_launcher base;
    hs_hip_calls hip;
    int device;
} hip_launcher;

/* HIP takes these arguments only one by one. So their block ends with their offsets, and
 * `completion_signal` is one more than their count. */
static int dispatch_together(const hs_hip_calls *hip, const hs_packet *packet, void *stream) {
    /* HIP 6 would run the kernel at once, and leave it out of the graph. */
    int capturing = 0, status = hip->hipStreamIsCapturing(stream, &capturing);
    if (status || capturing) return status ? status : CAPTURE_UNSUPPORTED;
    size_t count = packet->completion_signal - 1;
    char *arguments = packet->kernarg;
    const char *offsets = arguments + packet->kernarg_size - count * sizeof(uint32_t);
    void *parameters[count + 1];
    for (size_t index = 0; index < count; index++) {
        uint32_t offset;
        memcpy(&offset, offsets + index * sizeof offset, sizeof offset);
        parameters[index] = arguments + offset;
    }
    const uint32_t *grid = packet->grid_size;
    const uint16_t *block = packet->group_size;
    return hip->hipModuleLaunchCooperativeKernel((void *)packet->kernel_object, grid[0], grid[1],
                                                 grid[2], block[0], block[1], block[2],
                                                 packet->group_segment_size, stream, parameters);
}

static int dispatch(const hs_hip_calls *hip, const hs_packet *packet, void *stream) {
    if (stream == LEGACY_STREAM) stream = NULL;
    if (packet->completion_signal) return dispatch_together(hip, packet, stream);
    size_t size = packet->kernarg_size;
    void *extra[] = {(void *)BUFFER_POINTER, packet->kernarg, (void *)BUFFER_SIZE, &size,
                     (void *)END};
    const uint32_t *grid = packet->grid_size;
    const uint16_t *block = packet->group_size;
    return hip->hipModuleLaunchKernel((void *)packet->kernel_object, grid[0], grid[1], grid[2],
                                      block[0], block[1], block[2], packet->group_segment_size,
                                      stream, NULL, size ? extra : NULL);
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
