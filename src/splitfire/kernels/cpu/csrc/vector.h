/* Vectors of floats as wide as this build's instruction set allows, and conversions to and from float16 and FP8. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define TILE_ROWS 12 /* each row needs two accumulators, and there are 32 registers */
#elif defined(__AVX2__)
#define LANES 8
#define TILE_ROWS 6
#else
#define LANES 4
#define TILE_ROWS 4
#endif
#if LANES > 4
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef int64_t i64;
typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));

enum { BF16, F16, F32 };

INLINE i64 element_size(i64 type) { return type == F32 ? 4 : 2; }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats blend(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats larger(Floats a, Floats b) { return blend(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return blend(a < b, a, b); }
INLINE void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

/* Loads a vector from an array that has `left` elements left. Lanes past the array's end hold `filler`. */
INLINE Floats load_some(const float *from, i64 left, float filler) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < left ? from[i] : filler;
    return load(lanes);
}

INLINE void store_some(float *to, i64 left, Floats x) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(to, x);
    } else {
        for (int i = 0; i < left; i++) to[i] = x[i];
    }
}

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(numbers);
}

INLINE float lane_sum(Floats x) {
#if LANES == 16
    return _mm512_reduce_add_ps((__m512)x);
#else
    float sum = 0;
    for (int i = 0; i < LANES / 2; i++) sum += x[i] + x[i + LANES / 2];
    return sum;
#endif
}

INLINE float lane_max(Floats x) {
#if LANES == 16
    return _mm512_reduce_max_ps((__m512)x);
#else
    float top = x[0];
    for (int i = 1; i < LANES; i++) top = MAX(top, x[i]);
    return top;
#endif
}

INLINE int any_lane(Ints mask) {
#if LANES == 16
    return _mm512_movepi32_mask((__m512i)mask);
#elif LANES == 8
    return _mm256_movemask_ps((__m256)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

/* Returns e^x to a few units in the last place, for x below 88. Below -80 it returns 0, to avoid slow subnormals. */
INLINE Floats exponential(Floats x) {
    const float round_off = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    Floats shifted = x * 1.44269504f + round_off;
    Floats n = shifted - round_off;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* x - n ln 2, in two parts for accuracy */
    Floats series = 1.f / 120 + r * (1.f / 720 + r * (1.f / 5040));
    series = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * series))));
    return (Floats)((Ints)(series * (Floats)(((Bits)shifted + 127) << 23)) & ~(x < -80.f));
}

/* Returns y * sigmoid(x). */
INLINE Floats times_sigmoid(Floats y, Floats x) { return y / (1.f + exponential(-larger(splat(-80), x))); }

INLINE Floats load_f16(const void *from) {
#if LANES == 16
    return (Floats)_mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif LANES == 8
    return (Floats)_mm256_cvtph_ps(_mm_loadu_si128(from));
#else
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    Bits bits = __builtin_convertvector(halves, Bits);
    Bits magnitude = bits & 0x7fff;
    Floats normal = (Floats)((magnitude << 13) + (112u << 23));
    Floats value = blend(magnitude < 0x400, __builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f, normal);
    return (Floats)((Bits)value | ((Bits)(magnitude >= 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

/* Moving the fields of an E4M3 code into a float16 gives its value divided by this, even for a subnormal. */
#define FP8_LOAD_DIVISOR 256.f

/* Loads E4M3 codes, divided by FP8_LOAD_DIVISOR. A code is extended by its sign, which the shift leaves in place. */
INLINE Floats load_fp8(const void *from) {
#if LANES == 16
    Halves halves = (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#elif LANES == 8
    Halves halves = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
#else
    const int8_t *codes = from;
    Halves halves = {codes[0], codes[1], codes[2], codes[3]};
#endif
    halves = halves << 7 & 0xbf80;
    return load_f16(&halves);
}

/* Rounds to the nearest E4M3 code, and a tie to the even one. `x` must be within the format's range. */
INLINE uint8_t to_fp8(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    const uint32_t sign = bits >> 24 & 0x80;
    const uint32_t magnitude = bits & 0x7fffffff;
    if (magnitude < 121u << 23) return sign | (uint32_t)lrintf(fabsf(x) * 0x1p9f);
    return sign | (magnitude - (120u << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
}

/* Rounds to the nearest float16. A value that is out of range becomes the largest finite float16, not infinity. */
INLINE uint16_t to_f16(float x) {
    x = x > 65504.f ? 65504.f : x < -65504.f ? -65504.f : x;
#if LANES > 4
    return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
    uint32_t bits;
    memcpy(&bits, &x, 4);
    uint32_t sign = bits >> 16 & 0x8000;
    uint32_t magnitude = bits & 0x7fffffff;
    if (x != x) return 0x7e00;
    if (magnitude < 113u << 23) return sign | (uint32_t)lrintf(fabsf(x) * 0x1p24f);
    return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
#endif
}
