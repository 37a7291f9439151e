// Dense matrices as rows of halves, for a long chunk: thousands of rows then share the cost, and cuBLAS multiplies.
// Constants: TYPES.
#define BLOCK_THREADS 256
#define BLOCKS_PER_SM 4
#include "halves.h"

INLINE void expand_as(int type, const u8 *tile, int group, uint4 *out) {
  Halves weights(type, tile, LANE, group, codebook(type));
  FOUR(i) out[i] = weights.octet(type, i);
}

// A task is 8 groups of one tile, one for each warp.
KERNEL(expand, ExpandArgs) {
  int groups = a->columns / 32, parts = CEIL(groups, 8);
  TASKS(task, a->tiles * parts) {
    int tile = task / parts, own_tile = tile, group = task % parts * 8 + THREAD / WARP;
    const Matrix *matrix = a->matrices;
    while (own_tile >= matrix->tiles) own_tile -= matrix++->tiles;
    uint4 *out = (uint4 *)(a->out + (i64)(32 * tile + LANE) * a->columns + 32 * group);
#define TYPE(name) case name: expand_as(name, tile_of(matrix, 0, own_tile), group, out); break;
    if (group < groups) switch (matrix->type) { TYPES }
  }
}
