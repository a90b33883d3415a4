// The GPU's instructions, by name, for all the CUDA kernels. Shared memory is addressed by 32-bit offsets, as in PTX.
#pragma once

using u8 = unsigned char;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using bf16 = unsigned short;
enum class f16 : unsigned short {};

// Arithmetic and conversions.

__device__ inline float infinity() { return __int_as_float(0x7f800000); }

// Unlike fmaxf, lets a NaN through.
__device__ inline float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

__device__ inline float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float sqrt_fast(float x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float tanh_fast(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// `factor` times GELU(x), in its tanh form. The constants are sqrt(2 / pi) times 1 and 0.044715.
__device__ inline float gelu_times(float x, float factor) {
    const float half = x * (0.5f * factor);
    return half + half * tanh_fast(x * (0.7978845608f + 0.0356774081f * x * x));
}

__device__ inline float silu(float x) {
    float sigmoid = 1 + exp2_fast(-1.44269504f * x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
    return x * sigmoid;
}

__device__ inline float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
__device__ inline float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

__device__ inline u32 to_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

__device__ inline u32 to_e4m3(float a, float b, float c, float d) {
    u32 word;
    asm("{ .reg .b16 low, high;"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "mov.b32 %0, {low, high}; }"
        : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
}

// Four floats, rounded to nearest and clamped to int8 or uint8, as one word. Compiles to two F2IP instructions.
#define ROUND_TO_BYTES(type, word, a, b, c, d)                                                    \
    asm("{ .reg .s32 i<4>, high;"                                                                 \
        "cvt.rni.s32.f32 i0, %1; cvt.rni.s32.f32 i1, %2;"                                         \
        "cvt.rni.s32.f32 i2, %3; cvt.rni.s32.f32 i3, %4;"                                         \
        "cvt.pack.sat." type ".s32.b32 high, i3, i2, 0;"                                          \
        "cvt.pack.sat." type ".s32.b32 %0, i1, i0, high; }"                                       \
        : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d))

__device__ inline u32 to_int8(float a, float b, float c, float d) {
    u32 word;
    ROUND_TO_BYTES("s8", word, a, b, c, d);
    return word;
}

__device__ inline u32 to_uint8(float a, float b, float c, float d) {
    u32 word;
    ROUND_TO_BYTES("u8", word, a, b, c, d);
    return word;
}

// Eight adjacent channels: one 16-byte access in bf16.
struct Channels {
    float x[8];
};

__device__ inline Channels unpack(uint4 w) {
    return {low_bf16(w.x), high_bf16(w.x), low_bf16(w.y), high_bf16(w.y),
            low_bf16(w.z), high_bf16(w.z), low_bf16(w.w), high_bf16(w.w)};
}

__device__ inline float abs_max(const Channels& e, float so_far) {
#pragma unroll
    for (float x : e.x) so_far = max_or_nan(so_far, fabsf(x));
    return so_far;
}

// As bf16 or f16: the pointer only selects the type.
__device__ inline uint4 to_words(const bf16*, const Channels& e) {
    const auto pair = [&](int i) { return to_bf16(e.x[i], e.x[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
}

__device__ inline uint4 to_words(const f16*, const Channels& e) {
    u32 w[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(w[i]) : "f"(e.x[2 * i]), "f"(e.x[2 * i + 1]));
    return {w[0], w[1], w[2], w[3]};
}

__device__ inline void store(bf16* to, const Channels& e) { *reinterpret_cast<uint4*>(to) = to_words(to, e); }

// For where the compiler would split `store` into four.
template <class T>
__device__ inline void store_whole(T* to, const Channels& e) {
    const uint4 w = to_words(to, e);
    asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w) : "memory");
}

__device__ inline void store(u8* to, const Channels& e) {
    const float* x = e.x;
    *reinterpret_cast<uint2*>(to) = {to_e4m3(x[0], x[1], x[2], x[3]), to_e4m3(x[4], x[5], x[6], x[7])};
}

__device__ inline void store_int8(u8* to, const Channels& e, float multiplier) {
    const auto scaled = [&](int i) { return e.x[i] * multiplier; };
    *reinterpret_cast<uint2*>(to) = {to_int8(scaled(0), scaled(1), scaled(2), scaled(3)),
                                     to_int8(scaled(4), scaled(5), scaled(6), scaled(7))};
}

__device__ inline Channels load(const bf16* from) { return unpack(__ldg(reinterpret_cast<const uint4*>(from))); }

__device__ inline Channels load(const float* from) {
    const float4 a = __ldg(reinterpret_cast<const float4*>(from)), b = __ldg(reinterpret_cast<const float4*>(from) + 1);
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

// A load that the compiler cannot sink to its first use, so that its latency passes under the work in between.
__device__ inline uint4 load_early(const void* from) {
    uint4 w;
    asm volatile("ld.global.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w) : "l"(from) : "memory");
    return w;
}

__device__ inline Channels load_channels_early(const float* from) {
    const uint4 a = load_early(from), b = load_early(from + 4);
    const auto f = [](u32 bits) { return __uint_as_float(bits); };
    return {f(a.x), f(a.y), f(a.z), f(a.w), f(b.x), f(b.y), f(b.z), f(b.w)};
}

__device__ inline Channels load_channels_early(const bf16* from) { return unpack(load_early(from)); }

__device__ inline Channels load_channels_early(const f16* from) {
    const uint4 words = load_early(from);
    const u32 w[4] = {words.x, words.y, words.z, words.w};
    Channels e;
#pragma unroll
    for (int i = 0; i < 4; ++i)
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
            : "=f"(e.x[2 * i]), "=f"(e.x[2 * i + 1]) : "r"(w[i]));
    return e;
}

__device__ inline void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// A quad is four adjacent lanes, which between them hold a row of a product.
__device__ inline float sum_of_quad(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

__device__ inline float max_of_quad(float x) {
    x = max_or_nan(x, __shfl_xor_sync(~0u, x, 1));
    return max_or_nan(x, __shfl_xor_sync(~0u, x, 2));
}

template <int LANES>
__device__ inline float max_of_lanes(float x) {
    const u32 mask = LANES == 32 ? ~0u : 0xffffu << (threadIdx.x & 16);
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) x = max_or_nan(x, __shfl_xor_sync(mask, x, step));
    return x;
}

// An mbarrier completes a phase once all its arrivals and all the bytes it was told to expect are in.

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

__device__ inline void barrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void barrier_expect(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives on this barrier's twin in one block of the cluster.
__device__ inline void barrier_arrive(u32 barrier, int block) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(barrier), "r"(block) : "memory");
}

__device__ inline void barrier_wait(u32 barrier, int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// Makes new barriers, and ordinary stores to shared memory, visible to the copy engine and the tensor cores.
__device__ inline void fence_shared() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// A meeting of so many threads, where only some wait.
template <int THREADS>
__device__ inline void named_barrier_arrive() { asm volatile("bar.arrive 1, %0;" ::"n"(THREADS) : "memory"); }

template <int THREADS>
__device__ inline void named_barrier_wait() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// TMA copies. Each reports its bytes to `barrier`.

__device__ inline void bulk_load(u32 to, const void* from, int bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// One read of L2 lands at the same offset, and reports to the same barrier, in each block of the cluster.
template <int BLOCKS>
__device__ inline void bulk_load_multicast(u32 to, const void* from, int bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"((unsigned short)((1 << BLOCKS) - 1)) : "memory");
}

// A tensor and the shape of a box in it, from `Kernel.tensor_map`. What a box covers outside the tensor reads as zero.
struct alignas(64) TensorMap {
    u8 opaque[128];
};

__device__ inline void tma_load(u32 to, const TensorMap& map, int2 corner, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(barrier) : "memory");
}

__device__ inline void tma_load(u32 to, const TensorMap& map, int4 corner, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(to), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier)
                 : "memory");
}

template <int BLOCKS>
__device__ inline void tma_load_multicast(u32 to, const TensorMap& map, int4 corner, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                 ::"r"(to), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier),
                 "h"((unsigned short)((1 << BLOCKS) - 1)) : "memory");
}

// Warpgroups.

// The shuffle shows the compiler that a warp agrees on it.
__device__ inline int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// threadIdx.x and blockIdx.x, read anew, so that nothing made from them is kept in a register from an earlier use.
__device__ inline u32 thread_index() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

__device__ inline u32 block_index() {
    u32 index;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
    return index;
}

template <int COUNT>
__device__ inline void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
__device__ inline void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// wgmma. Its operands in shared memory have rows of 128 bytes, along which the product sums.

// The 128-byte swizzle: a row's eight 16-byte pieces are permuted by the row's low three bits.
__device__ inline int swizzled(int row, int byte) { return row * 128 + (byte ^ row % 8 * 16); }

// wgmma's description of a swizzled matrix that starts on a multiple of 1024 bytes, in units of 16 bytes: its address,
// the distance between groups of 8 rows, and the swizzle's kind. Adding 2 moves 32 bytes along the rows.
__device__ inline u64 matrix_descriptor(u32 address) {
    return u64(1 << 30 | 1024 / 16) << 32 | address / 16 % (1 << 14);
}

// A product has 64 rows, 16 for each warp. Lane 4g + t holds rows g and g + 8 of its warp's, and columns 2t and 2t + 1
// of every 8: element 4j + 2r + c is at row g + 8r, column 8j + 2t + c. This is row g, with warpgroups stacked.
__device__ inline int fragment_row() {
    const u32 thread = thread_index();
    return thread / 32 * 16 + thread % 32 / 4;
}

// Of every 32 columns, lane t holds {2t, 2t + 1} + {0, 8, 16, 24}. If an operand's channels are stored in this order,
// those are channels 8t to 8t + 7, which the lane can read or write with one access.
__device__ inline int fragment_column(int channel) {
    return (channel & ~30) | (channel & 6) << 2 | (channel & 24) >> 2;
}

// The element that then holds channel 32 * slice + 8t + c of row g + 8r.
__device__ constexpr int fragment_element(int r, int slice, int c) { return 16 * slice + c / 2 * 4 + 2 * r + c % 2; }

#define FOUR(kind, x, i) kind(x[i]), kind(x[i + 1]), kind(x[i + 2]), kind(x[i + 3])
#define SIXTEEN(kind, x, i) FOUR(kind, x, i), FOUR(kind, x, i + 4), FOUR(kind, x, i + 8), FOUR(kind, x, i + 12)
#define THIRTY_TWO(kind, x, i) SIXTEEN(kind, x, i), SIXTEEN(kind, x, i + 16)
#define SIXTY_FOUR(kind, x, i) THIRTY_TWO(kind, x, i), THIRTY_TWO(kind, x, i + 32)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_48 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FIRST_64 FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FIRST_80 FIRST_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define FIRST_96 FIRST_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FIRST_112 FIRST_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define FIRST_128 FIRST_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define MMA_FENCE "wgmma.fence.sync.aligned;"
#define MMA_COMMIT "wgmma.commit_group.sync.aligned;"

// Waits for all but the latest product.
__device__ inline void wait_for_previous_mma() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

// Naming the result here keeps the compiler from reading it any earlier.
template <int COUNT>
__device__ inline void wait_for_mma(float (&out)[COUNT]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (float& x : out) asm volatile("" : "+f"(x) :: "memory");
}

template <int COUNT>
__device__ inline void wait_for_mma(int (&out)[COUNT]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int& x : out) asm volatile("" : "+r"(x) :: "memory");
}
