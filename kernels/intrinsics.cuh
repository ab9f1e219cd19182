// The few instructions that are not plain C++. The tests' shim (tests/shim) has a host form of each.
// No toolkit header is used, so NVRTC needs nothing but these files.
#pragma once

// Two floats rounded to the nearest bf16, `low` in the lower half.
__device__ inline unsigned to_bf16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// 2ˣ within two units in the last place. Results below the normal range are 0.
__device__ inline float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// A warp's [16, 8] += [16, 16] · [16, 8] in bf16.
__device__ inline void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A warp's [16, 8] += [16, 8] · [8, 8] in tf32, which has the upper 19 bits of a float.
__device__ inline void mma_tf32(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 × 8 matrices of bf16 from shared memory. Lane 8i + r names row r of matrix i.
template <bool TRANSPOSED>
__device__ inline void load_matrices(unsigned (&out)[4], const void* row) {
    unsigned address = (unsigned)__cvta_generic_to_shared(row);
    if (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
    }
}

// Starts copying 16 bytes from global to shared memory. Unless they `exist`, it writes zeros and reads nothing.
__device__ inline void start_copy(void* to, const void* from, bool exist) {
    unsigned address = (unsigned)__cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(__cvta_generic_to_global(from)),
                 "r"(exist ? 16 : 0)
                 : "memory");
}

// Waits for this thread's copies.
__device__ inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The shared memory that the launch asked for.
__device__ inline char* dynamic_shared() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

// Where the shim checks an access to global memory against the launch's tensors.
__device__ inline void check_access(const void*, long long) {}

// Hopper's matmuls (wgmma, sm_90a). Four warps, a warpgroup, start one together, and it runs while they go on.
#if WARPGROUPS

// Lets those matmuls see what this thread wrote to shared memory.
__device__ inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Names a matrix in shared memory whose rows have 128 bytes and are swizzled. Adding 1 moves on by 16 bytes.
__device__ inline unsigned long long matrix_descriptor(const void* start) {
    constexpr unsigned long long EIGHT_ROWS = 1024 >> 4, SWIZZLE_128 = 1;
    return (unsigned)__cvta_generic_to_shared(start) >> 4 | EIGHT_ROWS << 16 | EIGHT_ROWS << 32 | SWIZZLE_128 << 62;
}

// The compiler must not move a use of these registers across this place.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

// `wgmma_begin` and `wgmma_commit` enclose a group of matmuls. `wgmma_wait` waits for all but the newest PENDING groups.
__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
__device__ inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define WGMMA                                                                                                    \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, " \
    "%13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define FOUR(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#define ALL_32(c) FOUR(c[0]), FOUR(c[1]), FOUR(c[2]), FOUR(c[3]), FOUR(c[4]), FOUR(c[5]), FOUR(c[6]), FOUR(c[7])

// [64, 64] (+)= [64, 16] · [64, 16]ᵀ, with both in shared memory. `c` is laid out as 8 results of `mma_bf16`.
template <bool ADD>
__device__ inline void wgmma_transposed(float (*c)[4], unsigned long long a, unsigned long long b) {
    asm volatile(WGMMA "%32, %33, %34, 1, 1, 0, 0;" : ALL_32(c) : "l"(a), "l"(b), "n"(int(ADD)));
}

// [64, 64] += [64, 16] · [16, 64], with `a` in registers as for `mma_bf16`.
__device__ inline void wgmma(float (*c)[4], const unsigned (&a)[4], unsigned long long b) {
    asm volatile(WGMMA "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : ALL_32(c)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
#endif
