/* The sampler and logprobs for CPUs. The references are in ../sampling.py. */
#include "vectors.h"

static float gumbel(uint64_t key, uint32_t position, uint32_t level, uint32_t index) {
    uint32_t a = position, b = level, c = index, d = 0, low = key, high = key >> 32;
    for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
        uint64_t left = (uint64_t)a * 0xD2511F53, right = (uint64_t)c * 0xCD9E8D57;
        a = right >> 32 ^ b ^ low, b = right;
        c = left >> 32 ^ d ^ high, d = left;
    }
    return -logf(-log1pf(-fminf(((float)a + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
}

/* Draw by Gumbel-max among `count` weights, numbered from `first`. Return the winner's number. */
static int draw(const float *weights, int count, uint64_t key, int position, int level, int first) {
    int winner = 0;
    float best = -INFINITY;
    for (int i = 0; i < count; i++) {
        if (weights[i] == 0) continue;
        float score = logf(weights[i]) + gumbel(key, position, level, first + i);
        if (score > best) best = score, winner = i;
    }
    return first + winner;
}

/* The mass of the logits at or above `threshold`, or their count if `weights` is NULL. */
static inline float kept(const floats *x, const floats *weights, int vectors, float threshold) {
    floats sums[4] = {0};
    for (int i = 0; i < vectors; i += 4)
        for (int j = 0; j < 4; j++)
            sums[j] += choose(x[i + j] < threshold, splat(0), weights ? weights[i + j] : splat(1));
    return sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

static inline float float_at_ordinal(uint32_t ordinal) {
    return float_of_bits(ordinal >> 31 ? ordinal & 0x7FFFFFFF : ~ordinal);
}

/* The highest threshold that keeps `goal`, searched bit by bit over the floats in their order. */
static inline float find_threshold(const floats *x, const floats *weights, int vectors,
                                   float goal) {
    uint32_t ordinal = 0;
    for (int bit = 31; bit >= (BFLOAT16 ? 16 : 0); bit--)
        if (kept(x, weights, vectors, float_at_ordinal(ordinal | 1u << bit)) >= goal)
            ordinal |= 1u << bit;
    return float_at_ordinal(ordinal);
}

/* Copy a row to float32. Return its highest logit, or NaN if it contains one. */
static float widen_row(floats *x, const stored *row, int vocab) {
    floats maxima = splat(-INFINITY);
    ints nan = {0};
    for (int i = 0; i < vocab / LANES; i++) {
        floats logit = x[i] = load(row + i * LANES);
        nan |= logit != logit;
        maxima = choose(logit > maxima, logit, maxima);
    }
    float row_max = max_lanes(maxima);
    for (int i = vocab / LANES * LANES; i < vocab; i++) {
        float logit = ((float *)x)[i] = widen(row[i]);
        if (logit != logit) return NAN;
        if (logit > row_max) row_max = logit;
    }
    for (int i = 0; i < LANES; i++)
        if (nan[i]) return NAN;
    return row_max;
}

/* Compute the weights after top-k, top-p and min-p, and their sum (mass) in each block.
 * `x` must be padded to whole blocks. */
static void weigh(floats *weights, float *masses, const floats *x, int vocab, float row_max,
                  float temperature, int top_k, float top_p, float min_p) {
    int blocks = (vocab + VOCAB_BLOCK - 1) / VOCAB_BLOCK, vectors = blocks * (VOCAB_BLOCK / LANES);
    float threshold = -INFINITY;
    if (top_k > 0 && top_k < vocab) threshold = find_threshold(x, NULL, vectors, top_k);
    for (int i = 0; i < vectors; i++)
        weights[i] = choose(x[i] < threshold, splat(0), exp_lanes((x[i] - row_max) / temperature));
    if (top_p < 1)
        threshold = find_threshold(x, weights, vectors,
                                   top_p * kept(x, weights, vectors, threshold));
    for (int block = 0, i = 0; block < blocks; block++) {
        floats mass = {0};
        for (; i < (block + 1) * (VOCAB_BLOCK / LANES); i++) {
            ints dropped = (x[i] < threshold) | (weights[i] < min_p);
            mass += weights[i] = choose(dropped, splat(0), weights[i]);
        }
        masses[block] = sum_lanes(mass);
    }
}

/* The sum of exp(x - row_max). */
static float softmax_total(const floats *x, int vectors, float row_max) {
    floats sums = {0};
    for (int i = 0; i < vectors; i++) sums += exp_lanes(x[i] - row_max);
    return sum_lanes(sums);
}

/* Draw for a drafter whose column i is token ids[i], with the target's blocks and noise. */
static int draw_among(const float *weights, const int32_t *ids, int columns, uint64_t key,
                      int position) {
    int first = 0, last = 0;
    float best = -INFINITY;
    for (int start = 0, end = 0; start < columns; start = end) {
        int block = ids[start] / VOCAB_BLOCK;
        double mass = 0;
        while (end < columns && ids[end] < (block + 1) * VOCAB_BLOCK) mass += weights[end++];
        if (mass == 0) continue;
        float score = logf(mass) + gumbel(key, position, BLOCK_LEVEL, block);
        if (score > best) best = score, first = start, last = end;
    }
    int winner = first;
    best = -INFINITY;
    for (int i = first; i < last; i++) {
        if (weights[i] == 0) continue;
        float score = logf(weights[i]) + gumbel(key, position, TOKEN_LEVEL, ids[i]);
        if (score > best) best = score, winner = i;
    }
    return winner;
}

/* One task samples one logit row. `probabilities` and `ids` are NULL for the target model. */
void sample_draft(int32_t *output, float *probabilities, const int32_t *ids, const stored *logits,
                  const int64_t *slots, const int64_t *positions, const uint64_t *keys,
                  const float *temperatures, const int32_t *top_ks, const float *top_ps,
                  const float *min_ps, int64_t rows, int64_t vocab, int64_t stride) {
    int blocks = (vocab + VOCAB_BLOCK - 1) / VOCAB_BLOCK, padded = blocks * VOCAB_BLOCK;
    int vectors = padded / LANES;
#pragma omp parallel if (rows > 1)
    {
        float *scratch = malloc((2 * padded + blocks) * sizeof(float));
        float *masses = scratch + 2 * padded;
        floats *x = (floats *)scratch, *weights = (floats *)(scratch + padded);
        for (int i = vocab; i < padded; i++) scratch[i] = -INFINITY;
#pragma omp for schedule(dynamic)
        for (int64_t row = 0; row < rows; row++) {
            int64_t slot = slots[row];
            float row_max = widen_row(x, logits + row * stride, vocab);
            float temperature = temperatures[slot];
            if (!isfinite(row_max)) {
                output[row] = probabilities ? 0 : NO_TOKEN;
                if (probabilities) probabilities[row] = 0;
                continue;
            }
            int column = 0;
            if (temperature == 0) {
                while (scratch[column] != row_max) column++;
            } else {
                weigh(weights, masses, x, vocab, row_max, temperature, top_ks[slot], top_ps[slot],
                      min_ps[slot]);
                uint64_t key = keys[slot];
                int position = positions[row];
                if (ids) {
                    column = draw_among((float *)weights, ids, vocab, key, position);
                } else {
                    int first = draw(masses, blocks, key, position, BLOCK_LEVEL, 0) * VOCAB_BLOCK;
                    column = draw((float *)weights + first, VOCAB_BLOCK, key, position,
                                  TOKEN_LEVEL, first);
                }
            }
            output[row] = ids ? ids[column] : column;
            if (probabilities)
                probabilities[row] =
                    expf(scratch[column] - row_max) / softmax_total(x, vectors, row_max);
        }
        free(scratch);
    }
}

void sample(int32_t *output, const stored *logits, const int64_t *slots, const int64_t *positions,
            const uint64_t *keys, const float *temperatures, const int32_t *top_ks,
            const float *top_ps, const float *min_ps, int64_t rows, int64_t vocab, int64_t stride) {
    sample_draft(output, NULL, NULL, logits, slots, positions, keys, temperatures, top_ks, top_ps,
                 min_ps, rows, vocab, stride);
}

/* One task computes one token's log probability. A NaN in the row makes the result NaN. */
void logprobs(float *output, const stored *logits, const int32_t *tokens, int64_t rows,
              int64_t vocab, int64_t stride) {
    int whole = vocab / LANES * LANES;
#pragma omp parallel for if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const stored *x = logits + row * stride;
        floats rest = splat(-INFINITY);
        for (int i = whole; i < vocab; i++) rest[i - whole] = widen(x[i]);
        floats maxima = rest;
        for (int i = 0; i < whole; i += LANES)
            maxima = choose(load(x + i) > maxima, load(x + i), maxima);
        float row_max = max_lanes(maxima);
        floats sums = exp_lanes(rest - row_max);
        for (int i = 0; i < whole; i += LANES) sums += exp_lanes(load(x + i) - row_max);
        output[row] = widen(x[tokens[row] < 0 ? 0 : tokens[row]]) - row_max - logf(sum_lanes(sums));
    }
}
