#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

// Reads from the far end, so that another group wrote what each one reads.
KERNEL mirror(unsigned* out, const unsigned* in, unsigned salt, unsigned n) {
    if (INDEX < n) out[INDEX] = in[n - 1 - INDEX] * 3u + salt;
}

KERNEL advance(unsigned* values, unsigned salt, unsigned n) {
    if (INDEX < n) values[INDEX] = values[INDEX] * 3u + salt;
}

KERNEL coordinates(unsigned* out) {
    unsigned x = INDEX;
    unsigned y = blockIdx.y * blockDim.y + threadIdx.y;
    unsigned z = blockIdx.z * blockDim.z + threadIdx.z;
    out[(z * gridDim.y * blockDim.y + y) * gridDim.x * blockDim.x + x] = x | y << 8 | z << 16;
}

struct Pair { int whole; float part; };

KERNEL arguments(double* out, signed char a, double b, short c, long long d, Pair e) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e.whole, out[5] = e.part;
}

KERNEL reverse_groups(unsigned* values, unsigned* total) {
    extern __shared__ unsigned tile[];
    tile[threadIdx.x] = values[INDEX];
    __syncthreads();
    values[INDEX] = tile[blockDim.x - 1 - threadIdx.x];
    atomicAdd(total, tile[threadIdx.x]);
}

// Runs until the host sets flags[0], and answers in flags[1].
KERNEL gate(volatile unsigned* flags) {
    while (!flags[0]) __nanosleep(20000);
    flags[1] = flags[0];
}

KERNEL trap(unsigned* out) {
    if (out) __trap();
}
