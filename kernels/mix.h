// What a hyper-connection makes of its first product. Constants: STREAMS, SPLITS.
#pragma once
#include "activations.h"

// A warp makes 32 values of one row's code.
INLINE void make_code(const MixArgs *a, int row, int group, const Activations *code, int code_row) {
  float values[SLOTS(32)];
  OWN(j, i, 32) values[j] = fast_silu(sum_of_parts(a->low, SPLITS, row, group * 32 + i) / STREAMS);
  publish(code, code_row, group, values);
}

// A warp makes the gains with which some rows' outputs go back into the streams.
INLINE void make_gains(const MixArgs *a, int row, int rows) {
  if (a->gains) LANES(item, rows * STREAMS) {
    float logit = sum_of_parts(a->inject, SPLITS, row + item / STREAMS, item % STREAMS) / STREAMS;
    a->gains[row * STREAMS + item] = 2 * fast_sigmoid(logit);
  }
}
