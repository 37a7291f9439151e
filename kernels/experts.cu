// Experts: down(silu(gate x) * up x), for a list of jobs. The GPU and the CPU pool both run this file.
// Constants: ROWS, TYPES.
#define BLOCK_THREADS 320
#define BLOCKS_PER_SM 2
#ifndef HOLD_WEIGHTS
#define HOLD_WEIGHTS 0
#endif
#define PREFETCHED
#define ROW_STEP 1
#define STARTS_NEXT_ITSELF 1
#include "courier.h"
#include "dot.h"

#ifndef AHEAD
#define AHEAD 2
#endif
#define UP_WAYS 5
#define DOWN_TILES (GPU ? 10 : 2)

// Where a task may read its tiles. It copies those of a missed expert itself, into the expert's new slot or its own
// scratch space: so the link starts at once, and hits are computed meanwhile.
INLINE const u8 *bring(const ExpertArgs *a, const Job *job, const Matrix *matrix, int tile, int tiles, int offset) {
  if (!job->source) return tile_of(matrix, job->weights, tile);
  const u8 *stored = tile_of(matrix, job->source, tile);
  if (!GPU && !job->weights) return stored;
  u8 *place = job->weights ? (u8 *)tile_of(matrix, job->weights, tile) : a->scratch + (i64)BLOCK * a->scratch_bytes + offset;
  i64 began = clock_ns();
  block_copy(place, stored, tiles * matrix->tile_bytes);
  throttle(a->courier, a->window->link_ns, began, tiles * matrix->tile_bytes);
  return place;
}

// The second kernel reads the list before it waits, when the L1 cache may still hold the last layer's.
INLINE Job job_at(const ExpertArgs *a, int index) {
  const Job *at = a->work.jobs + index;
  Job job = {latest(u64, &at->weights), latest(u64, &at->source), latest(int, &at->first), latest(int, &at->count)};
  job.shared = latest(int, &at->shared);
  return job;
}
INLINE int pair_at(const ExpertArgs *a, const Job *job, int i) { return latest(int, a->work.pairs + job->first + i); }

// The job's pairs from `done` on. A pair is its row of `hidden`, and pair / choices its row of x.
INLINE Rows rows_of(const ExpertArgs *a, const Job *job, int done, const Activations *x, int pairs_a_row) {
  Rows rows;
  rows.x = x, rows.count = MIN(ROWS, job->count - done);
  UNROLL for (int r = 0; r < ROWS; r++) rows.index[r] = r == 0 || r < rows.count ? pair_at(a, job, done + r) : 0;
  UNROLL for (int r = 0; r < ROWS; r++) rows.index[r] = (u32)rows.index[r] / pairs_a_row;
  return rows;
}

// Has the L2 cache fetch a task's tiles of a resident expert, and that task's share of the expert's last matrix.
INLINE void prefetch_task(const ExpertArgs *a, int task, int jobs, int tiles) {
  if (task >= jobs * tiles) return;
  Job job = job_at(a, task / tiles);
  const Ffn *ffn = a->ffns + job.shared;
  int tile = task % tiles, part = ffn->down.tiles * ffn->down.tile_bytes / ffn->gate.tiles & -16;
  if (job.source || tile >= ffn->gate.tiles) return;
  prefetch_range(tile_of(&ffn->gate, job.weights, tile), ffn->gate.tile_bytes);
  prefetch_range(tile_of(&ffn->up, job.weights, tile), ffn->up.tile_bytes);
#ifndef NODOWN
  prefetch_range(tile_of(&ffn->down, job.weights, 0) + tile * part, part);
#endif
}

