/* Buffers, doorbell pages and the GPUs' page table.
 *
 * One sparse memfd backs every buffer. /dev/kfd and the render nodes are duplicates of it, so
 * ROCr's own mmap calls work untouched. A GPU reaches a buffer through a second mapping, which is
 * why it can use memory that is PROT_NONE for the host, and faults on memory that nobody mapped.
 *
 * Changes take the lock. Lookups take none: entries are published by release stores. */
#include "driver.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define FILE_SIZE (1ull << 46)
#define DOORBELL_STRIDE (1ull << 32) /* libhsakmt 5.2 needs the low 32 bits of the offset clear */
#define DOORBELL_BYTES (MAX_QUEUES * sizeof(u64))
#define ADDRESS_BITS 47
#define LEAF_SHIFT 30
#define LEAF_ENTRIES ((1u << LEAF_SHIFT) / PAGE)

struct buffer {
    u64 address, size;
    u64 offset; /* in the memfd; 0 if the bytes are not ours to free */
    u32 flags, gpu;
    u8 *host;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int backing = -1;
static bool inherited;
static u64 next_offset = (MAX_GPUS + 1) * DOORBELL_STRIDE;
static u64 vram_used[MAX_GPUS];
static u64 bytes_used;
static u64 *doorbells[MAX_GPUS];
static u32 *flush_registers[MAX_GPUS];
static u64 flushes[MAX_GPUS];

/* An entry is a host page's address, with a low bit for each GPU that has it mapped, and
 * then its flags. */
static uintptr_t *page_table[1 << (ADDRESS_BITS - LEAF_SHIFT)];

static void *map_backing(u64 offset, u64 size) {
    void *view = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, backing, offset);
    return view == MAP_FAILED ? NULL : view;
}

static void note_fork(void) { inherited = true; }

static void create_backing(void) {
    backing = memfd_create("vgpu", MFD_CLOEXEC);
    if (backing < 0 || ftruncate(backing, FILE_SIZE)) die("memfd: %s", strerror(errno));
    for (u32 gpu = 0; gpu < settings.gpus; gpu++) {
        doorbells[gpu] = map_backing(doorbell_offset(gpu, 0), DOORBELL_BYTES);
        if (!doorbells[gpu]) die("doorbell pages: %s", strerror(errno));
    }
    pthread_atfork(NULL, NULL, note_fork);
}

int memory_open(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_backing);
    return fcntl(backing, F_DUPFD_CLOEXEC, 3);
}

bool memory_owns(int fd) {
    struct stat ours, theirs;
    return backing > 0 && !fstat(backing, &ours) && !fstat(fd, &theirs) &&
           ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino;
}

bool memory_is_inherited(void) { return inherited; }

u64 doorbell_offset(u32 gpu, u32 queue_id) {
    return (gpu + 1) * DOORBELL_STRIDE + queue_id * sizeof(u64);
}

u64 *doorbell_pointer(u32 gpu, u32 queue_id) { return &doorbells[gpu][queue_id]; }

static inline uintptr_t *find_entry(u64 address) {
    if (address >> ADDRESS_BITS) return NULL;
    uintptr_t *leaf = LOAD(&page_table[address >> LEAF_SHIFT]);
    return leaf ? &leaf[address / PAGE % LEAF_ENTRIES] : NULL;
}

bool page_has(u64 address, enum page_flag flag) {
    uintptr_t *entry = find_entry(address);
    return entry && LOAD(entry) & flag;
}

u64 memory_flushes(u32 gpu) {
    pthread_mutex_lock(&lock);
    if (flush_registers[gpu] && __atomic_exchange_n(flush_registers[gpu], 0, __ATOMIC_SEQ_CST))
        flushes[gpu]++;
    u64 count = flushes[gpu];
    pthread_mutex_unlock(&lock);
    return count;
}

void *gpu_pointer(u32 gpu, u64 address) {
    uintptr_t *place = find_entry(address), entry = place ? LOAD(place) : 0;
    return BIT(entry, gpu) ? (void *)(entry - entry % PAGE + address % PAGE) : NULL;
}

void *gpu_access(u32 gpu, u64 address) {
    void *pointer = gpu_pointer(gpu, address);
    if (!pointer) raise_memory_fault(gpu, address);
    return pointer;
}

static bool transfer(u32 gpu, u64 address, u8 *host, size_t size, bool to_gpu) {
    while (size) {
        void *there = gpu_access(gpu, address);
        if (!there) return false;
        size_t step = MIN(size, PAGE - address % PAGE);
        memmove(to_gpu ? there : host, to_gpu ? host : there, step);
        address += step;
        host += step;
        size -= step;
    }
    return true;
}

