// From the bf16 QKV projection to the layout in hopper_layout.cuh: norm, RoPE, centring, rotation and quantising.
// Sixteen adjacent lanes hold one head of one token, except in `pack_values`.
// The plain version is hopper_plain.py. `weight` and `rope` are null when q and k already have their norm and RoPE.
#include "hadamard.cuh"
#include "hopper_layout.cuh"

constexpr float EPSILON = 1e-6f;
constexpr float MIN_AMAX = 1e-35f;  // a floor under every largest magnitude, so that all zeros divide safely
constexpr int GROUPS = 16;          // a centre is the median of 16 means of 16 tokens

// bf16 [tokens, heads, DIM]; as a kernel parameter it is spelled out as its three fields.
struct Source {
    const bf16* data;
    i64 token_stride, head_stride;

    __device__ const bf16* at(int token, int head, int channel) const {
        return data + token * token_stride + head * head_stride + channel;
    }
};
#define SOURCE(x) const bf16* x##_data, i64 x##_token_stride, i64 x##_head_stride
#define OPEN(x) const Source x{x##_data, x##_token_stride, x##_head_stride}

// The RMS norm's two factors, then the rotation of adjacent pairs by (cos, sin).
__device__ inline void norm_and_rope(Channels& e, float inverse_rms, const Channels& weight, const Channels& rope) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const float a = e.x[i] * inverse_rms * weight.x[i], b = e.x[i + 1] * inverse_rms * weight.x[i + 1];
        e.x[i] = a * rope.x[i] - b * rope.x[i + 1];
        e.x[i + 1] = a * rope.x[i + 1] + b * rope.x[i];
    }
}

// Spreads a head's large channels over all of them, so that they do not set INT8's step. q and k get the same
// rotation, which leaves their product unchanged. All 32 lanes of the warp must call it.
__device__ inline Channels rotated(const Channels& e) {
    Channels y = hadamard_of_run(to_words(static_cast<const bf16*>(nullptr), e));
    hadamard_across_quads(y);
    return y;
}

__device__ inline float sum_of_warp(float x) {
#pragma unroll
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
    return x;
}

// One block for each padded token. The norm spans all heads, so this also measures the token's key.
extern "C" __global__ void __launch_bounds__(128)
pack_queries(SOURCE(q), SOURCE(k), const float* weight, const float* rope, i64 tokens, i64 heads,
             u8* packed, float* scales, float* k_inverse_rms) {
    OPEN(q);
    OPEN(k);
    const int row = blockIdx.x, token = min(row, int(tokens) - 1);
    const int first_head = threadIdx.x / 16, channel = threadIdx.x % 16 * 8;

    float inverse_rms;
    Channels cos_sin;
    if (rope) {
        float q_squares = 0, k_squares = 0;
#pragma unroll 5
        for (int head = first_head; head < int(heads); head += 8) {
            const Channels query = load(q.at(token, head, channel)), key = load(k.at(token, head, channel));
#pragma unroll
            for (int i = 0; i < 8; ++i) q_squares += query.x[i] * query.x[i], k_squares += key.x[i] * key.x[i];
        }
        cos_sin = load(rope + token * DIM + channel);
        __shared__ float sums[2][4];
        q_squares = sum_of_warp(q_squares), k_squares = sum_of_warp(k_squares);
        if (threadIdx.x % 32 == 0) sums[0][threadIdx.x / 32] = q_squares, sums[1][threadIdx.x / 32] = k_squares;
        __syncthreads();
        const float width = heads * DIM;
        const auto finish = [&](const float* s) { return rsqrtf((s[0] + s[1] + s[2] + s[3]) / width + EPSILON); };
        inverse_rms = finish(sums[0]);
        if (threadIdx.x == 0) k_inverse_rms[row] = finish(sums[1]);
    }
    for (int pair = first_head / 2 * 2; pair < int(heads); pair += 8) {  // a warp takes two heads, or the last twice
        const int head = min(pair + first_head % 2, int(heads) - 1);
        Channels query = load(q.at(token, head, channel));  // from the L1 cache this time
        if (rope) norm_and_rope(query, inverse_rms, load(weight + head * DIM + channel), cos_sin);
        query = rotated(query);
        const float amax = max_of_lanes<16>(abs_max(query, MIN_AMAX));
        store_int8(packed + i64(head) * gridDim.x * DIM + swizzled(row, channel), query, 127 / amax);
        if (channel == 0) scales[row * heads + head] = amax * (HADAMARD_SCALE / 127);
    }
}

// One block for each head of k (y = 0) and of v (y = 1); writes float [2, heads, DIM].
// Any centre leaves attention unchanged, so a sample will do. The median keeps an outlying token from moving it.
extern "C" __global__ void __launch_bounds__(256)
find_centres(SOURCE(k), SOURCE(v), const float* weight, const float* rope, const float* inverse_rms, i64 tokens,
             float* centres) {
    OPEN(k);
    OPEN(v);
    const bool keys = blockIdx.y == 0;
    const int head = blockIdx.x, group = threadIdx.x / 16, channel = threadIdx.x % 16 * 8;
    const auto sampled = [&](int i) { return int((i * GROUPS + group) * tokens / (GROUPS * GROUPS)); };

    Channels sample[GROUPS];
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) sample[i] = load((keys ? k : v).at(sampled(i), head, channel));
    if (keys && rope) {
        const Channels gain = load(weight + head * DIM + channel);
#pragma unroll
        for (int i = 0; i < GROUPS; ++i)
            norm_and_rope(sample[i], inverse_rms[sampled(i)], gain, load(rope + sampled(i) * DIM + channel));
    }
    __shared__ float means[GROUPS][DIM];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
        float mean = 0;
