// Attention to the text plus attention to the image, in bf16. The plain version is in cross_attention.py.
//
// A block keeps to one head, and takes 128 queries at a time. The head's keys and values stay in shared memory if they
// fit, which they do for a prompt of up to 127 tokens; otherwise they go round it as a ring. Two consumer warpgroups of
// 64 queries run out of step, so that one's softmax hides under the other's products.
#include "ptx.cuh"

constexpr int DIM = 128;
constexpr int KEYS = 64;  // in a tile
constexpr int CONSUMERS = 2;
constexpr int QUERIES = 64 * CONSUMERS;
constexpr int STAGES = 7;

constexpr float EPSILON = 1e-6f;
constexpr float LOG2_E = 1.44269504f;
constexpr float LOGITS_PER_SCORE = LOG2_E * 0.0883883476f;  // in base 2, over sqrt(DIM)

// Channels are in the order of `fragment_column`, and padding is zero.
struct Operands {
    u8 k[2][KEYS * 128];  // bf16 [half of the channels][key, channel], swizzled; times the query norm's weight
    u8 v[DIM * 128];      // bf16 [channel, key], swizzled
};

// Tiles are [heads, text tiles then image tiles].
struct Tile {
    Operands operands;
    float bias[KEYS];  // on each key's logit, in base 2; -inf for padding
};

struct Shared {
    Operands operands[STAGES];
    float2 bias[STAGES][KEYS / 2];
    u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == 231280, "SHARED_BYTES in hopper_cross_attention.py");
static_assert(sizeof(Tile) == 33024, "TILE_BYTES in hopper_cross_attention.py");
static_assert(KEYS == 64, "TILE_KEYS in hopper_cross_attention.py");
static_assert(QUERIES == 128, "BLOCK_QUERIES in hopper_cross_attention.py");

__device__ inline int tile_count(i64 keys) { return (int(keys) + KEYS - 1) / KEYS; }

// One block for each tile (x) and head (y). Also writes the largest magnitude among its values, [heads, tiles].
extern "C" __global__ void __launch_bounds__(256)
pack(const bf16* text_k, const bf16* text_v, const float* text_bias, i64 text_keys, const bf16* image_k,
     const bf16* image_v, i64 image_keys, const float* weight, Tile* tiles, float* v_amax) {
    const bool text = blockIdx.x < tile_count(text_keys);
    const int first = (text ? blockIdx.x : blockIdx.x - tile_count(text_keys)) * KEYS;
    const int real_keys = (text ? text_keys : image_keys) - first, width = gridDim.y * DIM;
    const bf16* k = (text ? text_k : image_k) + first * width + blockIdx.y * DIM;
    const bf16* v = (text ? text_v : image_v) + first * width + blockIdx.y * DIM;
    Tile& tile = tiles[blockIdx.y * gridDim.x + blockIdx.x];

    const int pair = threadIdx.x % 64 * 2;
    const float2 gain = *reinterpret_cast<const float2*>(weight + blockIdx.y * DIM + pair);
#pragma unroll
    for (int i = 0; i < KEYS; i += 4) {
        const int key = i + threadIdx.x / 64;
        const u32 word = key < real_keys ? __ldg(reinterpret_cast<const u32*>(k + key * width + pair)) : 0;
        u8* to = tile.operands.k[pair / 64] + swizzled(key, fragment_column(pair) % 64 * 2);
        *reinterpret_cast<u32*>(to) = to_bf16(low_bf16(word) * gain.x, high_bf16(word) * gain.y);
    }

    const int channel = threadIdx.x % DIM;
    float amax = 0;
#pragma unroll
    for (int i = 0; i < KEYS; i += 16) {
        const int key = i + threadIdx.x / DIM * 8;
        Channels values;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            values.x[j] = low_bf16(key + j < real_keys ? __ldg(v + (key + j) * width + channel) : 0);
            amax = max_or_nan(amax, fabsf(values.x[j]));
        }
        store(reinterpret_cast<bf16*>(tile.operands.v + swizzled(fragment_column(channel), key * 2)), values);
    }

    __shared__ float warp_amax[8];
    amax = max_of_lanes<32>(amax);
    if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = amax;
    __syncthreads();
    for (float other : warp_amax) amax = max_or_nan(amax, other);
    if (threadIdx.x == 0) v_amax[blockIdx.y * gridDim.x + blockIdx.x] = amax;

    if (const int key = threadIdx.x; key < KEYS)
        tile.bias[key] = key >= real_keys ? -infinity() : text && text_bias ? text_bias[first + key] * LOG2_E : 0;
}

// Word 2j + r of a left operand is row g + 8r, columns 8j + 2t and 8j + 2t + 1 (see ptx.cuh).

