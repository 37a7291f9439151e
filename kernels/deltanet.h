// The steps of a gated DeltaNet, each for one warp. Constants: DIM, TAPS.
// The state is stored [value][key]: each column of S then evolves on its own.
#pragma once
#include "activations.h"

#define COLUMNS 4   // columns of the state that a warp updates at once
#define HISTORY 16  // past inputs of the convolution, by position. Each head has a copy, so none waits for another
typedef float Columns4[COLUMNS][SLOTS(DIM)];

INLINE int channel_of(const DeltaNetArgs *a, int head, int part) {
  return (part == 2 ? 2 * a->key_heads + head : part * a->key_heads + head % a->key_heads) * DIM;
}
INLINE float *history_at(const DeltaNetArgs *a, const Text *text, int head, int position, int part) {
  return a->history[text->slot] + ((head * HISTORY + (position & (HISTORY - 1))) * 3 + part) * DIM;
}

// Where a long chunk keeps a row's convolved query, key or value.
INLINE u16 *mixed_at(const DeltaNetArgs *a, int row, int head, int part) {
  return a->mixed + (i64)row * (2 * a->key_heads + a->heads) * DIM + channel_of(a, head, part);
}

// The query (part 0), key (1) or value (2) of one of the text's rows, as a warp OWNs it.
INLINE void convolve(const DeltaNetArgs *a, const Text *text, int head, int row, int part, float *out) {
  int channel = channel_of(a, head, part);
  float x[SLOTS(DIM)] = {0}, squares = 0;
  UNROLL for (int tap = 0; tap < TAPS; tap++) {
    int from = row + tap - (TAPS - 1), position = text->position + from;
    const float *input =
        from >= 0 ? row_of(a->qkv, text->first_row + from) + channel : history_at(a, text, head, position, part);
    OWN(j, i, DIM) x[j] = fmaf(a->conv[(channel + i) * TAPS + tap], position >= 0 ? input[i] : 0.0f, x[j]);
  }
  OWN(j, i, DIM) x[j] = fast_silu(x[j]), squares += x[j] * x[j];
  float scale = part == 2 ? 1.0f : 1.0f / sqrtf((warp_sum(squares) + 1e-6f) * (part == 0 ? DIM : 1));
  OWN(j, i, DIM) out[j] = x[j] * scale;
}

INLINE void remember_input(const DeltaNetArgs *a, const Text *text, int head, int row, int part) {
  float *kept = history_at(a, text, head, text->position + row, part), inputs[SLOTS(DIM)];
  OWN(j, i, DIM) inputs[j] = row_of(a->qkv, text->first_row + row)[channel_of(a, head, part) + i];
  OWN(j, i, DIM) kept[i] = inputs[j];
}

// One lane works out a row's decay and beta.
INLINE void make_rates(const DeltaNetArgs *a, int head, int row, float *out) {
  float step = row_of(a->alpha, row)[head] + a->bias[head], beta = row_of(a->beta, row)[head];
  out[0] = exponential(a->rate[head] * (step > 20 ? step : log1pf(exponential(step)))), out[1] = sigmoid(beta);
}

// Fades four columns, and adds the key times each one's correction. `key` is as a warp OWNs it.
INLINE void update(Columns4 s, const float *key, float decay, const float *corrections) {
  UNROLL for (int c = 0; c < COLUMNS; c++) OWN(j, i, DIM) s[c][j] = fmaf(key[j], corrections[c], s[c][j] * decay);
}

// A window logs each draft's key, corrections and decay, and leaves the stored state as it was before them.
#define LOG_ENTRY (2 * DIM + 4)
INLINE float *log_entry(const DeltaNetArgs *a, const Text *text, int head, int draft) {
  return a->log[text->slot] + (head * CUT_ROWS + draft) * LOG_ENTRY;
}

// Loads four columns, and takes in the drafts that the last window accepted. At the start of a text they are empty.
INLINE void load_state(const DeltaNetArgs *a, const Text *text, int head, int column, Columns4 s) {
  const float *stored = a->state[text->slot] + (head * DIM + column) * DIM;
  UNROLL for (int c = 0; c < COLUMNS; c++) OWN(j, i, DIM) s[c][j] = text->position ? stored[c * DIM + i] : 0.0f;
  for (int draft = 0; draft < text->replay; draft++) {
    const float *entry = log_entry(a, text, head, draft);
    float key[SLOTS(DIM)];
    OWN(j, i, DIM) key[j] = entry[i];
    update(s, key, entry[2 * DIM], entry + DIM + column);
  }
}

INLINE void store_state(const DeltaNetArgs *a, const Text *text, int head, int column, Columns4 s) {
  float *stored = a->state[text->slot] + (head * DIM + column) * DIM;
  UNROLL for (int c = 0; c < COLUMNS; c++) OWN(j, i, DIM) stored[c * DIM + i] = s[c][j];
}

// Normalises and gates some groups of one head's `outputs`.
INLINE void finish(const DeltaNetArgs *a, int head, int row, const float *outputs, int first_group, int groups) {
  float squares = 0, values[DIM / 32][SLOTS(32)];
  UNROLL for (int g = 0; g < groups; g++) OWN(j, i, 32) {
    int at = 32 * (first_group + g) + i;
    float gate = row_of(a->gate, row)[head * DIM + at];
    values[g][j] = fast_sigmoid(gate) * (a->sigmoid_gate ? 1.0f : gate) * a->norm[at] * outputs[at];
  }
  OWN(j, i, DIM) squares += outputs[i] * outputs[i];
  float inverse = inverse_rms(warp_sum(squares), DIM, a->eps);
  UNROLL for (int g = 0; g < groups; g++) {
    OWN(j, i, 32) values[g][j] *= inverse;
    publish(&a->out, row, head * (DIM / 32) + first_group + g, values[g]);
  }
}
