// What attention's kernels share. Constants: HEAD, GROUP (query heads per KV head), GATED, ROPE, ROPE_NEIGHBOURS,
// KEY_BITS and VALUE_BITS (16, 8 or 4), and the indexer's INDEX_HEADS (0 for dense attention), INDEX_DIM,
// RATIO (tokens a block) and BUDGET (blocks).
#pragma once
#include "activations.h"

INLINE int blocks_seen(int position) { return (position + 1) / RATIO; }
INLINE int is_sparse(int position) { return INDEX_HEADS && blocks_seen(position) > BUDGET; }
INLINE int rows_in_slab(const AttentionArgs *a) { return MAX(0, MIN(a->slab, a->window->rows - a->first_row)); }

// How many cells of the KV cache a token attends to: the chosen blocks and the unfinished one, or all so far.
INLINE int cells_seen(int position) {
  return is_sparse(position) ? BUDGET * RATIO + (position + 1) % RATIO : position + 1;
}

INLINE int cell_at(const AttentionArgs *a, int row, int position, int i) {
  if (!is_sparse(position)) return i;
  return (i < BUDGET * RATIO ? a->chosen[row * BUDGET + i / RATIO] : blocks_seen(position)) * RATIO + i % RATIO;
}

// The indexer scores this many blocks for a text's rows of the slab.
INLINE int blocks_in_reach(const AttentionArgs *a, const Text *text) {
  int first = MAX(a->first_row, text->first_row), end = MIN(a->first_row + a->slab, text->first_row + text->rows);
  return first < end && is_sparse(position_of(text, end - 1)) ? blocks_seen(position_of(text, end - 1)) : 0;
}

// The most of any text, which sets the distance between rows of scores.
INLINE int most_blocks(const AttentionArgs *a) {
  int most = 0;
  for (int t = 0; t < a->window->texts; t++) most = MAX(most, blocks_in_reach(a, a->window->text + t));
  return CEIL(most, 8) * 8;
}

INLINE float *scores_of(const AttentionArgs *a, int row, int most) {
  return a->scores + (i64)(row - a->first_row) * most;
}

// ---- A cell has a key and a value for each KV head. In 8 or 4 bits, each is its codes and then a half-precision
// scale for every 32. With 4 bits, a byte holds the same place of an even group and of the next.

#define PART_BYTES(bits) (HEAD * (bits) / 8 + ((bits) < 16) * 16)
#define KEY_BYTES PART_BYTES(KEY_BITS)
#define CELL_BYTES (KEY_BYTES + PART_BYTES(VALUE_BITS))

typedef struct { u8 *near, *far; } Cells;

INLINE Cells cells_of(const AttentionArgs *a, const Text *text) {
  Cells cells = {a->near[text->slot], *a->far[text->slot]};
  return cells;
}

INLINE u8 *cell_bytes(const AttentionArgs *a, Cells cells, int cell, int kv_head) {
  int near = cell < a->resident;
  i64 place = near ? cell : cell - a->resident;
  return (near ? cells.near : cells.far) + (place * a->kv_heads + kv_head) * CELL_BYTES;
}

// A warp stores a key or a value that it OWNs.
INLINE void store_part(u8 *part, int bits, const float *x) {
  int codes[HEAD / 32][SLOTS(32)], middle = bits == 8 ? 128 : 8;
  if (bits == 16) OWN(j, i, HEAD) ((u16 *)part)[i] = to_finite_half(x[j]);
  else UNROLL for (int g = 0; g < HEAD / 32; g++) {
    // The value of largest size gets the lowest code, whichever its sign, so that no code goes unused.
    u32 largest = 0;
    OWN(j, i, 32)
      largest = MAX(largest, float_bits(x[g * SLOTS(32) + j]) << 1 | float_bits(x[g * SLOTS(32) + j]) >> 31);
    largest = warp_max(largest);
    u16 scale = to_finite_half(bits_float(largest >> 1 | largest << 31) / -middle);
    float inverse = scale & 0x7fff ? 1.0f / from_half(scale) : 0.0f;
    OWN(j, i, 32) codes[g][j] = MAX(0, MIN(2 * middle - 1, (int)rintf(x[g * SLOTS(32) + j] * inverse) + middle));
    if (bits == 8) OWN(j, i, 32) part[32 * g + i] = codes[g][j];
    else if (g % 2) OWN(j, i, 32) part[g / 2 * 32 + i] = codes[g / 2 * 2][j] | codes[g][j] << 4;
    if (LANE == 0) ((u16 *)(part + HEAD * bits / 8))[g] = scale;
  }
}

// ---- A row's cells are split over tasks by its own position alone, so other rows never change its result.

#define PARTIAL (HEAD + 4)  // a split's weighted values, then its largest score and the sum of its weights

INLINE int cells_a_split(const AttentionArgs *a, int position) {
  const int least = GPU ? 32 : 256;
  return CEIL(CEIL(cells_seen(position), a->splits), least) * least;
}

INLINE float *partial_of(const AttentionArgs *a, int row, int head, int split) {
  return a->partials + (((i64)(row - a->first_row) * a->kv_heads * GROUP + head) * a->splits + split) * PARTIAL;
}
