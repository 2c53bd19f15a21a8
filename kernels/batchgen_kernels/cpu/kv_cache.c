/* The KV write for CPUs, in the layout that attention.c reads. One task copies one token. */
#include "vectors.h"

void write_kv(const stored *key, const stored *value, stored *keys, stored *values,
              const int64_t *slot_mapping, int64_t tokens, int64_t kv_heads, int64_t key_token_stride,
              int64_t key_head_stride, int64_t value_token_stride, int64_t value_head_stride,
              int64_t page_stride) {
#pragma omp parallel for if (tokens > 16)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t head = 0; head < kv_heads; head++) {
            int64_t page = slot_mapping[token] / PAGE_SIZE * page_stride + head * PAGE_SIZE * HEAD_DIM;
            int64_t offset = slot_mapping[token] % PAGE_SIZE;
            const stored *k = key + token * key_token_stride + head * key_head_stride;
            const stored *v = value + token * value_token_stride + head * value_head_stride;
            for (int d = 0; d < HEAD_DIM; d++) keys[page + d * PAGE_SIZE + offset] = k[d];
            memcpy(values + page + offset * HEAD_DIM, v, HEAD_DIM * sizeof(stored));
        }
}
