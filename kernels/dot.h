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
// A codebook leaves a CPU waiting for its arithmetic, so it also fetches as many bytes that lie `later` bytes on.
typedef struct { const u8 *bytes; const u32 *near_codebook; int rehearses; i64 later; } Tile;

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

// Where each row's inputs for a block are: at `offsets`, or evenly spaced once a GPU has staged them.
typedef struct { const u8 *first; const u32 *offsets; int stride, count; } Inputs;
INLINE const u8 *input_row(Inputs x, int r) { return x.first + (GPU && !x.offsets ? r * x.stride : x.offsets[r]); }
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
#include "dot_gpu.h"
#else
#include "dot_cpu.h"
#define load_codebook(type, near) 0
#endif

TAKES_READY void multiply_as(int type, Tile tile, int columns, int way, int ways, const Rows *rows,
    Sums out READY_PARAMETER) {
  int blocks = columns / block_values(type);
  int row_bytes = rows->x->width / 32 * (input_bytes(type) * 32 / block_values(type));
  int run = CEIL((u32)CEIL(blocks, segment_blocks(type)), ways) * segment_blocks(type);
  u32 offsets[ROWS];
  for (int r = 0; r < (GPU ? ROWS : rows->count); r++) offsets[r] = (u32)rows->index[r] * row_bytes;
  const u8 *first = is_float(type) ? (const u8 *)rows->x->values : (const u8 *)rows->x->blocks;
  Inputs x = {first, offsets, row_bytes, ROWS == 1 ? 1 : rows->count};
  multiply_run(type, tile, way * run, MIN(blocks, (way + 1) * run), x, out READY);
}

// One warp multiplies one run of a tile.
#if GPU
TAKES_READY
#else
static NOT_INLINE
#endif
void multiply(int type, Tile tile, int columns, int way, int ways, const Rows *rows, Sums out READY_PARAMETER) {
#define TYPE(name) case name: multiply_as(name, tile, columns, way, ways, rows, out READY); break;
  switch (type) { TYPES }
#undef TYPE
}

// Adds the runs of one row of activations, for the 32 outputs that a warp OWNs.
INLINE void total(Sums *runs, int ways, int r, float *out) {
  OWN(j, i, 32) out[j] = runs[0][r][i];
  UNROLL_SOME for (int way = 1; way < ways; way++) OWN(j, i, 32) out[j] += runs[way][r][i];
}

INLINE Rows consecutive_rows(const Activations *x, int first, int count) {
  Rows rows;
  rows.x = x, rows.count = MIN(count, ROWS);
  UNROLL for (int r = 0; r < ROWS; r++) rows.index[r] = first + r;
  return rows;
}
