// What the packing kernels write and the attention kernel reads.
//
// Global memory holds exactly the bytes that wgmma wants in shared memory, so loading is a flat bulk copy.
// Every matrix has rows of 128 bytes, and the dimension that a product sums over runs along the row.
#pragma once
#include "ptx.cuh"

constexpr int DIM = 128;   // channels in a head
constexpr int KEYS = 128;  // keys in a tile

// Queries are int8 [heads, padded tokens, DIM], swizzled, with float scales [padded tokens, heads].
// Keys and values are Tile [heads, tiles]. Padding repeats the last token, so it never raises a maximum.
struct Tile {
    u8 k[KEYS * DIM];   // int8 [key_row(key), channel], swizzled
    u8 v[DIM * KEYS];   // e4m3 [fragment_column(channel), key], swizzled
    u8 present[KEYS];   // a 129th row of v: 1 for a real key, 0 for padding. Its product is softmax's denominator.
    float k_scale[4];   // one for each lane of a quad: keys 4 * lane to 4 * lane + 3 of every 16
    float v_scale;
    u8 unused[108];     // keeps tiles, and their halves, on 128-byte lines
};
static_assert(sizeof(Tile) == 33024, "TILE_BYTES in hopper.py");

// Of every 16 columns of scores, lane t of a quad is given {2t, 2t+1, 2t+8, 2t+9}, but it must supply
// {4t, ..., 4t+3} of the next product's left operand. Storing K's rows in this order makes those the same keys.
__device__ inline int key_row(int key) { return (key & ~14) | (key & 12) >> 1 | (key & 2) << 2; }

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
