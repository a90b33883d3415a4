// The Hadamard rotation of 128 channels, less its factor 128^-1/2. The plain version is `hadamard_rotate` in formats.py.
//
// The matrix is H4 x H4 x H2 x H4, a Kronecker factor for each field of channel 32 run + 8 lane + 4 half + c, where
// `lane` counts within a quad. The tensor cores mix `lane` and `c`, so no value is shuffled; the rest is in registers.
#pragma once
#include "ptx.cuh"

constexpr float HADAMARD_SCALE = 0.0883883476f;

// H4 is all ones, with minus ones on its diagonal.
__device__ inline float h4(int row, int column) { return row == column ? -1 : 1; }

__device__ inline void apply_h4(float& a, float& b, float& c, float& d) {
    const float sum = (a + b) + (c + d);
    a = sum - 2 * a, b = sum - 2 * b, c = sum - 2 * c, d = sum - 2 * d;
}

// A quad's 32 adjacent channels, eight in each lane as bf16, times H4 x H2 x H4. Exact but for fp32's own rounding.
// All 32 lanes of the warp must call it.
__device__ inline Channels hadamard_of_run(uint4 words) {
    const int from_lane = threadIdx.x % 4, column = threadIdx.x % 32 / 4;
    const float sign = h4(from_lane, column / 2);
    Channels y;
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {  // the product's two rows are the two halves
        const int c = pair + column % 2;
        float low[2], high[2];
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                     " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
                     : "=f"(low[0]), "=f"(low[1]), "=f"(high[0]), "=f"(high[1])
                     : "r"(words.x), "r"(words.z), "r"(words.y), "r"(words.w),
                       "r"(to_bf16(sign * h4(0, c), sign * h4(1, c))), "r"(to_bf16(sign * h4(2, c), sign * h4(3, c))),
                       "f"(0.f));
#pragma unroll
        for (int i = 0; i < 2; ++i) y.x[pair + i] = low[i] + high[i], y.x[4 + pair + i] = low[i] - high[i];
    }
    return y;
}

// The remaining factor, where a quad holds all four runs.
__device__ inline void hadamard_across_runs(Channels (&runs)[4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) apply_h4(runs[0].x[i], runs[1].x[i], runs[2].x[i], runs[3].x[i]);
}

// The same, where four adjacent quads hold one each.
__device__ inline void hadamard_across_quads(Channels& run) {
#pragma unroll
    for (float& x : run.x) {
        float sum = x + __shfl_xor_sync(~0u, x, 4);
        sum += __shfl_xor_sync(~0u, sum, 8);
        x = sum - 2 * x;
    }
}
