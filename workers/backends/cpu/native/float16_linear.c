// Linear layers and embeddings in float32 with AVX2, on float16 tiles laid out as [depth, column].

#include "kernels.h"

#if FLOAT16_LINEAR
#include <assert.h>
#include <immintrin.h>

#define LANES 8
#define VECTORS (COLUMNS / LANES)
#define ROWS 3 // in a product: their sums, their inputs and one vector of weights fill the registers
typedef uint16_t stored;

#include "linear.h"

// Meanwhile it fetches `step` bytes from `wanted` on, for each unit of the depth.
INLINE void multiply(const int rows, const float *x, const stored *tile, int64_t depth, float out[][COLUMNS],
                     const char *wanted, int64_t step) {
  __m256 sums[ROWS][VECTORS] = {0};
  for (int64_t k = 0; k < depth; k++, tile += COLUMNS, wanted += step) {
    __m256 inputs[ROWS];
    _mm_prefetch(wanted, _MM_HINT_T1);
    UNROLLED for (int row = 0; row < rows; row++) inputs[row] = _mm256_set1_ps(x[row * depth + k]);
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      __m256 weights = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)tile + v));
      UNROLLED for (int row = 0; row < rows; row++) sums[row][v] = _mm256_fmadd_ps(inputs[row], weights, sums[row][v]);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int v = 0; v < VECTORS; v++) _mm256_storeu_ps(out[row] + v * LANES, sums[row][v]);
}

// A row's result does not depend on the rows beside it.
void linear(const layer *a, range all, int64_t task, claim *hold) {
  int64_t depth = a->depth, width = a->width, size = depth * COLUMNS, outputs = outputs_of(a);
  int64_t tiles = parts(width, outputs), tile = task % tiles, slab = slab_of(all);
  int64_t first = all.first + task / tiles * slab, rows = least(slab, all.end - first);
  const stored *weights = a->tiles + tile * size;
  float sums[MOST_ROWS][COLUMNS];
  // Each pass fetches its share of the next tile, so that memory and arithmetic overlap.
  const char *wanted = (const char *)(weights + size);
  int64_t step = parts(CACHE_LINE, parts(rows, ROWS));
  for (int64_t top = 0; top < rows; top += ROWS, wanted += step * depth) {
    if (is_overtaken(hold)) return;
    const float *x = a->x + (first + top) * depth;
    // The sums stay in registers only if the compiler knows how many there are.
    switch (least(ROWS, rows - top)) {
      case 1: multiply(1, x, weights, depth, sums + top, wanted, step); break;
      case 2: multiply(2, x, weights, depth, sums + top, wanted, step); break;
      case 3: multiply(3, x, weights, depth, sums + top, wanted, step); break;
    }
  }
  for (int64_t row = 0; row < rows; row++) {
    float *sum = sums[row];
    if (a->bias)
      for (int i = 0; i < COLUMNS; i++) sum[i] += a->bias[tile * COLUMNS + i];
    if (a->is_gated)
#pragma omp simd
      for (int i = 0; i < COLUMNS / 2; i++) sum[i] = sum[i] / (1 + exponential(-sum[i])) * sum[COLUMNS / 2 + i];
  }
  int64_t kept = least(outputs, width - tile * outputs);
  if (may_write(hold))
    for (int64_t row = 0; row < rows; row++)
      memcpy(a->out + (first + row) * width + tile * outputs, sums[row], kept * sizeof(float));
}

ROW_KERNEL(look_up, 8, const int64_t *tokens; float *out; const stored *tiles; int64_t depth, count) {
  int64_t token = a.tokens[row];
  assert(0 <= token && token < a.count);
  const stored *column = a.tiles + token / COLUMNS * COLUMNS * a.depth + token % COLUMNS;
  for (int64_t k = 0; k < a.depth; k++) a.out[row * a.depth + k] = _cvtsh_ss(column[k * COLUMNS]);
}

#endif
