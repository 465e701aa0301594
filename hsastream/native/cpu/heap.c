/* The blocks that checked kernels have from malloc or new. They outlast launches, so any queue's
 * thread may come here. */
#include "detector.h"
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *blocks; /* a tree of hs_range, each of which lies just before its memory */

static int compare(const void *first, const void *second) {
    const hs_range *a = first, *b = second;
    return a->start + a->size < b->start ? -1 : b->start + b->size < a->start;
}

void *hs_heap_allocate(uint64_t size) {
    hs_range *block = size < PTRDIFF_MAX / 2 ? malloc(sizeof *block + size) : NULL;
    if (!block) return NULL;
    *block = (hs_range){(uintptr_t)(block + 1), size};
    pthread_mutex_lock(&lock);
    bool listed = tsearch(block, &blocks, compare);
    pthread_mutex_unlock(&lock);
    if (listed) return block + 1;
    free(block);
    return NULL;
}

static hs_range *block_at(uintptr_t address) {
    hs_range **found = tfind(&(hs_range){address, 0}, &blocks, compare);
    return found ? *found : NULL;
}

bool hs_heap_release(void *address) {
    pthread_mutex_lock(&lock);
    hs_range *block = block_at((uintptr_t)address);
    bool known = block && block + 1 == address;
    if (known) tdelete(block, &blocks, compare);
    pthread_mutex_unlock(&lock);
    if (known) free(block);
    return known;
}

bool hs_heap_holds(uintptr_t address, uint64_t size) {
    pthread_mutex_lock(&lock);
    const hs_range *block = block_at(address);
    bool held = block && hs_within(*block, address, size);
    pthread_mutex_unlock(&lock);
    return held;
}
