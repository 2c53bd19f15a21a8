/* Paged attention for CPUs, compiled for one HEAD_DIM and GROUP.
 *
 * A page of keys is stored [HEAD_DIM][PAGE_SIZE], so one vector holds one dimension of many
 * positions and a score needs no sum across lanes. Values are stored [PAGE_SIZE][HEAD_DIM].
 *
 * Tiles that read the same pages go through them together, a block at a time, so a shared prefix
 * comes from memory once. Each tile still follows its own page table and adds in the same order.
 * So the company that it keeps changes only the speed, and no bit of its result.
 */
#include "vectors.h"

#define PAGE_ITEMS (PAGE_SIZE * HEAD_DIM)
#define PAGE_VECTORS (PAGE_SIZE / LANES)
/* The (query, head) pairs of a tile. Their sums must fit in registers. */
#define ROWS (GROUP % 3 == 0 ? 3 : 4)
#define SPAN (LANES == 16 && HEAD_DIM % 64 == 0 ? 4 : HEAD_DIM % (2 * LANES) == 0 ? 2 : 1)
/* The pages that are scored at once: enough sums to hide the latency of a multiply-add. */
#define KEY_PAGES (LANES == 16 ? 4 : 1)
/* The positions of a block of values, which stays in the first-level cache. */
#define VALUE_BLOCK (HEAD_DIM > 128 ? PAGE_SIZE : 4 * PAGE_SIZE)
#define LINE_DIMS (int)(64 / (PAGE_SIZE * sizeof(stored))) /* of a page, in one cache line */
#define MAX_TILES 16 /* in one task */
#define TASKS_PER_THREAD 2

enum { CAUSAL, BLOCK }; /* as in `Mask` */

typedef struct {
    const int32_t *pages;
    int index, length, fed;
} Slot;

/* A slot's (query, head) pairs of one KV head, from `first_pair` on. */
typedef struct {
    const Slot *slot;
    int first_pair;
} TilePlace;

/* The positions [begin, end) of one KV head that a tile reads. */
typedef struct {
    const stored *keys, *values;
    const int32_t *pages;
    int64_t page_stride;
    int begin, end;
} Context;

typedef struct {
    float q[ROWS][HEAD_DIM], sums[ROWS][HEAD_DIM], totals[ROWS], sink[ROWS];
    int first[ROWS], last[ROWS]; /* the positions that each row sees */
    stored *out[ROWS];
    float *noted[ROWS]; /* where a row's score of page 0 goes, or NULL */
    float *scores; /* [ROWS][width] */
    Context context;
} Tile;

static inline int least(int a, int b) { return a < b ? a : b; }
static inline int most(int a, int b) { return a > b ? a : b; }

/* Score KEY_PAGES pages from `start` on. Any outside the tile's context repeat one inside it.
 * Of each next page it prefetches cache line `turn`, and every `turns`-th one after that. The first
 * values come after the last keys. */
static inline void score(Tile *tile, int start, int64_t width, int turn, int turns) {
    Context c = tile->context;
    int first = c.begin / PAGE_SIZE, last = (c.end - 1) / PAGE_SIZE, page[KEY_PAGES];
    if (start > last || start + KEY_PAGES <= first) return;
    const stored *k[KEY_PAGES], *next[KEY_PAGES];
    for (int p = 0; p < KEY_PAGES; p++) {
        page[p] = most(least(start + p, last), first);
        k[p] = c.keys + c.pages[page[p]] * c.page_stride;
        next[p] = start + KEY_PAGES > last
                      ? c.values + c.pages[least(first + p, last)] * c.page_stride
                      : c.keys + c.pages[least(page[p] + KEY_PAGES, last)] * c.page_stride;
    }
    floats sums[ROWS][KEY_PAGES][PAGE_VECTORS] = {0};
    for (int d = 0; d < HEAD_DIM; d++) {
        /* Pages are scattered, so the hardware prefetcher can't predict the next ones. */
        if (d == turn * LINE_DIMS) {
            for (int p = 0; p < KEY_PAGES; p++) __builtin_prefetch(next[p] + d * PAGE_SIZE, 0, 2);
            turn += turns;
        }
        for (int p = 0; p < KEY_PAGES; p++)
            for (int i = 0; i < PAGE_VECTORS; i++) {
                floats column = load(k[p] + d * PAGE_SIZE + i * LANES);
                for (int r = 0; r < ROWS; r++) sums[r][p][i] += tile->q[r][d] * column;
            }
    }
    for (int r = 0; r < ROWS; r++)
        for (int p = 0; p < KEY_PAGES; p++)
            for (int i = 0; i < PAGE_VECTORS; i++)
                *(floats *)(tile->scores + r * width + page[p] * PAGE_SIZE + i * LANES) =
                    sums[r][p][i];
}

