// The autoencoder's 3x3x3 convolutions at high resolution, with the `Epilogue` of epilogue.py.
//
// One block stays on each multiprocessor and takes patches of a frame in turn, with all their output channels. Its
// producer thread copies a patch and its halo once, and wgmma reads all nine shifts of it in place: a copy for each
// tap would make L2 the limit. Two consumer warpgroups take eight columns each, out of step, so that one's epilogue
// hides under the other's products.
#include "ptx.cuh"

constexpr int CONSUMERS = 2;
constexpr int COLUMNS = 8 * CONSUMERS;
constexpr int DEPTH = 32;           // input channels in a step, which takes one row of three taps
constexpr int PLANES = DEPTH / 8;   // of eight channels each, so a pixel or an output has 16 bytes in a plane
constexpr int PITCH = COLUMNS + 2;  // pixels in a row of a patch
constexpr int PATCHES = 3;
constexpr int LEAD = 2;  // steps by which the first consumer starts ahead

template <int OUTPUTS>
struct Shared {
    static constexpr int N = OUTPUTS < 8 ? 8 : OUTPUTS;
    static constexpr int TILES = N <= 96 ? 4 : 2;  // of 8 x 8 pixels for each consumer: up to 192 sums in a thread
    static constexpr int ROWS = 8 * TILES;
    static constexpr int STAGES = N <= 96 ? 6 : 4;
    static constexpr int PLANE = ((ROWS + 2) * PITCH + 7) / 8 * 8;  // pixels, up to a multiple of 128 bytes

    uint4 patches[PATCHES][PLANES][PLANE];
    uint4 weights[STAGES][3][PLANES][N];
    u64 full[STAGES], empty[STAGES];  // a patch arrives with the first of its three steps
    static_assert(STAGES <= 3 * PATCHES - 2, "once a stage is empty, so is the oldest patch");
};
static_assert(sizeof(Shared<96>) == 228960, "SHARED_BYTES in hopper_convolution.py");
static_assert(sizeof(Shared<192>) <= sizeof(Shared<96>));
static_assert(Shared<96>::ROWS == 32, "NARROW_ROWS in hopper_convolution.py");
static_assert(Shared<192>::ROWS == 16, "WIDE_ROWS in hopper_convolution.py");
static_assert(COLUMNS == 16, "COLUMNS in hopper_convolution.py");
static_assert(DEPTH == 32, "DEPTH in hopper_convolution.py");

// wgmma's description of a matrix with no swizzle, in units of 16 bytes. Eight adjacent rows of a plane are contiguous,
// and may start anywhere, so a tap's shift is only an address.
__device__ inline u64 planar_descriptor(const uint4* first, u32 to_next_plane, u32 to_next_eight_rows) {
    return u64(to_next_eight_rows) << 32 | to_next_plane << 16 | shared_address(first) / 16 % (1 << 14);
}

// Starts sums [64, n] += a [64, 16] b [n, 16]^T. The pointer only selects the type.
#define DEFINE_MMA(T, n, operands, ...)                                                                       \
    __device__ inline void start_mma(const T*, float (&sums)[n / 2], u64 a, u64 b) {                          \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #T "." #T " " operands ",1,1,1,0,0;"   \
                     : __VA_ARGS__ : "l"(a), "l"(b) : "memory");                                              \
    }
#define DEFINE_MMAS(T)                                                                                        \
    DEFINE_MMA(T, 8, "{%0,%1,%2,%3},%4,%5", FOUR("+f", sums, 0))                                              \
    DEFINE_MMA(T, 96, "{" FIRST_48 "},%48,%49", THIRTY_TWO("+f", sums, 0), SIXTEEN("+f", sums, 32))           \
    DEFINE_MMA(T, 192, "{" FIRST_96 "},%96,%97", SIXTY_FOUR("+f", sums, 0), THIRTY_TWO("+f", sums, 64))
DEFINE_MMAS(bf16)
DEFINE_MMAS(f16)

// Feature maps are [frames, height, width, channels]. The input has two earlier frames in front.
template <class T>
struct Problem {
    const u8* weights;  // each step's in turn
    int frames, height, width, steps;
    const float* bias;
    const T* skip;
    const float* gain;
    T *total, *activated;

    struct Origin {
        int frame, top, left;
    };

    __device__ u32 across() const { return (width + COLUMNS - 1) / u32(COLUMNS); }
    __device__ u32 patches(u32 rows) const { return frames * across() * ((height + rows - 1) / rows); }

    // Frames vary fastest, so that the three patches that read the same pixels share them in L2.
    __device__ Origin origin(u32 patch, u32 rows) const {
        const u32 place = patch / frames;
        return {int(patch % frames), int(place / across() * rows), int(place % across() * COLUMNS)};
    }
};

