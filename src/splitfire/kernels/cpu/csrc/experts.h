/* A mixture of experts: choosing each token's experts, multiplying by them, and adding up their results.
 *
 * A choice is one token's use of one expert, numbered token * top_k + rank. */
#pragma once
#include "quantized.h"
#include "linear.h"
#include "rowwise.h"

#define GATHER_ROWS 48

enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS }; /* the values of `Routing.scoring` in batch.py */

typedef struct {
    const float *logits, *bias, *scales; /* the last two may be NULL */
    const int32_t *table, *ids;          /* a `FixedExperts`, or NULL */
    float *weights;  /* [tokens, top_k] */
    int32_t *chosen; /* [tokens, top_k]: scratch */
    int32_t *order;  /* the choices, sorted by expert */
    int32_t *starts; /* [experts + 1]: where each expert's choices begin in `order` */
    i64 tokens, experts, stride;
    i64 top_k, scoring, normalise, groups, top_groups; /* these and the scale are a `Routing` */
    double scale;
} Route;

static i64 route_tasks(const Route *op, i64 threads) { return 1; }

/* Writes the indices of the `keep` highest values, best first. */
static void choose_best(const float *values, i64 count, i64 keep, int32_t *chosen) {
    for (i64 index = 0; index < count; index++) { /* an insertion sort that keeps the best */
        i64 rank = MIN(index, keep);
        for (; rank && values[index] > values[chosen[rank - 1]]; rank--)
            if (rank < keep) chosen[rank] = chosen[rank - 1];
        if (rank < keep) chosen[rank] = index;
    }
}

/* Ranks the groups of experts by their two best merits, and rules out every expert outside the best `top_groups`. */
static void drop_worse_groups(const Route *op, float *merits) {
    const i64 size = op->experts / op->groups;
    float sums[op->groups];
    int32_t two[2], ranked[op->groups];
    for (i64 group = 0; group < op->groups; group++) {
        choose_best(merits + group * size, size, 2, two);
        sums[group] = merits[group * size + two[0]] + merits[group * size + two[1]];
    }
    choose_best(sums, op->groups, op->groups, ranked);
    for (i64 rank = op->top_groups; rank < op->groups; rank++)
        for (i64 i = 0; i < size; i++) merits[ranked[rank] * size + i] = -INFINITY;
}

/* `top` is the token's largest logit. A softmax's scores have yet to be divided by their sum. */
static float score_of(i64 scoring, float logit, float top) {
    if (scoring == SQRT_SOFTPLUS) return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
    return scoring == SIGMOID ? 1 / (1 + expf(-logit)) : expf(logit - top);
}

/* Chooses one token's experts by their `merits`, and weighs them by their `scores`. */
static void route_token(const Route *op, i64 token) {
    const float *logits = op->logits + token * op->stride;
    float *weights = op->weights + token * op->top_k;
    float scores[op->experts], merits[op->experts];
    float top = logits[0];
    float total = 0;
    float chosen_total = 1e-20f;
    int32_t *chosen = op->chosen + token * op->top_k;
    for (i64 e = 0; e < op->experts; e++) top = MAX(top, logits[e]);
    for (i64 e = 0; e < op->experts; e++) {
        scores[e] = score_of(op->scoring, logits[e], top);
        total += scores[e];
    }
    for (i64 e = 0; e < op->experts; e++) {
        scores[e] /= op->scoring == SOFTMAX ? total : 1;
        merits[e] = op->bias ? scores[e] + op->bias[e] : logits[e];
    }
    if (op->top_groups < op->groups) drop_worse_groups(op, merits);
    if (op->table) memcpy(chosen, op->table + op->ids[token] * op->top_k, op->top_k * sizeof *chosen);
    else choose_best(merits, op->experts, op->top_k, chosen);
    for (i64 rank = 0; rank < op->top_k; rank++) {
        weights[rank] = scores[chosen[rank]];
        chosen_total += weights[rank];
    }
    for (i64 rank = 0; rank < op->top_k; rank++) weights[rank] *= op->scale / (op->normalise ? chosen_total : 1);
    for (i64 rank = 0; op->scales && rank < op->top_k; rank++) weights[rank] *= op->scales[chosen[rank]];
}

static void route_run(const Route *op, i64 task, i64 tasks) {
    const i64 choices = op->tokens * op->top_k;
    memset(op->starts, 0, (op->experts + 1) * 4);
    for (i64 token = 0; token < op->tokens; token++) route_token(op, token);
    /* Sort the choices by expert with a counting sort. */
    for (i64 choice = 0; choice < choices; choice++) op->starts[op->chosen[choice]]++;
    for (i64 expert = 0; expert < op->experts; expert++) op->starts[expert + 1] += op->starts[expert];
    for (i64 choice = choices; choice--;) op->order[--op->starts[op->chosen[choice]]] = choice;
}

/* Multiplies each choice's input by its expert. A quantized matrix without experts also runs here, as one expert. */
typedef struct {
    const float *x;
    const float *bias;  /* [experts, outputs], or NULL */
    float *out;         /* [choices, outputs rounded up to whole panels] */
    const char *packed; /* [experts, panels, inputs, PANEL] */
    i64 type;           /* of the weights, or of their scales */
    LosslessMatrix lossless;
    Coding coding;
    const int32_t *order, *starts; /* NULL for a single expert that every row chooses */
    i64 experts, choices, choices_per_row, x_stride, inputs, outputs;
} RoutedLinear;

/* A task is one expert and one run of its panels. */
static i64 routed_linear_tasks(const RoutedLinear *op, i64 threads) {
    return op->experts * MIN(threads, CEIL_DIV(op->outputs, PANEL));
}

