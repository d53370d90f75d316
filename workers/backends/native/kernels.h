// Compiled at start-up for this processor, with BFLOAT16, HEADS, KV_HEADS, DIM and BLOCK defined.
// All sums are in float32, and every array is contiguous.

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define GROUP (HEADS / KV_HEADS)
#define QKV ((HEADS + 2 * KV_HEADS) * DIM)
#define PAGE (BLOCK * DIM)
#define WORTH_THREADS 16384  // elements
#define CACHE_LINE 64

// A kernel takes its arguments, eight bytes each, as `a`. Only `rows` differs between replays.
#define KERNEL(name, ...) \
  typedef struct { __VA_ARGS__; } name##_arguments; \
  void name(const name##_arguments *restrict a, int64_t rows)
typedef struct { void (*kernel)(const void *, int64_t); int64_t arguments[7]; } call;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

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

// The keys of one head in one block; their values follow them. `layer` is the start of that
// layer in block 0 of a pool laid out as [block, kv_head, layer, 2, token, dim].
static inline element *keys_of(element *layer, int64_t layers, int64_t block, int64_t head) {
  return layer + (block * KV_HEADS + head) * layers * 2 * PAGE;
}

// Tokens `start` up to `end` of the blocks listed at `pages`; the first is in `row` of the step.
// Given `sees`, it is [token, key] for the last `masked` keys. If not, attention is causal.
typedef struct { int64_t row, pages, start, end, masked; const uint8_t *sees; } chunk;

// A step, in one pool: where each row's key and value go, and what attends to what.
typedef struct { const int64_t *blocks, *offsets; const chunk *chunks; int64_t count; const int32_t *pages; } plan;

// One head of one layer, and how it is attended to.
typedef struct { element *layer; int64_t layers, head, window; float scale; } source;

// Where there is AMX, PyTorch's own products use it.
#if BFLOAT16 && defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define TILED_LINEAR 1
#define TILED_ATTENTION (DIM % 32 == 0)
#endif
void attend_tiled(const element *qkv, element *out, source s, chunk c, const int32_t *blocks);
