// Lets the kernels in kernels/ compile and run on the host, as the tests do: CUDA's keywords, the
// instructions of intrinsics.cuh with the layouts of NVIDIA's PTX manual, and a checked launch.
#pragma once

#include <math.h>
#include <string.h>

#include <array>
#include <type_traits>
#include <utility>

#include "threads.h"

#define HOST_SHIM
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define threadIdx (shim::current->thread)
#define blockIdx (shim::current->block)
#define blockDim (shim::current->threads)
#define gridDim (shim::current->blocks)

namespace shim {

// As in src/ops/cuda/host.rs.
struct Argument {
    unsigned long long bits, bytes;
    // 'i' or 'f' for a number, '0' for null, or a tensor's type: 'c', 'u', 'b', 's' or 'd'.
    unsigned long long kind;
};

struct Launch {
    const Argument* arguments;
    unsigned long long count, blocks, threads, shared_bytes;
};

static thread_local const Launch* launch;
alignas(16) static thread_local char shared[256 << 10];

static void check_shared(const void* address) {
    size_t offset = (const char*)address - shared;
    if (offset % 16 || offset >= launch->shared_bytes) fail("a misaligned or stray access to shared memory");
}

template <class T>
static bool fits(const Argument& argument) {
    typedef std::remove_cv_t<std::remove_pointer_t<T>> Item;
    if (!std::is_pointer_v<T>) return argument.kind == (std::is_same_v<T, float> ? 'f' : std::is_same_v<T, long long> * 'i');
    unsigned by_size = sizeof(Item) == 1 ? 'c' : sizeof(Item) == 2 ? 'b' : sizeof(Item) == 4 ? 's' : 'd';
    unsigned kind = std::is_same_v<Item, unsigned> ? 'u' : by_size;
    return argument.kind == kind || argument.kind == '0';
}

template <class To, class From>
static To bits_as(const From& from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Gives what went wrong, or null.
template <class... Types, size_t... Places>
static const char* run(void (*kernel)(Types...), const Launch* own, std::index_sequence<Places...>) {
    if (own->count != sizeof...(Types) || !(fits<Types>(own->arguments[Places]) && ...)) {
        return "the arguments do not fit the kernel's";
    } else if (own->threads % 32 || own->threads - 1 >= 1024 || own->blocks - 1 >= (1u << 31) - 1 || own->shared_bytes > 99 << 10) {
        return "the launch is not one that every GPU from sm_80 on takes";
    }
    if (!owned) owned.reset(new Block());
    launch = own, current = owned.get();
    current->kernel = [=] { kernel(bits_as<Types>(own->arguments[Places].bits)...); };
    current->threads.x = own->threads, current->blocks.x = own->blocks;
    for (current->block.x = 0; current->block.x < own->blocks && !current->fault; current->block.x++) {
        // All ones are a NaN in both types.
        memset(shared, 0xff, own->shared_bytes + 16);
        run_block();
        if (shared[own->shared_bytes] != (char)0xff) current->fault = "a write past the shared memory";
    }
    const char* fault = current->fault;
    if (fault) owned.reset();
    return fault;
}

template <class... Types>
static const char* run(void (*kernel)(Types...), const Launch* own) {
    return run(kernel, own, std::index_sequence_for<Types...>());
}

}  // namespace shim

#define EXPORT(kernel) \
    extern "C" const char* launch_##kernel(const shim::Launch* launch) { return shim::run(kernel, launch); }

static float __uint_as_float(unsigned bits) { return shim::bits_as<float>(bits); }
static unsigned __float_as_uint(float value) { return shim::bits_as<unsigned>(value); }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static void __syncthreads() { shim::wait_at(shim::current->all, blockDim.x); }

template <class T>
static T __shfl_xor_sync(unsigned, T value, int gap) {
    return shim::Shown<T>(value)[(threadIdx.x ^ gap) % 32];
}

static unsigned __ballot_sync(unsigned, bool vote) {
    shim::Shown<bool> votes(vote);
    unsigned all = 0;
    for (unsigned lane = 0; lane < 32; lane++) all |= (unsigned)votes[lane] << lane;
    return all;
}

static void check_access(const void* address, long long bytes) {
    auto place = (unsigned long long)address;
    if (place % bytes) shim::fail("a misaligned access");
    for (const shim::Argument* own = shim::launch->arguments; own < shim::launch->arguments + shim::launch->count; own++) {
        if (place >= own->bits && place + bytes <= own->bits + own->bytes) return;
    }
    shim::fail("an access outside the launch's tensors");
}

static char* dynamic_shared() { return shim::shared; }

// A copy lands only when it is waited for, and spoils its place until then.
static void start_copy(void* to, const void* from, bool exist) {
    static const char ZEROS[16] = {};
    if (exist) check_access(from, 16);
    else from = ZEROS;
    shim::check_shared(to);
    memset(to, 0xff, 16);
    shim::fiber().copies.push_back({to, from});
}

static void finish_copies() {
    for (auto [to, from] : shim::fiber().copies) memcpy(to, from, 16);
    shim::fiber().copies.clear();
}

static float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }

