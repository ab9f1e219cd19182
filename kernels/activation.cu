// Ops on each number alone: activations, gated linear units and scaling.
#include "common.cuh"

// As `kind` in src/ops/cuda/pointwise.rs.
enum Activation { SILU, SIGMOID, ERF_GELU, TANH_GELU, SOFT_CAP };

struct Point {
    float value, slope;
};

__device__ inline Point curve(float x, i64 kind, float cap) {
    constexpr float ROOT_2_OVER_PI = 0.7978845608f, ROOT_HALF = 0.7071067812f, CUBIC = 0.044715f;
    if (kind == SOFT_CAP) {
        float share = tanhf(x / cap);
        return {cap * share, 1.0f - share * share};
    }
    float share, density;
    if (kind == ERF_GELU) {
        share = 0.5f + 0.5f * erff(x * ROOT_HALF);
        density = 0.5f * ROOT_2_OVER_PI * expf(-0.5f * x * x);
    } else if (kind == TANH_GELU) {
        share = sigmoid(2.0f * ROOT_2_OVER_PI * x * (1.0f + CUBIC * x * x));
        density = share * (1.0f - share) * 2.0f * ROOT_2_OVER_PI * (1.0f + 3.0f * CUBIC * x * x);
    } else {
        share = sigmoid(x);
        density = share * (1.0f - share);
    }
    return kind == SIGMOID ? Point{share, density} : Point{x * share, share + x * density};
}

// The activation; or with `grads`, those times its derivative.
extern "C" __global__ void activate(const real* inputs, const real* grads, real* out, i64 count, i64 kind, float cap) {
    Place place(1, count);
    Pack input = place.read(inputs), result = grads ? place.read(grads) : input;
    EACH(i) {
        Point point = curve(input[i], kind, cap);
        result[i] = grads ? result[i] * point.slope : point.value;
    }
    place.write(out, result);
}

extern "C" __global__ void glu(const real* gates, const real* ups, real* out, i64 count, i64 kind, float cap) {
    Place place(1, count);
    Pack gate = place.read(gates), up = place.read(ups);
    EACH(i) up[i] *= curve(gate[i], kind, cap).value;
    place.write(out, up);
}

extern "C" __global__ void glu_backward(const real* gates, const real* ups, const real* grads, real* d_gates,
                                        real* d_ups, i64 count, i64 kind, float cap) {
    Place place(1, count);
    Pack gate = place.read(gates), up = place.read(ups), grad = place.read(grads), d_gate, d_up;
    EACH(i) {
        Point point = curve(gate[i], kind, cap);
        d_gate[i] = grad[i] * up[i] * point.slope;
        d_up[i] = grad[i] * point.value;
    }
    place.write(d_gates, d_gate);
    place.write(d_ups, d_up);
}

// Times `factor`, and times the one number of `by` unless that is null.
extern "C" __global__ void scale(const real* x, const real* by, real* out, i64 count, float factor) {
    Place place(1, count);
    Pack value = place.read(x);
    if (by) factor *= get(by, 0);
    EACH(i) value[i] *= factor;
    place.write(out, value);
}
