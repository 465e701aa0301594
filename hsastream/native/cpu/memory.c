/* Memory and code, which need no open device. */
#include "api.h"
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>

/* Address space on each side of a mapping, so that an overrun faults before it reaches the
 * interpreter's memory. It is wide because other threads start well past the end at once. */
#define GUARD_SIZE ((uint64_t)16 << 20)

void *hs_cpu_allocate(uint64_t size) {
    char *start = mmap(NULL, size + 2 * GUARD_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    char *address = start + GUARD_SIZE;
    if (mprotect(address, size, PROT_READ | PROT_WRITE)) {
        hs_cpu_free((uint64_t)address, size);
        return NULL;
    }
    if (size >= 4 << 20) madvise(address, size, MADV_HUGEPAGE);
    return address;
}

void hs_cpu_free(uint64_t address, uint64_t size) {
    munmap((void *)(address - GUARD_SIZE), size + 2 * GUARD_SIZE);
}

void *hs_cpu_load(const char *path, char *error, uint64_t error_size) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) snprintf(error, error_size, "%s", dlerror());
    return library;
}

void *hs_cpu_symbol(void *library, const char *name) { return dlsym(library, name); }

void hs_cpu_unload(void *library) { dlclose(library); }