/* Write the highest score of each page, up to position `last`. */
static inline void note_pages(Context c, const float *scores, int last, float *noted, int heads) {
    for (int page = 0; page <= last / PAGE_SIZE; page++) {
        const float *x = scores + page * PAGE_SIZE;
        float top = x[0];
        if ((page + 1) * PAGE_SIZE <= last) {
            floats tops = *(const floats *)x;
            for (int i = LANES; i < PAGE_SIZE; i += LANES)
                tops = choose(*(const floats *)(x + i) > tops, *(const floats *)(x + i), tops);
            top = max_lanes(tops);
        } else {
            for (int i = 1; i <= last % PAGE_SIZE; i++) top = x[i] > top ? x[i] : top;
        }
        noted[(int64_t)c.pages[page] * heads] = top;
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

/* Add the weighted values of the block that begins at `start` to the tile's sums.
 * It prefetches the next block's position `turn`, and every `turns`-th one after that. So memory is
 * busy during both halves of the arithmetic, which hides that of drafts. */
static inline void add_values(Tile *tile, int start, int64_t width, int turn, int turns) {
    Context c = tile->context;
    int begin = most(start, c.begin), end = least(start + VALUE_BLOCK, c.end);
    const float *weights = tile->scores;
    for (int d = 0; d < HEAD_DIM && begin < end; d += SPAN * LANES) {
        floats sums[ROWS][SPAN];
        for (int r = 0; r < ROWS; r++)
            for (int i = 0; i < SPAN; i++) sums[r][i] = *(floats *)(tile->sums[r] + d + i * LANES);
        for (int position = begin, due = begin + turn; position < end;) {
            int page = position / PAGE_SIZE, stop = least((page + 1) * PAGE_SIZE, end);
            const stored *v = c.values + c.pages[page] * c.page_stride + d;
            int next = least(page + VALUE_BLOCK / PAGE_SIZE, (c.end - 1) / PAGE_SIZE);
            int64_t ahead = (c.pages[next] - c.pages[page]) * c.page_stride;
            for (v += position % PAGE_SIZE * HEAD_DIM; position < stop; position++, v += HEAD_DIM) {
                if (position == due) {
                    for (int i = 0; i < SPAN * LANES; i += 64 / sizeof(stored))
                        __builtin_prefetch(v + ahead + i, 0, 2);
                    due += turns;
                }
                for (int i = 0; i < SPAN; i++) {
                    floats x = load(v + i * LANES);
                    for (int r = 0; r < ROWS; r++) sums[r][i] += weights[r * width + position] * x;
                }
            }
        }
        for (int r = 0; r < ROWS; r++)
            for (int i = 0; i < SPAN; i++) *(floats *)(tile->sums[r] + d + i * LANES) = sums[r][i];
    }
}

/* The tiles that read the same page take turns to prefetch, which hides it best. */
static inline int end_of_run(const Tile *tiles, int from, int count, int page) {
    int to = from + 1;
    while (to < count && tiles[to].context.pages[page] == tiles[from].context.pages[page]) to++;
    return to;
}

static void attend(Tile *tiles, int count, int64_t width, float softcap, int heads) {
    int begin = INT32_MAX, end = 0;
    for (int t = 0; t < count; t++) {
        begin = least(begin, tiles[t].context.begin);
        end = most(end, tiles[t].context.end);
    }
    for (int page = begin / PAGE_SIZE; page * PAGE_SIZE < end; page += KEY_PAGES)
        for (int from = 0, to; from < count; from = to) {
            to = end_of_run(tiles, from, count, page);
            for (int t = from; t < to; t++) score(tiles + t, page, width, t - from, to - from);
        }
    for (Tile *tile = tiles; tile < tiles + count; tile++)
        for (int r = 0; r < ROWS; r++) {
            float *row = tile->scores + r * width;
            if (tile->noted[r]) note_pages(tile->context, row, tile->last[r], tile->noted[r], heads);
            tile->totals[r] =
                weigh(tile->context, row, tile->first[r], tile->last[r], softcap, tile->sink[r]);
        }
    for (int start = begin / PAGE_SIZE * PAGE_SIZE; start < end; start += VALUE_BLOCK)
        for (int from = 0, to; from < count; from = to) {
            to = end_of_run(tiles, from, count, start / PAGE_SIZE);
            for (int t = from; t < to; t++) add_values(tiles + t, start, width, t - from, to - from);
        }
    for (Tile *tile = tiles; tile < tiles + count; tile++)
        for (int r = 0; r < ROWS; r++)
            for (int d = 0; d < HEAD_DIM; d++)
                tile->out[r][d] = narrow(tile->sums[r][d] / tile->totals[r]);
}

static int shared_pages(const Slot *a, const Slot *b) {
    int page = 0, limit = least(a->length, b->length) / PAGE_SIZE;
    while (page < limit && a->pages[page] == b->pages[page]) page++;
    return page;
}

/* The order of the page tables, which puts slots with a common prefix side by side. */
static int compare_slots(const void *left, const void *right) {
    const Slot *a = left, *b = right;
    int page = shared_pages(a, b);
    if (page < least(a->length, b->length) / PAGE_SIZE) return a->pages[page] - b->pages[page];
    return a->length - b->length;
}

/* Whether at least half of both contexts is the same pages. A window reads no common prefix. */
static int go_together(const Slot *a, const Slot *b, int64_t window) {
    int longest = most(a->length, b->length);
    if (a == b || (window && window < longest)) return a == b;
    return 2 * PAGE_SIZE * shared_pages(a, b) >= longest;
}

/* Cut the tiles into tasks of about equal size within each run that goes together. Write each
 * task's first tile, and then `count`, to `starts`. Return the number of tasks. */
static int cut_tasks(const TilePlace *places, int count, int limit, int64_t window, int *starts) {
    int tasks = 0;
    for (int begin = 0, end = 1; begin < count; begin = end++) {
        while (end < count && go_together(places[end - 1].slot, places[end].slot, window)) end++;
        int64_t run = end - begin, parts = (run + limit - 1) / limit;
        for (int part = 0; part < parts; part++) starts[tasks++] = begin + part * run / parts;
    }
    starts[tasks] = count;
    return tasks;
}

/* A task attends from a few tiles to one KV head. Returns the tasks for each head. */
int paged_attention(stored *output, const stored *query, const stored *keys, const stored *values,
                    const int32_t *page_table, const int32_t *query_start, const int32_t *context,
                    float *page_scores, const int32_t *scores_wanted, int64_t slots,
                    int64_t kv_heads, int64_t token_stride, int64_t head_stride, int64_t table_stride,
                    int64_t table_head_stride, int64_t page_stride, double scale, int64_t window,
                    double softcap, const float *sinks, int64_t mask, int64_t threads) {
    Slot active[slots];
    int count = 0, tiles = 0, longest = 0;
    for (int s = 0; s < slots; s++) {
        int fed = query_start[s + 1] - query_start[s];
        if (!fed) continue;
        active[count++] = (Slot){page_table + s * table_stride, s, context[s], fed};
        tiles += (fed * GROUP + ROWS - 1) / ROWS;
        longest = most(longest, context[s]);
    }
    qsort(active, count, sizeof(Slot), compare_slots);
    TilePlace *places = malloc(tiles * sizeof(TilePlace)), *place = places;
    for (const Slot *slot = active; slot < active + count; slot++)
        for (int pair = 0; pair < slot->fed * GROUP; pair += ROWS)
            *place++ = (TilePlace){slot, pair};
    int limit = most(least(tiles * kv_heads / (TASKS_PER_THREAD * threads), MAX_TILES), 1);
    int *starts = malloc((tiles + 1) * sizeof(int));
    int tasks = cut_tasks(places, tiles, limit, window, starts);
    /* An odd number of cache lines, so that the rows fall into different sets of the cache. */
    int64_t width = ((longest + PAGE_SIZE - 1) / PAGE_SIZE | 1) * PAGE_SIZE;

#pragma omp parallel
    {
        float *scores = aligned_alloc(64, limit * ROWS * width * sizeof(float));
        Tile *own = malloc(limit * sizeof(Tile));
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < tasks * kv_heads; task++) {
            int64_t kv_head = task % kv_heads;
            int start = starts[task / kv_heads], size = starts[task / kv_heads + 1] - start;
            for (int t = 0; t < size; t++) {
                Tile *tile = own + t;
                Slot slot = *places[start + t].slot;
                for (int r = 0; r < ROWS; r++) {
                    /* A short tile repeats its last pair. */
                    int pair = least(places[start + t].first_pair + r, slot.fed * GROUP - 1);
                    int64_t token = query_start[slot.index] + pair / GROUP;
                    int64_t head = kv_head * GROUP + pair % GROUP;
                    const stored *from = query + token * token_stride + head * head_stride;
                    for (int d = 0; d < HEAD_DIM; d++)
                        tile->q[r][d] = widen(from[d]) * (float)scale;
                    tile->out[r] = output + (token * kv_heads * GROUP + head) * HEAD_DIM;
                    tile->sink[r] = sinks ? sinks[head] : -INFINITY;
                    int position = slot.length - slot.fed + pair / GROUP;
                    int noted = page_scores && *scores_wanted && position == slot.length - 1;
                    tile->noted[r] = noted ? page_scores + head : NULL;
                    int window_end = mask == CAUSAL ? position + 1 : slot.length - slot.fed;
                    tile->last[r] = mask == BLOCK ? slot.length - 1 : position;
                    tile->first[r] = window && window_end > window ? window_end - window : 0;
                }
                memset(tile->sums, 0, sizeof tile->sums);
                tile->scores = scores + t * ROWS * width;
                tile->context = (Context){
                    keys + kv_head * PAGE_ITEMS, values + kv_head * PAGE_ITEMS,
                    slot.pages + kv_head * table_head_stride, page_stride, tile->first[0],
                    tile->last[ROWS - 1] + 1};
            }
            attend(own, size, width, softcap, kv_heads * GROUP);
        }
        free(own);
        free(scores);
    }
    free(starts);
    free(places);
    return tasks;
}
