/* What the wire protocols need besides Python: ordered accesses, and a poller for LLVM libc's
 * ports, which have no way to wake the host.
 *
 * Any thread may call a poller; its lock orders the calls, and is held while it reads the ring or
 * writes to the wake descriptor. It watches one launch, and a new one takes that one's place. */
#include "device.h"
#include <errno.h>
#include <stdlib.h>

#define FIRST_PAUSE_NS 10000
#define LAST_PAUSE_NS 2000000

struct hs_hsa_poller {
    uint64_t host_flags, device_flags;
    uint32_t ports;
    pthread_t thread;
    _Atomic uint32_t changes; /* the futex: raised after each change under the lock */

    pthread_mutex_t lock;
    hs_ring *ring; /* NULL while there is nothing to watch */
    uint64_t position;
    bool stopping;
};

uint64_t hs_hsa_take_word(uint64_t address) {
    _Atomic uint64_t *word = (_Atomic uint64_t *)address;
    return atomic_load(word) ? atomic_exchange(word, 0) : 0;
}

void hs_hsa_release_flag(uint64_t address, uint32_t value) {
    atomic_store_explicit((_Atomic uint32_t *)address, value, memory_order_release);
}

uint32_t hs_hsa_next_port(uint64_t host_flags, uint64_t device_flags, uint32_t first,
                          uint32_t ports) {
    _Atomic uint32_t *host = (_Atomic uint32_t *)host_flags;
    _Atomic uint32_t *device = (_Atomic uint32_t *)device_flags;
    while (first < ports && atomic_load_explicit(&device[first], memory_order_acquire) ==
                                atomic_load_explicit(&host[first], memory_order_relaxed))
        first++;
    return first;
}

static void look(hs_hsa_poller *poller) {
    uint32_t ports = poller->ports;
    bool over = hs_ring_completed(poller->ring) >= poller->position;
    bool asked = hs_hsa_next_port(poller->host_flags, poller->device_flags, 0, ports) < ports;
    if (asked) eventfd_write(poller->ring->wake_fd, 1);
    if (asked || over) poller->ring = NULL;
}

static void *run_poller(void *argument) {
    hs_hsa_poller *poller = argument;
    pthread_setname_np(pthread_self(), "hs-hsa-ports");
    struct timespec pause = {.tv_nsec = FIRST_PAUSE_NS};
    for (;;) {
        uint32_t changes = atomic_load(&poller->changes);
        pthread_mutex_lock(&poller->lock);
        if (poller->ring) look(poller);
        bool watching = poller->ring, stopping = poller->stopping;
        pthread_mutex_unlock(&poller->lock);
        if (stopping) return NULL;
        hs_futex_wait(&poller->changes, changes, watching ? &pause : NULL);
        if (!watching)
            pause.tv_nsec = FIRST_PAUSE_NS;
        else if (pause.tv_nsec < LAST_PAUSE_NS)
            pause.tv_nsec += pause.tv_nsec / 2;
    }
}

static void change(hs_hsa_poller *poller, uint64_t ring, uint64_t position, bool stopping) {
    pthread_mutex_lock(&poller->lock);
    poller->ring = (hs_ring *)ring;
    poller->position = position;
    poller->stopping = stopping;
    pthread_mutex_unlock(&poller->lock);
    atomic_fetch_add(&poller->changes, 1);
    hs_futex_wake(&poller->changes, 1);
}

hs_hsa_poller *hs_hsa_poller_create(uint64_t host_flags, uint64_t device_flags, uint32_t ports) {
    hs_hsa_poller *poller = malloc(sizeof *poller);
    if (!poller) return NULL;
    *poller =
        (hs_hsa_poller){.host_flags = host_flags, .device_flags = device_flags, .ports = ports};
    pthread_mutex_init(&poller->lock, NULL);
    int error = hs_start_thread(&poller->thread, run_poller, poller);
    if (!error) return poller;
    free(poller);
    errno = error;
    return NULL;
}

void hs_hsa_poller_watch(hs_hsa_poller *poller, uint64_t ring, uint64_t position) {
    change(poller, ring, position, false);
}

void hs_hsa_poller_destroy(hs_hsa_poller *poller) {
    change(poller, 0, 0, true);
    pthread_join(poller->thread, NULL);
    pthread_mutex_destroy(&poller->lock);
    free(poller);
}
