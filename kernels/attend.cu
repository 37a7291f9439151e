// Attention over the KV cache. A row's cells are split over tasks, and a second kernel joins the parts.
// The split follows from the row's own position, so other rows never change its result. Constants: see attention.h.
#define BLOCK_THREADS 512
#include "attention.h"

#define CELLS 64            // scored at once
#define PARTIAL (HEAD + 4)  // a part's weighted values, then its largest score and the sum of its weights
#define MAX_SPLITS 64
#define DIMS CEIL(HEAD, THREADS)
#define MY_DIMS(j, i) for (int j = 0, i = THREAD; j < DIMS; j++, i += THREADS) if (!GPU || i < HEAD)

INLINE int cells_a_split(const AttentionArgs *a, int position) { return MAX(32, CEIL(cells_seen(position), a->splits)); }

// A task is one split of one KV head of one row, for all the query heads that share it.
KERNEL(attend, AttentionArgs) {
  SHARED float queries[GROUP][HEAD], weights[GROUP][CELLS], peaks[GROUP], sums[GROUP], rescales[GROUP];
  SHARED int cells[CELLS];
  int start = a->window->position;
  TASKS(task, a->window->rows * a->kv_heads * a->splits) {
    int split = task % a->splits, kv_head = task / a->splits % a->kv_heads, row = task / a->splits / a->kv_heads;
    int position = start + row, share = cells_a_split(a, position), end = MIN(cells_seen(position), (split + 1) * share);
    if (split * share >= end) continue;
    const u16 *keys = a->keys + (i64)kv_head * a->context * HEAD, *values = a->values + (i64)kv_head * a->context * HEAD;
    i64 first_head = ((i64)row * a->kv_heads + kv_head) * GROUP;
    float out[GROUP][DIMS] = {{0}};
    WAIT();
    UNROLL_SOME EACH(i, GROUP * HEAD) (&queries[0][0])[i] = a->queries[first_head * HEAD + i];
    EACH(g, GROUP) peaks[g] = -1e30f, sums[g] = 0;
    for (int first = split * share; first < end; first += CELLS) {
      int count = MIN(CELLS, end - first);
      SYNC();
      EACH(c, count) {
        cells[c] = cell_at(a, row, position, first + c);
        for (int i = 0; i < HEAD; i += 64) prefetch_line(keys + (i64)cells[c] * HEAD + i), prefetch_line(values + (i64)cells[c] * HEAD + i);
      }
      SYNC();
      WARPS(c, count) {
        float key[SLOTS(HEAD)], scores[GROUP];
        OWN(j, i, HEAD) key[j] = from_half(keys[(i64)cells[c] * HEAD + i]);
        UNROLL for (int g = 0; g < GROUP; g++) {
          float score = 0;
          OWN(j, i, HEAD) score += queries[g][i] * key[j];
          scores[g] = warp_sum(score);
        }
        if (LANE == 0) UNROLL for (int g = 0; g < GROUP; g++) weights[g][c] = scores[g];
      }
      SYNC();
      WARPS(g, GROUP) {
        float earlier = peaks[g], sum = 0;
        u32 largest = sortable(earlier);
        LANES(c, count) largest = MAX(largest, sortable(weights[g][c]));
        float peak = unsorted(warp_max(largest)), rescale = exponential(earlier - peak);
        LANES(c, count) sum += weights[g][c] = exponential(weights[g][c] - peak);
        sum = warp_sum(sum);
        if (LANE == 0) peaks[g] = peak, sums[g] = sums[g] * rescale + sum, rescales[g] = rescale;
      }
      SYNC();
      UNROLL for (int g = 0; g < GROUP; g++) MY_DIMS(j, i) out[g][j] *= rescales[g];
      if (THREAD < HEAD) UNROLL_SOME for (int c = 0; c < count; c++) {
        float value[DIMS];
        MY_DIMS(j, i) value[j] = from_half(values[(i64)cells[c] * HEAD + i]);
        UNROLL for (int g = 0; g < GROUP; g++) MY_DIMS(j, i) out[g][j] = fmaf(weights[g][c], value[j], out[g][j]);
      }
    }
    UNROLL for (int g = 0; g < GROUP; g++) {
      float *partial = a->partials + ((first_head + g) * a->splits + split) * PARTIAL;
      MY_DIMS(j, i) partial[i] = out[g][j];
      if (THREAD == 0) partial[HEAD] = peaks[g], partial[HEAD + 1] = sums[g];
    }
  }
}

// A task is one query head of one row.
KERNEL(join_splits, AttentionArgs) {
  SHARED float shares[MAX_SPLITS];
  int heads = a->kv_heads * GROUP, start = a->window->position;
  TASKS(task, a->window->rows * heads) {
    int row = task / heads, head = task % heads, used = CEIL(cells_seen(start + row), cells_a_split(a, start + row));
    const float *partials = a->partials + (i64)task * a->splits * PARTIAL;
    WAIT();
    WARPS(only, 1) {
      u32 largest = 0;
      float sum = 0;
      LANES(s, used) largest = MAX(largest, sortable(partials[s * PARTIAL + HEAD]));
      float peak = unsorted(warp_max(largest));
      LANES(s, used) sum += partials[s * PARTIAL + HEAD + 1] * (shares[s] = exponential(partials[s * PARTIAL + HEAD] - peak));
      sum = warp_sum(sum);
      LANES(s, used) shares[s] /= sum;
    }
    SYNC();
    WARPS(group, HEAD / 32) {
      const float *gate = row_of(a->q, row) + (2 * head + 1) * HEAD + 32 * group;
      float out[SLOTS(32)] = {0};
      UNROLL_SOME for (int s = 0; s < used; s++) OWN(j, i, 32) out[j] = fmaf(shares[s], partials[s * PARTIAL + 32 * group + i], out[j]);
      if (GATED) OWN(j, i, 32) out[j] *= sigmoid(gate[i]);
      publish(&a->out, row, head * (HEAD / 32) + group, out);
    }
  }
}
