// Linear layers and embeddings whose weights lie in bfloat16 tiles.

#include "kernels.h"

#if TILED_LINEAR
#include <assert.h>

#include "tiles.h"

typedef element stored;

#include "linear.h"

// A row's result does not depend on the rows beside it.
void linear(const layer *a, range all, int64_t task, claim *hold) {
  int64_t depth = a->depth, width = a->width, size = depth * COLUMNS, outputs = outputs_of(a);
  int64_t tiles = parts(width, outputs), tile = task % tiles, slab = slab_of(all);
  int64_t first = all.first + task / tiles * slab, rows = least(slab, all.end - first);
  element *out = a->out + first * width + tile * outputs;
  __m512 sums[ROWS][2];
  __m512i results[MOST_ROWS];
  // Each pass fetches its share of the next tile, so that memory and arithmetic overlap.
  product p = {.tile = a->tiles + tile * size, .sums = (float *)sums, .depth = depth, .row_stride = depth,
               .depth_stride = 1, .sum_stride = COLUMNS, .step = parts(CACHE_LINE, parts(rows, ROWS)), .apart = size};
  p.wanted = (const char *)(p.tile + size);
  for (int64_t top = 0; top < rows && !is_overtaken(hold); top += ROWS, p.wanted += p.step * depth / 2) {
    int count = least(ROWS, rows - top);
    for (int row = 0; row < count; row++) __builtin_prefetch(out + (top + row) * width, 1);
    p.rows = a->x + (first + top) * depth;
    multiply(count, &p);
    for (int row = 0; row < count; row++) {
      __m512 low = sums[row][0], high = sums[row][1];
      if (a->bias) {
        low += _mm512_loadu_ps(a->bias + tile * COLUMNS);
        high += _mm512_loadu_ps(a->bias + tile * COLUMNS + 16);
      }
      if (a->is_gated) low *= high * _mm512_rcp14_ps(1 + power_of_two(low * (float)-M_LOG2E));
      results[top + row] = narrowed(low, high);
    }
  }
  __mmask32 kept = -1u >> (COLUMNS - least(outputs, width - tile * outputs));
  if (may_write(hold))
    for (int64_t row = 0; row < rows; row++) _mm512_mask_storeu_epi16(out + row * width, kept, results[row]);
}

ROW_KERNEL(look_up, 8, const int64_t *tokens; element *out; const element *tiles; int64_t depth, count) {
  int64_t token = a.tokens[row];
  assert(0 <= token && token < a.count);
  const element *pair = a.tiles + token / COLUMNS * COLUMNS * a.depth + token % COLUMNS * 2;
  for (int64_t k = 0; k < a.depth; k += 2) memcpy(a.out + row * a.depth + k, pair + k * COLUMNS, 2 * sizeof(element));
}

#endif
