/* Launch loops with no Python in them. HIP's and CUDA's driver calls have the same shape. */
#include <stddef.h>

typedef int (*launch_call)(void *function, unsigned, unsigned, unsigned, unsigned, unsigned,
                           unsigned, unsigned shared, void *stream, void **arguments, void **extra);
typedef int (*sync_call)(void *stream);

/* Waits after each launch if `sync` is given. */
int launch_saxpy(launch_call launch, sync_call sync, void *function, void *stream, void *x, void *y,
                 int n, int count) {
    float a;
    void *arguments[] = {&a, &x, &y, &n};
    int status = 0;
    for (int i = 0; i < count && !status; i++) {
        a = (float)i;
        status = launch(function, 1, 1, 1, n, 1, 1, 0, stream, arguments, NULL);
        if (sync && !status) status = sync(stream);
    }
    return status;
}

typedef int (*graph_call)(void *executable, void *stream);

int launch_graph(graph_call launch, sync_call sync, void *executable, void *stream, int count) {
    int status = 0;
    for (int i = 0; i < count && !status; i++) {
        status = launch(executable, stream);
        if (sync && !status) status = sync(stream);
    }
    return status;
}

typedef int (*copy_call)(void *target, const void *source, size_t size, int kind, void *stream);

/* The request of pipeline_hip.py, whose kernels pass their data between `x` and `y`. */
int queue_request(copy_call copy, launch_call launch, void *function, void *stream, void *frame,
                  void *x, void *y, void *result, int items, int kernels, int result_items) {
    enum { TO_DEVICE = 1, TO_HOST = 2, BLOCK = 256 };
    void *pair[] = {x, y};
    int status = copy(x, frame, items * sizeof(int), TO_DEVICE, stream);
    for (int i = 0; i < kernels && !status; i++) {
        void *arguments[] = {&pair[i % 2], &pair[1 - i % 2], &i};
        status = launch(function, items / BLOCK, 1, 1, BLOCK, 1, 1, 0, stream, arguments, NULL);
    }
    if (status) return status;
    return copy(result, pair[kernels % 2], result_items * sizeof(int), TO_HOST, stream);
}
