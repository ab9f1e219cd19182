// Rotary position embedding, in the half-split layout.
#include "common.cuh"

extern "C" __global__ void rope_angles(const u32* positions, const float* frequencies, float* cosines, float* sines,
                                       i64 rows, i64 half, float amplitude) {
    Place place(rows, half);
    if (place.left == 0) return;
    Pack angle = load(frequencies + place.column, place.left), cosine, sine;
    EACH(i) {
        angle[i] *= (float)at(positions, place.row);
        cosine[i] = cosf(angle[i]) * amplitude;
        sine[i] = sinf(angle[i]) * amplitude;
    }
    place.write(cosines, cosine);
    place.write(sines, sine);
}

// Rotates the first `half` pairs of every head forwards (`direction` 1) or back (−1). It does not write the rest.
extern "C" __global__ void rope_rotate(const real* x, const float* cosines, const float* sines, real* out, i64 rows,
                                       i64 heads, i64 dim, i64 half, float direction) {
    Place place(rows * heads, half);
    i64 left = place.left, angle = place.row / heads * half + place.column, offset = place.row * dim + place.column;
    Pack cosine = load(cosines + angle, left), sine = load(sines + angle, left);
    Pack first = load(x + offset, left), second = load(x + offset + half, left);
    EACH(i) {
        float rotated = first[i] * cosine[i] - second[i] * sine[i] * direction;
        second[i] = second[i] * cosine[i] + first[i] * sine[i] * direction;
        first[i] = rotated;
    }
    store(out + offset, left, first);
    store(out + offset + half, left, second);
}
