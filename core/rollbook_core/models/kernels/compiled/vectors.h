// Vectors as wide as this CPU's, and moving them to and from float32 or bfloat16 memory.
// All arithmetic is in float32.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#ifdef __AVX512F__
#include <immintrin.h>
constexpr long LANES = 16;
#else
constexpr long LANES = 8;
#endif
using bfloat16 = uint16_t;
using Vec = float __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")  // which keeps an array of sums in registers
#define APART __attribute__((noinline))  // so that it and its caller do not compete for registers

// A kernel is a template, and has an entry point for each precision.
#define EXPORT(name, parameters, arguments)                                              \
    namespace f32 { using T = float; extern "C" void name##_float32 parameters { name arguments; } } \
    namespace b16 { using T = bfloat16; extern "C" void name##_bfloat16 parameters { name arguments; } }

template <class Whole, class T> APART Whole read_some(const T* from, long count) {
    Whole values = {};
    std::memcpy(&values, from, count * sizeof(T));
    return values;
}

template <class Whole, class T> APART void write_some(T* to, long count, Whole values) {
    std::memcpy(to, &values, count * sizeof(T));
}

// `left` is how many numbers the row has from there on. Lanes beyond them read as 0.
template <class Whole, class T> INLINE Whole read(const T* from, long left) {
    if (__builtin_expect(left < LANES, 0)) return read_some<Whole>(from, left);
    Whole values;
    std::memcpy(&values, from, sizeof values);
    return values;
}

template <class Whole, class T> INLINE void write(T* to, long left, Whole values) {
    if (__builtin_expect(left < LANES, 0)) write_some(to, left, values);
    else std::memcpy(to, &values, sizeof values);
}

INLINE Vec load(const float* from, long left) { return read<Vec>(from, left); }

INLINE Vec load(const bfloat16* from, long left) {
#ifdef __AVX512F__  // for which GCC would convert each half by itself
    return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)read<Halves>(from, left)) << 16);
#else
    return (Vec)(__builtin_convertvector(read<Halves>(from, left), Bits) << 16);
#endif
}

INLINE void store(float* to, long left, Vec values) { write(to, left, values); }

INLINE void store(bfloat16* to, long left, Vec values) {
    Bits bits = (Bits)values, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    write(to, left, __builtin_convertvector(values == values ? nearest_even : 0x7fc0, Halves));
}

// Call body(at, left) along a row. In the main loop `left` is a constant, so that no load tests it.
template <class Body> INLINE void along(long width, Body body) {
    long at = 0;
    for (; at + LANES <= width; at += LANES) body(at, LANES);
    if (at < width) body(at, width - at);
}
#define EACH_VECTOR [&](long at, long left) __attribute__((always_inline))

// For a vector that several products use. GCC would read it from memory again for each.
INLINE Vec in_register(Vec values) {
#ifdef __AVX__
    asm("" : "+v"(values));
#endif
    return values;
}

template <class T> INLINE Vec rounded(Vec values) {
    T room[LANES];
    store(room, LANES, values);
    return load(room, LANES);
}

INLINE float sum(Vec values) {
    using Four = float __attribute__((vector_size(16)));
    Four parts[LANES / 4];
    std::memcpy(parts, &values, sizeof values);
    for (long part = 1; part < LANES / 4; part++) parts[0] += parts[part];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// e^x = 2^n e^r, with a Taylor series for the small r. It is within 2e-7, and keeps a NaN.
INLINE Vec exp(Vec x) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    x = x > 88 ? 88 : x;
    Vec shifted = x * 1.442695041f + ROUNDER, n = shifted - ROUNDER;
    Vec r = x - n * 0x1.63p-1f + n * 2.12194440e-4f, series = Vec{} + 1.f / 5040;
    UNROLLED for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
        series = series * r + term;
    return x < -87 ? 0 : series * (Vec)(((Bits)shifted + 127) << 23);
}

// As `load`, for numbers that are going into a softmax: lanes beyond them read as minus infinity.
template <class T> INLINE Vec load_scores(const T* from, long left) {
    Vec values = load(from, left);
    for (long lane = left; lane < LANES; lane++) values[lane] = -INFINITY;
    return values;
}

template <class T> INLINE float largest(const T* values, long count) {
    Vec best = Vec{} - INFINITY;
    for (long at = 0; at < count; at += LANES) {
        Vec next = load_scores(values + at, count - at);
        best = next > best ? next : best;
    }
    float found = best[0];
    for (long lane = 1; lane < LANES; lane++) found = std::max(found, best[lane]);
    return found;
}

// Starting threads costs more than fewer operations than this.
constexpr long WORTH_THREADS = 1 << 16;
