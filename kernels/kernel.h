// Every .cu file compiles both as CUDA and as C, through the few loops and reductions named here.
//
//   TASKS  shares work among blocks (on a CPU, among the pool's threads)
//   EACH   shares a loop among a block's threads, WARPS among its warps, LANES among a warp's lanes
//   FEW    is EACH for a loop that seldom goes round twice, and so is not worth its code being unrolled
//   OWN    is LANES for values kept in registers: element i is this lane's slot j
//
// A file sets BLOCK_THREADS before it includes this one.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define CEIL(n, step) (((n) + (step) - 1) / (step))
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define MAX(x, y) ((x) > (y) ? (x) : (y))

#include "args.h"
#ifdef __CUDACC__
#include "gpu.h"
#else
#include "cpu.h"
#define ROLLED
#define warp_prefix(x) 0u
#endif

#define LANE (THREAD % WARP)
#define EACH(i, n) for (int i = THREAD; i < (n); i += THREADS)
#define FEW(i, n) ROLLED EACH(i, n)
#define WARPS(i, n) ROLLED for (int i = THREAD / WARP; i < (n); i += THREADS / WARP)
#define LANES(i, n) ROLLED for (int i = LANE; i < (n); i += WARP)
#define SLOTS(n) CEIL(n, WARP)
#if GPU
#define OWN(j, i, n) UNROLL for (int j = 0, i = LANE; j < SLOTS(n); j++, i += WARP)
#else
#define OWN(j, i, n) for (int j = 0, i = 0; j < (n); j++, i++)
#endif
// Gives each thread one unbroken run of 0..n, in the order of the threads.
#define RUN(i, n) for (int i = THREAD * CEIL(n, THREADS); i < MIN(n, (THREAD + 1) * CEIL(n, THREADS)); i++)

#define JOB_ROWS 64  // of one expert, that a long chunk multiplies at once

#define PREFETCH(address, bytes) \
  FEW(line_, CEIL(bytes, 128)) prefetch_line((const u8 *)(address) + 128 * line_)

INLINE const float *row_of(Columns columns, int row) { return columns.values + (i64)row * columns.stride; }

// The text that one of a window's rows belongs to.
INLINE const Text *text_of(const Window *window, int row) {
  const Text *text = window->text;
  for (int left = window->texts - 1; left > 0 && row >= text[1].first_row; left--) text++;
  return text;
}

INLINE int position_of(const Text *text, int row) { return text->position + row - text->first_row; }

// One value of a product that was split over blocks.
INLINE float sum_of_parts(Columns parts, int splits, int row, int column) {
  float sum = 0;
  UNROLL for (int split = 0; split < splits; split++) sum += row_of(parts, row * splits + split)[column];
  return sum;
}

// A float as an integer that sorts the same way, and back.
INLINE u32 sortable(float x) { return float_bits(x) ^ ((u32)((int)float_bits(x) >> 31) | 0x80000000); }
INLINE float unsorted(u32 key) { return bits_float(key ^ ((u32)((int)~key >> 31) | 0x80000000)); }
