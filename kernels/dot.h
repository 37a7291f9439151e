// A tile of weights times up to ROWS rows of activations.
//
// A row's columns are cut into `ways` runs that depend on the shape alone. Each run is one chain of explicit fmas
// over exact integer products, and `total` adds the runs in order: so a CPU and a GPU agree to the bit.
#pragma once
#include "activations.h"
#include "formats.h"

#if GPU
struct __align__(16) FloatBlock { float values[32]; };
#else
typedef struct { float values[32]; } FloatBlock;
#endif

// Which rows of x to multiply.
typedef struct { const Activations *x; int count, index[ROWS]; } Rows;
typedef float Sums[ROWS][32];
typedef struct { const u8 *bytes; const u32 *near_codebook; } Tile;

// A GPU keeps the sums in registers, and takes ROW_STEP rows together even if some are not in use.
#if GPU
#define EACH_ROW(r, count) UNROLL for (int r = 0; r < ROWS; r++) if (r < ROW_STEP || r / ROW_STEP * ROW_STEP < count)
#define SUM(sums, r) sums[r]
#else
#define EACH_ROW(r, count) UNROLL_NONE for (int r = 0; r < (ROWS == 1 ? 1 : count); r++)
#define SUM(sums, r) sums[r * (32 / SIMD_ROWS)]
#endif

// Runs are made of segments: as many blocks as a GPU thread can hold in its registers.
INLINE int segment_blocks(int type) {
  return type == F32 ? 1 : is_float(type) ? 2 : type == Q8_0 ? 4 : 256 / block_values(type);
}
INLINE int input_bytes(int type) {
  return is_float(type) ? sizeof(FloatBlock) : block_values(type) / 32 * sizeof(Int8Block);
}

#ifndef SUMS_IN_SHORTS
INLINE word dot_words(word sum, const word *q, const int *x, int count, int bias, int bits) {
  EIGHT(i) if (i < count) sum = dot4(sum, q[i], x[i], bias);
  return sum;
}
#endif

INLINE real add_group(real sum, const Group *w, const Int8Block *x) {
  UNROLL for (int part = 0; part < 2; part++) {
    if (part == w->parts) break;
    word input_sum = splat_word(x->sums[w->parts == 1 ? 2 : part]);
    word unbiased = -BIAS_LEFT(w->bias) * input_sum;
    word product = dot_words(unbiased, w->q + 4 * part, x->q + 4 * part, 8 / w->parts, w->bias, w->bits);
    real scale = splat(x->scale);
    sum = fused(w->scale[part] * scale, to_real(product), sum);
    if (w->has_minimum) sum = fused(-w->minimum[part], scale * to_real(input_sum), sum);
  }
  return sum;
}

// Where each row's inputs for a block are: evenly spaced once a GPU has staged them, and anywhere on a CPU.
typedef struct { const u8 *first; const u32 *offsets; int stride, count; } Inputs;
INLINE const u8 *input_row(Inputs x, int r) { return x.first + (GPU ? r * x.stride : x.offsets[r]); }
INLINE Inputs advance(Inputs x, int type, int blocks) { return x.first += blocks * input_bytes(type), x; }

// Adds one block's products to `sums`. Each group is unpacked once for all rows.
INLINE void add_block(int type, Packed block, Inputs x, real *sums) {
  if (is_float(type)) {
    EACH_ROW(r, x.count) {
      const FloatBlock *in = (const FloatBlock *)input_row(x, r);
      real chains[2] = {splat(0), splat(0)};
      FOUR(i) EIGHT(j) {
        chains[j % 2] = fused(unpack_float(type, block, 8 * i + j), splat(in->values[8 * i + j]), chains[j % 2]);
      }
      SUM(sums, r) += chains[0] + chains[1];
    }
    return;
  }
  EIGHT(g) {
    if (g == block_values(type) / 32) break;
    Group weights = unpack(type, block, g);
    EACH_ROW(r, x.count) SUM(sums, r) = add_group(SUM(sums, r), &weights, (const Int8Block *)input_row(x, r) + g);
  }
}

#if GPU
// Copies some inputs into the warp's shared memory: one trip to the L2 cache, not one for each block and row.
#define STAGE_BYTES ((ROWS <= 4 && !HOLD_WEIGHTS ? 16 : 8) * (int)sizeof(Int8Block))
INLINE Inputs stage(Inputs x, int bytes) {
#ifdef INPUTS_ARE_SHARED
  return x;
#else
  SHARED uint4 staged[THREADS / WARP][ROWS][STAGE_BYTES / 16];
  SYNC_WARP();
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int i = 0; i < STAGE_BYTES / 16; i += WARP) {
    if (r < x.count && 16 * (i + LANE) < bytes)
      start_copy(&staged[THREAD / WARP][r][i + LANE], x.first + x.offsets[r] + 16 * (i + LANE), true);
  }
  finish_copies();
  SYNC_WARP();
  return Inputs{(const u8 *)staged[THREAD / WARP], 0, sizeof staged[0][0], x.count};
#endif
}

#if !HOLD_WEIGHTS
INLINE Packed packed_at(int type, Tile tile, u32 index) {
  const u8 *block = tile.bytes + index * 32 * block_bytes(type);
  u32 half = block_bytes(type) % 4 ? ((const u16 *)(block + block_bytes(type) / 4 * 128))[LANE] : 0;
  return Packed{(const word *)block + LANE, 32, half, codebook_at(type, tile.near_codebook)};
}

