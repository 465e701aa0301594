/* The libc and libdrm entry points that lead ROCr to the virtual GPU. */
#undef _FORTIFY_SOURCE /* it would define open() inline */
#include "driver.h"
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libdrm/amdgpu.h>
#include <libdrm/amdgpu_drm.h>
#include <limits.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define UNUSED __attribute__((unused))

/* The definition that ours hides. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *cached;                                                                       \
        if (!LOAD(&cached)) STORE(&cached, dlsym(RTLD_NEXT, #name));                               \
        (__typeof__(&name))LOAD(&cached);                                                          \
    })

static int render_fd = -1;

static bool starts_with(const char *text, const char *prefix) {
    return text && !strncmp(text, prefix, strlen(prefix));
}

static const char *redirect(const char *path, char buffer[PATH_MAX]) {
    /* ROCr reads the first; rocminfo looks for the kernel module in the other two. */
    bool ours = starts_with(path, "/sys/devices/virtual/kfd") ||
                starts_with(path, "/sys/module/amdgpu") || starts_with(path, "/proc/modules");
    if (!ours) return path;
    if (!settings.sysfs) die("VGPU_SYSFS is not set: start the program with python -m tests.vgpu");
    snprintf(buffer, PATH_MAX, "%s%s", settings.sysfs, path);
    return buffer;
}

EXPORT FILE *fopen(const char *path, const char *mode) {
    char buffer[PATH_MAX];
    return NEXT(fopen)(redirect(path, buffer), mode);
}

EXPORT FILE *fopen64(const char *path, const char *mode) {
    char buffer[PATH_MAX];
    return NEXT(fopen64)(redirect(path, buffer), mode);
}

EXPORT DIR *opendir(const char *path) {
    char buffer[PATH_MAX];
    return NEXT(opendir)(redirect(path, buffer));
}

static int open_device(const char *call) {
    int error = planned_failure(call);
    if (!error) return memory_open();
    errno = error;
    return -1;
}

EXPORT int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0;
    va_end(rest);
    if (starts_with(path, "/dev/kfd")) return open_device("OPEN_KFD");
    if (starts_with(path, "/dev/dri/renderD")) return open_device("OPEN_RENDER_NODE");
    char buffer[PATH_MAX];
    return NEXT(open)(redirect(path, buffer), flags, mode);
}

EXPORT int open64(const char *path, int flags, ...) __attribute__((alias("open")));

EXPORT int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *args = va_arg(rest, void *);
    va_end(rest);
    if (_IOC_TYPE(request) != AMDKFD_IOCTL_BASE || !memory_owns(fd))
        return NEXT(ioctl)(fd, request, args);
    int error = kfd_ioctl(request, args);
    if (!error) return 0;
    errno = error;
    return -1;
}

/* libhsakmt 5.2 would share profiling state with other processes through /dev/shm. */
EXPORT sem_t *sem_open(const char *name, int flags, ...) {
    if (strstr(name, "hsakmt")) {
        errno = EACCES;
        return SEM_FAILED;
    }
    va_list rest;
    va_start(rest, flags);
    unsigned mode = flags & O_CREAT ? va_arg(rest, unsigned) : 0;
    unsigned value = flags & O_CREAT ? va_arg(rest, unsigned) : 0;
    va_end(rest);
    return NEXT(sem_open)(name, flags, mode, value);
}

EXPORT int drmOpenRender(UNUSED int minor) { return open_device("OPEN_RENDER_NODE"); }

EXPORT int drmClose(int fd) { return close(fd); }

/* All GPUs share one backing file, so one libdrm device stands for them all. */
EXPORT int amdgpu_device_initialize(UNUSED int fd, u32 *major, u32 *minor,
                                    amdgpu_device_handle *device) {
    if (render_fd < 0) render_fd = memory_open(); /* the caller closes its own descriptor */
    *major = 3;
    *minor = 57;
    *device = (amdgpu_device_handle)&render_fd;
    return 0;
}

EXPORT int amdgpu_device_deinitialize(UNUSED amdgpu_device_handle device) { return 0; }

EXPORT int amdgpu_device_get_fd(UNUSED amdgpu_device_handle device) { return render_fd; }

EXPORT const char *amdgpu_get_marketing_name(UNUSED amdgpu_device_handle device) {
    return "Virtual GPU";
}

EXPORT int amdgpu_query_gpu_info(UNUSED amdgpu_device_handle device, struct amdgpu_gpu_info *info) {
    *info = (struct amdgpu_gpu_info){.family_id = AMDGPU_FAMILY_AI, .gpu_counter_freq = 100000};
    return 0;
}
