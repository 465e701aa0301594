/* As much of the debugger's call as ROCr uses to write a core dump. The snapshots are blank. */
#include "driver.h"
#include <errno.h>

/* The call is newer than some installed kernel headers. */
enum { ENABLE = 0, DISABLE = 1, SUSPEND_QUEUES = 6, QUEUE_SNAPSHOT = 13, DEVICE_SNAPSHOT = 14 };
struct debug_args {
    u32 pid, operation;
    u64 exception_mask, buffer;
    u32 count, entry_size; /* for ENABLE, the count is of bytes */
};

static int snapshot(struct debug_args *args, u32 entries) {
    if (args->count) memset((void *)args->buffer, 0, MIN(args->count, entries) * args->entry_size);
    args->count = entries;
    return 0;
}

int debugger_call(void *raw) {
    struct debug_args *args = raw;
    switch (args->operation) {
    case ENABLE: memset((void *)args->buffer, 0, args->count); return 0;
    case DISABLE:
    case SUSPEND_QUEUES: return 0;
    case QUEUE_SNAPSHOT:
        return snapshot(args, 1); /* ROCr does not allow for the number to change */
    case DEVICE_SNAPSHOT: return snapshot(args, settings.gpus);
    default: return EINVAL;
    }
}
