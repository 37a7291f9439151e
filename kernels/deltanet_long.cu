// A long chunk's DeltaNet. Only the rule itself must go row by row, so it gets a kernel of its own, in which every
// four columns of the state stay in one warp's registers from the first row to the last. Constants: see deltanet.h.
#define BLOCK_THREADS 128
#define BLOCKS_PER_SM 3
#include "deltanet.h"

#define AHEAD 4  // rows that the scan loads while it works on those before
#define RUN_ROWS 16

INLINE float *mixed_at(const DeltaNetArgs *a, int row, int head, int part) {
  return a->mixed + (i64)row * (2 * a->key_heads + a->heads) * DIM + channel_of(a, head, part);
}

// A task is one query, key or value head, for a run of rows.
KERNEL(long_convolve, DeltaNetArgs) {
  int rows = a->window->rows, all = 2 * a->key_heads + a->heads;
  TASKS(task, CEIL(rows, 4 * RUN_ROWS) * all) {
    int part = MIN(2, task % all / a->key_heads), head = task % all - part * a->key_heads;
    int first = (task / all * 4 + THREAD / WARP) * RUN_ROWS, count = MIN(RUN_ROWS, rows - first);
    for (int r = LANE; r < count * (DIM / 32); r += WARP)
      prefetch_line(row_of(a->qkv, first + r / (DIM / 32)) + channel_of(a, head, part) + r % (DIM / 32) * 32);
    if (part == 2 && LANE < count) make_rates(a, head, first + LANE, a->rates + 2 * ((i64)(first + LANE) * a->heads + head));
    for (int r = 0; r < count; r++) convolve(a, head, first + r, part, mixed_at(a, first + r, head, part));
  }
}

struct Row { float query[SLOTS(DIM)], key[SLOTS(DIM)]; float4 values; float2 rates; };

INLINE Row load_row(const DeltaNetArgs *a, int row, int head, int column) {
  Row x;
  OWN(j, i, DIM) x.query[j] = mixed_at(a, row, head, 0)[i], x.key[j] = mixed_at(a, row, head, 1)[i];
  x.values = *(const float4 *)(mixed_at(a, row, head, 2) + column);
  x.rates = ((const float2 *)a->rates)[(i64)row * a->heads + head];
  return x;
}

// A task is 16 columns of one head.
KERNEL(long_scan, DeltaNetArgs) {
  int rows = a->window->rows;
  TASKS(task, a->heads * DIM / 16 * (rows > 0)) {
    int head = task / (DIM / 16), column = task % (DIM / 16) * 16 + THREAD / WARP * COLUMNS;
    Columns4 state;
    Row waiting[AHEAD];
    load_state(a, head, column, state);
    UNROLL for (int r = 0; r < AHEAD; r++) waiting[r] = load_row(a, MIN(r, rows - 1), head, column);
    for (int first = 0; first < rows; first += AHEAD) {
      int far = MIN(first + 8 * AHEAD + THREAD / WARP, rows - 1);
      if (LANE < 3 * DIM / 32) prefetch_line(mixed_at(a, far, head, LANE / (DIM / 32)) + LANE % (DIM / 32) * 32);
      UNROLL for (int r = 0; r < AHEAD; r++) {
        Row x = waiting[r];
        waiting[r] = load_row(a, MIN(first + r + AHEAD, rows - 1), head, column);
        bool real = first + r < rows;  // a row past the end changes nothing
        float values[] = {x.values.x, x.values.y, x.values.z, x.values.w}, out[COLUMNS];
        float rates[] = {real ? x.rates.x : 1.0f, real ? x.rates.y : 0.0f};
        delta_rule(state, x.query, x.key, rates, values, out);
        float *outputs = a->outputs + ((i64)(first + r) * a->heads + head) * DIM + column;
        if (LANE == 0 && real) *(float4 *)outputs = float4{out[0], out[1], out[2], out[3]};
      }
    }
    store_state(a, head, column, state);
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
      if (row >= rows - HISTORY) for (int part = 0; part < 3; part++) remember_input(a, head, row, part);
    }
  }
}
