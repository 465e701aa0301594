/* Failures and shortages on request. control.py calls the exports, and any thread may. */
#include "driver.h"

static i64 calls_until_failure;
static int failure;
static const char *failed_call;

struct limits limits = {MAX_QUEUES, UINT64_MAX};

EXPORT void vgpu_fail_call(i64 nth, int error) {
    STORE(&failed_call, NULL);
    STORE(&failure, error);
    STORE(&calls_until_failure, nth);
}

EXPORT const char *vgpu_failed_call(void) { return LOAD(&failed_call); }

EXPORT void vgpu_limit(u64 queues, u64 bytes) {
    STORE(&limits.queues, queues);
    STORE(&limits.bytes, bytes);
}

int planned_failure(const char *call) {
    if (LOAD(&calls_until_failure) <= 0 ||
        __atomic_sub_fetch(&calls_until_failure, 1, __ATOMIC_SEQ_CST))
        return 0;
    TRACE("%s fails as planned", call);
    STORE(&failed_call, call);
    return LOAD(&failure);
}
