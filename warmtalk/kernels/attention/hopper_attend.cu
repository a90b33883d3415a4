// Self-attention over packed queries and tiles. The plain version is hopper_plain.py; see docs/concepts/attention.md.
//
// One block stays on each multiprocessor and takes tasks in turn: 192 queries of one head. Its producer warp streams
// the head's tiles through a ring of stages, sharing each read with the other block of its cluster. Three consumer
// warpgroups of 64 queries each go round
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
    u8 masks[768];  // wgmma reads V as 136 rows. These are the last six, and zero unless there are masks
};

struct Shared {
    Stage stages[STAGES];
    u8 queries[2][QUERIES * DIM];      // this task's and the next one's
    float2 query_scales[QUERIES / 2];  // for each quad's two rows, in codes: there is no register to keep them in
    u64 full[STAGES], empty[STAGES], queries_full[2], queries_empty[2];
};
static_assert(sizeof(Stage) % 1024 == 0, "a swizzled matrix starts on a multiple of 1024 bytes");
static_assert(sizeof(Shared) == 185184, "SHARED_BYTES in hopper.py");
static_assert(QUERIES == 192, "BLOCK_QUERIES in hopper.py");
static_assert(QUERIES * CLUSTER == 384, "CLUSTER_QUERIES in hopper.py");

// Starts out [64, 128] = a [64, 128] b [128, 128]^T in int8, both from shared memory.
__device__ inline void start_qk(int (&out)[64], u64 a, u64 b) {
#define STEP(a, b, add) "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" FIRST_64 "}," a "," b "," add ";"
    asm volatile(MMA_FENCE STEP("%64", "%68", "0") STEP("%65", "%69", "1")
                 STEP("%66", "%70", "1") STEP("%67", "%71", "1") MMA_COMMIT
                 : SIXTY_FOUR("=r", out, 0)
                 : "l"(a), "l"(a + 2), "l"(a + 4), "l"(a + 6), "l"(b), "l"(b + 2), "l"(b + 4), "l"(b + 6) : "memory");
#undef STEP
}

