// Routing by coupled oscillators, which src/ops/reference/oscillators.rs defines. A warp takes one row, and each of its
// lanes keeps HELD of the oscillators in registers.
#include "common.cuh"

#ifndef HELD
#define HELD 1
#endif
#define EACH_HELD(i) UNROLL for (int i = 0; i < HELD; i++)

constexpr double TAU = 6.283185307179586;
// As in the reference.
constexpr float TIME_STEP = 0.1f, DAMPING = 0.01f, SMALLEST_SQUARE = 1e-24f;

struct Phases {
    float value[HELD];
    __device__ float& operator[](int i) { return value[i]; }
    __device__ float operator[](int i) const { return value[i]; }
};

// One row's shares in the gradients of the parameters.
struct Shares {
    float *omega, *factor, *strengths;
};

// The coupling is factor·diag(strengths)·factorᵀ, and is never formed.
struct Ring {
    const real *omega, *factor, *strengths;
    i64 count, rank;

    __device__ static i64 index(int i) { return lane() + 32 * i; }
    __device__ bool has(int i) const { return index(i) < count; }
    __device__ float link(int i, i64 r) const { return has(i) ? get(factor, index(i) * rank + r) : 0.0f; }
    // Σ x·factor[., r], over the oscillators.
    __device__ float along(const Phases& x, i64 r) const {
        float sum = 0.0f;
        EACH_HELD(i) sum += x[i] * link(i, r);
        return over_warp(sum, Sum());
    }

    __device__ Phases slope(const Phases& theta) const {
        Phases sines, cosines, out;
        EACH_HELD(i) {
            sines[i] = sinf(theta[i]), cosines[i] = cosf(theta[i]);
            out[i] = has(i) ? get(omega, index(i)) - DAMPING * theta[i] : 0.0f;
        }
        for (i64 r = 0; r < rank; r++) {
            float s = along(sines, r), c = along(cosines, r), strength = get(strengths, r);
            EACH_HELD(i) out[i] += strength * link(i, r) * (cosines[i] * s - sines[i] * c);
        }
        return out;
    }

    // The gradient of `theta`, from that of its slope. It adds to the `shares`, unless it `starts` them.
    __device__ Phases slope_backward(const Phases& theta, const Phases& grad, Shares shares, bool starts) const {
        auto add = [&](float* to, i64 place, float more) { at(to, place) = starts ? more : at(to, place) + more; };
        Phases sines, cosines, by_sine, by_cosine, out;
        EACH_HELD(i) {
            sines[i] = sinf(theta[i]), cosines[i] = cosf(theta[i]);
            by_sine[i] = grad[i] * sines[i], by_cosine[i] = grad[i] * cosines[i];
            out[i] = -DAMPING * grad[i];
            if (has(i)) add(shares.omega, index(i), grad[i]);
        }
        for (i64 r = 0; r < rank; r++) {
            float s = along(sines, r), c = along(cosines, r), p = along(by_cosine, r), q = along(by_sine, r);
            float strength = get(strengths, r);
            if (lane() == 0) add(shares.strengths, r, p * s - q * c);
            EACH_HELD(i) if (has(i)) {
                float of_link = by_cosine[i] * s - by_sine[i] * c + p * sines[i] - q * cosines[i];
                add(shares.factor, index(i) * rank + r, strength * of_link);
                out[i] += strength * link(i, r) * (p * cosines[i] + q * sines[i] - by_sine[i] * s - by_cosine[i] * c);
            }
        }
        return out;
    }
};

// One classical Runge-Kutta step from a row's signal, and the direction of the mean phase after it.
struct Step {
    // Where the four slopes are taken.
    Phases points[4], end;
    float x, y, length;

    // How far the point after a stage lies ahead, and the stage's weight.
    __device__ static float ahead(int stage) { return stage == 2 ? TIME_STEP : TIME_STEP / 2.0f; }
    __device__ static float weight(int stage) { return stage % 3 == 0 ? TIME_STEP / 6.0f : TIME_STEP / 3.0f; }

    __device__ Step(const Ring& ring, float signal) {
        EACH_HELD(i) {
            // Signals in bf16 often land on a whole turn. Rounded as in the reference, they wrap as they do there.
            float theta = fmaf(signal, (float)TAU, 0.0f) + (float)(TAU * ring.index(i) / ring.count);
            end[i] = points[0][i] = theta - floorf(theta * (float)(1.0 / TAU)) * (float)TAU;
        }
        Phases moved = {};
        UNROLL for (int stage = 0; stage < 4; stage++) {
            Phases slope = ring.slope(points[stage]);
            EACH_HELD(i) moved[i] += weight(stage) * slope[i];
            if (stage < 3) EACH_HELD(i) points[stage + 1][i] = points[0][i] + ahead(stage) * slope[i];
        }
        x = y = 0.0f;
        EACH_HELD(i) if (ring.has(i)) end[i] += moved[i], x += cosf(end[i]), y += sinf(end[i]);
        x = over_warp(x, Sum()), y = over_warp(y, Sum());
        length = sqrtf(x * x + y * y + SMALLEST_SQUARE);
        x /= length, y /= length;
    }
};

