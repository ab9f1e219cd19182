// Passes along a row of f32 logits, which the threads of one block share. Rows may be padded, so kernels are told
// their `pitch`: the distance from one to the next.
#pragma once

#include "common.cuh"

#define ALONG_ROW(column, width) for (i64 column = threadIdx.x * PACK; column < width; column += blockDim.x * PACK)

// A row's softmax at some temperature, from one pass over it.
struct Softmax {
    float top, inv_temperature, log_total;
    u32 argmax;

    __device__ static Softmax of(const float* logits, i64 width, float temperature) {
        float top = LOWEST, total = 0.0f, inv_temperature = 1.0f / temperature;
        u32 argmax = 0;
        ALONG_ROW(column, width) {
            Pack z = load(logits + column, width - column, LOWEST);
            float before = top;
            EACH(i) if (z[i] > top) top = z[i], argmax = column + i;
            total *= expf((before - top) * inv_temperature);
            EACH(i) total += column + i < width ? expf((z[i] - top) * inv_temperature) : 0.0f;
        }
        float highest = over_block(top, Max());
        total = over_block(total * expf((top - highest) * inv_temperature), Sum());
        return {highest, inv_temperature, logf(total), over_block(top == highest ? argmax : NONE, Min())};
    }
    __device__ float log_prob(float logit) const { return (logit - top) * inv_temperature - log_total; }
    __device__ float prob(float logit) const { return expf(log_prob(logit)); }
};
