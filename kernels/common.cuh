// What all kernels share: the number type, accesses to memory, and sums in a fixed order.
//
// `real` is the type of activations. Arithmetic is always f32. Grids and blocks are one-dimensional,
// integer arguments are i64, and no kernel uses atomics.
#pragma once

#ifndef HOST_SHIM
#include "intrinsics.cuh"
#endif

typedef unsigned u32;
typedef long long i64;

struct bf16 {
    unsigned short bits;
};

#ifndef REAL
#define REAL bf16
#endif
typedef REAL real;

// The index of a row or token that does not exist.
constexpr u32 NONE = 0xffffffffu;
constexpr u32 ALL_LANES = 0xffffffffu;
// The numbers that a thread moves at once.
constexpr int PACK = 8;
constexpr float LOG2_E = 1.4426950409f;
// Finite, so that differences from it are too.
constexpr float LOWEST = -3.0e38f;

#define UNROLL _Pragma("unroll")
#define EACH(i) UNROLL for (int i = 0; i < PACK; i++)

template <class T>
__device__ inline T& at(T* array, i64 index) {
    check_access(array + index, sizeof(T));
    return array[index];
}

__device__ inline float get(const float* x, i64 index) { return at(x, index); }
__device__ inline float get(const bf16* x, i64 index) { return __uint_as_float((u32)at(x, index).bits << 16); }
__device__ inline void put(float* x, i64 index, float value) { at(x, index) = value; }
__device__ inline void put(bf16* x, i64 index, float value) {
    at(x, index).bits = (unsigned short)to_bf16_pair(value, 0.0f);
}

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

struct Pack {
    float value[PACK];
    __device__ float& operator[](int i) { return value[i]; }
    __device__ float operator[](int i) const { return value[i]; }
};

struct alignas(16) Words {
    u32 word[4];
};

__device__ inline bool is_aligned(const void* address) { return (unsigned long long)address % 16 == 0; }

// The next `left` numbers, as far as a pack holds them. The rest of it is `padding`.
template <class T>
__device__ inline Pack load(const T* from, i64 left, float padding = 0.0f) {
    Pack pack;
    if (left < PACK || !is_aligned(from)) {
        EACH(i) pack[i] = i < left ? get(from, i) : padding;
    } else if constexpr (sizeof(T) == 2) {
        Words all = at((const Words*)from, 0);
        EACH(i) pack[i] = __uint_as_float(i % 2 ? all.word[i / 2] & 0xffff0000u : all.word[i / 2] << 16);
    } else {
        Words halves[2] = {at((const Words*)from, 0), at((const Words*)from, 1)};
        EACH(i) pack[i] = __uint_as_float(halves[i / 4].word[i % 4]);
    }
    return pack;
}

template <class T>
__device__ inline void store(T* to, i64 left, const Pack& pack) {
    if (left < PACK || !is_aligned(to)) {
        EACH(i) if (i < left) put(to, i, pack[i]);
    } else if constexpr (sizeof(T) == 2) {
        Words all;
        UNROLL for (int i = 0; i < 4; i++) all.word[i] = to_bf16_pair(pack[2 * i], pack[2 * i + 1]);
        at((Words*)to, 0) = all;
    } else {
        Words halves[2];
        EACH(i) halves[i / 4].word[i % 4] = __float_as_uint(pack[i]);
        at((Words*)to, 0) = halves[0];
        at((Words*)to, 1) = halves[1];
    }
}

__device__ inline i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline i64 warp_index() { return thread_index() / 32; }
__device__ inline int lane() { return threadIdx.x % 32; }

// A thread's pack of a `[rows, width]` matrix. Past the last row, `left` is 0 and accesses do nothing.
struct Place {
    i64 row, column, offset, left;
    __device__ Place(i64 rows, i64 width) {
        i64 packs = (width + PACK - 1) / PACK;
        row = rows == 1 ? thread_index() >= packs : thread_index() / packs;
        column = (thread_index() - row * packs) * PACK;
        offset = row * width + column;
        left = row < rows ? width - column : 0;
    }
    template <class T>
    __device__ Pack read(const T* from) const {
        return load(from + offset, left);
    }
    template <class T>
    __device__ void write(T* to, const Pack& pack) const {
        store(to + offset, left, pack);
    }
};

struct Sum {
    template <class T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};
struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min {
    __device__ u32 operator()(u32 a, u32 b) const { return a < b ? a : b; }
};

// Every lane gets the result of its group of LANES neighbours.
template <int LANES = 32, class T, class Combine>
__device__ inline T over_warp(T value, Combine combine) {
    UNROLL for (int gap = LANES / 2; gap > 0; gap /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, gap));
    return value;
}

// Every thread gets the result of the whole block.
template <class T, class Combine>
__device__ inline T over_block(T value, Combine combine) {
    __shared__ T parts[32];
    value = over_warp(value, combine);
    __syncthreads();
    if (lane() == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    value = parts[0];
    for (u32 warp = 1; warp < blockDim.x / 32; warp++) value = combine(value, parts[warp]);
    return value;
}

// For sums down columns. A block of 256 threads takes 256 columns of one group of rows, and each of its
// warps every eighth row.
struct Columns {
    i64 group, column, left;
    __device__ explicit Columns(i64 width) {
        i64 blocks = (width + 32 * PACK - 1) / (32 * PACK);
        group = blockIdx.x / blocks;
        column = (blockIdx.x % blocks * 32 + lane()) * PACK;
        left = width - column;
    }
    // Adds `term(row)`, over the rows from `first` to `end`, to the row `total`.
    template <class Term>
    __device__ void add_to(float* total, i64 first, i64 end, Term term) const {
        __shared__ float parts[8][PACK][32];
        if (first >= end) return;
        Pack sum = {};
        for (i64 row = first + threadIdx.x / 32; row < end && left > 0; row += 8) {
            Pack more = term(row);
            EACH(i) sum[i] += more[i];
        }
        EACH(i) parts[threadIdx.x / 32][i][lane()] = sum[i];
        __syncthreads();
        if (threadIdx.x >= 32) return;
        sum = load(total + column, left);
        for (int warp = 0; warp < 8; warp++) EACH(i) sum[i] += parts[warp][i][lane()];
        store(total + column, left, sum);
    }
};
