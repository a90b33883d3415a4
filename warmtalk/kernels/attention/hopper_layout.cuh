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
