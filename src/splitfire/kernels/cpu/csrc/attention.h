/* Paged attention, and the operation that applies rope and writes keys and values to their pages.
 *
 * A page holds PANEL tokens. Keys lie as [head_size, PANEL] and values as [PANEL, head_size], so both are panels.
 * In FP8, a head's codes are followed by a float scale for each token, as kv_format.py describes. */
#pragma once
#include "rowwise.h"
#include "tile.h"

#define MAX_HEAD 512
#define MAX_QUERIES 48 /* the most (token, head) pairs in a task */
#define BLOCK_KEYS (8 * PANEL)
#define FP8_MAX 448.f /* these two repeat constants in kv_format.py */
#define FP8_MIN_SCALE 0x1p-40f

typedef struct {
    char *keys, *values;
    const int32_t *slots, *positions, *page_table;
    i64 type, page_stride, head_stride, table_stride, heads, kv_heads, head_size;
} Cache;

INLINE i64 kv_size(const Cache *c) { return c->type == KV_FP8 ? 1 : element_size(c->type); }

INLINE float *fp8_scales(const Cache *c, char *head) { return (float *)(head + PANEL * c->head_size); }

/* Returns the offset, in bytes, of one head's part of the page that holds `position` for the request of `token`. */
INLINE i64 page_offset(const Cache *c, i64 token, i64 position, i64 kv_head) {
    const i64 page = c->page_table[c->slots[token] * c->table_stride + position / PANEL];
    return (page * c->page_stride + kv_head * c->head_stride) * kv_size(c);
}

typedef struct {
    Cache cache;
    float *qkv;
    const float *query_norm, *key_norm; /* these may be NULL */
    i64 norms_values;
    const float *cos_sin; /* NULL for no rope, and then `period` and `growth` are a `NopeScaling` */
    i64 pairs, pair_gap;  /* as in `RopeSpec`, but neither is left at 0 */
    i64 period;
    double growth;
    i64 tokens, stride;
    double eps;
    const int32_t *rope_offsets; /* as in `Batch`, or NULL */
} Rope;

static i64 rope_tasks(const Rope *op, i64 threads) { return CEIL_DIV(op->tokens, TASK_TOKENS); }

/* Writes the token at `place` into one head's part of a page, where its elements lie `stride` apart from `first` on. */
INLINE void write_head(const Cache *c, char *to, i64 place, i64 first, i64 stride, const float *head) {
    if (c->type == KV_FP8) {
        float largest = 0;
        for (i64 i = 0; i < c->head_size; i++) largest = MAX(largest, fabsf(head[i]));
        const float scale = MAX(FP8_MIN_SCALE, largest / FP8_MAX);
        fp8_scales(c, to)[place] = scale;
        for (i64 i = 0; i < c->head_size; i++) to[first + i * stride] = to_fp8(head[i] / scale);
    } else if (c->type == F16) {
        for (i64 i = 0; i < c->head_size; i++) ((uint16_t *)to)[first + i * stride] = to_f16(head[i]);
    } else {
        for (i64 i = 0; i < c->head_size; i++) ((float *)to)[first + i * stride] = head[i];
    }
}

INLINE void rotate(float *head, const float *cos, i64 pairs, i64 gap) {
    for (i64 i = 0; i < pairs; i++) {
        const float first = head[i];
        const float second = head[gap + i];
        const float sin = cos[pairs + i];
        head[i] = first * cos[i] - second * sin;
        head[gap + i] = second * cos[i] + first * sin;
    }
}

static void rope_run(const Rope *op, i64 task, i64 tasks) {
    const Cache *c = &op->cache;
    const i64 size = c->head_size;
    EACH_TOKEN(op, task) {
        const i64 position = c->positions[token];
        const i64 place = position % PANEL;
        const i64 rope_position = position + (op->rope_offsets ? op->rope_offsets[token] : 0);
        const float sharpen = op->cos_sin ? 1 : 1 + op->growth * log1p((position + 1) / op->period);
        /* The query heads come first, and then the key heads. Each value head is written along with its key head. */
        for (i64 h = 0; h < c->heads + c->kv_heads; h++) {
            float *head = op->qkv + token * op->stride + h * size;
            if (op->query_norm) normalise(head, h < c->heads ? op->query_norm : op->key_norm, head, size, op->eps);
            if (op->cos_sin) {
                rotate(head, op->cos_sin + rope_position * 2 * op->pairs, op->pairs, op->pair_gap);
            } else if (h < c->heads) {
                for (i64 i = 0; i < size; i++) head[i] *= sharpen;
            }
            if (h < c->heads) continue;
            const i64 offset = page_offset(c, token, position, h - c->heads);
            float *value = head + c->kv_heads * size;
            if (op->norms_values) normalise(value, NULL, value, size, op->eps);
            write_head(c, c->keys + offset, place, place, PANEL, head);
            write_head(c, c->values + offset, place, place * size, 1, value);
        }
    }
}

