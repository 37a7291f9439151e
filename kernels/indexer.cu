// Sparse attention's indexer: scores every whole block of the context, and keeps the best. Constants: see attention.h.
#define BLOCK_THREADS 512
#include "attention.h"
#include "select.h"

#define BLOCKS_A_TASK 16

KERNEL(score_blocks, AttentionArgs) {
  int start = a->window->position, rows = a->window->rows;
  int slices = is_sparse(start + rows - 1) ? CEIL(blocks_seen(start + rows - 1), BLOCKS_A_TASK) : 0;
  TASKS(task, rows * slices) {
    int row = task / slices, first = task % slices * BLOCKS_A_TASK, count = MIN(BLOCKS_A_TASK, blocks_seen(start + row) - first);
    if (!is_sparse(start + row)) continue;
    const float *queries = a->index_queries + (i64)row * INDEX_HEADS * INDEX_DIM, *keys = a->index_keys + (i64)first * INDEX_DIM;
    PREFETCH(keys, 4 * count * INDEX_DIM);
    WAIT();
    WARPS(block, count) {
      float score = 0;
      UNROLL_SOME for (int head = 0; head < INDEX_HEADS; head++) {
        float product = 0;
        OWN(j, i, INDEX_DIM) product += queries[head * INDEX_DIM + i] * keys[block * INDEX_DIM + i];
        product = warp_sum(product);
        score += product > 0 ? product : 0.0f;
      }
      if (LANE == 0) a->scores[(i64)row * (a->context / RATIO) + first + block] = score;
    }
  }
}

// Lists the BUDGET best blocks in the order of the context. Of those that tie at the cut, the earliest win.
KERNEL(choose_blocks, AttentionArgs) {
  int start = a->window->position;
  TASKS(row, a->window->rows) {
    if (!is_sparse(start + row)) continue;
    WAIT();
    Candidates list = {a->scores + (i64)row * (a->context / RATIO), 0, blocks_seen(start + row), 0.0f};
    u32 ties, better = 0, tied = 0;
    float cut = cut_at(list, BUDGET, 0, 0, &ties);
    RUN(block, list.count) better += list.values[block] > cut, tied += list.values[block] == cut;
    better = block_prefix(better), tied = block_prefix(tied);
    RUN(block, list.count) {
      float score = list.values[block];
      if (score > cut || (score == cut && tied < ties)) a->chosen[row * BUDGET + better + MIN(tied, ties)] = block;
      better += score > cut, tied += score == cut;
    }
  }
}
