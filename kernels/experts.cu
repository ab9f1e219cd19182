// Routing tokens to experts without the host. Each token makes k choices. They are sorted by expert, and
// each expert's rows are padded to whole tiles, so that one batched matmul of a fixed shape serves all.
#include "common.cuh"

// A thread for each token: the k largest gates of row `gate_rows[token]`, the first of equals first.
extern "C" __global__ void choose_experts(const float* gates, const u32* gate_rows, u32* choices, i64 tokens,
                                          i64 experts, i64 k) {
    i64 token = thread_index();
    if (token >= tokens) return;
    gates += at(gate_rows, token) * experts;
    choices += token * k;
    for (i64 made = 0; made < k; made++) {
        u32 best = NONE;
        for (u32 expert = 0; expert < experts; expert++) {
            bool taken = false;
            for (i64 earlier = 0; earlier < made; earlier++) taken |= at(choices, earlier) == expert;
            if (!taken && (best == NONE || at(gates, expert) > at(gates, best))) best = expert;
        }
        at(choices, made) = best;
    }
}

// A warp for each token: the softmax of its logits, or with `renormalise` of the chosen ones alone. `shares` gets
// it for every expert, and `weights` for the choices.
extern "C" __global__ void routing_weights(const real* logits, const u32* choices, float* shares, real* weights,
                                           i64 tokens, i64 experts, i64 k, i64 renormalise) {
    i64 token = warp_index();
    if (token >= tokens) return;
    logits += token * experts, shares += token * experts, choices += token * k;
    float top = get(logits, at(choices, 0)), total = 0.0f;
    auto mass = [&](i64 expert) {
        bool counts = !renormalise;
        for (i64 made = 0; made < k; made++) counts |= at(choices, made) == expert;
        return counts ? expf(get(logits, expert) - top) : 0.0f;
    };
    for (i64 expert = lane(); expert < experts; expert += 32) total += mass(expert);
    total = over_warp(total, Sum());
    for (i64 expert = lane(); expert < experts; expert += 32) at(shares, expert) = mass(expert) / total;
    for (i64 made = lane(); made < k; made += 32) put(weights, token * k + made, mass(at(choices, made)) / total);
}

// A thread for each token and expert.
extern "C" __global__ void routing_backward(const float* shares, const u32* choices, const real* grads, real* d_logits,
                                            i64 tokens, i64 experts, i64 k) {
    i64 index = thread_index(), token = index / experts;
    if (token >= tokens) return;
    float own = 0.0f, mean = 0.0f;
    for (i64 choice = token * k; choice < (token + 1) * k; choice++) {
        mean += get(grads, choice) * at(shares, token * experts + at(choices, choice));
        if (at(choices, choice) == index % experts) own = get(grads, choice);
    }
    put(d_logits, index, at(shares, index) * (own - mean));
}

// A block for each expert.
extern "C" __global__ void count_choices(const u32* choices, u32* counts, i64 total) {
    u32 count = 0;
    for (i64 choice = threadIdx.x; choice < total; choice += blockDim.x) count += at(choices, choice) == blockIdx.x;
    count = over_block(count, Sum());
    if (threadIdx.x == 0) at(counts, blockIdx.x) = count;
}

// A block of one warp for each expert. It gives the expert's first tile, each tile's and each row's expert,
// each row's token, and each choice's row. The last expert also gets the spare tiles.
extern "C" __global__ void place_choices(const u32* choices, const u32* counts, u32* starts, u32* tile_owners,
                                         u32* owners, u32* sources, u32* places, i64 total, i64 k, i64 tile,
                                         i64 tiles) {
    u32 expert = blockIdx.x, first = 0;
    for (u32 earlier = 0; earlier < expert; earlier++) first += (at(counts, earlier) + tile - 1) / tile;
    u32 end = first + (at(counts, expert) + tile - 1) / tile, next = first * tile;
    bool last = expert + 1 == gridDim.x;
    if (lane() == 0) at(starts, expert) = first;
    if (lane() == 0 && last) at(starts, expert + 1) = end;
    for (i64 base = 0; base < total; base += 32) {
        i64 choice = base + lane();
        bool own = choice < total && at(choices, choice) == expert;
        u32 owning = __ballot_sync(ALL_LANES, own), row = next + __popc(owning & ((1u << lane()) - 1));
        if (own) at(places, choice) = row, at(sources, row) = choice / k;
        next += __popc(owning);
    }
    for (i64 row = first * tile + lane(); row < (last ? tiles : end) * tile; row += 32) {
        at(owners, row) = expert;
        if (row % tile == 0) at(tile_owners, row / tile) = expert;
        if (row >= next) at(sources, row) = NONE;
    }
}

// Row t is Σ weights[t, j] · x[places[t, j]]. Null weights are 1.
extern "C" __global__ void combine(const real* x, const u32* places, const real* weights, real* out, i64 tokens, i64 k,
                                   i64 width) {
    Place place(tokens, width);
    if (place.left == 0) return;
    Pack sum = {};
    for (i64 choice = place.row * k; choice < (place.row + 1) * k; choice++) {
        Pack value = load(x + at(places, choice) * width + place.column, place.left);
        float weight = weights ? get(weights, choice) : 1.0f;
        EACH(i) sum[i] += weight * value[i];
    }
    place.write(out, sum);
}

// A warp for each choice. It leaves the padding rows of `d_x` as they are.
extern "C" __global__ void combine_backward(const real* x, const u32* places, const real* weights, const real* grads,
                                            real* d_x, real* d_weights, i64 total, i64 k, i64 width) {
    i64 choice = warp_index();
    if (choice >= total) return;
    i64 row = at(places, choice);
    float weight = get(weights, choice), along = 0.0f;
    for (i64 column = lane() * PACK; column < width; column += 32 * PACK) {
        i64 left = width - column;
        Pack value = load(x + row * width + column, left), grad = load(grads + choice / k * width + column, left);
        EACH(i) along += value[i] * grad[i], grad[i] *= weight;
        store(d_x + row * width + column, left, grad);
    }
    along = over_warp(along, Sum());
    if (lane() == 0) put(d_weights, choice, along);
}
