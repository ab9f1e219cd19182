// Tiles of attention heads in shared memory, and their results in registers.
//
// A warp owns 16 rows. A `[16, 8·N]` result is `float[N][4]` in each lane: entries 0 and 1 lie in row
// lane / 4, entries 2 and 3 eight rows below, and each pair in the columns 8·n + 2·(lane % 4) and the next.
#pragma once

#include "common.cuh"

// A head's size; the rows that a block owns, 16 for each warp; the rows that it takes in at a time; and
// how many such steps shared memory has room for. WARPGROUPS chooses Hopper's matmuls.
#ifndef DIM
#define DIM 64
#define ROWS 64
#define STEP 64
#define BUFFERS 2
#define WARPGROUPS 0
#endif

constexpr int PADDED = (DIM + 15) / 16 * 16;
// The numbers in 16 bytes.
constexpr int PIECE = 16 / sizeof(real);

#if WARPGROUPS
// A tile is cut into slabs of 64 columns. In each row of a slab the pieces are permuted, as wgmma's 128-byte swizzle has it.
constexpr int PITCH = DIM, SLAB = 64;
template <int COUNT>
__device__ inline u32 tile_offset(u32 row, u32 column) {
    return (column / SLAB * COUNT + row) * SLAB + (column % SLAB / PIECE ^ row % 8) * PIECE;
}
#else
// One piece after each row keeps rows out of each other's banks.
constexpr int PITCH = PADDED + PIECE;
template <int COUNT>
__device__ inline u32 tile_offset(u32 row, u32 column) {
    return row * PITCH + column;
}
#endif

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
    constexpr u32 PIECES = PADDED / PIECE, THREADS = 2 * ROWS;
    UNROLL for (u32 base = 0; base < COUNT * PIECES; base += THREADS) {
        u32 piece = base + threadIdx.x % THREADS, row = piece / PIECES, column = piece % PIECES * PIECE;
        if (row >= COUNT) break;
        real* to = tile + tile_offset<COUNT>(row, column);
        bool exists = (int)row < present && column < DIM;
        if constexpr (DIM % PIECE == 0) {
            start_copy(to, from + offset(row) + column, exists);
        } else {
            for (int i = 0; i < PIECE; i++) to[i] = exists && column + i < DIM ? at(from, offset(row) + column + i) : real{};
        }
    }
}

// Waits until the whole block's tiles have arrived.
__device__ inline void finish_tiles() {
    finish_copies();
#if WARPGROUPS
    publish_shared();
#endif
    __syncthreads();
}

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