// One thread's share of a patch: in each tile, two pixels one above the other, and of every 32 channels, eight.
template <class T, int OUTPUTS>
struct Accumulator {
    static constexpr int TILES = Shared<OUTPUTS>::TILES, PIXELS = 2 * TILES, SLICES = OUTPUTS / 32;

    const Problem<T>& problem;
    int frame, top, column;
    u32 first_channel = thread_index() % 4 * (OUTPUTS < 8 ? 2 : 8);
    float sums[TILES][Shared<OUTPUTS>::N / 2] = {};

    __device__ float& sum(int pixel, int slice, int c) {
        return sums[pixel / 2][fragment_element(pixel % 2, slice, c)];
    }

    __device__ int row(int pixel) const { return top + pixel / 2 * 8 + pixel % 2; }
    __device__ bool inside(int pixel) const { return row(pixel) < problem.height && column < problem.width; }

    __device__ u64 offset(int y, int x) const {
        return u64(u32((frame * problem.height + y) * problem.width + x)) * OUTPUTS + first_channel;
    }

    __device__ T* in(T* map, int pixel) const {
        return map + offset(top, column) + u32((row(pixel) - top) * OUTPUTS * problem.width);
    }

    // Before the products, there are registers for all of these loads at once. Clamping saves them a branch each.
    __device__ void start_from_skip() {
#pragma unroll
        for (int i = 0; i < PIXELS * SLICES; ++i) {
            const u64 nearest = offset(min(row(i / SLICES), problem.height - 1), min(column, problem.width - 1));
            const Channels skip = load_channels_early(problem.skip + nearest + i % SLICES * 32);
#pragma unroll
            for (int c = 0; c < 8; ++c) sum(i / SLICES, i % SLICES, c) = skip.x[c];
        }
    }

    __device__ void add_bias_and_store_total() {
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            const Channels bias = load_channels_early(problem.bias + first_channel + 32 * slice);
#pragma unroll
            for (int pixel = 0; pixel < PIXELS; ++pixel) {
                Channels y;
#pragma unroll
                for (int c = 0; c < 8; ++c) y.x[c] = sum(pixel, slice, c) += bias.x[c];
                if (problem.total && inside(pixel)) store_whole(in(problem.total, pixel) + 32 * slice, y);
            }
        }
    }

    __device__ void store_activated() {
        float inverse_norms[PIXELS];
#pragma unroll
        for (int pixel = 0; pixel < PIXELS; ++pixel) {
            float squares = 0;
#pragma unroll
            for (int i = 0; i < SLICES * 8; ++i) squares += sum(pixel, i / 8, i % 8) * sum(pixel, i / 8, i % 8);
            inverse_norms[pixel] = rsqrtf(sum_of_quad(squares) + 1e-24f);
        }
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            const Channels gain = load_channels_early(problem.gain + first_channel + 32 * slice);
#pragma unroll
            for (int pixel = 0; pixel < PIXELS; ++pixel) {
                if (!inside(pixel)) continue;
                Channels y;
#pragma unroll
                for (int c = 0; c < 8; ++c) y.x[c] = silu(gain.x[c] * inverse_norms[pixel] * sum(pixel, slice, c));
                store_whole(in(problem.activated, pixel) + 32 * slice, y);
            }
        }
    }

    // The decoder's last layer has too few channels for slices, and no residual or norm.
    __device__ void store_colours() {
#pragma unroll
        for (int i = 0; i < PIXELS * 2; ++i) {
            const int pixel = i / 2, colour = first_channel + i % 2;
            if (inside(pixel) && colour < OUTPUTS)
                in(problem.total, pixel)[i % 2] = to_bf16(sum(pixel, 0, i % 2) + problem.bias[colour], 0);
        }
    }
};

// One thread. Steps go by time, then by channel, then by the row of taps.
template <class T, int OUTPUTS>
__device__ inline void produce(Shared<OUTPUTS>& shared, const TensorMap& x, const Problem<T>& problem) {
    using S = Shared<OUTPUTS>;
    constexpr int WEIGHT_BYTES = sizeof shared.weights[0], PATCH_BYTES = PLANES * (S::ROWS + 2) * PITCH * 16;
    u32 i = 0;
#pragma unroll 1
    for (u32 patch = blockIdx.x; patch < problem.patches(S::ROWS); patch += gridDim.x) {
        const auto [frame, top, left] = problem.origin(patch, S::ROWS);
        int4 corner = {0, left - 1, top - 1, frame};  // what lies outside the frame reads as zero, which is the padding
#pragma unroll 1
        for (int step = 0; step < problem.steps; ++step, ++i) {
            const u32 stage = i % S::STAGES, full = shared_address(&shared.full[stage]);
            barrier_wait(shared_address(&shared.empty[stage]), ~(i / S::STAGES) % 2);  // at once on the first lap
            barrier_expect(full, WEIGHT_BYTES + (i % 3 ? 0 : PATCH_BYTES));
            bulk_load(shared_address(shared.weights[stage]), problem.weights + step * WEIGHT_BYTES, WEIGHT_BYTES, full);
            if (i % 3) continue;
#pragma unroll
            for (auto& plane : shared.patches[i / 3 % PATCHES])
                tma_load(shared_address(plane), x, corner, full), corner.x += 16;
            if (corner.x * 9 == problem.steps * 2 * DEPTH) corner.x = 0, ++corner.w;
        }
    }
}

