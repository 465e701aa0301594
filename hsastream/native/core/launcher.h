/* Gives one dispatch to a vendor's driver, on the calling thread. It serves the direct call. */
#pragma once
#include "packet.h"

typedef struct hs_launcher {
    /* Any thread may call it, without the GIL. It returns the driver's status, which is 0 for
     * success. The packet's grid counts groups, and its `kernarg` points to its arguments. */
    int (*launch)(const struct hs_launcher *self, const hs_packet *packet, void *stream);
} hs_launcher;
