// How a CPU's thread multiplies one run of a tile. dot.h includes it, and dot_gpu.h is its twin.
#pragma once

#define TAKES_READY INLINE
#define READY_PARAMETER
#define READY
#define AND_WAIT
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
