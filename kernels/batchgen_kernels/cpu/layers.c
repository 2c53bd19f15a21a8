/* The fused layers for CPUs, one token per task. The references are in ../layers.py. */
#include "vectors.h"

/* A norm's weight, which may be in float32 though the model is not. */
#if WIDE_GAINS
typedef float gain;
#define widen_gain(x) (x)
#else
typedef stored gain;
#define widen_gain widen
#endif

static inline float inverse_rms(const stored *x, int64_t width, float eps) {
    floats sums = {0};
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) sums += load(x + i) * load(x + i);
    float total = sum_lanes(sums);
    for (; i < width; i++) total += widen(x[i]) * widen(x[i]);
    return 1 / sqrtf(total / width + eps);
}

/* With `update_weight`, the update is normed first. */
void add_norm(stored *restrict normed, stored *stream, const stored *update, const stored *residual,
              const gain *weight, const gain *update_weight, const float *stream_scale,
              int64_t tokens, int64_t width, int64_t stride, double eps) {
#pragma omp parallel for if (tokens > 16)
    for (int64_t token = 0; token < tokens; token++) {
        const stored *x = residual + token * stride;
        int64_t row = token * width;
        if (update) {
            float factor = stream_scale ? *stream_scale : 1;
            float scale = update_weight ? inverse_rms(update + row, width, eps) : 1;
            for (int64_t i = 0; i < width; i++) {
                float added = widen(update[row + i]);
                if (update_weight) added *= scale * widen_gain(update_weight[i]);
                stream[row + i] = narrow((widen(x[i]) + added) * factor);
            }
            x = stream + row;
        }
        float scale = inverse_rms(x, width, eps);
        for (int64_t i = 0; i < width; i++)
            normed[row + i] = narrow(widen(x[i]) * scale * widen_gain(weight[i]));
    }
}

void silu_mul(stored *restrict output, const stored *gate_up, int64_t tokens, int64_t width,
              double slope, double cubic) {
    float linear = slope, third = slope * cubic;
#pragma omp parallel for if (tokens > 4)
    for (int64_t token = 0; token < tokens; token++) {
        const stored *gate = gate_up + 2 * token * width, *up = gate + width;
        stored *out = output + token * width;
        int64_t i = 0;
        for (; i + LANES <= width; i += LANES) {
            floats x = load(gate + i);
            store(out + i, x * sigmoid_lanes(x * (linear + third * x * x)) * load(up + i));
        }
        for (; i < width; i++) {
            float x = widen(gate[i]);
            out[i] = narrow(x / (1 + expf(-x * (linear + third * x * x))) * widen(up[i]));
        }
    }
}

void gate_heads(stored *restrict output, const stored *all_x, const stored *gates,
                const gain *weight, int64_t tokens, int64_t heads, int64_t token_stride,
                int64_t head_stride, double eps) {
#pragma omp parallel for if (tokens > 16)
    for (int64_t row = 0; row < tokens * heads; row++) {
        const stored *x = all_x + row * HEAD_DIM;
        const stored *gate = gates + row / heads * token_stride + row % heads * head_stride;
        float scale = weight ? inverse_rms(x, HEAD_DIM, eps) : 1, factors[HEAD_DIM];
        for (int d = 0; d < HEAD_DIM; d++)
            factors[d] = weight ? scale * widen_gain(weight[d]) * widen(gate[d]) : 1;
        for (int d = 0; d < HEAD_DIM; d += LANES)
            store(output + row * HEAD_DIM + d,
                  load(x + d) * *(floats *)(factors + d) * sigmoid_lanes(load(gate + d)));
    }
}

static inline void rotate(stored *restrict out, const stored *x, const float *rotation, int half,
                          const gain *weight, float eps) {
    float wide[HEAD_DIM], scale = weight ? inverse_rms(x, HEAD_DIM, eps) : 1;
    for (int d = 0; d < HEAD_DIM; d++) wide[d] = widen(x[d]);
    if (weight)
        for (int d = 0; d < HEAD_DIM; d++) wide[d] *= scale * widen_gain(weight[d]);
    for (int d = 0; d < half; d++) {
        out[d] = narrow(wide[d] * rotation[d] - wide[half + d] * rotation[half + d]);
        out[half + d] = narrow(wide[half + d] * rotation[d] + wide[d] * rotation[half + d]);
    }
    for (int d = 2 * half; d < HEAD_DIM; d++) out[d] = narrow(wide[d]);
}

/* The caches are in the layout that attention.c reads. */
void rotate_and_store(stored *query, const stored *qkv, const float *rotations, const gain *norms,
                      stored *keys, stored *values, const int64_t *slot_mapping, int64_t tokens,
                      int64_t heads, int64_t kv_heads, int64_t page_stride, int64_t half,
                      int64_t gated, int64_t values_are_keys, int64_t norms_values, double eps) {
    int64_t to_value = values_are_keys ? 0 : kv_heads * HEAD_DIM;
#pragma omp parallel for if (tokens > 16)
    for (int64_t token = 0; token < tokens; token++) {
        const stored *x = qkv + token * ((heads * (1 + gated) + kv_heads) * HEAD_DIM + to_value);
        const float *rotation = rotations + token * 2 * half;
        for (int64_t head = 0; head < heads; head++, x += (1 + gated) * HEAD_DIM)
            rotate(query + (token * heads + head) * HEAD_DIM, x, rotation, half, norms, eps);
        for (int64_t head = 0; head < kv_heads; head++, x += HEAD_DIM) {
            int64_t page = slot_mapping[token] / PAGE_SIZE * page_stride + head * PAGE_SIZE * HEAD_DIM;
            int64_t offset = slot_mapping[token] % PAGE_SIZE;
            stored key[HEAD_DIM], *value = values + page + offset * HEAD_DIM;
            rotate(key, x, rotation, half, norms ? norms + HEAD_DIM : NULL, eps);
            for (int d = 0; d < HEAD_DIM; d++) keys[page + d * PAGE_SIZE + offset] = key[d];
            memcpy(value, x + to_value, sizeof key);
            if (norms_values) {
                float scale = inverse_rms(value, HEAD_DIM, eps);
                for (int d = 0; d < HEAD_DIM; d++) value[d] = narrow(widen(value[d]) * scale);
            }
        }
    }
}
