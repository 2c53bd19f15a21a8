/* Gated DeltaNet for CPUs, compiled for one shape. The references are in ../delta_rule.py.
 *
 * HEAD_DIM is the values' size. A task takes one head of one slot, whose state stays in the cache.
 */
#include "vectors.h"

#define GROUP (VALUE_HEADS / KEY_HEADS)
#define KEY_CHANNELS (KEY_HEADS * KEY_DIM)
#define CHANNELS (2 * KEY_CHANNELS + VALUE_HEADS * HEAD_DIM)
#define RING (LOG + TAPS - 1)
/* The vectors of a state's row that share a pass over the rows. Their sums must fit in registers. */
#define SPAN (HEAD_DIM % (4 * LANES) == 0 ? 4 : 1)

/* The state's tensors, each followed by its stride for a slot. */
#define STATE                                                                                     \
    float *checkpoints, int64_t checkpoint_stride, int32_t *bases, int64_t base_stride,           \
        stored *all_keys, int64_t key_stride, stored *all_updates, int64_t update_stride,         \
        float *all_decays, int64_t decay_stride
#define HEAD_OF(slot, head)                                                                       \
    (Head){checkpoints + slot * checkpoint_stride + head * KEY_DIM * HEAD_DIM,                    \
           bases + slot * base_stride + head,                                                     \
           all_keys + slot * key_stride + head / GROUP * LOG * KEY_DIM,                           \
           all_updates + slot * update_stride + head * LOG * HEAD_DIM,                            \
           all_decays + slot * decay_stride + head * LOG}

typedef struct {
    float *checkpoint;
    int32_t *base;
    stored *keys, *updates;
    float *decays;
} Head;

static inline float dot(const stored *a, const stored *b) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int d = 0; d < KEY_DIM; d++) total += widen(a[d]) * widen(b[d]);
    return total;
}

/* Multiply a key and a query by the state, in one pass over it. */
static inline void recall(const float *state, const stored *k, const stored *q, float *by_key,
                          float *by_query) {
    for (int left = 0; left < HEAD_DIM; left += SPAN * LANES) {
        floats keyed[SPAN] = {0}, queried[SPAN] = {0};
        for (int d = 0; d < KEY_DIM; d++)
            for (int i = 0; i < SPAN; i++) {
                floats row = *(const floats *)(state + d * HEAD_DIM + left + i * LANES);
                keyed[i] += widen(k[d]) * row;
                queried[i] += widen(q[d]) * row;
            }
        memcpy(by_key + left, keyed, sizeof keyed);
        memcpy(by_query + left, queried, sizeof queried);
    }
}

/* state = kept * state + the outer products of `count` keys and updates. */
static inline void write_state(float *state, float kept, const stored *keys, const float *updates,
                               int count) {
    for (int d = 0; d < KEY_DIM; d++)
        for (int left = 0; left < HEAD_DIM; left += SPAN * LANES) {
            floats *row = (floats *)(state + d * HEAD_DIM + left), sums[SPAN];
            for (int i = 0; i < SPAN; i++) sums[i] = kept * row[i];
            for (int entry = 0; entry < count; entry++)
                for (int i = 0; i < SPAN; i++)
                    sums[i] += widen(keys[entry * KEY_DIM + d]) *
                               *(const floats *)(updates + entry * HEAD_DIM + left + i * LANES);
            for (int i = 0; i < SPAN; i++) row[i] = sums[i];
        }
}

void fold_log(STATE, const int32_t *query_start, const int32_t *context, int64_t slots) {
#pragma omp parallel for schedule(dynamic, 4)
    for (int64_t task = 0; task < slots * VALUE_HEADS; task++) {
        int64_t slot = task / VALUE_HEADS, head = task % VALUE_HEADS;
        int fed = query_start[slot + 1] - query_start[slot], first = context[slot] - fed;
        if (!fed) continue;
        Head h = HEAD_OF(slot, head);
        int logged = first - *h.base;
        if (first && logged + fed <= LOG) continue;
        if (!first) {
            memset(h.checkpoint, 0, KEY_DIM * HEAD_DIM * sizeof(float));
        } else if (logged) {
            float remaining[LOG * HEAD_DIM], total = h.decays[logged - 1];
            for (int entry = 0; entry < logged; entry++) {
                float kept = expf(total - h.decays[entry]);
                for (int d = entry * HEAD_DIM; d < (entry + 1) * HEAD_DIM; d++)
                    remaining[d] = kept * widen(h.updates[d]);
            }
            write_state(h.checkpoint, expf(total), h.keys, remaining, logged);
        }
        *h.base = first + (fed > LOG ? fed : 0);
    }
}

