/* Settings, messages and clocks. */
#include "vgpu.h"
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

struct settings settings;

/* A copy, because the program may change its environment. */
static const char *text_setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? strdup(value) : NULL;
}

static u32 number_setting(const char *name, u32 fallback) {
    const char *value = getenv(name);
    return value && *value ? strtoul(value, NULL, 10) : fallback;
}

/* This runs in every child process too, so it must start and open nothing. */
__attribute__((constructor)) static void read_settings(void) {
    const char *arch = getenv("VGPU_ARCH");
    settings = (struct settings){
        .sysfs = text_setting("VGPU_SYSFS"),
        .record = text_setting("VGPU_RECORD"),
        .gpus = MIN(number_setting("VGPU_GPUS", 1), MAX_GPUS),
        .kfd_minor = number_setting("VGPU_KFD_MINOR", 14),
        .gfx942 = !arch || !strcmp(arch, "gfx942"),
        .retire_only = number_setting("VGPU_RETIRE_ONLY", 0),
        .hdp_flush = number_setting("VGPU_HDP_FLUSH", 0),
        .drop_interrupts = number_setting("VGPU_DROP_INTERRUPTS", 0),
        .trace = number_setting("VGPU_TRACE", 0),
    };
}

static void print_line(const char *format, va_list arguments) {
    char text[512];
    vsnprintf(text, sizeof text, format, arguments);
    fprintf(stderr, "vgpu: %s\n", text);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(format, arguments);
    va_end(arguments);
}

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(format, arguments);
    va_end(arguments);
    abort();
}

void *zeroed(size_t size) {
    void *block = calloc(1, MAX(size, 1));
    if (!block) die("cannot allocate %zu bytes", size);
    return block;
}

u64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

u64 gpu_clock(void) { return now() / 10; }
