// Linear layers and attention, for processors that multiply pairs of bfloat16 with AVX-512.
// Both are products of a few rows with a tile: 32 columns, laid out as [depth / 2, column, 2].

#include "kernels.h"

#if TILED_LINEAR
#include <immintrin.h>

#define COLUMNS 32
#define ROWS 12       // in a product, whose sums then fill 24 of the 32 registers
#define MOST_ROWS 192 // of a linear layer's input at a time, so that they stay in the cache
#define SPAN 64       // keys at a time
#define KEYS_AHEAD 48 // that are being fetched
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }
INLINE __m512i narrowed(__m512 low, __m512 high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }

typedef struct {
  const element *rows, *tile;
  float *sums;
  int64_t depth, row_stride, sum_stride;
  int adds;           // to the sums, and does not replace them
  const char *wanted; // memory that is fetched meanwhile, `step` bytes for each pair of the depth
  int64_t step;
} product;

INLINE void multiply_rows(const int rows, const int fetches, product p) {
  __m512 sums[ROWS][2];
  UNROLLED for (int row = 0; row < rows; row++)
    for (int half = 0; half < 2; half++)
      sums[row][half] = _mm512_maskz_loadu_ps(-p.adds, p.sums + row * p.sum_stride + 16 * half);
  for (int64_t k = 0; k < p.depth; k += 2, p.wanted += p.step) {
    __m512bh low = (__m512bh)_mm512_loadu_si512(p.tile + k * COLUMNS);
    __m512bh high = (__m512bh)_mm512_loadu_si512(p.tile + k * COLUMNS + COLUMNS);
    if (fetches) {
      _mm_prefetch(p.wanted, _MM_HINT_T1);
      _mm_prefetch(p.wanted + p.step / 2, _MM_HINT_T1);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      int32_t bits;
      memcpy(&bits, p.rows + row * p.row_stride + k, sizeof bits);
      __m512bh pair = (__m512bh)_mm512_set1_epi32(bits);
      sums[row][0] = _mm512_dpbf16_ps(sums[row][0], low, pair);
      sums[row][1] = _mm512_dpbf16_ps(sums[row][1], high, pair);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++)
    for (int half = 0; half < 2; half++)
      _mm512_storeu_ps(p.sums + row * p.sum_stride + 16 * half, sums[row][half]);
}

// The sums stay in registers only if the compiler knows how many there are.
#define CASE(n) case n: p->wanted ? multiply_rows(n, 1, *p) : multiply_rows(n, 0, *p); break;
static __attribute__((noinline)) void multiply(int rows, const product *p) {
  switch (rows) {
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
  }
}

typedef struct { const element *tiles; const float *bias; int64_t depth, width; } weights;

// A row's result does not depend on the rows beside it.
void linear(const weights *layer, const element *x, element *out, int64_t rows) {
  int64_t depth = layer->depth, width = layer->width, tile_size = depth * COLUMNS;
  int64_t passes = parts(rows, ROWS), slabs = parts(rows, MOST_ROWS);
#pragma omp parallel for collapse(2)
  for (int64_t slab = 0; slab < slabs; slab++)
    for (int64_t column = 0; column < width; column += COLUMNS) {
      int64_t first = passes * slab / slabs, end = passes * (slab + 1) / slabs;
      float sums[ROWS][COLUMNS] __attribute__((aligned(CACHE_LINE)));
      product p = {.tile = layer->tiles + column * depth, .sums = sums[0], .depth = depth,
                   .row_stride = depth, .sum_stride = COLUMNS};
      p.step = parts(2 * COLUMNS * sizeof(element), end - first);
      __mmask32 kept = -1u >> (COLUMNS - least(COLUMNS, width - column));
      for (int64_t pass = first; pass < end; pass++) {
        // Each pass fetches its share of the next tile, so that memory and arithmetic overlap.
        p.wanted = (const char *)(p.tile + tile_size) + (pass - first) * p.step * depth / 2;
        int64_t top = rows * pass / passes, count = rows * (pass + 1) / passes - top;
        p.rows = x + top * depth;
        multiply(count, &p);
        for (int row = 0; row < count; row++) {
          __m512 low = _mm512_load_ps(sums[row]), high = _mm512_load_ps(sums[row] + 16);
          if (layer->bias) {
            low += _mm512_loadu_ps(layer->bias + column);
            high += _mm512_loadu_ps(layer->bias + column + 16);
          }
          _mm512_mask_storeu_epi16(out + (top + row) * width + column, kept, narrowed(low, high));
        }
      }
    }
}

#endif
#if TILED_ATTENTION

// A span of keys, as the tiles of its two products.
typedef struct {
  __m512i keys[SPAN / COLUMNS][DIM / 2][2], values[DIM / COLUMNS][SPAN / 2][2];
} tiles;

// Zipping the two halves four times over transposes a 16 by 16 matrix.
INLINE void transpose(__m512i rows[16]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  UNROLLED for (int round = 0; round < 4; round++) {
    __m512i zipped[16];
    UNROLLED for (int i = 0; i < 8; i++) {
      zipped[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + 8]);
      zipped[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + 8]);
    }
    UNROLLED for (int i = 0; i < 16; i++) rows[i] = zipped[i];
  }
}

