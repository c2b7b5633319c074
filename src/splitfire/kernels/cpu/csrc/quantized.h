/* Decodes quantized weights: integers and floats of 4 or 8 bits.
 *
 * The codes, scales, zero points and factors lie in panels, as plain weights do. Codes of 4 bits are in 32-bit words,
 * and the others are bytes. A few rows are multiplied by the weights as those are decoded, in registers. For more rows,
 * a stretch of a panel is decoded into the L1 cache first. Both ways give exactly the same sums. */
#pragma once
#include "tile.h"

#define QUANTIZED_DEPTH 128
#define QUANTIZED_PREFETCH_BYTES 2048
#define QUANTIZED_FUSED_ROWS (LANES == 16 ? 4 : 2) /* the most rows whose sums stay in registers while decoding */

enum { INT4 = 1, INT8, FP4, FP8 }; /* the kinds of code */
enum { E4M3 = E8M0 + 1 };          /* a further type of scales, which is packed as E8M0 is */

typedef uint8_t Bytes __attribute__((vector_size(LANES)));

typedef struct {
    const char *scales;      /* [experts, panels, groups, PANEL] */
    const char *zero_points; /* a byte for each scale, or NULL */
    const float *factors;    /* [experts, panels, PANEL], or NULL */
    i64 codes;               /* 0 for plain weights */
    i64 group;               /* how many inputs share a scale: whole words, and a divisor of QUANTIZED_DEPTH */
} Coding;

/* Returns the value of each lane's low four bits. */
INLINE Floats from_e2m1(Bits code) {
#if LANES > 4
    static const float values[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
#endif
#if LANES == 16
    return (Floats)_mm512_permutexvar_ps((__m512i)code, (__m512)load(values));
#elif LANES == 8
    return (Floats)((Bits)_mm256_permutevar8x32_ps((__m256)load(values), (__m256i)code) | (code & 8) << 28);
#else
    const Bits magnitude = code & 7;
    const Floats normal = (Floats)((magnitude << 22) + (126u << 23));
    const Floats small = __builtin_convertvector((Ints)magnitude, Floats) * 0.5f;
    return (Floats)((Bits)blend(magnitude < 2, small, normal) | (code & 8) << 28);
#endif
}

INLINE Bits load_bytes(const char *from) {
#if LANES == 16
    return (Bits)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
#elif LANES == 8
    return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
#else
    Bytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, Bits);
#endif
}

/* Loads a pair of vectors from one of the rows of scales, each of which is a group of a panel. */
INLINE void load_scales(i64 type, const char *scales, i64 row, int pair, Floats *scale) {
    if (type < E8M0) {
        load_pair(type, scales + row * PANEL * element_size(type), pair, scale, scale + 1);
        return;
    }
    for (int side = 0; side < 2; side++) {
        const char *bytes = scales + row * PANEL + pair * LANES + side * 16;
        scale[side] = type == E8M0 ? (Floats)(load_bytes(bytes) << 23) : load_fp8(bytes) * FP8_LOAD_DIVISOR;
    }
}

/* Returns the value of each lane's low four bits, as an unsigned integer. */
INLINE Floats from_int4(Bits code) {
#if LANES == 16
    const Floats values = __builtin_convertvector(lane_numbers(), Floats);
    return (Floats)_mm512_permutexvar_ps((__m512i)code, (__m512)values);
#else
    return __builtin_convertvector((Ints)(code & 15), Floats);
#endif
}

/* Returns the values, less their zero points, of a vector of codes for the `n`th input from `row` on. */
INLINE Floats load_codes(const int codes, const char *row, i64 column, const int n, Floats zero_point) {
    if (codes == FP8) return load_fp8(row + n * PANEL + column);
    if (codes == INT8) return __builtin_convertvector((Ints)load_bytes(row + n * PANEL + column), Floats) - zero_point;
    const Bits code = (Bits)load(row + column * 4) >> 4 * n;
    return codes == FP4 ? from_e2m1(code) : from_int4(code) - zero_point;
}

/* Inputs `first` to `first + depth` of one panel. Panels are numbered through all experts. */
typedef struct {
    Coding coding;
    i64 type; /* of the scales */
    const char *packed;
    i64 panel, inputs, first, depth;
} CodedStretch;

