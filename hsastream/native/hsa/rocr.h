/* The parts of ROCr's binary interface that the C code reads. A test compares them with ROCr's
 * headers. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

enum {
    ROCR_STATUS_SUCCESS = 0,
    ROCR_STATUS_ERROR = 0x1000,
    ROCR_STATUS_ERROR_MEMORY_FAULT = 43,
    ROCR_AMD_GPU_MEMORY_FAULT_EVENT = 0,
    ROCR_AMD_GPU_HW_EXCEPTION_EVENT = 1,
    ROCR_AMD_MEMORY_FAULT_PAGE_NOT_PRESENT = 1,
    ROCR_AMD_MEMORY_FAULT_READ_ONLY = 2,
    ROCR_AMD_MEMORY_FAULT_NX = 4,
    ROCR_AMD_MEMORY_FAULT_IMPRECISE = 32,
};

/* The start of amd_signal_t, whose address is the signal's handle. */
typedef struct {
    int64_t kind;
    _Atomic int64_t value;
    uint64_t event_mailbox_ptr;
    uint32_t event_id;
} rocr_signal;

/* The start of amd_queue_t. */
typedef struct {
    uint32_t type, features;
    void *base_address;
    uint64_t doorbell_signal;
    uint32_t size, unused_1[7];
    _Atomic uint64_t write_dispatch_id;
    uint32_t group_segment_aperture_base_hi, private_segment_aperture_base_hi, unused_2[14];
    _Atomic uint64_t read_dispatch_id;
} rocr_queue;

/* hsa_barrier_and_packet_t */
typedef struct {
    uint16_t header, unused_1[3];
    uint64_t dep_signal[5], unused_2, completion_signal;
} rocr_barrier;

/* The start of hsa_amd_pointer_info_t. ROCr fills no more than `size` bytes. */
typedef struct {
    uint32_t size, type;
    uint64_t unused[4], agent_owner;
} rocr_pointer_info;

/* hsa_amd_event_t for a memory fault. A hardware exception has its agent in the same place. */
typedef struct {
    int event_type;
    uint64_t agent, virtual_address;
    uint32_t fault_reason_mask;
} rocr_event;

static inline _Atomic int64_t *rocr_value(uint64_t signal) {
    return &((rocr_signal *)signal)->value;
}
