// Attention over one split of the KV cache, on a CPU. A task is one split of one KV head of one row, for all the
// query heads that share it. Constants: see attention.h.
#include "attention.h"

#define CELLS 64  // scored at once

INLINE void load_part(const u8 *part, int bits, float *out) {
  if (bits == 16) for (int i = 0; i < HEAD; i++) out[i] = from_half(((const u16 *)part)[i]);
  else for (int g = 0; g < HEAD / 32; g++) {
    float scale = from_half(((const u16 *)(part + HEAD * bits / 8))[g]);
    for (int i = 0; i < 32; i++) {
      out[32 * g + i] = scale * (bits == 8 ? part[32 * g + i] - 128 : (part[g / 2 * 32 + i] >> g % 2 * 4 & 15) - 8);
    }
  }
}

KERNEL(attend, AttentionArgs) {
  TASKS(task, rows_in_slab(a) * a->kv_heads * a->splits) {
    int split = task % a->splits, kv_head = task / a->splits % a->kv_heads;
    int row = a->first_row + task / a->splits / a->kv_heads;
    int position = a->window->position + row, share = cells_a_split(a, position);
    int end = MIN(cells_seen(position), (split + 1) * share);
    if (split * share >= end) continue;
    const float *queries = a->queries + ((i64)row * a->kv_heads + kv_head) * GROUP * HEAD;
    SHARED float out[GROUP][HEAD] = {{0}}, weights[GROUP][CELLS], x[HEAD], peaks[GROUP], sums[GROUP] = {0};
    const u8 *cells[CELLS];
    for (int g = 0; g < GROUP; g++) peaks[g] = -1e30f;
    for (int first = split * share; first < end; first += CELLS) {
      int count = MIN(CELLS, end - first);
      for (int c = 0; c < count; c++) {
        cells[c] = cell_bytes(a, *a->far, cell_at(a, row, position, first + c), kv_head);
        for (int at = 0; at < CELL_BYTES; at += 64) __builtin_prefetch(cells[c] + at);
      }
      for (int c = 0; c < count; c++) {
        load_part(cells[c], KEY_BITS, x);
        for (int g = 0; g < GROUP; g++) {
          float score = 0;
          for (int i = 0; i < HEAD; i++) score += queries[g * HEAD + i] * x[i];
          weights[g][c] = score;
        }
      }
      for (int g = 0; g < GROUP; g++) {
        u32 largest = sortable(peaks[g]);
        for (int c = 0; c < count; c++) largest = MAX(largest, sortable(weights[g][c]));
        float peak = unsorted(largest), rescale = exponential(peaks[g] - peak), sum = 0;
        for (int c = 0; c < count; c++) sum += weights[g][c] = exponential(weights[g][c] - peak);
        for (int i = 0; i < HEAD; i++) out[g][i] *= rescale;
        peaks[g] = peak, sums[g] = sums[g] * rescale + sum;
      }
      for (int c = 0; c < count; c++) {
        load_part(cells[c] + KEY_BYTES, VALUE_BITS, x);
        for (int g = 0; g < GROUP; g++) for (int i = 0; i < HEAD; i++) out[g][i] = fmaf(weights[g][c], x[i], out[g][i]);
      }
    }
    for (int g = 0; g < GROUP; g++) {
      float *partial = partial_of(a, row, kv_head * GROUP + g, split);
      memcpy(partial, out[g], sizeof out[g]);
      partial[HEAD] = peaks[g], partial[HEAD + 1] = sums[g];
    }
  }
}
