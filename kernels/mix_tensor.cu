// mix.cu on the tensor cores. Constants: ROWS (8 or 16), TYPES, STREAMS, RANK, SPLITS.
#define WAYS MIN(CEIL(RANK, 128), 16 / STREAMS)
#define BLOCK_THREADS (32 * STREAMS * WAYS)
#include "dot_tensor.h"
#include "mix.h"

// The block makes some rows' codes, each thread four values at a time.
INLINE void make_codes(const MixArgs *a, int row, int rows, u16 *code) {
  FEW(item, rows * (RANK / 4)) {
    float sums[4] = {0};
    UNROLL for (int split = 0; split < SPLITS; split++) {
      float4 part = ((const float4 *)row_of(a->low, (row + item / (RANK / 4)) * SPLITS + split))[item % (RANK / 4)];
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
    FOUR(i) sums[i] = MIN(65504.0f, fast_silu(sums[i] * (1.0f / STREAMS)));
    ((uint2 *)code)[item] = uint2{pair_of(sums[0], sums[1]), pair_of(sums[2], sums[3])};
  }
}

// A task is 32 columns of every stream, for one group of rows. One more task for each group makes the gains.
KERNEL(tensor_mix, MixArgs) {
  const int rounds = CEIL(ROWS, STREAMS * WAYS);
  SHARED u16 code[ROWS * RANK];
  SHARED Sums runs[STREAMS * WAYS];
  int count = a->window->rows, tiles = a->out.width / 32, warp = THREAD / WARP;
  TASKS(task, (tiles + 1) * CEIL(count, ROWS)) {
    int tile = task % (tiles + 1), row = task / (tiles + 1) * ROWS, rows = MIN(ROWS, count - row);
    if (tile == tiles) {
      WAIT();
      WARPS(r, rows) make_gains(a, row + r, 1);
      continue;
    }
    u16 normed[rounds][STREAMS];
    const u8 *weights = tile_of(&a->up, 0, warp / WAYS * tiles + tile);
    multiply(a->up.type, weights, warp % WAYS, WAYS, Rows{code, RANK, rows}, runs[warp], [&] {
      WAIT();
      UNROLL for (int round = 0; round < rounds; round++) UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        i64 own = row + MIN(rows - 1, warp + round * STREAMS * WAYS);
        normed[round][stream] = a->normed.halves[((own * STREAMS + stream) * tiles + tile) * 32 + LANE];
      }
      make_codes(a, row, rows, code);
      SYNC();
    });
    SYNC();
    UNROLL for (int round = 0, r = warp; round < rounds; round++, r += STREAMS * WAYS) if (r < rows) {
      float mean = 0;
      UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        float gate = fast_sigmoid(total(runs + stream * WAYS, WAYS, r));
        mean = fmaf(gate, from_half(normed[round][stream]) * (1.0f / STREAMS), mean);
      }
      publish(&a->out, row + r, tile, &mean);
    }
  }
}
