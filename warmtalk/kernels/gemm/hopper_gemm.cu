// y [m, n] = x [m, k] weight [n, k]^T in e4m3 or int8, with an epilogue. docs/concepts/gemm.md explains the design.
//
// One block stays on each multiprocessor and takes 128 x 256 tiles in turn. Its producer thread streams operands
// through a ring of stages; the two blocks of a cluster work on the same columns, and share each read of the weight.
// Two consumer warpgroups of 64 rows each write one tile out, a slice at a time, under the next tile's first products.
#include "hopper_epilogue.cuh"

constexpr int CONSUMERS = 2;
constexpr int TILE_M = 64 * CONSUMERS;
constexpr int TILE_K = 128;
constexpr int CLUSTER = 2;
constexpr int STAGES = 4;
constexpr int BAND = 10;  // tiles across: few enough for their weights to stay in L2 while the rows pass

struct Stage {
    u8 x[TILE_M * TILE_K], weight[TILE_N * TILE_K];
};

struct Shared {
    Stage stages[STAGES];
    u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == 196672, "SHARED_BYTES in hopper.py");
static_assert(TILE_M == 128, "TILE_M in hopper.py");
static_assert(TILE_N == 256, "TILE_N in hopper.py");
static_assert(TILE_K == 128, "TILE_K in hopper.py");
static_assert(CLUSTER == 2, "CLUSTER in hopper.py");

// The tiles of whole clusters are numbered row by row within a band, and band by band.
struct Problem {
    int m, n, k;

    __device__ int steps() const { return max((k + TILE_K - 1) / TILE_K, SLICES); }  // any extra ones add zeros
    __device__ u32 tiles_down() const { return (m + CLUSTER * TILE_M - 1) / u32(CLUSTER * TILE_M); }
    __device__ u32 tiles_across() const { return (n + TILE_N - 1) / u32(TILE_N); }
    __device__ u32 tiles() const { return tiles_down() * tiles_across(); }

    struct Origin {
        int row, column;
    };

    __device__ Origin origin(u32 tile) const {
        const u32 first = tile / (BAND * tiles_down()) * BAND, width = min(BAND, tiles_across() - first);
        tile -= first * tiles_down();
        return {int(tile / width * CLUSTER + blockIdx.x % CLUSTER) * TILE_M, int(first + tile % width) * TILE_N};
    }
};

// Starts accumulator [64, 256] = a [64, 128] b [256, 128]^T, or with `add`, adds that to them.
// The accumulators' type selects the operands': float for e4m3, and int for int8.
#define START_MMA(kind)                                                                                       \
    asm volatile("{ .reg .pred add; setp.ne.u32 add, %136, 0;"                                                \
                 MMA_FENCE STEP("%128", "%132", "add") STEP("%129", "%133", "1")                              \
                 STEP("%130", "%134", "1") STEP("%131", "%135", "1") MMA_COMMIT "}"                           \
                 : SIXTY_FOUR(kind, accumulator, 0), SIXTY_FOUR(kind, accumulator, 64)                        \
                 : "l"(a), "l"(a + 2), "l"(a + 4), "l"(a + 6), "l"(b), "l"(b + 2), "l"(b + 4), "l"(b + 6),    \
                   "r"(u32(add)) : "memory")

__device__ inline void start_mma(float (&accumulator)[128], u64 a, u64 b, bool add) {
#define STEP(a, b, add) "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {" FIRST_128 "}," a "," b "," add ",1,1;"
    START_MMA("+f");
#undef STEP
}

__device__ inline void start_mma(int (&accumulator)[128], u64 a, u64 b, bool add) {
#define STEP(a, b, add) "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {" FIRST_128 "}," a "," b "," add ";"
    START_MMA("+r");
#undef STEP
}

// One thread. The weight's map reorders the 32 rows of each slice (see hopper.py), so each slice is a copy of its own.
__device__ inline void produce(Shared& shared, const TensorMap& x, const TensorMap& weight, const Problem& problem) {
    constexpr int PART = TILE_N / CLUSTER;
    const int part = blockIdx.x % CLUSTER * PART;
    u32 i = 0;
#pragma unroll 1
    for (u32 tile = blockIdx.x / CLUSTER; tile < problem.tiles(); tile += gridDim.x / CLUSTER) {
        const auto [row, column] = problem.origin(tile);
#pragma unroll 1
        for (int k = 0; k < problem.steps() * TILE_K; k += TILE_K, ++i) {
            Stage& stage = shared.stages[i % STAGES];
            const u32 full = shared_address(&shared.full[i % STAGES]);
            barrier_wait(shared_address(&shared.empty[i % STAGES]), ~(i / STAGES) % 2);  // at once on the first lap
            barrier_expect(full, sizeof(Stage));
            tma_load(shared_address(stage.x), x, int2{k, row}, full);
#pragma unroll
            for (int offset = 0; offset < PART; offset += SLICE) {
                const u32 to = shared_address(stage.weight + (part + offset) * TILE_K);
                tma_load_multicast<CLUSTER>(to, weight, {k, 0, (column + part + offset) / 8, 0}, full);
            }
        }
    }
}