// A task is 32 of one expert's hidden units.
KERNEL(experts_up, ExpertArgs) {
  SHARED Sums runs[2 * UP_WAYS];
  SHARED u32 entries[2][CODEBOOK_WORDS];
  int tiles = a->hidden.width / 32, booked = 0;
  const u32 *gate_book = near_codebook(a->ffns->gate.type, entries[0]), *up_book = near_codebook(a->ffns->up.type, entries[1]);
  SYNC();
  WAIT();
  START_NEXT_KERNEL();
  int jobs = *a->work.count;
  TASKS(task, jobs * tiles) {
#if GPU
    // At the start, a warp asks for each of the block's first tasks. After that, one stays so far ahead.
    if (task == BLOCK ? THREAD / WARP < AHEAD : THREAD / WARP == AHEAD - 1) prefetch_task(a, task + THREAD / WARP * gridDim.x, jobs, tiles);
#endif
    Job job = job_at(a, task / tiles);
    const Ffn *ffn = a->ffns + job.shared;
    int tile = task % tiles;
    if (tile >= ffn->gate.tiles) continue;
    if (job.shared != booked) {
      gate_book = near_codebook(ffn->gate.type, entries[0]), up_book = near_codebook(ffn->up.type, entries[1]);
      booked = job.shared;
      SYNC();
    }
    const u8 *gate = bring(a, &job, &ffn->gate, tile, 1, 0), *up = bring(a, &job, &ffn->up, tile, 1, ffn->gate.tile_bytes);
    if (job.source) SYNC();
    for (int done = 0; done < job.count; done += ROWS) {
      Rows rows = rows_of(a, &job, done, &a->x, a->choices);
      WARPS(item, 2 * UP_WAYS) {
        int is_up = item >= UP_WAYS;
        Tile weights = {is_up ? up : gate, GPU ? entries[is_up] : is_up ? up_book : gate_book};
        multiply(is_up ? ffn->up.type : ffn->gate.type, weights, a->x.width, item % UP_WAYS, UP_WAYS, &rows, runs[item]);
      }
      SYNC();
      WARPS(r, rows.count) {
        float gates[SLOTS(32)], hidden[SLOTS(32)];
        int pair = pair_at(a, &job, done + r);
        total(runs, UP_WAYS, r, gates);
        total(runs + UP_WAYS, UP_WAYS, r, hidden);
        OWN(j, i, 32) hidden[j] *= silu(gates[j]);
        publish(&a->hidden, pair, tile, hidden);
      }
      SYNC();
    }
  }
}

// A task is DOWN_TILES tiles of one expert's output, one for each warp. It cannot start before the planner has ended,
// so it fetches its weights, over the link too, while the first kernel still runs.
KERNEL(experts_down, ExpertArgs) {
  SHARED Sums runs[DOWN_TILES];
  SHARED u32 entries[CODEBOOK_WORDS];
  int all_tiles = a->x.width / 32, parts = CEIL(all_tiles, DOWN_TILES), jobs = latest(int, a->work.count);
  START_NEXT_KERNEL();
  TASKS(task, jobs * parts) {
    Job job = job_at(a, task / parts);
    const Ffn *ffn = a->ffns + job.shared;
    int first = task % parts * DOWN_TILES, tiles = MIN(DOWN_TILES, all_tiles - first);
    const u32 *book = near_codebook(ffn->down.type, entries);
    if (!job.weights) WAIT();  // the first kernel may still be using this scratch space
    const u8 *down = bring(a, &job, &ffn->down, first, tiles, 0);
    SYNC();
    WARPS(tile, tiles) for (int done = 0; done < job.count; done += ROWS) {
      Rows rows = rows_of(a, &job, done, &a->hidden, 1);
      Tile weights = {down + tile * ffn->down.tile_bytes, book};
      if (!job.source) prefetch_range(weights.bytes, ffn->down.tile_bytes);
      multiply(ffn->down.type, weights, 32 * ffn->gate.tiles, 0, 1, &rows, runs[tile]);
      UNROLL for (int r = 0; r < ROWS; r++) if (r < rows.count) {
        OWN(j, i, 32) a->out[(i64)rows.index[r] * a->x.width + 32 * (first + tile) + i] = runs[tile][r][i];
      }
    }
  }
}
