/* Each allocation is a mapping of its own, so that a use after it is freed faults. */
#include "fake.h"
#include <search.h>
#include <sys/mman.h>

enum { POINTER_ATTRIBUTE_MEMORY_TYPE = 2, MOST_SOILED = 16 << 10 };

enum { LOCATION_DEVICE = 1, READ_WRITE = 3 };

typedef struct {
    int type, id;
} location;

typedef struct {
    int device;
    int access[MOST_DEVICES];
} pool;

typedef struct {
    uint64_t start;
    size_t size;
    memory_type type;
    int device;
    const pool *pool; /* or NULL */
} range;

static void *ranges;
static size_t device_bytes;

/* Ranges that overlap are equal. */
static int compare(const void *left, const void *right) {
    const range *a = left, *b = right;
    return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

static range *range_at(uint64_t address) {
    range **found = tfind(&(range){.start = address, .size = 1}, &ranges, compare);
    return found ? *found : NULL;
}

static void add_range(uint64_t start, size_t size, memory_type type) {
    range *added = allocate(sizeof *added);
    *added = (range){start, size, type, current_device(), NULL};
    if (!tsearch(added, &ranges, compare)) abort();
}

void lend_range(uint64_t start, size_t size) { add_range(start, size, DEVICE); }

void forget_range(uint64_t start) {
    range *found = range_at(start);
    tdelete(found, &ranges, compare);
    free(found);
}

int classify(uint64_t address, size_t size, memory_type *type) {
    const range *found = range_at(address);
    *type = found ? found->type : PAGEABLE;
    return found && size > found->start + found->size - address ? INVALID_VALUE : 0;
}

int owner_of(uint64_t address) {
    const range *found = range_at(address);
    return found && found->type == DEVICE ? found->device : -1;
}

bool current_device_reaches(uint64_t address) {
    int owner = owner_of(address), device = current_device();
    if (owner < 0 || owner == device) return true;
    const pool *pool = range_at(address)->pool;
    return pool && pool->access[device] == READ_WRITE;
}

static int map(uint64_t *address, size_t size, memory_type type) {
    if (!size) return INVALID_VALUE;
    if (size > TOTAL_MEMORY - (type == DEVICE ? device_bytes : 0)) return OUT_OF_MEMORY;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) return OUT_OF_MEMORY;
    memset(memory, 0xa5, size < MOST_SOILED ? size : MOST_SOILED); /* no driver promises zeros */
    if (type == DEVICE) device_bytes += size;
    add_range(*address = (uint64_t)memory, size, type);
    return 0;
}

static int unmap(uint64_t address, memory_type type) {
    const range *found = range_at(address);
    if (!found || found->start != address || found->type != type) return INVALID_VALUE;
    if (type == DEVICE) device_bytes -= found->size;
    munmap((void *)address, found->size);
    forget_range(address);
    return 0;
}

API cuMemAlloc_v2(uint64_t *address, size_t size) {
    CALL(CURRENT);
    return map(address, size, DEVICE);
}

API cuMemFree_v2(uint64_t address) {
    CALL(CURRENT);
    TRY(wait_for_device());
    return unmap(address, DEVICE);
}

API cuMemHostAlloc(uint64_t *address, size_t size, unsigned flags) {
    CALL(CURRENT);
    (void)flags;
    return map(address, size, HOST);
}

API cuMemFreeHost(uint64_t address) {
    CALL(CURRENT);
    TRY(wait_for_device());
    return unmap(address, HOST);
}

/* A pool keeps nothing, but for who may reach its allocations. */
API cuMemPoolCreate(pool **made, const int *properties) {
    CALL(CURRENT);
    int device = properties[3];
    if (properties[2] != LOCATION_DEVICE || !is_device(device)) return INVALID_VALUE;
    *made = allocate(sizeof **made);
    (*made)->device = device;
    (*made)->access[device] = READ_WRITE;
    return 0;
}

API cuMemPoolGetAccess(int *flags, const pool *pool, const location *where) {
    CALL(SOUND);
    if (where->type != LOCATION_DEVICE || !is_device(where->id)) return INVALID_VALUE;
    *flags = pool->access[where->id];
    return 0;
}

/* CUmemAccessDesc */
typedef struct {
    location where;
    int flags;
} grant;

API cuMemPoolSetAccess(pool *pool, const grant *grants, size_t count) {
    CALL(SOUND);
    for (const grant *each = grants; each < grants + count; each++) {
        if (each->where.type != LOCATION_DEVICE) return INVALID_VALUE;
        if (!are_peers(each->where.id, pool->device)) return INVALID_DEVICE;
        pool->access[each->where.id] = each->flags;
    }
    return 0;
}

API cuMemPoolDestroy(void *pool) {
    CALL(SOUND);
    free(pool);
    return 0;
}

API cuMemAllocFromPoolAsync(uint64_t *address, size_t size, const pool *pool, stream *handle) {
    CALL(CURRENT);
    (void)handle;
    if (!pool) return INVALID_VALUE;
    TRY(map(address, size, DEVICE));
    range *made = range_at(*address);
    made->device = pool->device, made->pool = pool;
    return 0;
}

/* The caller waits for the stream, where the real driver would queue the free. */
API cuMemFreeAsync(uint64_t address, stream *handle) {
    CALL(CURRENT);
    TRY(wait_for_stream(handle));
    return unmap(address, DEVICE);
}

API cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
    CALL(SOUND);
    if (attribute != POINTER_ATTRIBUTE_MEMORY_TYPE) return NOT_SUPPORTED;
    const range *found = range_at(address);
    if (!found) return INVALID_VALUE;
    *(unsigned *)value = found->type;
    return 0;
}
