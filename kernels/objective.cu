// What is computed from a chunk of f32 logits, with a block for each row: all loss terms with their
// joint gradient, and argmaxes. Below, z are the model's logits and q its distribution, and t and p are the target's.
#include "softmax.cuh"

enum Kind { LABEL_ENTROPY, TARGET_ENTROPY, FORWARD_KL, REVERSE_KL, TOTAL_VARIATION, HYBRID_LK, LOG_LK };
constexpr int MAX_OBJECTIVES = 8;
// As in src/ops/args.rs.
constexpr float LK_DECAY = 3.0f, LK_FLOOR = 1e-5f;

__device__ inline float sign_of(float q, float p) { return (float)(q > p) - (float)(q < p); }

// What the gradient needs of one objective in this row.
struct Term {
    int kind;
    u32 label;
    // Multiplies its gradient, which is centred on `mean`.
    float factor, mean;
    Softmax q, p;
    // For LK, which adds the gradient of KL to that of the overlap.
    float kl_factor;
};

__device__ inline float lk(Term& term, const float* logits, const float* target, i64 width) {
    float divergence = 0.0f, overlap = 0.0f, below = 0.0f;
    ALONG_ROW(column, width) {
        Pack z = load(logits + column, width - column), t = load(target + column, width - column);
        EACH(i) if (column + i < width) {
            float log_q = term.q.log_prob(z[i]), log_p = term.p.log_prob(t[i]), q = fast_exp(log_q), p = fast_exp(log_p);
            divergence += p * (log_p - log_q), overlap += fminf(q, p), below += q < p ? q : 0.0f;
        }
    }
    divergence = over_block(divergence, Sum()), overlap = over_block(overlap, Sum()), term.mean = over_block(below, Sum());
    if (term.kind == LOG_LK) {
        term.factor *= overlap > LK_FLOOR ? 1.0f / overlap : 0.0f;
        return -logf(fmaxf(overlap, LK_FLOOR));
    }
    float share = expf(-LK_DECAY * overlap);
    term.kl_factor = term.factor * share;
    term.factor *= 1.0f - share;
    return share * divergence + (1.0f - share) * (1.0f - overlap);
}

// Gives the loss of a term that compares two distributions, and completes the term.
__device__ inline float compare(Term& term, const float* logits, const float* target, i64 width, float temperature) {
    term.q = Softmax::of(logits, width, temperature);
    term.p = Softmax::of(target, width, temperature);
    if (term.kind >= HYBRID_LK) return lk(term, logits, target, width);
    float loss = 0.0f, mean = 0.0f;
    ALONG_ROW(column, width) {
        Pack z = load(logits + column, width - column), t = load(target + column, width - column);
        EACH(i) if (column + i < width) {
            float log_q = term.q.log_prob(z[i]), log_p = term.p.log_prob(t[i]), q = fast_exp(log_q), p = fast_exp(log_p);
            if (term.kind == TOTAL_VARIATION) loss += 0.5f * fabsf(q - p), mean += q * sign_of(q, p);
            else loss += term.kind == REVERSE_KL ? q * (log_q - log_p) : p * (log_p - log_q);
        }
    }
    loss = over_block(loss, Sum());
    term.mean = term.kind == TOTAL_VARIATION ? over_block(mean, Sum()) : loss;
    term.factor *= term.kind == TOTAL_VARIATION ? 0.5f : temperature;
    return loss * temperature * temperature;
}

// `objectives` has a kind, a temperature and a weight for each. With `scales`, it also gives the gradient
// of Σ scale·weight·loss. Distributions are compared on the columns that both have.
extern "C" __global__ void __launch_bounds__(512, 2)
    score(const float* logits, const float* target, const u32* labels, const u32* target_labels,
          const float* objectives, const float* scales, float* losses, u32* argmax, real* gradient, i64 count,
          i64 width, i64 target_width, i64 pitch, i64 target_pitch, i64 gradient_pitch) {
    __shared__ Term terms[MAX_OBJECTIVES];
    i64 row = blockIdx.x, shared = width < target_width ? width : target_width;
    logits += row * pitch;
    target += row * target_pitch;
    Softmax whole = Softmax::of(logits, width, 1.0f);
    if (threadIdx.x == 0) at(argmax, row) = whole.argmax;
    for (int index = 0; index < count; index++) {
        int kind = (int)at(objectives, 3 * index);
        float factor = scales ? at(scales, row) * at(objectives, 3 * index + 2) : 0.0f, loss = 0.0f;
        Term term = {kind, at(kind == LABEL_ENTROPY ? labels : target_labels, row), factor, 0.0f, whole, whole, 0.0f};
        if (term.label != NONE) {
            loss = kind <= TARGET_ENTROPY ? -whole.log_prob(at(logits, term.label))
                                          : compare(term, logits, target, shared, at(objectives, 3 * index + 1));
        }
        if (threadIdx.x == 0) terms[index] = term, at(losses, row * count + index) = loss;
    }
    if (!scales) return;
    __syncthreads();
    ALONG_ROW(column, width) {
        Pack z = load(logits + column, width - column), total = {};
        for (int index = 0; index < count; index++) {
            const Term& term = terms[index];
            if (term.label == NONE) continue;
            if (term.kind <= TARGET_ENTROPY) {
                EACH(i) total[i] += term.factor * (whole.prob(z[i]) - (float)(column + i == term.label));
                continue;
            }
            Pack t = load(target + column, shared - column);
            EACH(i) if (column + i < shared) {
                float log_q = term.q.log_prob(z[i]), log_p = term.p.log_prob(t[i]), q = fast_exp(log_q), p = fast_exp(log_p);
                if (term.kind >= HYBRID_LK) {
                    total[i] += term.kl_factor * (q - p) + term.factor * q * (term.mean - (float)(q < p));
                    continue;
                }
                float pull = term.kind == REVERSE_KL ? log_q - log_p : sign_of(q, p);
                total[i] += term.factor * (term.kind == FORWARD_KL ? q - p : q * (pull - term.mean));
            }
        }
        store(gradient + row * gradient_pitch + column, width - column, total);
    }
}

// The first largest of each row's first `limit` logits.
extern "C" __global__ void __launch_bounds__(512) row_argmax(const float* logits, u32* argmax, i64 limit, i64 pitch) {
    Softmax own = Softmax::of(logits + blockIdx.x * pitch, limit, 1.0f);
    if (threadIdx.x == 0) at(argmax, blockIdx.x) = own.argmax;
}

// Each row's mean smooth-L1 distance; and with `scales`, its gradient times those.
extern "C" __global__ void __launch_bounds__(512) smooth_l1(const real* states, const real* target,
                                                            const float* scales, float* losses, real* gradient, i64 width) {
    i64 row = blockIdx.x;
    float loss = 0.0f, factor = scales ? at(scales, row) / width : 0.0f;
    ALONG_ROW(column, width) {
        i64 offset = row * width + column, left = width - column;
        Pack state = load(states + offset, left), wanted = load(target + offset, left);
        EACH(i) {
            float gap = state[i] - wanted[i], slope = fminf(fmaxf(gap, -1.0f), 1.0f);
            loss += slope * (gap - 0.5f * slope);
            state[i] = slope * factor;
        }
        if (scales) store(gradient + offset, left, state);
    }
    loss = over_block(loss, Sum());
    if (threadIdx.x == 0) at(losses, row) = loss / width;
}
