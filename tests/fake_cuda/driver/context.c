/* The devices, the one context of each, and what begins each call. */
#include "fake.h"
#include <stdio.h>

enum { VERSION = 12080, MOST_CALLS = 256, DEEPEST = 16 };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
int sticky;

static bool initialised, forked;
static char contexts[MOST_DEVICES]; /* a context is the address of its device's */
static size_t stack_limit = 1024;

/* Under a key, as GCC 12's ThreadSanitizer can crash on a loaded library's thread-locals. */
typedef struct {
    void *contexts[DEEPEST];
    int depth, capture_mode;
} caller;
static pthread_key_t callers;

static struct {
    const char *name;
    uint64_t count;
} calls[MOST_CALLS];
static char refused[64];

void *allocate(size_t size) {
    void *memory = calloc(1, size ? size : 1);
    if (!memory) abort();
    return memory;
}

__attribute__((constructor)) static void create_key(void) { pthread_key_create(&callers, free); }

static caller *me(void) {
    if (!pthread_getspecific(callers)) pthread_setspecific(callers, allocate(sizeof(caller)));
    return pthread_getspecific(callers);
}

static int device_count(void) {
    const char *text = getenv("FAKE_CUDA_GPUS");
    int count = text ? atoi(text) : 1;
    return count < MOST_DEVICES ? count : MOST_DEVICES;
}

bool is_device(int device) { return device >= 0 && device < device_count(); }

int current_device(void) { return (char *)me()->contexts[me()->depth] - contexts; }

int enter(const char *name, needs needs) {
    pthread_mutex_lock(&lock);
    int index = 0;
    while (calls[index].name && calls[index].name != name)
        index++;
    calls[index].name = name;
    calls[index].count++;
    if (!strcmp(name, refused)) return NOT_SUPPORTED;
    if (needs == ALWAYS) return 0;
    if (!initialised) return NOT_INITIALIZED;
    return needs == CURRENT && !me()->contexts[me()->depth] ? INVALID_CONTEXT : sticky;
}

void leave(int *refusal) {
    (void)refusal;
    pthread_mutex_unlock(&lock);
}

/* For tests. False once `index` is past the calls that have been made. */
API fake_call_count(int index, const char **name, uint64_t *count) {
    pthread_mutex_lock(&lock);
    *name = calls[index].name;
    *count = calls[index].count;
    pthread_mutex_unlock(&lock);
    return *name != NULL;
}

/* For tests. The call of this name fails until another is named. */
API fake_refuse(const char *name) {
    pthread_mutex_lock(&lock);
    snprintf(refused, sizeof refused, "%s", name);
    pthread_mutex_unlock(&lock);
    return 0;
}

/* For tests. Python has no atomic store, with which to release a stream that waits on a word. */
API fake_store(uint64_t *word, uint64_t value) {
    __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
    return 0;
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }
static void in_child(void) {
    initialised = false, forked = true;
    pthread_mutex_unlock(&lock);
}

API cuInit(unsigned flags) {
    CALL(ALWAYS);
    if (flags) return INVALID_VALUE;
    if (forked) return NOT_INITIALIZED;
    if (!initialised) pthread_atfork(before_fork, in_parent, in_child);
    initialised = true;
    return 0;
}

API cuDriverGetVersion(int *version) {
    CALL(ALWAYS);
    *version = VERSION;
    return 0;
}

API cuGetErrorName(int status, const char **result) {
#define NAME(name, number, text)                                                                   \
    case number: *result = "CUDA_ERROR_" #name; return 0;
    switch (status) { STATUSES(NAME) }
    return INVALID_VALUE;
}

API cuGetErrorString(int status, const char **result) {
#define TEXT(name, number, text)                                                                   \
    case number: *result = text; return 0;
    switch (status) { STATUSES(TEXT) }
    return INVALID_VALUE;
}

API cuDeviceGetCount(int *count) {
    CALL(ALWAYS);
    *count = device_count();
    return initialised ? 0 : NOT_INITIALIZED;
}

