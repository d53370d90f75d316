// For processors that multiply pairs of bfloat16 with AVX-512. Linear layers and attention are both
// products of a few rows with a tile: 32 columns, laid out as [depth / 2, column, 2].

#include <immintrin.h>

#define ROWS 8 // in a product; the addresses of more would not stay in registers

INLINE __m512i narrowed(__m512 low, __m512 high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }

typedef struct {
  const element *rows, *tile;
  float *sums;
  int64_t depth, row_stride, depth_stride, sum_stride;
  int adds; // to the sums, and does not replace them
  // Fetched meanwhile: `step` bytes for each pair of the depth, from here and from `apart` after it.
  const char *wanted;
  int64_t step, apart;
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
      _mm_prefetch(p.wanted + p.apart, _MM_HINT_T1);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      int32_t bits;
      memcpy(&bits, p.rows + row * p.row_stride + k * p.depth_stride, sizeof bits);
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
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
  }
}

// Within 9e-5 of exp2, which is far finer than bfloat16. It is exact at 0, or early keys would fade.
INLINE __m512 power_of_two(__m512 x) {
  __m512 r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
  return _mm512_scalef_ps(1 + r * (0.6951168f + r * (0.2276450f + r * 0.0770670f)), x);
}
