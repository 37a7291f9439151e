// What the two kernels of a window's experts share. Constants: those of experts.h, CHOICES (a row's experts), and WIDTH
// (the most hidden units).
#pragma once
#define ROW_STEP 1
#define INPUTS_ARE_SHARED
#define READS_AHEAD
#include "experts.h"

// The list is read past the L1 cache, which may still hold the last layer's. A job beyond its end is of no use.
INLINE Job job_at(const ExpertArgs *a, u32 index) {
  const uint4 *at = (const uint4 *)(a->work.jobs + MIN(index, a->most_jobs - 1u));
  uint4 words[2] = {latest(uint4, at), latest(uint4, at + 1)};
  Job job;
  memcpy(&job, words, sizeof job);
  return job;
}

// The block copies some rows' int8 blocks to shared memory, where `multiply` then finds them one after another.
template <int columns, class Index> INLINE void start_staging(void *staged, const void *blocks, int rows, Index index) {
  const u32 pieces = columns / 32 * sizeof(Int8Block) / 16;
  FEW(i, rows * pieces)
    start_copy((uint4 *)staged + i, (const uint4 *)blocks + (index(i / pieces) * pieces + i % pieces), true);
}

// Where some bytes of a job's expert are to be read. One that is missed and not admitted goes to the block's scratch.
INLINE const u8 *place_of(const ExpertArgs *a, const Job &job, u64 in_expert, int in_scratch) {
  return job.weights ? (const u8 *)(job.weights + in_expert) : a->scratch + (i64)BLOCK * a->scratch_bytes + in_scratch;
}
