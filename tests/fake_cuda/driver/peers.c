/* The link between every two devices, which a test can take away, spoil or hold. */
#include "fake.h"

typedef enum { WORKING, ABSENT, DROPPING, HELD } link_state; /* as control.Link */

static link_state state;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static uint64_t bytes_begun;

bool are_peers(int device, int other) {
    return state != ABSENT && is_device(device) && is_device(other) && device != other;
}

bool cross_link(size_t size) {
    bytes_begun += size;
    while (state == HELD)
        pthread_cond_wait(&changed, &lock);
    return state == WORKING;
}

API cuDeviceCanAccessPeer(int *can, int device, int other) {
    CALL(ALWAYS);
    *can = are_peers(device, other);
    return is_device(device) && is_device(other) ? 0 : INVALID_DEVICE;
}

/* For tests. */
API fake_link(link_state wanted) {
    pthread_mutex_lock(&lock);
    state = wanted;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return 0;
}

/* For tests. */
API fake_peer_bytes(uint64_t *bytes) {
    pthread_mutex_lock(&lock);
    *bytes = bytes_begun;
    pthread_mutex_unlock(&lock);
    return 0;
}
