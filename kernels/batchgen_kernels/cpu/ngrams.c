/* Prompt lookup and the n-gram table for CPUs. The references are in ../ngrams.py. */
#include <stdint.h>
#include <string.h>

#define WINDOW 16
#define FIELD 0xFFFFFF
static const int ORDERS[8] = {1, 2, 3, 4, 6, 8, 12, 16};
static const int MATCH_LEVELS[7] = {1, 2, 3, 4, 6, 10, 20};
static const int ODDS_LEVELS[7] = {1, 32, 64, 128, 256, 512, 1024};

static int matched(const int32_t *row, int end, int last, int most) {
    int count = 0;
    while (count < most && count <= end && row[end - count] == row[last - count]) count++;
    return count;
}

void lookup(int32_t *drafts, int32_t *matches, const int32_t *tokens, const int32_t *lengths,
            int64_t slots, int64_t stride, int64_t count) {
    for (int64_t slot = 0; slot < slots; slot++) {
        const int32_t *row = tokens + slot * stride;
        int last = lengths[slot] - 1, best = 0, source = 0;
        for (int end = last - 1; end >= 0 && best < RANKED_MATCH; end--) {
            int match = matched(row, end, last, RANKED_MATCH);
            if (match > best) best = match, source = end + 1;
        }
        if (!best) continue;
        matches[slot] = matched(row, source - 1, last, LONGEST_MATCH);
        for (int i = 0; i < count; i++)
            drafts[slot * count + i] = row[source + i % (last + 1 - source)];
    }
}

static void load_window(int32_t window[WINDOW], const int32_t *row, int end) {
    for (int age = 0; age < WINDOW; age++) window[age] = age < end ? row[end - 1 - age] : -1;
}

static void hash_contexts(uint64_t hashes[8], const int32_t window[WINDOW]) {
    uint64_t sum = 0;
    for (int age = 0, lane = 0; age < WINDOW; age++) {
        uint64_t term = ((window[age] + 2ull) * WINDOW + age) * 0x5851F42D4C957F2D;
        term = (term ^ (int64_t)term >> 32) * 0x2545F4914F6CDD1D;
        sum += term ^ (int64_t)term >> 29;
        if (age + 1 == ORDERS[lane]) hashes[lane++] = sum;
    }
}

static int level(int value, const int levels[7]) {
    int reached = 0;
    for (int i = 0; i < 7; i++) reached += value >= levels[i];
    return reached;
}

static uint64_t updated(uint64_t entry, uint64_t tag, uint64_t token) {
    int ours = entry >> 32 == tag, right = (entry >> 8 & FIELD) == token;
    int hits = (int)(entry >> 4 & 15) + (ours ? right : -1), misses = (entry & 15) + (ours && !right);
    if (hits <= 0 || (ours && !right && misses > 2 * hits)) return tag << 32 | token << 8 | 16 | ours;
    if (hits > 15 || misses > 15) hits = (hits + 1) / 2, misses /= 2;
    return entry >> 8 << 8 | hits << 4 | misses;
}

void learn(uint64_t *table, const int32_t *tokens, const int32_t *lengths, const int32_t *counts,
           int64_t slots, int64_t stride, int64_t size) {
    for (int64_t slot = 0; slot < slots; slot++) {
        const int32_t *row = tokens + slot * stride;
        for (int end = lengths[slot] - counts[slot]; end < lengths[slot] && row[end] >= 0; end++) {
            int32_t window[WINDOW];
            uint64_t hashes[8];
            load_window(window, row, end);
            hash_contexts(hashes, window);
            for (int lane = 0; lane < 8; lane++) {
                uint64_t *entry = table + (hashes[lane] & (size - 1));
                *entry = updated(*entry, hashes[lane] >> 40, row[end]);
            }
        }
    }
}

void guess(int32_t *drafts, int32_t *buckets, const uint64_t *table, const int32_t *tokens,
           const int32_t *lengths, const int32_t *copied, const int32_t *matches,
           const float *chance, int64_t slots, int64_t stride, int64_t size, int64_t count) {
    for (int64_t slot = 0; slot < slots; slot++) {
        if (!lengths[slot]) continue;
        int32_t window[WINDOW], match = matches[slot];
        load_window(window, tokens + slot * stride, lengths[slot]);
        for (int64_t at = slot * count; at < (slot + 1) * count; at++) {
            uint64_t hashes[8];
            hash_contexts(hashes, window);
            int best = 0, from_table = 0;
            for (int lane = 0; lane < 8; lane++) {
                uint64_t entry = table[hashes[lane] & (size - 1)];
                if (entry >> 32 != hashes[lane] >> 40) continue;
                int hits = entry >> 4 & 15, misses = entry & 15;
                int odds = 64 * hits * ORDERS[lane] / (misses * ORDERS[lane] + 3);
                if (odds >= best) best = odds, from_table = entry >> 8 & FIELD;
            }
            int bucket = 8 * level(match, MATCH_LEVELS) + level(best, ODDS_LEVELS);
            if (!bucket) break;
            int conflict = match && best && from_table != copied[at];
            int overruled = conflict && chance[64 * TABLE_WON + bucket] > chance[64 * LOOKUP_WON + bucket];
            match = match && !overruled ? match + 1 : 0;
            buckets[at] = bucket + 64 * (overruled ? TABLE_WON : conflict);
            memmove(window + 1, window, (WINDOW - 1) * sizeof *window);
            drafts[at] = window[0] = match ? copied[at] : from_table;
        }
    }
}
