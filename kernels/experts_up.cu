// The experts' hidden units, on a GPU. Row i of `hidden` belongs to place i in the list of pairs.
#define BLOCK_THREADS 320
#define BLOCKS_PER_SM 2
#define STARTS_NEXT_ITSELF 1
#include "experts_gpu.h"

#define PARTS (WIDTH / 32)
#define NOTED (THREADS / WARP)
#define MOST_ROWS 64

// 32 hidden units of one job: its tiles of gate and up. A count of 0 is no work, and -1 the end.
struct __align__(16) Task {
  const u8 *weights[2];
  u64 stored[2];
  int bytes[2], types[2], count, first, tile, shared, swaps;
};

// Each warp looks up one of the block's next tasks, so that the block waits for memory once and not for each. Blocks
// take the first round in order and later ones backwards, since the list starts with its slowest jobs.
INLINE void note_tasks(const ExpertArgs *a, Task *noted, int round, bool live) {
  Task *task = noted + THREAD / WARP;
  round += THREAD / WARP;
  u32 index = round ? (round + 1) * BLOCKS - 1 - BLOCK : BLOCK, tile = index % PARTS;
  int jobs = latest(int, a->work.count), which = LANE % 2;
  Job job = job_at(a, index / PARTS);
  if (!live) job = Job{0, 0, 0, ROWS, BLOCK < PARTS && a->ffns[1].gate.tiles}, jobs = round ? 0 : 1 << 30, tile = 0;
  const Ffn *ffn = a->ffns + job.shared % 2;
  const Matrix *matrix = &ffn->gate + which;
  u64 offset = matrix->address + tile * matrix->tile_bytes;
  task->weights[which] = place_of(a, job, offset, live * which * ffn->gate.tile_bytes);
  task->stored[which] = job.source ? job.source + offset : 0;
  task->bytes[which] = matrix->tile_bytes, task->types[which] = matrix->type;
  task->count = index / PARTS >= jobs ? -1 : tile < ffn->gate.tiles ? job.count : 0;
  task->first = job.first, task->tile = tile, task->shared = job.shared, task->swaps = job.swaps;
}

// A warp turns one row's runs of gate and then of up into 32 hidden units.
INLINE void finish_hidden(const ExpertArgs *a, Sums *runs, int r, int place, int tile) {
  float gate, hidden;
  total(runs, UP_WAYS, r, &gate);
  total(runs + UP_WAYS, UP_WAYS, r, &hidden);
  hidden *= silu(gate);
  publish(&a->hidden, place, tile, &hidden);
}

// A task copies the tiles of a missed expert itself: so the link starts at once, and hits are computed meanwhile.
// While the planner still runs, it rehearses a task on scratch space, which brings its code into the caches.
// No later kernel starts until the planner has ended, so they may read what it wrote before they wait.
KERNEL(experts_up, ExpertArgs) {
  SHARED Sums runs[2 * UP_WAYS];
  SHARED u32 entries[2][2][NEAR_ENTRIES];
  SHARED Int8Block staged[ROWS * HIDDEN / 32];
  SHARED Task noted[NOTED];
  SHARED u8 row_of_pair[MOST_ROWS * CHOICES + ROWS];
  Activations x = {a->x.values, staged, 0, HIDDEN};
  int warp = THREAD / WARP, is_up = warp >= UP_WAYS;
  ROLLED for (int i = 0; i < 4; i++) load_codebook((&a->ffns[i / 2].gate)[i % 2].type, entries[i / 2][i % 2]);
  ROLLED for (int round = ARCH >= 900 && a->window->rows ? -NOTED : 0;; round += NOTED) {
    bool live = round >= 0;
    int pairs = a->window->rows * CHOICES;
    if (round == 0) { WAIT(); START_NEXT_KERNEL(); }
    u32 pair = latest(int, a->work.pairs + MIN(THREAD, MAX(pairs - 1, 0)));
    SYNC();
    note_tasks(a, noted, MAX(round, 0), live);
    ROLLED for (int i = THREAD; i < pairs + ROWS; i += THREADS)
      row_of_pair[i] = live * (i == THREAD ? pair : latest(int, a->work.pairs + MIN(i, pairs - 1))) / CHOICES;
    SYNC();
    ROLLED for (const Task *task = noted; task < noted + NOTED; task++) {
      if (task->count < 0) {
        if (live) return;
        break;
      }
      if (task->count && task->stored[0]) {
        ROLLED for (int which = 0; which < 2; which++)
          bring(a, task->weights[which], task->stored[which], task->bytes[which], task->swaps);
        SYNC();
      }
      ROLLED for (int done = 0; done < task->count; done += ROWS) {
        Rows rows = {&x, MIN(ROWS, task->count - done)};
        auto row = [&](int r) { return row_of_pair[task->first + done + r]; };
        UNROLL for (int r = 0; r < ROWS; r++) rows.index[r] = row(r);
        Tile weights = {task->weights[is_up], entries[task->shared][is_up]};
        start_staging<HIDDEN>(staged, a->x.blocks, rows.count, row);
        int columns = live ? HIDDEN : MIN(HIDDEN, 256);
        multiply(task->types[is_up], weights, columns, warp - is_up * UP_WAYS, UP_WAYS, &rows, runs[warp], [&] {
          finish_copies();
          SYNC();
        });
        SYNC();
        int r = NOTED - 1 - warp;
        if (live && r < MIN(ROWS, task->count - done)) finish_hidden(a, runs, r, task->first + done + r, task->tile);
      }
    }
  }
}
