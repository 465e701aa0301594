/* Memory and code, which need no open device. */
#include "api.h"
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>

uint64_t hs_cpu_allocate(uint64_t size, uint64_t guard) {
    char *start = mmap(NULL, size + 2 * guard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return 0;
    char *address = start + guard;
    if (mprotect(address, size, PROT_READ | PROT_WRITE)) {
        hs_cpu_free((uint64_t)address, size, guard);
        return 0;
    }
    if (size >= 4 << 20) madvise(address, size, MADV_HUGEPAGE);
    return (uint64_t)address;
}

void hs_cpu_free(uint64_t address, uint64_t size, uint64_t guard) {
    munmap((void *)(address - guard), size + 2 * guard);
}

void *hs_cpu_load(const char *path, char *error, uint64_t error_size) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) snprintf(error, error_size, "%s", dlerror());
    return library;
}

void *hs_cpu_symbol(void *library, const char *name) { return dlsym(library, name); }

void hs_cpu_unload(void *library) { dlclose(library); }
