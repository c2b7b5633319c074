/* The gated delta rule, token by token. kernels/states.py says how a state and its recent tokens lie in the pages. */
#pragma once
#include "rowwise.h"

#define NO_STATE (-1)
#define L2_EPS 1e-6f

/* A `PlaneView`, without the pool that all planes share. */
typedef struct {
    const int32_t *places;
    i64 width;
} Plane;

/* One of `DeltaInputs`. */
typedef struct {
    const float *values;
    i64 token_stride, head_stride;
} Projection;

typedef struct {
    float *pool;
    i64 page_floats, page_size;
    Plane matrix, history, inputs, keys, updates, decays;
    const int32_t *directory, *recent_table;
    i64 directory_stride, table_stride;
    Projection q, k, v, gates, rates, steps;
    const float *convolution, *log_decays, *step_biases, *norm;
    const int32_t *positions, *row_starts, *row_slots, *folds;
    float *out;
    i64 rows, tokens, key_heads, group, key_size, value_size, conv_width;
    double eps, strongest_decay, decay_bound;
    i64 channel_decays, sigmoid_gate;
} Delta;

/* One row of the batch and one key head, which make a task. */
typedef struct {
    i64 head, slot, first_token, start, end;
    i64 base, target, source_state, target_state;
    const float *history; /* a copy, since a fold may overwrite the stored one */
} DeltaTask;

static i64 delta_tasks(const Delta *op, i64 threads) { return op->rows * op->key_heads; }

INLINE float *unit_of(const Delta *op, Plane plane, i64 block, i64 unit) {
    const i64 page = op->directory[block * op->directory_stride + plane.places[2 * unit]];
    return op->pool + page * op->page_floats + plane.places[2 * unit + 1];
}

INLINE float *recent_of(const Delta *op, const DeltaTask *t, Plane plane, i64 unit, i64 position) {
    const i64 block = op->recent_table[t->slot * op->table_stride + position / op->page_size];
    return unit_of(op, plane, block, unit) + position % op->page_size * plane.width;
}

INLINE const float *projected(Projection p, i64 token, i64 head) {
    return p.values + token * p.token_stride + head * p.head_stride;
}

/* Copies the convolution's input at a position: from this step, from a recent block, or from the state's history. */
static void read_input(const Delta *op, const DeltaTask *t, i64 position, float *out) {
    const i64 channels = op->inputs.width;
    if (position >= t->start) {
        const i64 token = t->first_token + position - t->start;
        memcpy(out, projected(op->q, token, t->head), op->key_size * 4);
        memcpy(out + op->key_size, projected(op->k, token, t->head), op->key_size * 4);
        memcpy(out + 2 * op->key_size, projected(op->v, token, t->head), op->group * op->value_size * 4);
    } else if (position >= t->base) {
        memcpy(out, recent_of(op, t, op->inputs, t->head, position), channels * 4);
    } else {
        memcpy(out, t->history + (position - t->base + op->conv_width - 1) * channels, channels * 4);
    }
}

/* Writes how much is left after `count` tokens: first of the state, and then of each token's update. The lanes are
   the key's channels from `channel` on. */
static void shares_left(const Delta *op, const float **decays, i64 count, i64 channel, Floats *kept) {
    Floats total = {0};
    kept[count] = splat(1);
    for (i64 i = count; i--;) {
        total += op->channel_decays ? load_some(decays[i] + channel, op->key_size - channel, 0) : splat(*decays[i]);
        kept[i] = op->channel_decays ? exponential(total) : splat(expf(total[0]));
    }
}

