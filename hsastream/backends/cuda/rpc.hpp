// What rpc.py puts in place of the driver's printf and assert. mailbox.h and hs_rpc.hpp precede
// it.
namespace hs_cuda {

// In device memory. channel.py leaves room for it.
struct Senders : hs_mailbox_senders {
    hs_word consumed; // a copy of the mailbox's, which may lag
};

enum : unsigned { LONGEST_SLEEP_NS = 1000000 };

struct Link {
    hs_mailbox *box;
    hs_word position;

    // The kernel began by storing its hidden parameter there.
    __device__ Link() {
        asm volatile("ld.shared.v2.u64 {%0, %1}, [hs_link];" : "=l"(box), "=l"(position)::"memory");
    }
    // Lengthens a wait by about a tenth.
    __device__ void pause(unsigned tries) {
        __nanosleep(min(60u << min(tries / 8, 15u), unsigned(LONGEST_SLEEP_NS)));
    }
    __device__ void notify() {}
};

// Takes the place of hs_rpc::reserve. A whole GPU of threads that read the host's count would
// choke the bus. So only the first in line reads it, and copies it to where the others look.
__device__ __forceinline__ hs_rpc::Writer reserve(Link link, hs_word words) {
    Senders *senders = static_cast<Senders *>(link.box->senders);
    hs_word start = atomicAdd(&senders->reserved, words);
    for (unsigned tries = 0;;) {
        hs_word limit = *(volatile hs_word *)&senders->consumed + HS_MAILBOX_WORDS;
        if (start + words <= limit) break;
        if (start > limit) {
            __nanosleep(min(2000 + 4 * (start - limit), hs_word(LONGEST_SLEEP_NS)));
            continue;
        }
        link.pause(min(tries++, 80u));
        hs_word consumed = *(volatile hs_word *)&link.box->consumed;
        __threadfence_system();
        atomicMax(&senders->consumed, consumed);
    }
    __threadfence_system(); // the host's zeroing comes before our words
    hs_rpc::Writer writer = {link.box, start + 1, start + words};
    writer.word(link.position);
    return writer;
}

// As the compiler packs them for vprintf: each at its own alignment.
struct Arguments {
    hs_word at;

    template <class T> __device__ T next() {
        at = (at + sizeof(T) - 1 & -sizeof(T)) + sizeof(T);
        return *(const T *)(at - sizeof(T));
    }
    __device__ hs_word narrow() { return next<int>(); }
    __device__ hs_word wide() { return next<hs_word>(); }
    __device__ hs_word real() { return next<hs_word>(); }
};

__device__ __noinline__ int print(hs_rpc_kind kind, const char *format, const void *arguments) {
    Arguments first = {hs_word(arguments)}, second = first;
    return hs_rpc::print(Link(), kind, format, first, second);
}

} // namespace hs_cuda

extern "C" __device__ __noinline__ int hs_vprintf(const char *format, const void *arguments) {
    return format ? hs_cuda::print(HS_RPC_STDOUT, format, arguments) : -1;
}

extern "C" __device__ __noinline__ void hs_assertfail(const char *condition, const char *file,
                                                      unsigned line, const char *function, size_t) {
    struct {
        const char *file;
        unsigned line;
        const char *function;
        uint3 block, thread;
        const char *condition;
    } arguments = {file, line, function, blockIdx, threadIdx, condition};
    hs_cuda::print(HS_RPC_STDERR,
                   "%s:%u: %s: block: [%u,%u,%u], thread: [%u,%u,%u] Assertion `%s` failed.\n",
                   &arguments);
    __threadfence_system(); // the message outlives the trap
    __trap();
}

extern "C" __device__ __noinline__ long long hs_call_words(unsigned opcode, unsigned count,
                                                           long long a, long long b, long long c,
                                                           long long d, long long e, long long f) {
    const long long words[] = {a, b, c, d, e, f};
    return hs_rpc::call(hs_cuda::Link(), opcode, min(count, 6u), words);
}

// Never launched. A function gets no more registers than any kernel that calls it, and rpc.py
// gives this one few. Left alone, these functions would take so many that no large block could
// print.
extern "C" __global__ __launch_bounds__(1024) void hs_register_limit(char *text, unsigned n) {
    if (hs_call_words(n, n, n, n, n, n, n, hs_vprintf(text, text)))
        hs_assertfail(text, text, n, text, n);
}
