/* Follows <hsastream/rpc.h>: `hs_call` as a hostcall service. See
 * backends/hsa/protocols/hostcall.py. */

typedef long hs_call_answer __attribute__((ext_vector_type(2)));
extern "C" __device__ hs_call_answer __ockl_hostcall_preview(unsigned service, unsigned long,
                                                             unsigned long, unsigned long,
                                                             unsigned long, unsigned long,
                                                             unsigned long, unsigned long,
                                                             unsigned long);

/* Tells the loader that this program's kernels may call. */
extern "C" {
__device__ __attribute__((used)) int hs_call_marker;
}

extern "C" __device__ inline long long hs_call_words(unsigned opcode, unsigned count, long long a,
                                                     long long b, long long c, long long d,
                                                     long long e, long long f) {
#ifdef HS_NOTICE_CALL /* from notices.h */
    HS_NOTICE_CALL();
#endif
    unsigned long head = opcode | (unsigned long)count << 32;
    return __ockl_hostcall_preview(0x6873, head, a, b, c, d, e, f, 0)[0];
}
