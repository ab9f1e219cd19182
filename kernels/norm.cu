// RMS and layer norms. `statistics` holds each row's mean and scale.
#include "common.cuh"

// The threads that share a row: a power of two of them within a warp, or more than 32 as a whole block.
struct Team {
    u32 size;
    i64 row;
    // It is 0 past the last row, whose threads still take part in the sums.
    int width;

    __device__ Team(u32 size, i64 rows, i64 width)
        : size(size), row((i64)blockIdx.x * (blockDim.x / size) + threadIdx.x / size), width(row < rows ? width : 0) {}
    __device__ int rank() const { return threadIdx.x % size; }
    __device__ float sum(float value) const {
        if (size > 32) return over_block(value, Sum());
        for (int gap = size / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(ALL_LANES, value, gap);
        return value;
    }
};

#define ALONG_ROW(column) for (int column = team.rank() * PACK; column < team.width; column += team.size * PACK)

// Null `gains` are zeros.
__device__ inline Pack load_gain(const real* gains, i64 column, i64 width, float offset) {
    Pack gain = gains ? load(gains + column, width - column) : Pack{};
    EACH(i) gain[i] += offset;
    return gain;
}

extern "C" __global__ void norm_forward(const real* x, const real* gains, const real* biases, real* out,
                                        float* statistics, i64 rows, i64 width, float eps, i64 layer_norm,
                                        float offset, i64 threads) {
    Team team(threads, rows, width);
    i64 row = team.row;
    x += row * width;
    float mean = 0.0f, variance = 0.0f;
    if (layer_norm) {
        ALONG_ROW(column) {
            Pack value = load(x + column, width - column);
            EACH(i) mean += value[i];
        }
        mean = team.sum(mean) / width;
    }
    ALONG_ROW(column) {
        Pack value = load(x + column, width - column, mean);
        EACH(i) variance += (value[i] - mean) * (value[i] - mean);
    }
    float scale = 1.0f / sqrtf(team.sum(variance) / width + eps);
    if (row < rows && team.rank() == 0) at(statistics, 2 * row) = mean, at(statistics, 2 * row + 1) = scale;
    ALONG_ROW(column) {
        i64 left = width - column;
        Pack value = load(x + column, left), gain = load_gain(gains, column, width, offset);
        Pack result = biases ? load(biases + column, left) : Pack{};
        EACH(i) result[i] += (value[i] - mean) * scale * gain[i];
        store(out + row * width + column, left, result);
    }
}

extern "C" __global__ void norm_backward(const real* x, const real* gains, const real* grads,
                                         const float* statistics, real* d_x, i64 rows, i64 width, i64 layer_norm,
                                         float offset, i64 threads) {
    Team team(threads, rows, width);
    i64 row = team.row;
    x += row * width;
    grads += row * width;
    float mean = 0.0f, scale = 0.0f, mean_grad_xhat = 0.0f, mean_grad = 0.0f;
    if (row < rows) mean = at(statistics, 2 * row), scale = at(statistics, 2 * row + 1);
    ALONG_ROW(column) {
        i64 left = width - column;
        Pack value = load(x + column, left), grad = load(grads + column, left);
        Pack gain = load_gain(gains, column, width, offset);
        EACH(i) {
            mean_grad_xhat += (value[i] - mean) * grad[i] * gain[i];
            mean_grad += grad[i] * gain[i];
        }
    }
    mean_grad_xhat = team.sum(mean_grad_xhat) * scale / width;
    mean_grad = layer_norm ? team.sum(mean_grad) / width : 0.0f;
    ALONG_ROW(column) {
        i64 left = width - column;
        Pack value = load(x + column, left), grad = load(grads + column, left);
        Pack gain = load_gain(gains, column, width, offset);
        EACH(i) grad[i] = scale * (grad[i] * gain[i] - mean_grad - (value[i] - mean) * scale * mean_grad_xhat);
        store(d_x + row * width + column, left, grad);
    }
}

// Adds the gain's gradient from each `unit` rows to one row of `parts`.
extern "C" __global__ void norm_gain_backward(const real* x, const real* grads, const float* statistics,
                                              float* parts, i64 unit, i64 rows, i64 width) {
    Columns own(width);
    i64 first = own.group * unit;
    own.add_to(parts + own.group * width, first, first + unit < rows ? first + unit : rows, [&](i64 row) {
        i64 offset = row * width + own.column;
        Pack value = load(x + offset, own.left), grad = load(grads + offset, own.left);
        float mean = at(statistics, 2 * row), scale = at(statistics, 2 * row + 1);
        EACH(i) grad[i] *= (value[i] - mean) * scale;
        return grad;
    });
}
