// The work between linear layers, which costs PyTorch more to dispatch than to do.

#include "kernels.h"

// Within 2e-7 of expf, and unlike it, the compiler can vectorise this.
static inline float exponential(float x) {
  x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
  float twos = rintf(x * 1.44269504f);
  float r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (
      1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)))))));
  return series * (word){.bits = (uint32_t)((int32_t)twos + 127) << 23}.real;
}

ROW_KERNEL(clear, 64, element *out; int64_t width) { memset(a.out + row * a.width, 0, a.width * sizeof(element)); }

ROW_KERNEL(add_rms_norm, 8, element *x, *residual; const element *weight; int64_t width; double eps) {
  element *x = a.x + row * a.width, *residual = a.residual + row * a.width;
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < a.width; i++) {
    residual[i] = rounded(load(residual[i]) + load(x[i]));
    squares += load(residual[i]) * load(residual[i]);
  }
  float scale = 1 / sqrtf(squares / a.width + (float)a.eps);
#pragma omp simd
  for (int64_t i = 0; i < a.width; i++) x[i] = rounded(load(residual[i]) * scale * load(a.weight[i]));
}

ROW_KERNEL(silu_and_mul, 8, const element *gate_up; element *out; int64_t width) {
  const element *gate = a.gate_up + 2 * row * a.width, *up = gate + a.width;
#pragma omp simd
  for (int64_t i = 0; i < a.width; i++)
    a.out[row * a.width + i] = rounded(load(gate[i]) / (1 + exponential(-load(gate[i]))) * load(up[i]));
}

// The first of the greatest.
ROW_KERNEL(argmax, 1, const element *logits; int64_t *out; int64_t width) {
  enum { PIECE = 1024 };
  const element *x = a.logits + row * a.width;
  float best = -INFINITY;
  int64_t at = 0;
  for (int64_t first = 0; first < a.width; first += PIECE) {
    int64_t end = least(first + PIECE, a.width);
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (int64_t i = first; i < end; i++) peak = load(x[i]) > peak ? load(x[i]) : peak;
    if (peak > best) best = peak, at = first;
  }
  while (best > -INFINITY && load(x[at]) != best) at++;
  a.out[row] = at;
}

ROW_KERNEL(rope, 8, element *qkv; const float *table; const int64_t *positions) {
  const float *cos = a.table + a.positions[row] * DIM, *sin = cos + DIM / 2;
  for (int head = 0; head < HEADS + KV_HEADS; head++) {
    element *first = a.qkv + row * QKV + head * DIM, *second = first + DIM / 2;
#pragma omp simd
    for (int i = 0; i < DIM / 2; i++) {
      float x = load(first[i]), y = load(second[i]);
      first[i] = rounded(x * cos[i] - y * sin[i]);
      second[i] = rounded(y * cos[i] + x * sin[i]);
    }
  }
}

ROW_KERNEL(store, 8, const element *qkv; element *layer; int64_t layers; const plan *step) {
  for (int head = 0; head < KV_HEADS; head++) {
    element *slot = keys_of(a.layer, a.layers, a.step->blocks[row], head) + a.step->offsets[row] * DIM;
    const element *key = a.qkv + row * QKV + (HEADS + head) * DIM;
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

// The keys from `start` on. Blocks lie far apart, so the processor cannot guess the next.
static inline const element *fetch(source s, const int32_t *blocks, int64_t start, int64_t end) {
  const int32_t *block = blocks + start / BLOCK;
  const char *next = (char *)keys_of(s.layer, s.layers, block[start + BLOCK < end], s.head);
  for (size_t byte = 0; byte < 2 * PAGE * sizeof(element); byte += CACHE_LINE)
    __builtin_prefetch(next + byte, 0, 2);
  return keys_of(s.layer, s.layers, block[0], s.head);
}

static void attend_one(const element *qkv, element *out, source s, chunk c, const int32_t *blocks) {
  running states[GROUP];
  for (int g = 0; g < GROUP; g++) {
    states[g] = (running){.peak = -FLT_MAX};
    for (int i = 0; i < DIM; i++) states[g].query[i] = load(qkv[g * DIM + i]) * s.scale;
  }
  for (int64_t start = 0; start < c.end; start += BLOCK) {
    const element *keys = fetch(s, blocks, start, c.end);
    int64_t left = c.end - start;
    int from = left > s.window ? left - s.window : 0, to = left < BLOCK ? left : BLOCK;
    for (int g = 0; g < GROUP; g++) attend_block(&states[g], keys, from, to);
  }
  for (int g = 0; g < GROUP; g++)
    for (int i = 0; i < DIM; i++) out[g * DIM + i] = rounded(states[g].sum[i] / states[g].weight);
}

// Like `running`, with a query in each lane of a vector, so that no sum runs across lanes.
#define LANES 8
#define TILE 8  // keys at a time, each with a register for its scores
typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));
typedef struct { lanes query[DIM], sum[DIM], weight, peak; } bundle;

