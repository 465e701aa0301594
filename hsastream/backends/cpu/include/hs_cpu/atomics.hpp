// Atomics, which are relaxed as on a GPU, and fences. Every scope is the system's.
#pragma once
#include "polling.hpp"
#include "traits.hpp"

extern "C" void hs_cpu_narrow(bool starts); // in watch.hpp

namespace hs_cpu {

// One of these lives as long as an atomic takes. Only checking tells the scopes apart.
struct Scope {};
struct Scope_system {};
struct Scope_block {
#ifdef HS_CPU_CHECKED
    Scope_block() { hs_cpu_narrow(true); }
    ~Scope_block() { hs_cpu_narrow(false); }
#endif
};

template <class T, class Change> HS_INLINE T update(T *address, Change change) {
    T old, changed;
#ifndef HS_CPU_FIRST_PASS // which looks for the source's own atomic loads
    __atomic_load(address, &old, __ATOMIC_RELAXED);
#else
    old = *address;
#endif
    do
        changed = change(old);
    while (!__atomic_compare_exchange(address, &old, &changed, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED));
    return old;
}

// Integers, which have a remainder, have an instruction for it.
template <class T> HS_INLINE auto add(T *address, T value, int) -> decltype(T(value % 2)) {
    return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
template <class T> HS_INLINE T add(T *address, T value, long) {
    return update(address, [=](T old) { return T(old + value); });
}

template <class T> HS_INLINE T compare_exchange(T *address, T expected, T value) {
    __atomic_compare_exchange(address, &expected, &value, false, __ATOMIC_RELAXED,
                              __ATOMIC_RELAXED);
    return expected;
}

} // namespace hs_cpu

// Templates, so that source which supplies its own overload, say for double, gets that.
#define HS_ATOMIC(scope, name, result)                                                             \
    template <class T> HS_INLINE T name(T *address, hs_cpu::converted<T> value) {                  \
        [[maybe_unused]] hs_cpu::Scope##scope in_scope;                                            \
        hs_cpu::poll(address);                                                                     \
        return result;                                                                             \
    }
#define HS_ATOMIC_UPDATE(scope, name, changed)                                                     \
    HS_ATOMIC(scope, name, hs_cpu::update(address, [=](T old) { return T(changed); }))

#define HS_ATOMICS(scope)                                                                          \
    HS_ATOMIC(scope, atomicAdd##scope, hs_cpu::add(address, value, 0))                             \
    HS_ATOMIC(scope, atomicSub##scope, hs_cpu::add(address, T(-value), 0))                         \
    HS_ATOMIC(scope, atomicAnd##scope, __atomic_fetch_and(address, value, __ATOMIC_RELAXED))       \
    HS_ATOMIC(scope, atomicOr##scope, __atomic_fetch_or(address, value, __ATOMIC_RELAXED))         \
    HS_ATOMIC(scope, atomicXor##scope, __atomic_fetch_xor(address, value, __ATOMIC_RELAXED))       \
    HS_ATOMIC_UPDATE(scope, atomicExch##scope, ((void)old, value))                                 \
    HS_ATOMIC_UPDATE(scope, atomicMin##scope, value < old ? value : old)                           \
    HS_ATOMIC_UPDATE(scope, atomicMax##scope, value > old ? value : old)                           \
    HS_ATOMIC_UPDATE(scope, atomicInc##scope, old >= value ? 0 : old + 1)                          \
    HS_ATOMIC_UPDATE(scope, atomicDec##scope, old == 0 || old > value ? value : old - 1)           \
    template <class T>                                                                             \
    HS_INLINE T atomicCAS##scope(T *address, hs_cpu::converted<T> expected,                        \
                                 hs_cpu::converted<T> value) {                                     \
        [[maybe_unused]] hs_cpu::Scope##scope in_scope;                                            \
        hs_cpu::poll(address);                                                                     \
        return hs_cpu::compare_exchange(address, expected, value);                                 \
    }

HS_ATOMICS()
HS_ATOMICS(_block)
HS_ATOMICS(_system)
HS_ATOMIC(, unsafeAtomicAdd, atomicAdd(address, value))

HS_INLINE void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
HS_INLINE void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
HS_INLINE void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
