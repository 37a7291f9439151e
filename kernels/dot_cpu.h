// How a CPU's thread multiplies one run of a tile. dot.h includes it, and dot_gpu.h is its twin.
#pragma once

#define TAKES_READY INLINE
#define READY_PARAMETER
#define READY
#define AND_WAIT
// How far to read ahead, beyond one block: a vector touches all of its block at once. Hosts with AVX-512 tend to have
// their RAM further away.
#define PREFETCH_BYTES (SIMD_ROWS == 16 ? 2048 : 768)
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
INLINE void fetch_ahead(int type, const u8 *block, int vector, int g) {
  const int groups = block_values(type) / 32, lines = CEIL(block_bytes(type), 2 * VECTORS_A_TILE);
  UNROLL for (int line = g * lines / groups; line < (g + 1) * lines / groups; line++)
    __builtin_prefetch(block + 32 * block_bytes(type) + PREFETCH_BYTES + 64 * (vector * lines + line));
}

INLINE void add_vector(int type, const u8 *block, int vector, Inputs x, real *sums) {
  Packed packed = vector_of(type, block, vector);
  FORGET(x.first);  // or the inputs that the vectors share would first be copied to the stack
  EIGHT(g) if (g < block_values(type) / 32) {
    fetch_ahead(type, block, vector, g);
    if (is_float(type)) return add_block(type, packed, x, sums);
    if (!ONE_ROW(x)) FORGET(packed.words);  // or what two groups share would take registers from the loop over rows
    Group weights = unpack(type, packed, g);
    EACH_ROW(r, x.count) SUM(sums, r) = add_group(SUM(sums, r), &weights, (const Int8Block *)input_row(x, r) + g);
  }
}

INLINE void multiply_few(int type, Tile tile, int first, int end, Inputs x, Sums out) {
  real sums[ROWS * VECTORS_A_TILE];  // unlike `out`, these cannot overlap the weights
  EACH_ROW(r, x.count) UNROLL EACH_VECTOR(v) SUM((sums + v), r) = splat(0);
  for (int at = first; at < end; at++) {
    const u8 *block = tile.bytes + at * 32 * block_bytes(type);
    if (ONE_ROW(x) && block_values(type) < 256 && !is_float(type))
      UNROLL EACH_VECTOR(v) add_vector(type, block, v, advance(x, type, at), sums + v);
    else UNROLL_NONE EACH_VECTOR(v) add_vector(type, block, v, advance(x, type, at), sums + v);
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
