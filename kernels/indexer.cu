// Sparse attention's indexer: scores every whole block of the context. Constants: see attention.h.
#define BLOCK_THREADS 256
#include "attention.h"

#if GPU
#include "tensor.h"

// A warp scores a run of blocks for 16 rows of a text, whose queries stay in its registers. A block's warps take
// different rows of the same run if there are rows enough, and otherwise different runs.
KERNEL(score_blocks, AttentionArgs) {
  const int heads = MAX(INDEX_HEADS, 1), parts = INDEX_DIM / 32;
  int groups = CEIL(rows_in_slab(a), 16), run = groups > 4 ? 512 : 32, most = most_blocks(a), runs = CEIL(most, run);
  int a_text = CEIL(groups * runs, THREADS / WARP);
  TASKS(task, a->window->texts * a_text) {
    const Text *text = a->window->text + task / a_text;
    const u16 *index_keys = a->index_keys[text->slot];
    int item = task % a_text * (THREADS / WARP) + THREAD / WARP, begin = item / groups * run;
    int top = MAX(a->first_row, text->first_row) + item % groups * 16, row = top + QUAD;
    int blocks = blocks_in_reach(a, text), end_row = MIN(a->first_row + a->slab, text->first_row + text->rows);
    if (begin >= blocks || top >= end_row) continue;
    LANES(line, MIN(32, blocks - begin) * INDEX_DIM / 64)
      prefetch_line(index_keys + (i64)begin * INDEX_DIM + 64 * line);
    WAIT();
    uint4 queries[heads * parts][2];
    UNROLL for (int i = 0; i < 2 * heads * parts; i++) {
      const float *query = a->index_queries + (i64)MIN(row + i % 2 * 8, end_row - 1) * heads * INDEX_DIM;
      queries[i / 2][i % 2] = halves_of(query + i / 2 * 32 + 8 * IN_QUAD);
    }
    _Pragma("unroll 2") for (int first = begin; first < MIN(blocks, begin + run); first += 8) {
      const uint4 *key = (const uint4 *)(index_keys + (i64)MIN(first + QUAD, blocks - 1) * INDEX_DIM) + IN_QUAD;
      uint4 keys[parts];
      float scores[4] = {0};
      UNROLL for (int part = 0; part < parts; part++) keys[part] = key[4 * part];
      UNROLL for (int head = 0; head < heads; head++) {
        float products[4] = {0};
        UNROLL for (int p = 0; p < parts; p++)
          mma_twice(products, queries[head * parts + p][0], queries[head * parts + p][1], keys[p]);
        UNROLL for (int i = 0; i < 4; i++) scores[i] += products[i] > 0 ? products[i] : 0.0f;
      }
      UNROLL for (int h = 0; h < 2; h++) if (row + 8 * h < end_row) {
        ((float2 *)(scores_of(a, row + 8 * h, most) + first))[IN_QUAD] = float2{scores[2 * h], scores[2 * h + 1]};
      }
    }
  }
}
#else
KERNEL(score_blocks, AttentionArgs) {
  int most = most_blocks(a), runs = CEIL(most, 64);
  TASKS(task, rows_in_slab(a) * runs) {
    int row = a->first_row + task / runs, first = task % runs * 64;
    const Text *text = text_of(a->window, row);
    const float *queries = a->index_queries + (i64)row * INDEX_HEADS * INDEX_DIM;
    for (int block = first; block < MIN(first + 64, blocks_seen(position_of(text, row))); block++) {
      float score = 0;
      for (int head = 0; head < INDEX_HEADS; head++) {
        float product = 0;
        for (int i = 0; i < INDEX_DIM; i++)
          product += queries[head * INDEX_DIM + i] * from_half(a->index_keys[text->slot][(i64)block * INDEX_DIM + i]);
        score += product > 0 ? product : 0.0f;
      }
      scores_of(a, row, most)[block] = score;
    }
  }
}
#endif
