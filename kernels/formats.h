// Every quant format's block layout, once, for the GPU and the CPU.
//
// A tile holds 32 rows. Each of their blocks is stored word by word, [word][row], so that a warp or a vector reads
// the same word of many rows at once. A block of 4n + 2 bytes has its half-precision scale moved behind the words.
#pragma once
#include "kernel.h"
#if !GPU
#include "simd.h"
#endif
#include "codebooks.h"  // generated: the formats' ids and sizes, and the i-quants' grids and levels

// A block's words, `stride` apart, and the scale that was moved.
typedef struct { const word *words; int stride; word half; } Packed;

// 32 weights as unsigned bytes: weight = scale * (q - bias) - minimum. With two parts, each 16 have their own pair.
typedef struct { word q[8]; real scale[2], minimum[2]; int bias, parts, has_minimum; } Group;

INLINE int is_float(int type) { return type == F32 || type == F16 || type == BF16; }
INLINE int scale_comes_last(int type) { return type == Q3_K || type == Q6_K; }

#define WORD(i) b.words[(i) * b.stride]
#define BITS(byte, bit, count) (WORD((8 * (byte) + (bit)) / 32) >> (8 * (byte) + (bit)) % 32 & ((1u << (count)) - 1))
#define FIELDS(i, shift, count) (WORD(i) >> (shift) & 0x01010101 * ((1u << (count)) - 1))  // one from each byte
#define EIGHT(i) UNROLL for (int i = 0; i < 8; i++)
#define FOUR(i) UNROLL for (int i = 0; i < 4; i++)
#define BOTH(part) UNROLL for (int part = 0; part < 2; part++)

// Puts the low four bits of x into four bytes, each at the given bit.
INLINE word spread(word x, int bit) { return (x & 15) * (0x00204081u << bit) & 0x01010101u << bit; }

// A grid entry has a nibble for each of 8 weights: the number of a level, whose top bit picks the negative ones.
INLINE word signs(word eight) { return spread(eight, 3) | spread(eight >> 4, 7); }
INLINE word even_signs(word seven) {
  word known = signs(seven);
  return known | (((known ^ known >> 4) & 0x08080808) * 0x10101010 & 0x80000000);  // the eighth is their parity
}
#define LEVELS(codes, levels, i) look_up_nibbles(codes, levels, &out.q[2 * (i)], &out.q[2 * (i) + 1])

INLINE real odd(word x) { return to_real(2 * x + 1); }

