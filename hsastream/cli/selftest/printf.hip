extern "C" __global__ void speak(int stream, int turn) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    printf("%s %d.%d: %d %.2f %llx\n", "turn", stream, turn, i, i / 4.0, (1ull << 40) + i);
}
