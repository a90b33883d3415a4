// The passes that make rotated INT8 of a linear's input, for any GPU from the A100 on. The plain versions are in rows.py.
//
// One block takes ROWS rows, and reads them once. A quad holds 128 channels of each: see hadamard.cuh.
#include "hadamard.cuh"

constexpr float EPSILON = 1e-6f;
constexpr float MIN_AMAX = 1e-12f;
constexpr int MAX_THREADS = 512;
constexpr int NORM_ROWS = 2;  // they share each read of the gains, which are four times a row's bytes
static_assert(MAX_THREADS == 512, "MAX_THREADS in int8_rows.py");
static_assert(NORM_ROWS == 2, "NORM_ROWS in int8_rows.py");

// A thread's four runs of eight channels. Those past the row's end are zero.
using Share = Channels[4];
using PackedShare = uint4[4];

__device__ inline int first_channel(int run) { return threadIdx.x / 4 * 128 + run * 32 + threadIdx.x % 4 * 8; }

__device__ inline void load_share(PackedShare& share, const bf16* row, int width) {
#pragma unroll
    for (int run = 0; run < 4; ++run) {
        const int channel = first_channel(run);
        share[run] = channel < width ? __ldg(reinterpret_cast<const uint4*>(row + channel)) : uint4{};
    }
}

// Combines each of `values` over the block. `STEP` tells a kernel's reductions apart, so that each needs one barrier.
template <int STEP, int COUNT, class Combine>
__device__ inline void reduce(float (&values)[COUNT], Combine combine) {
    __shared__ __align__(16) float of_warps[MAX_THREADS / 32][COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
#pragma unroll
        for (int step = 16; step; step /= 2) values[i] = combine(values[i], __shfl_xor_sync(~0u, values[i], step));
        if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32][i] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = of_warps[0][i];
#pragma unroll 1
    for (int warp = 1; warp < blockDim.x / 32; ++warp)
#pragma unroll
        for (int i = 0; i < COUNT; ++i) values[i] = combine(values[i], of_warps[warp][i]);
}

__device__ inline float add(float a, float b) { return a + b; }

// The rows that a block takes. Past the last, it repeats that one, and writes the same bytes again.
template <int ROWS>
__device__ inline i64 row_index(int r, i64 rows) { return min(i64(blockIdx.x) * ROWS + r, rows - 1); }

// `out` is [rows, width rounded up to 128].
template <int ROWS>
__device__ inline void rotate_and_store(const PackedShare (&x)[ROWS], i64 rows, int width, u8* out, float* scales) {
    Share y[ROWS];
    float amax[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#pragma unroll
        for (int run = 0; run < 4; ++run) y[r][run] = hadamard_of_run(x[r][run]);
        hadamard_across_runs(y[r]);
        amax[r] = MIN_AMAX / HADAMARD_SCALE;
#pragma unroll
        for (const Channels& run : y[r]) amax[r] = abs_max(run, amax[r]);
    }
    reduce<0>(amax, max_or_nan);

    const int padded = (width + 127) / 128 * 128;
    if (first_channel(0) >= padded) return;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const i64 row = row_index<ROWS>(r, rows);
        const float multiplier = __fdividef(127, amax[r]);
#pragma unroll
        for (int run = 0; run < 4; ++run) store_int8(out + row * padded + first_channel(run), y[r][run], multiplier);
        if (threadIdx.x == 0) scales[row] = amax[r] * (HADAMARD_SCALE / 127);
    }
}

#define KERNEL(name, ...) \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS) name(const bf16* x, i64 rows, i64 width, __VA_ARGS__)

KERNEL(int8_quantise, u8* out, float* scales) {
    PackedShare share[1];
    load_share(share[0], x + blockIdx.x * width, width);
    rotate_and_store(share, rows, width, out, scales);
}

KERNEL(int8_gelu, u8* out, float* scales) {
    PackedShare share[1];
    load_share(share[0], x + blockIdx.x * width, width);
#pragma unroll
    for (uint4& words : share[0]) {
        Channels y = unpack(words);
#pragma unroll
        for (float& each : y.x) each = gelu_times(each, 1);
        words = to_words(x, y);
    }
    rotate_and_store(share, rows, width, out, scales);
}

// Unless `norms` is null, it gets the Euclidean norm of each result.
KERNEL(int8_layer_norm, u8* out, float* scales, const float* gain, const float* shift, float* norms) {
    PackedShare share[NORM_ROWS];
#pragma unroll
    for (int r = 0; r < NORM_ROWS; ++r) load_share(share[r], x + row_index<NORM_ROWS>(r, rows) * width, width);

    // Both moments in one pass. Their difference cancels badly only where bf16 has lost the row's variation already.
    float moments[2 * NORM_ROWS] = {}, squares[NORM_ROWS] = {};
#pragma unroll
    for (int r = 0; r < NORM_ROWS; ++r)
#pragma unroll
        for (const uint4& words : share[r])
#pragma unroll
            for (float each : unpack(words).x) moments[2 * r] += each, moments[2 * r + 1] += each * each;
    reduce<1>(moments, add);

#pragma unroll
    for (int run = 0; run < 4; ++run) {
        if (first_channel(run) >= width) continue;
        const Channels gains = load(gain + first_channel(run)), shifts = load(shift + first_channel(run));
#pragma unroll
        for (int r = 0; r < NORM_ROWS; ++r) {
            const float mean = __fdividef(moments[2 * r], int(width));
            const float variance = __fdividef(moments[2 * r + 1], int(width)) - mean * mean;
            const float slope = rsqrtf(max_or_nan(variance, 0) + EPSILON), offset = -mean * slope;
            Channels y = unpack(share[r][run]);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                y.x[i] = (y.x[i] * slope + offset) * gains.x[i] + shifts.x[i];
                squares[r] += y.x[i] * y.x[i];
            }
            share[r][run] = to_words(x, y);
        }
    }
    if (norms) {
        reduce<2>(squares, add);
#pragma unroll
        for (int r = 0; r < NORM_ROWS; ++r)
            if (threadIdx.x == 0) norms[row_index<NORM_ROWS>(r, rows)] = sqrt_fast(squares[r]);
    }
    rotate_and_store(share, rows, width, out, scales);
}