// What lies past the end may be NaN, so the last key stands in for it.
INLINE const element *key_at(source s, const int32_t *blocks, uint64_t key, uint64_t end) {
  key = least(key, end - 1);
  return keys_of(s.layer, s.layers, blocks[key / BLOCK], s.head) + key % BLOCK * DIM;
}

static void pack(tiles *to, source s, const int32_t *blocks, int64_t first, int64_t end) {
  const __m512i counting = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i low = _mm512_add_epi16(counting | _mm512_slli_epi32(counting, 16), _mm512_set1_epi32(32 << 16));
  const __m512i high = _mm512_add_epi16(low, _mm512_set1_epi16(16));
  for (int at = 0; at < parts(least(SPAN, end - first), COLUMNS) * COLUMNS; at += 16) {
    const element *slots[16];
    if (BLOCK % 16 == 0 && first + at + 16 <= end) {
      const element *slot = key_at(s, blocks, first + at, end);
      UNROLLED for (int i = 0; i < 16; i++) slots[i] = slot + i * DIM;
    } else {
      for (int i = 0; i < 16; i++) slots[i] = key_at(s, blocks, first + at + i, end);
    }
    // Blocks lie far apart, so the processor cannot guess the next.
    const element *later = key_at(s, blocks, first + at + KEYS_AHEAD, end);
    for (int d = 0; d < DIM; d += COLUMNS) {
      __m512i rows[16];
      UNROLLED for (int i = 0; i < 16; i++) rows[i] = _mm512_loadu_si512(slots[i] + d);
      transpose(rows);
      UNROLLED for (int i = 0; i < 16; i++) to->keys[at / COLUMNS][d / 2 + i][at / 16 % 2] = rows[i];
      UNROLLED for (int i = 0; i < 16; i += 2) {
        __m512i a = _mm512_loadu_si512(slots[i] + PAGE + d), b = _mm512_loadu_si512(slots[i + 1] + PAGE + d);
        for (int line = 0; line < 2; line++) {
          _mm_prefetch(later + 16 * d + (i + line) * COLUMNS, _MM_HINT_T1);
          _mm_prefetch(later + PAGE + 16 * d + (i + line) * COLUMNS, _MM_HINT_T1);
        }
        to->values[d / COLUMNS][(at + i) / 2][0] = _mm512_permutex2var_epi16(a, low, b);
        to->values[d / COLUMNS][(at + i) / 2][1] = _mm512_permutex2var_epi16(a, high, b);
      }
    }
  }
}

// The first `count` of 16 lanes.
INLINE __mmask16 below(int64_t count) { return count <= 0 ? 0 : count >= 16 ? 0xFFFF : (1 << count) - 1; }

// Which of the 16 keys from `key` on this token of the chunk attends to.
INLINE __mmask16 seen(chunk c, int64_t window, int64_t token, int64_t key) {
  int64_t up_to_own = c.start + token + 1 - key, column = key - (c.end - c.masked);
  if (!c.sees) return below(up_to_own) & ~below(up_to_own - window);
  __mmask16 open = below(-column);
  __m128i flags = _mm_maskz_loadu_epi8(below(c.end - key) & ~open, c.sees + token * c.masked + column);
  return open | _mm_test_epi8_mask(flags, flags);
}