void delta_rule(stored *output, const stored *qkv, const stored *gates, const float *rates, STATE,
                const int32_t *query_start, const int32_t *context, int64_t slots) {
    /* A task has all the value heads of a key head, since they share its log of keys. */
#pragma omp parallel for schedule(dynamic, 1)
    for (int64_t task = 0; task < slots * KEY_HEADS; task++) {
        int64_t slot = task / KEY_HEADS, key_head = task % KEY_HEADS, start = query_start[slot];
        int fed = query_start[slot + 1] - start, bypasses = fed > LOG;
        for (int64_t head = key_head * GROUP; fed && head < (key_head + 1) * GROUP; head++) {
            Head h = HEAD_OF(slot, head);
            for (int64_t token = start; token < start + fed; token++) {
                int logged = bypasses ? 0 : context[slot] - fed - *h.base + (token - start);
                const stored *q = qkv + token * CHANNELS + key_head * KEY_DIM, *k = q + KEY_CHANNELS;
                const stored *v = qkv + token * CHANNELS + 2 * KEY_CHANNELS + head * HEAD_DIM;
                const stored *gate = gates + token * 2 * VALUE_HEADS + head;
                float strength = 1 / (1 + expf(-widen(gate[0])));
                float x = widen(gate[VALUE_HEADS]) + rates[VALUE_HEADS + head];
                float sum = rates[head] * (x > 20 ? x : log1pf(expf(x)));
                if (logged) sum += h.decays[logged - 1];

                float by_key[HEAD_DIM], by_query[HEAD_DIM], update[HEAD_DIM], kept = expf(sum);
                recall(h.checkpoint, k, q, by_key, by_query);
                for (int d = 0; d < HEAD_DIM; d++) by_key[d] *= kept, by_query[d] *= kept;
                for (int entry = 0; entry < logged; entry++) {
                    const stored *key = h.keys + entry * KEY_DIM, *u = h.updates + entry * HEAD_DIM;
                    float since = expf(sum - h.decays[entry]);
                    float keyed = since * dot(k, key), queried = since * dot(q, key);
                    for (int d = 0; d < HEAD_DIM; d++)
                        by_key[d] += keyed * widen(u[d]), by_query[d] += queried * widen(u[d]);
                }
                stored *out = output + (token * VALUE_HEADS + head) * HEAD_DIM;
                float own = dot(q, k), scale = 1 / sqrtf(KEY_DIM);
                for (int d = 0; d < HEAD_DIM; d++) {
                    update[d] = strength * (widen(v[d]) - by_key[d]);
                    out[d] = narrow((by_query[d] + own * update[d]) * scale);
                }
                if (bypasses) {
                    write_state(h.checkpoint, kept, k, update, 1);
                } else {
                    memcpy(h.keys + logged * KEY_DIM, k, KEY_DIM * sizeof(stored));
                    for (int d = 0; d < HEAD_DIM; d++)
                        h.updates[logged * HEAD_DIM + d] = narrow(update[d]);
                    h.decays[logged] = sum;
                }
            }
        }
    }
}

void causal_conv(stored *output, const stored *x, const stored *weight, stored *inputs,
                 const int32_t *query_start, const int32_t *context, int64_t slots,
                 int64_t x_stride, int64_t input_stride, double eps) {
#pragma omp parallel
    {
        int64_t slot = 0;
#pragma omp for schedule(monotonic : static)
        for (int64_t token = 0; token < query_start[slots]; token++) {
            while (token >= query_start[slot + 1]) slot++;
            int position = context[slot] - (query_start[slot + 1] - token);
            float sums[CHANNELS] = {0};
            for (int back = 0; back < TAPS && back <= position; back++) {
                const stored *tap = weight + (TAPS - 1 - back) * CHANNELS;
                const stored *row = token - back >= query_start[slot]
                    ? x + (token - back) * x_stride
                    : inputs + slot * input_stride + (position - back) % RING * CHANNELS;
                for (int c = 0; c < CHANNELS; c++) sums[c] += widen(row[c]) * widen(tap[c]);
            }
            int c = 0;
            for (; c + LANES <= CHANNELS; c += LANES)
                *(floats *)(sums + c) = silu_lanes(*(floats *)(sums + c));
            for (; c < CHANNELS; c++) sums[c] /= 1 + expf(-sums[c]);
            for (float *head = sums; head < sums + 2 * KEY_CHANNELS; head += KEY_DIM) {
                float squares = eps;
#pragma omp simd reduction(+ : squares)
                for (int d = 0; d < KEY_DIM; d++) squares += head[d] * head[d];
                float scale = 1 / sqrtf(squares);
                for (int d = 0; d < KEY_DIM; d++) head[d] *= scale;
            }
            for (c = 0; c < CHANNELS; c++) output[token * CHANNELS + c] = narrow(sums[c]);
        }
#pragma omp for
        for (int64_t s = 0; s < slots; s++)
            for (int back = 1; back <= RING && back <= query_start[s + 1] - query_start[s]; back++)
                memcpy(inputs + s * input_stride + (context[s] - back) % RING * CHANNELS,
                       x + (query_start[s + 1] - back) * x_stride, CHANNELS * sizeof(stored));
    }
}
