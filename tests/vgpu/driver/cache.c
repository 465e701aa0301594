/* The bytes of device memory on which a GPU's L2 and the memory itself could disagree.
 *
 * A kernel's write is unreleased, and a copy engine's is unacquired, until a fence of system scope
 * on any of the GPU's queues. Marks are by the byte, since unrelated buffers share pages.
 *
 * Any thread may call these. Each set has a lock, and grows as needed. */
#include "driver.h"

#define BUCKETS 4096

struct page {
    struct page *in_bucket, *in_set;
    u64 number;
    u64 bytes[PAGE / 64];
};

static struct set {
    pthread_mutex_t lock;
    struct page *pages, *buckets[BUCKETS];
    u64 clearings;
} sets[MAX_GPUS][MARK_COUNT]; /* glibc's mutexes start as zeros */

static struct page *find(struct set *set, u64 number, bool create) {
    struct page **bucket = &set->buckets[number % BUCKETS], *page = *bucket;
    while (page && page->number != number)
        page = page->in_bucket;
    if (page || !create) return page;
    page = zeroed(sizeof *page);
    *page = (struct page){.in_bucket = *bucket, .in_set = set->pages, .number = number};
    STORE(&set->pages, page);
    return *bucket = page;
}

/* Returns whether any of the bytes was marked before. */
static bool visit(struct set *set, u64 address, u64 size, bool mark) {
    bool marked = false;
    pthread_mutex_lock(&set->lock);
    for (u64 step; size; address += step, size -= step) {
        step = MIN(size, 64 - address % 64);
        struct page *page = find(set, address / PAGE, mark);
        if (!page) continue;
        u64 *word = &page->bytes[address % PAGE / 64];
        u64 bits = UINT64_MAX >> (64 - step) << address % 64;
        marked |= *word & bits;
        if (mark) *word |= bits;
    }
    pthread_mutex_unlock(&set->lock);
    return marked;
}

static void clear(struct set *set) {
    pthread_mutex_lock(&set->lock);
    for (struct page *page; (page = set->pages); free(page)) {
        set->buckets[page->number % BUCKETS] = NULL;
        STORE(&set->pages, page->in_set);
    }
    STORE(&set->clearings, set->clearings + 1);
    pthread_mutex_unlock(&set->lock);
}

void cache_mark(u32 gpu, enum mark mark, u64 address, u64 size) {
    visit(&sets[gpu][mark], address, size, true);
}

bool cache_holds(u32 gpu, enum mark mark, u64 address, u64 size) {
    struct set *set = &sets[gpu][mark];
    return LOAD(&set->pages) && visit(set, address, size, false);
}

void cache_release(u32 gpu) { clear(&sets[gpu][UNRELEASED]); }

void cache_acquire(u32 gpu) { clear(&sets[gpu][UNACQUIRED]); }

u64 cache_acquires(u32 gpu) { return LOAD(&sets[gpu][UNACQUIRED].clearings); }
