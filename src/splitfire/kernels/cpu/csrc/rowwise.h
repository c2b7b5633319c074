/* The operations that treat each token on its own: RMS norm, the gated activation and copying. */
#pragma once
#include "vector.h"

#define TASK_TOKENS 16
#define EACH_TOKEN(op, task) \
    for (i64 token = task * TASK_TOKENS; token < MIN((task + 1) * TASK_TOKENS, op->tokens); token++)

/* `weight` may be NULL. */
static void normalise(const float *x, const float *weight, float *out, i64 size, float eps) {
    Floats squares = {0};
    for (i64 i = 0; i < size; i += LANES) {
        Floats some = load_some(x + i, size - i, 0);
        squares += some * some;
    }
    const float scale = 1 / sqrtf(lane_sum(squares) / size + eps);
    if (weight)
        for (i64 i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
    else
        for (i64 i = 0; i < size; i++) out[i] = x[i] * scale;
}

typedef struct {
    float *residual;
    const float *update; /* or NULL */
    const float *weight;
    float *out;
    i64 tokens, size, residual_stride, update_stride;
    double eps, scale;
} Norm;

static i64 norm_tasks(const Norm *op, i64 threads) { return CEIL_DIV(op->tokens, TASK_TOKENS); }

static void norm_run(const Norm *op, i64 task, i64 tasks) {
    EACH_TOKEN(op, task) {
        float *residual = op->residual + token * op->residual_stride;
        if (op->update) {
            for (i64 i = 0; i < op->size; i++)
                residual[i] += (float)op->scale * op->update[token * op->update_stride + i];
        }
        normalise(residual, op->weight, op->out + token * op->size, op->size, op->eps);
    }
}

enum { SILU, GELU, CLAMPED, LIMITED, SITU }; /* the kinds of `Activation` in batch.py */

typedef struct {
    const float *gate_up;
    float *out;
    i64 tokens, size, stride;
    i64 kind;
    double limit, alpha;
} SiluMul;

static i64 silu_mul_tasks(const SiluMul *op, i64 threads) { return CEIL_DIV(op->tokens, TASK_TOKENS); }

/* Returns cap * tanh(x / cap). */
INLINE Floats soft_cap(Floats x, float cap) { return times_sigmoid(splat(2 * cap), 2 / cap * x) - cap; }

INLINE Floats activate(const int kind, Floats gate, Floats up, float limit, float alpha) {
    if (kind == SILU) return times_sigmoid(gate, gate) * up;
    /* GELU's (1 + tanh(u)) / 2 is sigmoid(2u), and 1.596 is 2 * sqrt(2 / pi). */
    if (kind == GELU) return times_sigmoid(gate, 1.59576912f * gate * (1.f + 0.044715f * gate * gate)) * up;
    if (kind == SITU) return times_sigmoid(soft_cap(gate, limit), gate) * soft_cap(up, alpha);
    gate = smaller(splat(limit), gate);
    up = larger(splat(-limit), smaller(splat(limit), up));
    if (kind == LIMITED) return times_sigmoid(gate, gate) * up;
    return times_sigmoid(gate, alpha * gate) * (up + 1.f);
}

/* With `kind` constant, the loop has no branch. */
INLINE void activate_rows(const int kind, const SiluMul *op, i64 task) {
    const i64 size = op->size;
    const float limit = op->limit;
    const float alpha = op->alpha;
    EACH_TOKEN(op, task) {
        const float *row = op->gate_up + token * op->stride;
        for (i64 i = 0; i < size; i += LANES) {
            Floats gate = load_some(row + i, size - i, 0);
            Floats up = load_some(row + size + i, size - i, 0);
            store_some(op->out + token * size + i, size - i, activate(kind, gate, up, limit, alpha));
        }
    }
}

static void silu_mul_run(const SiluMul *op, i64 task, i64 tasks) {
    if (op->kind == SILU) activate_rows(SILU, op, task);
    else if (op->kind == GELU) activate_rows(GELU, op, task);
    else if (op->kind == LIMITED) activate_rows(LIMITED, op, task);
    else if (op->kind == SITU) activate_rows(SITU, op, task);
    else activate_rows(CLAMPED, op, task);
}

typedef struct {
    const float *from;
    float *to;
    i64 tokens, size, from_stride, to_stride;
    i64 adds; /* whether to add to the destination instead of overwriting it */
} Copy;

static i64 copy_tasks(const Copy *op, i64 threads) { return CEIL_DIV(op->tokens, TASK_TOKENS); }

static void copy_run(const Copy *op, i64 task, i64 tasks) {
    EACH_TOKEN(op, task) {
        const float *from = op->from + token * op->from_stride;
        float *to = op->to + token * op->to_stride;
        for (i64 i = 0; i < op->size; i++) to[i] = op->adds ? to[i] + from[i] : from[i];
    }
}
