// A long chunk's hyper-connection read, around its second product. Constants: STREAMS, RANK, SPLITS.
#define BLOCK_THREADS 320
#define BLOCKS_PER_SM 4
#include "mix.h"

KERNEL(long_code, MixArgs) {
  TASKS(row, a->window->rows) {
    WARPS(group, RANK / 32) make_code(a, row, group, &a->code, row);
    if (THREAD < WARP) make_gains(a, row, 1);
  }
}

KERNEL(long_mix, MixArgs) {
  int width = a->out.width;
  TASKS(row, a->window->rows) for (int first = THREAD / WARP * 4; first < width / 32; first += THREADS / WARP * 4) {
    const u16 *normed = a->normed.halves + (i64)row * STREAMS * width;
    float means[4] = {0};
    UNROLL for (int g = 0; g < 4; g++) UNROLL for (int stream = 0; stream < STREAMS; stream++) {
      int at = stream * width + 32 * MIN(first + g, width / 32 - 1) + LANE;
      means[g] += fast_sigmoid(row_of(a->gates, row)[at]) * from_half(normed[at]) / STREAMS;
    }
    UNROLL for (int g = 0; g < 4; g++) if (first + g < width / 32) publish(&a->out, row, first + g, means + g);
  }
}
