/* A cubin here is an ELF file for EM_CUDA, of one of two kinds. With sections, it is a library from
 * the cpu backend's compiler. Without, it is a header and then PTX, whose kernels kernels.c has. */
#include "fake.h"
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define RPC_VARIABLE "hs_rpc$" /* as in backends/cuda/rpc.py, which also adds the link */
enum { LINK_BYTES = 16, JIT_ERROR_LOG_BUFFER = 5, JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6 };
enum { MAX_THREADS, SHARED_SIZE, LOCAL_SIZE = 3, NUM_REGS, MAX_DYNAMIC = 8 };
enum { NEEDS_CLUSTER = 10, CLUSTER_WIDTH, CLUSTER_HEIGHT, CLUSTER_DEPTH, LARGE_CLUSTERS };

typedef struct {
    void *library;
    uint64_t start, size;
    function *functions;
    unsigned count;
} module;

typedef struct {
    char *log, *cubin;
    size_t log_size, size;
} linker;

bool parameter_of(const function *function, size_t index, size_t *offset, size_t *size) {
    const hs_cpu_kernel *kernel = function->kernel;
    if (index >= kernel->parameter_count + (kernel->rpc != 0)) return false;
    bool is_link = index == kernel->parameter_count;
    *offset = is_link ? (kernel->kernarg_size + 7) & ~7u : kernel->parameters[index].offset;
    *size = is_link ? LINK_BYTES : kernel->parameters[index].size;
    return true;
}

size_t argument_bytes(const function *function) {
    size_t offset = 0, size = 0;
    for (size_t index = 0; parameter_of(function, index, &offset, &size); index++) {
    }
    return offset + size;
}

/* Moves to the name of the next kernel, and gives its length; 0 at the end. */
static size_t next_entry(const char **ptx) {
    const char *found = strstr(*ptx, ".entry ");
    return found ? strcspn(*ptx = found + strlen(".entry "), "( \n") : 0;
}

API cuLinkCreate_v2(unsigned count, const int *options, void **values, linker **made) {
    CALL(CURRENT);
    linker *self = *made = allocate(sizeof *self);
    for (unsigned i = 0; i < count; i++) {
        if (options[i] == JIT_ERROR_LOG_BUFFER) self->log = values[i];
        if (options[i] == JIT_ERROR_LOG_BUFFER_SIZE_BYTES) self->log_size = (size_t)values[i];
    }
    return 0;
}

