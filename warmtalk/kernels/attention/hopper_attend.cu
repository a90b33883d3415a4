// Self-attention over packed queries and tiles. The plain version is hopper_plain.py; docs/concepts/attention.md says why.
//
// A block takes 192 queries of one head. Its producer warp streams the head's tiles through a ring of stages, sharing
// each read with the other block of its cluster. Three consumer warpgroups of 64 queries each go round
//     scores = Q K^T  ->  P = softmax of this tile alone  ->  P V  ->  add to the fp32 sum,
// out of step, so that the tensor cores work for two of them while the third does its arithmetic.
#include "hopper_ptx.cuh"

constexpr int CONSUMERS = 3;
constexpr int QUERIES = 64 * CONSUMERS;
constexpr int CLUSTER = 2;
constexpr int STAGES = 4;

// Scores are counted in codes: eighths of an octave, which is how e4m3's bytes count.
constexpr float CODES_PER_SCORE = 8 * 1.44269504f * 0.0883883476f;  // 8 log2(e) / sqrt(DIM)
constexpr float MAX_CODE = 126;  // 448, e4m3's largest number
constexpr float HEADROOM = 64;   // how far above a new largest score the sum's reference is put

struct Stage {
    Tile tile;
    u8 zeros[768];  // wgmma reads V as 136 rows; only the first 129 give columns that we use
};

struct Shared {
    Stage stages[STAGES];
    u8 queries[QUERIES * DIM];
    float2 query_scales[QUERIES / 2];  // for each quad's two rows, in codes: there is no register to keep them in
    u64 filled[STAGES], freed[STAGES], queries_filled;
};
static_assert(sizeof(Stage) % 1024 == 0, "a swizzled matrix starts on a multiple of 1024 bytes");
static_assert(sizeof(Shared) == 160584, "SHARED_BYTES in hopper.py");
static_assert(QUERIES == 192, "BLOCK_QUERIES in hopper.py");
static_assert(QUERIES * CLUSTER == 384, "CLUSTER_QUERIES in hopper.py");

// In what follows, r picks one of a thread's two rows; a quad of lanes holds the whole row (see hopper_ptx.cuh).

__device__ inline float max_score(const int (&scores)[64], int r, float scale) {
    const int* x = scores + 2 * r;
    int even = max(x[0], x[1]), odd = max(x[4], x[5]);
#pragma unroll
    for (int i = 8; i < 64; i += 8) {
        even = __vimax3_s32(even, x[i], x[i + 1]);
        odd = __vimax3_s32(odd, x[i + 4], x[i + 5]);
    }
    float tile_max = max(even, odd) * scale;
    tile_max = max_or_nan(tile_max, __shfl_xor_sync(~0u, tile_max, 1));
    return max_or_nan(tile_max, __shfl_xor_sync(~0u, tile_max, 2));
}

// An e4m3 byte is 8 log2 of its value, plus a constant, to within 0.4 of a code. So a score rounded to a whole
// code is already its own exponential in FP8, and the special function unit has nothing to do.
__device__ inline void exponentiate(u32 (&p)[16], const int (&scores)[64], int r, float scale, float tile_max) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        const auto code = [&](int i) { return fmaf(scores[8 * j + 2 * r + i], scale, MAX_CODE - tile_max); };
        p[2 * j + r] = to_uint8(code(0), code(1), code(4), code(5));
    }
}

// The second level of accumulation: the tensor cores sum FP8 products too coarsely to be trusted beyond one tile.
struct Sum {
    float values[64] = {};
    float weights[2] = {};                  // softmax's denominator, in a quad's first lane
    float reference[2] = {-3e38f, -3e38f};  // the score that has weight 1

    // Thanks to the headroom, this seldom has work after the first tile.
    __device__ void rescale_for(const float (&tile_max)[2]) {
        if (!__any_sync(~0u, tile_max[0] > reference[0] || tile_max[1] > reference[1])) return;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const float raised = fmaxf(reference[r], tile_max[r] + HEADROOM);
            const float scale = exp2_fast((reference[r] - raised) / 8);
            reference[r] = raised;
            weights[r] *= scale;
#pragma unroll
            for (int i = 2 * r; i < 64; i += 4) values[i] *= scale, values[i + 1] *= scale;
        }
    }

    __device__ void add(const float (&product)[68], const float (&tile_max)[2], float v_scale) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const float weight = exp2_fast((tile_max[r] - reference[r]) / 8), scale = weight * v_scale;
            weights[r] += weight * product[64 + 2 * r];
#pragma unroll
            for (int i = 2 * r; i < 64; i += 4)
                values[i] += scale * product[i], values[i + 1] += scale * product[i + 1];
        }
    }
};

__device__ inline int first_row() {
    const u32 thread = thread_index();
    return blockIdx.x * QUERIES + thread / 32 * 16 + thread % 32 / 4;
}

