/* Gives a direct call's dispatch to the driver, on the calling thread. */
#include "core/launcher.h"
#include "engine.h"
#include <stdlib.h>

typedef struct {
    hs_launcher base;
    hs_cuda_direct_calls calls;
    void *context;
} cuda_launcher;

static int launch(const hs_launcher *base, const hs_packet *packet, void *stream) {
    const cuda_launcher *self = (const cuda_launcher *)base;
    if (HS_TYPE(packet->header) != HS_PACKET_DISPATCH) return 0; /* its grid is empty */
    /* The thread may be on another GPU, or have no context yet, as autograd's may not. */
    void *current;
    int status = self->calls.cuCtxGetCurrent(&current);
    bool switches = !status && current != self->context;
    if (switches) status = self->calls.cuCtxPushCurrent_v2(self->context);
    if (status) return status;
    hs_launch described;
    const hs_cuda_node *node = hs_cuda_describe(&described, packet);
    status = self->calls.cuLaunchKernel(node->function, node->groups[0], node->groups[1],
                                        node->groups[2], node->block[0], node->block[1],
                                        node->block[2], node->shared, stream, NULL, node->extra);
    if (switches) self->calls.cuCtxPopCurrent_v2(&current);
    return status;
}

uint64_t hs_cuda_new_launcher(const hs_cuda_direct_calls *calls, void *context) {
    cuda_launcher *self = malloc(sizeof *self);
    if (self) *self = (cuda_launcher){{launch}, *calls, context};
    return (uint64_t)self;
}