// What both kernels of the gates take first. `directions` has the experts' cosines, and then their sines.
#define GATES \
    const real *signal, const real *omega, const real *factor, const real *strengths, const float *directions, i64 rows, \
        i64 count, i64 rank, i64 experts, float sharpness

extern "C" __global__ void phase_gates(GATES, float* gates) {
    i64 row = warp_index();
    if (row >= rows) return;
    Step step(Ring{omega, factor, strengths, count, rank}, get(signal, row));
    auto logit = [&](i64 e) { return sharpness * (step.x * at(directions, e) + step.y * at(directions, experts + e)); };
    float top = LOWEST, total = 0.0f;
    for (i64 e = lane(); e < experts; e += 32) top = fmaxf(top, logit(e));
    top = over_warp(top, Max());
    for (i64 e = lane(); e < experts; e += 32) total += expf(logit(e) - top);
    total = over_warp(total, Sum());
    for (i64 e = lane(); e < experts; e += 32) at(gates, row * experts + e) = expf(logit(e) - top) / total;
}

// The last three have a row of shares for each row.
extern "C" __global__ void phase_gates_backward(GATES, const float* gates, const float* d_gates, real* d_signal,
                                                float* d_omega, float* d_factor, float* d_strengths) {
    i64 row = warp_index();
    if (row >= rows) return;
    Ring ring{omega, factor, strengths, count, rank};
    Step step(ring, get(signal, row));
    gates += row * experts, d_gates += row * experts;
    float mean = 0.0f, turn = 0.0f, total = 0.0f;
    for (i64 e = lane(); e < experts; e += 32) mean += at(gates, e) * at(d_gates, e);
    mean = over_warp(mean, Sum());
    // The gates depend only on the mean's angle, whose gradient this is.
    for (i64 e = lane(); e < experts; e += 32) {
        turn += at(gates, e) * (at(d_gates, e) - mean) * (step.x * at(directions, experts + e) - step.y * at(directions, e));
    }
    turn = over_warp(turn, Sum()) * sharpness / step.length;
    Phases d_end, d_point = {};
    EACH_HELD(i) total += d_end[i] = ring.has(i) ? turn * (step.x * cosf(step.end[i]) + step.y * sinf(step.end[i])) : 0.0f;
    Shares shares{d_omega + row * count, d_factor + row * count * rank, d_strengths + row * rank};
    UNROLL for (int stage = 3; stage >= 0; stage--) {
        Phases d_slope;
        EACH_HELD(i) d_slope[i] = Step::weight(stage) * d_end[i] + Step::ahead(stage) * d_point[i];
        d_point = ring.slope_backward(step.points[stage], d_slope, shares, stage == 3);
        EACH_HELD(i) total += d_point[i];
    }
    total = over_warp(total, Sum());
    if (lane() == 0) put(d_signal, row, (float)TAU * total);
}

// What the kernels of the weights take first. Token t has row `gate_rows[t]` of the gates, and `totals` is their sum
// over the tokens.
#define CHOICES \
    const float *gates, const u32 *gate_rows, const u32 *choices, const float *totals, i64 tokens, i64 experts, i64 k

__device__ inline float chosen_sum(const float* gates, const u32* choices, i64 k) {
    float sum = 0.0f;
    for (i64 made = 0; made < k; made++) sum += at(gates, at(choices, made));
    return sum;
}

// A thread for each token. The first warp also gives the balance.
extern "C" __global__ void gate_weights(CHOICES, real* weights, real* balance) {
    i64 token = thread_index();
    if (warp_index() == 0) {
        float sum = 0.0f;
        for (i64 e = lane(); e < experts; e += 32) {
            float gap = at(totals, e) / tokens - 1.0f / experts;
            sum += gap * gap;
        }
        sum = over_warp(sum, Sum());
        if (lane() == 0) put(balance, 0, sum * experts);
    }
    if (token >= tokens) return;
    gates += at(gate_rows, token) * experts, choices += token * k;
    float sum = chosen_sum(gates, choices, k);
    for (i64 made = 0; made < k; made++) put(weights, token * k + made, at(gates, at(choices, made)) / sum);
}

// A thread for each token and expert.
extern "C" __global__ void gate_weights_backward(CHOICES, const real* d_weights, const real* d_balance, float* d_gates) {
    i64 token = thread_index() / experts, expert = thread_index() % experts;
    if (token >= tokens) return;
    gates += at(gate_rows, token) * experts, choices += token * k, d_weights += token * k;
    float grad = get(d_balance, 0) * 2.0f * experts / tokens * (at(totals, expert) / tokens - 1.0f / experts);
    float sum = chosen_sum(gates, choices, k), mean = 0.0f;
    for (i64 made = 0; made < k; made++) mean += get(d_weights, made) * at(gates, at(choices, made)) / sum;
    for (i64 made = 0; made < k; made++) {
        if (at(choices, made) == expert) grad += (get(d_weights, made) - mean) / sum;
    }
    at(d_gates, thread_index()) = grad;
}
