// What passes through mapped memory: rows from the pool, rows between stages, and the window's report.
#define BLOCK_THREADS 1024
#include "activations.h"
#include "courier.h"

KERNEL(post_job, PostArgs) {
  WAIT();
  TASKS(task, 1) post(a->courier, a->job);
}

// Brings rows that the pool has read into the GPU's memory.
KERNEL(receive, ReceiveArgs) {
  WAIT();
  await_pool(a->courier, a->courier->awaited);
  int groups = a->out.width / 32, all = a->window->rows * groups;
  TASKS(task, CEIL(all, 32)) WARPS(item, MIN(32, all - 32 * task)) {
    int index = 32 * task + item;
    float values[SLOTS(32)];
    OWN(j, i, 32) values[j] = fresh(float, a->rows + 32 * (i64)index + i);
    publish(&a->out, index / groups, index % groups, values);
  }
}

// A task of a hand-off is one stream of one row, or that row's embedding.
INLINE float *on_device(const HandOffArgs *a, int task) {
  i64 row = task / (a->streams + 1), stream = task % (a->streams + 1);
  return stream < a->streams ? a->residual + (row * a->streams + stream) * a->width : a->embedded + row * a->width;
}

INLINE float *in_box(const HandOffArgs *a, int task) {
  i64 first = (i64)a->window->turn * a->box_rows + a->window->part * WINDOW_ROWS;
  return a->box + (first * (a->streams + 1) + task) * a->width;
}

KERNEL(hand_on, HandOffArgs) {
  WAIT();
  TASKS(task, MAX(1, a->window->rows * (a->streams + 1))) {
    if (task == 0 && THREAD == 0) a->courier->outcome.ended[a->window->part] = clock_ns();
    block_copy(in_box(a, task), on_device(a, task), 4 * a->width);
  }
}

KERNEL(take_over, HandOffArgs) {
  WAIT();
  await_pool(a->courier, a->courier->awaited);
  TASKS(task, a->window->rows * (a->streams + 1)) {
    block_copy(on_device(a, task), in_box(a, task), 4 * a->width);
    SYNC();
    if (task == 0 && THREAD == 0) a->courier->outcome.began[a->window->part] = clock_ns();
  }
}

// Reports how the window went, what it routed to and what the cache now holds. Reports alternate between two buffers,
// as orders do, so Python can work on one while the GPU uses the other.
KERNEL(close_window, CloseArgs) {
  WAIT();
  Courier *courier = a->courier;
  TASKS(task, 1) {
    const Report *report = a->reports + courier->windows % 2;
    int visits = courier->visited, words = REPORTED_ROWS * a->used / 2;
    if (THREAD == 0) courier->outcome.visits = visits, courier->outcome.closed = clock_ns();
    SYNC();
    EACH(i, (int)sizeof(Outcome) / 8) ((i64 *)report->outcome)[i] = ((const i64 *)&courier->outcome)[i];
    EACH(i, visits * (int)sizeof(Visit) / 8) ((i64 *)report->visits)[i] = ((const i64 *)courier->visits)[i];
    WARPS(visit, visits) LANES(i, CEIL(MIN(courier->visits[visit].rows, REPORTED_ROWS) * a->used, 2)) {
      ((u32 *)report->routing)[visit * words + i] = ((const u32 *)a->routing)[visit * words + i];
    }
    UNROLL_SOME EACH(i, CEIL(a->experts, 4)) {
      u32 four = 0;
      UNROLL for (int j = 0; j < 4; j++) four |= (u32)(a->table[4 * i + j] != 0) << 8 * j;
      ((u32 *)report->resident)[i] = four;
    }
    fence_for_host();
    SYNC();
    if (THREAD == 0) fresh(i64, &courier->mailbox->finished) = ++courier->windows;
  }
}
