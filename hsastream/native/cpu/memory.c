/* Memory and code, which need no open device. */
#include "api.h"
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>

void *hs_cpu_allocate(uint64_t size) {
    void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) return NULL;
    if (size >= 4 << 20) madvise(address, size, MADV_HUGEPAGE);
    return address;
}

void hs_cpu_free(uint64_t address, uint64_t size) { munmap((void *)address, size); }

void *hs_cpu_load(const char *path, char *error, uint64_t error_size) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) snprintf(error, error_size, "%s", dlerror());
    return library;
}

void *hs_cpu_symbol(void *library, const char *name) { return dlsym(library, name); }

void hs_cpu_unload(void *library) { dlclose(library); }
