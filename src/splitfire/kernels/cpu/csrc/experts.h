/* A mixture of experts: choosing each token's, multiplying by them, and adding up their results.
 *
 * A choice is one token's use of one expert, numbered token * top_k + rank. */
#pragma once
#include "linear.h"
#include "rowwise.h"

#define GATHER_ROWS 48

typedef struct {
    const float *logits;
    float *weights;  /* [tokens, top_k] */
    int32_t *chosen; /* [tokens, top_k]: scratch */
    int32_t *order;  /* the choices, sorted by expert */
    int32_t *starts; /* [experts + 1]: where each expert's begin in `order` */
    i64 tokens, experts, stride, top_k;
} Route;

static i64 route_tasks(const Route *op, i64 threads) { return 1; }

static void route_token(const Route *op, i64 token) {
    const float *logits = op->logits + token * op->stride;
    float *weights = op->weights + token * op->top_k, total = 0;
    int32_t *chosen = op->chosen + token * op->top_k;
    for (i64 expert = 0; expert < op->experts; expert++) { /* an insertion sort that keeps the best */
        i64 rank = MIN(expert, op->top_k);
        for (; rank && logits[expert] > logits[chosen[rank - 1]]; rank--)
            if (rank < op->top_k) chosen[rank] = chosen[rank - 1];
        if (rank < op->top_k) chosen[rank] = expert;
    }
    for (i64 rank = 0; rank < op->top_k; rank++) total += weights[rank] = expf(logits[chosen[rank]] - logits[chosen[0]]);
    for (i64 rank = 0; rank < op->top_k; rank++) weights[rank] /= total;
}

static void route_run(const Route *op, i64 task, i64 tasks) {
    const i64 choices = op->tokens * op->top_k;
    memset(op->starts, 0, (op->experts + 1) * 4);
    for (i64 token = 0; token < op->tokens; token++) route_token(op, token);
    for (i64 choice = 0; choice < choices; choice++) op->starts[op->chosen[choice]]++;
    for (i64 expert = 0; expert < op->experts; expert++) op->starts[expert + 1] += op->starts[expert];
    for (i64 choice = choices; choice--;) op->order[--op->starts[op->chosen[choice]]] = choice;
}

typedef struct {
    const float *x;
    const char *packed; /* [experts, panels, inputs, PANEL] */
    const int32_t *order, *starts;
    float *out; /* [choices, outputs rounded up to whole panels] */
    i64 type, experts, choices_per_row, x_stride, inputs, outputs;
} RoutedLinear;

/* A task is one expert and one run of its panels. */
static i64 routed_linear_tasks(const RoutedLinear *op, i64 threads) {
    return op->experts * MIN(threads, CEIL_DIV(op->outputs, PANEL));
}

static void routed_linear_run(const RoutedLinear *op, i64 task, i64 tasks) {
    const i64 panels = CEIL_DIV(op->outputs, PANEL), runs = tasks / op->experts, expert = task / runs, run = task % runs;
    float x[GATHER_ROWS * BLOCK_DEPTH], sums[TILE_ROWS * PANEL];
    Tile t = {.panel_stride = PANEL * element_size(op->type), .out = sums, .out_stride = PANEL, .start_stride = PANEL};
    for (i64 first = op->starts[expert]; first < op->starts[expert + 1]; first += GATHER_ROWS) {
        const int32_t *choices = op->order + first;
        const i64 rows = MIN(GATHER_ROWS, op->starts[expert + 1] - first), height = tile_height(rows);
        for (i64 k = 0; k < op->inputs; k += BLOCK_DEPTH) {
            t.depth = MIN(BLOCK_DEPTH, op->inputs - k), t.start = k ? sums : NULL;
            t.x_stride = MIN(BLOCK_DEPTH, t.depth + 16); /* rows 4 KiB apart would compete for the L1 cache's sets */
            for (i64 row = 0; row < rows; row++)
                memcpy(x + row * t.x_stride, op->x + choices[row] / op->choices_per_row * op->x_stride + k, t.depth * 4);
            for (i64 panel = panels * run / runs; panel < panels * (run + 1) / runs; panel++) {
                t.panel = op->packed + ((expert * panels + panel) * op->inputs + k) * t.panel_stride;
                for (i64 top = 0; top < rows; top += height) {
                    const i64 count = MIN(height, rows - top);
#define OUT(row) (op->out + (choices[top + row] * panels + panel) * PANEL)
                    for (i64 row = 0; k && row < count; row++) memcpy(sums + row * PANEL, OUT(row), PANEL * 4);
                    t.prefetch = top ? op->inputs * t.panel_stride : PREFETCH_BYTES;
                    t.x = x + top * t.x_stride;
                    multiply(op->type, count, &t);
                    for (i64 row = 0; row < count; row++) memcpy(OUT(row), sums + row * PANEL, PANEL * 4);
                }
            }
        }
    }
}

typedef struct {
    const float *results, *weights;
    float *out;
    i64 tokens, size, stride, top_k;
} Combine;

static i64 combine_tasks(const Combine *op, i64 threads) { return CEIL_DIV(op->tokens, TASK_TOKENS); }

static void combine_run(const Combine *op, i64 task, i64 tasks) {
    EACH_TOKEN(op, task) {
        float *out = op->out + token * op->size;
        memset(out, 0, op->size * 4);
        for (i64 choice = token * op->top_k; choice < (token + 1) * op->top_k; choice++)
            for (i64 i = 0; i < op->size; i++) out[i] += op->weights[choice] * op->results[choice * op->stride + i];
    }
}
