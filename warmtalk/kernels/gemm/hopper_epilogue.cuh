// What becomes of a finished tile: scales and bias, then one of three epilogues. The plain versions are in plain.py.
#pragma once
#include "ptx.cuh"

constexpr int TILE_N = 256;
constexpr int SLICE = 32;  // columns, of which a thread holds eight adjacent ones in each of two rows
constexpr int SLICES = TILE_N / SLICE;

// A thread's share of a tile of the [m, n] output: rows `row` and `row + 8`, from `column` in the first slice.
struct Fragment {
    int row, column, m, n;

    __device__ bool has_row(int r) const { return row + 8 * r < m; }
    __device__ bool has_slice(int slice) const { return column < n - slice * SLICE; }

    __device__ float of_row(const float* vector, int r) const { return __ldg(vector + min(row + 8 * r, m - 1)); }

    template <class T>
    __device__ T* in(T* vector, int slice) const { return vector + u32(column) + slice * SLICE; }

    template <class T>
    __device__ T* in(T* matrix, int r, int slice) const { return in(matrix + u64(u32(row + 8 * r)) * u32(n), slice); }
};

// An epilogue is told of a new tile (`begin`), starts the loads for a slice (`fetch`), is given one row's eight
// values of that slice (`write`), and is told when the tile is done (`end`).

// y in bf16 and, unless `norms` is null, the norm of each row of each tile, [n / TILE_N, m].
struct Store {
    bf16* out;
    float* norms;
    float squares[2];

    __device__ void begin(const Fragment&) { squares[0] = squares[1] = 0; }
    __device__ void fetch(const Fragment&, int) {}

    __device__ void write(const Fragment& fragment, int r, int slice, Channels y) {
        store(fragment.in(out, r, slice), y);
#pragma unroll
        for (float x : y.x) squares[r] += x * x;
    }

    __device__ void end(const Fragment& fragment) {
        if (!norms) return;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const float norm = sqrt_fast(sum_of_quad(squares[r]));
            if (fragment.has_row(r) && threadIdx.x % 4 == 0)
                norms[i64(fragment.column / TILE_N) * fragment.m + fragment.row + 8 * r] = norm;
        }
    }
};

// residual + y in bf16. A gate has no registers here, and is folded into the scales and the bias.
struct AddResidual {
    bf16* out;
    const bf16* residual;
    uint4 residuals[2];

    __device__ void begin(const Fragment& fragment) {
        const int slice = threadIdx.x % 4 * 2;  // a quad covers its rows' four cache lines
#pragma unroll
        for (int r = 0; r < 2; ++r)
            if (fragment.has_row(r) && fragment.has_slice(slice)) prefetch(fragment.in(residual, r, slice));
    }

    __device__ void fetch(const Fragment& fragment, int slice) {
#pragma unroll
        for (int r = 0; r < 2; ++r)
            if (fragment.has_row(r)) residuals[r] = load_early(fragment.in(residual, r, slice));
    }

    __device__ void write(const Fragment& fragment, int r, int slice, Channels y) {
        const Channels x = unpack(residuals[r]);
#pragma unroll
        for (int i = 0; i < 8; ++i) y.x[i] += x.x[i];
        store(fragment.in(out, r, slice), y);
    }

    __device__ void end(const Fragment&) {}
};

// GELU(y) / out_scale in e4m3, with a scale for each row.
struct GeluQuantise {
    u8* out;
    const float* out_scale;
    float scales[2];

    __device__ void begin(const Fragment& fragment) {
#pragma unroll
        for (int r = 0; r < 2; ++r) scales[r] = fragment.of_row(out_scale, r);
    }

    __device__ void fetch(const Fragment&, int) {}

    __device__ void write(const Fragment& fragment, int r, int slice, Channels y) {
        const float multiplier = __fdividef(1, scales[r]);
#pragma unroll
        for (float& x : y.x) x = gelu_times(x, multiplier);
        store(fragment.in(out, r, slice), y);
    }

    __device__ void end(const Fragment&) {}
};

// A finished tile, held in bf16 in 64 registers so that the accumulators can start on the next one.
template <class Epilogue>
struct PendingTile {
    const float *x_scale, *weight_scale;
    const bf16* bias;
    Epilogue epilogue;

    Fragment fragment;
    u32 pairs[64];
    float row_scales[2];
    Channels column_scales;
    uint4 biases;

    template <class Sum>
    __device__ void hold(const Sum (&accumulator)[128], const Fragment& where) {
        fragment = where;
#pragma unroll
        for (int r = 0; r < 2; ++r) row_scales[r] = fragment.of_row(x_scale, r);
        epilogue.begin(fragment);
#pragma unroll
        for (int i = 0; i < 64; ++i) pairs[i] = to_bf16(accumulator[2 * i], accumulator[2 * i + 1]);
    }

    __device__ void fetch(int slice) {
        if (!fragment.has_slice(slice)) return;
        column_scales = load_channels_early(fragment.in(weight_scale, slice));
        biases = load_early(fragment.in(bias, slice));
        epilogue.fetch(fragment, slice);
    }

    __device__ void write(int slice) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            // The branch also keeps ptxas from hoisting this, and its wait for the loads, in among the wgmmas.
            if (!fragment.has_row(r) || !fragment.has_slice(slice)) break;
            const u32* pair = pairs + 8 * slice + r;
            const Channels b = unpack(biases);
            Channels y = unpack({pair[0], pair[2], pair[4], pair[6]});
#pragma unroll
            for (int i = 0; i < 8; ++i) y.x[i] = y.x[i] * row_scales[r] * column_scales.x[i] + b.x[i];
            epilogue.write(fragment, r, slice, y);
        }
        if (slice == SLICES - 1) epilogue.end(fragment);
    }
};