API cuDeviceGet(int *device, int index) {
    CALL(ALWAYS);
    *device = index;
    return is_device(index) ? 0 : INVALID_DEVICE;
}

API cuDeviceGetName(char *name, int size, int device) {
    CALL(ALWAYS);
    snprintf(name, size, "Fake NVIDIA GPU");
    return is_device(device) ? 0 : INVALID_DEVICE;
}

API cuDeviceGetAttribute(int *value, int attribute, int device) {
    CALL(ALWAYS);
    static const int attributes[][2] = {
        {2, HS_CPU_MAX_GROUP}, /* MAX_BLOCK_DIM_X */
        {3, HS_CPU_MAX_GROUP},
        {4, MOST_BLOCK_Z},
        {5, MOST_GROUPS_X}, /* MAX_GRID_DIM_X */
        {6, MOST_GROUPS_YZ},
        {7, MOST_GROUPS_YZ},
        {10, 32},           /* WARP_SIZE */
        {16, 2},            /* MULTIPROCESSOR_COUNT */
        {38, 1 << 20},      /* L2_CACHE_SIZE */
        {75, 9},            /* COMPUTE_CAPABILITY_MAJOR */
        {76, 0},            /* COMPUTE_CAPABILITY_MINOR */
        {95, 1},            /* COOPERATIVE_LAUNCH */
        {97, SHARED_BYTES}, /* MAX_SHARED_MEMORY_PER_BLOCK_OPTIN */
        {115, 1},           /* MEMORY_POOLS_SUPPORTED */
        {122, 1},           /* CAN_USE_64_BIT_STREAM_MEM_OPS */
    };
    if (!is_device(device)) return INVALID_DEVICE;
    for (size_t i = 0; i < sizeof attributes / sizeof *attributes; i++)
        if (attributes[i][0] == attribute) return *value = attributes[i][1], 0;
    return INVALID_VALUE;
}

API cuDeviceTotalMem_v2(size_t *size, int device) {
    CALL(ALWAYS);
    *size = TOTAL_MEMORY;
    return is_device(device) ? 0 : INVALID_DEVICE;
}

API cuDevicePrimaryCtxRetain(void **context, int device) {
    CALL(SOUND);
    if (!is_device(device)) return INVALID_DEVICE;
    *context = &contexts[device];
    return 0;
}

API cuCtxGetCurrent(void **context) {
    CALL(ALWAYS);
    if (!initialised) return NOT_INITIALIZED;
    *context = me()->contexts[me()->depth];
    return 0;
}

API cuCtxSetCurrent(void *context) {
    CALL(ALWAYS);
    me()->contexts[me()->depth] = context;
    return 0;
}

API cuCtxPushCurrent_v2(void *context) {
    CALL(ALWAYS);
    if (!initialised) return NOT_INITIALIZED;
    bool known = (uintptr_t)context - (uintptr_t)contexts < MOST_DEVICES;
    if (!known || me()->depth + 1 == DEEPEST) return INVALID_CONTEXT;
    me()->contexts[++me()->depth] = context;
    return 0;
}

API cuCtxPopCurrent_v2(void **context) {
    CALL(ALWAYS);
    if (!me()->depth) return INVALID_CONTEXT;
    *context = me()->contexts[me()->depth--];
    return 0;
}

API cuThreadExchangeStreamCaptureMode(int *mode) {
    CALL(ALWAYS);
    int before = me()->capture_mode;
    me()->capture_mode = *mode;
    *mode = before;
    return 0;
}

API cuCtxSynchronize(void) {
    CALL(CURRENT);
    return wait_for_device();
}

/* The only limit is the first, STACK_SIZE. */
API cuCtxGetLimit(size_t *value, int limit) {
    CALL(CURRENT);
    *value = stack_limit;
    return limit ? NOT_SUPPORTED : 0;
}

API cuCtxSetLimit(int limit, size_t value) {
    CALL(CURRENT);
    if (limit) return NOT_SUPPORTED;
    stack_limit = value;
    return wait_for_device();
}
