// Attention's two matmuls, on tensor cores. `Warp<real>(tile)` stands for a warp's 16 rows of a block's own tile.
//
//     score(scores, tile)               scores = its rows · tileᵀ
//     accumulate(sums, weights, tile)   sums += weights · tile
//
// With wgmma both are asynchronous. Call `finish` before using a result.
#pragma once

#include "tiles.cuh"

template <class T>
struct Warp;

// Waits for all but the newest PENDING matmuls, one of which writes `result`.
template <int PENDING = 0, int N>
__device__ inline void finish(float (&result)[N][4]) {
#if WARPGROUPS
    wgmma_wait<PENDING>();
    EACH_ENTRY(n, entry, 8 * N) pin(result[n][entry]);
#endif
}

// 16 columns of a result, as the left operand of a bf16 matmul.
__device__ inline void round_weights(u32 (&a)[4], const float (*weights)[4]) {
    UNROLL for (int i = 0; i < 4; i++) a[i] = to_bf16_pair(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
}

#if WARPGROUPS
static_assert(ROWS == 64 && STEP == 64, "a block is one warpgroup, and every tile has one matmul's rows");

// The tensor cores read the tiles from shared memory themselves, once for all four warps.
template <>
struct Warp<bf16> {
    unsigned long long own;

    __device__ explicit Warp(const bf16* tile) : own(matrix_descriptor(tile)) {}

    // How far a descriptor moves on, to a row and a column of a tile.
    __device__ static int ahead(int row, int column) { return ((column / SLAB * 64 + row) * SLAB + column % SLAB) / PIECE; }

    __device__ void score(Scores& scores, const bf16* tile) const {
        unsigned long long other = matrix_descriptor(tile);
        wgmma_begin();
        wgmma_transposed<false>(scores, own, other);
        UNROLL for (int k = 16; k < DIM; k += 16) wgmma_transposed<true>(scores, own + ahead(0, k), other + ahead(0, k));
        wgmma_commit();
    }

    __device__ static void accumulate(Heads& sums, const Scores& weights, const bf16* tile) {
        unsigned long long other = matrix_descriptor(tile);
        u32 a[STEP / 16][4];
        UNROLL for (int k = 0; k < STEP / 16; k++) {
            round_weights(a[k], weights + 2 * k);
            UNROLL for (int i = 0; i < 4; i++) pin(a[k][i]);
        }
        EACH_ENTRY(n, entry, DIM) pin(sums[n][entry]);
        wgmma_begin();
        UNROLL for (int k = 0; k < STEP; k += 16) UNROLL for (int n = 0; n < DIM; n += 64) {
            wgmma(sums + n / 8, a[k / 16], other + ahead(k, n));
        }
        wgmma_commit();
    }
};

// Only f32 heads get steps of 8.
#elif STEP % 16 == 0
template <>
struct Warp<bf16> {
    u32 held[PADDED / 16][4];

    // It takes its rows into registers.
    __device__ explicit Warp(const bf16* tile) {
        tile += (threadIdx.x / 32 * 16 + lane() % 16) * PITCH + lane() / 16 * 8;
        UNROLL for (int k = 0; k < PADDED / 16; k++) load_matrices<false>(held[k], tile + 16 * k);
    }

    __device__ void score(Scores& scores, const bf16* tile) const {
        EACH_ENTRY(n, entry, STEP) scores[n][entry] = 0.0f;
        tile += (lane() / 16 * 8 + lane() % 8) * PITCH + lane() / 8 % 2 * 8;
        UNROLL for (int k = 0; k < PADDED / 16; k++) UNROLL for (int n = 0; n < STEP / 8; n += 2) {
            u32 b[4];
            load_matrices<false>(b, tile + 8 * n * PITCH + 16 * k);
            mma_bf16(scores[n], held[k], b[0], b[1]);
            mma_bf16(scores[n + 1], held[k], b[2], b[3]);
        }
    }

    __device__ static void accumulate(Heads& sums, const Scores& weights, const bf16* tile) {
        tile += lane() % 16 * PITCH + lane() / 16 * 8;
        UNROLL for (int k = 0; k < STEP / 8; k += 2) {
            u32 a[4], b[4];
            round_weights(a, weights + k);
            UNROLL for (int n = 0; n < PADDED / 8; n += 2) {
                load_matrices<true>(b, tile + 8 * k * PITCH + 8 * n);
                mma_bf16(sums[n], a, b[0], b[1]);
                mma_bf16(sums[n + 1], a, b[2], b[3]);
            }
        }
    }
};
#endif

// Each f32 operand is split into two tf32 ones, and three of their four products keep nearly all its bits.
template <>
struct Warp<float> {
    const float* own;

    __device__ explicit Warp(const float* tile) : own(tile + (threadIdx.x / 32 * 16 + lane() / 4) * PITCH + lane() % 4) {}

    __device__ static u32 high(float x) { return __float_as_uint(x) & 0xffffe000u; }
    __device__ static u32 low(float x) { return __float_as_uint(x - __uint_as_float(high(x))); }

    __device__ static void multiply(float (&c)[4], const float (&a)[4], float b0, float b1) {
        u32 highs[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
        u32 lows[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
        // Tensor cores truncate their sums, so the long sum is kept outside them.
        float part[4] = {};
        mma_tf32(part, lows, high(b0), high(b1));
        mma_tf32(part, highs, low(b0), low(b1));
        mma_tf32(part, highs, high(b0), high(b1));
        UNROLL for (int entry = 0; entry < 4; entry++) c[entry] += part[entry];
    }

    __device__ void score(Scores& scores, const float* tile) const {
        EACH_ENTRY(n, entry, STEP) scores[n][entry] = 0.0f;
        tile += lane() / 4 * PITCH + lane() % 4;
        for (int k = 0; k < PADDED; k += 8) {
            float a[4] = {own[k], own[8 * PITCH + k], own[k + 4], own[8 * PITCH + k + 4]};
            UNROLL for (int n = 0; n < STEP / 8; n++) multiply(scores[n], a, tile[8 * n * PITCH + k], tile[8 * n * PITCH + k + 4]);
        }
    }

    // A sum may take its terms in any order, so each lane uses the two columns that it holds.
    __device__ static void accumulate(Heads& sums, const Scores& weights, const float* tile) {
        tile += lane() % 4 * 2 * PITCH + lane() / 4;
        UNROLL for (int k = 0; k < STEP / 8; k++) {
            float a[4] = {weights[k][0], weights[k][2], weights[k][1], weights[k][3]};
            UNROLL for (int n = 0; n < PADDED / 8; n++) {
                multiply(sums[n], a, tile[8 * k * PITCH + 8 * n], tile[(8 * k + 1) * PITCH + 8 * n]);
            }
        }
    }
};
