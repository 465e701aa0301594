// Each is safe for any arguments and geometry, and reads the geometry's hidden arguments.
#define KERNEL extern "C" __global__ void
#define LAST (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y && \
              blockIdx.z + 1 == gridDim.z && threadIdx.x + 1 == blockDim.x && \
              threadIdx.y + 1 == blockDim.y && threadIdx.z + 1 == blockDim.z)

struct Padded { char tag; double value; short count; };
struct alignas(64) Wide { unsigned words[16]; };
__device__ unsigned sink;
extern __shared__ volatile unsigned extra[];

KERNEL nothing() {}
KERNEL only_hidden() { if (LAST) sink = 1; }
KERNEL scalars(signed char a, unsigned *out, unsigned short b, double c, float d, long long e,
               const unsigned *maybe, unsigned char f) {
    if (LAST) *out = a + b + (c > d) + e + (maybe ? *maybe : 0) + f;
}
KERNEL structs(signed char a, Padded p, unsigned *out, unsigned short b) {
    if (LAST) *out = a + p.tag + (p.value > 0) + p.count + b;
}
KERNEL over_aligned(unsigned char a, Wide w, unsigned *out) {
    if (LAST) *out = a + w.words[0] + w.words[15];
}
KERNEL static_lds(unsigned *out, unsigned n) {
    __shared__ volatile unsigned char fixed[1001];
    if (LAST) { fixed[n % 1001] = n; *out = fixed[n % 1001]; }
}
KERNEL dynamic_lds(unsigned *out, unsigned n) {
    if (LAST) { extra[0] = n; *out = extra[0]; }
}
KERNEL both_lds(unsigned *out, unsigned n) {
    __shared__ volatile unsigned char fixed[13];
    if (LAST) { fixed[n % 13] = n; extra[0] = n; *out = fixed[n % 13] + extra[0]; }
}
KERNEL scratch(unsigned *out, unsigned n) {
    volatile unsigned own[37];
    if (LAST) { own[n % 37] = n; *out = own[n % 37]; }
}
__device__ __attribute__((noinline)) unsigned descend(unsigned depth) {
    volatile unsigned kept = depth;
    return depth ? descend(depth - 1) * kept + 1 : 0;
}
KERNEL dynamic_stack(unsigned *out, unsigned n) { if (LAST) *out = descend(n % 4); }
// Not dereferenced: under version 5 the builtin lists the argument, but reads a stale register.
KERNEL queue_pointer(unsigned *out) {
    if (LAST) *out = (unsigned long)__builtin_amdgcn_queue_ptr();
}
KERNEL prints(int n) { if (LAST) printf("%d from group %u\n", n, blockIdx.x); }
