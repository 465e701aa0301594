/* How many of a ring's packets a GPU is given at a time. The rest can still be recalled.
 *
 * It must have enough not to run dry while the thread that feeds it is away. So it gets a few, and
 * as many more as it has lately completed. That needs no guess at how long a kernel will take. */
#pragma once
#include <stdint.h>

#define HS_LEAST_WINDOW 16
#define HS_WINDOW_PERIOD_NS 20000000

typedef struct {
    uint64_t began_at;        /* this period */
    uint64_t earlier, latest; /* what had completed when the last period began, and this one */
} hs_window;

/* The ring was idle, so its new work may be nothing like the old. */
static inline void hs_window_restart(hs_window *window, uint64_t completed) {
    window->earlier = window->latest = completed;
}

static inline uint64_t hs_window_size(hs_window *window, uint64_t completed, uint64_t now) {
    uint64_t age = now - window->began_at;
    if (age > HS_WINDOW_PERIOD_NS) {
        uint64_t earlier = age > 2 * HS_WINDOW_PERIOD_NS ? completed : window->latest;
        *window = (hs_window){now, earlier, completed};
    }
    return HS_LEAST_WINDOW + completed - window->earlier;
}