// One warpgroup.
template <class Sum, class Epilogue>
__device__ inline void consume(Shared& shared, int group, const Problem& problem, PendingTile<Epilogue>& pending) {
    Sum accumulator[128];
    u32 i = 0;
    const auto release_previous_stage = [&] {
        const int block = threadIdx.x % 32;
        if (block < CLUSTER) barrier_arrive(shared_address(&shared.empty[(i - 1) % STAGES]), block);
    };
    const auto multiply = [&](bool add) {
        const Stage& stage = shared.stages[i % STAGES];
        barrier_wait(shared_address(&shared.full[i % STAGES]), i / STAGES % 2);
        const u32 x = shared_address(stage.x + group * 64 * TILE_K);
        start_mma(accumulator, matrix_descriptor(x), matrix_descriptor(shared_address(stage.weight)), add);
        if (add) wait_for_previous_mma(), release_previous_stage();
        ++i;
    };

    pending.fragment = {problem.m, problem.n, problem.m, problem.n};  // none yet
#pragma unroll 1
    for (u32 tile = blockIdx.x / CLUSTER; tile < problem.tiles(); tile += gridDim.x / CLUSTER) {
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            pending.fetch(slice);
            multiply(slice > 0);
            pending.write(slice);
        }
#pragma unroll 1
        for (int step = SLICES; step < problem.steps(); ++step) multiply(true);

        const auto [row, column] = problem.origin(tile);
        const Fragment fragment = {row + fragment_row(), column + int(thread_index() % 4 * 8), problem.m, problem.n};
        wait_for_mma(accumulator);
        release_previous_stage();
        pending.hold(accumulator, fragment);
    }
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) pending.fetch(slice), pending.write(slice);
}

template <class Sum, class Epilogue>
__device__ inline void gemm(const TensorMap& x, const TensorMap& weight, Problem problem,
                            PendingTile<Epilogue> pending) {
    extern __shared__ __align__(1024) Shared memory[];
    Shared& shared = *memory;
    if (threadIdx.x == 0) {
        for (u64& barrier : shared.full) barrier_init(shared_address(&barrier), 1);
        for (u64& barrier : shared.empty) barrier_init(shared_address(&barrier), 4 * CONSUMERS * CLUSTER);  // warps
    }
    fence_shared();
    cluster_sync();

    const int group = warpgroup_index();
    if (group == CONSUMERS) {
        shrink_registers<24>();
        if (threadIdx.x % 128 == 0) produce(shared, x, weight, problem);
    } else {
        grow_registers<240>();
        consume<Sum>(shared, group, problem, pending);
    }
    cluster_sync();  // a block must outlive the other's last arrivals on its barriers
}

// The kernels differ only in their operands' format and in their epilogues, whose parameters come last.
#define KERNEL(name, ...)                                                                                     \
    extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1) __cluster_dims__(CLUSTER, 1, 1)    \
    name(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, i64 m, i64 n, i64 k,  \
         const float* x_scale, const float* weight_scale, const bf16* bias, __VA_ARGS__)
#define RUN(Sum, Epilogue, ...) \
    gemm<Sum, Epilogue>(x, weight, {int(m), int(n), int(k)}, {x_scale, weight_scale, bias, {__VA_ARGS__}})

KERNEL(fp8_linear, bf16* out, float* norms) { RUN(float, Store, out, norms); }
KERNEL(fp8_linear_residual, bf16* out, const bf16* residual) { RUN(float, AddResidual, out, residual); }
KERNEL(fp8_linear_gelu, u8* out, const float* out_scale) { RUN(float, GeluQuantise, out, out_scale); }
KERNEL(int8_linear, bf16* out, float* norms) { RUN(int, Store, out, norms); }
KERNEL(int8_linear_residual, bf16* out, const bf16* residual) { RUN(int, AddResidual, out, residual); }
KERNEL(int8_linear_gelu, u8* out, const float* out_scale) { RUN(int, GeluQuantise, out, out_scale); }
