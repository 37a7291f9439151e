// A long chunk's DeltaNet, before and after the rule in deltanet_scan.cu. Constants: see deltanet.h.
#define BLOCK_THREADS 128
#define BLOCKS_PER_SM 6
#include "deltanet.h"

#define RUN_ROWS 16

// A task is one query, key or value head, for a run of rows.
KERNEL(long_convolve, DeltaNetArgs) {
  int rows = a->window->rows, all = 2 * a->key_heads + a->heads;
  TASKS(task, CEIL(rows, 4 * RUN_ROWS) * all) {
    int part = MIN(2, task % all / a->key_heads), head = task % all - part * a->key_heads;
    int first = (task / all * 4 + THREAD / WARP) * RUN_ROWS, count = MIN(RUN_ROWS, rows - first);
    for (int r = LANE; r < count * (DIM / 32); r += WARP)
      prefetch_line(row_of(a->qkv, first + r / (DIM / 32)) + channel_of(a, head, part) + r % (DIM / 32) * 32);
    for (int r = 0; r < count; r++) {
      float x[SLOTS(DIM)];
      convolve(a, a->window->text, head, first + r, part, x);
      OWN(j, i, DIM) mixed_at(a, first + r, head, part)[i] = to_finite_half(x[j]);
    }
  }
}

// A task is one row.
KERNEL(long_finish, DeltaNetArgs) {
  int rows = a->window->rows;
  TASKS(row, rows) {
    PREFETCH(a->outputs + (i64)row * a->heads * DIM, 4 * a->heads * DIM);
    PREFETCH(row_of(a->gate, row), 4 * a->heads * DIM);
    WARPS(head, a->heads) {
      finish(a, head, row, a->outputs + ((i64)row * a->heads + head) * DIM, 0, DIM / 32);
      if (row >= rows - HISTORY)
        for (int part = 0; part < 3; part++) remember_input(a, a->window->text, head, row, part);
    }
  }
}
