// Experts: down(silu(gate x) * up x), for a list of jobs. A CPU and a GPU give the same bits, since both cut gate and up
// into UP_WAYS runs, and down into one. Constants: ROWS, TYPES, HIDDEN.
#pragma once
#include "courier.h"
#include "dot.h"

#define UP_WAYS 5

// Copies some tiles of a missed expert over the link, from the place in the store that matches `place` in its slot.
static NOT_INLINE void bring(const ExpertArgs *a, const u8 *place, u64 stored, int bytes, int swaps) {
  i64 began = clock_ns();
  if (swaps) block_swap((u8 *)place, (u8 *)stored, bytes);
  else block_copy((u8 *)place, (const u8 *)stored, bytes);
  throttle(a->courier, a->window->link_ns, began, bytes);
}
