// Calls from a kernel to the handlers of its stream: `open_stream(handlers={7: function})`.
#pragma once

// Each backend defines this. `count` of the six words are arguments.
extern "C" __device__ long long hs_call_words(unsigned opcode, unsigned count, long long, long long,
                                              long long, long long, long long, long long);

namespace hs_rpc {
template <class T> __device__ inline long long word(T value) {
    static_assert(T(1) / T(2) == T(0), "hs_call takes integers and pointers; pass a real's bits");
    return (long long)value;
}
template <class T> __device__ inline long long word(T *pointer) { return (long long)pointer; }
} // namespace hs_rpc

// Waits for the handler of `opcode` and returns its result, or -1 if it gave none.
template <class... Words> __device__ inline long long hs_call(unsigned opcode, Words... words) {
    static_assert(sizeof...(Words) <= 6, "hs_call takes up to six words");
    const long long w[7] = {hs_rpc::word(words)...};
    return hs_call_words(opcode, sizeof...(Words), w[0], w[1], w[2], w[3], w[4], w[5]);
}
