// Penalties, masks, temperature, min-p, top-k, top-p and keyed noise, in a few passes over a row.
//
// The token is the argmax of score plus noise over the kept tokens, as in `runner/sampler.py`.
// Nothing is sorted: the best token is drawn first, and drawn again only if top-p would cut it.

#include <stdlib.h>

#include "kernels.h"

#define PIECE 64 // scores with one recorded peak, by which later passes skip most of a row

// As `PARAMS_DTYPE` in `core/scheduler/sampling.py`.
typedef struct {
  int32_t features;
  float temperature;
  int32_t top_k;
  float top_p, min_p, repetition, frequency, presence;
  int32_t logprobs, min_length, candidates, padding;
  int64_t count_row;
} params;

// As `FusedInputs` in `backends/sampling.py`. A pointer is null if no row needs it.
typedef struct {
  const void *logits;
  int64_t is_float32, vocab;
  const params *params;
  const uint32_t *keys;
  const float *counts;
  const int64_t *unseen;  // the tokens themselves
  int64_t unseen_size;
  const uint8_t *masks;
  int64_t mask_bytes;
  int64_t *tokens;
} sample_inputs;

typedef struct { const sample_inputs *in; } sample_arguments;
// One row's scores, padded with -inf to whole pieces, and each one's exp(score - peak).
typedef struct { float *scores, *weights, *peaks; int64_t pieces; } scratch;
typedef struct { int64_t count; float mass; } above;

INLINE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// As `gumbel` in `runner/noise.py`, up to its logarithms.
INLINE float uniform(uint32_t token, const uint32_t *key) {
  float u = ((float)(int32_t)(mix(mix(mix(token) ^ key[0]) + key[1]) & 0x7FFFFFFF) + 0.5f) * 0x1p-31f;
  return u < 1 - 0x1p-24f ? u : 1 - 0x1p-24f;
}

static float gumbel(uint32_t token, const uint32_t *key) { return -logf(-log1pf(-uniform(token, key))); }

INLINE float penalised(float score, float count, const params *p) {
  float factor = count > 0 ? p->repetition : 1, times = floorf(count);
  score = score > 0 ? score / factor : score * factor;
  return score - times * p->frequency - (times > 0 ? p->presence : 0);
}

static float logit(const sample_inputs *in, int64_t at) {
  return in->is_float32 ? ((const float *)in->logits)[at] : load(((const element *)in->logits)[at]);
}

// Each thread has its own, since two may be at the same task.
static scratch scratch_for(int64_t vocab) {
  static _Thread_local float *memory;
  static _Thread_local int64_t room;
  int64_t pieces = parts(vocab, PIECE), size = (2 * PIECE + 1) * pieces;
  if (size > room && !(memory = realloc(memory, (room = size) * sizeof(float)))) abort();
  return (scratch){memory, memory + pieces * PIECE, memory + 2 * pieces * PIECE, pieces};
}

static void adjust(const sample_inputs *in, int64_t row, float *restrict scores) {
  const params p = in->params[row];
  int64_t vocab = in->vocab;
  if (in->is_float32) memcpy(scores, (const float *)in->logits + row * vocab, vocab * sizeof(float));
  else {
    const element *logits = (const element *)in->logits + row * vocab;
#pragma omp simd
    for (int64_t i = 0; i < vocab; i++) scores[i] = load(logits[i]);
  }
  if (p.count_row >= 0) {
    const float *counts = in->counts + p.count_row * vocab;
#pragma omp simd
    for (int64_t i = 0; i < vocab; i++) scores[i] = penalised(scores[i], counts[i], &p);
    const int64_t *unseen = in->unseen + row * in->unseen_size;
    for (int64_t i = 0; i < in->unseen_size; i++) {
      if (unseen[i] < 0) continue;
      float count = counts[unseen[i]];
      for (int64_t j = 0; j < in->unseen_size; j++) count += unseen[j] == unseen[i];
      scores[unseen[i]] = penalised(logit(in, row * vocab + unseen[i]), count, &p);
    }
  }
  if (in->masks) {
    const uint8_t *mask = in->masks + row * in->mask_bytes;
    for (int64_t first = 0; first < vocab; first += 32) {
      uint32_t bits = 0;
      memcpy(&bits, mask + first / 8, least(4, in->mask_bytes - first / 8));
#pragma omp simd
      for (uint32_t i = 0; i < 32; i++) scores[first + i] = bits >> i & 1 ? scores[first + i] : -INFINITY;
    }
  }
}

// Divides the scores by the temperature, records each piece's peak, and returns the first best token.
static int64_t scale(scratch s, float temperature) {
  float best = -INFINITY;
  int64_t at = 0;
  for (int64_t piece = 0; piece < s.pieces; piece++) {
    float *scores = s.scores + piece * PIECE, peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (int i = 0; i < PIECE; i++) {
      scores[i] /= temperature;
      peak = scores[i] > peak ? scores[i] : peak;
    }
    if ((s.peaks[piece] = peak) > best) best = peak, at = piece * PIECE;
  }
  while (best > -INFINITY && s.scores[at] != best) at++;
  return at;
}