// Starts out [64, 136] = a [64, 128] b [136, 128]^T in e4m3. Word 2j + r of `a` is row g + 8r, from column 16j + 4t.
__device__ inline void start_pv(float (&out)[68], const u32 (&a)[16], u64 b) {
#define STEP(a, b, add) \
    "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" FIRST_64 ",%64,%65,%66,%67}," a "," b "," add ",1,1;"
    asm volatile(MMA_FENCE STEP("{%68,%69,%70,%71}", "%84", "0") STEP("{%72,%73,%74,%75}", "%85", "1")
                 STEP("{%76,%77,%78,%79}", "%86", "1") STEP("{%80,%81,%82,%83}", "%87", "1") MMA_COMMIT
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
struct Accumulator {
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

// Tasks are numbered head by head. A head has a whole number of clusters' tasks.
struct Problem {
    const u8* queries;
    const float* query_scales;
    const Tile* tiles;
    const float *v_centre;
    u32 tokens, heads, tasks_per_head;
    bf16* out;  // [tokens, heads, DIM]

    // Three masks over the first keys ride in V's spare rows, so the tensor cores also sum the attention under each.
    // Rows 130, 132 and 134 are the masks, which `Accumulator::weights` adds up in lanes 1 to 3. Row 131 marks the keys
    // that they span.
    const u8* mask_rows;  // e4m3 [mask_tiles, 6, KEYS], swizzled
    u32 mask_tiles;
    float* coverage;  // [heads, padded tokens, 4]: 1, then each mask's share of a softmax over those keys alone

    __device__ u32 tile_count() const { return (tokens + KEYS - 1) / KEYS; }
    __device__ bool has(u32 task) const { return task < heads * tasks_per_head; }
    __device__ u32 head(u32 task) const { return task / tasks_per_head; }
    __device__ u32 first_row(u32 task) const { return task % tasks_per_head * QUERIES + fragment_row(); }
};

// This block's nth.
__device__ inline u32 nth_task(u32 n) { return block_index() + n * gridDim.x; }

__device__ inline void store_output(const Accumulator& sum, const Problem& problem, u32 task) {
    const u32 first_row = problem.first_row(task), column = problem.head(task) * DIM + thread_index() % 4 * 8;
    const auto normaliser = [&](int r) { return __fdividef(1, __shfl_sync(~0u, sum.weights[r], 0, 4)); };
    const float scale[2] = {normaliser(0), normaliser(1)};
#pragma unroll
    for (int slice = 0; slice < DIM / 32; ++slice) {
        const Channels centre = load(problem.v_centre + column + 32 * slice);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const u32 row = first_row + 8 * r;
            if (row >= problem.tokens) break;
            Channels y;
#pragma unroll
            for (int c = 0; c < 8; ++c) y.x[c] = sum.values[fragment_element(r, slice, c)] * scale[r] + centre.x[c];
            store(problem.out + u64(row) * problem.heads * DIM + column + 32 * slice, y);
        }
    }
}

// At the masks' last tile, before it is added to the sum. That tile's other keys must stay out of the denominator.
__device__ inline void store_coverage(const Accumulator& sum, const float (&product)[68], const float (&tile_max)[2],
                                      float* coverage, u32 task) {
    const u32 row = task * QUERIES + fragment_row(), lane = thread_index() % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const float weight = exp2_fast((tile_max[r] - sum.reference[r]) / 8);
        const float spanned = __shfl_sync(~0u, product[65 + 2 * r], 1, 4);
        const float covered = sum.weights[r] + weight * (lane ? product[64 + 2 * r] : spanned);
        const float total = fmaxf(__shfl_sync(~0u, covered, 0, 4), 1e-30f);
        coverage[(row + 8 * r) * 4 + lane] = __fdividef(covered, total);
    }
}

// One thread. Each block of the cluster fetches its part of every tile for all of them.
// A wait for an empty buffer passes at once on the first lap.
__device__ inline void produce(Shared& shared, const Problem& problem) {
    constexpr int QUERY_BYTES = QUERIES * DIM, MASK_BYTES = sizeof(Stage::masks), PART = sizeof(Tile) / CLUSTER;
    const u32 offset = blockIdx.x % CLUSTER * PART;
#pragma unroll 1
    for (u32 n = 0, i = 0; problem.has(nth_task(n)); ++n) {
        const u32 queries_full = shared_address(&shared.queries_full[n % 2]);
        const u8* queries = problem.queries + u64(nth_task(n)) * QUERY_BYTES;
        barrier_wait(shared_address(&shared.queries_empty[n % 2]), ~(n / 2) % 2);
        barrier_expect(queries_full, QUERY_BYTES);
        bulk_load(shared_address(shared.queries[n % 2]), queries, QUERY_BYTES, queries_full);

        const Tile* tiles = problem.tiles + problem.head(nth_task(n)) * problem.tile_count();
#pragma unroll 1
        for (u32 index = 0; index < problem.tile_count(); ++index, ++i) {
            Stage& stage = shared.stages[i % STAGES];
            const u32 full = shared_address(&shared.full[i % STAGES]);
            const bool masked = index < problem.mask_tiles;
            barrier_wait(shared_address(&shared.empty[i % STAGES]), ~(i / STAGES) % 2);
            barrier_expect(full, sizeof(Tile) + masked * MASK_BYTES);
            if (masked)
                bulk_load(shared_address(stage.masks), problem.mask_rows + index * MASK_BYTES, MASK_BYTES, full);
            const u8* part = reinterpret_cast<const u8*>(tiles + index) + offset;
            bulk_load_multicast<CLUSTER>(shared_address(&stage) + offset, part, PART, full);
        }
    }
}

// One warpgroup's share of the block's nth task. `i` counts the tiles that have passed through the ring.
// The scores and the product with V take turns in the same registers.
__device__ inline void consume(Shared& shared, int group, const Problem& problem, u32 n, u32& i) {
    if (thread_index() % 4 == 0) {
        const u32 task = nth_task(n), heads = problem.heads;
        const float* scale = problem.query_scales + problem.first_row(task) * heads + problem.head(task);
        shared.query_scales[threadIdx.x / 4] = {scale[0] * CODES_PER_SCORE, scale[8 * heads] * CODES_PER_SCORE};
    }
    __syncwarp();
    const u64 queries = matrix_descriptor(shared_address(shared.queries) + (n % 2 * QUERIES + group * 64) * DIM);
    barrier_wait(shared_address(&shared.queries_full[n % 2]), n / 2 % 2);

    Accumulator sum;
    const u32 end = i + problem.tile_count(), last_masked = i + problem.mask_tiles - 1;
    const auto add_tile = [&](bool masked) {
        const u32 stage = i % STAGES, keys = shared_address(shared.stages) + stage * u32(sizeof(Stage));
        const Tile& tile = shared.stages[stage].tile;
        barrier_wait(shared_address(&shared.full[stage]), i / STAGES % 2);

        int scores[64];
        start_qk(scores, queries, matrix_descriptor(keys));
        const float k_scale = tile.k_scale[threadIdx.x % 4];
        const float2 q_scale = shared.query_scales[threadIdx.x / 4];
        const float scale[2] = {q_scale.x * k_scale, q_scale.y * k_scale};
        wait_for_mma(scores);

        u32 p[16];
        const float tile_max[2] = {max_score(scores, 0, scale[0]), max_score(scores, 1, scale[1])};
        exponentiate(p, scores, 0, scale[0], tile_max[0]);
        exponentiate(p, scores, 1, scale[1], tile_max[1]);

        float product[68];
        start_pv(product, p, matrix_descriptor(keys + u32(sizeof tile.k)));
        const float v_scale = tile.v_scale;
        sum.rescale_for(tile_max);
        wait_for_mma(product);

        // Each lane read the stage's scales, so each arrives: it is no slower, and racecheck can follow it.
        for (int block = 0; block < CLUSTER; ++block) barrier_arrive(shared_address(&shared.empty[stage]), block);
        if (masked && i == last_masked) store_coverage(sum, product, tile_max, problem.coverage, nth_task(n));
        sum.add(product, tile_max, v_scale);
    };
#pragma unroll 1
    for (; problem.mask_tiles && i <= last_masked; ++i) add_tile(true);
#pragma unroll 1
    for (; i != end; ++i) add_tile(false);
    barrier_arrive(shared_address(&shared.queries_empty[n % 2]));
    store_output(sum, problem, nth_task(n));
    __syncwarp();  // before the quad's scales are overwritten
}

__device__ __forceinline__ void run(const Problem& problem) {
    extern __shared__ __align__(1024) Shared memory[];
    Shared& shared = *memory;
    if (threadIdx.x == 0) {
        for (u64& barrier : shared.queries_full) barrier_init(shared_address(&barrier), 1);
        for (u64& barrier : shared.queries_empty) barrier_init(shared_address(&barrier), 128 * CONSUMERS);
        for (u64& barrier : shared.full) barrier_init(shared_address(&barrier), 1);
        for (u64& barrier : shared.empty) barrier_init(shared_address(&barrier), 128 * CONSUMERS * CLUSTER);
    }
    if (threadIdx.x < sizeof(Stage::masks) / 4)
        for (Stage& stage : shared.stages) reinterpret_cast<u32*>(stage.masks)[threadIdx.x] = 0;
    fence_shared();
    cluster_sync();

    const int group = warpgroup_index();
    if (group == CONSUMERS) {
        shrink_registers<32>();
        if (threadIdx.x % 128 == 0) produce(shared, problem);
    } else {
        grow_registers<160>();
#pragma unroll 1
        for (u32 n = 0, i = 0; problem.has(nth_task(n)); ++n) consume(shared, group, problem, n, i);
    }
    cluster_sync();  // a block must outlive the other's last arrivals on its barriers
}

// Without masks, the compiler drops all that they cost.
#define KERNEL(name, ...)                                                                                       \
    extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1) __cluster_dims__(CLUSTER, 1, 1)      \
    name(const u8* queries, const float* query_scales, const Tile* tiles, const float* v_centre, i64 tokens,    \
         i64 heads, i64 tasks_per_head, __VA_ARGS__)
#define RUN(...) \
    run({queries, query_scales, tiles, v_centre, u32(tokens), u32(heads), u32(tasks_per_head), __VA_ARGS__})

KERNEL(attend, bf16* out) { RUN(out); }

KERNEL(attend_with_masks, bf16* out, const u8* mask_rows, i64 mask_tiles, float* coverage) {
    RUN(out, mask_rows, u32(mask_tiles), coverage);
}
