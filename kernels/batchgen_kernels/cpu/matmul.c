/* A matmul with weights packed as [panels][words][PANEL].
 *
 * A panel is PANEL output columns. A word is one float32 input, or two bfloat16 ones. An output
 * always sums its words in the same order, so a row's result doesn't depend on the batch.
 */
#include "vectors.h"

#define VECTORS (PANEL / LANES)
#define BLOCK_ROWS 96   /* BLOCK_ROWS x DEPTH words of the input stay in the L2 cache. */
#define GROUP (96 / PANEL) /* panels in a task */

#if BFLOAT16
#define ROWS 8
#define DEPTH INT32_MAX /* K is not sliced: a bfloat16 output would round the partial sums. */
#define MADD(sum, x, w) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x))
#else
#define ROWS 6 /* Their sums fill 12 of AVX2's 16 registers, or 24 of AVX-512's 32. */
#define DEPTH (LANES == 16 ? 128 : 768)
/* The empty asm keeps GCC from reordering the multiply-adds, which would spill the sums. */
#define MADD(sum, x, w) sum += x * w; __asm__ volatile("" : "+v"(sum))
#endif

static inline __attribute__((always_inline)) void
tile(int rows, stored *out, int64_t out_stride, const stored *start, int64_t start_stride,
     const int32_t *x, int64_t x_stride, const floats *w, int depth, const char *ahead, int step) {
    floats sums[ROWS * VECTORS] = {0};
#pragma GCC unroll 24
    for (int i = 0; i < VECTORS * rows; i++)
        if (start) sums[i] = load(start + i / VECTORS * start_stride + i % VECTORS * LANES);
    for (int k = 0; k < depth; k++, ahead += step) {
        for (int line = 0; line < PANEL / 16; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
        floats weights[VECTORS];
        for (int v = 0; v < VECTORS; v++) weights[v] = w[VECTORS * k + v];
#pragma GCC unroll 8
        for (int r = 0; r < rows; r++) {
            floats word = (floats)(x[r * x_stride + k] + (ints){0});
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) {
                MADD(sums[r * VECTORS + v], word, weights[v]);
            }
        }
    }
#pragma GCC unroll 24
    for (int i = 0; i < VECTORS * rows; i++)
        store(out + i / VECTORS * out_stride + i % VECTORS * LANES, sums[i]);
}

/* One task multiplies a block of rows by GROUP panels, prefetching the next panel as it goes. */
void multiply(stored *out, const int32_t *x, const int32_t *weights, const stored *bias, int64_t tokens,
              int64_t words, int64_t panels) {
    int64_t blocks = (tokens + BLOCK_ROWS - 1) / BLOCK_ROWS, groups = (panels + GROUP - 1) / GROUP;
    int64_t block_rows = ((tokens + blocks - 1) / blocks + ROWS - 1) / ROWS * ROWS;
    int64_t width = panels * PANEL, slices = (words + DEPTH - 1) / DEPTH;
    int64_t slice = tokens <= ROWS ? words : (words + slices - 1) / slices;
#pragma omp parallel for schedule(guided)
    for (int64_t task = 0; task < blocks * groups; task++) {
        int64_t top = task / groups * block_rows, left = task % groups * GROUP;
        int64_t bottom = top + block_rows < tokens ? top + block_rows : tokens;
        int64_t right = left + GROUP < panels ? left + GROUP : panels;
        int tiles = (bottom - top + ROWS - 1) / ROWS;
        if (tiles <= 0) continue;
        int step = (PANEL * sizeof *weights + tiles - 1) / tiles;
        for (int64_t start = 0; start < words; start += slice) {
            int depth = start + slice < words ? slice : words - start;
            for (int64_t panel = left; panel < right; panel++) {
                const floats *w = (const floats *)(weights + (panel * words + start) * PANEL);
                int64_t next = panel + 1 < right       ? (panel + 1) * words + start
                               : start + depth < words ? left * words + start + depth
                                                       : right * words;
                const char *ahead = tiles > 1 ? (const char *)(weights + next * PANEL)
                                              : (const char *)w + 4096;
                for (int64_t row = top; row < bottom; row += ROWS, ahead += depth * step) {
                    stored *to = out + row * width + panel * PANEL;
                    const stored *sums = start ? to : bias ? bias + panel * PANEL : NULL;
                    const int32_t *from = x + row * words + start;
#define TILE(n) \
    case n: tile(n, to, width, sums, start ? width : 0, from, words, w, depth, ahead, step); break;
                    switch (bottom - row < ROWS ? bottom - row : ROWS) {
                        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
#if ROWS == 8
                        TILE(7) TILE(8)
#endif
                    }
                }
            }
        }
    }
}
