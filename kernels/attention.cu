// Attention with a range of keys for each query, in tiles, after FlashAttention-2 (Dao, 2023).
//
// The query heads that share a key head are that head's rows: row r is query r / group. A launch handles
// one segment of keys. It goes on from `before`, the f32 result of the earlier segments, and leaves its
// own in `after`, or in `out` if it is the last. The queries' and the keys' gradients have a kernel
// each, so every number has one writer.
//
// In the forward pass, so many `splits` may share out each tile's keys, as in Flash-Decoding (Dao and others, 2023).
// Each leaves an `after` and a `logsumexp` of its own, and `attention_merge` joins those.
//
// `bounds` has each query's first key and the one past its last; neither decreases. `logsumexp` and
// `means` are `[key heads, rows]`: log₂ of the softmax's denominator, and the row's gradient · its output.
#include "tile_matmuls.cuh"

// Blocks per SM, so that one's softmax overlaps another's matmuls. On an H100, three are faster despite fewer registers.
constexpr int RESIDENT_BLOCKS = WARPGROUPS && DIM == 64 ? 3 : 1;

// One key head's share of the tensors.
struct View {
    int kv_head, kv_heads, group, rows;
    unsigned long long reciprocal;

    __device__ View(i64 queries, i64 kv_heads, i64 group)
        : kv_head(blockIdx.x % kv_heads), kv_heads(kv_heads), group(group), rows(queries * group),
          reciprocal(((1ull << 32) + group - 1) / group) {}
    // Exact while rows · group < 2³².
    __device__ int query(int row) const { return row * reciprocal >> 32; }
    __device__ i64 row_offset(int row) const {
        return (i64)(row + (query(row) * (kv_heads - 1) + kv_head) * group) * DIM;
    }
    __device__ i64 key_offset(int key) const { return (i64)key * (kv_heads * DIM) + kv_head * DIM; }
    __device__ i64 statistic(int row) const { return (i64)kv_head * rows + row; }

    template <int COUNT>
    __device__ void start_rows(real* tile, const real* from, int first, int end) const {
        start_tile<COUNT>(tile, from, end - first, [&](int row) { return row_offset(first + row); });
    }
    template <int COUNT>
    __device__ void start_keys(real* tile, const real* from, int first, int end) const {
        start_tile<COUNT>(tile, from, end - first, [&](int key) { return key_offset(first + key); });
    }
};

// A block's rows, from `tiles[i]` to `tiles[i + 1]`, and the keys that they see.
struct QueryTile {
    int first, end, first_key, end_key, split;
    // The keys that all of them see.
    int first_common, end_common;
    // Of the lane's two rows.
    int row[2], low[2], high[2];

    __device__ QueryTile(const View& view, const u32* tiles, const u32* bounds, int splits = 1) {
        // In causal attention the last tiles take longest, so they start first.
        int tile = (gridDim.x - 1 - blockIdx.x) / view.kv_heads / splits;
        split = blockIdx.x / view.kv_heads % splits;
        first = at(tiles, tile), end = at(tiles, tile + 1);
        first_key = at(bounds, 2 * view.query(first)), end_common = at(bounds, 2 * view.query(first) + 1);
        first_common = at(bounds, 2 * view.query(end - 1)), end_key = at(bounds, 2 * view.query(end - 1) + 1);
        // Whole steps, so that none reaches into the next split's keys.
        int share = (end_key - first_key + splits * STEP - 1) / (splits * STEP) * STEP;
        first_key += split * share;
        if (first_key + share < end_key) end_key = first_key + share;
        UNROLL for (int half = 0; half < 2; half++) {
            row[half] = first + threadIdx.x / 32 * 16 + entry_row(2 * half);
            low[half] = row[half] < end ? at(bounds, 2 * view.query(row[half])) : 0;
            high[half] = row[half] < end ? at(bounds, 2 * view.query(row[half]) + 1) : 0;
        }
    }

    // Of the keys from `key` on, the unseen ones get scores so low that their weight is 0.
    __device__ void mask(Scores& scores, int key) const {
        if (key >= first_common && key + STEP <= end_common) return;
        EACH_ENTRY(n, entry, STEP) {
            int own = key + entry_column(n, entry);
            if (own < low[entry / 2] || own >= high[entry / 2]) scores[n][entry] = LOWEST;
        }
    }
};

// The logsumexp of a row that sees nothing. It lies far above LOWEST, so unseen keys still weigh 0.
constexpr float EMPTY = -1.0e30f;