// Fills in the weights, with none for scores under `floor`, and returns their sum.
static float weigh(scratch s, float peak, float floor) {
  float sums[PIECE] = {0}, total = 0;
  for (int64_t first = 0; first < s.pieces * PIECE; first += PIECE) {
#pragma omp simd
    for (int i = 0; i < PIECE; i++) {
      float score = s.scores[first + i];
      sums[i] += s.weights[first + i] = score >= floor ? exponential(score - peak) : 0;
    }
  }
  for (int i = 0; i < PIECE; i++) total += sums[i];
  return total;
}

static above greater_than(scratch s, float value) {
  above all = {0, 0};
  for (int64_t piece = 0; piece < s.pieces; piece++) {
    if (!(s.peaks[piece] > value)) continue;
    int count = 0;
    float mass = 0;
#pragma omp simd reduction(+ : count, mass)
    for (int64_t i = piece * PIECE; i < (piece + 1) * PIECE; i++) {
      count += s.scores[i] > value;
      mass += s.scores[i] > value ? s.weights[i] : 0;
    }
    all.count += count, all.mass += mass;
  }
  return all;
}

// Integers in the order of the floats, so that a bisection ends within 32 rounds.
static int64_t ordered(float x) {
  uint32_t bits = (word){.real = x}.bits;
  return bits >> 31 ? -(int64_t)(bits & 0x7FFFFFFF) : bits;
}
static float unordered(int64_t x) { return (word){.bits = x < 0 ? (uint32_t)-x | 1u << 31 : (uint32_t)x}.real; }

// Raises `*floor` so that it keeps the `k` best scores and their equals. Returns the mass of exactly `k`.
static float keep_top_k(scratch s, int64_t k, float peak, float *floor, float total) {
  int64_t low = ordered(*floor) - 1, high = ordered(peak);  // the k-th score is in (low, high]
  if (greater_than(s, unordered(low)).count <= k) return total;
  above best = {0, 0};  // those over `high`
  while (high - low > 1 && best.count < k) {
    int64_t middle = low + (high - low) / 2;
    above some = greater_than(s, unordered(middle));
    if (some.count > k) low = middle;
    else high = middle, best = some;
  }
  *floor = unordered(best.count == k ? high + 1 : high);
  return best.mass + (k - best.count) * exponential(unordered(high) - peak);
}

// The best token by score plus noise, of those at or over `floor`. `first` has the greatest score.
static int64_t draw(scratch s, const uint32_t *key, int64_t first, float floor) {
  float peak = s.scores[first], best = peak + gumbel(first, key);
  // A token wins only if -log(1 - u), which exceeds u, is under exp(score - best). The margin is
  // for rounding, which for large scores is coarse.
  float margin = 0x1p-6f + fabsf(peak) * 0x1p-20f, bound = exponential(peak - best + margin);
  int64_t at = first;
  for (int64_t piece = 0; piece < s.pieces; piece++) {
    if (s.peaks[piece] < floor) continue;
    int may_win = 0;
#pragma omp simd reduction(| : may_win)
    for (int64_t i = piece * PIECE; i < (piece + 1) * PIECE; i++) may_win |= uniform(i, key) < s.weights[i] * bound;
    for (int64_t i = piece * PIECE; may_win && i < (piece + 1) * PIECE; i++) {
      if (!(s.scores[i] >= floor && uniform(i, key) < s.weights[i] * bound)) continue;
      float score = s.scores[i] + gumbel(i, key);
      if (score > best || (score == best && i < at)) best = score, at = i, bound = exponential(peak - best + margin);
    }
  }
  return at;
}

static int64_t sample_row(const sample_inputs *in, int64_t row) {
  const params *p = in->params + row;
  scratch s = scratch_for(in->vocab);
  adjust(in, row, s.scores);
  for (int64_t i = in->vocab; i < s.pieces * PIECE; i++) s.scores[i] = -INFINITY;
  int64_t first = scale(s, p->temperature > 0 ? p->temperature : 1);
  float peak = s.scores[first];
  if (!(p->temperature > 0) || !isfinite(peak)) return first;
  float floor = fmaxf(peak + logf(p->min_p), -FLT_MAX), total = weigh(s, peak, floor);
  if (p->top_k > 0) total = keep_top_k(s, p->top_k, peak, &floor, total);
  for (;;) {
    int64_t token = draw(s, in->keys + 2 * row, first, floor);
    float score = s.scores[token];
    if (score == peak || p->top_p >= 1 || greater_than(s, score).mass < p->top_p * total) return token;
    floor = nextafterf(score, INFINITY);  // top-p cuts it, and so every token that is no better
  }
}

int64_t sample_tasks(const void *a, range rows) { return rows.end - rows.first; }

void sample(const sample_arguments *a, range rows, int64_t task, claim *c) {
  int64_t token = sample_row(a->in, rows.first + task);
  if (may_write(c)) a->in->tokens[rows.first + task] = token;
}