// Within 6e-5 of exp2 for x up to 0, which is far finer than bfloat16.
INLINE __m512 power_of_two(__m512 x) {
  x = _mm512_max_ps(x, _mm512_set1_ps(-120));
  __m512 whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT), r = (x - whole) * (float)M_LN2;
  return _mm512_scalef_ps(1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f)))), whole);
}

// One query's softmax so far.
typedef struct { __m512 sum[DIM / 16], weight; float peak; } softmax;

INLINE void weigh(softmax *state, const __m512 *scores, const __mmask16 *masks, int vectors,
                  float scale, __m512i *weights) {
  __m512 peaks = _mm512_set1_ps(state->peak);
  for (int i = 0; i < vectors; i++) peaks = _mm512_mask_max_ps(peaks, masks[i], peaks, scores[i]);
  float peak = _mm512_reduce_max_ps(peaks);
  __m512 fade = power_of_two(_mm512_set1_ps((state->peak - peak) * scale)), weight = state->weight * fade;
  for (int i = 0; i < vectors; i += 2) {
    __m512 low = _mm512_maskz_mov_ps(masks[i], power_of_two((scores[i] - peak) * scale));
    __m512 high = _mm512_maskz_mov_ps(masks[i + 1], power_of_two((scores[i + 1] - peak) * scale));
    weight += low + high;
    weights[i / 2] = narrowed(low, high);
  }
  for (int i = 0; i < DIM / 16; i++) state->sum[i] *= fade;
  state->weight = weight, state->peak = peak;
}

// A row is one query head of one token. They all share one reading of each key.
void attend_tiled(const element *qkv, element *out, source s, chunk c, const int32_t *blocks) {
  int rows = (c.end - c.start) * GROUP;
  element queries[rows][DIM];
  softmax states[rows];
  for (int row = 0; row < rows; row++) {
    memcpy(queries[row], qkv + row / GROUP * QKV + row % GROUP * DIM, sizeof queries[row]);
    states[row] = (softmax){.peak = -FLT_MAX};
  }
  int64_t from = c.sees || c.start < s.window ? 0 : (c.start + 1 - s.window) / BLOCK * BLOCK;
  for (int64_t first = from; first < c.end; first += SPAN) {
    tiles span;
    pack(&span, s, blocks, first, c.end);
    for (int top = 0; top < rows; top += ROWS) {
      int count = least(ROWS, rows - top);
      int64_t end = c.sees ? c.end : c.start + (top + count - 1) / GROUP + 1;
      if (end <= first) continue;
      int key_tiles = parts(least(SPAN, end - first), COLUMNS);
      __m512 scores[ROWS][SPAN / 16];
      __m512i weights[ROWS][SPAN / COLUMNS];
      for (int i = 0; i < key_tiles; i++)
        multiply(count, &(product){queries[top], (element *)span.keys[i], (float *)&scores[0][2 * i],
                                   .depth = DIM, .row_stride = DIM, .sum_stride = SPAN});
      __mmask16 masks[SPAN / 16];
      for (int row = top; row < top + count; row++) {
        if (row == top || row % GROUP == 0)
          for (int i = 0; i < 2 * key_tiles; i++) masks[i] = seen(c, s.window, row / GROUP, first + 16 * i);
        weigh(&states[row], scores[row - top], masks, 2 * key_tiles, s.scale * M_LOG2E, weights[row - top]);
      }
      for (int i = 0; i < DIM / COLUMNS; i++)
        multiply(count, &(product){(element *)weights, (element *)span.values[i], (float *)&states[top].sum[2 * i],
                                   .depth = key_tiles * COLUMNS, .row_stride = SPAN,
                                   .sum_stride = sizeof(softmax) / sizeof(float), .adds = 1});
    }
  }
  for (int row = 0; row < rows; row++) {
    float share = 1 / _mm512_reduce_add_ps(states[row].weight);
    element *to = out + (row / GROUP * HEADS + row % GROUP) * DIM;
    for (int i = 0; i < DIM / 16; i += 2)
      _mm512_storeu_si512(to + 16 * i, narrowed(states[row].sum[i] * share, states[row].sum[i + 1] * share));
  }
}

#endif
