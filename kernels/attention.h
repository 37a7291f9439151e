// What attention's kernels share. Constants: HEAD, GROUP (query heads per KV head), GATED, ROPE, ROPE_NEIGHBOURS,
// and the indexer's INDEX_HEADS (0 for dense attention), INDEX_DIM, RATIO (tokens a block) and BUDGET (blocks).
#pragma once
#include "activations.h"

INLINE int blocks_seen(int position) { return (position + 1) / RATIO; }
INLINE int is_sparse(int position) { return INDEX_HEADS && blocks_seen(position) > BUDGET; }

// How many cells of the KV cache a token attends to: the chosen blocks and the unfinished one, or all so far.
INLINE int cells_seen(int position) { return is_sparse(position) ? BUDGET * RATIO + (position + 1) % RATIO : position + 1; }

INLINE int cell_at(const AttentionArgs *a, int row, int position, int i) {
  if (!is_sparse(position)) return i;
  return (i < BUDGET * RATIO ? a->chosen[row * BUDGET + i / RATIO] : blocks_seen(position)) * RATIO + i % RATIO;
}
