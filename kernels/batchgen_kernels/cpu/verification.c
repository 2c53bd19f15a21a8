/* The verification kernel for CPUs. It follows the twin in ../verification.py. */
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

/* The index of the Gumbel-max winner among `count` weights, whose noise starts at `first`. */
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

/* The mass of the logits at or above `cut`, or without weights their number. */
static inline float kept(const floats *x, const floats *weights, int vectors, float cut) {
    floats sums[4] = {0};
    for (int i = 0; i < vectors; i += 4)
        for (int j = 0; j < 4; j++)
            sums[j] += choose(x[i + j] < cut, splat(0), weights ? weights[i + j] : splat(1));
    return sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

static inline float float_at_rank(uint32_t rank) {
    return float_of_bits(rank >> 31 ? rank & 0x7FFFFFFF : ~rank);
}

/* The highest cut that keeps `goal`, found a bit at a time. */
static inline float find_cut(const floats *x, const floats *weights, int vectors, float goal) {
    uint32_t rank = 0;
    for (int bit = 31; bit >= (BFLOAT16 ? 16 : 0); bit--)
        if (kept(x, weights, vectors, float_at_rank(rank | 1u << bit)) >= goal) rank |= 1u << bit;
    return float_at_rank(rank);
}

/* One task samples one row of logits. */
void sample(int32_t *output, const stored *logits, const int64_t *slots, const int64_t *positions,
            const uint64_t *keys, const float *temperatures, const int32_t *top_ks,
            const float *top_ps, const float *min_ps, int64_t rows, int64_t vocab, int64_t stride) {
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
            for (int i = 0; i < vocab; i++) scratch[i] = widen(logits[row * stride + i]);
            floats peaks = splat(-INFINITY);
            for (int i = 0; i < vectors; i++) {
                floats logit = choose(x[i] == x[i], x[i], splat(INFINITY));
                peaks = choose(logit > peaks, logit, peaks);
            }
            int64_t slot = slots[row];
            float peak = max_lanes(peaks), temperature = temperatures[slot];
            if (!isfinite(peak)) {
                output[row] = NO_TOKEN;
                continue;
            }
            if (temperature == 0) {
                int token = 0;
                while (scratch[token] != peak) token++;
                output[row] = token;
                continue;
            }

            float cut = -INFINITY;
            if (top_ks[slot] > 0 && top_ks[slot] < vocab)
                cut = find_cut(x, NULL, vectors, top_ks[slot]);
            for (int i = 0; i < vectors; i++)
                weights[i] = choose(x[i] < cut, splat(0), exp_lanes((x[i] - peak) / temperature));
            if (top_ps[slot] < 1)
                cut = find_cut(x, weights, vectors, top_ps[slot] * kept(x, weights, vectors, cut));
            for (int block = 0, i = 0; block < blocks; block++) {
                floats mass = {0};
                for (; i < (block + 1) * (VOCAB_BLOCK / LANES); i++) {
                    ints dropped = (x[i] < cut) | (weights[i] < min_ps[slot]);
                    mass += weights[i] = choose(dropped, splat(0), weights[i]);
                }
                masses[block] = sum_lanes(mass);
            }
            int first = draw(masses, blocks, keys[slot], positions[row], BLOCK_LEVEL, 0) * VOCAB_BLOCK;
            output[row] = draw((float *)weights + first, VOCAB_BLOCK, keys[slot], positions[row],
                               TOKEN_LEVEL, first);
        }
        free(scratch);
    }
}
