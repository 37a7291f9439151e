// The instructions that CUDA C has no name for. All but dependent launch run on a V100.
#pragma once

// Dependent launch: a kernel starts while earlier ones still run, and must WAIT before it touches their data.
#if defined(LATE)
#define WAIT() asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#define START_NEXT_KERNEL()
#elif __CUDA_ARCH__ >= 900
#define WAIT() asm volatile("griddepcontrol.wait;" ::: "memory")
#define START_NEXT_KERNEL() asm volatile("griddepcontrol.launch_dependents;")
#else
#define WAIT()
#define START_NEXT_KERNEL()
#endif

INLINE float from_half(u16 h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
INLINE u16 to_half(float x) { u16 h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
INLINE void prefetch_line(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
INLINE long long clock_ns() { long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); return t; }

INLINE u32 permute(u32 low, u32 high, u32 selectors) {
  u32 x;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(x) : "r"(low), "r"(high), "r"(selectors));
  return x;
}

INLINE u32 dot4(u32 sum, u32 q, int x, int bias) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(q), "r"(x));
  return sum;
}

// Volatile keeps these loads ahead of WAIT. Weights are read once, so they skip the L1 cache.
INLINE u32 stream_word(const u8 *address) {
  u32 x;
  asm volatile("ld.global.L1::no_allocate.b32 %0, [%1];" : "=r"(x) : "l"(address));
  return x;
}
INLINE u32 stream_half(const u8 *address) {
  u32 x;
  asm volatile("ld.global.L1::no_allocate.u16 %0, [%1];" : "=r"(x) : "l"(address));
  return x;
}
