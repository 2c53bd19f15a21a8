/* Paged attention for CPUs, compiled for one HEAD_DIM and GROUP.
 *
 * A page of keys is stored [HEAD_DIM][PAGE_SIZE], so one vector holds one dimension of many
 * positions and a score needs no sum across lanes. Values are stored [PAGE_SIZE][HEAD_DIM].
 */
#include "vectors.h"

#define PAGE_ITEMS (PAGE_SIZE * HEAD_DIM)
#define PAGE_VECTORS (PAGE_SIZE / LANES)
/* The (query, head) pairs that share a pass over the keys. Their sums must fit in registers. */
#define ROWS (GROUP % 3 == 0 ? 3 : 4)
#define SPAN (LANES == 16 && HEAD_DIM % 64 == 0 ? 4 : HEAD_DIM % (2 * LANES) == 0 ? 2 : 1)

enum { CAUSAL, BLOCK }; /* as in `Mask` */

/* One KV head of one slot, and the positions [begin, end) that a tile of rows reads. */
typedef struct {
    const stored *keys, *values;
    const int32_t *pages;
    int64_t page_stride;
    int begin, end;
} Context;

static inline void score(Context c, float q[ROWS][HEAD_DIM], float *scores, int64_t width) {
    int last = (c.end - 1) / PAGE_SIZE;
    for (int page = c.begin / PAGE_SIZE; page <= last; page++) {
        const stored *k = c.keys + c.pages[page] * c.page_stride;
        const stored *v = c.values + c.pages[page] * c.page_stride;
        const stored *next = c.keys + c.pages[page < last ? page + 1 : page] * c.page_stride;
        floats sums[ROWS][PAGE_VECTORS] = {0};
#pragma GCC unroll 4
        for (int d = 0; d < HEAD_DIM; d++) {
            /* Pages are scattered, so the hardware prefetcher can't predict the next one. */
            if (d * PAGE_SIZE * sizeof(stored) % 64 == 0) {
                __builtin_prefetch(next + d * PAGE_SIZE);
                __builtin_prefetch(v + d * PAGE_SIZE, 0, 2);
            }
            for (int i = 0; i < PAGE_VECTORS; i++) {
                floats column = load(k + d * PAGE_SIZE + i * LANES);
                for (int r = 0; r < ROWS; r++) sums[r][i] += q[r][d] * column;
            }
        }
        for (int r = 0; r < ROWS; r++)
            for (int i = 0; i < PAGE_VECTORS; i++)
                *(floats *)(scores + r * width + page * PAGE_SIZE + i * LANES) = sums[r][i];
    }
}

/* Turn one row's scores into unnormalised softmax weights, which are 0 outside [first, last].
 * Return the softmax denominator, which includes the attention sink. */
static inline float weigh(Context c, float *scores, int first, int last, float softcap,
                          float sink) {
    int begin = c.begin / LANES * LANES, end = (c.end + LANES - 1) / LANES * LANES;
    if (softcap)
        for (int i = first; i <= last; i++) scores[i] = softcap * tanhf(scores[i] / softcap);
    for (int i = begin; i < first; i++) scores[i] = -INFINITY;
    for (int i = last + 1; i < end; i++) scores[i] = -INFINITY;
    floats maxima = splat(sink), totals = {0};
    for (int i = begin; i < end; i += LANES) {
        floats x = *(floats *)(scores + i);
        maxima = choose(x > maxima, x, maxima);
    }
    float row_max = max_lanes(maxima);
    for (int i = begin; i < end; i += LANES) {
        floats *x = (floats *)(scores + i);
        totals += *x = exp_lanes(*x - row_max);
    }
    return sum_lanes(totals) + expf(sink - row_max);
}

