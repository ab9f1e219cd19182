// What the recurrences share. A state is a matrix whose lines, its rows or its columns, do not depend on each other. Eight
// neighbouring lanes keep one line in registers, so no warp waits for another.
#pragma once

#include "common.cuh"

// The numbers of a line that each of those lanes keeps.
#ifndef HELD
#define HELD 1
#endif
#define EACH_HELD(i) UNROLL for (int i = 0; i < HELD; i++)

// As in `Grid::lines`.
constexpr int LINE_LANES = 8, BLOCK_LINES = 16;

// A lane's part of a vector. It is 0 past the vector's end.
struct Line {
    float value[HELD];

    __device__ float& operator[](int i) { return value[i]; }
    __device__ float operator[](int i) const { return value[i]; }
    __device__ static int index(int i) { return lane() % LINE_LANES + LINE_LANES * i; }

    template <class T>
    __device__ static Line read(const T* from, int length, i64 stride = 1) {
        Line line;
        EACH_HELD(i) line[i] = index(i) < length ? get(from, index(i) * stride) : 0.0f;
        return line;
    }
    __device__ void write(float* to, int length, i64 stride) const {
        EACH_HELD(i) if (index(i) < length) at(to, index(i) * stride) = value[i];
    }
    // All of the line's lanes get it, and the whole warp must call it.
    __device__ float dot(const Line& other) const {
        float sum = 0.0f;
        EACH_HELD(i) sum += value[i] * other[i];
        return over_warp<LINE_LANES>(sum, Sum());
    }
};

// Which of the `count` lines of which state a thread works on. Spare lanes of a warp repeat the last line, and write nothing.
struct LinePlace {
    i64 state, line;
    bool exists, is_warp_spare;

    __device__ explicit LinePlace(i64 count) {
        u32 blocks = (count + BLOCK_LINES - 1) / BLOCK_LINES;
        state = blockIdx.x / blocks;
        line = blockIdx.x % blocks * BLOCK_LINES + threadIdx.x / LINE_LANES;
        exists = line < count;
        is_warp_spare = line - lane() / LINE_LANES >= count;
        if (!exists) line = count - 1;
    }
    // Whether it is the lane that writes its line's sums.
    __device__ bool writes() const { return exists && lane() % LINE_LANES == 0; }
};
