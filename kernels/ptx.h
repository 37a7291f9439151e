// The instructions that CUDA C has no name for. Those that an older card lacks have a stand-in here or in tensor.h.
#pragma once

// Dependent launch: a kernel starts while earlier ones still run, and must WAIT before it touches their data.
#if ARCH >= 900
#define WAIT() asm volatile("griddepcontrol.wait;" ::: "memory")
#define START_NEXT_KERNEL() asm volatile("griddepcontrol.launch_dependents;")
#else
#define WAIT()
#define START_NEXT_KERNEL() (void)0
#endif

INLINE float from_half(u16 h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
INLINE u16 to_half(float x) { u16 h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
INLINE void prefetch_line(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

INLINE void assume_global(const void *address) { __builtin_assume(__isGlobal(address)); }

// A warp asks for whole, aligned lines.
INLINE void prefetch_range(const void *address, int bytes) {
#if ARCH >= 900
  if (THREAD % 32 == 0 && bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
  UNROLL_NONE for (int at = THREAD % 32 * 128; at < bytes; at += 32 * 128) prefetch_line((const u8 *)address + at);
#endif
}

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

// Weights are read once. They skip the L1 cache and leave the L2 first, so they do not push the kernels' code out.
#if ARCH >= 800
INLINE u64 once() { u64 policy; asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy)); return policy; }
#define READ_ONCE(type, operands, policy) ".L2::cache_hint" type " " operands ", " policy ";"
#else
INLINE u64 once() { return 0; }
#define READ_ONCE(type, operands, policy) type " " operands ";"
#endif

// Volatile keeps these loads ahead of WAIT.
INLINE u32 stream_word(const u8 *address) {
  u32 x;
  asm volatile("ld.global.L1::no_allocate" READ_ONCE(".b32", "%0, [%1]", "%2") : "=r"(x) : "l"(address), "l"(once()));
  return x;
}
INLINE u32 stream_half(const u8 *address) {
  u32 x;
  asm volatile("ld.global.L1::no_allocate.u16 %0, [%1];" : "=r"(x) : "l"(address));
  return x;
}

// Not volatile, so that the four calls for one address become one load.
INLINE u32 one_of_four(const u32 *address, int i) {
  u32 x[4];
  asm("ld.global" READ_ONCE(".v4.b32", "{%0,%1,%2,%3}, [%4]", "%5")
      : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "l"(address), "l"(once()));
  return x[i];
}

// ---- Pairs of halves, and the tensor cores

INLINE u32 pair_of(float low, float high) {
#if ARCH >= 800
  u32 x;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(x) : "f"(high), "f"(low));
  return x;
#else
  return to_half(low) | (u32)to_half(high) << 16;
#endif
}
INLINE u32 pair_minus(u32 x, u32 y) { asm("sub.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y)); return x; }
INLINE u32 pair_fused(u32 x, u32 y, u32 z) { asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z)); return x; }

#if ARCH >= 750
#define HAS_MMA

// Of 32 rows of 16 bytes in shared memory, a lane gets word IN_QUAD of rows QUAD, QUAD + 8 and so on.
INLINE void load_fragment(const uint4 *rows, u32 *out) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
      : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
      : "r"((u32)__cvta_generic_to_shared(rows + THREAD % 32)) : "memory");
}

// An 8 x 8 matrix of halves, of which a lane has two in row QUAD.
INLINE u32 transposed(u32 x) { asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x)); return x; }

// 16 x 16 unsigned bytes times 16 x 8 signed ones.
INLINE void mma_bytes(int *c, u32 a0, u32 a1, int b) {
#if ARCH >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
#else
  asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%4}, {%6}, {%0,%1};"
      "mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%2,%3}, {%5}, {%6}, {%2,%3};"
#endif
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a0), "r"(a1), "r"(b));
}

INLINE void mma(float *c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if ARCH >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#endif
}
#else
// A V100's product: 32 x 4 halves, a row from each lane, times 4 x 8, column LANE % 4 + LANE / 16 * 4 from each.
// Of a lane's eight sums, `c` and then `d`, sum i is of row (LANE & ~2) + (i & 2) and column (LANE & 2) + (i & 5).
INLINE void mma_volta(float *c, float *d, u32 a0, u32 a1, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32"
      " {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, {%0,%1,%2,%3,%4,%5,%6,%7};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}
#endif

#if ARCH >= 800
INLINE void start_copy(uint4 *shared, const void *from, bool again) {  // `again`: a neighbour will want it too
  u32 to = __cvta_generic_to_shared(shared);
  if (again) asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
INLINE void start_copy(uint4 *shared, const void *from, bool) { *shared = *(const uint4 *)from; }
INLINE void finish_copies() {}
#endif
