// matmul.cu on the tensor cores, for a hyper-connection's first product. Constants: ROWS (8 or 16), TYPES.
#define BLOCK_THREADS 640  // few, large blocks leave whole multiprocessors for those of the next kernel to wait on
#include "dot_tensor.h"

#define MAX_WAYS 20

// A task is one split of one tile, for one group of rows.
KERNEL(tensor_matmul, MatmulArgs) {
  SHARED Sums runs[MAX_WAYS];
  int count = *a->rows, warp = THREAD / WARP;
  u32 splits = a->splits, pieces = a->tiles * splits;
  TASKS(task, pieces * CEIL(count, ROWS)) {
    int row = task / pieces * ROWS, split = task % pieces % splits, tile = task % pieces / splits, own_tile = tile;
    const Matrix *matrix = a->matrices;
    while (own_tile >= matrix->tiles) own_tile -= matrix++->tiles;
    Rows rows = {a->x.halves + (i64)row * a->x.width, a->x.width, MIN(ROWS, count - row)};
    const u8 *weights = tile_of(matrix, 0, own_tile);
    if (warp < a->ways)
      multiply(matrix->type, weights, split * a->ways + warp, splits * a->ways, rows, runs[warp], [] { WAIT(); });
    WAIT();
    SYNC();
    WARPS(r, rows.count)
      a->out[(((i64)(row + r) * splits + split) * a->tiles + tile) * 32 + LANE] = total(runs, a->ways, r);
  }
}
