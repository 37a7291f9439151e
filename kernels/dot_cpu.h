// How a CPU's thread multiplies one run of a tile. dot.h includes it, and dot_gpu.h is its twin.
#pragma once

#define TAKES_READY INLINE
#define READY_PARAMETER
#define READY
#define AND_WAIT
// How far to read ahead, beyond one block: a vector touches all of its block at once. Hosts with AVX-512 tend to have
// their RAM further away.
#define PREFETCH_BYTES (SIMD_ROWS == 16 ? 3072 : 768)
#define VECTORS_A_TILE (32 / SIMD_ROWS)
#define EACH_VECTOR(v) for (int v = 0; v < VECTORS_A_TILE; v++)
#define ONE_ROW(x) __builtin_constant_p((x).count)
#define FORGET(pointer) __asm__ volatile("" : "+r"(pointer))  // the compiler must read anew what it points at

// One vector of a tile's rows, in one block.
INLINE Packed vector_of(int type, const u8 *block, int vector) {
  const u8 *halves = block + block_bytes(type) / 4 * 128 + 2 * SIMD_ROWS * vector;
  word half = block_bytes(type) % 4 ? load_halves(halves) : splat_word(0);
  return (Packed){(const word *)block + vector, VECTORS_A_TILE, half, codebook(type)};
}

// Each group asks for its share of the bytes ahead. A burst of requests would fill the core's queue, and stop the
// arithmetic until the first had come.
INLINE void fetch_ahead(int type, const u8 *block, i64 later, int vector, int g) {
  const int groups = block_values(type) / 32, share = 32 * block_bytes(type) / groups / VECTORS_A_TILE;
  const u8 *own = block + (vector * groups + g) * share;
  UNROLL for (int at = 0; at < share; at += 64) {
    __builtin_prefetch(own + at + 32 * block_bytes(type) + PREFETCH_BYTES);
    if (codebook_entries(type)) __builtin_prefetch(own + at + later, 0, 2);
  }
}

INLINE void add_to_rows(int type, Packed packed, int g, Inputs x, real *sums) {
  if (is_float(type)) return add_block(type, packed, x, sums);
  if (!ONE_ROW(x)) FORGET(packed.words);  // or what two groups share would take registers from the loop over rows
  Group weights = unpack(type, packed, g);
  EACH_ROW(r, x.count) SUM(sums, r) = add_group(SUM(sums, r), &weights, (const Int8Block *)input_row(x, r) + g);
}

// Eight groups of a 2-bit or 3-bit i-quant are more code than a core keeps decoded, so theirs stay a loop.
INLINE void add_vector(int type, const u8 *block, i64 later, int v, Inputs x, real *sums) {
  Packed packed = vector_of(type, block, v);
  FORGET(x.first);  // or the inputs that the vectors share would first be copied to the stack
  if (codebook_entries(type) && type != IQ1_S && type != IQ1_M)
    UNROLL_NONE for (int g = 0; g < 8; g++) fetch_ahead(type, block, later, v, g), add_to_rows(type, packed, g, x, sums);
  else
    EIGHT(g) if (32 * g < block_values(type)) fetch_ahead(type, block, later, v, g), add_to_rows(type, packed, g, x, sums);
}

INLINE void multiply_few(int type, Tile tile, int first, int end, Inputs x, Sums out) {
  real sums[ROWS * VECTORS_A_TILE];  // unlike `out`, these cannot overlap the weights
  EACH_ROW(r, x.count) UNROLL EACH_VECTOR(v) SUM((sums + v), r) = splat(0);
  for (int at = first; at < end; at++) {
    const u8 *block = tile.bytes + at * 32 * block_bytes(type);
    if (ONE_ROW(x) && block_values(type) < 256 && !is_float(type))
      UNROLL EACH_VECTOR(v) add_vector(type, block, tile.later, v, advance(x, type, at), sums + v);
    else UNROLL_NONE EACH_VECTOR(v) add_vector(type, block, tile.later, v, advance(x, type, at), sums + v);
  }
  EACH_ROW(r, x.count) UNROLL EACH_VECTOR(v) ((real *)out[r])[v] = SUM((sums + v), r);
}

#if SIMD_ROWS == 8
#include "dot_patches.h"
#endif

// Most experts have one row, even in a wide window. That gets a loop of its own where it pays for the compiler's time.
INLINE void multiply_any(int type, Tile tile, int first, int end, Inputs x, Sums out) {
#if SIMD_ROWS == 8
  if (ROWS > 1 && x.count >= 4 && code_bits(type) < 8) return multiply_in_patches(type, tile, first, end, x, out);
#endif
  Inputs one = {x.first, x.offsets, x.stride, 1};
  int pays = SIMD_ROWS > 4 && !is_float(type);
  if (ROWS == 1 || (x.count == 1 && pays)) multiply_few(type, tile, first, end, one, out);
  else multiply_few(type, tile, first, end, x, out);
}

// A function for each format, since one for all takes the compiler twice as long.
#define TYPE(name) \
  static NOT_INLINE void multiply_##name(Tile tile, int first, int end, const Inputs *x, Sums out) { \
    multiply_any(name, tile, first, end, *x, out); \
  }
TYPES
#undef TYPE

INLINE void multiply_run(int type, Tile tile, int first, int end, Inputs x, Sums out) {
#define TYPE(name) if (type == name) multiply_##name(tile, first, end, &x, out);
  TYPES
#undef TYPE
}
