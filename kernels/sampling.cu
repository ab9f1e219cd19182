// Choosing tokens, as src/ops/sampling.rs defines it. Only the tokens go to the host.
#include "softmax.cuh"

// As in src/ops/args.rs.
constexpr float BANNED = -1.0e30f;

// A thread for each of the distinct `places`, which count the logits without their padding.
extern "C" __global__ void penalise(float* logits, const u32* places, i64 count, i64 width, i64 pitch, float penalty,
                                    i64 bans) {
    if (thread_index() >= count) return;
    i64 place = at(places, thread_index());
    float& logit = at(logits, place / width * pitch + place % width);
    logit = bans ? BANNED : logit < 0.0f ? logit * penalty : logit / penalty;
}

// The sum of the probabilities that are `least` or more.
__device__ inline float mass_from(const float* probabilities, i64 width, float least) {
    float sum = 0.0f;
    ALONG_ROW(column, width) {
        Pack p = load(probabilities + column, width - column);
        EACH(i) sum += p[i] >= least ? p[i] : 0.0f;
    }
    return over_block(sum, Sum());
}

// The largest number from which on the probabilities' sum, or with `counts` their number, reaches `goal`. Floats from
// 0 to 1 rise with their 30 bits, so each pass over the row finds three of those, and nothing is sorted. A thread
// skips a pass if the `largest` of its own probabilities is too small to count.
__device__ inline float threshold(const float* probabilities, i64 width, float largest, float goal, bool counts) {
    u32 bits = 0;
    for (int shift = 27; shift >= 0; shift -= 3) {
        float sums[7] = {};
        if (__float_as_uint(largest) >= bits + (1u << shift)) ALONG_ROW(column, width) {
            Pack p = load(probabilities + column, width - column);
            EACH(i) UNROLL for (u32 digit = 1; digit < 8; digit++) {
                if (__float_as_uint(p[i]) >= bits + (digit << shift)) sums[digit - 1] += counts ? 1.0f : p[i];
            }
        }
        u32 found = 0;
        UNROLL for (u32 digit = 1; digit < 8; digit++) found += over_block(sums[digit - 1], Sum()) >= goal;
        bits += found << shift;
    }
    return __uint_as_float(bits);
}

// A block for each row: the softmax of its first `limit` logits, at their tokens, and truncated. `columns` has the
// column of each of the `width` tokens; if it is null, they are the same. A thread reads only what it wrote.
extern "C" __global__ void __launch_bounds__(512)
    token_probabilities(const float* logits, const u32* columns, float* out, i64 limit, i64 pitch, i64 width,
                        float temperature, i64 top_k, float top_p, float min_p) {
    logits += blockIdx.x * pitch;
    out += blockIdx.x * width;
    Softmax softmax = Softmax::of(logits, limit, temperature);
    float top = 0.0f;
    ALONG_ROW(token, width) {
        Pack p = {};
        EACH(i) if (token + i < width) {
            i64 column = columns ? at(columns, token + i) : token + i;
            if (column < limit) p[i] = softmax.prob(at(logits, column));
            top = fmaxf(top, p[i]);
        }
        store(out + token, width - token, p);
    }
    if (top_k == 0 && top_p >= 1.0f && min_p <= 0.0f) return;
    float least = top_k > 0 ? threshold(out, width, top, top_k, true) : 0.0f;
    if (top_p < 1.0f) {
        float goal = top_p * mass_from(out, width, least);
        least = fmaxf(least, threshold(out, width, top >= least ? top : 0.0f, goal, false));
    }
    top = over_block(top, Max());
    least = fminf(fmaxf(least, min_p * top), top);
    float total = mass_from(out, width, least);
    ALONG_ROW(token, width) {
        Pack p = load(out + token, width - token);
        EACH(i) p[i] = p[i] >= least ? p[i] / total : 0.0f;
        store(out + token, width - token, p);
    }
}

// The first token at which the running sum of `weight` passes `point` of its total, or NONE.
template <class Weight>
__device__ inline u32 pick(i64 width, double point, Weight weight) {
    __shared__ double sums[512];
    i64 share = (width + blockDim.x - 1) / blockDim.x, first = threadIdx.x * share;
    i64 end = first + share < width ? first + share : width;
    double own = 0.0, before = 0.0, total = 0.0;
    for (i64 token = first; token < end; token++) own += weight(token);
    sums[threadIdx.x] = own;
    __syncthreads();
    for (u32 thread = 0; thread < blockDim.x; thread++) {
        if (thread == threadIdx.x) before = total;
        total += sums[thread];
    }
    u32 found = NONE;
    double goal = point * total, running = 0.0;
    for (i64 token = first; token < end && found == NONE && before + own > goal; token++) {
        running += weight(token);
        if (before + running > goal) found = token;
    }
    return over_block(found, Min());
}

// A block for each row. `draws` has four words for each: its point, the proposed token or NONE, that token's row of
// `drafts` or NONE, and its coin. Points and coins are in units of 2⁻³².
extern "C" __global__ void __launch_bounds__(512) draw(const float* probabilities, const float* drafts, const u32* draws,
                                                       u32* tokens, i64 width, i64 draft_width) {
    probabilities += blockIdx.x * width;
    draws += 4 * (i64)blockIdx.x;
    double point = at(draws, 0) / 4294967296.0, coin = at(draws, 3) / 4294967296.0;
    u32 proposed = at(draws, 1), row = at(draws, 2), token = NONE;
    auto p = [&](i64 own) { return own < width ? at(probabilities, own) : 0.0f; };
    auto q = [&](i64 own) {
        if (row == NONE) return own == proposed ? 1.0f : 0.0f;
        return own < draft_width ? at(drafts, row * draft_width + own) : 0.0f;
    };
    if (proposed != NONE) {
        bool is_accepted = coin * q(proposed) < p(proposed);
        token = is_accepted ? proposed : pick(width, point, [&](i64 own) { return fmaxf(p(own) - q(own), 0.0f); });
    }
    if (token == NONE) token = pick(width, point, p);
    if (threadIdx.x == 0) at(tokens, blockIdx.x) = token == NONE ? 0 : token;
}
