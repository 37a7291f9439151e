// Attention over one split of the KV cache, on the tensor cores. A warp takes one split of one KV head, for a tile of
// 16 queries: the heads that share it, of ROWS_A_TILE rows. A block takes TILES neighbouring tiles, so that all but one
// find the cells in the L1 cache. The other constants are attention.h's.
#define BLOCK_THREADS (32 * TILES)
#define BLOCKS_PER_SM (8 / TILES)
#include "attention.h"
#include "tensor.h"

#define SPANS CEIL(HEAD, 64)
// Dense attention knows its cells before it waits, and asks for so many early. Older cards' L2 would not hold them.
#define AHEAD (!INDEX_HEADS && TILES == 1 && ARCH >= 890 ? 32 * CEIL(1024, CELL_BYTES) : 0)

INLINE void prefetch_cell(const u8 *cell) {
  UNROLL for (int at = 0; at < CELL_BYTES; at += 128) prefetch_line(cell + at);
}

// Dimensions `at` to `at + 7` of a key or a value.
INLINE uint4 load_eight(const u8 *part, int bits, int at) {
  if (bits == 16) return *(const uint4 *)(part + 2 * at);
  u32 scale = ((const u16 *)(part + HEAD * bits / 8))[at / 32] * 0x10001u, shift = at / 32 % 2 * 4;
  uint2 codes = *(const uint2 *)(part + (bits == 8 ? at : at / 64 * 32 + at % 32));
  if (bits == 8) return halves_of(codes.x, codes.y, 128, scale, 0);
  return halves_of(codes.x >> shift & 0x0f0f0f0f, codes.y >> shift & 0x0f0f0f0f, 8, scale, 0);
}

INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// Of a lane's pairs, the first belongs to query QUAD and the second to query QUAD + 8.
struct Softmax { float peaks[2], sums[2], out[SPANS][8][4]; };

// Turns the scores of 16 cells into weights, and rescales what has been summed if one of them is a new peak.
INLINE void weigh(Softmax &s, float scores[2][4]) {
  float rescales[2];
  UNROLL for (int h = 0; h < 2; h++) {
    float largest = fmaxf(fmaxf(scores[0][2 * h], scores[0][2 * h + 1]), fmaxf(scores[1][2 * h], scores[1][2 * h + 1]));
    float peak = fmaxf(s.peaks[h], quad_max(largest));
    rescales[h] = fast_exponential(s.peaks[h] - peak), s.peaks[h] = peak, s.sums[h] *= rescales[h];
    UNROLL for (int i = 0; i < 4; i++)
      s.sums[h] += scores[i / 2][2 * h + i % 2] = fast_exponential(scores[i / 2][2 * h + i % 2] - peak);
  }
  if (!warp_max(rescales[0] != 1 || rescales[1] != 1)) return;
  UNROLL for (int i = 0; i < SPANS * 32; i++) s.out[i / 32][i / 4 % 8][i % 4] *= rescales[i % 4 / 2];
}