// A lane takes a row of the tile. It unpacks four groups at a time, so that their loads are in flight together.
INLINE void multiply_run(int type, Tile tile, int first, int end, Inputs x, Sums out) {
  const u32 groups = block_values(type) / 32, a_stage = STAGE_BYTES / input_bytes(type);
  real sums[ROWS] = {0};
  prefetch_range(tile.bytes + 32 * first * block_bytes(type), 32 * (end - first) * block_bytes(type));
  WAIT();
  UNROLL_NONE for (int at = first; at < end; at += a_stage) {
    u32 blocks = MIN((int)a_stage, end - at);
    Inputs staged = stage(advance(x, type, at), blocks * input_bytes(type));
    if (is_float(type)) {
      UNROLL_NONE for (u32 b = 0; b < blocks; b++)
        add_block(type, packed_at(type, tile, at + b), advance(staged, type, b), sums);
      continue;
    }
    UNROLL_NONE for (u32 four = 0; 4 * four < blocks * groups; four++) {
      Group weights[4];
      u32 left = groups == 8 ? 4 : blocks * groups - 4 * four;
      FOUR(i) {
        u32 block = groups == 8 ? four / 2 : MIN(4 / groups * four + i / groups, blocks - 1);
        weights[i] = unpack(type, packed_at(type, tile, at + block), groups == 8 ? four % 2 * 4 + i : i % groups);
      }
      EACH_ROW(r, x.count) FOUR(i) {
        real sum = add_group(sums[r], weights + i, (const Int8Block *)input_row(staged, r) + 4 * four + i);
        sums[r] = i == 0 || i < left ? sum : sums[r];
      }
    }
  }
  EACH_ROW(r, x.count) out[r][LANE] = sums[r];
}
#else
// Or it holds a whole segment in its registers, and asks for that before it waits for the activations to exist.
INLINE void multiply_run(int type, Tile tile, int first, int end, Inputs x, Sums out) {
  const int words = block_bytes(type) / 4, segment = segment_blocks(type);
  real sums[ROWS] = {0};
  prefetch_range(tile.bytes + 32 * (first + segment) * block_bytes(type),
      32 * (end - first - segment) * block_bytes(type));
  UNROLL_NONE for (int at = first; at < end; at += segment) {
    word held[52], halves[8] = {0};
    EIGHT(b) if (b < segment && (b == 0 || at + b < end)) {
      const u8 *block = tile.bytes + (at + b) * 32 * block_bytes(type);
      UNROLL for (int i = 0; i < 52; i++) if (i < words) held[b * words + i] = stream_word(block + 128 * i + 4 * LANE);
      if (block_bytes(type) % 4) halves[b] = stream_half(block + 128 * words + 2 * LANE);
    }
    WAIT();
    Inputs staged = stage(advance(x, type, at), MIN(segment, end - at) * input_bytes(type));
    EIGHT(b) if (b < segment && (b == 0 || at + b < end)) {
      add_block(type, Packed{held + b * words, 1, halves[b], codebook_at(type, tile.near_codebook)},
          advance(staged, type, b), sums);
    }
  }
  EACH_ROW(r, x.count) out[r][LANE] = sums[r];
}
#endif
#else
#define PREFETCH_BYTES 3072

INLINE void multiply_run(int type, Tile tile, int first, int end, Inputs x, Sums out) {
  const int words = block_bytes(type) / 4, parts = 32 / SIMD_ROWS, lines = CEIL(block_bytes(type), 2 * parts);
  EACH_ROW(r, x.count) memset(out[r], 0, sizeof out[r]);
  for (int at = first; at < end; at++) {
    const u8 *block = tile.bytes + at * 32 * block_bytes(type);
    UNROLL_NONE for (int part = 0; part < parts; part++) {
      UNROLL for (int line = 0; line < lines; line++)
        __builtin_prefetch(block + PREFETCH_BYTES + 64 * (part * lines + line));
      word half = block_bytes(type) % 4 ? load_halves(block + 128 * words + 2 * SIMD_ROWS * part) : splat_word(0);
      real *sums = (real *)out[0] + part, alone = *sums;
      Packed packed = {(const word *)block + part, parts, half, codebook(type)};
      add_block(type, packed, advance(x, type, at), ROWS == 1 ? &alone : sums);
      if (ROWS == 1) *sums = alone;
    }
  }
}
#endif

INLINE void multiply_as(int type, Tile tile, int columns, int way, int ways, const Rows *rows, Sums out) {
  int blocks = columns / block_values(type);
  int row_bytes = rows->x->width / 32 * (input_bytes(type) * 32 / block_values(type));
  int run = CEIL(CEIL(blocks, segment_blocks(type)), ways) * segment_blocks(type);
  u32 offsets[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) offsets[r] = (u32)rows->index[r] * row_bytes;
  const u8 *first = is_float(type) ? (const u8 *)rows->x->values : (const u8 *)rows->x->blocks;
  Inputs x = {first, offsets, row_bytes, ROWS == 1 ? 1 : rows->count};
  multiply_run(type, tile, way * run, MIN(blocks, (way + 1) * run), x, out);
}

// One warp multiplies one run of a tile.
#if GPU
INLINE
#else
static __attribute__((noinline))
#endif
void multiply(int type, Tile tile, int columns, int way, int ways, const Rows *rows, Sums out) {
#define TYPE(name) case name: multiply_as(name, tile, columns, way, ways, rows, out); break;
  switch (type) { TYPES }
}

// Adds the runs of one row of activations, for the 32 outputs that a warp OWNs.
INLINE void total(Sums *runs, int ways, int r, float *out) {
  OWN(j, i, 32) out[j] = runs[0][r][i];
  for (int way = 1; way < ways; way++) OWN(j, i, 32) out[j] += runs[way][r][i];
}

INLINE Rows consecutive_rows(const Activations *x, int first, int count) {
  Rows rows;
  rows.x = x, rows.count = MIN(count, ROWS);
  UNROLL for (int r = 0; r < ROWS; r++) rows.index[r] = first + r;
  return rows;
}
