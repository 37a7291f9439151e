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

// A block's words, `stride` apart, the scale that was moved, and the format's codebook if it has one.
typedef struct { const word *words; int stride; word half; const u32 *codebook; int of_four; } Packed;

// 32 weights as bytes of at most `bits`: weight = scale * (q - bias) - minimum.
// With two parts, each 16 have their own pair.
typedef struct { word q[8]; real scale[2], minimum[2]; int bias, parts, has_minimum, bits; } Group;

INLINE int is_float(int type) { return type == F32 || type == F16 || type == BF16; }
INLINE int code_bits(int type) {
  if (type == Q4_0 || type == Q4_1 || type == Q4_K || type == Q2_0 || type == Q2_K || type == Q3_K) return 4;
  return type == Q5_0 || type == Q5_1 || type == Q5_K ? 5 : type == Q6_K ? 6 : 8;
}
INLINE int scale_comes_last(int type) { return type == Q3_K || type == Q6_K; }

#ifdef BY_FOURS  // a thread takes four neighbouring rows, and their words come in one load
#define WORD(i) one_of_four(b.words + 32 * (i), b.of_four)
#else
#define WORD(i) b.words[(i) * b.stride]
#endif
#define BITS(byte, bit, count) (WORD((8u * (byte) + (bit)) / 32) >> (8u * (byte) + (bit)) % 32 & ((1u << (count)) - 1))
#define FIELDS(i, shift, count) (WORD(i) >> (shift) & 0x01010101 * ((1u << (count)) - 1))  // one from each byte
#define EIGHT(i) UNROLL for (int i = 0; i < 8; i++)
#define FOUR(i) UNROLL for (int i = 0; i < 4; i++)
#define BOTH(part) UNROLL for (int part = 0; part < 2; part++)

#ifndef OWN_SPREADS
// Puts the low four bits of x into four bytes, each at the given bit.
INLINE word spread(word x, int bit) { return (x & 15) * (0x00204081u << bit) & 0x01010101u << bit; }

// Puts the four pairs of bits of a byte into four bytes.
INLINE word spread_pairs(word x) { return x |= x << 12, (x | x << 6) & 0x03030303; }
#endif

// The i-quants have a word of signs for 32 weights. rows.h has put that of weight w of octet o at bit 4w + o.
// Some formats keep other things in the top four bits, since an octet's last sign is the parity of the rest.
INLINE word with_parity(word x) {
  word known = x & 0x0fffffff, parity = known ^ known >> 16;
  parity ^= parity >> 8;
  return known | (parity ^ parity >> 4) << 28;
}

// A 2-bit format's entry has a nibble for each of 8 weights: the number of a level, to which 4 adds a sign.
// A 3-bit format's has 4 sizes as bytes above GRID_BIAS, which `mirror_where` turns negative.
#define OCTET(i, entry, signs, levels) look_up_eight((entry) | ((signs) & 0x44444444), levels, &out.q[2 * (i)])
#define SIGNS(i) ((i) < 3 ? signs << (2 - (i) % 3) : signs >> 1)
#define QUARTET(i, entry) out.q[i] = mirror_where(entry, signs, (i) / 2, (i) % 2)

// The entry whose number is byte i of `low`, with byte i of `high` above it.
#ifdef OWN_CODEBOOKS
#define ENTRY(low, high, i) \
  entry_of(b.codebook, codebook_entries(type), type == IQ3_XXS || type == IQ3_S, &low, high, i)
#else
#define ENTRY(low, high, i) gather(b.codebook, byte_pair(low, high, i))
#endif

INLINE real odd(word x) { return to_real(2 * x + 1); }

// Compilers optimise each inline function before they learn the type. So formats that are not among a kernel's TYPES
// are ruled out from the start, which saves gcc up to half of its time. A kernel with no TYPES gets them all.
#ifndef TYPES
#define TYPES
#endif
#define TYPE(name) | 1ull << name % 64
enum { NAMED_TYPES = 0 TYPES };
#undef TYPE
#define IS(name) ((!NAMED_TYPES || (u64)NAMED_TYPES >> name % 64 & 1) && type == name)