typedef struct {
    Cache cache;
    const float *q;
    float *out;
    const int32_t *row_starts;
    i64 rows, tokens, q_stride;
    i64 chunk, window; /* these two and `cap` are as in `AttentionSpec` */
    double cap, scale;
    const float *sinks; /* a score for each head, or NULL */
} Attention;

/* Returns the first position that a token sees. The pages before that position's may belong to other requests. */
INLINE i64 first_visible(const Attention *op, i64 position) {
    if (op->chunk) return position - position % op->chunk;
    return op->window ? MAX(0, position + 1 - op->window) : 0;
}

/* One query's running softmax. `top` is its highest score so far. `total` is the sum of its weights and `mixed` is the
 * weighted sum of its values, both relative to that score. */
typedef struct {
    float mixed[MAX_HEAD];
    float top, total;
    float padding[14]; /* to whole cache lines */
} Softmax;

/* Replaces each score with cap * tanh(score / cap). */
INLINE void cap_scores(float *scores, i64 keys, float cap) {
    for (i64 i = 0; i < keys; i += LANES)
        store(scores + i, times_sigmoid(splat(2 * cap), load(scores + i) * (2 / cap)) - cap);
}

/* Turns a block's scores into weights in place, and rescales the running softmax to match. Only the keys from `hidden`
 * up to `visible` count, and the others get a weight of zero. */
INLINE void fold_scores(Softmax *s, float *scores, i64 keys, i64 hidden, i64 visible, i64 head_size) {
    const i64 padded = CEIL_DIV(keys, LANES) * LANES;
    for (i64 i = MAX(visible, 0); i < padded; i++) scores[i] = -INFINITY;
    for (i64 i = 0; i < MIN(hidden, padded); i++) scores[i] = -INFINITY;
    Floats tops = splat(s->top);
    Floats totals = {0};
    for (i64 i = 0; i < padded; i += LANES) tops = larger(tops, load(scores + i));
    const float top = lane_max(tops);
    for (i64 i = 0; i < padded; i += LANES) {
        Floats weights = exponential(load(scores + i) - top);
        store(scores + i, weights);
        totals += weights;
    }
    const float shrink = exponential(splat(s->top - top))[0];
    for (i64 i = 0; i < head_size; i += LANES) store(s->mixed + i, load(s->mixed + i) * shrink);
    s->top = top;
    s->total = s->total * shrink + lane_sum(totals);
}

/* A run of consecutive pages' keys, and up to TILE_ROWS of a task's queries that attend to them together. */
typedef struct {
    const i64 *pages; /* byte offsets of the pages, and of one more to prefetch */
    i64 first_key, keys;
    const float *q;
    Softmax *softmax;
    i64 rows;
    i64 first_query; /* the first query's token position times the group's size, plus its head within the group */
} Span;

/* Multiplies each row's scores, or its weights, by the scales of the FP8 keys or values in `pool`. */
INLINE void apply_scales(const Cache *c, char *pool, const Span *s, float scores[][BLOCK_KEYS]) {
    for (i64 i = 0; i < s->keys; i += LANES) {
        const float *scales = fp8_scales(c, pool + s->pages[i / PANEL]) + i % PANEL;
        const Floats factors = load_some(scales, s->keys - i, 0) * FP8_LOAD_DIVISOR;
        for (i64 r = 0; r < s->rows; r++) store(scores[r] + i, load(scores[r] + i) * factors);
    }
}

INLINE void fold_span(const Attention *op, const Span *s) {
    const Cache *c = &op->cache;
    const i64 size = c->head_size;
    const i64 bytes = kv_size(c);
    const i64 group = c->heads / c->kv_heads;
    _Alignas(64) float scores[TILE_ROWS][BLOCK_KEYS];

    /* Multiply the queries by the keys, a page at a time. */
    Tile t = {s->q, size, .panel_stride = PANEL * bytes, .depth = size, .out_stride = BLOCK_KEYS};
    for (i64 p = 0; p * PANEL < s->keys; p++) {
        t.panel = c->keys + s->pages[p];
        t.prefetch = s->pages[p + 1] - s->pages[p];
        t.out = scores[0] + p * PANEL;
        multiply(c->type, s->rows, &t);
    }
    if (c->type == KV_FP8) apply_scales(c, c->keys, s, scores);
    for (i64 r = 0; r < s->rows; r++) {
        const i64 position = (s->first_query + r) / group;
        const i64 hidden = first_visible(op, position) - s->first_key;
        const i64 visible = position + 1 - s->first_key;
        if (op->cap) cap_scores(scores[r], s->keys, op->cap);
        fold_scores(&s->softmax[r], scores[r], s->keys, hidden, visible, size);
    }

    /* Add the weighted values to each query's running sum. */
    if (c->type == KV_FP8) apply_scales(c, c->values, s, scores);
    t = (Tile){.x_stride = BLOCK_KEYS, .panel_stride = size * bytes};
    t.start_stride = t.out_stride = sizeof(Softmax) / sizeof(float);
    for (i64 p = 0; p * PANEL < s->keys; p++) {
        t.x = scores[0] + p * PANEL;
        t.depth = MIN(PANEL, s->keys - p * PANEL);
        t.prefetch = s->pages[p + 1] - s->pages[p];
        for (i64 i = 0; i < size; i += PANEL) { /* columns past the head's end are computed and ignored */
            t.panel = c->values + s->pages[p] + i * bytes;
            t.start = t.out = s->softmax->mixed + i;
            multiply(c->type, s->rows, &t);
        }
    }
}