API cuLinkAddData_v2(linker *self, int kind, const char *ptx, size_t size, const char *name,
                     unsigned count, const int *options, void **values) {
    CALL(CURRENT);
    (void)kind, (void)name, (void)count, (void)options, (void)values;
    if (self->cubin) return NOT_SUPPORTED;
    const char *at = ptx;
    for (size_t length; (length = next_entry(&at));) {
        if (own_kernel(at, length)) continue;
        snprintf(self->log, self->log_size, "the fake's kernels.c has no %.*s", (int)length, at);
        return INVALID_PTX;
    }
    Elf64_Ehdr header = {.e_ident = {0x7f, 'E', 'L', 'F', ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
                         .e_type = ET_EXEC,
                         .e_machine = EM_CUDA,
                         .e_version = EV_CURRENT,
                         .e_ehsize = sizeof header,
                         .e_shentsize = sizeof(Elf64_Shdr)};
    self->cubin = allocate(self->size = sizeof header + size);
    memcpy(mempcpy(self->cubin, &header, sizeof header), ptx, size);
    return 0;
}

API cuLinkComplete(linker *self, void **cubin, size_t *size) {
    CALL(CURRENT);
    *cubin = self->cubin, *size = self->size;
    return self->cubin ? 0 : INVALID_VALUE;
}

API cuLinkDestroy(linker *self) {
    CALL(ALWAYS);
    free(self->cubin);
    free(self);
    return 0;
}

static void add_function(module *self, const hs_cpu_kernel *kernel) {
    if (!(self->functions = realloc(self->functions, (self->count + 1) * sizeof(function))))
        abort();
    int unasked = (48 << 10) - (int)kernel->shared_size;
    self->functions[self->count++] = (function){kernel, unasked < 0 ? 0 : unasked};
}

/* The loader shares libraries by name, so each load spells its number in the path's separators. */
static void *open_descriptor(int descriptor) {
    static uint32_t loads;
    char path[128], *end = stpcpy(path, "/proc/self/fd/");
    for (uint32_t bits = ++loads; bits; bits >>= 1)
        end = stpcpy(end, bits & 1 ? "./" : "//");
    sprintf(end, "%d", descriptor);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static int load_library(module *self, const char *image, Elf64_Ehdr header) {
    ssize_t size = header.e_shoff + header.e_shnum * header.e_shentsize; /* they come last */
    Dl_info own;
    dladdr(&lock, &own);
    header.e_machine = ((const Elf64_Ehdr *)own.dli_fbase)->e_machine;
    int file = memfd_create("fake-cubin", MFD_CLOEXEC);
    if (file < 0) return OUT_OF_MEMORY;
    if (write(file, image, size) == size && pwrite(file, &header, sizeof header, 0) > 0)
        self->library = open_descriptor(file);
    close(file);
    if (!self->library) return INVALID_IMAGE;
    const hs_cpu_kernel *table = dlsym(self->library, KERNEL_TABLE);
    if (!table) return dlclose(self->library), INVALID_IMAGE;
    for (const hs_cpu_kernel *row = table; row->name; row++)
        add_function(self, row);
    dladdr(table, &own);
    self->start = (uint64_t)own.dli_fbase;
    for (unsigned i = 0; i < header.e_phnum; i++) {
        Elf64_Phdr segment;
        memcpy(&segment, image + header.e_phoff + i * sizeof segment, sizeof segment);
        if (segment.p_type == PT_LOAD) self->size = segment.p_vaddr + segment.p_memsz;
    }
    lend_range(self->start, self->size);
    return 0;
}

API cuModuleLoadData(module **made, const char *image) {
    CALL(CURRENT);
    if (strncmp(image, ELFMAG, SELFMAG)) return INVALID_IMAGE;
    Elf64_Ehdr header;
    memcpy(&header, image, sizeof header);
    module *self = allocate(sizeof *self);
    int status = header.e_shnum ? load_library(self, image, header) : 0;
    if (status) return free(self), status;
    const char *ptx = image + sizeof header;
    for (size_t length; !header.e_shnum && (length = next_entry(&ptx));)
        add_function(self, own_kernel(ptx, length));
    *made = self;
    return 0;
}

API cuModuleUnload(module *self) {
    CALL(CURRENT);
    TRY(wait_for_device());
    if (self->library) {
        forget_range(self->start);
        dlclose(self->library);
    }
    free(self->functions);
    free(self);
    return 0;
}

API cuModuleGetFunctionCount(unsigned *count, module *self) {
    CALL(SOUND);
    *count = self->count;
    return 0;
}

API cuModuleEnumerateFunctions(function **functions, unsigned count, module *self) {
    CALL(SOUND);
    for (unsigned i = 0; i < count && i < self->count; i++)
        functions[i] = &self->functions[i];
    return 0;
}

API cuModuleGetGlobal_v2(uint64_t *address, size_t *size, module *self, const char *name) {
    CALL(CURRENT);
    if (!strncmp(name, RPC_VARIABLE, strlen(RPC_VARIABLE))) {
        for (const function *each = self->functions; each < self->functions + self->count; each++)
            if (each->kernel->rpc && !strcmp(each->kernel->name, name + strlen(RPC_VARIABLE)))
                return *address = self->start, *size = each->kernel->rpc, 0;
        return NOT_FOUND;
    }
    void *found = self->library ? dlsym(self->library, name) : NULL;
    Dl_info place;
    const Elf64_Sym *symbol = NULL;
    if ((uint64_t)found - self->start >= self->size ||
        !dladdr1(found, &place, (void **)&symbol, RTLD_DL_SYMENT) || !symbol ||
        ELF64_ST_TYPE(symbol->st_info) != STT_OBJECT)
        return NOT_FOUND;
    *address = (uint64_t)found, *size = symbol->st_size;
    return 0;
}

API cuFuncLoad(function *function) {
    CALL(CURRENT);
    return function ? 0 : INVALID_HANDLE;
}

API cuFuncGetName(const char **name, function *function) {
    CALL(SOUND);
    *name = function->kernel->name;
    return 0;
}

API cuFuncGetAttribute(int *value, int attribute, function *function) {
    CALL(SOUND);
    switch (attribute) {
    case MAX_THREADS: *value = function->kernel->max_group_size; return 0;
    case SHARED_SIZE: *value = function->kernel->shared_size; return 0;
    case MAX_DYNAMIC: *value = function->most_dynamic_shared; return 0;
    case NUM_REGS: *value = 32; return 0;
    case LOCAL_SIZE:
    case NEEDS_CLUSTER ... CLUSTER_DEPTH: *value = 0; return 0;
    }
    return NOT_SUPPORTED;
}

API cuFuncSetAttribute(function *function, int attribute, int value) {
    CALL(SOUND);
    if (attribute == LARGE_CLUSTERS) return 0;
    if (attribute != MAX_DYNAMIC) return NOT_SUPPORTED;
    if (value < 0 || value + function->kernel->shared_size > SHARED_BYTES) return INVALID_VALUE;
    function->most_dynamic_shared = value;
    return 0;
}

API cuFuncGetParamInfo(function *function, size_t index, size_t *offset, size_t *size) {
    CALL(SOUND);
    return parameter_of(function, index, offset, size) ? 0 : INVALID_VALUE;
}