// Unpacks weights 32g to 32g + 31 of a block. With constant arguments, all but one case folds away.
INLINE Group unpack(int type, Packed b, u32 g) {
  Group out;
  out.bias = 0, out.parts = 1, out.has_minimum = 0, out.bits = code_bits(type);
  real d = half_real(b.half);
  word signs;
  if (IS(Q8_0)) {
    EIGHT(i) out.q[i] = WORD(i) ^ 0x80808080;
    out.scale[0] = d, out.bias = 128;
  } else if (IS(Q4_0) || IS(Q4_1) || IS(Q5_0) || IS(Q5_1)) {
    int shifted = type == Q4_1 || type == Q5_1, five = type == Q5_0 || type == Q5_1;
    EIGHT(i) out.q[i] = FIELDS(shifted + five + i % 4, i / 4 * 4, 4);
    if (five) EIGHT(i) out.q[i] |= spread(WORD(shifted) >> 4 * i, 4);
    out.scale[0] = shifted ? half_real(WORD(0)) : d;
    out.minimum[0] = -half_real(WORD(0) >> 16);
    out.has_minimum = shifted, out.bias = shifted ? 0 : five ? 16 : 8;
  } else if (IS(Q2_0)) {  // rows.h has regrouped the codes, so that a shift brings out four neighbours
    EIGHT(i) out.q[i] = FIELDS(2 * g + i / 4, i % 4 * 2, 2);
    out.scale[0] = d, out.bias = 1;
  } else if (IS(Q2_K)) {
    EIGHT(i) out.q[i] = FIELDS(4 + g / 4 * 8 + i, g % 4 * 2, 2);
    BOTH(p) out.scale[p] = half_real(WORD(20)) * to_real(BITS(2 * g + p, 0, 4));
    BOTH(p) out.minimum[p] = half_real(WORD(20) >> 16) * to_real(BITS(2 * g + p, 4, 4));
    out.parts = 2, out.has_minimum = 1;
  } else if (IS(Q3_K)) {
    EIGHT(i) out.q[i] = FIELDS(8 + g / 4 * 8 + i, g % 4 * 2, 2) | FIELDS(i, g, 1) << 2;
    BOTH(p) {
      u32 j = 2 * g + p;
      out.scale[p] = d * to_real((BITS(96 + j % 8, j / 8 * 4, 4) | BITS(104 + j % 4, j / 4 * 2, 2) << 4) - 32);
    }
    out.parts = 2, out.bias = 4;
  } else if (IS(Q4_K) || IS(Q5_K)) {
    EIGHT(i) out.q[i] = FIELDS((type == Q5_K ? 12 : 4) + g / 2 * 8 + i, g % 2 * 4, 4);
    if (type == Q5_K) EIGHT(i) out.q[i] |= FIELDS(4 + i, g, 1) << 4;
    word scale = g < 4 ? BITS(4 + g, 0, 6) : BITS(8 + g, 0, 4) | BITS(g, 6, 2) << 4;
    word minimum = g < 4 ? BITS(8 + g, 0, 6) : BITS(8 + g, 4, 4) | BITS(4 + g, 6, 2) << 4;
    out.scale[0] = half_real(WORD(0)) * to_real(scale);
    out.minimum[0] = half_real(WORD(0) >> 16) * to_real(minimum);
    out.has_minimum = 1;
  } else if (IS(Q6_K)) {
    EIGHT(i)
      out.q[i] = FIELDS(g / 4 * 16 + g % 2 * 8 + i, g % 4 / 2 * 4, 4) | FIELDS(32 + g / 4 * 8 + i, g % 4 * 2, 2) << 4;
    BOTH(p) out.scale[p] = d * to_real((BITS(192 + 2 * g + p, 0, 8) ^ 128) - 128);
    out.parts = 2, out.bias = 32;
  } else if (IS(IQ4_NL)) {
    FOUR(i) look_up_nibbles(WORD(i), IQ4_LEVELS, &out.q[i], &out.q[i + 4]);
    out.scale[0] = d, out.bias = 128;
  } else if (IS(IQ4_XS)) {
    FOUR(i) look_up_nibbles(WORD(2 + 4 * g + i), IQ4_LEVELS, &out.q[i], &out.q[i + 4]);
    out.scale[0] = half_real(WORD(0)) * to_real((BITS(4, 4 * g, 4) | BITS(2, 2 * g, 2) << 4) - 32);
    out.bias = 128;
  } else if (IS(IQ2_XXS)) {
    signs = in_nibble_order(with_parity(WORD(2 * g + 1)));
    FOUR(i) OCTET(i, ENTRY(WORD(2 * g), splat_word(0), i), SIGNS(i), IQ2_LEVELS);
    out.scale[0] = d * 0.125f * odd(WORD(2 * g + 1) >> 28), out.bias = GRID_BIAS;
  } else if (IS(IQ2_XS)) {  // rows.h has moved each entry's ninth bit to the top of the signs
    signs = in_nibble_order(with_parity(WORD(2 * g + 1)));
    FOUR(i) OCTET(i, ENTRY(WORD(2 * g), spread(WORD(2 * g + 1) >> 28, 0), i), SIGNS(i), IQ2_LEVELS);
    BOTH(p) out.scale[p] = d * 0.125f * odd(BITS(64 + g, 4 * p, 4));
    out.parts = 2, out.bias = GRID_BIAS;
  } else if (IS(IQ2_S)) {
    signs = in_nibble_order(WORD(8 + g));
    FOUR(i) OCTET(i, ENTRY(WORD(g), spread_pairs(BITS(64 + g, 0, 8)), i), SIGNS(i), IQ2_LEVELS);
    BOTH(p) out.scale[p] = d * 0.125f * odd(BITS(72 + g, 4 * p, 4));
    out.parts = 2, out.bias = GRID_BIAS;
  } else if (IS(IQ3_XXS)) {
    signs = in_nibble_order(with_parity(WORD(16 + g)));
    EIGHT(i) QUARTET(i, ENTRY(WORD(2 * g + i / 4), splat_word(0), i % 4));
    out.scale[0] = d * 0.25f * odd(WORD(16 + g) >> 28), out.bias = GRID_BIAS;
  } else if (IS(IQ3_S)) {
    signs = in_nibble_order(WORD(18 + g));
    EIGHT(i) QUARTET(i, ENTRY(WORD(2 * g + i / 4), spread(BITS(64 + g, i / 4 * 4, 4), 0), i % 4));
    out.scale[0] = d * odd(BITS(104, 4 * g, 4)), out.bias = GRID_BIAS;
  } else if (IS(IQ1_S)) {  // levels count in eighths, and the "sign" picks those shifted down instead of up
    signs = BITS(32 + 2 * g, 15, 1) * 0x44444444;
    FOUR(i) OCTET(i, gather(b.codebook, BITS(4 * g, 8 * i, 8) | BITS(32 + 2 * g, 3 * i, 3) << 8), signs, IQ1_LEVELS);
    out.scale[0] = d * 0.125f * odd(BITS(32 + 2 * g, 12, 3)), out.bias = GRID_BIAS;
  } else if (IS(IQ1_M)) {
    FOUR(i) {
      signs = BITS(32 + 2 * g, 4 * i + 3, 1) * 0x44444444;
      OCTET(i, gather(b.codebook, BITS(4 * g, 8 * i, 8) | BITS(32 + 2 * g, 4 * i, 3) << 8), signs, IQ1_LEVELS);
    }
    d = half_real(BITS(48, 12, 4) | BITS(50, 12, 4) << 4 | BITS(52, 12, 4) << 8 | BITS(54, 12, 4) << 12);
    BOTH(p) out.scale[p] = d * 0.125f * odd(BITS(48 + g / 2 * 2, g % 2 * 6 + 3 * p, 3));
    out.parts = 2, out.bias = GRID_BIAS;
  }
  return out;
}

