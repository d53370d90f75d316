// The intrinsics of the tiled kernels, a lane at a time, so that any processor can test them.

#include <math.h>
#include <stdint.h>
#include <string.h>

#define VECTOR(name, type, bytes) typedef type name __attribute__((vector_size(bytes), may_alias));
VECTOR(__m512, float, 64) VECTOR(__m512i, int64_t, 64) VECTOR(__m512bh, int16_t, 64)
VECTOR(__m256i, int64_t, 32) VECTOR(i8s, int8_t, 32) VECTOR(few_u16s, uint16_t, 32)
VECTOR(u16s, uint16_t, 64) VECTOR(u32s, uint32_t, 64)
typedef uint16_t __mmask16;
typedef uint32_t __mmask32;

#pragma GCC optimize("O0")  // or the unrolled kernels would take long to compile
#define EMULATED static __attribute__((noinline, unused))
#define EACH(type, lane) { type r; for (size_t i = 0; i < sizeof r / sizeof r[0]; i++) r[i] = (lane);
#define FLOATS(lane) EACH(__m512, lane) return r; }
#define WORDS(lane) EACH(u16s, lane) return (__m512i)r; }
#define BITS(count, lane) { uint32_t r = 0; for (int i = 0; i < count; i++) r |= (uint32_t)(lane) << i; return r; }
#define LOADED(type) { type r; memcpy(&r, from, sizeof r); return r; }

EMULATED uint16_t emulated_narrow(__m512 x, int i) { return (((u32s)x)[i] + 0x7FFF + (((u32s)x)[i] >> 16 & 1)) >> 16; }

#define _mm_prefetch(address, hint) ((void)0)
#define _mm512_setzero_ps() ((__m512){0})
#define _mm512_setr_epi32(...) ((__m512i)(u32s){__VA_ARGS__})
// Only as the kernels use them: greater than, and rounding down.
#define _mm512_cmp_ps_mask(a, b, _) emulated_greater(a, b)
#define _mm512_reduce_ps(x, _) emulated_fraction(x)
EMULATED __mmask16 emulated_greater(__m512 a, __m512 b) BITS(16, a[i] > b[i])
EMULATED __m512 emulated_fraction(__m512 x) FLOATS(isinf(x[i]) ? 0 : x[i] - floorf(x[i]))

EMULATED __m512 _mm512_loadu_ps(const void *from) LOADED(__m512)
EMULATED __m512i _mm512_loadu_si512(const void *from) LOADED(__m512i)
EMULATED __m256i _mm256_loadu_si256(const void *from) LOADED(__m256i)
EMULATED __m512 _mm512_maskz_loadu_ps(__mmask16 k, const float *from) FLOATS(k >> i & 1 ? from[i] : 0)
EMULATED void _mm512_storeu_ps(void *to, __m512 x) { memcpy(to, &x, sizeof x); }
EMULATED void _mm512_storeu_si512(void *to, __m512i x) { memcpy(to, &x, sizeof x); }
EMULATED void _mm256_storeu_si256(void *to, __m256i x) { memcpy(to, &x, sizeof x); }
EMULATED void _mm512_mask_storeu_epi16(uint16_t *to, __mmask32 k, __m512i x) {
  for (int i = 0; i < 32; i++)
    if (k >> i & 1) to[i] = ((u16s)x)[i];
}

EMULATED __m512i _mm512_set1_epi16(int16_t x) WORDS(x)
EMULATED __m512i _mm512_set1_epi32(int32_t x) { return (__m512i)((u32s){0} + (uint32_t)x); }
EMULATED __m512i _mm512_add_epi16(__m512i a, __m512i b) { return (__m512i)((u16s)a + (u16s)b); }
EMULATED __m512i _mm512_add_epi32(__m512i a, __m512i b) { return (__m512i)((u32s)a + (u32s)b); }
EMULATED __m512i _mm512_slli_epi16(__m512i x, int by) { return (__m512i)((u16s)x << by); }
EMULATED __m512i _mm512_slli_epi32(__m512i x, int by) { return (__m512i)((u32s)x << by); }
EMULATED __m512i _mm512_cvtepi8_epi16(__m256i x) WORDS(((i8s)x)[i])
EMULATED __mmask32 _mm512_cmplt_epi16_mask(__m512i a, __m512i b) BITS(32, ((__m512bh)a)[i] < ((__m512bh)b)[i])
EMULATED __m512i _mm512_permutexvar_epi16(__m512i at, __m512i x) WORDS(((u16s)x)[((u16s)at)[i] % 32])
EMULATED __m512i _mm512_mask_permutexvar_epi16(__m512i otherwise, __mmask32 k, __m512i at, __m512i x)
  WORDS(k >> i & 1 ? ((u16s)x)[((u16s)at)[i] % 32] : ((u16s)otherwise)[i])
EMULATED __m512i _mm512_permutex2var_epi16(__m512i a, __m512i at, __m512i b)
  WORDS(((u16s)(((u16s)at)[i] & 32 ? b : a))[((u16s)at)[i] % 32])

EMULATED __m512 _mm512_set1_ps(float x) FLOATS(x)
EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) FLOATS(a[i] > b[i] ? a[i] : b[i])
EMULATED __m512 _mm512_rcp14_ps(__m512 x) FLOATS(1 / x[i])
EMULATED __m512 _mm512_scalef_ps(__m512 x, __m512 by) FLOATS(x[i] * exp2f(floorf(by[i])))
EMULATED __m512 _mm512_mask_mov_ps(__m512 otherwise, __mmask16 k, __m512 x) FLOATS(k >> i & 1 ? x[i] : otherwise[i])
EMULATED __m512 _mm512_permutex2var_ps(__m512 a, __m512i at, __m512 b) FLOATS((((u32s)at)[i] & 16 ? b : a)[((u32s)at)[i] % 16])
EMULATED float _mm512_reduce_add_ps(__m512 x) { for (int i = 1; i < 16; i++) x[0] += x[i]; return x[0]; }
EMULATED float _mm512_reduce_max_ps(__m512 x) { for (int i = 1; i < 16; i++) x[0] = fmaxf(x[0], x[i]); return x[0]; }

EMULATED __m256i _mm512_cvtneps_pbh(__m512 x) EACH(few_u16s, emulated_narrow(x, i)) return (__m256i)r; }
EMULATED __m512i _mm512_cvtne2ps_pbh(__m512 high, __m512 low) WORDS(emulated_narrow(i < 16 ? low : high, i % 16))
EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  u32s x = (u32s)a, y = (u32s)b;
  return sum + (__m512)(x & 0xFFFF0000) * (__m512)(y & 0xFFFF0000) + (__m512)(x << 16) * (__m512)(y << 16);
}