// Starts out [64, 64] = q [64, 128] k [64, 128]^T.
__device__ inline void start_qk(float (&out)[32], const u32 (&q)[32], u64 k) {
#define STEP(a, b, add) "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32 "}," a "," b "," add ",1,1,0;"
    constexpr int HALF = sizeof(Operands::k) / 2 / 16;
    asm volatile(MMA_FENCE STEP("{%32,%33,%34,%35}", "%64", "0") STEP("{%36,%37,%38,%39}", "%65", "1")
                 STEP("{%40,%41,%42,%43}", "%66", "1") STEP("{%44,%45,%46,%47}", "%67", "1")
                 STEP("{%48,%49,%50,%51}", "%68", "1") STEP("{%52,%53,%54,%55}", "%69", "1")
                 STEP("{%56,%57,%58,%59}", "%70", "1") STEP("{%60,%61,%62,%63}", "%71", "1") MMA_COMMIT
                 : THIRTY_TWO("=f", out, 0)
                 : THIRTY_TWO("r", q, 0), "l"(k), "l"(k + 2), "l"(k + 4), "l"(k + 6),
                   "l"(k + HALF), "l"(k + HALF + 2), "l"(k + HALF + 4), "l"(k + HALF + 6) : "memory");
#undef STEP
}

// Starts out [64, 128] += p [64, 64] v [128, 64]^T.
__device__ inline void start_pv(float (&out)[64], const u32 (&p)[16], u64 v) {
#define STEP(a, b) "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_64 "}," a "," b ",1,1,1,0;"
    asm volatile(MMA_FENCE STEP("{%64,%65,%66,%67}", "%80") STEP("{%68,%69,%70,%71}", "%81")
                 STEP("{%72,%73,%74,%75}", "%82") STEP("{%76,%77,%78,%79}", "%83") MMA_COMMIT
                 : SIXTY_FOUR("+f", out, 0)
                 : SIXTEEN("r", p, 0), "l"(v), "l"(v + 2), "l"(v + 4), "l"(v + 6) : "memory");
#undef STEP
}

struct Problem {
    const bf16* q;       // [tokens, heads, DIM], before its RMS norm
    const float* norms;  // of each token's queries
    const Tile* tiles;
    const float* v_amax;
    int tokens, text_tiles, all_tiles;

    __device__ bool resident() const { return all_tiles <= STAGES; }

    // Of a thread's first eight channels in a row of the queries or of the output.
    __device__ i64 offset(int row) const { return (i64(row) * gridDim.y + blockIdx.y) * DIM + threadIdx.x % 4 * 8; }
};

// A thread's share of 64 queries.
struct Queries {
    uint4 words[2][4];
    float norms[2];

    __device__ void load(const Problem& problem, int row) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const int token = min(row + 8 * r, problem.tokens - 1);
#pragma unroll
            for (int i = 0; i < 4; ++i) words[r][i] = load_early(problem.q + problem.offset(token) + 32 * i);
            norms[r] = __ldg(problem.norms + token);
        }
    }

    __device__ void as_operand(u32 (&q)[32], float (&scale)[2]) const {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            scale[r] = rsqrtf(__fdividef(norms[r] * norms[r], gridDim.y * DIM) + EPSILON) * LOGITS_PER_SCORE;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                u32* to = q + 8 * i + r;
                to[0] = words[r][i].x, to[2] = words[r][i].y, to[4] = words[r][i].z, to[6] = words[r][i].w;
            }
        }
    }
};

// One softmax, over the next `count` tiles. `i` counts the tiles that have passed through the ring.
__device__ inline void attend(float (&out)[64], const u32 (&q)[32], const float (&scale)[2], Shared& shared, u32& i,
                              int count) {
    float row_max[2] = {-infinity(), -infinity()}, row_sum[2] = {};
#pragma unroll
    for (float& x : out) x = 0;
#pragma unroll 1
    for (const u32 end = i + count; i < end; ++i) {
        const u32 stage = i % STAGES;
        const Operands& tile = shared.operands[stage];
        barrier_wait(shared_address(&shared.full[stage]), i / STAGES % 2);

        float scores[32];
        start_qk(scores, q, matrix_descriptor(shared_address(tile.k)));
        float2 bias[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) bias[j] = shared.bias[stage][4 * j + threadIdx.x % 4];
        wait_for_mma(scores);

        u32 p[16];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            float *x = scores + 2 * r, new_max = row_max[r];
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                x[4 * j] = x[4 * j] * scale[r] + bias[j].x, x[4 * j + 1] = x[4 * j + 1] * scale[r] + bias[j].y;
                new_max = fmaxf(new_max, fmaxf(x[4 * j], x[4 * j + 1]));
            }
            new_max = max_of_quad(new_max);
            const float rescale = exp2_fast(row_max[r] - new_max);
            row_max[r] = new_max, row_sum[r] *= rescale;
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                const float a = exp2_fast(x[4 * j] - new_max), b = exp2_fast(x[4 * j + 1] - new_max);
                p[2 * j + r] = to_bf16(a, b), row_sum[r] += a + b;
            }
