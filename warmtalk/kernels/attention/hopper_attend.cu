// Self-attention over packed queries and tiles. The plain version is hopper_plain.py; see docs/concepts/attention.md.
//
// A block takes 192 queries of one head. Its producer warp streams the head's tiles through a ring of stages, sharing
// each read with the other block of its cluster. Three consumer warpgroups of 64 queries each go round
//     scores = Q K^T  ->  P = softmax of this tile alone  ->  P V  ->  add to the fp32 sum,
// out of step, so that the tensor cores work for two of them while the third does its arithmetic.
#include "hopper_layout.cuh"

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
    u8 masks[768];  // wgmma reads V as 136 rows. These are the last six, and zero unless there are `Masks`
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

// Starts out [64, 128] = a [64, 128] b [128, 128]^T in int8, both from shared memory.
__device__ inline void start_product(int (&out)[64], u64 a, u64 b) {
#define STEP(a, b, add) "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" FIRST_64 "}," a "," b "," add ";"
    asm volatile(BEGIN STEP("%64", "%68", "0") STEP("%65", "%69", "1")
                 STEP("%66", "%70", "1") STEP("%67", "%71", "1") COMMIT
                 : SIXTY_FOUR("=r", out, 0)
                 : "l"(a), "l"(a + 2), "l"(a + 4), "l"(a + 6), "l"(b), "l"(b + 2), "l"(b + 4), "l"(b + 6) : "memory");
#undef STEP
}

// Starts out [64, 136] = a [64, 128] b [136, 128]^T in e4m3. Word 2j + r of `a` is row g + 8r, from column 16j + 4t.
__device__ inline void start_product(float (&out)[68], const u32 (&a)[16], u64 b) {
#define STEP(a, b, add) \
    "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" FIRST_64 ",%64,%65,%66,%67}," a "," b "," add ",1,1;"
    asm volatile(BEGIN STEP("{%68,%69,%70,%71}", "%84", "0") STEP("{%72,%73,%74,%75}", "%85", "1")
                 STEP("{%76,%77,%78,%79}", "%86", "1") STEP("{%80,%81,%82,%83}", "%87", "1") COMMIT
                 : SIXTY_FOUR("=f", out, 0), FOUR("=f", out, 64)
                 : SIXTEEN("r", a, 0), "l"(b), "l"(b + 2), "l"(b + 4), "l"(b + 6) : "memory");
#undef STEP
}

// In what follows, r picks one of a thread's two rows; a quad of lanes holds the whole row (see ptx.cuh).

__device__ inline float max_score(const int (&scores)[64], int r, float scale) {
    const int* x = scores + 2 * r;
    int even = max(x[0], x[1]), odd = max(x[4], x[5]);
#pragma unroll
    for (int i = 8; i < 64; i += 8) {
        even = __vimax3_s32(even, x[i], x[i + 1]);
        odd = __vimax3_s32(odd, x[i + 4], x[i + 5]);
    }
    return max_of_quad(max(even, odd) * scale);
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

__device__ inline int first_row() { return blockIdx.x * QUERIES + fragment_row(); }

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

// Three masks over the first keys ride in V's spare rows, so the tensor cores also sum the attention under each.
// Rows 130, 132 and 134 are the masks, which `Sum::weights` adds up in lanes 1 to 3. Row 131 marks the keys they span.
struct Masks {
    const u8* rows;   // e4m3 [tiles, 6, KEYS], swizzled
    int tiles;
    float* coverage;  // [heads, padded tokens, 4]: 1, then each mask's share of a softmax over those keys alone
};

// At the masks' last tile, before it is added to the sum. That tile's other keys must stay out of the denominator.
__device__ inline void store_coverage(const Sum& sum, const float (&product)[68], const float (&tile_max)[2],
                                      float* coverage) {
    const int row = first_row(), lane = thread_index() % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const float weight = exp2_fast((tile_max[r] - sum.reference[r]) / 8);
        const float spanned = __shfl_sync(~0u, product[65 + 2 * r], 1, 4);
        const float covered = sum.weights[r] + weight * (lane ? product[64 + 2 * r] : spanned);
        const float total = fmaxf(__shfl_sync(~0u, covered, 0, 4), 1e-30f);
        coverage[(i64(blockIdx.y) * gridDim.x * QUERIES + row + 8 * r) * 4 + lane] = __fdividef(covered, total);
    }
}

// One thread. Each block of the cluster fetches its part of every tile for all of them.
__device__ inline void produce(Shared& shared, const u8* queries, const Tile* tiles, int tokens, Masks masks) {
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
        constexpr int MASKS = sizeof(Stage::masks);
        const bool masked = int(i) < masks.tiles;
        barrier_expect(filled, sizeof(Tile) + masked * MASKS);
        if (masked) copy(shared_address(shared.stages[stage].masks), masks.rows + i * MASKS, MASKS, filled);
        const u8* part = reinterpret_cast<const u8*>(tiles + i) + offset;
        copy_to_cluster<CLUSTER>(shared_address(&shared.stages[stage]) + offset, part, PART, filled);
    }
}

// One warpgroup. The scores and the product with V take turns in the same registers.
__device__ inline Sum consume(Shared& shared, int group, const float* query_scales, int tokens, Masks masks) {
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
        if (masks.tiles && i + 1 == masks.tiles) store_coverage(sum, product, tile_max, masks.coverage);
        sum.add(product, tile_max, v_scale);
    }
    return sum;
}

__device__ __forceinline__ void run(const u8* queries, const float* query_scales, const Tile* tiles,
                                    const float2* v_centre, int tokens, u32* out, Masks masks) {
    extern __shared__ __align__(1024) Shared memory[];
    Shared& shared = *memory;
    if (threadIdx.x == 0) {
        barrier_init(shared_address(&shared.queries_filled), 1);
        for (u64& barrier : shared.filled) barrier_init(shared_address(&barrier), 1);
        for (u64& barrier : shared.freed) barrier_init(shared_address(&barrier), 128 * CONSUMERS * CLUSTER);
    }
    if (threadIdx.x < sizeof(Stage::masks) / 4)
        for (Stage& stage : shared.stages) reinterpret_cast<u32*>(stage.masks)[threadIdx.x] = 0;
    publish_shared();
    cluster_sync();

    const int group = warpgroup_index();
    if (group == CONSUMERS) {
        shrink_registers<32>();
        if (threadIdx.x % 128 == 0) produce(shared, queries, tiles, tokens, masks);
    } else {
        grow_registers<160>();
        store(consume(shared, group, query_scales, tokens, masks), v_centre, tokens, out);
    }
    cluster_sync();  // a block must outlive the other's last arrivals on its barriers
}

// One block for each 192 padded queries (x) and head (y).
#define KERNEL extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1) __cluster_dims__(CLUSTER, 1, 1)

KERNEL attend(const u8* queries, const float* query_scales, const Tile* tiles, const float2* v_centre, i64 tokens,
              u32* out) {
    run(queries, query_scales, tiles, v_centre, tokens, out, {});
}

KERNEL attend_with_masks(const u8* queries, const float* query_scales, const Tile* tiles, const float2* v_centre,
                         i64 tokens, u32* out, const u8* mask_rows, i64 mask_tiles, float* coverage) {
    run(queries, query_scales, tiles, v_centre, tokens, out, {mask_rows, int(mask_tiles), coverage});
}