// `out` is bf16 [tokens, heads, DIM], written as pairs.
__device__ inline void store(const Sum& sum, const float2* v_centre, int tokens, u32* out) {
    const int row = first_row(), pair = blockIdx.y * (DIM / 2) + threadIdx.x % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const float scale = 1 / __shfl_sync(~0u, sum.weights[r], 0, 4);
        if (row + 8 * r >= tokens) continue;
        u32* to = out + i64(row + 8 * r) * gridDim.y * (DIM / 2) + pair;
#pragma unroll
        for (int i = 0; i < 64; i += 4) {
            const float2 centre = __ldg(v_centre + pair + i);
            to[i] = to_bf16(sum.values[i + 2 * r] * scale + centre.x, sum.values[i + 2 * r + 1] * scale + centre.y);
        }
    }
}

// One thread. Each block of the cluster fetches its part of every tile for all of them.
__device__ inline void produce(Shared& shared, const u8* queries, const Tile* tiles, int tokens) {
    const u32 queries_filled = shared_address(&shared.queries_filled);
    barrier_expect(queries_filled, sizeof shared.queries);
    queries += (i64(blockIdx.y) * gridDim.x + blockIdx.x) * sizeof shared.queries;
    copy(shared_address(shared.queries), queries, sizeof shared.queries, queries_filled);

    constexpr int PART = sizeof(Tile) / CLUSTER;
    const u32 count = (tokens + KEYS - 1) / KEYS, offset = blockIdx.x % CLUSTER * PART;
    tiles += blockIdx.y * count;
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) {
        const u32 stage = i % STAGES, filled = shared_address(&shared.filled[stage]);
        barrier_wait(shared_address(&shared.freed[stage]), ~(i / STAGES) % 2);  // passes at once on the first lap
        barrier_expect(filled, sizeof(Tile));
        const u8* part = reinterpret_cast<const u8*>(tiles + i) + offset;
        copy_to_cluster<CLUSTER>(shared_address(&shared.stages[stage]) + offset, part, PART, filled);
    }
}

// One warpgroup. The scores and the product with V take turns in the same registers.
__device__ inline Sum consume(Shared& shared, int group, const float* query_scales, int tokens) {
    if (threadIdx.x % 4 == 0) {
        const float* scale = query_scales + i64(first_row()) * gridDim.y + blockIdx.y;
        shared.query_scales[threadIdx.x / 4] = {scale[0] * CODES_PER_SCORE, scale[8 * gridDim.y] * CODES_PER_SCORE};
    }
    __syncwarp();
    const u64 queries = describe(shared_address(shared.queries + group * 64 * DIM));
    barrier_wait(shared_address(&shared.queries_filled), 0);

    Sum sum;
#pragma unroll 1
    for (u32 i = 0; i * KEYS < tokens; ++i) {
        const u32 stage = i % STAGES;
        const Tile& tile = shared.stages[stage].tile;
        barrier_wait(shared_address(&shared.filled[stage]), i / STAGES % 2);

        int scores[64];
        start_product(scores, queries, describe(shared_address(tile.k)));
        const float k_scale = tile.k_scale[threadIdx.x % 4];
        const float2 q_scale = shared.query_scales[threadIdx.x / 4];
        const float scale[2] = {q_scale.x * k_scale, q_scale.y * k_scale};
        finish_product(scores);

        u32 p[16];
        const float tile_max[2] = {max_score(scores, 0, scale[0]), max_score(scores, 1, scale[1])};
        exponentiate(p, scores, 0, scale[0], tile_max[0]);
        exponentiate(p, scores, 1, scale[1], tile_max[1]);

        float product[68];
        start_product(product, p, describe(shared_address(tile.v)));
        const float v_scale = tile.v_scale;
        sum.rescale_for(tile_max);
        finish_product(product);

        // Each lane read the stage's scales, so each arrives: it is no slower, and racecheck can follow it.
        for (int block = 0; block < CLUSTER; ++block) barrier_arrive(shared_address(&shared.freed[stage]), block);
        sum.add(product, tile_max, v_scale);
    }
    return sum;
}

// One block for each 192 padded queries (x) and head (y).
extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1) __cluster_dims__(CLUSTER, 1, 1)
attend(const u8* queries, const float* query_scales, const Tile* tiles, const float2* v_centre, i64 tokens, u32* out) {
    extern __shared__ __align__(1024) Shared memory[];
    Shared& shared = *memory;
    if (threadIdx.x == 0) {
        barrier_init(shared_address(&shared.queries_filled), 1);
        for (u64& barrier : shared.filled) barrier_init(shared_address(&barrier), 1);
        for (u64& barrier : shared.freed) barrier_init(shared_address(&barrier), 128 * CONSUMERS * CLUSTER);
    }
    if (threadIdx.x < sizeof(Stage::zeros) / 4)
        for (Stage& stage : shared.stages) reinterpret_cast<u32*>(stage.zeros)[threadIdx.x] = 0;
    publish_shared();
    cluster_sync();

    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // shows the compiler that a warp agrees on it
    if (group == CONSUMERS) {
        shrink_registers<32>();
        if (threadIdx.x % 128 == 0) produce(shared, queries, tiles, tokens);
    } else {
        grow_registers<160>();
        store(consume(shared, group, query_scales, tokens), v_centre, tokens, out);
    }
    cluster_sync();  // a block must outlive the other's last arrivals on its barriers
}