// `scores` comes as 0 for each key that a lane sees, and as -INFINITY for the others.
static inline void attend_tile(bundle *restrict state, float keys[TILE][DIM],
                               float values[TILE][DIM], lanes scores[restrict TILE]) {
  for (int i = 0; i < DIM; i++)
    for (int key = 0; key < TILE; key++) scores[key] += state->query[i] * keys[key][i];
  lanes fade, weights[TILE];
#pragma omp simd
  for (int lane = 0; lane < LANES; lane++) {
    float peak = state->peak[lane];
#pragma GCC unroll 8
    for (int key = 0; key < TILE; key++) peak = scores[key][lane] > peak ? scores[key][lane] : peak;
    fade[lane] = exponential(state->peak[lane] - peak);
    state->peak[lane] = peak;
  }
  state->weight *= fade;
  for (int key = 0; key < TILE; key++) {
    lanes below = scores[key] - state->peak;
#pragma omp simd
    for (int lane = 0; lane < LANES; lane++)
      weights[key][lane] = below[lane] == -INFINITY ? 0 : exponential(below[lane]);
    state->weight += weights[key];
  }
  for (int i = 0; i < DIM; i++) {
    lanes sum = state->sum[i] * fade;
    for (int key = 0; key < TILE; key++) sum += weights[key] * values[key][i];
    state->sum[i] = sum;
  }
}

static inline int sees(chunk c, int64_t window, int token, int64_t key) {
  int64_t distance = c.start + token - key, column = key - (c.end - c.masked);
  if (c.sees) return column < 0 || c.sees[token * c.masked + column];
  return 0 <= distance && distance < window;
}

// All the tokens share one reading of each block.
static void attend_many(const element *qkv, element *out, source s, chunk c, const int32_t *blocks) {
  int queries = (c.end - c.start) * GROUP, count = (queries + LANES - 1) / LANES;
  bundle states[count];
  for (int b = 0; b < count; b++) states[b] = (bundle){.peak = (lanes){0} - FLT_MAX};
  for (int q = 0; q < queries; q++)
    for (int i = 0; i < DIM; i++)
      states[q / LANES].query[i][q % LANES] = load(qkv[q / GROUP * QKV + q % GROUP * DIM + i]) * s.scale;
  // Every token sees the keys between these.
  int64_t open_from = c.sees ? 0 : c.end - s.window, open_to = c.sees ? c.end - c.masked : c.start;
  for (int64_t start = 0; start < c.end; start += BLOCK) {
    const element *page = fetch(s, blocks, start, c.end);
    int filled = c.end - start < BLOCK ? c.end - start : BLOCK;
    for (int offset = 0; offset < filled; offset += TILE) {
      int size = filled - offset < TILE ? filled - offset : TILE;
      float keys[TILE][DIM], values[TILE][DIM];
      for (int key = 0; key < TILE; key++) {
        // A short tile repeats a key, since what lies past the chunk's end may be NaN.
        const element *slot = page + (offset + (key < size ? key : 0)) * DIM;
        for (int i = 0; i < DIM; i++) keys[key][i] = load(slot[i]), values[key][i] = load(slot[PAGE + i]);
      }
      int64_t first = start + offset;
      int open = size == TILE && open_from <= first && first + TILE <= open_to;
      for (int b = 0; b < count; b++) {
        lanes scores[TILE] = {0};
        for (int q = b * LANES; !open && q < (b + 1) * LANES && q < queries; q++)
          for (int key = 0; key < TILE; key++)
            if (key >= size || !sees(c, s.window, q / GROUP, first + key)) scores[key][q % LANES] = -INFINITY;
        attend_tile(&states[b], keys, values, scores);
      }
    }
  }
  for (int q = 0; q < queries; q++)
    for (int i = 0; i < DIM; i++)
      out[(q / GROUP * HEADS + q % GROUP) * DIM + i] =
          rounded(states[q / LANES].sum[i][q % LANES] / states[q / LANES].weight[q % LANES]);
}

// A `window` of 0 is none.
typedef struct { const element *qkv; element *out, *layer; int64_t layers; const plan *step; int64_t window; double scale; } attention;

int64_t attend_tasks(const attention *a, range rows) { return a->step->count * KV_HEADS; }

void attend(const attention *a, range rows, int64_t task, claim *hold) {
  chunk c = a->step->chunks[task / KV_HEADS];
  source s = {a->layer, a->layers, task % KV_HEADS, a->window ? a->window : c.end, a->scale};
  const int32_t *blocks = a->step->pages + c.pages;
  const element *from = a->qkv + c.row * QKV + s.head * GROUP * DIM;
  element *to = a->out + (c.row * HEADS + s.head * GROUP) * DIM;
#if TILED_ATTENTION
  attend_tiled(from, to, s, c, blocks, hold);
#else
  if (may_write(hold)) (c.end - c.start == 1 && !c.sees ? attend_one : attend_many)(from, to, s, c, blocks);
#endif
}
