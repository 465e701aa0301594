// The kernels of decode_server.py, which defines WIDTH, HEAD, CONTEXT and VOCABULARY.
// Each group has HEAD work-items, and works on one slot of the batch.

// A slot's input is its position and its token. A negative token stands for the slot's last pick.
extern "C" __global__ void embed(const int *inputs, const int *picks, const float *words,
                                 const float *places, int *positions, float *x) {
    int slot = blockIdx.x, position = inputs[2 * slot], token = inputs[2 * slot + 1];
    if (token < 0) token = picks[slot];
    if (threadIdx.x == 0) positions[slot] = position;
    for (int i = threadIdx.x; i < WIDTH; i += HEAD)
        x[slot * WIDTH + i] = words[token * WIDTH + i] + places[position * WIDTH + i];
}

extern "C" __global__ void rms_norm(const float *x, float *out) {
    __shared__ float parts[HEAD];
    int row = blockIdx.x * WIDTH;
    float part = 0, sum = 0;
    for (int i = threadIdx.x; i < WIDTH; i += HEAD)
        part += x[row + i] * x[row + i];
    parts[threadIdx.x] = part;
    __syncthreads();
    for (int i = 0; i < HEAD; i++)
        sum += parts[i];
    float scale = rsqrtf(sum / WIDTH + 1e-6f);
    for (int i = threadIdx.x; i < WIDTH; i += HEAD)
        out[row + i] = x[row + i] * scale;
}

// Adds this position's key and value to the cache, and attends over it. blockIdx.y is the head.
extern "C" __global__ void attend(const float *qkv, const int *positions, float *keys,
                                  float *values, float *out) {
    __shared__ float query[HEAD], scores[CONTEXT];
    int slot = blockIdx.x, lane = threadIdx.x, column = blockIdx.y * HEAD + lane;
    int last = positions[slot], cache = (slot * gridDim.y + blockIdx.y) * CONTEXT * HEAD;
    const float *mine = qkv + slot * 3 * WIDTH + column;
    query[lane] = mine[0] * rsqrtf(HEAD);
    keys[cache + lane * CONTEXT + last] = mine[WIDTH];
    values[cache + last * HEAD + lane] = mine[2 * WIDTH];
    __syncthreads();
    for (int at = lane; at <= last; at += HEAD) {
        float score = 0;
        for (int i = 0; i < HEAD; i++)
            score += query[i] * keys[cache + i * CONTEXT + at];
        scores[at] = score;
    }
    __syncthreads();
    float most = scores[0], total = 0, sum = 0;
    for (int at = 1; at <= last; at++)
        most = fmaxf(most, scores[at]);
    for (int at = 0; at <= last; at++) {
        float weight = expf(scores[at] - most);
        total += weight;
        sum += weight * values[cache + at * HEAD + lane];
    }
    out[slot * WIDTH + column] = sum / total;
}

// The likeliest token goes to the next step in `picks`, and to the host in `outputs`.
extern "C" __global__ void pick(const float *logits, int *picks, int *outputs) {
    __shared__ int tokens[HEAD];
    const float *row = logits + blockIdx.x * VOCABULARY;
    int best = 0;
    for (int i = threadIdx.x; i < VOCABULARY; i += HEAD)
        if (row[i] > row[best]) best = i;
    tokens[threadIdx.x] = best;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (int i = 1; i < HEAD; i++)
        if (row[tokens[i]] > row[best]) best = tokens[i];
    picks[blockIdx.x] = outputs[blockIdx.x] = best;
}
