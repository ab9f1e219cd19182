// Linear attention at several levels, which src/ops/linear_attention.rs defines. The forward pass and each of the three
// gradients are the same scan, in f32.
//
// `count` is the rows times the heads. Between the kernels, each of those has a line of numbers for each level. The
// values' lines end with a 1, which makes the denominator one more column of the numerator.
#include "scan.cuh"

// As in src/ops/reference/linear_attention.rs.
constexpr float SMALLEST_SUM = 1e-10f;

__device__ inline float feature(float u) { return u > 0.0f ? u + 1.0f : expf(u); }
__device__ inline float reciprocal(float sum) { return sum > SMALLEST_SUM ? 1.0f / sum : 0.0f; }

// The softmax of the levels' logits.
struct Mix {
    const real* logits;
    float top, total;

    __device__ Mix(const real* logits, i64 levels) : logits(logits), top(LOWEST), total(0.0f) {
        for (i64 level = 0; level < levels; level++) top = fmaxf(top, get(logits, level));
        for (i64 level = 0; level < levels; level++) total += expf(get(logits, level) - top);
    }
    __device__ float operator[](i64 level) const { return expf(get(logits, level) - top) / total; }
};

// A thread for each number of `v`.
extern "C" __global__ void level_features(const real* queries, const real* keys, const real* values, const float* offsets,
                                          float* q, float* k, float* v, i64 count, i64 levels, i64 dim) {
    i64 line = thread_index() / (dim + 1), column = thread_index() % (dim + 1), source = line / levels * dim + column;
    if (line >= count * levels) return;
    at(v, thread_index()) = column < dim ? get(values, source) : 1.0f;
    if (column == dim) return;
    at(q, line * dim + column) = feature(get(queries, source) + at(offsets, line % levels));
    at(k, line * dim + column) = feature(get(keys, source) + at(offsets, line % levels));
}

// Row t of `out` is aₜ·(state + Σ bⱼ·cⱼᵀ), over the rows j of its span up to t, or in `reverse` from t on. Span i has the
// rows from `starts[i]` to `starts[i + 1]`, and a row has so many `lines`. A state is `[inner, width]`; `before` and
// `after` may be null.
extern "C" __global__ void linear_scan(const float* a, const float* b, const float* c, const u32* starts,
                                       const float* before, float* after, float* out, i64 lines, i64 inner, i64 width,
                                       i64 is_before_transposed, i64 reverse) {
    LinePlace own(width);
    if (own.is_warp_spare) return;
    i64 column = own.line, origin = own.state * inner * width;
    i64 first = at(starts, own.state / lines), end = at(starts, own.state / lines + 1);
    Line state = {};
    if (before && is_before_transposed) state = Line::read(before + origin + column * inner, inner);
    else if (before) state = Line::read(before + origin + column, inner, width);
    i64 line = (reverse ? end - 1 : first) * lines + own.state % lines;
    for (i64 done = 0; done < end - first; done++, line += reverse ? -lines : lines) {
        Line query = Line::read(a + line * inner, inner), key = Line::read(b + line * inner, inner);
        float value = at(c, line * width + column);
        EACH_HELD(i) state[i] += key[i] * value;
        float sum = query.dot(state);
        if (own.writes()) at(out, line * width + column) = sum;
    }
    if (after && own.exists) state.write(after + origin + column, inner, width);
}

// A thread for each number of `out`.
extern "C" __global__ void mix_levels(const float* sums, const real* logits, real* out, i64 count, i64 levels, i64 dim) {
    i64 head = thread_index() / dim, column = thread_index() % dim;
    if (head >= count) return;
    Mix mix(logits, levels);
    float mixed = 0.0f;
    for (i64 level = 0; level < levels; level++) {
        const float* line = sums + (head * levels + level) * (dim + 1);
        mixed += mix[level] * reciprocal(at(line, dim)) * at(line, column);
    }
    put(out, thread_index(), mixed);
}

// A warp for each row and head. `d_logits` gets its share in their gradient.
extern "C" __global__ void mix_levels_backward(const float* sums, const real* logits, const real* grads, float* d_sums,
                                               float* d_logits, i64 count, i64 levels, i64 dim) {
    i64 head = warp_index();
    if (head >= count) return;
    Mix mix(logits, levels);
    d_logits += head * levels;
    float mean = 0.0f;
    for (i64 level = 0; level < levels; level++) {
        i64 line = (head * levels + level) * (dim + 1);
        float scale = reciprocal(at(sums, line + dim)), factor = mix[level] * scale, along = 0.0f;
        for (i64 column = lane(); column < dim; column += 32) {
            float grad = get(grads, head * dim + column);
            along += at(sums, line + column) * grad;
            at(d_sums, line + column) = factor * grad;
        }
        along = over_warp(along, Sum()) * scale;
        mean += mix[level] * along;
        if (lane() == 0) at(d_sums, line + dim) = -factor * along, at(d_logits, level) = along;
    }
    for (i64 level = 0; lane() == 0 && level < levels; level++) {
        at(d_logits, level) = mix[level] * (at(d_logits, level) - mean);
    }
}

// A thread for each number of `d_queries`. A feature's slope is the feature itself, up to 1.
extern "C" __global__ void level_features_backward(const float* q, const float* k, const float* d_q, const float* d_k,
                                                   const float* d_v, real* d_queries, real* d_keys, real* d_values,
                                                   i64 count, i64 levels, i64 dim) {
    i64 head = thread_index() / dim, column = thread_index() % dim;
    if (head >= count) return;
    float of_query = 0.0f, of_key = 0.0f, of_value = 0.0f;
    for (i64 line = head * levels; line < (head + 1) * levels; line++) {
        of_query += at(d_q, line * dim + column) * fminf(at(q, line * dim + column), 1.0f);
        of_key += at(d_k, line * dim + column) * fminf(at(k, line * dim + column), 1.0f);
        of_value += at(d_v, line * (dim + 1) + column);
    }
    put(d_queries, thread_index(), of_query);
    put(d_keys, thread_index(), of_key);
    put(d_values, thread_index(), of_value);
}