/* Multiplies a few choices by a run of their expert's quantized panels, reading each panel in one sweep. */
static void multiply_coded(const RoutedLinear *op, i64 expert, i64 first_panel, i64 end_panel, const i64 *choices,
                           i64 rows) {
    const i64 panels = CEIL_DIV(op->outputs, PANEL);
    const float *x[QUANTIZED_FUSED_ROWS];
    float *out[QUANTIZED_FUSED_ROWS];
    for (i64 row = 0; row < rows; row++) x[row] = op->x + choices[row] / op->choices_per_row * op->x_stride;
    for (i64 panel = first_panel; panel < end_panel; panel++) {
        const i64 index = expert * panels + panel;
        const CodedStretch whole = {op->coding, op->type, op->packed, index, op->inputs, 0, op->inputs};
        for (i64 row = 0; row < rows; row++) {
            out[row] = op->out + (choices[row] * panels + panel) * PANEL;
            if (!op->bias) memset(out[row], 0, PANEL * 4);
        }
        decode(&whole, rows, x, out);
    }
}

static void routed_linear_run(const RoutedLinear *op, i64 task, i64 tasks) {
    const i64 panels = CEIL_DIV(op->outputs, PANEL);
    const i64 runs = tasks / op->experts;
    const i64 expert = task / runs;
    const i64 run = task % runs;
    const i64 quantized = op->coding.codes;
    const i64 type = quantized ? F32 : op->type;
    const i64 depth = quantized ? QUANTIZED_DEPTH : BLOCK_DEPTH;
    const i64 end = op->order ? op->starts[expert + 1] : op->choices;
    _Alignas(64) float x[GATHER_ROWS * BLOCK_DEPTH];
    _Alignas(64) float sums[TILE_ROWS * PANEL];
    _Alignas(64) float decoded[BLOCK_DEPTH * PANEL / 2];
    Tile t = {.panel_stride = PANEL * element_size(type), .out = sums, .out_stride = PANEL, .start_stride = PANEL};
    /* The first task also zeroes the results of the choices whose experts are on other ranks. */
    for (i64 place = 0; op->order && !task && place < op->choices; place++)
        if (place < op->starts[0] || place >= op->starts[op->experts])
            memset(op->out + op->order[place] * panels * PANEL, 0, panels * PANEL * 4);
    /* Take the expert's choices GATHER_ROWS at a time, and copy their inputs together into `x`. */
    for (i64 first = op->order ? op->starts[expert] : 0; first < end; first += GATHER_ROWS) {
        const i64 rows = MIN(GATHER_ROWS, end - first);
        const i64 height = tile_height(rows);
        const int lossless = !!op->lossless.bases;
        const int fused = is_fused(&op->lossless, rows, op->inputs);
        i64 choices[GATHER_ROWS];
        for (i64 row = 0; row < rows; row++) choices[row] = op->order ? op->order[first + row] : first + row;
        for (i64 row = 0; op->bias && row < rows; row++)
            for (i64 i = panels * run / runs * PANEL; i < MIN(panels * (run + 1) / runs * PANEL, op->outputs); i++)
                op->out[choices[row] * panels * PANEL + i] = op->bias[expert * op->outputs + i];
        if (quantized && rows <= QUANTIZED_FUSED_ROWS) {
            multiply_coded(op, expert, panels * run / runs, panels * (run + 1) / runs, choices, rows);
            continue;
        }
        for (i64 k = 0; k < op->inputs; k += depth) {
            t.depth = MIN(depth, op->inputs - k);
            t.start = k || op->bias ? sums : NULL;
            t.x_stride = MIN(BLOCK_DEPTH, t.depth + 16); /* rows 4 KiB apart would compete for the L1 cache's sets */
            for (i64 row = 0; row < rows; row++) {
                const float *input = op->x + choices[row] / op->choices_per_row * op->x_stride;
                memcpy(x + row * t.x_stride, input + k, t.depth * 4);
            }
            for (i64 panel = panels * run / runs; panel < panels * (run + 1) / runs; panel++) {
                const i64 index = expert * panels + panel; /* numbered through all experts */
                const CodedStretch coded = {op->coding, op->type, op->packed, index, op->inputs, k, t.depth};
                if (quantized) decode(&coded, 0, NULL, (float *[]){decoded});
                t.panel = quantized ? (char *)decoded : op->packed + (index * op->inputs + k) * t.panel_stride;
                Stretch stretch =
                    lossless ? open_stretch(&op->lossless, op->packed, index, op->inputs, k) : (Stretch){0};
                const i64 ahead = lossless ? take_stretch(&t, &stretch, fused, op->inputs, (char *)decoded) : 0;
                for (i64 top = 0; top < rows; top += height) {
                    const i64 count = MIN(height, rows - top);
#define OUT(row) (op->out + (choices[top + row] * panels + panel) * PANEL)
                    for (i64 row = 0; t.start && row < count; row++) memcpy(sums + row * PANEL, OUT(row), PANEL * 4);
                    t.prefetch = quantized || lossless ? ahead : top ? op->inputs * t.panel_stride : PREFETCH_BYTES;
                    t.x = x + top * t.x_stride;
                    if (fused) multiply_lossless(count, &t, &stretch);
                    else multiply(type, count, &t);
                    for (i64 row = 0; row < count; row++) memcpy(OUT(row), sums + row * PANEL, PANEL * 4);
                }
            }
        }
    }
}

/* Adds up each token's results, weighted by the router. */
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
