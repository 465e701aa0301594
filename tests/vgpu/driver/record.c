/* Appends a line of JSON for each dispatch: its packet and its kernel arguments. */
#include "driver.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define ROOM_FOR_NAMES 256

static int file;

static void open_file(void) {
    file = open(settings.record, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (file < 0) die("cannot record to %s: %s", settings.record, strerror(errno));
}

static char *put_hex(char *end, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        end += sprintf(end, "%02x", ((const u8 *)bytes)[i]);
    return end;
}

/* The offsets of the 8-byte words that are addresses of the GPU's. */
static char *put_mapped(char *end, u32 gpu, const u8 *kernarg, size_t size) {
    const char *separator = "";
    for (size_t at = 0; at + sizeof(u64) <= size; at += sizeof(u64)) {
        if (!gpu_pointer(gpu, *(const u64 *)(kernarg + at))) continue;
        end += sprintf(end, "%s%zu", separator, at);
        separator = ", ";
    }
    return end;
}

static void append(const struct queue *queue, const struct dispatch *dispatch, const u8 *kernarg,
                   size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_file);
    char *line = zeroed(ROOM_FOR_NAMES + 4 * (sizeof dispatch->packet + size)), *end = line;
    end += sprintf(end, "{\"pid\": %d, \"gpu\": %u, \"queue\": %u, \"index\": %lu, \"packet\": \"",
                   getpid(), queue->gpu, queue->args.queue_id, dispatch->index);
    end = put_hex(end, &dispatch->packet, sizeof dispatch->packet);
    end = stpcpy(end, "\", \"kernarg\": \"");
    end = put_hex(end, kernarg, size);
    end = stpcpy(end, "\", \"mapped\": [");
    end = put_mapped(end, queue->gpu, kernarg, size);
    bool on_device = page_has((u64)dispatch->packet.kernarg_address, PAGE_ON_DEVICE);
    end += sprintf(end, "], \"kernarg_on_device\": %s, \"priority\": %u}\n",
                   on_device ? "true" : "false", LOAD(&queue->args.queue_priority));
    /* One write, so that lines from several queues or processes do not mix. */
    if (write(file, line, end - line) != end - line) die("cannot write to %s", settings.record);
    free(line);
}

enum outcome record_dispatch(const struct queue *queue, const struct dispatch *dispatch) {
    u64 address = (u64)dispatch->packet.kernarg_address;
    size_t size = address ? dispatch->kernel.kernarg_size : 0;
    u8 *kernarg = zeroed(size);
    bool readable = gpu_read(queue->gpu, address, kernarg, size);
    if (readable) append(queue, dispatch, kernarg, size);
    free(kernarg);
    return readable ? OK : MEMORY_FAULT;
}