// Each buffer has a pair of tiles. Of two buffers, one loads while the other is used.
__device__ inline real* buffer(real* all, int turn, int which) {
    return all + (turn % BUFFERS * 2 + which) * STEP * PITCH;
}

// Does one step's `work`, and starts to `load` the next step's tiles as soon as they have a buffer.
template <class Load, class Work>
__device__ inline void overlap(bool is_last, Load load, Work work) {
    if (BUFFERS == 2 && !is_last) load();
    work();
    if (BUFFERS == 2 || is_last) return;
    __syncthreads();
    load();
}

extern "C" __global__ void __launch_bounds__(2 * ROWS, RESIDENT_BLOCKS)
    attention_forward(const real* queries, const real* keys, const real* values, const u32* bounds, const u32* tiles,
                      const float* before, float* after, real* out, float* logsumexp, i64 splits, i64 count,
                      i64 kv_heads, i64 group, float scale) {
    View view(count, kv_heads, group);
    QueryTile own(view, tiles, bounds, splits);
    if (after) after += own.split * count * kv_heads * group * DIM;
    logsumexp += own.split * count * kv_heads * group;
    real *query_tile = (real*)dynamic_shared(), *buffers = query_tile + ROWS * PITCH;
    auto start = [&](int turn, int key) {
        view.start_keys<STEP>(buffer(buffers, turn, 0), keys, key, own.end_key);
        view.start_keys<STEP>(buffer(buffers, turn, 1), values, key, own.end_key);
    };
    view.start_rows<ROWS>(query_tile, queries, own.first, own.end);
    start(0, own.first_key);

    // Four lanes share a row, and each keeps a part of its total.
    Heads sums = {};
    float top[2] = {EMPTY, EMPTY}, total[2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
        if (!before || own.row[half] >= own.end) continue;
        load_head(sums, half, before + view.row_offset(own.row[half]));
        top[half] = at(logsumexp, view.statistic(own.row[half]));
        total[half] = top[half] == EMPTY ? 0.0f : 0.25f;
    }
    finish_tiles();
    Warp<real> query_rows(query_tile);
    float scale_log2 = scale * LOG2_E;
    for (int key = own.first_key, turn = 0; key < own.end_key; key += STEP, turn++) {
        Scores scores;
        query_rows.score(scores, buffer(buffers, turn, 0));
        overlap(key + STEP >= own.end_key, [&] { start(turn + 1, key + STEP); }, [&] {
            finish(scores);
            own.mask(scores, key);
            float highest[2] = {LOWEST, LOWEST}, rescale[2];
            EACH_ENTRY(n, entry, STEP) highest[entry / 2] = fmaxf(highest[entry / 2], scores[n][entry]);
            UNROLL for (int half = 0; half < 2; half++) {
                highest[half] = fmaxf(top[half], over_warp<4>(highest[half], Max()) * scale_log2);
                rescale[half] = fast_exp2(top[half] - highest[half]);
                top[half] = highest[half];
                total[half] *= rescale[half];
            }
            EACH_ENTRY(n, entry, STEP) {
                scores[n][entry] = fast_exp2(scores[n][entry] * scale_log2 - top[entry / 2]);
                total[entry / 2] += scores[n][entry];
            }
            EACH_ENTRY(n, entry, PADDED) sums[n][entry] *= rescale[entry / 2];
            Warp<real>::accumulate(sums, scores, buffer(buffers, turn, 1));
            finish(sums);
        });
        finish_tiles();
    }
    UNROLL for (int half = 0; half < 2; half++) {
        float whole = over_warp<4>(total[half], Sum()), share = whole == 0.0f ? 0.0f : 1.0f / whole;
        int row = own.row[half];
        if (row >= own.end) continue;
        if (after) store_head(after + view.row_offset(row), sums, half, share);
        else store_head(out + view.row_offset(row), sums, half, share);
        if (lane() % 4 == 0) at(logsumexp, view.statistic(row)) = whole == 0.0f ? EMPTY : top[half] + log2f(whole);
    }
}

// Of the head with this number among those of all queries, the place in `logsumexp` and `means`.
__device__ inline i64 statistic_of(i64 head, i64 count, i64 kv_heads, i64 group) {
    return (head / group % kv_heads * count + head / (kv_heads * group)) * group + head % group;
}

