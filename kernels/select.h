// Finds where a sorted list would be cut, without sorting: a radix search, one byte of the key at a time.
#pragma once
#include "activations.h"

#define SLICE 256

// Values below `floor` do not count. `peaks`, if given, has the largest of each slice, so whole slices can be skipped.
typedef struct { const float *values, *peaks; int count; float floor; } Candidates;

#define CANDIDATES(i, value, list)                                                    \
  WARPS(slice_, CEIL((list).count, SLICE)) if (!(list).peaks || (list).peaks[slice_] >= (list).floor) { \
    float held_[SLOTS(SLICE)];                                                        \
    OWN(j_, i_, SLICE)                                                                \
      held_[j_] = slice_ * SLICE + i_ < (list).count ? (list).values[slice_ * SLICE + i_] : -INFINITY; \
    OWN(j_, i_, SLICE) {                                                              \
      int i = slice_ * SLICE + i_;                                                    \
      float value = held_[j_];                                                        \
      if (i < (list).count && value >= (list).floor)
#define END_CANDIDATES }}

#define BINS_A_LANE (256 / WARP)

INLINE void tally(u32 *bins, float value, u32 prefix, int shift, float unit, float peak) {
  u32 key = sortable(value) >> shift;
  if (key >> 8 != prefix) return;
  u32 weight = unit ? (u32)(unit * exponential(value - peak)) : 1;
  if (weight) (void)fetch_add(&bins[255 - key % 256], weight);
}

// Going down from the largest, the value at which the weights first add up to `wanted`; the floor if they never do.
// Each weighs 1, or with a `unit`, unit * e^(value - peak). `*ties` is how much of `wanted` falls on that value.
INLINE float cut_at(Candidates list, u32 wanted, float unit, float peak, u32 *ties) {
  SHARED u32 bins[256], found[2];
  u32 prefix = 0;
  FEW(bin, 256) bins[bin] = 0;
  SYNC();
  ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
    if (list.peaks) {
      CANDIDATES(i, value, list) tally(bins, value, prefix, shift, unit, peak); END_CANDIDATES
    } else {
      FEW(i, list.count) if (list.values[i] >= list.floor) tally(bins, list.values[i], prefix, shift, unit, peak);
    }
    SYNC();
    if (THREAD < WARP) {
      u32 *own = bins + LANE * BINS_A_LANE, mine = 0;
      if (LANE == 0) found[0] = 256;
      UNROLL for (int j = 0; j < BINS_A_LANE; j++) mine += own[j];
      u32 above = warp_prefix(mine);
      SYNC_WARP();
      UNROLL for (int j = 0; j < BINS_A_LANE; j++) {
        if (above < wanted && wanted <= above + own[j]) found[0] = 255 - (own + j - bins), found[1] = wanted - above;
        above += own[j], own[j] = 0;
      }
    }
    SYNC();
    if (found[0] == 256) return *ties = wanted, list.floor;
    prefix = prefix << 8 | found[0], wanted = found[1];
  }
  return *ties = wanted, unsorted(prefix);
}