/* A tile is a run of one row's tokens that attend together, and a task is one tile with one KV head. */
INLINE i64 tile_tokens(const Attention *op) { return MAX_QUERIES / (op->cache.heads / op->cache.kv_heads); }

INLINE i64 row_tiles(const Attention *op, i64 row) {
    return CEIL_DIV(op->row_starts[row + 1] - op->row_starts[row], tile_tokens(op));
}

static i64 attention_tasks(const Attention *op, i64 threads) {
    i64 tiles = 0;
    for (i64 row = 0; row < op->rows; row++) tiles += row_tiles(op, row);
    return MAX(1, tiles * op->cache.kv_heads); /* a batch of nothing but padding still needs its zeros */
}

static void attention_run(const Attention *op, i64 task, i64 tasks) {
    const Cache *c = &op->cache;
    const i64 size = c->head_size;
    const i64 group = c->heads / c->kv_heads;
    const i64 real_tokens = op->row_starts[op->rows];
    const i64 token_size = c->heads * size;
    /* The first task also zeroes the results of the padding tokens. */
    if (!task) memset(op->out + real_tokens * token_size, 0, (op->tokens - real_tokens) * token_size * sizeof(float));
    if (!real_tokens) return;

    /* Find this task's tile. A prompt's last tiles see the most keys, so tasks are numbered from the end, which leaves
     * the small tiles to even out the threads. */
    i64 row = op->rows - 1;
    i64 from_end = task / c->kv_heads;
    while (from_end >= row_tiles(op, row)) {
        from_end -= row_tiles(op, row);
        row--;
    }
    const i64 first = op->row_starts[row] + (row_tiles(op, row) - 1 - from_end) * tile_tokens(op);
    const i64 kv_head = task % c->kv_heads;
    const i64 queries = MIN(tile_tokens(op), op->row_starts[row + 1] - first) * group;
    const i64 start = c->positions[first];
    const i64 length = start + queries / group;
    const i64 height = tile_height(queries);

    _Alignas(64) float q[MAX_QUERIES * MAX_HEAD];
    _Alignas(64) Softmax softmax[MAX_QUERIES];
    for (i64 r = 0; r < queries; r++) {
        const i64 head = kv_head * group + r % group;
        const float *query = op->q + (first + r / group) * op->q_stride + head * size;
        for (i64 i = 0; i < size; i++) q[r * size + i] = query[i] * (float)op->scale;
        memset(softmax[r].mixed, 0, CEIL_DIV(size, PANEL) * PANEL * sizeof(float));
        /* A sink is a key that has no value. `top` is finite, so that a block with no visible key makes no NaN. */
        softmax[r].top = op->sinks ? MAX(-1e30f, op->sinks[head]) : -1e30f;
        softmax[r].total = op->sinks ? 1 : 0;
    }
    /* Blocks start at multiples of their size, so that a token is rounded alike in whichever tile it lies. */
    const i64 earliest = first_visible(op, start);
    for (i64 block = earliest / BLOCK_KEYS * BLOCK_KEYS; block < length; block += BLOCK_KEYS) {
        i64 pages[BLOCK_KEYS / PANEL + 1];
        for (i64 p = MAX(0, earliest - block) / PANEL; p <= BLOCK_KEYS / PANEL; p++)
            pages[p] = page_offset(c, first, MIN(block + p * PANEL, length - 1), kv_head);
        for (i64 top = 0; top < queries; top += height) {
            const i64 rows = MIN(height, queries - top);
            const i64 skipped = MAX(0, first_visible(op, start + top / group) - block) / PANEL;
            const i64 first_key = block + skipped * PANEL;
            const i64 keys = MIN(block + BLOCK_KEYS, start + (top + rows - 1) / group + 1) - first_key;
            if (keys <= 0) continue;
            Span span = {pages + skipped, first_key, keys, q + top * size, softmax + top, rows, start * group + top};
            fold_span(op, &span);
        }
    }
    for (i64 r = 0; r < queries; r++) {
        float *out = op->out + ((first + r / group) * c->heads + kv_head * group + r % group) * size;
        for (i64 i = 0; i < size; i++) out[i] = softmax[r].mixed[i] / softmax[r].total;
    }
}
