/* Gives a direct call's dispatch to the driver, on the calling thread.
 *
 * Updating and launching a graph of one node costs half of what cuLaunchKernel does. But launches
 * of one graph follow each other, so a kernel's graph serves only the first stream that it ran on.
 * Building it can wait for running kernels, so that is done in the kernel's first call or never. */
#include "core/launcher.h"
#include "engine.h"
#include <stdlib.h>

enum { SHORTCUTS = 1024, PROBES = 8, LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };

typedef struct {
    void *function, *stream, *node;
    void *executable; /* NULL if it has none */
} shortcut;

typedef struct {
    hs_launcher base;
    hs_cuda_driver calls;
    void *context;
    pthread_mutex_t lock; /* held from a graph's update until its launch */
    shortcut shortcuts[SHORTCUTS];
} cuda_launcher;

static void build(const hs_cuda_driver *calls, shortcut *made, const hs_cuda_node *node) {
    void *graph;
    int mode = HS_STREAM_CAPTURE_MODE_RELAXED; /* another thread may be capturing */
    if (calls->cuThreadExchangeStreamCaptureMode(&mode)) return;
    if (calls->cuGraphCreate(&graph, 0) ||
        calls->cuGraphAddKernelNode_v2(&made->node, graph, NULL, 0, node) ||
        calls->cuGraphInstantiateWithFlags(&made->executable, graph, 0))
        made->executable = NULL;
    calls->cuThreadExchangeStreamCaptureMode(&mode);
}

static shortcut *find(cuda_launcher *self, const hs_cuda_node *node, void *stream, bool usable) {
    size_t first = (uintptr_t)node->function * 0x9e3779b97f4a7c15 >> 32;
    for (size_t index = first; index < first + PROBES; index++) {
        shortcut *found = &self->shortcuts[index % SHORTCUTS];
        if (!found->function) {
            *found = (shortcut){.function = node->function, .stream = stream};
            if (usable) build(&self->calls, found, node);
        }
        if (found->function == node->function)
            return usable && found->executable && found->stream == stream ? found : NULL;
    }
    return NULL;
}

/* False if nothing was launched. An update leaves out attributes, and a capture takes only kernels.
 */
static bool launch_as_graph(cuda_launcher *self, const hs_packet *packet, const hs_cuda_node *node,
                            void *stream) {
    const hs_cuda_driver *calls = &self->calls;
    int capturing = 0; /* which the legacy stream cannot be */
    bool usable = !packet->reserved && stream != (void *)PER_THREAD_STREAM &&
                  (stream == (void *)LEGACY_STREAM ||
                   (!calls->cuStreamIsCapturing(stream, &capturing) && !capturing));
    if (pthread_mutex_trylock(&self->lock)) return false;
    shortcut *found = find(self, node, stream, usable);
    bool launched =
        found && !calls->cuGraphExecKernelNodeSetParams_v2(found->executable, found->node, node) &&
        !calls->cuGraphLaunch(found->executable, stream);
    pthread_mutex_unlock(&self->lock);
    return launched;
}

static int launch(const hs_launcher *base, const hs_packet *packet, void *stream) {
    cuda_launcher *self = (cuda_launcher *)base;
    /* The thread may be on another GPU, or have no context yet, as autograd's may not. */
    void *current;
    int status = self->calls.cuCtxGetCurrent(&current);
    bool switches = !status && current != self->context;
    if (switches) status = self->calls.cuCtxPushCurrent_v2(self->context);
    if (status) return status;
    hs_launch described;
    const hs_cuda_node *node = hs_cuda_describe(&described, packet);
    if (!launch_as_graph(self, packet, node, stream))
        status = hs_cuda_launch(&self->calls, packet, stream);
    if (switches) self->calls.cuCtxPopCurrent_v2(&current);
    return status;
}

uint64_t hs_cuda_new_launcher(const hs_cuda_driver *calls, void *context) {
    cuda_launcher *self = malloc(sizeof *self);
    if (self)
        *self = (cuda_launcher){.base = {launch},
                                .calls = *calls,
                                .context = context,
                                .lock = PTHREAD_MUTEX_INITIALIZER};
    return (uint64_t)self;
}
