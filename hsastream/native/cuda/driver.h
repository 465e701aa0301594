/* The values of cuda.h that the thread uses, with HS_ for their CU_ or CUDA_. */
#pragma once

#define HS_LAUNCH_PARAM_BUFFER_POINTER ((void *)1)
#define HS_LAUNCH_PARAM_BUFFER_SIZE ((void *)2)

enum {
    HS_ERROR_NOT_READY = 600,
    HS_ERROR_STREAM_CAPTURE_IMPLICIT = 906,
    HS_EVENT_DEFAULT = 0,
    HS_EVENT_DISABLE_TIMING = 2,
    HS_EVENT_WAIT_DEFAULT = 0,
    HS_MEMORYTYPE_HOST = 1,
    HS_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    HS_STREAM_CAPTURE_MODE_RELAXED = 2,
    HS_STREAM_WAIT_VALUE_GEQ = 0,
    HS_STREAM_WRITE_VALUE_DEFAULT = 0, /* after a system-wide fence */
};