#pragma unroll
        for (const Channels& e : sample) mean += e.x[c] / GROUPS;
        means[group][channel + c] = mean;
    }
    __syncthreads();
    if (threadIdx.x >= DIM) return;

    float median = -infinity();  // the largest mean that has fewer than half below it
    for (const float* candidate : means) {
        int below = 0;
        for (const float* other : means) below += other[threadIdx.x] < candidate[threadIdx.x];
        if (below < GROUPS / 2) median = fmaxf(median, candidate[threadIdx.x]);
    }
    centres[(blockIdx.y * gridDim.x + head) * DIM + threadIdx.x] = median;
}

// One block for each head (x) and tile (y). A thread takes the same key of every 16, so two warps share a scale.
extern "C" __global__ void __launch_bounds__(256, 2)
pack_keys(SOURCE(k), const float* weight, const float* rope, const float* inverse_rms, const float* centres,
          i64 tokens, Tile* tiles) {
    OPEN(k);
    const int head = blockIdx.x, first_key = threadIdx.x / 16, channel = threadIdx.x % 16 * 8, warp = threadIdx.x / 32;
    const auto token = [&](int i) { return min(int(blockIdx.y) * KEYS + 16 * i + first_key, int(tokens) - 1); };
    Tile& tile = tiles[head * gridDim.y + blockIdx.y];

    Channels keys[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) keys[i] = load(k.at(token(i), head, channel));
    if (rope) {
        const Channels gain = load(weight + head * DIM + channel);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            norm_and_rope(keys[i], inverse_rms[token(i)], gain, load(rope + token(i) * DIM + channel));
    }
    const Channels centre = load(centres + head * DIM + channel);
    float amax = MIN_AMAX;
#pragma unroll
    for (Channels& key : keys) {
#pragma unroll
        for (int c = 0; c < 8; ++c) key.x[c] -= centre.x[c];
        key = rotated(key);
        amax = abs_max(key, amax);
    }
    __shared__ float warp_amax[8];
    amax = max_of_lanes<32>(amax);
    if (threadIdx.x % 32 == 0) warp_amax[warp] = amax;
    __syncthreads();
    amax = max_or_nan(amax, warp_amax[warp ^ 1]);
    if ((blockIdx.y + 1) * KEYS > tokens)  // under another scale, a padding key could outscore the key that it repeats
        for (float other : warp_amax) amax = max_or_nan(amax, other);

    const float multiplier = 127 / amax;
#pragma unroll
    for (int i = 0; i < 8; ++i)
        store_int8(tile.k + swizzled(key_row(16 * i + first_key), channel), keys[i], multiplier);
    if (threadIdx.x % 64 == 0) tile.k_scale[warp / 2] = amax * (HADAMARD_SCALE / 127);
}

// One block for each head (x) and tile (y). A thread reads 4 channels of 16 keys and writes 16 keys of 4 channels,
// which transposes in registers. A warp covers 32 channels of 64 keys: runs of 64 bytes both ways.
extern "C" __global__ void __launch_bounds__(256, 2)
pack_values(SOURCE(v), const float* centres, i64 tokens, Tile* tiles) {
    OPEN(v);
    const int head = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int channel = warp % 4 * 32 + lane / 4 * 4, first_key = warp / 4 * 64 + lane % 4 * 16;
    const int real_keys = min(KEYS, int(tokens) - int(blockIdx.y) * KEYS);
    Tile& tile = tiles[head * gridDim.y + blockIdx.y];

    const float4 centre = *reinterpret_cast<const float4*>(centres + head * DIM + channel);
    float values[4][16], amax = MIN_AMAX;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const int token = blockIdx.y * KEYS + min(first_key + i, real_keys - 1);
        const uint2 w = __ldg(reinterpret_cast<const uint2*>(v.at(token, head, channel)));
        values[0][i] = low_bf16(w.x) - centre.x, values[1][i] = high_bf16(w.x) - centre.y;
        values[2][i] = low_bf16(w.y) - centre.z, values[3][i] = high_bf16(w.y) - centre.w;
#pragma unroll
        for (const float* row : values) amax = max_or_nan(amax, fabsf(row[i]));
    }
    __shared__ float warp_amax[8];
    amax = max_of_lanes<32>(amax);
    if (lane == 0) warp_amax[warp] = amax;
    __syncthreads();
    for (float other : warp_amax) amax = max_or_nan(amax, other);

    const float multiplier = 448 / amax;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
        const auto one = [&](int i) { return first_key + i < real_keys ? values[c][i] * multiplier : 0.f; };
        const auto four = [&](int i) { return to_e4m3(one(i), one(i + 1), one(i + 2), one(i + 3)); };
        u8* to = tile.v + swizzled(fragment_column(channel + c), first_key);
        *reinterpret_cast<uint4*>(to) = {four(0), four(4), four(8), four(12)};
    }
    constexpr u8 ONE = 0x38;  // in e4m3
    if (threadIdx.x < KEYS) tile.present[threadIdx.x] = threadIdx.x < real_keys ? ONE : 0;
    if (threadIdx.x < sizeof tile.unused) tile.unused[threadIdx.x] = 0;
    if (threadIdx.x == 0) tile.v_scale = amax * (1.f / 448);
}