#pragma unroll
            for (int j = 2 * r; j < 64; j += 4) out[j] *= rescale, out[j + 1] *= rescale;
        }
        start_pv(out, p, matrix_descriptor(shared_address(tile.v)));
        wait_for_mma(out);
        barrier_arrive(shared_address(&shared.empty[stage]));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const float multiplier = __fdividef(1, sum_of_quad(row_sum[r]));
#pragma unroll
        for (int j = 2 * r; j < 64; j += 4) out[j] *= multiplier, out[j + 1] *= multiplier;
    }
}

// An attention's result is a weighted mean of its values, so the sum of two is at most twice the largest value.
__device__ inline float fp8_scale(const Problem& problem) {
    float amax = 1e-12f;
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < problem.all_tiles * gridDim.y; i += 32)
        amax = max_or_nan(amax, __ldg(problem.v_amax + i));
    return max_of_lanes<32>(amax) * (2.f / 448);
}

// One warpgroup. With an `out_scale` [tokens], `out` is e4m3; with none, bf16.
__device__ inline void consume(Shared& shared, const Problem& problem, void* out, float* out_scale) {
    Queries next;
    next.load(problem, blockIdx.x * QUERIES + fragment_row());
    const float fp8_step = out_scale ? fp8_scale(problem) : 1, multiplier = __fdividef(1, fp8_step);
    u32 i = 0;
#pragma unroll 1
    for (int first_row = blockIdx.x * QUERIES; first_row < problem.tokens; first_row += gridDim.x * QUERIES) {
        u32 q[32], from_text[32];
        float scale[2], result[64];
        next.as_operand(q, scale);
        next.load(problem, first_row + gridDim.x * QUERIES + fragment_row());

        if (problem.resident()) i = 0;
        attend(result, q, scale, shared, i, problem.text_tiles);
#pragma unroll
        for (int j = 0; j < 32; ++j) from_text[j] = to_bf16(result[2 * j], result[2 * j + 1]);
        attend(result, q, scale, shared, i, problem.all_tiles - problem.text_tiles);

#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const int row = first_row + fragment_row() + 8 * r;
            if (row >= problem.tokens) break;
#pragma unroll
            for (int slice = 0; slice < 4; ++slice) {
                const u32* pair = from_text + 8 * slice + r;
                Channels y = unpack({pair[0], pair[2], pair[4], pair[6]});
#pragma unroll
                for (int c = 0; c < 8; ++c) y.x[c] = (y.x[c] + result[fragment_element(r, slice, c)]) * multiplier;
                const i64 offset = problem.offset(row) + 32 * slice;
                out_scale ? store(static_cast<u8*>(out) + offset, y) : store(static_cast<bf16*>(out) + offset, y);
            }
            if (out_scale && blockIdx.y == 0 && threadIdx.x % 4 == 0) out_scale[row] = fp8_step;
        }
    }
}

// One thread.
__device__ inline void produce(Shared& shared, const Problem& problem) {
    u32 i = 0;
#pragma unroll 1
    for (int first_row = blockIdx.x * QUERIES; first_row < problem.tokens; first_row += gridDim.x * QUERIES) {
#pragma unroll 1
        for (int index = 0; index < problem.all_tiles; ++index, ++i) {
            const u32 stage = i % STAGES, full = shared_address(&shared.full[stage]);
            if (i >= STAGES) barrier_wait(shared_address(&shared.empty[stage]), ~(i / STAGES) % 2);
            barrier_expect(full, sizeof(Tile));
            const Tile* tile = problem.tiles + blockIdx.y * problem.all_tiles + index;
            bulk_load(shared_address(&shared.operands[stage]), &tile->operands, sizeof tile->operands, full);
            bulk_load(shared_address(shared.bias[stage]), tile->bias, sizeof tile->bias, full);
        }
        if (problem.resident()) return;
    }
}

// A few blocks (x) for each head (y).
extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
cross_attend(const bf16* q, const float* norms, const Tile* tiles, const float* v_amax, i64 tokens,
             i64 text_tiles, i64 all_tiles, void* out, float* out_scale) {
    extern __shared__ __align__(1024) Shared memory[];
    Shared& shared = *memory;
    if (threadIdx.x == 0) {
        for (u64& barrier : shared.full) barrier_init(shared_address(&barrier), 1);
        for (u64& barrier : shared.empty) barrier_init(shared_address(&barrier), 128 * CONSUMERS);
    }
    fence_shared();
    __syncthreads();

    const Problem problem = {q, norms, tiles, v_amax, int(tokens), int(text_tiles), int(all_tiles)};
    if (warpgroup_index() == CONSUMERS) {
        shrink_registers<24>();
        if (threadIdx.x % 128 == 0) produce(shared, problem);
    } else {
        grow_registers<240>();
        consume(shared, problem, out, out_scale);
    }
}
