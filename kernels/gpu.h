// The kernels' dialect on a GPU. cpu.h is its twin.
#pragma once

#define GPU 1
#ifndef ARCH  // an older card's path can be asked for
#define ARCH __CUDA_ARCH__
#endif
#define INLINE static __device__ __forceinline__
#define NOT_INLINE __device__ __noinline__
#define TABLE static __device__ const
#define SHARED __shared__ __align__(16)
#define UNROLL _Pragma("unroll")
#define UNROLL_NONE _Pragma("unroll 1")
#define ROLLED UNROLL_NONE
#define UNROLL_FOUR _Pragma("unroll 4")
#define UNROLL_SOME _Pragma("unroll 8")
#define UNROLL_MANY _Pragma("unroll 32")
#define INFINITY __int_as_float(0x7f800000)

#ifndef BLOCKS_PER_SM
#define BLOCKS_PER_SM 1
#endif
#define THREADS BLOCK_THREADS
#define THREAD ((int)(threadIdx.x & 1023))  // the masks show the compiler that dividing needs no care for signs
#define BLOCK ((int)(blockIdx.x & 0xffffff))
#define BLOCKS ((int)gridDim.x)
#define WARP 32
#define QUAD (LANE / 4)  // the tensor cores share a row among four lanes
#define IN_QUAD (LANE % 4)
#define SYNC() __syncthreads()
#define SYNC_WARP() __syncwarp()
#define TASKS(task, n) for (int task = BLOCK; task < (n); task += BLOCKS, SYNC())

#include <ptx.h>

// The last WAIT keeps a kernel with nothing to do from finishing before its predecessor.
#ifndef STARTS_NEXT_ITSELF
#define STARTS_NEXT_ITSELF 0
#endif
#define KERNEL(name, Args)                                                                                       \
  INLINE void name##_body(const Args *a);                                                                        \
  extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) name(const __grid_constant__ Args args) { \
    if (!STARTS_NEXT_ITSELF) START_NEXT_KERNEL();                                                                \
    name##_body(&args);                                                                                          \
    if (BLOCK == 0) WAIT();                                                                                      \
  }                                                                                                              \
  INLINE void name##_body(const Args *a)

INLINE u32 float_bits(float x) { return __float_as_uint(x); }
INLINE float bits_float(u32 x) { return __uint_as_float(x); }

#define BUTTERFLY(x, combined) \
  UNROLL for (int step = 16; step; step /= 2) { auto other = __shfl_xor_sync(~0u, x, step); x = combined; } \
  return x
INLINE float warp_sum(float x) { BUTTERFLY(x, x + other); }
#if ARCH >= 800
INLINE u32 warp_max(u32 x) { return __reduce_max_sync(~0u, x); }
INLINE int warp_count(int x) { return __reduce_add_sync(~0u, x); }
#else
INLINE u32 warp_max(u32 x) { BUTTERFLY(x, max(x, other)); }
INLINE int warp_count(int x) { BUTTERFLY(x, x + other); }
#endif

INLINE u32 lanes_where(bool holds) { return __ballot_sync(~0u, holds); }
INLINE u32 from_first_lane(u32 x) { return __shfl_sync(~0u, x, 0); }
INLINE u32 count_bits(u32 x) { return __popc(x); }

// Four sums in half the shuffles: each quarter of the warp takes over one of them.
INLINE void warp_sum4(float *x) {
  bool upper = THREAD & 16, odd = THREAD & 8;
  float first = (upper ? x[2] : x[0]) + __shfl_xor_sync(~0u, upper ? x[0] : x[2], 16);
  float second = (upper ? x[3] : x[1]) + __shfl_xor_sync(~0u, upper ? x[1] : x[3], 16);
  float sum = (odd ? second : first) + __shfl_xor_sync(~0u, odd ? first : second, 8);
  UNROLL for (int step = 4; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  UNROLL for (int i = 0; i < 4; i++) x[i] = __shfl_sync(~0u, sum, 8 * i);
}

// Gives lane w what warp w holds, and the other lanes zero.
template <class T> INLINE T across_warps(T x) {
  __shared__ T held[32];
  SYNC();
  if (THREAD % 32 == 31) held[THREAD / 32] = x;
  SYNC();
  return THREAD % 32 < THREADS / 32 ? held[THREAD % 32] : 0;
}
INLINE float block_sum(float x) { return warp_sum(across_warps(warp_sum(x))); }
INLINE u32 block_max(u32 x) { return warp_max(across_warps(warp_max(x))); }

// The sum of x over the lanes before this one, and over the threads before it.
INLINE u32 warp_prefix(u32 x) {
  u32 sum = x;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    u32 earlier = __shfl_up_sync(~0u, sum, step);
    if (THREAD % 32 >= step) sum += earlier;
  }
  return sum - x;
}
INLINE u32 block_prefix(u32 x) {
  u32 in_warp = warp_prefix(x), of_warp = across_warps(in_warp + x);
  return in_warp + warp_count(THREAD % 32 < THREAD / 32 ? of_warp : 0);
}

