// Gated DeltaNet's recurrence, which src/ops/delta_rule.rs defines. src/ops/cpu/delta_rule.rs has the same scans.
#include "scan.cuh"

// As in src/ops/cpu/delta_rule.rs.
constexpr i64 RESTART = 64;

// What every kernel of the recurrence takes first. A span is its first row, its end, its state and its kept rows.
#define SCAN \
    const real *queries, const real *keys, const real *a, const real *b, const real *a_logs, const real *dt_biases, \
        const u32 *spans, i64 heads, i64 group, i64 key_dim, i64 value_dim
#define HEAD(head) Head{queries, keys, a, b, expf(get(a_logs, head)), get(dt_biases, head), head, heads, group, key_dim}

struct Head {
    const real *queries, *keys, *a, *b;
    float rate, bias;
    i64 head, heads, group, key_dim;

    __device__ i64 index(i64 row) const { return row * heads + head; }
    __device__ float step(i64 row) const { return get(a, index(row)) + bias; }
    __device__ float log_decay(i64 row) const {
        return -rate * (fmaxf(step(row), 0.0f) + log1pf(expf(-fabsf(step(row)))));
    }
    __device__ float decay(i64 row) const { return expf(log_decay(row)); }
    __device__ float beta(i64 row) const { return sigmoid(get(b, index(row))); }
    __device__ const real* query(i64 row) const { return queries + index(row) / group * key_dim; }
    __device__ const real* key(i64 row) const { return keys + index(row) / group * key_dim; }
};

// A thread's line of one head's state, and the rows of its span.
struct SpanPlace : LinePlace {
    i64 span, head, first, end;

    __device__ SpanPlace(const u32* spans, i64 heads, i64 count)
        : LinePlace(count), span(state / heads), head(state % heads), first(at(spans, 4 * span)), end(at(spans, 4 * span + 1)) {}
};

// `states` and `errors` may be null.
extern "C" __global__ void delta_forward(SCAN, const real* values, float* states, real* out, float* errors) {
    SpanPlace own(spans, heads, value_dim);
    if (own.is_warp_spare) return;
    Head head = HEAD(own.head);
    i64 origin = (at(spans, 4 * own.span + 2) * heads + own.head) * key_dim * value_dim + own.line;
    i64 kept_end = own.first + at(spans, 4 * own.span + 3);
    Line state = states ? Line::read(states + origin, key_dim, value_dim) : Line{};
    for (i64 row = own.first; row < own.end; row++) {
        Line query = Line::read(head.query(row), key_dim), key = Line::read(head.key(row), key_dim);
        i64 place = head.index(row) * value_dim + own.line;
        float value = get(values, place), beta = head.beta(row), decay = head.decay(row);
        float error = value - decay * key.dot(state);
        EACH_HELD(i) state[i] = decay * state[i] + key[i] * (beta * error);
        float output = query.dot(state);
        if (own.writes()) put(out, place, output);
        if (own.writes() && errors) at(errors, place) = error;
        if (states && own.exists && row + 1 == kept_end) state.write(states + origin, key_dim, value_dim);
    }
}

// The gradient of each δ.
extern "C" __global__ void delta_values_backward(SCAN, const real* grads, float* d_deltas) {
    SpanPlace own(spans, heads, value_dim);
    if (own.is_warp_spare) return;
    Head head = HEAD(own.head);
    Line d_state = {};
    for (i64 row = own.end - 1; row >= own.first; row--) {
        Line query = Line::read(head.query(row), key_dim), key = Line::read(head.key(row), key_dim);
        i64 place = head.index(row) * value_dim + own.line;
        float grad = get(grads, place), beta = head.beta(row), decay = head.decay(row);
        EACH_HELD(i) d_state[i] += query[i] * grad;
        float d_delta = key.dot(d_state);
        if (own.writes()) at(d_deltas, place) = d_delta;
        EACH_HELD(i) d_state[i] = decay * (d_state[i] - key[i] * (beta * d_delta));
    }
}

