/* The fused layers for CPUs, one token per task. The references are in ../layers.py. */
#include "vectors.h"

static inline float inverse_rms(const stored *x, int64_t width, float eps) {
    floats sums = {0};
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) sums += load(x + i) * load(x + i);
    float total = sum_lanes(sums);
    for (; i < width; i++) total += widen(x[i]) * widen(x[i]);
    return 1 / sqrtf(total / width + eps);
}

void add_norm(stored *restrict normed, stored *stream, const stored *update, const stored *residual,
              const stored *weight, int64_t tokens, int64_t width, int64_t stride, double eps) {
#pragma omp parallel for if (tokens > 16)
    for (int64_t token = 0; token < tokens; token++) {
        const stored *x = residual + token * stride;
        int64_t row = token * width;
        if (update) {
            for (int64_t i = 0; i < width; i++)
                stream[row + i] = narrow(widen(x[i]) + widen(update[row + i]));
            x = stream + row;
        }
        float scale = inverse_rms(x, width, eps);
        for (int64_t i = 0; i < width; i++)
            normed[row + i] = narrow(widen(x[i]) * scale * widen(weight[i]));
    }
}

void silu_mul(stored *restrict output, const stored *gate_up, int64_t tokens, int64_t width) {
#pragma omp parallel for if (tokens > 4)
    for (int64_t token = 0; token < tokens; token++) {
        const stored *gate = gate_up + 2 * token * width, *up = gate + width;
        stored *out = output + token * width;
        int64_t i = 0;
        for (; i + LANES <= width; i += LANES) {
            floats x = load(gate + i), small = exp_lanes(choose(x < 0, x, -x));
            floats product = x * choose(x < 0, small, splat(1)) / (1 + small) * load(up + i);
            store(out + i, product);
        }
        for (; i < width; i++)
            out[i] = narrow(widen(gate[i]) / (1 + expf(-widen(gate[i]))) * widen(up[i]));
    }
}

static inline void rotate(stored *restrict out, const stored *x, const float *rotation,
                          const stored *weight, float eps) {
    enum { HALF = HEAD_DIM / 2 };
    float wide[HEAD_DIM], scale = weight ? inverse_rms(x, HEAD_DIM, eps) : 1;
    for (int d = 0; d < HEAD_DIM; d++) wide[d] = widen(x[d]);
    if (weight)
        for (int d = 0; d < HEAD_DIM; d++) wide[d] *= scale * widen(weight[d]);
    for (int d = 0; d < HALF; d++) {
        out[d] = narrow(wide[d] * rotation[d] - wide[HALF + d] * rotation[HALF + d]);
        out[HALF + d] = narrow(wide[HALF + d] * rotation[d] + wide[d] * rotation[HALF + d]);
    }
}

/* The caches are in the layout that attention.c reads. */
void rotate_and_store(stored *query, const stored *qkv, const float *rotations, const stored *norms,
                      stored *keys, stored *values, const int64_t *slot_mapping, int64_t tokens,
                      int64_t heads, int64_t kv_heads, double eps) {
#pragma omp parallel for if (tokens > 16)
    for (int64_t token = 0; token < tokens; token++) {
        const stored *x = qkv + token * (heads + 2 * kv_heads) * HEAD_DIM;
        const float *rotation = rotations + token * HEAD_DIM;
        for (int64_t head = 0; head < heads; head++, x += HEAD_DIM)
            rotate(query + (token * heads + head) * HEAD_DIM, x, rotation, norms, eps);
        for (int64_t head = 0; head < kv_heads; head++, x += HEAD_DIM) {
            int64_t page = (slot_mapping[token] / PAGE_SIZE * kv_heads + head) * PAGE_SIZE * HEAD_DIM;
            int64_t offset = slot_mapping[token] % PAGE_SIZE;
            stored key[HEAD_DIM];
            rotate(key, x, rotation, norms ? norms + HEAD_DIM : NULL, eps);
            for (int d = 0; d < HEAD_DIM; d++) keys[page + d * PAGE_SIZE + offset] = key[d];
            memcpy(values + page + offset * HEAD_DIM, x + kv_heads * HEAD_DIM, sizeof key);
        }
    }
}