bool gpu_read(u32 gpu, u64 address, void *to, size_t size) {
    return transfer(gpu, address, to, size, false);
}

bool gpu_write(u32 gpu, u64 address, const void *from, size_t size) {
    return transfer(gpu, address, (void *)from, size, true);
}

static void set_pages(const struct buffer *buffer, u32 gpu_mask, bool present) {
    u32 flags = buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM ? PAGE_ON_DEVICE : 0;
    for (u64 at = 0; at < buffer->size; at += PAGE) {
        u64 address = buffer->address + at;
        uintptr_t **leaf = &page_table[address >> LEAF_SHIFT];
        if (!*leaf && !present) continue;
        if (!*leaf) STORE(leaf, zeroed(LEAF_ENTRIES * sizeof **leaf));
        uintptr_t *entry = &(*leaf)[address / PAGE % LEAF_ENTRIES];
        uintptr_t page = (uintptr_t)buffer->host + at;
        bool same_page = *entry - *entry % PAGE == page;
        if (present)
            STORE(entry, (same_page ? *entry : page) | flags | gpu_mask);
        else if (same_page)
            STORE(entry, *entry & ~(uintptr_t)gpu_mask);
    }
}

static int place(struct buffer *buffer, struct kfd_ioctl_alloc_memory_of_gpu_args *args) {
    bool vram = buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM;
    if (vram && buffer->size > VRAM_SIZE - vram_used[buffer->gpu]) return ENOMEM;
    if (bytes_used + buffer->size > LOAD(&limits.bytes)) return ENOMEM;
    if (buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR) {
        buffer->host = (u8 *)args->mmap_offset;
    } else if (buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_DOORBELL) {
        buffer->host = (u8 *)doorbells[buffer->gpu];
    } else {
        if (buffer->size > FILE_SIZE - next_offset) return ENOMEM;
        buffer->host = map_backing(next_offset, buffer->size);
        if (!buffer->host) return ENOMEM;
        args->mmap_offset = buffer->offset = next_offset;
        next_offset += buffer->size;
    }
    if (vram) vram_used[buffer->gpu] += buffer->size;
    bytes_used += buffer->size;
    if (buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_MMIO_REMAP)
        flush_registers[buffer->gpu] = (u32 *)buffer->host;
    return 0;
}

int memory_allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *args) {
    u32 gpu = args->gpu_id - FIRST_GPU_ID;
    if (gpu >= settings.gpus || !args->size) return EINVAL;
    struct buffer *buffer = zeroed(sizeof *buffer);
    *buffer = (struct buffer){.address = args->va_addr,
                              .size = (args->size + PAGE - 1) / PAGE * PAGE,
                              .flags = args->flags,
                              .gpu = gpu};
    pthread_mutex_lock(&lock);
    int error = place(buffer, args);
    pthread_mutex_unlock(&lock);
    if (error)
        free(buffer);
    else
        args->handle = (u64)buffer;
    return error;
}

int memory_free(u64 handle) {
    struct buffer *buffer = (struct buffer *)handle;
    pthread_mutex_lock(&lock);
    set_pages(buffer, PAGE - 1, false); /* every GPU and every flag */
    bytes_used -= buffer->size;
    if ((u8 *)flush_registers[buffer->gpu] == buffer->host) flush_registers[buffer->gpu] = NULL;
    if (buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM) vram_used[buffer->gpu] -= buffer->size;
    pthread_mutex_unlock(&lock);
    if (buffer->offset) {
        munmap(buffer->host, buffer->size);
        fallocate(backing, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, buffer->offset,
                  buffer->size);
    }
    free(buffer);
    return 0;
}

int memory_map(u64 handle, const u32 *gpu_ids, u32 count, bool present) {
    u32 gpu_mask = 0;
    for (u32 i = 0; i < count; i++) {
        u32 gpu = gpu_ids[i] - FIRST_GPU_ID;
        if (gpu >= settings.gpus) return EINVAL;
        gpu_mask |= 1 << gpu;
    }
    pthread_mutex_lock(&lock);
    set_pages((struct buffer *)handle, gpu_mask, present);
    pthread_mutex_unlock(&lock);
    return 0;
}

void *memory_host_view(u64 handle) { return ((struct buffer *)handle)->host; }

u64 memory_available(u32 gpu) {
    pthread_mutex_lock(&lock);
    u64 available = VRAM_SIZE - vram_used[gpu];
    pthread_mutex_unlock(&lock);
    return available;
}
