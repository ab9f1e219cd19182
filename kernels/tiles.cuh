// Tiles of attention heads in shared memory, and a warp's two matmuls with them on tensor cores.
//
// A warp owns 16 rows. A `[16, 8·N]` result is `float[N][4]` in each lane: entries 0 and 1 lie in row
// lane / 4, entries 2 and 3 eight rows below, and each pair in the columns 8·n + 2·(lane % 4) and the next.
#pragma once

#include "common.cuh"

// A head's size; the rows that a block owns, 16 for each warp; the rows that it takes in at a time; and
// how many such steps shared memory has room for.
#ifndef DIM
#define DIM 64
#define ROWS 64
#define STEP 64
#define BUFFERS 2
#endif

constexpr int PADDED = (DIM + 15) / 16 * 16;
// The numbers in 16 bytes. One such piece after each row keeps rows out of each other's banks.
constexpr int PIECE = 16 / sizeof(real);
constexpr int PITCH = PADDED + PIECE;

typedef float Scores[STEP / 8][4];
typedef float Heads[PADDED / 8][4];

// The row of the warp's 16, and the column, of a lane's entry.
__device__ inline int entry_row(int entry) { return lane() / 4 + entry / 2 * 8; }
__device__ inline int entry_column(int n, int entry) { return 8 * n + lane() % 4 * 2 + entry % 2; }
#define EACH_ENTRY(n, entry, columns) \
    UNROLL for (int n = 0; n < (columns) / 8; n++) UNROLL for (int entry = 0; entry < 4; entry++)

// Starts loading COUNT rows, of which the first `present` lie at `from + offset(row)`. The rest is zeros.
template <int COUNT, class Offset>
__device__ inline void start_tile(real* tile, const real* from, int present, Offset offset) {
    constexpr int PIECES = PADDED / PIECE;
    UNROLL for (int base = 0; base < COUNT * PIECES; base += 2 * ROWS) {
        int piece = base + threadIdx.x, row = piece / PIECES, column = piece % PIECES * PIECE;
        if (row >= COUNT) break;
        real* to = tile + row * PITCH + column;
        if (row >= present || column >= DIM) {
            *(Words*)to = Words{};
        } else if constexpr (DIM % PIECE == 0) {
            start_copy(to, from + offset(row) + column);
        } else {
            for (int i = 0; i < PIECE; i++) to[i] = column + i < DIM ? at(from, offset(row) + column + i) : real{};
        }
    }
}

template <class T>
struct Warp;

// Only f32 heads get steps of 8.
#if STEP % 16 == 0
template <>
struct Warp<bf16> {
    u32 held[PADDED / 16][4];

    // Takes this warp's rows of a tile into registers.
    __device__ explicit Warp(const bf16* tile) {
        tile += (threadIdx.x / 32 * 16 + lane() % 16) * PITCH + lane() / 16 * 8;
        UNROLL for (int k = 0; k < PADDED / 16; k++) load_matrices<false>(held[k], tile + 16 * k);
    }

    // scores += its rows · tileᵀ
    __device__ void compare(Scores& scores, const bf16* tile) const {
        tile += (lane() / 16 * 8 + lane() % 8) * PITCH + lane() / 8 % 2 * 8;
        UNROLL for (int k = 0; k < PADDED / 16; k++) UNROLL for (int n = 0; n < STEP / 8; n += 2) {
            u32 b[4];
            load_matrices<false>(b, tile + 8 * n * PITCH + 16 * k);
            mma_bf16(scores[n], held[k], b[0], b[1]);
            mma_bf16(scores[n + 1], held[k], b[2], b[3]);
        }
    }

    // sums += weights · tile
    __device__ static void mix(Heads& sums, const Scores& weights, const bf16* tile) {
        tile += lane() % 16 * PITCH + lane() / 16 * 8;
        UNROLL for (int k = 0; k < STEP / 8; k += 2) {
            u32 a[4], b[4];
            UNROLL for (int i = 0; i < 4; i++) {
                a[i] = to_bf16_pair(weights[k + i / 2][i % 2 * 2], weights[k + i / 2][i % 2 * 2 + 1]);
            }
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

    __device__ void compare(Scores& scores, const float* tile) const {
        tile += lane() / 4 * PITCH + lane() % 4;
        for (int k = 0; k < PADDED; k += 8) {
            float a[4] = {own[k], own[8 * PITCH + k], own[k + 4], own[8 * PITCH + k + 4]};
            UNROLL for (int n = 0; n < STEP / 8; n++) multiply(scores[n], a, tile[8 * n * PITCH + k], tile[8 * n * PITCH + k + 4]);
        }
    }

    // A sum may take its terms in any order, so each lane uses the two columns that it holds.
    __device__ static void mix(Heads& sums, const Scores& weights, const float* tile) {
        tile += lane() % 4 * 2 * PITCH + lane() / 4;
        UNROLL for (int k = 0; k < STEP / 8; k++) {
            float a[4] = {weights[k][0], weights[k][2], weights[k][1], weights[k][3]};
            UNROLL for (int n = 0; n < PADDED / 8; n++) {
                multiply(sums[n], a, tile[8 * k * PITCH + 8 * n], tile[(8 * k + 1) * PITCH + 8 * n]);
            }
        }
    }
};

// The lane's part of one of its two rows (`half`), to or from the head at `head`.
template <class T>
__device__ inline void store_head(T* head, const Heads& sums, int half, float scale) {
    UNROLL for (int n = 0; n < PADDED / 8; n++) {
        int column = entry_column(n, 0);
        float first = sums[n][2 * half] * scale, second = sums[n][2 * half + 1] * scale;
        if constexpr (sizeof(T) == 2 && DIM % 2 == 0) {
            if (column < DIM) at((u32*)head, column / 2) = to_bf16_pair(first, second);
        } else {
            if (column < DIM) put(head, column, first);
            if (column + 1 < DIM) put(head, column + 1, second);
        }
    }
}

__device__ inline void load_head(Heads& sums, int half, const float* head) {
    EACH_ENTRY(n, entry, PADDED) {
        if (entry / 2 == half && entry_column(n, entry) < DIM) sums[n][entry] = at(head, entry_column(n, entry));
    }
}