static unsigned to_bf16_pair(float low, float high) {
    auto round = [](float value) {
        unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

template <bool TRANSPOSED>
static void load_matrices(unsigned (&out)[4], const void* row) {
    shim::check_shared(row);
    shim::Shown<std::array<unsigned short, 8>> rows(*(const std::array<unsigned short, 8>*)row);
    unsigned group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (unsigned matrix = 0; matrix < 4; matrix++) {
        auto element = [&](unsigned i) { return TRANSPOSED ? rows[8 * matrix + pair + i][group] : rows[8 * matrix + group][pair + i]; };
        out[matrix] = element(0) | (unsigned)element(1) << 16;
    }
}

// A word holds PER numbers. In both shapes, the lane 4·(row % 8) + t of A, or 4·column + t of B, has the
// t-th word of each half of k.
template <int PER>
static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    shim::Shown<std::array<unsigned, 6>> lanes({a[0], a[1], a[2], a[3], b0, b1});
    auto number = [](unsigned word, int i) { return __uint_as_float(PER == 1 ? word & 0xffffe000u : word >> 16 * i << 16); };
    for (unsigned entry = 0; entry < 4; entry++) {
        unsigned row = threadIdx.x % 32 / 4 + entry / 2 * 8, column = threadIdx.x % 4 * 2 + entry % 2;
        for (unsigned k = 0; k < 8 * PER; k++) {
            unsigned half = k / PER / 4, t = k / PER % 4;
            c[entry] += number(lanes[row % 8 * 4 + t][row / 8 + 2 * half], k % PER) * number(lanes[column * 4 + t][4 + half], k % PER);
        }
    }
}

static void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mma<2>(c, a, b0, b1); }
static void mma_tf32(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mma<1>(c, a, b0, b1); }

// Hopper's matmuls end at once here, so only a card shows a result that is used too early.
static void publish_shared() {}
static void wgmma_begin() {}
static void wgmma_commit() {}
template <int PENDING>
static void wgmma_wait() {}
template <class T>
static void pin(T&) {}

static unsigned long long matrix_descriptor(const void* start) {
    size_t offset = (const char*)start - shim::shared;
    if (offset % 1024) shim::fail("a swizzled matrix does not start at a multiple of 1,024 bytes");
    return offset / 16;
}

// The swizzle adds bits 7 to 9 of an address to its bits 4 to 6, without carry.
static float swizzled(unsigned long long descriptor, unsigned row, unsigned column) {
    size_t offset = 16 * descriptor + 128 * row + 2 * column;
    offset ^= offset >> 3 & 0x70;
    if (offset >= shim::launch->shared_bytes) shim::fail("a stray access to shared memory");
    return __uint_as_float(*(const unsigned short*)(shim::shared + offset) << 16);
}

// `term(row, column, k)` is one product, for a row of the warp's 16.
template <class Term>
static void add_products(float (*c)[4], Term term) {
    for (unsigned n = 0; n < 8; n++) {
        for (unsigned entry = 0; entry < 4; entry++) {
            unsigned row = threadIdx.x % 32 / 4 + entry / 2 * 8, column = 8 * n + threadIdx.x % 4 * 2 + entry % 2;
            for (unsigned k = 0; k < 16; k++) c[n][entry] += term(row, column, k);
        }
    }
}

template <bool ADD>
static void wgmma_transposed(float (*c)[4], unsigned long long a, unsigned long long b) {
    unsigned first_row = threadIdx.x / 32 * 16;
    if (!ADD) memset(c, 0, 8 * sizeof *c);
    add_products(c, [&](unsigned row, unsigned column, unsigned k) { return swizzled(a, first_row + row, k) * swizzled(b, column, k); });
}

static void wgmma(float (*c)[4], const unsigned (&a)[4], unsigned long long b) {
    shim::Shown<std::array<unsigned, 4>> lanes({a[0], a[1], a[2], a[3]});
    add_products(c, [&](unsigned row, unsigned column, unsigned k) {
        unsigned word = lanes[row % 8 * 4 + k / 2 % 4][row / 8 + k / 8 * 2];
        return __uint_as_float(word >> 16 * (k % 2) << 16) * swizzled(b, k, column);
    });
}
