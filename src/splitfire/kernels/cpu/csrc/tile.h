/* The inner loop of linear layers and of attention: a few float32 rows times a panel of 32 columns.
 *
 * Each output is summed in order of depth, however many rows share the call, so a token's result does not depend
 * on what it is batched with. */
#pragma once
#include "vector.h"

#define PANEL 32
#define PAIRS (PANEL / 2 / LANES) /* a pair is two vectors, 16 columns apart */

enum { E8M0 = F32 + 1 }; /* a further type that lies in panels: MXFP4's scales, which are one byte each */
enum { KV_FP8 = -1 };    /* and another: the codes of FP8 keys and values, which `load_fp8` reads */

typedef struct {
    const float *x; /* [rows, depth] */
    i64 x_stride;
    const char *panel; /* [depth, PANEL] */
    i64 panel_stride;  /* in bytes */
    i64 prefetch;      /* the distance in bytes from each panel row that is read to the address to prefetch */
    i64 depth;
    const float *start; /* what the sums start from; NULL for zero */
    i64 start_stride;
    float *out;
    i64 out_stride;
} Tile;

/* Returns a column's index in a panel's row. BF16 columns c and c + 16 share a word, so that a shift and a mask widen
 * both to float32. */
INLINE i64 panel_place(i64 type, i64 column) { return type == BF16 ? column % 16 * 2 + column / 16 : column; }

INLINE void load_pair(const int type, const char *row, int pair, Floats *low, Floats *high) {
    if (type == BF16) {
        Bits words = (Bits)load(row + pair * LANES * 4);
        *low = (Floats)(words << 16);
        *high = (Floats)(words & 0xffff0000u);
    } else if (type == F16) {
        *low = load_f16(row + pair * LANES * 2);
        *high = load_f16(row + pair * LANES * 2 + 32);
    } else if (type == KV_FP8) {
        *low = load_fp8(row + pair * LANES);
        *high = load_fp8(row + pair * LANES + 16);
    } else {
        *low = load(row + pair * LANES * 4);
        *high = load(row + pair * LANES * 4 + 64);
    }
}

/* Multiplies one tile. With `type` and `rows` constant, the loops over rows unroll and the sums stay in registers. */
INLINE void multiply_fixed(const int type, const int rows, const Tile *t) {
    const int pairs = rows <= 2 ? MIN(PAIRS, 2) : 1; /* few rows need more columns to hide the FMA's latency */
    const i64 x_stride = t->x_stride;
    const i64 panel_stride = t->panel_stride;
    const i64 prefetch = t->prefetch;
    for (int first = 0; first < PAIRS; first += pairs) {
        Floats sums[TILE_ROWS][4];
/* Loops over each row `r` and each of its vectors `v`. COLUMN is the first column of that vector. */
#define EACH_SUM \
    _Pragma("GCC unroll 12") for (int r = 0; r < rows; r++) _Pragma("GCC unroll 4") for (int v = 0; v < 2 * pairs; v++)
#define COLUMN ((first + v / 2) * LANES + v % 2 * 16)
        EACH_SUM sums[r][v] = t->start ? load(t->start + r * t->start_stride + COLUMN) : splat(0);
        const char *row = t->panel;
        for (const float *x = t->x, *end = x + t->depth; x < end; x++, row += panel_stride) {
            Floats weights[4];
            __builtin_prefetch(row + prefetch, 0, 2);
            for (int p = 0; p < pairs; p++) load_pair(type, row, first + p, &weights[2 * p], &weights[2 * p + 1]);
            EACH_SUM sums[r][v] += splat(x[r * x_stride]) * weights[v];
        }
        EACH_SUM store(t->out + r * t->out_stride + COLUMN, sums[r][v]);
    }
}

#define ROWS_CASE(type, n) \
    case n: \
        if (n <= TILE_ROWS) multiply_fixed(type, MIN(n, TILE_ROWS), t); \
        return;
#define ROWS_CASES(type) \
    switch (rows) { \
        ROWS_CASE(type, 1) ROWS_CASE(type, 2) ROWS_CASE(type, 3) ROWS_CASE(type, 4) \
        ROWS_CASE(type, 5) ROWS_CASE(type, 6) ROWS_CASE(type, 7) ROWS_CASE(type, 8) \
        ROWS_CASE(type, 9) ROWS_CASE(type, 10) ROWS_CASE(type, 11) ROWS_CASE(type, 12) \
    }

/* Multiplies a tile of up to TILE_ROWS rows, with the copy of `multiply_fixed` made for that type and height. */
static __attribute__((noinline)) void multiply(i64 type, i64 rows, const Tile *t) {
    if (type == BF16) ROWS_CASES(BF16)
    else if (type == F16) ROWS_CASES(F16)
    else if (type == KV_FP8) ROWS_CASES(KV_FP8)
    else ROWS_CASES(F32)
}

/* Returns the height that cuts `rows` evenly into the fewest tiles. A last tile of one row would run slowly. */
INLINE i64 tile_height(i64 rows) { return CEIL_DIV(rows, CEIL_DIV(rows, TILE_ROWS)); }