/* Loads what a pair of vectors needs for one group: the scales with their factors, and the zero points. */
INLINE void load_group(const int codes, const CodedStretch *s, i64 row, int pair, Floats *scale, Floats *zero_point) {
    const Coding *c = &s->coding;
    load_scales(s->type, c->scales, row, pair, scale);
    _Pragma("GCC unroll 2") for (int side = 0; side < 2; side++) {
        const i64 column = pair * LANES + side * 16;
        if (c->factors) scale[side] *= load(c->factors + s->panel * PANEL + column);
        if (codes == FP8) scale[side] *= FP8_LOAD_DIVISOR;
        zero_point[side] = splat(codes == INT4 ? 8 : 128);
        if (c->zero_points)
            zero_point[side] = __builtin_convertvector((Ints)load_bytes(c->zero_points + row * PANEL + column), Floats);
    }
}

/* With no `rows`, decodes the stretch to [depth, PANEL] floats at `out[0]`. Otherwise adds the product of each row of
 * `x` and the stretch to that row's PANEL sums in `out`. */
INLINE void decode_fixed(const int codes, const int rows, const CodedStretch s, const float *const *x,
                         float *const *out) {
    const int bits = codes == INT4 || codes == FP4 ? 4 : 8;
    const int each = 32 / bits; /* the inputs in PANEL words' worth of codes */
    const i64 input_bytes = PANEL * bits / 8;
    const i64 prefetch = rows ? QUANTIZED_PREFETCH_BYTES : s.inputs * input_bytes; /* or the next panel's stretch */
    const char *stretch = s.packed + (s.panel * s.inputs + s.first) * input_bytes;
    const i64 group = s.coding.group;
    const int shift = __builtin_ctzll(group);
    i64 scale_row = s.panel * ((s.inputs + group - 1) >> shift) + (s.first >> shift);
    float *decoded = out[0];
    Floats sums[QUANTIZED_FUSED_ROWS][PAIRS][2];
#define EACH_ROW _Pragma("GCC unroll 4") for (int r = 0; r < rows; r++)
#define EACH_PAIR _Pragma("GCC unroll 4") for (int pair = 0; pair < PAIRS; pair++)
#define EACH_SIDE _Pragma("GCC unroll 2") for (int side = 0; side < 2; side++)
    EACH_ROW EACH_PAIR EACH_SIDE sums[r][pair][side] = load(out[r] + pair * LANES + side * 16);
    for (i64 start = 0; start < s.depth; start += group, scale_row++) {
        const i64 end = MIN(start + group, s.depth);
        EACH_PAIR {
            Floats scale[2], zero_point[2];
            load_group(codes, &s, scale_row, pair, scale, zero_point);
            for (i64 k = start; k < end; k += each) {
                const char *row = stretch + k * input_bytes;
                __builtin_prefetch(row + prefetch, 0, 2);
                __builtin_prefetch(row + prefetch + 64, 0, 2);
                _Pragma("GCC unroll 8") for (int n = 0; n < each; n++) EACH_SIDE {
                    const i64 column = pair * LANES + side * 16;
                    const Floats weights = load_codes(codes, row, column, n, zero_point[side]) * scale[side];
                    if (!rows) store(decoded + (k + n) * PANEL + column, weights);
                    EACH_ROW sums[r][pair][side] += splat(x[r][s.first + k + n]) * weights;
                }
            }
        }
    }
    EACH_ROW EACH_PAIR EACH_SIDE store(out[r] + pair * LANES + side * 16, sums[r][pair][side]);
}

#define CODES_CASES(n) \
    if (n <= QUANTIZED_FUSED_ROWS && rows == n) { \
        if (s->coding.codes == INT4) decode_fixed(INT4, MIN(n, QUANTIZED_FUSED_ROWS), *s, x, out); \
        else if (s->coding.codes == INT8) decode_fixed(INT8, MIN(n, QUANTIZED_FUSED_ROWS), *s, x, out); \
        else if (s->coding.codes == FP4) decode_fixed(FP4, MIN(n, QUANTIZED_FUSED_ROWS), *s, x, out); \
        else decode_fixed(FP8, MIN(n, QUANTIZED_FUSED_ROWS), *s, x, out); \
    }

/* Runs the copy of `decode_fixed` that was made for the stretch's codes and this many rows. */
static __attribute__((noinline)) void decode(const CodedStretch *s, i64 rows, const float *const *x,
                                             float *const *out) {
    CODES_CASES(0) CODES_CASES(1) CODES_CASES(2) CODES_CASES(3) CODES_CASES(4)
}
