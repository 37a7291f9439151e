// The kernels' dialect on a CPU, where a block is one thread and the compiler vectorises its loops.
#pragma once
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "system.h"

#define GPU 0
#define INLINE static inline __attribute__((always_inline))
#define NOT_INLINE __attribute__((noinline))
#define TABLE static const __attribute__((aligned(64)))
#define SHARED __attribute__((aligned(64)))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_NONE _Pragma("GCC unroll 1")
#define UNROLL_FOUR
#define UNROLL_SOME
#define UNROLL_MANY

#define THREADS 1
#define THREAD 0
#define BLOCK 0
#define BLOCKS 1
#define WARP 1
#define SYNC()
#define SYNC_WARP()
#define WAIT()
#define START_NEXT_KERNEL()

// How many of one thread's tasks are taken: by itself in the low half, and by others in the high half. Steps take turns
// with the two counts, so that one can be cleared while the other is in use.
typedef struct { _Alignas(64) _Atomic u64 taken[2]; } Share;

// One thread's view of those that run a kernel together. A kernel may name bytes that it `wants` for its next step,
// which it then fetches while it waits for the others.
typedef struct { Share *shares; int size, own, turn, emptied; const u8 *wants, *wants_end; } Team;

INLINE int first_task(const Team *team, int thread, int tasks) { return CEIL((i64)thread * tasks, team->size); }

// A thread goes through one unbroken share of the tasks, which streams well. Then it helps the others from their ends.
INLINE int claim(Team *team, int tasks) {
  for (; team->emptied < team->size; team->emptied++) {
    int owner = (team->own + team->emptied) % team->size, helping = team->emptied > 0;
    int first = first_task(team, owner, tasks), end = first_task(team, owner + 1, tasks);
    _Atomic u64 *count = team->shares[owner].taken + team->turn;
    u64 taken = atomic_load_explicit(count, memory_order_relaxed);
    if (first + (u32)taken >= end - (i64)(taken >> 32)) continue;
    taken = atomic_fetch_add_explicit(count, 1ull << 32 * helping, memory_order_relaxed);
    first += (u32)taken, end -= taken >> 32;
    if (first < end) return helping ? end - 1 : first;
  }
  return -1;
}

#define TASKS(task, n) for (int task; (task = claim(team, n)) >= 0;)
#define KERNEL(name, Args) EXPORT void name(const Args *a, Team *team)

INLINE u32 float_bits(float x) { u32 bits; memcpy(&bits, &x, 4); return bits; }
INLINE float bits_float(u32 bits) { float x; memcpy(&x, &bits, 4); return x; }

// Finite values only. Compilers vectorise this, and not their own half type.
INLINE float from_half(u16 h) { return bits_float((u32)((int)((u32)h << 16) >> 3) & 0x8fffe000) * 0x1p112f; }
INLINE u16 to_half(float x) {
  u32 sign = float_bits(x) >> 16 & 0x8000, size = float_bits(x) & 0x7fffffff;
  u32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  u32 subnormal = float_bits(bits_float(size) + 0.5f) - float_bits(0.5f);
  return sign | (size < 113u << 23 ? subnormal : normal);
}

#define warp_sum(x) (x)
#define warp_sum4(x)
#define warp_max(x) (x)
#define warp_count(x) (x)
#define lanes_where(holds) (u32)(holds)
#define from_first_lane(x) (x)
#define count_bits(x) (x)
#define block_sum(x) (x)
#define block_max(x) (x)
#define block_prefix(x) 0u
#define fetch_add(counter, n) ((*(counter) += (n)) - (n))
#define fetch_min(counter, n) (*(counter) = *(counter) < (n) ? *(counter) : (n))
#define fresh(type, address) (*(type *)(address))
#define latest fresh
#define prefetch_range(address, bytes) ((void)(address))
#define fence_for_host()
#define prefetch_line(address) ((void)(address))
#define block_copy memcpy

INLINE i64 book_time(i64 *busy_until, i64 from, i64 ns) {
  i64 seen = *busy_until, end;
  do end = (seen > from ? seen : from) + ns;
  while (!__atomic_compare_exchange_n(busy_until, &seen, end, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return end;
}
