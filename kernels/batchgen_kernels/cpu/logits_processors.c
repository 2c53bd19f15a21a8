/* A grammar's bitmask for CPUs, one logit row per task. See ../logits_processors.py. */
#include "vectors.h"

void restrict_logits(stored *logits, const uint32_t *allowed, int64_t rows, int64_t vocab,
                     int64_t logits_stride, int64_t allowed_stride) {
    const stored minus_inf = narrow(-INFINITY);
#pragma omp parallel for if (rows > 1)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t first = 0; first < vocab; first += 32) {
            uint32_t word = allowed[row * allowed_stride + first / 32];
            stored *x = logits + row * logits_stride + first;
            int count = vocab - first < 32 ? vocab - first : 32;
            if (~word)
                for (int i = 0; i < count; i++) x[i] = word >> i & 1 ? x[i] : minus_inf;
        }
}