#define fetch_add(counter, n) atomicAdd(counter, n)
#define fetch_min(counter, n) atomicMin(counter, n)
INLINE i64 book_time(i64 *busy_until, i64 from, i64 ns) {
  atomicMax((u64 *)busy_until, (u64)from);
  return atomicAdd((u64 *)busy_until, (u64)ns) + ns;
}
#define fresh(type, address) (*(volatile type *)(address))  // past the caches: the host may have written it
#define latest(type, address) __ldcg((const type *)(address))  // past the L1 cache only
#define fence_for_host() __threadfence_system()

// Loads come in batches, so that enough of them are in flight to fill the link.
INLINE void block_copy(void *to, const void *from, int bytes) {
  for (int i = THREAD; i < bytes / 16; i += 4 * THREADS) {
    uint4 held[4];
    UNROLL for (int j = 0; j < 4; j++)
      if (i + j * THREADS < bytes / 16) held[j] = __ldcv((const uint4 *)from + i + j * THREADS);
    UNROLL for (int j = 0; j < 4; j++)
      if (i + j * THREADS < bytes / 16) ((uint4 *)to)[i + j * THREADS] = held[j];
  }
}

// Exchanges bytes on the card for bytes in the host's memory.
INLINE void block_swap(void *near, void *far, int bytes) {
  UNROLL_NONE for (int i = THREAD; i < bytes / 16; i += THREADS) {
    uint4 coming = __ldcv((const uint4 *)far + i), going = __ldcv((const uint4 *)near + i);
    ((uint4 *)near)[i] = coming, ((uint4 *)far)[i] = going;
  }
}

// ---- One row of a tile per thread (simd.h is the twin of this part)

typedef u32 word;
typedef float real;

INLINE real splat(float x) { return x; }
INLINE word splat_word(u32 x) { return x; }
INLINE real to_real(word x) { return (float)(int)x; }
INLINE real bits_real(word x) { return bits_float(x); }
INLINE real half_real(word x) { return from_half((u16)x); }
INLINE real fused(real x, real y, real z) { return fmaf(x, y, z); }
INLINE word gather(const u32 *table, word index) { return table[index]; }

// The first eight levels must lie below 128 and the others above, as sizes under 128. A selector of 8 or more then
// copies a size's top bit, which is 0: so each half of the table answers only for its own nibbles.
INLINE void look_up_nibbles(word x, u32 t0, u32 t1, u32 t2, u32 t3, word *low, word *high) {
  const u32 middle = 0x80808080;
  auto four = [&](u32 nibbles, u32 flipped) {
    return middle + permute(t2 - middle, t3 - middle, flipped) - permute(middle - t0, middle - t1, nibbles);
  };
  u32 flipped = x ^ 0x88888888, first = four(x, flipped), second = four(x >> 16, flipped >> 16);
  *low = permute(first, second, 0x6420);
  *high = permute(first, second, 0x7531);
}

// Nibble i belongs to weight i, in a codebook's entry and in a word of signs.
INLINE word in_nibble_order(word signs) { return signs; }
INLINE void look_up_eight(word codes, u32 t0, u32 t1, word *q) {
  q[0] = permute(t0, t1, codes), q[1] = permute(t0, t1, codes >> 16);
}
INLINE word mirror_where(word bytes, word signs, int octet, int half) {
  word choices = ((octet < 3 ? signs << (2 - octet % 3) : signs >> 1) & 0x44444444) | 0x32103210;
  return permute(bytes, 0x80808080 - bytes, choices >> 16 * half);
}
INLINE word byte_pair(word low, word high, int i) { return permute(low, high, 0xcc40 + 0x1111 * i); }

#define BIAS_LEFT(bias) (bias)
