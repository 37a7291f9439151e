// kernels/ptx.h in C++, from the PTX manual.
#pragma once
#include <chrono>

#define WAIT()
#define START_NEXT_KERNEL()

INLINE float from_half(u16 h) { _Float16 x; memcpy(&x, &h, 2); return x; }
INLINE u16 to_half(float x) { _Float16 rounded = (_Float16)x; u16 h; memcpy(&h, &rounded, 2); return h; }
INLINE void prefetch_line(const void *) {}
INLINE long long clock_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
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
