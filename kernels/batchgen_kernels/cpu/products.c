/* A float32 matrix product for AVX2, with weights packed as [panels][inputs][PANEL]. */
#include "vectors.h"

#define PANEL (2 * LANES)
#define ROWS 6          /* Their sums fill 12 of the 16 registers. */
#define DEPTH 768       /* With BLOCK_ROWS, it keeps a block of the input in the L2 cache. */
#define BLOCK_ROWS 96
#define GROUP 6         /* panels in a task */

static inline __attribute__((always_inline)) void
tile(int rows, float *out, int64_t out_stride, const float *x, int64_t x_stride, const float *w,
     int depth, int first, const char *ahead, int ahead_step) {
    floats sums[ROWS][2] = {0};
    for (int k = 0; k < depth; k++, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        floats low = load(w + k * PANEL), high = load(w + k * PANEL + LANES);
        for (int r = 0; r < rows; r++) {
            sums[r][0] += x[r * x_stride + k] * low;
            sums[r][1] += x[r * x_stride + k] * high;
            /* Left to reorder these, GCC spills the sums. */
            __asm__ volatile("" : "+x"(sums[r][0]), "+x"(sums[r][1]));
        }
    }
    for (int r = 0; r < rows; r++)
        for (int half = 0; half < 2; half++) {
            float *to = out + r * out_stride + half * LANES;
            if (!first) sums[r][half] += load(to);
            store(to, sums[r][half]);
        }
}

/* One task multiplies a block of rows by GROUP panels, and fetches each panel during the last. */
void multiply(float *out, const float *x, const float *weights, int64_t tokens, int64_t inputs,
              int64_t panels, int64_t x_stride) {
    int64_t blocks = (tokens + BLOCK_ROWS - 1) / BLOCK_ROWS, groups = (panels + GROUP - 1) / GROUP;
    int64_t block_rows = ((tokens + blocks - 1) / blocks + ROWS - 1) / ROWS * ROWS;
    int64_t width = panels * PANEL, slices = (inputs + DEPTH - 1) / DEPTH;
    int64_t slice = tokens <= ROWS ? inputs : (inputs + slices - 1) / slices;
#pragma omp parallel for schedule(guided)
    for (int64_t task = 0; task < blocks * groups; task++) {
        int64_t top = task / groups * block_rows, left = task % groups * GROUP;
        int64_t bottom = top + block_rows < tokens ? top + block_rows : tokens;
        int64_t right = left + GROUP < panels ? left + GROUP : panels;
        int tiles = (bottom - top + ROWS - 1) / ROWS;
        if (tiles <= 0) continue;
        int step = (PANEL * sizeof(float) + tiles - 1) / tiles;
        for (int64_t start = 0; start < inputs; start += slice) {
            int depth = start + slice < inputs ? slice : inputs - start;
            for (int64_t panel = left; panel < right; panel++) {
                const float *w = weights + (panel * inputs + start) * PANEL;
                int64_t next = panel + 1 < right        ? (panel + 1) * inputs + start
                               : start + depth < inputs ? left * inputs + start + depth
                                                        : right * inputs;
                const char *ahead = tiles > 1 ? (const char *)(weights + next * PANEL)
                                              : (const char *)w + 4096;
                for (int64_t row = top; row < bottom; row += ROWS, ahead += depth * step) {
                    float *to = out + row * width + panel * PANEL;
                    const float *from = x + row * x_stride + start;
#define TILE(n) case n: tile(n, to, width, from, x_stride, w, depth, !start, ahead, step); break;
                    switch (bottom - row < ROWS ? bottom - row : ROWS) {
                        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
                    }
                }
            }
        }
    }
}