// A thread for each number of the result.
extern "C" __global__ void attention_merge(const float* parts, const float* part_logsumexp, float* after, real* out,
                                           float* logsumexp, i64 splits, i64 count, i64 kv_heads, i64 group) {
    i64 heads = count * kv_heads * group, index = thread_index();
    if (index >= heads * DIM) return;
    i64 statistic = statistic_of(index / DIM, count, kv_heads, group);
    float top = EMPTY, total = 0.0f, sum = 0.0f;
    _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
        top = fmaxf(top, at(part_logsumexp, split * heads + statistic));
    }
    _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
        float weight = fast_exp2(at(part_logsumexp, split * heads + statistic) - top);
        sum += weight * at(parts, split * heads * DIM + index);
        total += weight;
    }
    if (after) put(after, index, sum / total);
    else put(out, index, sum / total);
    if (index % DIM == 0) at(logsumexp, statistic) = top == EMPTY ? EMPTY : top + log2f(total);
}

// Eight lanes for each query and head.
extern "C" __global__ void attention_means(const real* outputs, const real* grads, float* means, i64 count,
                                           i64 kv_heads, i64 group) {
    i64 head = thread_index() / 8, query = head / (kv_heads * group);
    float sum = 0.0f;
    for (int column = lane() % 8 * PACK; column < DIM && query < count; column += 8 * PACK) {
        Pack output = load(outputs + head * DIM + column, DIM - column);
        Pack grad = load(grads + head * DIM + column, DIM - column);
        EACH(i) sum += output[i] * grad[i];
    }
    sum = over_warp<8>(sum, Sum());
    if (query < count && lane() % 8 == 0) at(means, statistic_of(head, count, kv_heads, group)) = sum;
}

extern "C" __global__ void __launch_bounds__(2 * ROWS, RESIDENT_BLOCKS)
    attention_queries_backward(const real* queries, const real* keys, const real* values, const u32* bounds,
                               const u32* tiles, const float* before, float* after, real* out,
                               const float* logsumexp, const float* means, const real* grads, i64 count,
                               i64 kv_heads, i64 group, float scale) {
    View view(count, kv_heads, group);
    QueryTile own(view, tiles, bounds);
    real *query_tile = (real*)dynamic_shared(), *grad_tile = query_tile + ROWS * PITCH;
    real* buffers = grad_tile + ROWS * PITCH;
    auto start = [&](int turn, int key) {
        view.start_keys<STEP>(buffer(buffers, turn, 0), keys, key, own.end_key);
        view.start_keys<STEP>(buffer(buffers, turn, 1), values, key, own.end_key);
    };
    view.start_rows<ROWS>(query_tile, queries, own.first, own.end);
    view.start_rows<ROWS>(grad_tile, grads, own.first, own.end);
    start(0, own.first_key);

    Heads sums = {};
    float normaliser[2] = {}, mean[2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
        if (own.row[half] >= own.end) continue;
        if (before) load_head(sums, half, before + view.row_offset(own.row[half]));
        normaliser[half] = at(logsumexp, view.statistic(own.row[half]));
        mean[half] = at(means, view.statistic(own.row[half]));
    }
    finish_tiles();
    Warp<real> query_rows(query_tile), grad_rows(grad_tile);
    for (int key = own.first_key, turn = 0; key < own.end_key; key += STEP, turn++) {
        Scores weights, d_scores;
        query_rows.score(weights, buffer(buffers, turn, 0));
        grad_rows.score(d_scores, buffer(buffers, turn, 1));
        overlap(key + STEP >= own.end_key, [&] { start(turn + 1, key + STEP); }, [&] {
            finish<1>(weights);
            own.mask(weights, key);
            EACH_ENTRY(n, entry, STEP) {
                weights[n][entry] = fast_exp2(weights[n][entry] * (scale * LOG2_E) - normaliser[entry / 2]);
            }
            finish(d_scores);
            EACH_ENTRY(n, entry, STEP) weights[n][entry] *= d_scores[n][entry] - mean[entry / 2];
            Warp<real>::accumulate(sums, weights, buffer(buffers, turn, 0));
            finish(sums);
        });
        finish_tiles();
    }
    UNROLL for (int half = 0; half < 2; half++) {
        if (own.row[half] >= own.end) continue;
        if (after) store_head(after + view.row_offset(own.row[half]), sums, half, 1.0f);
        else store_head(out + view.row_offset(own.row[half]), sums, half, scale);
    }
}

