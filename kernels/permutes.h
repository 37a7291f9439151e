// simd.h's look-ups with AVX-512 VBMI, which can permute the 64 bytes of a register at will.
#pragma once

// A permute reads six bits of each byte, so with the table four times over, the nibbles need no mask.
INLINE void look_up_nibbles(word x, u32 t0, u32 t1, u32 t2, u32 t3, word *low, word *high) {
  *low = (word)_mm512_permutexvar_epi8((__m512i)x, _mm512_set4_epi32(t3, t2, t1, t0));
  *high = (word)_mm512_permutexvar_epi8((__m512i)(x >> 4), _mm512_set4_epi32(t3, t2, t1, t0));
}

// Each byte of a word becomes the eight bits of x that start where that byte of `starts` says.
INLINE word bytes_from(word x, u32 starts) {
  return (word)_mm512_multishift_epi64_epi8(_mm512_set1_epi64(starts * 0x100000001 + 0x2020202000000000), (__m512i)x);
}
#define OWN_SPREADS
INLINE word spread(word x, int bit) { return bytes_from(x << bit, 0x03020100) & 0x01010101u << bit; }
INLINE word spread_pairs(word x) { return bytes_from(x, 0x06040200) & 0x03030303; }
INLINE word in_nibble_order(word signs) {
  return (bytes_from(signs, 0x0c080400) & 0x0f0f0f0f) | (bytes_from(signs, 0x1814100c) & 0xf0f0f0f0);
}

// One permute looks 64 numbers up in 64 bytes, where a gather takes far longer for 16. So the codebook has two bytes
// an entry, in two planes, and then the sizes that a 3-bit format's levels stand for.
#define OWN_CODEBOOKS
#ifdef __SSE4A__  // only AMD's have it, and their gathers are slower still
#define MOST_IN_PLANES 1024
#else
#define MOST_IN_PLANES 512
#endif
INLINE __m512i look_up_plane(const word *plane, int entries, word low, word high) {
  __m512i found[4], at = (__m512i)low;
  __mmask64 quarters[4] = {0, bytes_with(low, 6), bytes_with(low, 7)};
  quarters[3] = _kand_mask64(quarters[1], quarters[2]);
  UNROLL for (int i = 0; i < entries / 64; i++) {
    if (i % 4 == 0) found[i / 4] = _mm512_permutexvar_epi8(at, (__m512i)plane[i]);
    else found[i / 4] = _mm512_mask_permutexvar_epi8(found[i / 4], quarters[i % 4], at, (__m512i)plane[i]);
  }
  UNROLL for (int bit = 0; bit < 2; bit++) UNROLL for (int i = 0; i < entries >> (9 + bit); i++)
    found[i] = _mm512_mask_blend_epi8(bytes_with(high, bit), found[2 * i], found[2 * i + 1]);
  return found[0];
}

// The planes give all four of a word's entries, and the compiler shares that work among the four calls.
INLINE word entry_of(const u32 *table, int entries, int of_sizes, const word *low, word high, int i) {
  if (entries > MOST_IN_PLANES) {
    __m512i at = (__m512i)((word)_mm512_set4_epi32(0x0c0c, 0x0808, 0x0404, 0) + (0x80800000 + 0x101 * i));
    __m512i number = _mm512_shuffle_epi8((__m512i)*low, at);
    return gather(table, (word)_mm512_mask_shuffle_epi8(number, 0x2222222222222222, (__m512i)high, at));
  }
  const word *planes = (const word *)table;
  word first = (word)look_up_plane(planes, entries, *low, high);
  word second = (word)look_up_plane(planes + entries / 64, entries, *low, high);
  __m512i pairs = _mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, (__m512i)(i % 2 ? first >> 8 : first),
      (__m512i)(i % 2 ? second : second << 8));
  word fields = bytes_from((word)pairs, (of_sizes ? 0x0c080400 : 0x0a080200) + i / 2 * 0x10101010);
  if (of_sizes) return (word)_mm512_permutexvar_epi8((__m512i)fields, (__m512i)planes[entries / 32]);
  return fields & 0x33333333;
}
