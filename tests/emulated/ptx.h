// kernels/ptx.h in C++, from the PTX manual.
#pragma once
#include <time.h>

#define WAIT()
#define START_NEXT_KERNEL() (void)0

INLINE float from_half(u16 h) { _Float16 x; memcpy(&x, &h, 2); return x; }
INLINE u16 to_half(float x) { _Float16 rounded = (_Float16)x; u16 h; memcpy(&h, &rounded, 2); return h; }
INLINE void assume_global(const void *) {}
INLINE u32 one_of_four(const u32 *address, int i) { return address[i]; }
INLINE void prefetch_line(const void *) {}
INLINE void prefetch_range(const void *, int) {}
INLINE long long clock_ns() { timespec now; clock_gettime(CLOCK_MONOTONIC, &now); return now.tv_sec * 1000000000LL + now.tv_nsec; }
INLINE u32 stream_word(const u8 *address) { return *(const u32 *)address; }
INLINE u32 stream_half(const u8 *address) { return *(const u16 *)address; }

static __attribute__((noinline)) u32 permute(u32 low, u32 high, u32 selectors) {
  u32 out = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    u32 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7) & 255;
    out |= (selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return out;
}

static __attribute__((noinline)) u32 dot4(u32 sum, u32 q, int x, int) {
  for (int shift = 0; shift < 32; shift += 8) sum += (int)(q >> shift & 255) * (signed char)(x >> shift);
  return sum;
}

INLINE void start_copy(uint4 *shared, const void *from, bool) { *shared = *(const uint4 *)from; }
INLINE void finish_copies() {}
static __attribute__((noinline)) u32 pair_of(float low, float high) { return to_half(low) | (u32)to_half(high) << 16; }
static __attribute__((noinline)) u32 pair_minus(u32 x, u32 y) {
  return pair_of(from_half(x) - from_half(y), from_half(x >> 16) - from_half(y >> 16));
}
static __attribute__((noinline)) u32 pair_fused(u32 x, u32 y, u32 z) {
  return pair_of(fmaf(from_half(x), from_half(y), from_half(z)), fmaf(from_half(x >> 16), from_half(y >> 16), from_half(z >> 16)));
}

#if ARCH >= 750
#define HAS_MMA
INLINE void load_fragment(const uint4 *rows, u32 *out) {
  for (int i = 0; i < 4; i++) out[i] = ((const u32 *)(rows + 8 * i + threadIdx.x % 32 / 4))[threadIdx.x % 4];
}

static __attribute__((noinline)) u32 transposed(u32 x) {
  static u16 matrix[8][8];
  int row = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  matrix[row][pair] = x, matrix[row][pair + 1] = x >> 16;
  __syncwarp();
  x = matrix[pair][row] | (u32)matrix[pair + 1][row] << 16;
  __syncwarp();
  return x;
}

static __attribute__((noinline)) void mma_bytes(int *c, u32 a0, u32 a1, int b0) {
  static u32 a[16][4], b[8][4];
  int group = threadIdx.x % 32 / 4, own = threadIdx.x % 4;
  a[group][own] = a0, a[group + 8][own] = a1, b[group][own] = b0;
  __syncwarp();
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 4; k++) c[i] = dot4(c[i], a[group + i / 2 * 8][k], b[2 * own + i % 2][k], 0);
  __syncwarp();
}

// The fragments of m16n8k16, as the manual's figures lay them out.
static __attribute__((noinline)) void mma(float *c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  static float a[16][16], b[16][8];
  int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int i = 0; i < 2; i++) {
    a[group][pair + i] = from_half(a0 >> 16 * i), a[group + 8][pair + i] = from_half(a1 >> 16 * i);
    a[group][pair + 8 + i] = from_half(a2 >> 16 * i), a[group + 8][pair + 8 + i] = from_half(a3 >> 16 * i);
    b[pair + i][group] = from_half(b0 >> 16 * i), b[pair + 8 + i][group] = from_half(b1 >> 16 * i);
  }
  __syncwarp();
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++) c[i] += a[group + i / 2 * 8][k] * b[k][pair + i % 2];
  __syncwarp();
}
#else
// m8n8k4: four products of 8 x 4 times 4 x 8, each in a pair of quads that are 16 lanes apart.
static __attribute__((noinline)) void mma_volta(float *c, float *d, u32 a0, u32 a1, u32 b0, u32 b1) {
  static float a[4][8][4], b[4][8][4];
  int lane = threadIdx.x % 32, product = lane / 4 % 4, upper = lane / 16 * 4;
  for (int k = 0; k < 4; k++) {
    a[product][lane % 4 + upper][k] = from_half((k < 2 ? a0 : a1) >> 16 * (k % 2));
    b[product][lane % 4 + upper][k] = from_half((k < 2 ? b0 : b1) >> 16 * (k % 2));
  }
  __syncwarp();
  for (int i = 0; i < 8; i++) {
    int row = (lane & 1) + (i & 2) + upper, column = (i & 4) + (lane & 2) + (i & 1);
    for (int k = 0; k < 4; k++) (i < 4 ? c : d)[i % 4] += a[product][row][k] * b[product][column][k];
  }
  __syncwarp();
}
#endif
