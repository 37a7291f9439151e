// Several rows of a tile per vector: AVX-512 VNNI, AVX2, or whatever the compiler makes of plain vectors.
#pragma once
#include "kernel.h"

#ifndef SIMD_ROWS
#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
#define SIMD_ROWS 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SIMD_ROWS 8
#else
#define SIMD_ROWS 4
#endif
#endif

#define VECTOR(type, name, bytes) \
  typedef type name __attribute__((vector_size(bytes * SIMD_ROWS), aligned(2), may_alias))
VECTOR(u32, word, 4);
VECTOR(int, signed_word, 4);
VECTOR(float, real, 4);
VECTOR(u16, half_word, 2);

INLINE real splat(float x) { return x - (real){0}; }
INLINE word splat_word(u32 x) {
  word copies = x + (word){0};
#if SIMD_ROWS > 4  // hidden from gcc, which would work on the number first and then take the slow way into a vector
  if (!__builtin_constant_p(x)) __asm__("" : "+v"(copies));
#endif
  return copies;
}
INLINE real to_real(word x) { return __builtin_convertvector((signed_word)x, real); }
INLINE real bits_real(word x) { return (real)x; }

#if SIMD_ROWS == 16
#include <immintrin.h>

INLINE word load_halves(const u8 *address) {
  return (word)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)address));
}
INLINE real half_real(word x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)x)); }
INLINE real load_half_reals(const u8 *address) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)address)); }
INLINE real fused(real x, real y, real z) { return _mm512_fmadd_ps(x, y, z); }
INLINE real add_neighbours(real x, real y) {
  word even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(x, (__m512i)even, y) + _mm512_permutex2var_ps(x, (__m512i)(even + 1), y);
}
INLINE word gather(const u32 *table, word index) { return (word)_mm512_i32gather_epi32((__m512i)index, table, 4); }
INLINE word look_up_bytes(word x, u32 t0, u32 t1, u32 t2, u32 t3) {
  return (word)_mm512_shuffle_epi8(_mm512_set4_epi32(t3, t2, t1, t0), (__m512i)x);
}
INLINE __mmask64 bytes_with(word x, int bit) { return _mm512_test_epi8_mask((__m512i)x, _mm512_set1_epi8(1 << bit)); }
INLINE word mirror_where(word bytes, word signs, int octet, int half) {
  __mmask64 negative = bytes_with(signs, 4 * half + octet);
  return (word)_mm512_mask_sub_epi8((__m512i)bytes, negative, _mm512_set1_epi8(-128), (__m512i)bytes);
}

#define BIAS_LEFT(bias) (bias)
INLINE word dot4(word sum, word q, int x, int bias) {
  return (word)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)q, _mm512_set1_epi32(x));
}

#elif SIMD_ROWS == 8
#include <immintrin.h>

INLINE word load_halves(const u8 *address) {
  return (word)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)address));
}
INLINE real half_real(word x) {
  __m256i low = (__m256i)(x & 0xffff);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
INLINE real load_half_reals(const u8 *address) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)address)); }
INLINE real fused(real x, real y, real z) { return _mm256_fmadd_ps(x, y, z); }
INLINE real add_neighbours(real x, real y) {
  return (real)_mm256_permute4x64_pd((__m256d)(_mm256_shuffle_ps(x, y, 0x88) + _mm256_shuffle_ps(x, y, 0xdd)), 0xd8);
}
INLINE word gather(const u32 *table, word index) {
  return (word)_mm256_i32gather_epi32((const int *)table, (__m256i)index, 4);
}

// Most CPUs with only AVX2 gather more slowly than they load one by one, if the numbers come straight from the tile.
// So the low byte alone picks a place in the codebook, where all the entries that share it are folded together.
#define OWN_CODEBOOKS
#define FOLDED_CODEBOOKS
INLINE word entry_of(const u32 *table, int entries, int of_sizes, const word *low, word high, int i) {
  const u8 *at = (const u8 *)low + i;
#define AND_ROW(x, r) _mm_insert_epi32(x, table[at[4 * (r)]], (r) % 4)
#define FOUR_ROWS(r) AND_ROW(AND_ROW(AND_ROW(_mm_cvtsi32_si128(table[at[4 * (r)]]), r + 1), r + 2), r + 3)
#define TWO(r) ((const long long *)table)[at[4 * (r)]]
  word found = (word)_mm256_set_m128i(FOUR_ROWS(4), FOUR_ROWS(0));
  if (entries == 256) return found;
  if (entries == 1024) {
    __m256 x = (__m256)(__m256i){TWO(0), TWO(1), TWO(4), TWO(5)}, y = (__m256)(__m256i){TWO(2), TWO(3), TWO(6), TWO(7)};
    real tenth_bit = (real)(high << (30 - 8 * i));
    found = (word)_mm256_blendv_ps(_mm256_shuffle_ps(x, y, 0x88), _mm256_shuffle_ps(x, y, 0xdd), tenth_bit);
  }
  int step = of_sizes ? 4 : 2;
  found = (word)_mm256_srlv_epi32((__m256i)found, (__m256i)(high * step >> 8 * i & step));
  return of_sizes ? (found & 0x0f0f0f0f) | 0x40404040 : found & 0x33333333;
}

