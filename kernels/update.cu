// The gradient's norm and the optimizers. Weights, gradients and state are f32. An update zeroes the
// gradient, and refreshes the `copy` that ops read, if there is one. `clipping` holds the gradient's
// norm and then its multiplier, so that neither visits the host.
//
// A kernel reads all that it needs before it writes anything. On an H100, zeroing the gradient right after the load of it
// halves the speed.
#include "common.cuh"

// Each of x's rows of `size` numbers is split among `parts` blocks, and each block gives its sum of squares.
extern "C" __global__ void squares(const float* x, float* sums, i64 size, i64 parts) {
    x += blockIdx.x / parts * size;
    float sum = 0.0f;
    for (i64 next = (blockIdx.x % parts * blockDim.x + threadIdx.x) * PACK; next < size;
         next += parts * blockDim.x * PACK) {
        Pack value = load(x + next, size - next);
        EACH(i) sum += value[i] * value[i];
    }
    sum = over_block(sum, Sum());
    if (threadIdx.x == 0) at(sums, blockIdx.x) = sum;
}

// One block. A `limit` of 0 never clips.
extern "C" __global__ void clip(const float* sums, double* clipping, i64 count, float limit) {
    double total = 0.0;
    for (i64 index = threadIdx.x; index < count; index += blockDim.x) total += at(sums, index);
    double norm = sqrt(over_block(total, Sum())), scale = limit > 0.0f ? fmin(limit / (norm + 1e-6), 1.0) : 1.0;
    if (threadIdx.x < 2) at(clipping, threadIdx.x) = threadIdx.x ? scale : norm;
}

__device__ inline Pack clipped(const Place& place, const float* gradient, const double* clipping) {
    Pack grad = place.read(gradient);
    float scale = (float)at(clipping, 1);
    EACH(i) grad[i] *= scale;
    return grad;
}

// weight ← keep·weight − rate·direction
__device__ inline void descend(const Place& place, float* weights, bf16* copy, const Pack& direction, float keep,
                               float rate) {
    Pack weight = place.read(weights);
    EACH(i) weight[i] = weight[i] * keep - rate * direction[i];
    place.write(weights, weight);
    if (copy) place.write(copy, weight);
}

// `rest1` and `rest2` are 1 − β, which f32 could not subtract exactly enough.
extern "C" __global__ void adamw(float* weights, bf16* copy, float* gradient, const double* clipping, float* means,
                                 float* mean_squares, i64 count, float beta1, float rest1, float beta2, float rest2,
                                 float keep, float rate, float correction, float eps) {
    Place place(1, count);
    Pack mean = place.read(means), square = place.read(mean_squares), grad = clipped(place, gradient, clipping);
    EACH(i) {
        mean[i] = mean[i] * beta1 + grad[i] * rest1;
        square[i] = square[i] * beta2 + grad[i] * grad[i] * rest2;
        grad[i] = mean[i] / (sqrtf(square[i]) * correction + eps);
    }
    descend(place, weights, copy, grad, keep, rate);
    place.write(means, mean);
    place.write(mean_squares, square);
    place.write(gradient, Pack{});
}

extern "C" __global__ void sgd(float* weights, bf16* copy, float* gradient, const double* clipping, float* velocities,
                               i64 count, float momentum, float rate) {
    Place place(1, count);
    Pack velocity = velocities ? place.read(velocities) : Pack{}, grad = clipped(place, gradient, clipping);
    EACH(i) grad[i] += velocity[i] * momentum;
    descend(place, weights, copy, grad, 1.0f, rate);
    if (velocities) place.write(velocities, grad);
    place.write(gradient, Pack{});
}

// x ← keep·x + scale·other: the running average of the weights.
extern "C" __global__ void blend(float* x, const float* other, i64 count, float keep, float scale) {
    Place place(1, count);
    descend(place, x, nullptr, place.read(other), keep, -scale);
}

// Muon, first: updates the mean, and leaves the Nesterov direction in place of the gradient.
extern "C" __global__ void muon_momentum(float* gradient, const double* clipping, float* means, i64 count, float past,
                                         float fresh) {
    Place place(1, count);
    Pack mean = place.read(means), grad = place.read(gradient);
    fresh *= (float)at(clipping, 1);
    EACH(i) {
        mean[i] = mean[i] * past + grad[i] * fresh;
        grad[i] = grad[i] * fresh + mean[i] * past;
    }
    place.write(means, mean);
    place.write(gradient, grad);
}

// Then moves each matrix of the direction to x, divided by its norm. `sums` are from `squares`.
extern "C" __global__ void muon_normalise(float* gradient, const float* sums, real* x, i64 matrices, i64 size,
                                          i64 parts, float smallest) {
    Place place(matrices, size);
    if (place.left == 0) return;
    float total = 0.0f;
    for (i64 part = 0; part < parts; part++) total += at(sums, place.row * parts + part);
    float scale = 1.0f / fmaxf(sqrtf(total), smallest);
    Pack grad = place.read(gradient);
    EACH(i) grad[i] *= scale;
    place.write(x, grad);
    place.write(gradient, Pack{});
}

// A ← a·I + b·A + c·A², for a stack of square matrices with `rows` rows in all.
extern "C" __global__ void muon_polynomial(real* grams, const float* squared, i64 rows, i64 side, float a, float b,
                                           float c) {
    Place place(rows, side);
    Pack gram = place.read(grams), square = place.read(squared);
    i64 diagonal = place.row % side - place.column;
    EACH(i) gram[i] = b * gram[i] + c * square[i] + (i == diagonal ? a : 0.0f);
    place.write(grams, gram);
}

extern "C" __global__ void muon_step(float* weights, bf16* copy, const real* x, i64 count, float keep, float rate) {
    Place place(1, count);
    descend(place, weights, copy, place.read(x), keep, rate);
}
