// Activation functions and int8 activations, with the same bits on a CPU and a GPU.
#pragma once
#include "kernel.h"

// 2^n e^r, with e^r from its Taylor series: |r| < 0.35 leaves an error below one rounding.
INLINE float exponential(float x) {
  x = x > -87.0f ? x : -87.0f;
  x = x < 87.0f ? x : 87.0f;
  float n = rintf(x * 1.44269504f);
  float r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, x));
  float series = fmaf(fmaf(fmaf(1.0f / 5040, r, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24);
  series = fmaf(fmaf(fmaf(fmaf(series, r, 1.0f / 6), r, 0.5f), r, 1.0f), r, 1.0f);
  return series * bits_float((u32)((int)n + 127) << 23);
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

// For what only the GPU computes, or need not match it to the bit.
#if GPU
INLINE float fast_exponential(float x) { return __expf(x); }
INLINE float fast_inverse_root(float x) { return rsqrtf(x); }
INLINE float fast_sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
#else
#define fast_exponential exponential
#define fast_inverse_root(x) (1.0f / sqrtf(x))
#define fast_sigmoid sigmoid
#endif
INLINE float fast_silu(float x) { return x * fast_sigmoid(x); }

INLINE float inverse_rms(float squares, int n, float eps) { return 1.0f / sqrtf(squares / n + eps); }
INLINE u16 to_finite_half(float x) { return to_half(MAX(-65504.0f, MIN(65504.0f, x))); }

// 32 activations. The sums of q (each half's, then both) let a product take out the weights' bias and minimum.
#if GPU
struct __align__(16) Int8Block { int q[8]; float scale; int sums[3]; };
#else
typedef struct { int q[8]; float scale; int sums[3]; } Int8Block;
#endif

// A warp stores the 32 values that it OWNs as the given group of a row, in the forms that x has room for.
INLINE void publish(const Activations *x, int row, int group, const float *values) {
  i64 index = (i64)row * (x->width / 32) + group;
  Int8Block *block = (Int8Block *)x->blocks + index;
  if (x->values) OWN(j, i, 32) x->values[index * 32 + i] = values[j];
  if (GPU && x->halves) OWN(j, i, 32) x->halves[index * 32 + i] = to_finite_half(values[j]);
  if (!x->blocks) return;
  u32 largest = 0;
  OWN(j, i, 32) largest = MAX(largest, float_bits(values[j]) & 0x7fffffff);
  float peak = bits_float(warp_max(largest)), inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
  signed char q[SLOTS(32)];
  int halves = 0;  // both sums at once, 16 bits apart
  OWN(j, i, 32) q[j] = (signed char)(int)rintf(values[j] * inverse);
  OWN(j, i, 32) halves += q[j] * (i < 16 ? 1 : 65536);
  OWN(j, i, 32) ((signed char *)block->q)[i] = q[j];
  halves = warp_count(halves);
  if (LANE == 0) {
    int first = (short)halves, second = (halves - first) / 65536;
    block->scale = peak / 127.0f;
    block->sums[0] = first, block->sums[1] = second, block->sums[2] = first + second;
  }
}
