// The work between linear layers, which costs PyTorch more to dispatch than to do.
// Compiled at start-up for this processor, with BFLOAT16, HEADS, KV_HEADS, DIM and BLOCK defined.
// All arithmetic is in float32, and every array is contiguous.

#include <math.h>
#include <stdint.h>
#include <string.h>

#define GROUP (HEADS / KV_HEADS)
#define QKV ((HEADS + 2 * KV_HEADS) * DIM)
#define PAGE (BLOCK * DIM)
#define WORTH_THREADS 16384  // elements
#define CACHE_LINE 64

typedef union { float real; uint32_t bits; } word;

#if BFLOAT16
typedef uint16_t element;
static inline float load(element x) { return (word){.bits = (uint32_t)x << 16}.real; }
static inline element rounded(float x) {
  uint32_t bits = (word){.real = x}.bits;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}
#else
typedef float element;
static inline float load(element x) { return x; }
static inline element rounded(float x) { return x; }
#endif

// Within 2e-7 of expf, and unlike it, the compiler can vectorise this.
static inline float exponential(float x) {
  x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
  float twos = rintf(x * 1.44269504f);
  float r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (
      1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)))))));
  return series * (word){.bits = (uint32_t)((int32_t)twos + 127) << 23}.real;
}

void add_rms_norm(element *xs, element *residuals, const element *weight, int64_t rows,
                  int64_t width, double eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    element *x = xs + row * width, *residual = residuals + row * width;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) {
      residual[i] = rounded(load(residual[i]) + load(x[i]));
      squares += load(residual[i]) * load(residual[i]);
    }
    float scale = 1 / sqrtf(squares / width + (float)eps);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) x[i] = rounded(load(residual[i]) * scale * load(weight[i]));
  }
}

void silu_and_mul(const element *gate_up, element *out, int64_t rows, int64_t width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    const element *gate = gate_up + 2 * row * width, *up = gate + width;
#pragma omp simd
    for (int64_t i = 0; i < width; i++)
      out[row * width + i] = rounded(load(gate[i]) / (1 + exponential(-load(gate[i]))) * load(up[i]));
  }
}

void rope(element *qkv, const float *table, const int64_t *positions, int64_t rows) {
#pragma omp parallel for if (rows * QKV > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    const float *cos = table + positions[row] * DIM, *sin = cos + DIM / 2;
    for (int head = 0; head < HEADS + KV_HEADS; head++) {
      element *first = qkv + row * QKV + head * DIM, *second = first + DIM / 2;
#pragma omp simd
      for (int i = 0; i < DIM / 2; i++) {
        float a = load(first[i]), b = load(second[i]);
        first[i] = rounded(a * cos[i] - b * sin[i]);
        second[i] = rounded(b * cos[i] + a * sin[i]);
      }
    }
  }
}

// The keys of one head in one block; their values follow them. `layer` is the start of that
// layer in block 0 of a pool laid out as [block, kv_head, layer, 2, token, dim].
static inline element *keys_of(element *layer, int64_t layers, int64_t block, int64_t head) {
  return layer + (block * KV_HEADS + head) * layers * 2 * PAGE;
}

void store(const element *qkv, element *layer, int64_t layers, const int64_t *blocks,
           const int64_t *offsets, int64_t rows) {
#pragma omp parallel for if (rows * QKV > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++)
    for (int head = 0; head < KV_HEADS; head++) {
      element *slot = keys_of(layer, layers, blocks[row], head) + offsets[row] * DIM;
      const element *key = qkv + row * QKV + (HEADS + head) * DIM;
      memcpy(slot, key, DIM * sizeof(element));
      memcpy(slot + PAGE, key + KV_HEADS * DIM, DIM * sizeof(element));
    }
}

// A softmax-weighted sum that takes its keys a block at a time.
typedef struct { float query[DIM], sum[DIM], weight, peak; } running;

static inline void attend_block(running *restrict state, const element *keys, int from, int to) {
  float scores[BLOCK], peak = state->peak, weight = 0, sum[DIM];
  for (int token = from; token < to; token++) {
    float score = 0;
#pragma omp simd reduction(+ : score)
    for (int i = 0; i < DIM; i++) score += state->query[i] * load(keys[token * DIM + i]);
    scores[token] = score;
    peak = score > peak ? score : peak;
  }
#pragma omp simd reduction(+ : weight)
  for (int token = from; token < to; token++) weight += scores[token] = exponential(scores[token] - peak);
  float fade = exponential(state->peak - peak);
  for (int i = 0; i < DIM; i++) sum[i] = state->sum[i] * fade;
  for (int token = from; token < to; token++)
#pragma omp simd
    for (int i = 0; i < DIM; i++) sum[i] += scores[token] * load(keys[PAGE + token * DIM + i]);
  memcpy(state->sum, sum, sizeof sum);
  state->weight = state->weight * fade + weight;
  state->peak = peak;
}

// One query token, which attends to tokens `from` up to `to` of the blocks listed at `pages`.
typedef struct { int64_t row, pages, from, to; } query;

void decode(const element *qkv, element *out, element *layer, int64_t layers, const query *queries,
            int64_t count, const int32_t *blocks, double scale) {
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int64_t index = 0; index < count; index++)
    for (int head = 0; head < KV_HEADS; head++) {
      query q = queries[index];
      running states[GROUP];
      for (int g = 0; g < GROUP; g++) {
        states[g] = (running){.peak = -INFINITY};
        const element *vector = qkv + q.row * QKV + (head * GROUP + g) * DIM;
        for (int i = 0; i < DIM; i++) states[g].query[i] = load(vector[i]) * (float)scale;
      }
      for (int64_t start = 0; start < q.to; start += BLOCK) {
        const int32_t *block = blocks + q.pages + start / BLOCK;
        const element *keys = keys_of(layer, layers, block[0], head);
        // Blocks lie far apart, so the processor cannot guess the next.
        const char *next = (char *)keys_of(layer, layers, block[start + BLOCK < q.to], head);
        for (size_t byte = 0; byte < 2 * PAGE * sizeof(element); byte += CACHE_LINE)
          __builtin_prefetch(next + byte, 0, 2);
        int from = start ? 0 : q.from, to = q.to - start < BLOCK ? q.to - start : BLOCK;
        for (int g = 0; g < GROUP; g++) attend_block(&states[g], keys, from, to);
      }
      for (int g = 0; g < GROUP; g++)
        for (int i = 0; i < DIM; i++)
          out[(q.row * HEADS + head * GROUP + g) * DIM + i] = rounded(states[g].sum[i] / states[g].weight);
    }
}
