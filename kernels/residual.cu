// Adds a branch's output to the residual streams, and normalises them for the next branch.
// The output comes as TERMS weighted terms: a layer's experts, or the parts of a split product. Constants: WIDTH, TERMS.
#define BLOCK_THREADS 1024
#include "activations.h"
#include "courier.h"

#define GROUPS (WIDTH / 32)
#define ROUNDS CEIL(GROUPS, THREADS / WARP)
#define MY_GROUPS(round, group) \
  UNROLL_SOME for (int round = 0, group = THREAD / WARP; round < ROUNDS; round++, group += THREADS / WARP) if (group < GROUPS)

// A task is one stream of one row.
KERNEL(add_and_norm, ResidualArgs) {
  int rows = a->window->rows;
  PREFETCH(a->norm + BLOCK % a->streams * WIDTH, 4 * WIDTH);
  WAIT();
  if (a->courier) await_pool(a->courier);
  TASKS(task, rows * a->streams) {
    int row = task / a->streams, stream = task % a->streams;
    const float *terms[TERMS + 1], *norm = a->norm + stream * WIDTH;
    float weights[TERMS + 1], x[ROUNDS][SLOTS(32)], squares = 0;
    float gain = a->gains ? a->gains[task] : a->gain;
    UNROLL for (int t = 0; t < TERMS; t++) {
      i64 pair = (i64)row * TERMS + t;
      terms[t] = (a->from_pool && a->from_pool[pair] ? a->pool_terms : a->terms) + pair * WIDTH;
      weights[t] = a->weights ? a->weights[pair] : 1.0f;
    }
    MY_GROUPS(round, group) OWN(j, i, 32) x[round][j] = a->before ? a->before[(i64)task * WIDTH + 32 * group + i] : 0.0f;
    MY_GROUPS(round, group) OWN(j, i, 32) {
      float y = 0;
      UNROLL for (int t = 0; t < TERMS; t++) y = fmaf(weights[t], fresh(float, terms[t] + 32 * group + i), y);
      x[round][j] = fmaf(gain, y, x[round][j]);
      squares += x[round][j] * x[round][j];
    }
    float inverse = inverse_rms(block_sum(squares), WIDTH, a->eps);
    MY_GROUPS(round, group) OWN(j, i, 32) a->after[(i64)task * WIDTH + 32 * group + i] = x[round][j];
    MY_GROUPS(round, group) OWN(j, i, 32) x[round][j] *= inverse * norm[32 * group + i];
    MY_GROUPS(round, group) publish(&a->normed, row, stream * GROUPS + group, x[round]);
  }
}
