// Rows as a file has them. A few formats' bits are moved about on the way in, so that they unpack in fewer steps.
#pragma once
#define SIMD_ROWS 1
#include "formats.h"

// Swaps the bits in `mask` with those `distance` above them.
INLINE u32 swap_bits(u32 x, int distance, u32 mask) {
  u32 differing = (x ^ x >> distance) & mask;
  return x ^ differing ^ differing << distance;
}

// Swaps the 2-bit fields of a word as a 4 x 4 matrix is transposed.
INLINE u32 regroup(u32 x) { return swap_bits(swap_bits(x, 6, 0x00cc00cc), 12, 0x0000f0f0); }

// Moves bit w of byte o to bit 4w + o.
INLINE u32 interleave(u32 x) {
  x = swap_bits(x, 1, 0x22222222);
  x = swap_bits(x, 7, 0x00aa00aa);
  x = swap_bits(x, 2, 0x0c0c0c0c);
  return swap_bits(x, 14, 0x0000cccc);
}

// Four fields of 7 signs, under 4 other bits that stay where they are.
INLINE u32 interleave_sevens(u32 x) {
  return interleave((x & 127) | (x << 1 & 127 << 8) | (x << 2 & 127 << 16) | (x << 3 & 127 << 24)) | (x & 15u << 28);
}

// From four times (9 bits of an entry, 7 signs) to the entries' low bytes, then their signs and ninth bits.
INLINE void part_entries_from_signs(u32 *words) {
  u8 bytes[8];
  memcpy(bytes, words, 8);
  u32 high = bytes[1] | bytes[3] << 8 | bytes[5] << 16 | (u32)bytes[7] << 24;
  words[0] = bytes[0] | bytes[2] << 8 | bytes[4] << 16 | (u32)bytes[6] << 24;
  words[1] = interleave((high >> 1 & 0x7f7f7f7f) | (high << 7 & 0x80808080));
}

// Splits a block into words and the scale left over (0 if there is none).
INLINE u16 split_block(int type, int bytes, const u8 *block, u32 *words) {
  int odd = bytes % 4, last = scale_comes_last(type);
  const u8 *first = odd && !last ? block + 2 : block;
  for (int i = 0; i < bytes / 4; i++) memcpy(words + i, first + 4 * i, 4);
  if (type == Q2_0) for (int i = 0; i < 4; i++) words[i] = regroup(words[i]);
  if (type == IQ2_XXS) for (int g = 0; g < 8; g++) words[2 * g + 1] = interleave_sevens(words[2 * g + 1]);
  if (type == IQ2_XS) for (int g = 0; g < 8; g++) part_entries_from_signs(words + 2 * g);
  if (type == IQ2_S) for (int g = 0; g < 8; g++) words[8 + g] = interleave(words[8 + g]);
  if (type == IQ3_XXS) for (int g = 0; g < 8; g++) words[16 + g] = interleave_sevens(words[16 + g]);
  if (type == IQ3_S) for (int g = 0; g < 8; g++) words[18 + g] = interleave(words[18 + g]);
  u16 half = 0;
  if (odd) memcpy(&half, last ? block + bytes - 2 : block, 2);
  return half;
}

static void dequantize_row(const Table *table, const u8 *block, float *out) {
  int type = table->type, bytes = block_bytes(type), groups = block_values(type) / 32;
  for (const float *end = out + table->columns; out < end; block += bytes) {
    u32 words[52];
    Packed packed = {(const word *)words, 1, splat_word(split_block(type, bytes, block, words)), codebook(type)};
    for (int g = 0; g < groups; g++, out += 32) {
      if (is_float(type)) {
        for (int i = 0; i < 32; i++) out[i] = unpack_float(type, packed, i)[0];
        continue;
      }
      Group w = unpack(type, packed, g);
      for (int half = 0; half < 2; half++) {
        float scale = w.scale[half % w.parts][0], minimum = w.has_minimum ? w.minimum[half % w.parts][0] : 0;
        for (int i = 16 * half; i < 16 * half + 16; i++) out[i] = scale * (((const u8 *)w.q)[i] - w.bias) - minimum;
      }
    }
  }
}
