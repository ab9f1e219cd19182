// Passes along a row of f32 logits, which the threads of one block share. Rows may be padded, so kernels are told
// their `pitch`: the distance from one to the next.
#pragma once

#include "common.cuh"

#define ALONG_ROW(column, width) for (int column = threadIdx.x * PACK; column < (int)width; column += blockDim.x * PACK)

__device__ inline float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// A row's softmax at some temperature, from one pass over it.
struct Softmax {
    float top, inv_temperature, log_total;
    u32 argmax;

    __device__ static Softmax of(const float* logits, i64 width, float temperature) {
        float top = LOWEST, total = 0.0f, inv_temperature = 1.0f / temperature;
        u32 argmax = 0;
        ALONG_ROW(column, width) {
            Pack z = load(logits + column, width - column, LOWEST);
            float largest = top;
            EACH(i) largest = fmaxf(largest, z[i]);
            if (largest > top) {
                UNROLL for (int i = PACK - 1; i >= 0; i--) argmax = z[i] == largest ? column + i : argmax;
                total *= fast_exp((top - largest) * inv_temperature);
                top = largest;
            }
            EACH(i) total += fast_exp2((z[i] - top) * (inv_temperature * LOG2_E));
        }
        float highest = over_block(top, Max());
        total = over_block(total * expf((top - highest) * inv_temperature), Sum());
        return {highest, inv_temperature, logf(total), over_block(top == highest ? argmax : NONE, Min())};
    }
    __device__ float log_prob(float logit) const { return (logit - top) * inv_temperature - log_total; }
    __device__ float prob(float logit) const { return fast_exp(log_prob(logit)); }
};