// Threads look entries up at random, which shared memory serves several times as fast as the L1 cache.
// A block copies the codebook there, and must SYNC before it reads it.
#ifdef FAR_CODEBOOKS
#define NEAR_ENTRIES 0
#else
#define NEAR_ENTRIES 1024  // the 1-bit formats' is too large
#endif

INLINE int is_near(int type) { return GPU && codebook_entries(type) && codebook_entries(type) <= NEAR_ENTRIES; }
INLINE const u32 *codebook_at(int type, const u32 *near) { return is_near(type) ? near : codebook(type); }
INLINE void copy_codebook(int type, u32 *near) {
  const u32 *entries = codebook(type);
  int count = is_near(type) * codebook_entries(type);
  UNROLL_FOUR EACH(i, count) near[i] = entries[i];
}

// Weight i of a float format's block of 32.
INLINE real unpack_float(int type, Packed b, int i) {
  if (type == F32) return bits_real(WORD(i));
  if (type == F16) return half_real(WORD(i / 2) >> i % 2 * 16);
  if (i % 2) return bits_real(WORD(i / 2) & 0xffff0000);
  return bits_real(WORD(i / 2) << 16);
}

INLINE const u8 *tile_of(const Matrix *matrix, u64 base, int tile) {
  return (const u8 *)(base + matrix->address + (u64)tile * matrix->tile_bytes);
}
