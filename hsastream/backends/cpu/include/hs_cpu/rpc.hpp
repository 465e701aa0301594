// printf, assert and hs_call. A module that uses any of them binds to these in place of libc's.
#pragma once
#include "../../../../native/core/mailbox.h"
#include <hs_rpc.hpp>
#include <stdarg.h>

namespace hs_cpu {

struct Link {
    hs_mailbox *box = work->mailbox;
    hs_word position = work->position;

    Link() {
        if (!box) fail("printf or hs_call behind a function pointer from another kernel");
    }
    void pause(unsigned tries) const {
        work->sleep(tries < 200 ? 500 : tries < 400 ? 50000 : 1000000);
    }
    void notify() const {
        __threadfence_system(); // or the record could cross with the host's request for a wake-up
        if (__atomic_load_n(&box->armed, __ATOMIC_RELAXED)) work->notify(work->queue);
    }
};

// A thread that is stopped halfway through a record would block the mailbox. One that does little
// but send must be stopped all the same, so it sleeps for no time before each, where it can be.
struct Sending {
    Sending() { work->sleep(0), *work->in_rpc = true, __atomic_signal_fence(__ATOMIC_SEQ_CST); }
    ~Sending() { __atomic_signal_fence(__ATOMIC_SEQ_CST), *work->in_rpc = false; }
};

struct Arguments {
    va_list list;

    hs_word narrow() { return va_arg(list, unsigned); }
    hs_word wide() { return va_arg(list, hs_word); }
    hs_word real() {
        double value = va_arg(list, double);
        hs_word bits;
        __builtin_memcpy(&bits, &value, sizeof bits);
        return bits;
    }
};

#define HS_PRINT(kind, format)                                                                     \
    hs_cpu::Sending sending;                                                                       \
    hs_cpu::Arguments first, second;                                                               \
    va_start(first.list, format);                                                                  \
    va_copy(second.list, first.list);                                                              \
    int count = hs_rpc::print(hs_cpu::Link(), kind, format, first, second);                        \
    va_end(second.list);                                                                           \
    va_end(first.list);                                                                            \
    return count

static int complain(const char *format, ...) { HS_PRINT(HS_RPC_STDERR, format); }

} // namespace hs_cpu

extern "C" {

int printf(const char *format, ...) { HS_PRINT(HS_RPC_STDOUT, format); }

__attribute__((noreturn)) void __assert_fail(const char *condition, const char *file, unsigned line,
                                             const char *function) noexcept {
    hs_cpu::complain("%s:%u: %s: block [%u,%u,%u], thread [%u,%u,%u]: assertion `%s` failed\n",
                     file, line, function, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x,
                     threadIdx.y, threadIdx.z, condition);
    hs_cpu::fail("a failed assertion");
}

long long hs_call_words(unsigned opcode, unsigned count, long long a, long long b, long long c,
                        long long d, long long e, long long f) {
    hs_cpu::Sending sending;
    const long long words[] = {a, b, c, d, e, f};
    return hs_rpc::call(hs_cpu::Link(), opcode, count, words);
}
}

#undef HS_PRINT