// Partial gradients: of q and k for each value head, and of the log decay for each row of the state.
// `restarts` has room for a state of each head, for each span and each RESTART rows. A lane reads only what it wrote.
extern "C" __global__ void delta_keys_backward(SCAN, const real* grads, const float* errors, const float* d_deltas,
                                               float* restarts, float* d_queries, float* d_keys, float* d_log_decays) {
    SpanPlace own(spans, heads, key_dim);
    if (own.is_warp_spare) return;
    Head head = HEAD(own.head);
    auto restart = [&](i64 row) {
        return restarts + (((row / RESTART + own.span) * heads + own.head) * key_dim + own.line) * value_dim;
    };
    auto restarts_at = [&](i64 row) { return row == own.first || row % RESTART == 0; };
    Line d_state = {};
    for (i64 row = own.end - 1; row >= own.first; row--) {
        i64 start = head.index(row) * value_dim;
        Line grad = Line::read(grads + start, value_dim), error = Line::read(errors + start, value_dim);
        Line d_delta = Line::read(d_deltas + start, value_dim);
        float query = get(head.query(row), own.line), key = get(head.key(row), own.line);
        float decay = head.decay(row), beta = head.beta(row);
        EACH_HELD(j) d_state[j] += query * grad[j];
        float d_written = beta * d_state.dot(error);
        EACH_HELD(j) d_state[j] = decay * (d_state[j] - key * beta * d_delta[j]);
        if (own.exists && restarts_at(row)) d_state.write(restart(row), value_dim, 1);
        if (own.writes()) at(d_keys, head.index(row) * key_dim + own.line) = d_written;
    }
    Line state = {};
    float d_log_decay = 0.0f;
    for (i64 row = own.first; row < own.end; row++) {
        i64 start = head.index(row) * value_dim;
        Line grad = Line::read(grads + start, value_dim), error = Line::read(errors + start, value_dim);
        Line d_delta = Line::read(d_deltas + start, value_dim);
        float query = get(head.query(row), own.line), key = get(head.key(row), own.line);
        float decay = head.decay(row), beta = head.beta(row);
        if (restarts_at(row)) d_log_decay = state.dot(own.exists ? Line::read(restart(row), value_dim) : Line{});
        float d_read = -decay * beta * state.dot(d_delta);
        EACH_HELD(j) state[j] = decay * state[j] + key * beta * error[j];
        float d_query = state.dot(grad);
        if (!own.writes()) continue;
        i64 place = head.index(row) * key_dim + own.line;
        float d_written = at(d_keys, place);
        at(d_queries, place) = d_query, at(d_keys, place) = d_written + d_read, at(d_log_decays, place) = d_log_decay;
        d_log_decay += key * (d_written - d_read) - query * d_query;
    }
}

// A warp for each row and value head adds those shares up. `d_a_logs` and `d_dt_biases` get each row's part.
extern "C" __global__ void delta_finish(SCAN, const float* errors, const float* d_deltas, const float* query_shares,
                                        const float* key_shares, const float* decay_shares, real* d_queries,
                                        real* d_keys, real* d_values, real* d_a, real* d_b, float* d_a_logs,
                                        float* d_dt_biases, i64 rows) {
    i64 index = warp_index(), row = index / heads, own = index % heads;
    if (row >= rows) return;
    Head head = HEAD(own);
    float beta = head.beta(row), d_beta = 0.0f, d_log_decay = 0.0f;
    for (i64 place = index * value_dim + lane(); place < (index + 1) * value_dim; place += 32) {
        d_beta += at(d_deltas, place) * at(errors, place);
        put(d_values, place, beta * at(d_deltas, place));
    }
    for (i64 i = lane(); i < key_dim; i += 32) {
        d_log_decay += at(decay_shares, index * key_dim + i);
        if (own % group) continue;
        float d_query = 0.0f, d_key = 0.0f;
        for (i64 place = index * key_dim + i; place < (index + group) * key_dim; place += key_dim) {
            d_query += at(query_shares, place), d_key += at(key_shares, place);
        }
        put(d_queries, index / group * key_dim + i, d_query);
        put(d_keys, index / group * key_dim + i, d_key);
    }
    d_beta = over_warp(d_beta, Sum()), d_log_decay = over_warp(d_log_decay, Sum());
    if (lane() > 0) return;
    float d_step = -d_log_decay * head.rate * sigmoid(head.step(row));
    put(d_a, index, d_step);
    put(d_b, index, d_beta * beta * (1.0f - beta));
    at(d_a_logs, index) = d_log_decay * head.log_decay(row), at(d_dt_biases, index) = d_step;
}
