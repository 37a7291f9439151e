// Gated DeltaNet in one kernel, from the projections to the gated, normalised output. Constants: see deltanet.h.
#define BLOCK_THREADS 1024
#include "deltanet.h"

#define BATCH 8  // rows between barriers
#define ROUNDS CEIL(DIM / COLUMNS, THREADS / WARP)
#define MY_COLUMNS(round, column)                                                    \
  UNROLL_SOME for (int round = 0, column = THREAD / WARP * COLUMNS; round < ROUNDS; \
                   round++, column += THREADS / WARP * COLUMNS) if (column < DIM)

INLINE void recall(Columns4 s, const float *key, float *out) {
  UNROLL for (int c = 0; c < COLUMNS; c++) {
    float sum = 0;
    OWN(j, i, DIM) sum = fmaf(s[c][j], key[j], sum);
    out[c] = sum;
  }
  warp_sum4(out);
}

// The delta rule for one row. It turns `values` into the corrections, and writes the outputs.
INLINE void delta_rule(Columns4 s, const float *query, const float *key, const float *rates, float *values,
    float *out) {
  recall(s, key, out);
  UNROLL for (int c = 0; c < COLUMNS; c++) values[c] = rates[1] * (values[c] - rates[0] * out[c]);
  update(s, key, rates[0], values);
  recall(s, query, out);
}

// A task is one value head of one text. In a later part of a cut window, no row is certain.
KERNEL(deltanet, DeltaNetArgs) {
  SHARED float qkv[BATCH][3][DIM], outputs[BATCH][DIM], rates[BATCH][2];
  TASKS(task, a->window->texts * a->heads) {
    const Text *text = a->window->text + task / a->heads;
    int head = task % a->heads, rows = text->rows, certain = text->logged ? -text->logged : rows - text->drafts;
    if (!rows) continue;
    Columns4 state[ROUNDS];
    PREFETCH(a->norm, 4 * DIM);
    if (THREAD == 0) prefetch_line(a->rate + head), prefetch_line(a->bias + head);
    ROLLED for (int part = 0; part < 3; part++) PREFETCH(a->conv + channel_of(a, head, part) * TAPS, 4 * DIM * TAPS);
    ROLLED for (int back = 1; back < TAPS; back++)
      PREFETCH(history_at(a, text, head, text->position - back, 0), 12 * DIM);
    MY_COLUMNS(round, column) load_state(a, text, head, column, state[round]);
    WAIT();
    for (int first = 0; first < rows; first += BATCH) {
      int count = MIN(BATCH, rows - first);
      WARPS(item, 4 * count) {
        int r = item / 4, part = item % 4;
        float x[SLOTS(DIM)];
        if (part < 3) {
          convolve(a, text, head, first + r, part, x);
          OWN(j, i, DIM) qkv[r][part][i] = x[j];
        } else if (LANE == 0) {
          make_rates(a, head, text->first_row + first + r, rates[r]);
        }
      }
      SYNC();
      MY_COLUMNS(round, column) ROLLED for (int r = 0; r < count; r++) {
        float query[SLOTS(DIM)], key[SLOTS(DIM)], values[COLUMNS], out[COLUMNS];
        OWN(j, i, DIM) query[j] = qkv[r][0][i], key[j] = qkv[r][1][i];
        UNROLL for (int c = 0; c < COLUMNS; c++) values[c] = qkv[r][2][column + c];
        delta_rule(state[round], query, key, rates[r], values, out);
        if (LANE == 0) UNROLL for (int c = 0; c < COLUMNS; c++) outputs[r][column + c] = out[c];
        int draft = first + r - certain;
        if (draft == -1) store_state(a, text, head, column, state[round]);
        if (draft < 0) continue;
        float *entry = log_entry(a, text, head, draft);
        if (LANE == 0) UNROLL for (int c = 0; c < COLUMNS; c++) entry[DIM + column + c] = values[c];
        if (column == 0) OWN(j, i, DIM) entry[i] = key[j];
        if (column == 0 && LANE == 0) entry[2 * DIM] = rates[r][0];
      }
      SYNC();
      WARPS(item, count * (DIM / 32))
        finish(a, head, text->first_row + first + item / (DIM / 32), outputs[item / (DIM / 32)], item % (DIM / 32), 1);
    }
    // The last warps have the least to do.
    int kept = 3 * MIN(rows, HISTORY), warps = THREADS / WARP;
    ROLLED for (int item = warps - 1 - THREAD / WARP; item < kept; item += warps)
      remember_input(a, text, head, rows - 1 - item / 3, item % 3);
  }
}
