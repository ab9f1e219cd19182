// Gated DeltaNet's causal convolution along the tokens, with a filter for each channel.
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
