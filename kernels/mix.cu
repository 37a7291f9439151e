// The second half of a hyper-connection read: gates from the low-rank code, and the streams' gated mean.
// Constants: ROWS, TYPES, STREAMS, RANK, SPLITS.
#define BLOCK_THREADS 640
#define INPUTS_ARE_SHARED
#include "dot.h"

#define WAYS (GPU ? CEIL(20, STREAMS) : 1)

INLINE float mean_over_streams(Columns parts, int row, int column) {
  float sum = 0;
  UNROLL for (int split = 0; split < SPLITS; split++) sum += row_of(parts, row * SPLITS + split)[column];
  return sum / STREAMS;
}

// A task is 32 columns of every stream, for one group of rows.
KERNEL(mix, MixArgs) {
  SHARED float code_values[ROWS * RANK];
  SHARED Int8Block code_blocks[ROWS * RANK / 32];
  SHARED Sums runs[STREAMS * WAYS];
  Activations code = {code_values, code_blocks, RANK};
  int count = ROWS == 1 ? 1 : a->window->rows, tiles = a->out.width / 32, coded_row = -1;
  TASKS(task, tiles * CEIL(count, ROWS)) {
    int tile = task % tiles, row = task / tiles * ROWS;
    Rows rows = consecutive_rows(&code, 0, count - row);
    for (int stream = 0; stream < STREAMS; stream++) PREFETCH(tile_of(&a->up, 0, stream * tiles + tile), a->up.tile_bytes);
    WAIT();
    if (coded_row != row) WARPS(item, rows.count * (RANK / 32)) {
      int r = item / (RANK / 32), group = item % (RANK / 32);
      float values[SLOTS(32)];
      OWN(j, i, 32) values[j] = silu(mean_over_streams(a->low, row + r, group * 32 + i));
      publish(&code, r, group, values);
    }
    coded_row = row;
    SYNC();
    WARPS(item, STREAMS * WAYS) {
      multiply(a->up.type, tile_of(&a->up, 0, item / WAYS * tiles + tile), RANK, item % WAYS, WAYS, &rows, runs[item]);
    }
    SYNC();
    WARPS(r, rows.count) {
      float mean[SLOTS(32)] = {0}, gates[SLOTS(32)];
      UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        const float *normed = a->normed.values + (((i64)(row + r) * STREAMS + stream) * tiles + tile) * 32;
        total(runs + stream * WAYS, WAYS, r, gates);
        OWN(j, i, 32) mean[j] += sigmoid(gates[j]) * normed[i] / STREAMS;
      }
      publish(&a->out, row + r, tile, mean);
    }
    if (a->gains && tile == 0 && THREAD >= THREADS - WARP) LANES(item, rows.count * STREAMS) {  // the last warp is idle
      a->gains[row * STREAMS + item] = 2 * sigmoid(mean_over_streams(a->inject, row + item / STREAMS, item % STREAMS));
    }
  }
}
