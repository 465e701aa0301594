// Shows a checked kernel's accesses to the detector, also those that the C library would make.
#pragma once
#include "warp.hpp"

namespace hs_cpu {

// Returns only if the access is to be asked about again.
HS_UNTRACED __attribute__((noinline)) static void hold_back(hs_verdict verdict) {
    if (verdict == HS_YIELD) return (void)meet(~0u, spin_site, 0, false);
    obey(verdict);
    leave_warp();
    suspend(running);
}

HS_UNTRACED HS_INLINE void watch(const volatile void *address, size_t size, unsigned event,
                                 void *frame) {
    const Watcher *own = &watcher;
    asm("" : "+r"(own)); // or its address would be sought for each member
    const hs_cpu_work *launch = own->work;
    if (!launch || *launch->in_rpc) return;
    while (hs_verdict verdict = launch->calls->access(launch->detector, own->item,
                                                      (uintptr_t)address, size, event, frame))
        hold_back(verdict);
}

// What a memory order does, as far as `allowed` lets it. An atomic releases first and acquires
// last.
HS_UNTRACED static inline void watch_fence(int order, unsigned allowed) {
    unsigned effects = (order >= __ATOMIC_RELEASE ? HS_RELEASES : 0) |
                       (order != __ATOMIC_RELAXED && order != __ATOMIC_RELEASE ? HS_ACQUIRES : 0);
    if (effects & allowed && HS_WATCHING)
        HS_TELL(fence, HS_ITEM, (effects | HS_WHOLE_DEVICE) & allowed);
}

HS_UNTRACED static inline void watch_lock(const volatile void *address, int order) {
    if (HS_WATCHING) HS_TELL(locked, HS_ITEM, (uintptr_t)address);
    watch_fence(order, HS_ACQUIRES | HS_WHOLE_DEVICE);
}

// The start of what UndefinedBehaviorSanitizer says of a pointer's use.
struct PointerUse {
    const char *file;
    uint32_t line, column;
    const void *type;
    unsigned char log_alignment;
};

} // namespace hs_cpu

// The barrier keeps the call from being a jump, which would give up the frame.
#define HS_WATCH(address, size, event)                                                             \
    hs_cpu::watch(address, size, event, __builtin_frame_address(0));                               \
    asm volatile("" ::: "memory")

HS_HOOK void hs_cpu_narrow(bool starts) {
    if (HS_WATCHING) HS_TELL(narrow, HS_ITEM, starts);
}

HS_HOOK void hs_cpu_expect_alignment(void *address, unsigned alignment) {
    if ((uintptr_t)address % alignment && HS_WATCHING)
        HS_TELL(misaligned, HS_ITEM, (uintptr_t)address, alignment);
}

// Only this instrumentation knows the alignment of the type, such as 16 for a float4.
HS_HOOK void __ubsan_handle_type_mismatch_v1(void *use, void *address) {
    hs_cpu_expect_alignment(address, 1u << ((hs_cpu::PointerUse *)use)->log_alignment);
}
HS_HOOK void __ubsan_handle_alignment_assumption(void *, void *, void *, void *) {}

// The linker sends the module's calls of `name` to `__wrap_name`. See checking/build.py.
extern "C" {
void *__real_memmove(void *, const void *, size_t);
void *__real_memset(void *, int, size_t);
void *__real_malloc(size_t);
void __real_free(void *);
}

#define HS_COPY_HOOK(name)                                                                         \
    HS_HOOK void *name(void *target, const void *source, size_t size) {                            \
        HS_WATCH(source, size, HS_READ);                                                           \
        HS_WATCH(target, size, HS_WRITE);                                                          \
        return __real_memmove(target, source, size);                                               \
    }
#define HS_FILL_HOOK(name)                                                                         \
    HS_HOOK void *name(void *target, int byte, size_t size) {                                      \
        HS_WATCH(target, size, HS_WRITE);                                                          \
        return __real_memset(target, byte, size);                                                  \
    }
#define HS_ALLOCATE_HOOK(name)                                                                     \
    HS_HOOK void *name(size_t size) {                                                              \
        return hs_cpu::detector ? hs_cpu::work->calls->allocate(size) : __real_malloc(size);       \
    }
#define HS_RELEASE_HOOK(name)                                                                      \
    HS_HOOK void name(void *address) {                                                             \
        if (!hs_cpu::detector) return __real_free(address);                                        \
        if (address && !hs_cpu::work->calls->release(address))                                     \
            hs_cpu::fail("a free of memory that is not allocated");                                \
    }

HS_COPY_HOOK(__wrap_memcpy)
HS_COPY_HOOK(__wrap_memmove)
HS_COPY_HOOK(__tsan_memcpy)
HS_COPY_HOOK(__tsan_memmove)
HS_FILL_HOOK(__wrap_memset)
HS_FILL_HOOK(__tsan_memset)
HS_ALLOCATE_HOOK(__wrap_malloc)
HS_ALLOCATE_HOOK(__wrap__Znwm)
HS_ALLOCATE_HOOK(__wrap__Znam)
HS_RELEASE_HOOK(__wrap_free)
HS_RELEASE_HOOK(__wrap__ZdlPv)
HS_RELEASE_HOOK(__wrap__ZdaPv)
HS_RELEASE_HOOK(__wrap__ZdlPvm)
HS_RELEASE_HOOK(__wrap__ZdaPvm)
