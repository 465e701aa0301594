/* What every part of the virtual GPU shares: settings, clocks, memory and interrupts. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;

#define MAX_GPUS 8
#define PAGE 4096u
#define LDS_BASE (1ull << 48)
#define SCRATCH_BASE (2ull << 48)
#define MICROSECOND 1000ull
#define MILLISECOND 1000000ull
#define SECOND 1000000000ull

#define BITS(value, low, count) (((value) >> (low)) & ((1ull << (count)) - 1))
#define BIT(value, index) ((bool)(((value) >> (index)) & 1))
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LOAD(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define STORE(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)

/* How a packet or an instruction ended. Anything but OK ends its queue. */
enum outcome {
    OK,
    STOPPED,      /* the queue is being destroyed */
    MEMORY_FAULT, /* already reported by whoever met it */
    TRAPPED,
    BAD_APERTURE,
    BAD_INSTRUCTION,
    BAD_DIMENSIONS,
    BAD_GROUP_SEGMENT,
    BAD_CODE,
    BAD_PACKET,
    BAD_GROUP_SIZE,
    BAD_VENDOR_PACKET,
    OUTCOME_COUNT
};

/* support.c */
struct settings {
    const char *sysfs, *record;
    u32 gpus, kfd_minor;
    bool gfx942, retire_only, hdp_flush, drop_interrupts, trace;
};
extern struct settings settings;

void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
void die(const char *format, ...) __attribute__((format(printf, 1, 2), noreturn));
#define TRACE(...) (settings.trace ? say(__VA_ARGS__) : (void)0)
void *zeroed(size_t size);
u64 now(void);       /* monotonic nanoseconds */
u64 gpu_clock(void); /* 100 MHz */

/* memory.c. A GPU is named by its index, from 0. */
void *gpu_pointer(u32 gpu, u64 address); /* NULL if unmapped; good to the end of the page */
void *gpu_access(u32 gpu, u64 address);  /* the same, but reports the fault */
bool gpu_read(u32 gpu, u64 address, void *to, size_t size);
bool gpu_write(u32 gpu, u64 address, const void *from, size_t size);

/* events.c */
void raise_interrupt(u32 hint);
void interrupt_for_firmware(u32 hint); /* which is never dropped */
void raise_memory_fault(u32 gpu, u64 address);

/* idle.c */
u64 idle_pause(u64 idle_for); /* how long to sleep after so many nanoseconds of nothing to do */