// Unpacks weights 32g to 32g + 31 of a block. With constant arguments, all but one case folds away.
INLINE Group unpack(int type, Packed b, int g) {
  Group out;
  out.bias = 0, out.parts = 1, out.has_minimum = 0;
  real d = half_real(b.half);
  switch (type) {
    case Q8_0:
      EIGHT(i) out.q[i] = WORD(i) ^ 0x80808080;
      out.scale[0] = d, out.bias = 128;
      break;
    case Q4_0: case Q4_1: case Q5_0: case Q5_1: {
      int shifted = type == Q4_1 || type == Q5_1, five = type == Q5_0 || type == Q5_1;
      EIGHT(i) out.q[i] = FIELDS(shifted + five + i % 4, i / 4 * 4, 4);
      if (five) EIGHT(i) out.q[i] |= spread(WORD(shifted) >> 4 * i, 4);
      out.scale[0] = shifted ? half_real(WORD(0)) : d;
      out.minimum[0] = -half_real(WORD(0) >> 16);
      out.has_minimum = shifted, out.bias = shifted ? 0 : five ? 16 : 8;
      break;
    }
    case Q2_0:  // tiles.c has regrouped the codes, so that a shift brings out four neighbours
      EIGHT(i) out.q[i] = FIELDS(2 * g + i / 4, i % 4 * 2, 2);
      out.scale[0] = d, out.bias = 1;
      break;
    case Q2_K:
      EIGHT(i) out.q[i] = FIELDS(4 + g / 4 * 8 + i, g % 4 * 2, 2);
      BOTH(p) out.scale[p] = half_real(WORD(20)) * to_real(BITS(2 * g + p, 0, 4));
      BOTH(p) out.minimum[p] = half_real(WORD(20) >> 16) * to_real(BITS(2 * g + p, 4, 4));
      out.parts = 2, out.has_minimum = 1;
      break;
    case Q3_K:
      EIGHT(i) out.q[i] = FIELDS(8 + g / 4 * 8 + i, g % 4 * 2, 2) | FIELDS(i, g, 1) << 2;
      BOTH(p) {
        int j = 2 * g + p;
        out.scale[p] = d * to_real((BITS(96 + j % 8, j / 8 * 4, 4) | BITS(104 + j % 4, j / 4 * 2, 2) << 4) - 32);
      }
      out.parts = 2, out.bias = 4;
      break;
    case Q4_K: case Q5_K: {
      EIGHT(i) out.q[i] = FIELDS((type == Q5_K ? 12 : 4) + g / 2 * 8 + i, g % 2 * 4, 4);
      if (type == Q5_K) EIGHT(i) out.q[i] |= FIELDS(4 + i, g, 1) << 4;
      word scale = g < 4 ? BITS(4 + g, 0, 6) : BITS(8 + g, 0, 4) | BITS(g, 6, 2) << 4;
      word minimum = g < 4 ? BITS(8 + g, 0, 6) : BITS(8 + g, 4, 4) | BITS(4 + g, 6, 2) << 4;
      out.scale[0] = half_real(WORD(0)) * to_real(scale);
      out.minimum[0] = half_real(WORD(0) >> 16) * to_real(minimum);
      out.has_minimum = 1;
      break;
    }
    case Q6_K:
      EIGHT(i) out.q[i] = FIELDS(g / 4 * 16 + g % 2 * 8 + i, g % 4 / 2 * 4, 4) | FIELDS(32 + g / 4 * 8 + i, g % 4 * 2, 2) << 4;
      BOTH(p) out.scale[p] = d * to_real((BITS(192 + 2 * g + p, 0, 8) ^ 128) - 128);
      out.parts = 2, out.bias = 32;
      break;
    case IQ4_NL:
      FOUR(i) look_up_nibbles(WORD(i), IQ4_LEVELS, &out.q[i], &out.q[i + 4]);
      out.scale[0] = d, out.bias = 128;
      break;
    case IQ4_XS:
      FOUR(i) look_up_nibbles(WORD(2 + 4 * g + i), IQ4_LEVELS, &out.q[i], &out.q[i + 4]);
      out.scale[0] = half_real(WORD(0)) * to_real((BITS(4, 4 * g, 4) | BITS(2, 2 * g, 2) << 4) - 32);
      out.bias = 128;
      break;
    case IQ2_XXS:
      FOUR(i) LEVELS(gather(IQ2_XXS_GRID, BITS(8 * g + i, 0, 8)) | even_signs(BITS(8 * g + 4, 7 * i, 7)), IQ2_XXS_LEVELS, i);
      out.scale[0] = d * 0.125f * odd(BITS(8 * g + 7, 4, 4)), out.bias = GRID_BIAS;
      break;
    case IQ2_XS:
      FOUR(i) LEVELS(gather(IQ2_XS_GRID, BITS(8 * g + 2 * i, 0, 9)) | even_signs(BITS(8 * g + 2 * i, 9, 7)), IQ2_XS_LEVELS, i);
      BOTH(p) out.scale[p] = d * 0.125f * odd(BITS(64 + g, 4 * p, 4));
      out.parts = 2, out.bias = GRID_BIAS;
      break;
    case IQ2_S:
      FOUR(i) {
        word entry = BITS(4 * g + i, 0, 8) | BITS(64 + g, 2 * i, 2) << 8;
        LEVELS(gather(IQ2_S_GRID, entry) | signs(BITS(32 + 4 * g + i, 0, 8)), IQ2_S_LEVELS, i);
      }
      BOTH(p) out.scale[p] = d * 0.125f * odd(BITS(72 + g, 4 * p, 4));
      out.parts = 2, out.bias = GRID_BIAS;
      break;
    case IQ3_XXS:
      FOUR(i) {
        word codes = gather(IQ3_XXS_GRID, BITS(8 * g + 2 * i, 0, 8)) | gather(IQ3_XXS_GRID, BITS(8 * g + 2 * i + 1, 0, 8)) << 4;
        LEVELS(codes | even_signs(BITS(64 + 4 * g, 7 * i, 7)), IQ3_XXS_LEVELS, i);
      }
      out.scale[0] = d * 0.25f * odd(BITS(67 + 4 * g, 4, 4)), out.bias = GRID_BIAS;
      break;
    case IQ3_S:
      FOUR(i) {
        word codes = signs(BITS(72 + 4 * g + i, 0, 8));
        BOTH(p) codes |= gather(IQ3_S_GRID, BITS(8 * g + 2 * i + p, 0, 8) | BITS(64 + g, 2 * i + p, 1) << 8) << 4 * p;
        LEVELS(codes, IQ3_S_LEVELS, i);
      }
      out.scale[0] = d * odd(BITS(104, 4 * g, 4)), out.bias = GRID_BIAS;
      break;
    case IQ1_S:  // levels count in eighths, and the top bit picks those shifted down instead of up
      FOUR(i) {
        word entry = BITS(4 * g + i, 0, 8) | BITS(32 + 2 * g, 3 * i, 3) << 8;
        LEVELS(gather(IQ1_S_GRID, entry) | BITS(32 + 2 * g, 15, 1) * 0x88888888, IQ1_S_LEVELS, i);
      }
      out.scale[0] = d * 0.125f * odd(BITS(32 + 2 * g, 12, 3)), out.bias = GRID_BIAS;
      break;
    default:  // IQ1_M
      FOUR(i) {
        word entry = BITS(4 * g + i, 0, 8) | BITS(32 + 2 * g, 4 * i, 3) << 8;
        LEVELS(gather(IQ1_S_GRID, entry) | BITS(32 + 2 * g, 4 * i + 3, 1) * 0x88888888, IQ1_S_LEVELS, i);
      }
      d = half_real(BITS(48, 12, 4) | BITS(50, 12, 4) << 4 | BITS(52, 12, 4) << 8 | BITS(54, 12, 4) << 12);
      BOTH(p) out.scale[p] = d * 0.125f * odd(BITS(48 + g / 2 * 2, g % 2 * 6 + 3 * p, 3));
      out.parts = 2, out.bias = GRID_BIAS;
  }
  return out;
}

// Weight i of a float format's block of 32.
INLINE real unpack_float(int type, Packed b, int i) {
  if (type == F32) return bits_real(WORD(i));
  if (type == F16) return half_real(WORD(i / 2) >> i % 2 * 16);
  if (i % 2) return bits_real(WORD(i / 2) & 0xffff0000);
  return bits_real(WORD(i / 2) << 16);
}
