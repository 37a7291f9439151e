// Normalises and rotates a row's heads, and stores its keys and values. Constants: see attention.h.
#define BLOCK_THREADS 1024
#include "attention.h"

#define HISTORY 32  // the indexer's raw keys, by position, until their block is whole

// The cosines and then the sines of a position's angles.
INLINE void make_turns(const AttentionArgs *a, int position, int pair, float *turns) {
  float angle = (float)position * a->frequencies[pair];
  turns[pair] = cosf(angle) * a->rope_gain, turns[ROPE / 2 + pair] = sinf(angle) * a->rope_gain;
}

// A warp computes rope(rms(x)) into the slots that it OWNs. With no `norm`, it only rotates.
INLINE void rotate(const AttentionArgs *a, const float *x, const float *norm, int dim, const float *turns, float *out) {
  const float *cosines = turns, *sines = turns + ROPE / 2;
  float squares = 0;
  OWN(j, i, dim) squares += x[i] * x[i];
  float inverse = norm ? inverse_rms(warp_sum(squares), dim, a->eps) : 1.0f;
  OWN(j, i, dim) {
    out[j] = x[i] * inverse * (norm ? norm[i] : 1.0f);
    if (i >= ROPE) continue;
    int pair = ROPE_NEIGHBOURS ? i / 2 : i % (ROPE / 2), other = ROPE_NEIGHBOURS ? i ^ 1 : (i + ROPE / 2) % ROPE;
    float turned = x[other] * inverse * (norm ? norm[other] : 1.0f) * sines[pair];
    out[j] = fmaf(out[j], cosines[pair], i < other ? -turned : turned);
  }
}

// A row that ends a block pools its keys. Only the first such row reads the history, so that row also rewrites it.
INLINE void pool_index_keys(const AttentionArgs *a, const Text *text, int row, float *mean, const float *turns) {
  int start = text->position, rows = text->rows, own = row - text->first_row, position = start + own;
  float *history = a->index_history[text->slot];
  if ((position + 1) % RATIO == 0) {
    float key[SLOTS(INDEX_DIM)] = {0};
    UNROLL for (int back = 0; back < RATIO; back++) {
      const float *kept = history + (position - back) % HISTORY * INDEX_DIM;
      const float *raw = back <= own ? row_of(a->index_k, row - back) : kept;
      OWN(j, i, INDEX_DIM) key[j] += raw[i];
    }
    OWN(j, i, INDEX_DIM) mean[i] = key[j] / RATIO;
    SYNC_WARP();
    rotate(a, mean, a->index_k_norm, INDEX_DIM, turns, key);
    OWN(j, i, INDEX_DIM) a->index_keys[text->slot][(i64)(position / RATIO) * INDEX_DIM + i] = to_finite_half(key[j]);
  }
  if (own != MIN(rows - 1, RATIO - 1 - start % RATIO)) return;
  ROLLED for (int first = MAX(0, rows - HISTORY); first < rows; first += 4) {
    float raw[4][SLOTS(INDEX_DIM)];  // all are read before any is stored, so that the reads overlap
    UNROLL for (int k = 0; k < 4; k++)
      OWN(j, i, INDEX_DIM) raw[k][j] = row_of(a->index_k, text->first_row + MIN(first + k, rows - 1))[i];
    UNROLL for (int k = 0; k < 4; k++) if (first + k < rows)
      OWN(j, i, INDEX_DIM) history[(start + first + k) % HISTORY * INDEX_DIM + i] = raw[k][j];
  }
}

// A task is one row, and a warp takes one head of it.
KERNEL(prepare_heads, AttentionArgs) {
  SHARED float mean[INDEX_DIM], turns[2][ROPE];  // of the row, and of the start of a block that it ends
  int heads = a->kv_heads * GROUP;
  TASKS(row, a->window->rows) {
    const Text *text = text_of(a->window, row);
    Cells cells = cells_of(a, text);
    int position = position_of(text, row);
    EACH(i, INDEX_HEADS ? ROPE : ROPE / 2)
      make_turns(a, position - i / (ROPE / 2) * (RATIO - 1), i % (ROPE / 2), turns[i / (ROPE / 2)]);
    SYNC();
    WAIT();
    WARPS(item, heads + a->kv_heads + (INDEX_HEADS ? INDEX_HEADS + 1 : 0)) {
      float x[SLOTS(MAX(HEAD, INDEX_DIM))];
      int kv_head = item - heads, index_head = kv_head - a->kv_heads;
      if (!a->q.values && (item < heads || (index_head >= 0 && index_head < INDEX_HEADS))) continue;  // only cells
      if (item < heads) {
        rotate(a, row_of(a->q, row) + item * HEAD * (1 + GATED), a->q_norm, HEAD, turns[0], x);
        OWN(j, i, HEAD) a->queries[((i64)row * heads + item) * HEAD + i] = x[j] * a->scale;
      } else if (kv_head < a->kv_heads) {
        u8 *cell = cell_bytes(a, cells, position, kv_head);
        float value[SLOTS(HEAD)];
        OWN(j, i, HEAD) value[j] = row_of(a->v, row)[kv_head * HEAD + i];
        rotate(a, row_of(a->k, row) + kv_head * HEAD, a->k_norm, HEAD, turns[0], x);
        store_part(cell, KEY_BITS, x);
        store_part(cell + KEY_BYTES, VALUE_BITS, value);
      } else if (index_head < INDEX_HEADS) {
        rotate(a, row_of(a->index_q, row) + index_head * INDEX_DIM, a->index_q_norm, INDEX_DIM, turns[0], x);
        OWN(j, i, INDEX_DIM) a->index_queries[((i64)row * INDEX_HEADS + index_head) * INDEX_DIM + i] = x[j];
      } else {
        pool_index_keys(a, text, row, mean, turns[1]);
      }
    }
  }
}
