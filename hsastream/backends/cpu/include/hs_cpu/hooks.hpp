// The calls that ThreadSanitizer's instrumentation makes. Its library is not linked.
//
// Nothing else reports a volatile access, which lockstep and polling need, or every access.
#pragma once
#include "polling.hpp"

#define HS_HOOK extern "C" HS_UNTRACED __attribute__((used, noinline))

#ifdef HS_CPU_SHARED_SPAN
#include "volatile.hpp"
#define HS_IF_LOCKSTEP(...) __VA_ARGS__
#else
#define HS_IF_LOCKSTEP(...)
#endif

#ifdef HS_CPU_CHECKED
#include "watch.hpp"
#else
#define HS_WATCH(address, size, event)
#endif

#define HS_PLAIN_HOOK(name, bytes, event)                                                          \
    HS_HOOK void name(void *address) { HS_WATCH(address, bytes, event); }

#define HS_VOLATILE_HOOK(name, bytes, writes)                                                      \
    extern "C" __attribute__((used, noinline, no_sanitize_thread)) void name(void *address) {      \
        if (!writes) hs_cpu::poll(address);                                                        \
        HS_IF_LOCKSTEP(if (hs_cpu::running && hs_cpu::is_shared(address)) hs_cpu::keep_step(       \
            hs_cpu::spins(address, writes) ? hs_cpu::spin_site : 0));                              \
        HS_WATCH(address, bytes, HS_STRONG | writes);                                              \
    }

#define HS_ACCESS_HOOKS(bytes)                                                                     \
    HS_PLAIN_HOOK(__tsan_read##bytes, bytes, HS_READ)                                              \
    HS_PLAIN_HOOK(__tsan_write##bytes, bytes, HS_WRITE)                                            \
    HS_PLAIN_HOOK(__tsan_unaligned_read##bytes, bytes, HS_READ)                                    \
    HS_PLAIN_HOOK(__tsan_unaligned_write##bytes, bytes, HS_WRITE)                                  \
    HS_VOLATILE_HOOK(__tsan_unaligned_volatile_read##bytes, bytes, false)                          \
    HS_VOLATILE_HOOK(__tsan_unaligned_volatile_write##bytes, bytes, true)                          \
    HS_VOLATILE_HOOK(__tsan_volatile_read##bytes, bytes, false)                                    \
    HS_VOLATILE_HOOK(__tsan_volatile_write##bytes, bytes, true)

#define HS_FENCE(effects) HS_IF_CHECKED(hs_cpu::watch_fence(order, effects | HS_WHOLE_DEVICE))

// Evaluates `operation`, which returns the old value.
#define HS_UPDATE(T, event, operation)                                                             \
    HS_FENCE(HS_RELEASES);                                                                         \
    HS_WATCH(address, sizeof(T), HS_STRONG | HS_INDIVISIBLE | HS_WRITE | event);                   \
    T old = operation;                                                                             \
    HS_FENCE(HS_ACQUIRES);                                                                         \
    HS_IF_CHECKED(if (HS_WATCHING && old != *(volatile T *)address) HS_TELL(changed))

#define HS_UPDATE_HOOK(bits, T, name, builtin, event)                                              \
    HS_HOOK T __tsan_atomic##bits##_##name(volatile void *address, T value, int order) {           \
        HS_UPDATE(T, event, builtin((volatile T *)address, value, __ATOMIC_SEQ_CST));              \
        HS_IF_LOCKSTEP(hs_cpu::after_exchange(address, old != *(volatile T *)address));            \
        return old;                                                                                \
    }

#define HS_EXCHANGE_HOOK(bits, T, strength)                                                        \
    HS_HOOK bool __tsan_atomic##bits##_compare_exchange_##strength(                                \
        volatile void *address, void *expected, T value, int order, int) {                         \
        T wanted = *(T *)expected;                                                                 \
        *(T *)expected =                                                                           \
            __tsan_atomic##bits##_compare_exchange_val(address, wanted, value, order, 0);          \
        return *(T *)expected == wanted;                                                           \
    }

#define HS_ATOMIC_HOOKS(bits, T)                                                                   \
    HS_HOOK T __tsan_atomic##bits##_load(const volatile void *address, int order) {                \
        hs_cpu::poll(address);                                                                     \
        HS_WATCH(address, sizeof(T), HS_STRONG | HS_INDIVISIBLE);                                  \
        HS_FENCE(HS_ACQUIRES);                                                                     \
        return __atomic_load_n((const volatile T *)address, __ATOMIC_SEQ_CST);                     \
    }                                                                                              \
    HS_HOOK void __tsan_atomic##bits##_store(volatile void *address, T value, int order) {         \
        HS_FENCE(HS_RELEASES);                                                                     \
        HS_WATCH(address, sizeof(T), HS_STRONG | HS_WRITE | HS_ATOMIC_STORE);                      \
        __atomic_store_n((volatile T *)address, value, __ATOMIC_SEQ_CST);                          \
    }                                                                                              \
    HS_HOOK T __tsan_atomic##bits##_compare_exchange_val(volatile void *address, T expected,       \
                                                         T value, int order, int) {                \
        HS_UPDATE(T, 0, __sync_val_compare_and_swap((volatile T *)address, expected, value));      \
        HS_IF_CHECKED(if (!old && !expected && value) hs_cpu::watch_lock(address, order));         \
        HS_IF_LOCKSTEP(hs_cpu::after_exchange(address, old == expected && old != value));          \
        return old;                                                                                \
    }                                                                                              \
    HS_UPDATE_HOOK(bits, T, exchange, __atomic_exchange_n, 0)                                      \
    HS_UPDATE_HOOK(bits, T, fetch_add, __atomic_fetch_add, HS_ADDS)                                \
    HS_UPDATE_HOOK(bits, T, fetch_sub, __atomic_fetch_sub, HS_ADDS)                                \
    HS_UPDATE_HOOK(bits, T, fetch_and, __atomic_fetch_and, 0)                                      \
    HS_UPDATE_HOOK(bits, T, fetch_or, __atomic_fetch_or, 0)                                        \
    HS_UPDATE_HOOK(bits, T, fetch_xor, __atomic_fetch_xor, 0)                                      \
    HS_UPDATE_HOOK(bits, T, fetch_nand, __atomic_fetch_nand, 0)                                    \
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
HS_HOOK void __tsan_read_range(void *address, long size) { HS_WATCH(address, size, HS_READ); }
HS_HOOK void __tsan_write_range(void *address, long size) { HS_WATCH(address, size, HS_WRITE); }
HS_PLAIN_HOOK(__tsan_vptr_read, sizeof(void *), HS_READ)
HS_HOOK void __tsan_vptr_update(void *address, void *) {
    HS_WATCH(address, sizeof(void *), HS_WRITE);
}

HS_HOOK void __tsan_atomic_thread_fence(int order) {
    HS_FENCE(HS_RELEASES | HS_ACQUIRES);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
HS_HOOK void __tsan_atomic_signal_fence(int order) {
    HS_IF_CHECKED(hs_cpu::watch_fence(order, HS_RELEASES | HS_ACQUIRES));
}
