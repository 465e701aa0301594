/* An event is the point where it was last recorded. Recording it again moves no earlier wait. */
#include "fake.h"

enum { DISABLE_TIMING = 2 };

typedef struct {
    point *point;
    bool timed;
} event;

API cuEventCreate(event **made, unsigned flags) {
    CALL(CURRENT);
    *made = allocate(sizeof **made);
    (*made)->timed = !(flags & DISABLE_TIMING);
    return 0;
}

API cuEventDestroy_v2(event *event) {
    CALL(SOUND);
    drop_point(event->point);
    free(event);
    return 0;
}

API cuEventRecord(event *event, stream *handle) {
    CALL(CURRENT);
    return mark_point(handle, &event->point);
}

API cuStreamWaitEvent(stream *handle, event *event, unsigned flags) {
    CALL(CURRENT);
    return flags ? NOT_SUPPORTED : follow_point(handle, event->point);
}

API cuEventQuery(event *event) {
    CALL(SOUND);
    return !event->point || event->point->reached_at ? 0 : NOT_READY;
}

API cuEventSynchronize(event *event) {
    CALL(SOUND);
    return event->point ? wait_for_point(event->point) : 0;
}

API cuEventElapsedTime(float *milliseconds, event *start, event *end) {
    CALL(SOUND);
    if (!start->timed || !end->timed || !start->point || !end->point) return INVALID_HANDLE;
    if (!start->point->reached_at || !end->point->reached_at) return NOT_READY;
    *milliseconds = (int64_t)(end->point->reached_at - start->point->reached_at) * 1e-6;
    return 0;
}
