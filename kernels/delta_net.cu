// Gated DeltaNet: its causal convolution, and its recurrence, which src/ops/delta_rule.rs defines.
//
// The scans give each thread one column of a head's state, or one row, in shared memory. Those depend on no
// other, so no thread waits for another. src/ops/cpu/delta_rule.rs has the same sweeps.
#include "common.cuh"

// Each row sees `before[row]` earlier ones. With `backward`, it sums over the rows that see it.
extern "C" __global__ void causal_conv(const real* x, const real* weights, const u32* before, real* out, i64 rows,
                                       i64 width, i64 taps, i64 backward) {
    Place place(rows, width);
    if (place.left == 0) return;
    Pack sum = {};
    for (i64 back = 0; back < taps; back++) {
        i64 reader = backward ? place.row + back : place.row, source = backward ? reader : reader - back;
        if (reader >= rows || at(before, reader) < back) continue;
        Pack value = load(x + source * width + place.column, place.left);
        EACH(i) if (i < place.left) sum[i] += value[i] * get(weights, (place.column + i + 1) * taps - 1 - back);
    }
    place.write(out, sum);
}

// A thread for each tap and channel.
extern "C" __global__ void conv_weight_backward(const real* x, const real* grads, const u32* before, float* totals,
                                                i64 rows, i64 width, i64 taps) {
    i64 channel = thread_index() % width, back = thread_index() / width;
    if (back >= taps) return;
    float sum = 0.0f;
    for (i64 row = 0; row < rows; row++) {
        if (at(before, row) >= back) sum += get(grads, row * width + channel) * get(x, (row - back) * width + channel);
    }
    at(totals, (channel + 1) * taps - 1 - back) += sum;
}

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

// A thread's place in blocks of one warp, which share out the `width` lines of each head of each span.
struct Line {
    i64 span, head, line, first, end;
    float* held;

    __device__ Line(const u32* spans, i64 heads, i64 width) : held((float*)dynamic_shared() + lane()) {
        i64 warps = (width + 31) / 32;
        span = blockIdx.x / warps / heads, head = blockIdx.x / warps % heads, line = blockIdx.x % warps * 32 + lane();
        first = at(spans, 4 * span), end = at(spans, 4 * span + 1);
    }
    __device__ float& operator[](i64 i) const { return held[32 * i]; }
};

// `states` and `errors` may be null.
extern "C" __global__ void delta_forward(SCAN, const real* values, float* states, real* out, float* errors) {
    Line own(spans, heads, value_dim);
    if (own.line >= value_dim) return;
    Head head = HEAD(own.head);
    i64 state = (at(spans, 4 * own.span + 2) * heads + own.head) * key_dim * value_dim + own.line;
    for (i64 i = 0; i < key_dim; i++) own[i] = states ? at(states, state + i * value_dim) : 0.0f;
    for (i64 row = own.first; row < own.end; row++) {
        const real *query = head.query(row), *key = head.key(row);
        i64 place = head.index(row) * value_dim + own.line;
        float decay = head.decay(row), held = 0.0f, output = 0.0f;
        for (i64 i = 0; i < key_dim; i++) held += get(key, i) * own[i];
        float error = get(values, place) - decay * held, delta = head.beta(row) * error;
        for (i64 i = 0; i < key_dim; i++) output += get(query, i) * (own[i] = decay * own[i] + get(key, i) * delta);
        put(out, place, output);
        if (errors) at(errors, place) = error;
        if (!states || row + 1 != own.first + at(spans, 4 * own.span + 3)) continue;
        for (i64 i = 0; i < key_dim; i++) at(states, state + i * value_dim) = own[i];
    }
}

// The gradient of each δ.
extern "C" __global__ void delta_values_backward(SCAN, const real* grads, float* d_deltas) {
    Line own(spans, heads, value_dim);
    if (own.line >= value_dim) return;
    Head head = HEAD(own.head);
    for (i64 i = 0; i < key_dim; i++) own[i] = 0.0f;
    for (i64 row = own.end - 1; row >= own.first; row--) {
        const real *query = head.query(row), *key = head.key(row);
        i64 place = head.index(row) * value_dim + own.line;
        float grad = get(grads, place), decay = head.decay(row), d_delta = 0.0f;
        for (i64 i = 0; i < key_dim; i++) d_delta += get(key, i) * (own[i] += get(query, i) * grad);
        at(d_deltas, place) = d_delta;
        float d_held = -head.beta(row) * d_delta;
        for (i64 i = 0; i < key_dim; i++) own[i] = decay * (own[i] + get(key, i) * d_held);
    }
}

// Each value head's share in the gradients of its query and key, and each row's of the state in that of ln γ.
// `restarts` has room for a state of each head, for each span and each RESTART rows.
extern "C" __global__ void delta_keys_backward(SCAN, const real* grads, const float* errors, const float* d_deltas,
                                               float* restarts, float* d_queries, float* d_keys, float* d_log_decays) {
    Line own(spans, heads, key_dim);
    if (own.line >= key_dim) return;
    Head head = HEAD(own.head);
    auto restart = [&](i64 row, i64 j) -> float& {
        return at(restarts, (((row / RESTART + own.span) * heads + own.head) * value_dim + j) * key_dim + own.line);
    };
    auto restarts_at = [&](i64 row) { return row == own.first || row % RESTART == 0; };
    for (i64 j = 0; j < value_dim; j++) own[j] = 0.0f;
    for (i64 row = own.end - 1; row >= own.first; row--) {
        float query = get(head.query(row), own.line), key = get(head.key(row), own.line);
        float decay = head.decay(row), beta = head.beta(row), d_written = 0.0f;
        for (i64 j = 0, place = head.index(row) * value_dim; j < value_dim; j++, place++) {
            float d_state = own[j] + query * get(grads, place);
            d_written += d_state * beta * at(errors, place);
            own[j] = decay * (d_state - key * beta * at(d_deltas, place));
            if (restarts_at(row)) restart(row, j) = own[j];
        }
        at(d_keys, head.index(row) * key_dim + own.line) = d_written;
    }
    for (i64 j = 0; j < value_dim; j++) own[j] = 0.0f;
    float d_log_decay = 0.0f;
    for (i64 row = own.first; row < own.end; row++) {
        float query = get(head.query(row), own.line), key = get(head.key(row), own.line);
        float decay = head.decay(row), beta = head.beta(row), d_read = 0.0f, d_query = 0.0f;
        if (restarts_at(row)) {
            d_log_decay = 0.0f;
            for (i64 j = 0; j < value_dim; j++) d_log_decay += restart(row, j) * own[j];
        }
        for (i64 j = 0, place = head.index(row) * value_dim; j < value_dim; j++, place++) {
            d_read -= decay * own[j] * beta * at(d_deltas, place);
            d_query += get(grads, place) * (own[j] = decay * own[j] + key * beta * at(errors, place));
        }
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
