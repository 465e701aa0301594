/* The two calls that we make to the kernel's driver ourselves. A test compares them with Linux's
 * header, which needs libdrm's. */
#pragma once
#include <stdint.h>
#include <sys/ioctl.h>

#define KFD_SET_EVENT _IOW('K', 0x0A, kfd_set)
#define KFD_WAIT_EVENTS _IOWR('K', 0x0C, kfd_wait)
#define KFD_FOR_EVER UINT32_MAX

typedef struct {
    uint32_t event_id, unused;
} kfd_set;

/* Zeros in the rest ask for no tracking of the event's age, which older drivers lack. */
typedef struct {
    uint64_t unused_1[5];
    uint32_t event_id, unused_2;
} kfd_event;

typedef struct {
    kfd_event *events_ptr;
    uint32_t num_events, wait_for_all, timeout, wait_result;
} kfd_wait;
