// A linear layer whose weights lie in tiles of COLUMNS columns, and its division into tasks.
// The one file that includes this has defined `stored`, the type of a weight, and ROWS for a product.

#define MOST_ROWS 192 // of the input at a time, so that they stay in the cache

typedef struct {
  const element *x; element *out; const stored *tiles; const float *bias; int64_t depth, width, is_gated;
} layer;

// The rows that are multiplied with a tile in one task.
INLINE int64_t slab_of(range rows) {
  int64_t count = rows.end - rows.first;
  return parts(parts(count, parts(count, MOST_ROWS)), ROWS) * ROWS;
}

// A gated tile has 16 gates, and then the 16 columns that they multiply.
INLINE int64_t outputs_of(const layer *a) { return a->is_gated ? COLUMNS / 2 : COLUMNS; }

int64_t linear_tasks(const layer *a, range rows) {
  return rows.end > rows.first ? parts(rows.end - rows.first, slab_of(rows)) * parts(a->width, outputs_of(a)) : 0;
}
