// Runs a warp in lockstep at each volatile access to shared memory, as older reductions assume.
//
// Only ThreadSanitizer's instrumentation reports such accesses. Its library is not linked, so every
// call that the compiler makes to it is defined here.
#pragma once
#include "warp.hpp"

#define HS_HOOK extern "C" HS_UNTRACED __attribute__((used))

namespace hs_cpu {

// This is traced, which adds the place of the access to the lane's path.
__attribute__((noinline, no_sanitize_thread)) static void keep_step(unsigned site) {
    meet(~0u, site, 0, false);
}

// Whether the lane has looked at one address very often, and changed nothing. Strict lockstep would
// then hang, as the lane that holds a lock or sets a flag may be further on.
HS_UNTRACED static inline bool spins(const volatile void *address, bool changes) {
    static __thread const volatile void *watched[warpSize];
    static __thread unsigned looks[warpSize];
    unsigned lane = running->lane;
    if (changes || watched[lane] != address) watched[lane] = address, looks[lane] = 0;
    return ++looks[lane] > 4096;
}

HS_UNTRACED static inline void after_exchange(const volatile void *address, bool changed) {
    if (running && !*work->in_rpc && spins(address, changed)) keep_step(spin_site);
}

// Shared memory is thread-local, so it lies around any other thread-local of the module.
HS_UNTRACED static inline bool is_shared(void *address) {
    return uintptr_t(address) - uintptr_t(&group) + HS_CPU_SHARED_SPAN < 2 * HS_CPU_SHARED_SPAN;
}

} // namespace hs_cpu

#define HS_VOLATILE_HOOK(name, writes)                                                             \
    extern "C" __attribute__((used, noinline, no_sanitize_thread)) void name(void *address) {      \
        if (hs_cpu::is_shared(address))                                                            \
            hs_cpu::keep_step(hs_cpu::spins(address, writes) ? hs_cpu::spin_site : 0);             \
    }

#define HS_ACCESS_HOOKS(bytes)                                                                     \
    HS_HOOK void __tsan_read##bytes(void *) {}                                                     \
    HS_HOOK void __tsan_write##bytes(void *) {}                                                    \
    HS_HOOK void __tsan_unaligned_read##bytes(void *) {}                                           \
    HS_HOOK void __tsan_unaligned_write##bytes(void *) {}                                          \
    HS_VOLATILE_HOOK(__tsan_unaligned_volatile_read##bytes, false)                                 \
    HS_VOLATILE_HOOK(__tsan_unaligned_volatile_write##bytes, true)                                 \
    HS_VOLATILE_HOOK(__tsan_volatile_read##bytes, false)                                           \
    HS_VOLATILE_HOOK(__tsan_volatile_write##bytes, true)

#define HS_UPDATE_HOOK(bits, T, name, builtin)                                                     \
    HS_HOOK T __tsan_atomic##bits##_##name(volatile void *address, T value, int) {                 \
        return builtin((volatile T *)address, value, __ATOMIC_SEQ_CST);                            \
    }

#define HS_EXCHANGE_HOOK(bits, T, strength)                                                        \
    HS_HOOK bool __tsan_atomic##bits##_compare_exchange_##strength(                                \
        volatile void *address, void *expected, T value, int, int) {                               \
        T wanted = *(T *)expected;                                                                 \
        *(T *)expected = __tsan_atomic##bits##_compare_exchange_val(address, wanted, value, 0, 0); \
        return *(T *)expected == wanted;                                                           \
    }

#define HS_ATOMIC_HOOKS(bits, T)                                                                   \
    HS_HOOK T __tsan_atomic##bits##_load(const volatile void *address, int) {                      \
        return __atomic_load_n((const volatile T *)address, __ATOMIC_SEQ_CST);                     \
    }                                                                                              \
    HS_HOOK void __tsan_atomic##bits##_store(volatile void *address, T value, int) {               \
        __atomic_store_n((volatile T *)address, value, __ATOMIC_SEQ_CST);                          \
    }                                                                                              \
    HS_HOOK T __tsan_atomic##bits##_compare_exchange_val(volatile void *address, T expected,       \
                                                         T value, int, int) {                      \
        T old = __sync_val_compare_and_swap((volatile T *)address, expected, value);               \
        hs_cpu::after_exchange(address, old == expected && old != value);                          \
        return old;                                                                                \
    }                                                                                              \
    HS_UPDATE_HOOK(bits, T, exchange, __atomic_exchange_n)                                         \
    HS_UPDATE_HOOK(bits, T, fetch_add, __atomic_fetch_add)                                         \
    HS_UPDATE_HOOK(bits, T, fetch_sub, __atomic_fetch_sub)                                         \
    HS_UPDATE_HOOK(bits, T, fetch_and, __atomic_fetch_and)                                         \
    HS_UPDATE_HOOK(bits, T, fetch_or, __atomic_fetch_or)                                           \
    HS_UPDATE_HOOK(bits, T, fetch_xor, __atomic_fetch_xor)                                         \
    HS_UPDATE_HOOK(bits, T, fetch_nand, __atomic_fetch_nand)                                       \
    HS_EXCHANGE_HOOK(bits, T, weak)                                                                \
    HS_EXCHANGE_HOOK(bits, T, strong)

HS_ACCESS_HOOKS(1)
HS_ACCESS_HOOKS(2)
HS_ACCESS_HOOKS(4)
HS_ACCESS_HOOKS(8)
HS_ACCESS_HOOKS(16)
HS_ATOMIC_HOOKS(8, uint8_t)
HS_ATOMIC_HOOKS(16, uint16_t)
HS_ATOMIC_HOOKS(32, uint32_t)
HS_ATOMIC_HOOKS(64, uint64_t)

HS_HOOK void __tsan_init() {}
HS_HOOK void __tsan_read_range(void *, long) {}
HS_HOOK void __tsan_write_range(void *, long) {}
HS_HOOK void __tsan_vptr_read(void *) {}
HS_HOOK void __tsan_vptr_update(void *, void *) {}
HS_HOOK void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
HS_HOOK void __tsan_atomic_signal_fence(int) {}
