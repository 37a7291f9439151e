// Attention over one split of the KV cache, on a CPU. A task is one split of one KV head of one row, for all the
// query heads that share it. Constants: see attention.h.
#include "attention.h"
#include "simd.h"

#define CELLS 64  // scored at once
#define VECTORS (HEAD / SIMD_ROWS)
#define SLAB MIN(VECTORS, GROUP <= 2 ? 4 : GROUP <= 6 ? 2 : 1)  // vectors of every head's output that fit the registers

// Vector v of a key or a value.
INLINE real load_vector(const u8 *part, int bits, int v) {
  int at = v * SIMD_ROWS, g = at / 32;
  if (bits == 16) return load_half_reals(part + 2 * at);
  const u8 *bytes = part + (bits == 8 ? at : g / 2 * 32 + at % 32);
  real codes;
  for (int i = 0; i < SIMD_ROWS; i++) codes[i] = bits == 8 ? bytes[i] - 128 : (bytes[i] >> g % 2 * 4 & 15) - 8;
  return codes * from_half(((const u16 *)(part + HEAD * bits / 8))[g]);
}

// Scores a cell for every head, as vectors that have yet to be summed.
INLINE void score(const u8 *key, const real *queries, real products[GROUP][CELLS], int c) {
  real sums[GROUP] = {{0}};
  UNROLL for (int v = 0; v < VECTORS; v++) {
    real x = load_vector(key, KEY_BITS, v);
    UNROLL for (int g = 0; g < GROUP; g++) sums[g] = fused(queries[g * VECTORS + v], x, sums[g]);
  }
  UNROLL for (int g = 0; g < GROUP; g++) products[g][c] = sums[g];
}

// Sums each of SIMD_ROWS vectors into one lane, by adding neighbours until one vector is left.
INLINE real sum_each(real *x) {
  UNROLL for (int count = SIMD_ROWS / 2; count; count /= 2)
    UNROLL for (int i = 0; i < count; i++) x[i] = add_neighbours(x[2 * i], x[2 * i + 1]);
  return x[0];
}

INLINE void add_values(const u8 **cells, int count, float weights[GROUP][CELLS], real out[GROUP][VECTORS]) {
  for (int first = 0; first < VECTORS; first += SLAB) {
    real sums[GROUP][SLAB] = {{{0}}};
    for (int c = 0; c < count; c++) UNROLL for (int v = 0; v < SLAB; v++) {
      real x = load_vector(cells[c] + KEY_BYTES, VALUE_BITS, MIN(first + v, VECTORS - 1));
      UNROLL for (int g = 0; g < GROUP; g++) sums[g][v] = fused(splat(weights[g][c]), x, sums[g][v]);
    }
    UNROLL for (int g = 0; g < GROUP; g++) UNROLL for (int v = 0; v < SLAB; v++) {
      if (first + v < VECTORS) out[g][first + v] += sums[g][v];
    }
  }
}

KERNEL(attend, AttentionArgs) {
  TASKS(task, rows_in_slab(a) * a->kv_heads * a->splits) {
    int rows = rows_in_slab(a), row = a->first_row + task % rows;  // neighbouring rows read the same cells
    int split = task / rows % a->splits, kv_head = task / rows / a->splits;
    const Text *text = text_of(a->window, row);
    int position = position_of(text, row), share = cells_a_split(a, position);
    int end = MIN(cells_seen(position), (split + 1) * share);
    if (split * share >= end) continue;
    const real *queries = (const real *)a->queries + ((i64)row * a->kv_heads + kv_head) * GROUP * VECTORS;
    SHARED real out[GROUP][VECTORS] = {{{0}}}, products[GROUP][CELLS];
    SHARED float weights[GROUP][CELLS], peaks[GROUP], sums[GROUP] = {0};
    const u8 *cells[CELLS];
    for (int g = 0; g < GROUP; g++) peaks[g] = -1e30f;
    for (int first = split * share; first < end; first += CELLS) {
      int count = MIN(CELLS, end - first);
      for (int c = 0; c < count; c++) {
        cells[c] = cell_bytes(a, cells_of(a, text), cell_at(a, row, position, first + c), kv_head);
        if (rows <= WINDOW_ROWS) for (int at = 0; at < CELL_BYTES; at += 64) __builtin_prefetch(cells[c] + at);
      }
      for (int c = 0; c < CEIL(count, SIMD_ROWS) * SIMD_ROWS; c++)
        score(cells[MIN(c, count - 1)], queries, products, c);
      for (int g = 0; g < GROUP; g++) {
        for (int c = 0; c < count; c += SIMD_ROWS) *(real *)(weights[g] + c) = sum_each(products[g] + c);
        int padded = CEIL(count, 16) * 16;  // whole vectors, so that no loop has a tail
        for (int c = count; c < padded; c++) weights[g][c] = -1e30f;
        u32 largest = sortable(peaks[g]);
        for (int c = 0; c < padded; c++) largest = MAX(largest, sortable(weights[g][c]));
        float peak = unsorted(largest), rescale = exponential(peaks[g] - peak), sum = 0;
        for (int c = 0; c < padded; c++) sum += weights[g][c] = exponential(weights[g][c] - peak);
        for (int v = 0; v < VECTORS; v++) out[g][v] *= rescale;
        peaks[g] = peak, sums[g] = sums[g] * rescale + sum;
      }
      add_values(cells, count, weights, out);
    }
    for (int g = 0; g < GROUP; g++) {
      float *partial = partial_of(a, row, kv_head * GROUP + g, split);
      memcpy(partial, out[g], sizeof out[g]);
      partial[HEAD] = peaks[g], partial[HEAD + 1] = sums[g];
    }
  }
}
