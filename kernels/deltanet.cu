// Gated DeltaNet, from the projections to the gated, normalised output. Constants: DIM, TAPS.
#define BLOCK_THREADS 1024
#include "activations.h"

#define BATCH 8     // rows between barriers
#define COLUMNS 4   // columns of the state that a warp updates at once
#define HISTORY 16  // past inputs of the convolution, by position. Each head has its own copy, so none waits for another

INLINE int channel_of(const DeltaNetArgs *a, int head, int part) {
  return (part == 2 ? 2 * a->key_heads + head : part * a->key_heads + head % a->key_heads) * DIM;
}

// A warp makes the query (part 0), key (1) or value (2) of one row.
INLINE void convolve(const DeltaNetArgs *a, const float *history, int head, int row, int part, float *out) {
  int channel = channel_of(a, head, part);
  float x[SLOTS(DIM)] = {0}, squares = 0;
  UNROLL for (int tap = 0; tap < TAPS; tap++) {
    int from = row + tap - (TAPS - 1), position = a->window->position + from;
    const float *input = from >= 0 ? row_of(a->qkv, from) + channel : history + ((position & (HISTORY - 1)) * 3 + part) * DIM;
    OWN(j, i, DIM) x[j] = fmaf(a->conv[(channel + i) * TAPS + tap], position >= 0 ? input[i] : 0.0f, x[j]);
  }
  OWN(j, i, DIM) x[j] = silu(x[j]), squares += x[j] * x[j];
  float scale = part == 2 ? 1.0f : 1.0f / sqrtf((warp_sum(squares) + 1e-6f) * (part == 0 ? DIM : 1));
  OWN(j, i, DIM) out[i] = x[j] * scale;
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(exponential(x)); }

// A task is one value head. Its state is stored [value][key]: each column of S then evolves on its own.
KERNEL(deltanet, DeltaNetArgs) {
  SHARED float qkv[BATCH][3][DIM], outputs[BATCH][DIM], decays[BATCH], betas[BATCH];
  int rows = a->window->rows, position = a->window->position;
  TASKS(head, a->heads) {
    float *state = a->state + head * DIM * DIM, *history = a->history + head * HISTORY * 3 * DIM;
    float rate = a->rate[head], bias = a->bias[head];
    PREFETCH(state, 4 * DIM * DIM);
    PREFETCH(a->norm, 4 * DIM);
    for (int part = 0; part < 3; part++) PREFETCH(a->conv + channel_of(a, head, part) * TAPS, 4 * DIM * TAPS);
    for (int back = 1; back < TAPS; back++) PREFETCH(history + ((position - back) & (HISTORY - 1)) * 3 * DIM, 12 * DIM);
    WAIT();
    for (int first = 0; first < rows; first += BATCH) {
      int count = MIN(BATCH, rows - first);
      WARPS(item, 4 * count) {
        int r = item / 4, part = item % 4;
        if (part < 3) convolve(a, history, head, first + r, part, qkv[r][part]);
        else if (LANE == 0) {
          betas[r] = sigmoid(row_of(a->beta, first + r)[head]);
          decays[r] = exponential(rate * softplus(row_of(a->alpha, first + r)[head] + bias));
        }
      }
      SYNC();
      WARPS(item, DIM / COLUMNS) {
        float s[COLUMNS][SLOTS(DIM)], *stored = state + item * COLUMNS * DIM;
        UNROLL for (int c = 0; c < COLUMNS; c++) OWN(j, i, DIM) s[c][j] = position + first ? stored[c * DIM + i] : 0.0f;
        for (int r = 0; r < count; r++) {
          const float *query = qkv[r][0], *key = qkv[r][1], *value = qkv[r][2] + item * COLUMNS;
          float read[COLUMNS];
          UNROLL for (int c = 0; c < COLUMNS; c++) {
            float recalled = 0, output = 0;
            OWN(j, i, DIM) s[c][j] *= decays[r], recalled += s[c][j] * key[i];
            float correction = betas[r] * (value[c] - warp_sum(recalled));
            OWN(j, i, DIM) s[c][j] = fmaf(key[i], correction, s[c][j]), output += s[c][j] * query[i];
            read[c] = warp_sum(output);
          }
          if (LANE == 0) UNROLL for (int c = 0; c < COLUMNS; c++) outputs[r][item * COLUMNS + c] = read[c];
        }
        UNROLL for (int c = 0; c < COLUMNS; c++) OWN(j, i, DIM) stored[c * DIM + i] = s[c][j];
      }
      SYNC();
      WARPS(item, count * (DIM / 32)) {
        int r = item / (DIM / 32), group = item % (DIM / 32);
        const float *gate = row_of(a->gate, first + r) + head * DIM + 32 * group;
        float values[SLOTS(32)], squares = 0;
        OWN(j, i, 32) values[j] = sigmoid(gate[i]) * (a->sigmoid_gate ? 1.0f : gate[i]) * a->norm[32 * group + i];
        OWN(j, i, DIM) squares += outputs[r][i] * outputs[r][i];
        float inverse = inverse_rms(warp_sum(squares), DIM, a->eps);
        OWN(j, i, 32) values[j] *= outputs[r][32 * group + i] * inverse;
        publish(&a->out, first + r, head * (DIM / 32) + group, values);
      }
    }
    WARPS(item, 3 * MIN(rows, HISTORY)) {
      int row = rows - 1 - item / 3, part = item % 3;
      float *kept = history + (((position + row) & (HISTORY - 1)) * 3 + part) * DIM, inputs[SLOTS(DIM)];
      OWN(j, i, DIM) inputs[j] = row_of(a->qkv, row)[channel_of(a, head, part) + i];
      OWN(j, i, DIM) kept[i] = inputs[j];
    }
  }
}
