// Several matrices, each in its own format, times the same activations. Constants: ROWS, TYPES.
#define BLOCK_THREADS 320
#define BLOCKS_PER_SM 2
#define ROW_STEP 4
#include "dot.h"

#define MAX_WAYS 10

// A task is one tile for one group of rows. A short, wide product is also split over tasks; its reader adds the parts.
KERNEL(matmul, MatmulArgs) {
  SHARED Sums runs[MAX_WAYS];
  SHARED u32 entries[NEAR_ENTRIES];
  int count = ROWS == 1 ? 1 : *a->rows, first = ROWS > 1 && a->first_row ? *a->first_row : 0;
  int groups = CEIL(count, ROWS), tiles = a->outputs ? CEIL(*a->outputs, 32) : a->tiles;
  TASKS(task, tiles * a->splits * groups) {
    u32 piece = groups > 1 ? (u32)task / groups : task;
    int row = (task - piece * groups) * ROWS, tile = a->splits > 1 ? piece / a->splits : piece;
    int split = piece - tile * a->splits;
    if (GPU) tile = tile % 2 ? tiles - 1 - tile / 2 : tile / 2;  // from both ends, so early blocks meet every format
    const Matrix *matrix = a->matrices;
    int own_tile = tile;
    while (own_tile >= matrix->tiles) own_tile -= matrix++->tiles;
    Rows rows = consecutive_rows(&a->x, first + row, count - row);
    Tile weights = {tile_of(matrix, 0, own_tile), entries, ROWS > 1 && task < a->rehearsing && THREAD < WARP};
    // Weights that the warps cannot all hold at once wait in the L2 cache.
    int bytes = a->in_rounds || is_float(matrix->type) ? matrix->tile_bytes / a->splits & -16 : 0;
    if (THREAD < WARP) prefetch_range(weights.bytes + split * bytes, bytes);
    if (load_codebook(matrix->type, entries)) SYNC();
    WARPS(way, a->ways) {
      multiply(matrix->type, weights, a->x.width, split * a->ways + way, a->splits * a->ways, &rows,
          runs[way] AND_WAIT);
    }
    WAIT();
    SYNC();
    WARPS(r, rows.count) {
      float sums[SLOTS(32)], *out = a->out + (((i64)(row + r) * a->splits + split) * a->tiles + tile) * 32;
      total(runs, a->ways, r, sums);
      OWN(j, i, 32) out[i] = sums[j];
    }
  }
}
