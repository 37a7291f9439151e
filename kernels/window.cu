// A window's first and last steps. Orders and reports alternate between two buffers, so Python can work on one
// while the GPU uses the other.
#define BLOCK_THREADS 1024
#include "activations.h"
#include "courier.h"

// Copies Python's orders, which begin with the Window, and has the pool read the tokens' rows.
KERNEL(open_window, OpenArgs) {
  WAIT();
  const int *orders = a->orders[a->courier->windows % 2];
  TASKS(task, CEIL(a->words, 1024)) {
    EACH(i, MIN(1024, a->words - 1024 * task)) {
      int value = a->copy[1024 * task + i] = fresh(int, orders + 1024 * task + i);
      if (task == 0 && i < (int)sizeof(Window) / 4) ((int *)&a->courier->mailbox->window)[i] = value;
    }
    if (task == 0) post(a->courier, a->job);
  }
}

// Brings rows that the pool has read into the GPU's memory.
KERNEL(receive, ReceiveArgs) {
  WAIT();
  await_pool(a->courier);
  int groups = a->out.width / 32, all = a->window->rows * groups;
  TASKS(task, CEIL(all, 32)) WARPS(item, MIN(32, all - 32 * task)) {
    int index = 32 * task + item;
    float values[SLOTS(32)];
    OWN(j, i, 32) values[j] = fresh(float, a->rows + 32 * (i64)index + i);
    publish(&a->out, index / groups, index % groups, values);
  }
}

// Reports, for every expert, how it was served (two bits) and whether the cache now holds it.
KERNEL(close_window, CloseArgs) {
  WAIT();
  TASKS(task, 1) {
    u32 *report = (u32 *)a->reports[a->courier->windows % 2];
    UNROLL_SOME EACH(i, CEIL(a->experts, 4)) {
      u32 four = ((const u32 *)a->served)[i];
      UNROLL for (int j = 0; j < 4; j++) four |= (u32)(a->table[4 * i + j] != 0) << (8 * j + 2);
      report[i] = four;
    }
    fence_for_host();
    SYNC();
    if (THREAD == 0) fresh(i64, &a->courier->mailbox->finished) = ++a->courier->windows;
  }
}
