// How a kernel gives the CPU pool a job and waits for it: two flags in mapped memory, and no driver call.
// Without a GPU the job is simply the next step of the program, and there is nothing to wait for.
#pragma once
#include "kernel.h"

// The whole block calls this, once it has written what the job needs. Job 0 is none.
INLINE void post(Courier *courier, int job) {
  fence_for_host();
  SYNC();
  if (GPU && THREAD == 0 && job) {
    courier->awaited = ++courier->tickets << 16 | job;
    fresh(i64, &courier->mailbox->request) = courier->awaited;
  }
}

INLINE void await_pool(Courier *courier, i64 awaited) {
#if GPU
  if (!awaited) return;
  if (THREAD == 0) {
    i64 began = clock_ns();
    while (fresh(i64, &courier->mailbox->served) != awaited) {
      if (clock_ns() - began < fresh(i64, &courier->patience_ns)) continue;
      fresh(i64, &courier->mailbox->timed_out) = 1;
      fresh(i64, &courier->patience_ns) = 0;  // the window is lost, so let it end at once
      break;
    }
  }
  SYNC();
#endif
}

#if !GPU
INLINE void block_swap(u8 *near, u8 *far, int bytes) {
  for (int i = 0; i < bytes; i++) {
    u8 going = near[i];
    near[i] = far[i], far[i] = going;
  }
}
#endif

// Holds a block back until bytes that it began to copy at `began` would have crossed a slower link.
INLINE void throttle(Courier *courier, float ns_a_byte, i64 began, int bytes) {
  if (ns_a_byte == 0 || THREAD) return;
  i64 due = book_time(&courier->link_busy_until, began, (i64)(ns_a_byte * bytes));
  while (clock_ns() < due) {}
}