/* Moves one value head's state over the recent tokens from `first` to `end`, whose updates are known. */
static void replay(const Delta *op, const DeltaTask *t, i64 value_head, float *state, i64 first, i64 end) {
    const i64 count = end - first;
    const i64 size = op->value_size;
    if (!count) return;
    const float *keys[count], *updates[count], *decays[count];
    for (i64 i = 0; i < count; i++) {
        keys[i] = recent_of(op, t, op->keys, t->head, first + i);
        updates[i] = recent_of(op, t, op->updates, value_head, first + i);
        decays[i] = recent_of(op, t, op->decays, value_head, first + i);
    }
    Floats kept[count + 1];
    for (i64 k = 0; k < op->key_size; k++) {
        if (!k || (op->channel_decays && k % LANES == 0)) shares_left(op, decays, count, k, kept);
        const float state_kept = kept[0][k % LANES];
        float *restrict row = state + k * size;
        for (i64 v = 0; v < size; v++) row[v] *= state_kept;
        for (i64 i = 0; i < count; i++) {
            const float weight = kept[i + 1][k % LANES] * keys[i][k];
            for (i64 v = 0; v < size; v++) row[v] += weight * updates[i][v];
        }
    }
}

/* Writes the states of the task's value heads, which stand at its target, and the convolution's inputs before it. */
static void write_state(const Delta *op, const DeltaTask *t, const float *states) {
    const i64 floats = op->key_size * op->value_size;
    for (i64 g = 0; g < op->group; g++)
        memcpy(unit_of(op, op->matrix, t->target_state, t->head * op->group + g), states + g * floats, floats * 4);
    float *history = unit_of(op, op->history, t->target_state, t->head);
    for (i64 i = 0; i < op->conv_width - 1; i++)
        read_input(op, t, t->target - (op->conv_width - 1) + i, history + i * op->history.width);
}

static void scale_to_length(float *x, i64 size, float length) {
    Floats squares = {0};
    for (i64 i = 0; i < size; i += LANES) squares += load_some(x + i, size - i, 0) * load_some(x + i, size - i, 0);
    const float scale = length / sqrtf(lane_sum(squares) + L2_EPS);
    for (i64 i = 0; i < size; i++) x[i] *= scale;
}

/* Writes a token's query, key and values after the convolution. The query and the key are normalised. */
static void convolve(const Delta *op, const DeltaTask *t, i64 position, float *mixed) {
    const i64 channels = op->inputs.width;
    float input[channels];
    memset(mixed, 0, channels * 4);
    for (i64 tap = 0; tap < op->conv_width; tap++) {
        const float *weights = op->convolution + (t->head * op->conv_width + tap) * channels;
        read_input(op, t, position - (op->conv_width - 1) + tap, input);
        for (i64 c = 0; c < channels; c++) mixed[c] += weights[c] * input[c];
    }
    for (i64 c = 0; c < channels; c += LANES) {
        const Floats sums = load_some(mixed + c, channels - c, 0);
        store_some(mixed + c, channels - c, times_sigmoid(sums, sums));
    }
    scale_to_length(mixed, op->key_size, 1 / sqrtf(op->key_size));
    scale_to_length(mixed + op->key_size, op->key_size, 1);
}

/* Writes a token's decays for one value head, and the share of the state that each of them keeps. */
static void find_decays(const Delta *op, const DeltaTask *t, i64 g, i64 token, float *decays, float *kept) {
    const i64 width = op->decays.width;
    const i64 value_head = t->head * op->group + g;
    const float *steps = projected(op->steps, token, t->head) + g * width;
    const float speed = expf(op->log_decays[value_head]);
    for (i64 k = 0; k < width; k++) {
        const float step = steps[k] + op->step_biases[value_head * width + k];
        if (op->decay_bound) decays[k] = (float)op->decay_bound / (1 + expf(-speed * step));
        else decays[k] = -speed * (step > 20 ? step : log1pf(expf(step)));
        if (op->channel_decays && decays[k] < op->strongest_decay) decays[k] = op->strongest_decay;
        kept[k] = expf(decays[k]);
    }
}