// One warpgroup.
template <class T, int OUTPUTS>
__device__ inline void consume(Shared<OUTPUTS>& shared, int group, const Problem<T>& problem) {
    using S = Shared<OUTPUTS>;
    u32 i = 0;
    const auto release_previous_stage = [&] {
        if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(&shared.empty[(i - 1) % S::STAGES]));
    };
    if (group) named_barrier_wait<128 * CONSUMERS>();
#pragma unroll 1
    for (u32 patch = blockIdx.x; patch < problem.patches(S::ROWS); patch += gridDim.x) {
        const auto [frame, top, left] = problem.origin(patch, S::ROWS);
        const int warp = thread_index() % 128 / 32, quad = thread_index() % 32 / 4;
        Accumulator<T, OUTPUTS> accumulator{problem, frame, top + 2 * warp, left + 8 * group + quad};
        if constexpr (OUTPUTS >= 8)
            if (problem.skip) accumulator.start_from_skip();
        __builtin_assume(problem.steps > 0);  // a path round the loop would make ptxas serialise the products
#pragma unroll 1
        for (int step = 0; step < problem.steps; ++step, ++i) {
            const u32 stage = i % S::STAGES, first_pixel = i % 3 * PITCH + 8 * group;
            const u64 pixels = planar_descriptor(shared.patches[i / 3 % PATCHES][0] + first_pixel, S::PLANE, PITCH);
            const u64 weights = planar_descriptor(shared.weights[stage][0][0], S::N, 8);
            barrier_wait(shared_address(&shared.full[stage]), i / S::STAGES % 2);
            if (!group && i == LEAD) named_barrier_arrive<128 * CONSUMERS>();
            asm volatile(MMA_FENCE ::: "memory");
#pragma unroll
            for (int k = 0; k < 3 * PLANES; k += 2) {
                const int tap = k / PLANES, plane = k % PLANES;
#pragma unroll
                for (int tile = 0; tile < S::TILES; ++tile) {
                    const u64 shifted = pixels + plane * S::PLANE + tile * 8 * PITCH + tap;
                    start_mma(problem.total, accumulator.sums[tile], shifted, weights + k * S::N);
                }
            }
            asm volatile(MMA_COMMIT ::: "memory");
            wait_for_previous_mma();
            if (step) release_previous_stage();
        }
#pragma unroll
        for (auto& tile : accumulator.sums) wait_for_mma(tile);
        release_previous_stage();
        if constexpr (OUTPUTS < 8) {
            accumulator.store_colours();
        } else {
            accumulator.add_bias_and_store_total();
            if (problem.activated) accumulator.store_activated();
        }
    }
}

template <class T, int OUTPUTS>
__device__ inline void convolve(const TensorMap& x, const Problem<T>& problem) {
    extern __shared__ __align__(1024) u8 memory[];
    auto& shared = *reinterpret_cast<Shared<OUTPUTS>*>(memory);
    if (threadIdx.x == 0) {
        for (u64& barrier : shared.full) barrier_init(shared_address(&barrier), 1);
        for (u64& barrier : shared.empty) barrier_init(shared_address(&barrier), 4 * CONSUMERS);  // warps
    }
    fence_shared();
    __syncthreads();

    const int group = warpgroup_index();
    if (group == CONSUMERS) {
        shrink_registers<24>();
        if (threadIdx.x % 128 == 0) produce(shared, x, problem);
    } else {
        grow_registers<240>();
        consume(shared, group, problem);
    }
}

#define KERNEL(T, OUTPUTS)                                                                                         \
    extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)                                         \
    convolve_##T##_##OUTPUTS(const __grid_constant__ TensorMap x, const u8* weights, i64 frames, i64 height,       \
                             i64 width, i64 steps, const float* bias, const T* skip, const float* gain, T* total,  \
                             T* activated) {                                                                       \
        convolve<T, OUTPUTS>(                                                                                      \
            x, {weights, int(frames), int(height), int(width), int(steps), bias, skip, gain, total, activated});   \
    }

KERNEL(bf16, 3)
KERNEL(bf16, 96)
KERNEL(bf16, 192)
KERNEL(f16, 96)
KERNEL(f16, 192)
