/* SIMD helpers using GCC's and Clang's vector extensions. `stored` is bfloat16 or float32. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef HEAD_DIM
#define HEAD_DIM 16
#endif
#if defined(__AVX512F__) && HEAD_DIM % 16 == 0
#define LANES 16
#elif defined(__AVX2__) && HEAD_DIM % 8 == 0
#define LANES 8
#else
#define LANES 4
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

static inline float float_of_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

#if BFLOAT16
typedef uint16_t stored;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

static inline float widen(stored x) { return float_of_bits((uint32_t)x << 16); }

static inline stored narrow(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline floats load(const stored *from) {
    ints wide;
#if LANES > 4 /* GCC 12 would widen the vector in two halves, though one instruction is enough. */
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*(const halves *)from));
#else
    wide = __builtin_convertvector(*(const halves *)from, ints);
#endif
    return (floats)(wide << 16);
}

static inline void store(stored *to, floats x) {
    ints bits = (ints)x, nan = x != x;
    ints rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    *(halves *)to = __builtin_convertvector((rounded & ~nan) | (nan & 0x7FC0), halves);
}
#else
typedef float stored;
static inline float widen(stored x) { return x; }
static inline stored narrow(float x) { return x; }
static inline floats load(const stored *from) { return *(const floats *)from; }
static inline void store(stored *to, floats x) { *(floats *)to = x; }
#endif

static inline floats splat(float x) { return x - (floats){0}; }

static inline floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

static inline float sum_lanes(floats x) {
    float total = 0;
    for (int i = 0; i < LANES; i++) total += x[i];
    return total;
}

static inline float max_lanes(floats x) {
    float highest = x[0];
    for (int i = 1; i < LANES; i++) highest = x[i] > highest ? x[i] : highest;
    return highest;
}

/* exp(x) for x <= 0, as 2^n times a Taylor series of the remainder. It gives 0 below -87. */
static inline floats exp_lanes(floats x) {
    floats shifted = x * 1.44269504f + 12582912.0f; /* 1.5 * 2^23 leaves n in the low bits */
    floats n = shifted - 12582912.0f;
    floats r = x - n * 0.693145752f - n * 1.42860677e-6f;
    floats series = splat(1);
    for (int term = 7; term > 0; term--) series = 1 + series * r * (1.0f / term);
    floats power = (floats)((((ints)shifted + 127) & 255) << 23);
    return choose(x < -87.0f, splat(0), series * power);
}

static inline floats sigmoid_lanes(floats x) {
    floats small = exp_lanes(choose(x < 0, x, -x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

static inline floats silu_lanes(floats x) { return x * sigmoid_lanes(x); }
