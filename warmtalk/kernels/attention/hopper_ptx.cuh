// Hopper's asynchronous instructions, by name. Shared memory is addressed by 32-bit offsets, as PTX does it.
#pragma once
#include "hopper_layout.cuh"

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// An mbarrier completes a phase once all its arrivals and all the bytes it was told to expect are in.

__device__ inline void barrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void barrier_expect(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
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
__device__ inline void publish_shared() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// TMA copies. Each reports its bytes to `barrier`.

__device__ inline void copy(u32 to, const void* from, int bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// One read of L2 lands at the same offset, and reports to the same barrier, in each block of the cluster.
template <int BLOCKS>
__device__ inline void copy_to_cluster(u32 to, const void* from, int bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"((unsigned short)((1 << BLOCKS) - 1)) : "memory");
}

// threadIdx.x, read anew, so that nothing made from it is kept in a register from an earlier use.
__device__ inline u32 thread_index() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

template <int COUNT>
__device__ inline void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
__device__ inline void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

__device__ inline float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline u32 to_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// wgmma's description of a swizzled matrix that starts on a multiple of 1024 bytes, in units of 16 bytes: its address,
// the distance between groups of 8 rows, and the swizzle's kind. Adding 2 moves 32 bytes along the rows.
__device__ inline u64 describe(u32 address) { return u64(1 << 30 | 1024 / 16) << 32 | address / 16 % (1 << 14); }

// A product has 64 rows, 16 for each warp. Lane 4g + t holds rows g and g + 8 of its warp's, and columns 2t and 2t + 1
// of every 8: element 4j + 2r + c is at row g + 8r, column 8j + 2t + c.
#define FOUR(kind, x, i) kind(x[i]), kind(x[i + 1]), kind(x[i + 2]), kind(x[i + 3])
#define SIXTEEN(kind, x, i) FOUR(kind, x, i), FOUR(kind, x, i + 4), FOUR(kind, x, i + 8), FOUR(kind, x, i + 12)
#define SIXTY_FOUR(kind, x) SIXTEEN(kind, x, 0), SIXTEEN(kind, x, 16), SIXTEEN(kind, x, 32), SIXTEEN(kind, x, 48)
#define FIRST_64                                                                                                    \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,"    \
    "%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,"  \
    "%56,%57,%58,%59,%60,%61,%62,%63"
#define BEGIN "wgmma.fence.sync.aligned;"
#define COMMIT "wgmma.commit_group.sync.aligned;"

// Starts out [64, 128] = a [64, 128] b [128, 128]^T in int8, both from shared memory.
__device__ inline void start_product(int (&out)[64], u64 a, u64 b) {
#define STEP(a, b, add) "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" FIRST_64 "}," a "," b "," add ";"
    asm volatile(BEGIN STEP("%64", "%68", "0") STEP("%65", "%69", "1")
                 STEP("%66", "%70", "1") STEP("%67", "%71", "1") COMMIT
                 : SIXTY_FOUR("=r", out)
                 : "l"(a), "l"(a + 2), "l"(a + 4), "l"(a + 6), "l"(b), "l"(b + 2), "l"(b + 4), "l"(b + 6) : "memory");
#undef STEP
}

// Starts out [64, 136] = a [64, 128] b [136, 128]^T in e4m3. Word 2j + r of `a` is row g + 8r, from column 16j + 4t.
__device__ inline void start_product(float (&out)[68], const u32 (&a)[16], u64 b) {
#define STEP(a, b, add) \
    "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" FIRST_64 ",%64,%65,%66,%67}," a "," b "," add ",1,1;"
    asm volatile(BEGIN STEP("{%68,%69,%70,%71}", "%84", "0") STEP("{%72,%73,%74,%75}", "%85", "1")
                 STEP("{%76,%77,%78,%79}", "%86", "1") STEP("{%80,%81,%82,%83}", "%87", "1") COMMIT
                 : SIXTY_FOUR("=f", out), FOUR("=f", out, 64)
                 : SIXTEEN("r", a, 0), "l"(b), "l"(b + 2), "l"(b + 4), "l"(b + 6) : "memory");
#undef STEP
}

// Naming the result here keeps the compiler from reading it any earlier.
__device__ inline void finish_product(int (&out)[64]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : SIXTY_FOUR("+r", out) :: "memory");
}

__device__ inline void finish_product(float (&out)[68]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : SIXTY_FOUR("+f", out), FOUR("+f", out, 64) :: "memory");
}
