/* The calls that we make to the kernel's driver ourselves. A test compares them with Linux's
 * header, which needs libdrm's. */
#pragma once
#include <stdint.h>
#include <sys/ioctl.h>

#define KFD_PATH "/dev/kfd"
#define KFD_CREATE_EVENT _IOWR('K', 0x08, kfd_create)
#define KFD_SET_EVENT _IOW('K', 0x0A, kfd_set)
#define KFD_WAIT_EVENTS _IOWR('K', 0x0C, kfd_wait)
#define KFD_FOR_EVER UINT32_MAX
#define KFD_FIRST_AGE 1 /* of an event that was never set; 0 would ask for no tracking */

enum { KFD_EVENT_HW_EXCEPTION = 3, KFD_EVENT_MEMORY = 8 };

typedef struct {
    uint64_t unused_1;
    uint32_t unused_2, event_type, auto_reset, unused_3, event_id, unused_4;
} kfd_create;

typedef struct {
    uint32_t event_id, unused;
} kfd_set;

typedef struct {
    uint32_t NotPresent, ReadOnly, NoExecute, imprecise;
} kfd_failure;

typedef struct {
    kfd_failure failure;
    uint64_t va;
    uint32_t gpu_id, unused;
} kfd_memory_fault;

typedef struct {
    uint32_t unused[3], gpu_id;
} kfd_reset;

typedef struct {
    union {
        uint64_t last_event_age; /* drivers before 1.14 neither read nor write it */
        kfd_memory_fault memory;
        kfd_reset reset;
    };
    uint64_t unused_1;
    uint32_t event_id, unused_2;
} kfd_event;

typedef struct {
    kfd_event *events_ptr;
    uint32_t num_events, wait_for_all, timeout, wait_result;
} kfd_wait;