static inline void sum_values(Context c, const float *weights, int64_t width,
                              float out[ROWS][HEAD_DIM]) {
    for (int d = 0; d < HEAD_DIM; d += SPAN * LANES) {
        floats sums[ROWS][SPAN] = {0};
        for (unsigned position = c.begin; position < (unsigned)c.end; position++) {
            const stored *v = c.values + c.pages[position / PAGE_SIZE] * c.page_stride +
                              position % PAGE_SIZE * HEAD_DIM + d;
            for (int i = 0; i < SPAN; i++) {
                floats x = load(v + i * LANES);
                for (int r = 0; r < ROWS; r++) sums[r][i] += weights[r * width + position] * x;
            }
        }
        for (int r = 0; r < ROWS; r++)
            for (int i = 0; i < SPAN; i++) *(floats *)(out[r] + d + i * LANES) = sums[r][i];
    }
}

/* One task attends from ROWS (query, head) pairs of one slot, to one KV head. */
void paged_attention(stored *output, const stored *query, const stored *keys, const stored *values,
                     const int32_t *page_table, const int32_t *query_start, const int32_t *context,
                     int64_t slots, int64_t kv_heads, int64_t token_stride, int64_t head_stride,
                     int64_t table_stride, int64_t page_stride, double scale, int64_t window,
                     double softcap, const float *sinks, int64_t mask) {
    int64_t first_task[slots + 1], width = 0;
    first_task[0] = 0;
    for (int64_t s = 0; s < slots; s++) {
        int64_t pairs = (int64_t)(query_start[s + 1] - query_start[s]) * GROUP;
        first_task[s + 1] = first_task[s] + (pairs + ROWS - 1) / ROWS * kv_heads;
        if (pairs && context[s] + PAGE_SIZE > width) width = context[s] + PAGE_SIZE;
    }
#pragma omp parallel
    {
        float *scores = malloc(ROWS * width * sizeof(float));
        int64_t slot = 0;
#pragma omp for schedule(monotonic : dynamic, 2)
        for (int64_t task = 0; task < first_task[slots]; task++) {
            while (task >= first_task[slot + 1]) slot++;
            int fed = query_start[slot + 1] - query_start[slot], pairs = fed * GROUP;
            int tiles = (pairs + ROWS - 1) / ROWS, tile = (task - first_task[slot]) % tiles;
            int64_t kv_head = (task - first_task[slot]) / tiles;

            float q[ROWS][HEAD_DIM], acc[ROWS][HEAD_DIM], totals[ROWS], sink[ROWS];
            int first[ROWS], last[ROWS];
            stored *out[ROWS];
            for (int r = 0; r < ROWS; r++) {
                /* A short tile repeats its last pair. */
                int pair = tile * ROWS + r < pairs ? tile * ROWS + r : pairs - 1;
                int64_t token = query_start[slot] + pair / GROUP;
                int64_t head = kv_head * GROUP + pair % GROUP;
                const stored *from = query + token * token_stride + head * head_stride;
                for (int d = 0; d < HEAD_DIM; d++) q[r][d] = widen(from[d]) * (float)scale;
                out[r] = output + (token * kv_heads * GROUP + head) * HEAD_DIM;
                sink[r] = sinks ? sinks[head] : -INFINITY;
                int position = context[slot] - fed + pair / GROUP;
                int window_end = mask == CAUSAL ? position + 1 : context[slot] - fed;
                last[r] = mask == BLOCK ? context[slot] - 1 : position;
                first[r] = window && window_end > window ? window_end - window : 0;
            }
            Context c = {keys + kv_head * PAGE_ITEMS, values + kv_head * PAGE_ITEMS,
                         page_table + slot * table_stride, page_stride,
                         first[0], last[ROWS - 1] + 1};
            score(c, q, scores, width);
            for (int r = 0; r < ROWS; r++)
                totals[r] = weigh(c, scores + r * width, first[r], last[r], softcap, sink[r]);
            sum_values(c, scores, width, acc);
            for (int r = 0; r < ROWS; r++)
                for (int d = 0; d < HEAD_DIM; d++) out[r][d] = narrow(acc[r][d] / totals[r]);
        }
        free(scores);
    }
}
