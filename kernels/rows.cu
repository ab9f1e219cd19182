// Moving and adding rows: embeddings, selections, caches, biases, and changes of type.
#include "common.cuh"

extern "C" __global__ void widen(const real* x, float* out, i64 count) {
    Place place(1, count);
    place.write(out, place.read(x));
}

extern "C" __global__ void narrow(const float* x, real* out, i64 count) {
    Place place(1, count);
    place.write(out, place.read(x));
}

// FP8 or int8 matrices of `height` rows, times each row's scale for every `block` columns. Matrix i of the result is
// matrix `owners[i]`; a null list counts 0, 1, 2...
extern "C" __global__ void dequantize(const unsigned char* bytes, const float* scales, const u32* owners, real* out,
                                      i64 rows, i64 height, i64 width, i64 block, i64 is_int8) {
    Place place(rows, width);
    if (place.left == 0) return;
    i64 row = owners ? at(owners, place.row / height) * height + place.row % height : place.row;
    Pack value = {};
    EACH(i) if (i < place.left) {
        u32 byte = at(bytes, row * width + place.column + i), size = byte & 0x7f;
        // E4M3 has the bias 7, and f32 127. Below 8 a number is subnormal, in steps of 1/512.
        float magnitude = size < 8 ? size / 512.0f : __uint_as_float((size << 20) + (120u << 23));
        float scale = at(scales, row * ((width + block - 1) / block) + (u32)(place.column + i) / (u32)block);
        value[i] = (is_int8 ? byte - 128.0f : byte & 0x80 ? -magnitude : magnitude) * scale;
    }
    place.write(out, value);
}

// `a + b + bias`, of those that are not null. With `owners`, each row has its own bias.
extern "C" __global__ void add_rows(const real* a, const real* b, const real* bias, const u32* owners, real* out,
                                    i64 rows, i64 width) {
    Place place(rows, width);
    if (place.left == 0) return;
    Pack zeros = {}, first = a ? place.read(a) : zeros, second = b ? place.read(b) : zeros;
    i64 owner = owners ? at(owners, place.row) : 0;
    Pack sum = bias ? load(bias + owner * width + place.column, place.left) : zeros;
    EACH(i) sum[i] += first[i] + second[i];
    place.write(out, sum);
}

// Row i is row `indices[i]` of x, or zeros for NONE.
extern "C" __global__ void gather_rows(const real* x, const u32* indices, real* out, i64 rows, i64 width) {
    Place place(rows, width);
    if (place.left == 0) return;
    u32 index = at(indices, place.row);
    place.write(out, load(x + index * width + place.column, index == NONE ? 0 : place.left));
}

// Row i of x goes to row `indices[i]`. No row is named twice.
extern "C" __global__ void scatter_rows(const real* x, const u32* indices, real* out, i64 rows, i64 width) {
    Place place(rows, width);
    if (place.left > 0) store(out + at(indices, place.row) * width + place.column, place.left, place.read(x));
}

// Column j of the `[rows, count]` matrix is column `indices[j]` of the `[rows, width]` one. They are
// copied from the wide one, or with `back` into it.
extern "C" __global__ void move_columns(real* wide, const u32* indices, real* chosen, i64 rows, i64 count, i64 width,
                                        i64 back) {
    Place place(rows, count);
    EACH(i) if (i < place.left) {
        real &there = at(wide, place.row * width + at(indices, place.column + i)), &here = at(chosen, place.offset + i);
        if (back) there = here;
        else here = there;
    }
}

// Adds each group of rows to one row of `totals`. Group g has the entries from `starts[g] · unit` to the
// next group's, and entry e is row `order[e]`; its sum goes to row `targets[g]`. A null list counts 0, 1, 2...
extern "C" __global__ void sum_rows(const real* x, const u32* order, const u32* starts, const u32* targets,
                                    float* totals, i64 unit, i64 entries, i64 width) {
    Columns own(width);
    i64 first = (starts ? at(starts, own.group) : own.group) * unit;
    i64 end = (starts ? at(starts, own.group + 1) : own.group + 1) * unit;
    i64 target = targets ? at(targets, own.group) : own.group;
    own.add_to(totals + target * width, first, end < entries ? end : entries, [&](i64 entry) {
        return load(x + (order ? at(order, entry) : entry) * width + own.column, own.left);
    });
}
