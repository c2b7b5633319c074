/* Decodes quantized weights: integers and floats of 4 or 8 bits.
 *
 * Their 32-bit words, scales, zero points and factors lie in panels, as plain weights do. A stretch of a panel is
 * decoded into the L1 cache just before it is multiplied. */
#pragma once
#include "tile.h"

#define QUANTIZED_DEPTH 128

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

INLINE Floats from_e4m3(Bits code) {
    const Bits magnitude = code & 0x7f;
    const Floats normal = (Floats)((magnitude << 20) + (120u << 23));
    const Floats small = __builtin_convertvector((Ints)magnitude, Floats) * 0x1p-9f;
    return (Floats)((Bits)blend(magnitude < 8, small, normal) | (code & 0x80) << 24);
}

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
        const Bits bytes = load_bytes(scales + row * PANEL + pair * LANES + side * 16);
        scale[side] = type == E8M0 ? (Floats)(bytes << 23) : from_e4m3(bytes);
    }
}

/* Returns the value of the code in each lane's lowest bits. Only integers have a zero point. */
INLINE Floats from_code(const int codes, Bits word, Ints zero_point) {
    if (codes == FP8) return from_e4m3(word);
    if (codes == FP4) return from_e2m1(word);
    return __builtin_convertvector((Ints)(word & (codes == INT4 ? 15u : 255u)) - zero_point, Floats);
}

INLINE void decode_fixed(const int codes, const Coding *c, i64 type, const char *packed, i64 panel, i64 inputs,
                         i64 first, i64 depth, float *out) {
    const int bits = codes == INT4 || codes == FP4 ? 4 : 8;
    const int each = 32 / bits; /* weights in a word */
    const Coding coding = *c;   /* a copy, which the stores cannot be taken to change */
    const i64 panel_bytes = inputs / each * PANEL * 4;
    const char *words = packed + panel * panel_bytes + first / each * PANEL * 4;
    const int shift = __builtin_ctzll(coding.group);
    i64 scale_row = panel * ((inputs + coding.group - 1) >> shift) + (first >> shift);
    for (i64 start = 0; start < depth; start += coding.group, scale_row++) {
        const i64 end = MIN(start + coding.group, depth);
        for (int pair = 0; pair < PAIRS; pair++) {
            Floats scale[2];
            Ints zero_point[2];
            load_scales(type, coding.scales, scale_row, pair, scale);
            for (int side = 0; side < 2; side++) {
                const i64 column = pair * LANES + side * 16;
                if (coding.factors) scale[side] *= load(coding.factors + panel * PANEL + column);
                zero_point[side] = (Ints){0} + (1 << (bits - 1));
                if (coding.zero_points)
                    zero_point[side] = (Ints)load_bytes(coding.zero_points + scale_row * PANEL + column);
            }
            for (i64 k = start; k < end; k += each) {
                const char *row = words + k * (PANEL * 4 / each);
                __builtin_prefetch(row + panel_bytes, 0, 2);
                __builtin_prefetch(row + panel_bytes + 64, 0, 2);
                _Pragma("GCC unroll 2") for (int side = 0; side < 2; side++) {
                    const i64 column = pair * LANES + side * 16;
                    Bits word = (Bits)load(row + column * 4);
                    _Pragma("GCC unroll 8") for (int n = 0; n < each; n++, word >>= bits)
                        store(out + (k + n) * PANEL + column, from_code(codes, word, zero_point[side]) * scale[side]);
                }
            }
        }
    }
}

/* Decodes a stretch of a panel to [depth, PANEL] floats, from input `first` on. Panels are numbered through all
 * experts, and `type` is the type of the scales. */
static void decode(const Coding *c, i64 type, const char *packed, i64 panel, i64 inputs, i64 first, i64 depth,
                   float *out) {
    if (c->codes == INT4) decode_fixed(INT4, c, type, packed, panel, inputs, first, depth, out);
    else if (c->codes == INT8) decode_fixed(INT8, c, type, packed, panel, inputs, first, depth, out);
    else if (c->codes == FP4) decode_fixed(FP4, c, type, packed, panel, inputs, first, depth, out);
    else decode_fixed(FP8, c, type, packed, panel, inputs, first, depth, out);
}