// Values lie by cell and the product wants them by dimension, so each pair is picked from two cells.
INLINE void add_values(Softmax &s, float weights[2][4], const u8 *const *values) {
  u32 p[4];
  UNROLL for (int i = 0; i < 4; i++) p[i] = pair_of(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
  UNROLL for (int span = 0; span < SPANS; span++) {
    u32 v[4][4];
    UNROLL for (int c = 0; c < 4; c++) {
      uint4 eight = load_eight(values[c], VALUE_BITS,
          HEAD % 64 ? MIN(64 * span + 8 * QUAD, HEAD - 8) : 64 * span + 8 * QUAD);
      v[c][0] = eight.x, v[c][1] = eight.y, v[c][2] = eight.z, v[c][3] = eight.w;
    }
    UNROLL for (int d = 0; d < 8; d++) {
      u32 which = d % 2 ? 0x7632 : 0x5410;
      mma(s.out[span][d], p[0], p[1], p[2], p[3], permute(v[0][d / 2], v[1][d / 2], which),
          permute(v[2][d / 2], v[3][d / 2], which));
    }
  }
}

KERNEL(attend, AttentionArgs) {
  SHARED uint4 all_queries[TILES][HEAD / 32][2][WARP];
  auto queries = all_queries[TILES > 1 ? THREAD / WARP : 0];
  TASKS(task, CEIL(rows_in_slab(a), ROWS_A_TILE * TILES) * a->kv_heads * a->splits) {
    int split = task % a->splits, kv_head = task / a->splits % a->kv_heads, last = task / a->splits / a->kv_heads;
    // Late rows see most, so they go first. A tile's queries are `before` its last row.
    if (TILES > 1) last = rows_in_slab(a) - 1 - (last * TILES + THREAD / WARP) * ROWS_A_TILE;
    int row = a->first_row + last;
    int queries_there = ROWS_A_TILE > 1 ? GROUP * MIN(ROWS_A_TILE, last + 1) : GROUP, before[2], heads[2];
    if (TILES > 1 && last < 0) continue;
    UNROLL for (int h = 0; h < 2; h++) {
      int query = MIN(QUAD + 8 * h, queries_there - 1);
      before[h] = ROWS_A_TILE > 1 ? query / GROUP : 0, heads[h] = kv_head * GROUP + query - before[h] * GROUP;
    }
    const Text *text = text_of(a->window, row);
    Cells stored = cells_of(a, text);
    int position = position_of(text, row), share = cells_a_split(a, position);
    int begin = split * share, end = MIN(cells_seen(position), begin + share);
    if (begin >= end) continue;
    if (AHEAD) LANES(i, MIN(AHEAD, end - begin)) prefetch_cell(cell_bytes(a, stored, begin + i, kv_head));
    WAIT();
    int next_cell = cell_at(a, row, position, MIN(begin + LANE, end - 1));
    UNROLL for (int i = 0; i < HEAD / 16; i++) {
      i64 head = (i64)(row - before[i % 2]) * a->kv_heads * GROUP + heads[i % 2];
      queries[i / 2][i % 2][LANE] = halves_of(a->queries + head * HEAD + i / 2 * 32 + 8 * IN_QUAD);
    }
    Softmax s = {{-1e30f, -1e30f}};
    for (int first = begin; first < end; first += 32) {
      int own_cell = next_cell;
      if (first + 32 < end) next_cell = cell_at(a, row, position, MIN(first + 32 + LANE, end - 1));
      int coming = AHEAD ? MIN(own_cell + AHEAD, end - 1) : own_cell;
      if (a->splits > 1) prefetch_cell(cell_bytes(a, stored, coming, kv_head));
      UNROLL_NONE for (int half = 0; half < 32 && first + half < end; half += 16) {
        auto cell = [&](int i) { return cell_bytes(a, stored, __shfl_sync(~0u, own_cell, half + i), kv_head); };
        const u8 *keys[2] = {cell(QUAD), cell(QUAD + 8)}, *values[4];
        UNROLL for (int c = 0; c < 4; c++) values[c] = cell(c / 2 * 8 + 2 * IN_QUAD + c % 2) + KEY_BYTES;
        float scores[2][4] = {{0}};
        UNROLL for (int part = 0; part < HEAD / 32; part++) UNROLL for (int n = 0; n < 2; n++) {
          mma_twice(scores[n], queries[part][0][LANE], queries[part][1][LANE],
              load_eight(keys[n], KEY_BITS, 32 * part + 8 * IN_QUAD));
        }
        UNROLL for (int i = 0; i < 8; i++) if (first + half + i / 4 * 8 + 2 * IN_QUAD + i % 2 >= end - before[i / 2 % 2])
          scores[i / 4][i % 4] = -1e30f;
        weigh(s, scores);
        add_values(s, scores, values);
      }
    }
    UNROLL for (int h = 0; h < 2; h++) {
      s.sums[h] += __shfl_xor_sync(~0u, s.sums[h], 1), s.sums[h] += __shfl_xor_sync(~0u, s.sums[h], 2);
      if (QUAD + 8 * h >= queries_there) continue;
      float *partial = partial_of(a, row - before[h], heads[h], split);
      if (IN_QUAD == 0) partial[HEAD] = s.peaks[h], partial[HEAD + 1] = s.sums[h];
      UNROLL for (int i = 0; i < 4 * SPANS; i++) {
        float(*out)[4] = s.out[i / 4] + i % 2 * 4;
        int at = i / 4 * 64 + 16 * IN_QUAD + i % 4 * 4, c = 2 * h + i % 4 / 2;
        if (at < HEAD) *(float4 *)(partial + at) = float4{out[0][c], out[1][c], out[2][c], out[3][c]};
      }
    }
  }
}