/* Takes one value head's state over one token, and writes the token's output. */
static void recur(const Delta *op, const DeltaTask *t, i64 g, i64 position, const float *mixed, float *state) {
    const i64 size = op->value_size;
    const i64 token = t->first_token + position - t->start;
    const i64 value_head = t->head * op->group + g;
    const float *query = mixed;
    const float *key = mixed + op->key_size;
    const float *value = mixed + 2 * op->key_size + g * size;
    float decays[op->decays.width], kept[op->decays.width];
    find_decays(op, t, g, token, decays, kept);
    const float all_kept = op->channel_decays ? 1 : kept[0];
    const float rate = 1 / (1 + expf(-projected(op->rates, token, t->head)[g]));

    float update[size], result[size];
    memset(update, 0, size * 4);
    memset(result, 0, size * 4);
    for (i64 k = 0; k < op->key_size; k++) {
        const float weight = op->channel_decays ? key[k] * kept[k] : key[k];
        for (i64 v = 0; v < size; v++) update[v] += weight * state[k * size + v];
    }
    for (i64 v = 0; v < size; v++) update[v] = rate * (value[v] - all_kept * update[v]);
    for (i64 k = 0; k < op->key_size; k++) {
        const float row_kept = kept[op->channel_decays ? k : 0];
        float *restrict row = state + k * size;
        for (i64 v = 0; v < size; v++) {
            row[v] = row_kept * row[v] + key[k] * update[v];
            result[v] += query[k] * row[v];
        }
    }
    if (position >= t->target) {
        memcpy(recent_of(op, t, op->updates, value_head, position), update, size * 4);
        memcpy(recent_of(op, t, op->decays, value_head, position), decays, sizeof decays);
    }

    const float *gates = projected(op->gates, token, t->head) + g * size;
    float *out = op->out + (token * op->key_heads * op->group + value_head) * size;
    normalise(result, op->norm, result, size, op->eps);
    for (i64 v = 0; v < size; v += LANES) {
        const Floats gate = load_some(gates + v, size - v, 0);
        const Floats opening = times_sigmoid(op->sigmoid_gate ? splat(1) : gate, gate);
        store_some(out + v, size - v, opening * load_some(result + v, size - v, 0));
    }
}

static void delta_run(const Delta *op, i64 task, i64 tasks) {
    const i64 token_size = op->key_heads * op->group * op->value_size;
    const i64 real_tokens = op->row_starts[op->rows];
    /* The first task also zeroes the results of the padding tokens. */
    if (!task) memset(op->out + real_tokens * token_size, 0, (op->tokens - real_tokens) * token_size * 4);
    const i64 row = task / op->key_heads;
    const i64 first = op->row_starts[row];
    const i64 count = op->row_starts[row + 1] - first;
    if (!count) return;

    const i64 floats = op->key_size * op->value_size;
    const i64 history_floats = (op->conv_width - 1) * op->history.width;
    _Alignas(64) float states[op->group * floats];
    float history[history_floats], mixed[op->inputs.width];
    const int32_t *fold = op->folds + 4 * row;
    const DeltaTask t = {
        .head = task % op->key_heads, .slot = op->row_slots[row], .first_token = first,
        .start = op->positions[first], .end = op->positions[first] + count,
        .base = fold[0], .target = fold[1], .source_state = fold[2], .target_state = fold[3], .history = history,
    };
    if (t.source_state == NO_STATE) {
        memset(states, 0, sizeof states);
        memset(history, 0, sizeof history);
    } else {
        for (i64 g = 0; g < op->group; g++)
            memcpy(states + g * floats, unit_of(op, op->matrix, t.source_state, t.head * op->group + g), floats * 4);
        memcpy(history, unit_of(op, op->history, t.source_state, t.head), sizeof history);
    }

    const i64 stop = MIN(t.target, t.start); /* the target, if that lies among the recent tokens */
    for (i64 g = 0; g < op->group; g++) replay(op, &t, t.head * op->group + g, states + g * floats, t.base, stop);
    if (t.base < t.target && t.target <= t.start) write_state(op, &t, states);
    for (i64 g = 0; g < op->group; g++) replay(op, &t, t.head * op->group + g, states + g * floats, stop, t.start);
    for (i64 position = t.start; position < t.end; position++) {
        convolve(op, &t, position, mixed);
        for (i64 g = 0; g < op->group; g++) recur(op, &t, g, position, mixed, states + g * floats);
        if (position >= t.target) {
            read_input(op, &t, position, recent_of(op, &t, op->inputs, t.head, position));
            memcpy(recent_of(op, &t, op->keys, t.head, position), mixed + op->key_size, op->key_size * 4);
        }
        if (position + 1 == t.target) write_state(op, &t, states);
    }
}