INLINE word look_up_bytes(word x, u32 t0, u32 t1, u32 t2, u32 t3) {
  return (word)_mm256_shuffle_epi8(_mm256_setr_epi32(t0, t1, t2, t3, t0, t1, t2, t3), (__m256i)x);
}
INLINE word mirror_where(word bytes, word signs, int octet, int half) {
  __m256i negative = (__m256i)(signs << (7 - 4 * half - octet));
  return (word)_mm256_blendv_epi8((__m256i)bytes, (__m256i)(0x80808080 - bytes), negative);
}

// Without it, gcc does all of a sum's products before the first addition, and runs out of registers.
#ifdef __clang__
#define IN_REGISTER(x) __asm__("" : "+x"(x))  // after a volatile one, clang reads memory anew
#else
#define IN_REGISTER(x) __asm__ volatile("" : "+x"(x))
#endif

// Pairs of products saturate at 16 bits, so full-range weights shed their bias and hand their sign to x.
// Weights of fewer bits leave room to add several pairs before they are widened.
#define BIAS_LEFT(bias) ((bias) == 128 ? 0 : (bias))
#define SUMS_IN_SHORTS
INLINE word add_pairs(word shorts, word q, int x, int bias) {
  __m256i weights = (__m256i)q, inputs = _mm256_set1_epi32(x);
  if (bias == 128) {
    weights = (__m256i)(q ^ 0x80808080);
    inputs = _mm256_sign_epi8(inputs, weights);
    weights = _mm256_abs_epi8(weights);
  }
  shorts = (word)_mm256_add_epi16((__m256i)shorts, _mm256_maddubs_epi16(weights, inputs));
  IN_REGISTER(shorts);
  return shorts;
}
INLINE word add_shorts(word sum, word shorts) {
  sum += (word)_mm256_madd_epi16((__m256i)shorts, _mm256_set1_epi16(1));
  IN_REGISTER(sum);
  return sum;
}
INLINE word dot_words(word sum, const word *q, const int *x, int count, int bias, int bits) {
  const int together = bits < 7 ? 1 << (7 - bits) : 1;
  word shorts = {0};
  UNROLL for (int i = 0; i < count; i++) {
    shorts = add_pairs(shorts, q[i], x[i], bias);
    if ((i + 1) % together == 0 || i + 1 == count) sum = add_shorts(sum, shorts), shorts = (word){0};
  }
  return sum;
}

#else

// Without the instructions to make it pay, unrolling only makes the compiler take minutes.
#undef UNROLL
#define UNROLL
#define BY_ROW(type, value) type out; for (int i = 0; i < SIMD_ROWS; i++) out[i] = value; return out
INLINE word load_halves(const u8 *address) { return __builtin_convertvector(*(const half_word *)address, word); }
INLINE real half_real(word x) { BY_ROW(real, from_half(x[i])); }
INLINE real load_half_reals(const u8 *address) { return half_real(load_halves(address)); }
INLINE real fused(real x, real y, real z) { BY_ROW(real, fmaf(x[i], y[i], z[i])); }
INLINE real add_neighbours(real x, real y) {
  BY_ROW(real, 2 * i < SIMD_ROWS ? x[2 * i] + x[2 * i + 1] : y[2 * i - SIMD_ROWS] + y[2 * i + 1 - SIMD_ROWS]);
}
INLINE word gather(const u32 *table, word index) { BY_ROW(word, table[index[i]]); }
static word look_up_bytes(word x, u32 t0, u32 t1, u32 t2, u32 t3) {
  const u32 table[4] = {t0, t1, t2, t3};
  for (int i = 0; i < 4 * SIMD_ROWS; i++) ((u8 *)&x)[i] = ((const u8 *)table)[((u8 *)&x)[i]];
  return x;
}
INLINE word mirror_where(word bytes, word signs, int octet, int half) {
  word negative = (signs >> (4 * half + octet) & 0x01010101) * 255;
  return (bytes & ~negative) | ((0x80808080 - bytes) & negative);
}

#define BIAS_LEFT(bias) (bias)
static word dot4(word sum, word q, int x, int bias) {
  for (int shift = 0; shift < 32; shift += 8) sum += (q >> shift & 255) * (u32)(signed char)(x >> shift);
  return sum;
}
#endif

#if SIMD_ROWS == 16 && defined(__AVX512VBMI__)
#include "permutes.h"
#else
// Looks up the low and the high nibble of every byte in a table of 16 bytes.
INLINE void look_up_nibbles(word x, u32 t0, u32 t1, u32 t2, u32 t3, word *low, word *high) {
  *low = look_up_bytes(x & 0x0f0f0f0f, t0, t1, t2, t3);
  *high = look_up_bytes(x >> 4 & 0x0f0f0f0f, t0, t1, t2, t3);
}

// Here the low nibbles belong to weights 0 to 3 and the high ones to 4 to 7. Codebooks are generated that way.
INLINE word in_nibble_order(word signs) {
  word swapped = (signs ^ signs >> 8) & 0x0000ff00;
  signs ^= swapped ^ swapped << 8;
  swapped = (signs ^ signs >> 4) & 0x00f000f0;
  return signs ^ swapped ^ swapped << 4;
}
#endif

INLINE word byte_pair(word low, word high, int i) {
  return (low >> 8 * i & 255) | ((i ? high >> (8 * i - 8) : high << 8) & 0xff00);
}
INLINE void look_up_eight(word codes, u32 t0, u32 t1, word *q) { look_up_nibbles(codes, t0, t1, 0, 0, q, q + 1); }
