// Products in half precision on the tensor cores, for a GPU only.
//
// mma adds a (16 x 16) times b (16 x 8) to c. A warp is 8 QUADs of 4 lanes. A lane holds 4 of the 16 columns of rows
// QUAD (a0, a2) and QUAD + 8 (a1, a3), the same 4 of b's column QUAD, and outputs 2 * IN_QUAD and the next of both
// rows. Which 4 columns a lane holds does not matter to the sum, so each takes whichever lie together in memory.
#pragma once
#include "activations.h"

#ifndef HAS_MMA
INLINE u32 transposed(u32 x) {
  u32 low = __shfl_sync(~0u, x, 8 * IN_QUAD + QUAD / 2), high = __shfl_sync(~0u, x, 8 * IN_QUAD + 4 + QUAD / 2);
  return permute(low, high, QUAD % 2 ? 0x7632 : 0x5410);
}

static __device__ __noinline__ float4 mma_by_shuffles(float4 c, uint4 a, u32 b0, u32 b1) {
  UNROLL for (int k = 0; k < 8; k++) {
    int owner = 4 * QUAD + k % 4, column = 8 * IN_QUAD + k % 4;
    u32 top = __shfl_sync(~0u, k < 4 ? a.x : a.z, owner), bottom = __shfl_sync(~0u, k < 4 ? a.y : a.w, owner);
    u32 left = __shfl_sync(~0u, k < 4 ? b0 : b1, column), right = __shfl_sync(~0u, k < 4 ? b0 : b1, column + 4);
    UNROLL for (int shift = 0; shift < 32; shift += 16) {
      float t = from_half(top >> shift), u = from_half(bottom >> shift);
      float l = from_half(left >> shift), r = from_half(right >> shift);
      c.x = fmaf(t, l, c.x), c.y = fmaf(t, r, c.y), c.z = fmaf(u, l, c.z), c.w = fmaf(u, r, c.w);
    }
  }
  return c;
}

INLINE void mma(float *c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  float4 sum = mma_by_shuffles(float4{c[0], c[1], c[2], c[3]}, uint4{a0, a1, a2, a3}, b0, b1);
  c[0] = sum.x, c[1] = sum.y, c[2] = sum.z, c[3] = sum.w;
}
#endif

// Eight columns at once, as 16 bytes from each of a's two rows and from b.
INLINE void mma_twice(float *c, uint4 top, uint4 bottom, uint4 b) {
  mma(c, top.x, bottom.x, top.y, bottom.y, b.x, b.y);
  mma(c, top.z, bottom.z, top.w, bottom.w, b.z, b.w);
}

INLINE uint4 halves_of(const float *eight) {
  float4 low = ((const float4 *)eight)[0], high = ((const float4 *)eight)[1];
  return uint4{pair_of(low.x, low.y), pair_of(low.z, low.w), pair_of(high.x, high.y), pair_of(high.z, high.w)};
}

// scale * (byte - bias) + offset for 8 bytes, with scale and offset as pairs.
// A byte with 0x64 above it is the half 1024 + byte.
INLINE uint4 halves_of(u32 low, u32 high, int bias, u32 scale, u32 offset) {
  auto two = [&](u32 bytes, u32 which) {
    return pair_fused(pair_minus(permute(bytes, 0x64646464, which), (0x6400 + bias) * 0x10001), scale, offset);
  };
  return uint4{two(low, 0x4140), two(low, 0x4342), two(high, 0x4140), two(high, 0x4342)};
}
