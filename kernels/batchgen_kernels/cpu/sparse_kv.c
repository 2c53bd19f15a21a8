/* Chooses the pages that a sparse pass reads, compiled for one GROUP. See sparse_kv.py. */
#include "vectors.h"

static inline int least(int a, int b) { return a < b ? a : b; }

/* Write the attention that each page got from a KV head's group. `row` has room for `pages`,
 * rounded up to whole vectors, and so has `attention`. */
static void add_attention(float *attention, float *row, const float *scores, const int32_t *table,
                          int pages, int64_t heads) {
    int padded = (pages + LANES - 1) / LANES * LANES;
    memset(attention, 0, padded * sizeof(float));
    for (int head = 0; head < GROUP; head++) {
        float top = -INFINITY;
        for (int page = 0; page < padded; page++) {
            row[page] = page < pages ? scores[table[page] * heads + head] : -INFINITY;
            top = row[page] > top ? row[page] : top;
        }
        floats totals = {0}, *x = (floats *)row;
        for (int i = 0; i < padded / LANES; i++) totals += x[i] = exp_lanes(x[i] - top);
        float scale = 1 / (GROUP * sum_lanes(totals));
        for (int page = 0; page < pages; page++) attention[page] += row[page] * scale;
    }
}

/* One task fills one table. */
void choose_pages(int32_t *tables, int32_t *skipped, const float *scores, const int32_t *page_table,
                  const int32_t *first, const int32_t *going, const int32_t *percent,
                  int64_t layers, int64_t slots, int64_t kv_heads, int64_t width, int64_t most,
                  int64_t layer_stride, int64_t table_width) {
#pragma omp parallel
    {
        float *attention = malloc(2 * (table_width + LANES) * sizeof(float));
        int *levels = malloc(table_width * sizeof(int));
#pragma omp for schedule(dynamic, 8)
        for (int64_t task = 0; task < layers * slots * kv_heads; task++) {
            int64_t layer = task / kv_heads / slots, slot = task / kv_heads % slots;
            if (!going[slot]) continue;
            const int32_t *table = page_table + slot * table_width;
            int pages = first[slot] / PAGE_SIZE, wanted = pages * *percent / 100;
            int count = least(least(wanted > FEWEST_PAGES ? wanted : FEWEST_PAGES, most), pages);
            add_attention(attention, attention + table_width + LANES,
                          scores + layer * layer_stride + task % kv_heads * GROUP, table, pages,
                          kv_heads * GROUP);
            int counts[LEVELS] = {0};
            for (int page = 0; page < pages; page++) {
                float level = 1 - LEVELS_PER_NAT * logf(attention[page]);
                levels[page] = level < 1 ? 1 : level < LEVELS - 1 ? (int)level : LEVELS - 1;
                if (!page || page >= pages - RECENT_PAGES) levels[page] = 0;
                counts[levels[page]]++;
            }
            /* Every page below level `last` is kept, and `ties` of that level. */
            int last = 0, ties = count;
            while (counts[last] < ties) ties -= counts[last++];
            int32_t *out = tables + task * width;
            for (int page = 0; page < pages; page++)
                if (levels[page] < last || (levels[page] == last && ties-- > 0))
                    *out++ = table[page];
            for (int later = 0; later < width - most; later++)
                *out++ = table[least(pages + later, table_width - 1)];
            if (!layer && task % kv_heads == 0) skipped[slot] = (pages - count) * PAGE_SIZE;
        }
        free(levels);
        free(attention);
    }
}