// How many queries have their first (`side` 0) or their end (1) bound below `limit`.
__device__ inline int queries_below(const u32* bounds, int count, int side, u32 limit) {
    int low = 0, high = count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (at(bounds, 2 * middle + side) < limit) low = middle + 1;
        else high = middle;
    }
    return low;
}

// What the keys' gradients need of a query row.
struct alignas(16) RowInfo {
    float normaliser, mean;
    int low, high;
};

// A block for each ROWS keys and key head. It takes in the rows that see any of them.
extern "C" __global__ void __launch_bounds__(2 * ROWS, RESIDENT_BLOCKS)
    attention_keys_backward(const real* queries, const real* keys, const real* values, const u32* bounds,
                            const float* logsumexp, const float* means, const real* grads, real* d_keys,
                            real* d_values, i64 key_count, i64 count, i64 kv_heads, i64 group, float scale) {
    View view(count, kv_heads, group);
    int first_key = blockIdx.x / kv_heads * ROWS, own_key = first_key + threadIdx.x / 32 * 16;
    int first = queries_below(bounds, count, 1, first_key + 1) * group;
    int end = queries_below(bounds, count, 0, first_key + ROWS) * group;
    real *key_tile = (real*)dynamic_shared(), *value_tile = key_tile + ROWS * PITCH, *buffers = value_tile + ROWS * PITCH;
    RowInfo* row_infos = (RowInfo*)(buffers + 2 * BUFFERS * STEP * PITCH);
    auto start = [&](int turn, int from) {
        view.start_rows<STEP>(buffer(buffers, turn, 0), queries, from, end);
        view.start_rows<STEP>(buffer(buffers, turn, 1), grads, from, end);
        if (threadIdx.x >= STEP || from >= end) return RowInfo{};
        // A row past the end has the last one's bounds, and a normaliser that makes its weights 0.
        bool exists = from + threadIdx.x < end;
        int row = exists ? from + threadIdx.x : end - 1;
        return RowInfo{exists ? at(logsumexp, view.statistic(row)) : -EMPTY, at(means, view.statistic(row)),
                     (int)at(bounds, 2 * view.query(row)), (int)at(bounds, 2 * view.query(row) + 1)};
    };
    auto arrive = [&](int turn, RowInfo info) {
        if (threadIdx.x < STEP) row_infos[turn % 2 * STEP + threadIdx.x] = info;
        finish_tiles();
    };
    view.start_keys<ROWS>(key_tile, keys, first_key, key_count);
    view.start_keys<ROWS>(value_tile, values, first_key, key_count);
    arrive(0, start(0, first));

    Heads key_sums = {}, value_sums = {};
    for (int row = first, turn = 0; row < end; row += STEP, turn++) {
        RowInfo next = {};
        const RowInfo* info = row_infos + turn % 2 * STEP;
        Scores weights, d_scores;
        Warp<real>(key_tile).score(weights, buffer(buffers, turn, 0));
        Warp<real>(value_tile).score(d_scores, buffer(buffers, turn, 1));
        overlap(row + STEP >= end, [&] { next = start(turn + 1, row + STEP); }, [&] {
            finish<1>(weights);
            // Mask, unless every row attends to all 16 of the warp's keys.
            if (info[STEP - 1].low > own_key || info[0].high < own_key + 16) EACH_ENTRY(n, entry, STEP) {
                int key = own_key + entry_row(entry), column = entry_column(n, entry);
                if (key < info[column].low || key >= info[column].high) weights[n][entry] = LOWEST;
            }
            EACH_ENTRY(n, entry, STEP) {
                weights[n][entry] = fast_exp2(weights[n][entry] * (scale * LOG2_E) - info[entry_column(n, entry)].normaliser);
            }
            finish(d_scores);
            EACH_ENTRY(n, entry, STEP) {
                d_scores[n][entry] = weights[n][entry] * (d_scores[n][entry] - info[entry_column(n, entry)].mean);
            }
            Warp<real>::accumulate(value_sums, weights, buffer(buffers, turn, 1));
            Warp<real>::accumulate(key_sums, d_scores, buffer(buffers, turn, 0));
            finish(value_sums);
            finish(key_sums);
        });
        arrive(turn + 1, next);
    }
    UNROLL for (int half = 0; half < 2; half++) {
        int key = own_key + entry_row(2 * half);
        if (key >= key_count) continue;
        store_head(d_keys + view.key_offset(key), key_sums, half, scale);
        store_head(d_values + view.key_offset(key), value_sums, half, 1.0f);
    }
}
