// Experts: down(silu(gate x) * up x), for a list of jobs. The GPU and the CPU pool both run this file.
// Constants: ROWS, TYPES.
#define BLOCK_THREADS 320
#define BLOCKS_PER_SM 2
#include "dot.h"

#define UP_WAYS 5
#define DOWN_WAYS 5
#define DOWN_TILES (ROWS == 1 ? 4 : 2)

// Where a task may read its tiles. It copies those of a missed expert itself, into the expert's new slot or its own
// scratch space: so the link starts at once, and hits are computed meanwhile.
INLINE const u8 *bring(const ExpertArgs *a, const Job *job, const Matrix *matrix, int tile, int tiles, int scratch_offset) {
  if (!job->source) return tile_of(matrix, job->weights, tile);
  const u8 *stored = tile_of(matrix, job->source, tile);
  if (!GPU && !job->weights) return stored;
  u8 *place = job->weights ? (u8 *)tile_of(matrix, job->weights, tile) : a->scratch + (i64)BLOCK * a->scratch_bytes + scratch_offset;
  block_copy(place, stored, tiles * matrix->tile_bytes);
  return place;
}

// The job's pairs from `done` on. A pair is its row of `hidden`, and pair / choices its row of x.
INLINE Rows rows_of(const ExpertArgs *a, const Job *job, int done, const Activations *x, int pairs_a_row) {
  Rows rows;
  rows.x = x, rows.count = MIN(ROWS, job->count - done);
  UNROLL for (int r = 0; r < ROWS; r++) rows.index[r] = r == 0 || r < rows.count ? a->work.pairs[job->first + done + r] / pairs_a_row : 0;
  return rows;
}

// A task is 32 of one expert's hidden units.
KERNEL(experts_up, ExpertArgs) {
  SHARED Sums runs[2 * UP_WAYS];
  int tiles = a->hidden.width / 32;
  WAIT();
  int jobs = *a->work.count;
  TASKS(task, jobs * tiles) {
    Job job = a->work.jobs[task / tiles];
    const Ffn *ffn = a->ffns + job.shared;
    int tile = task % tiles;
    if (tile >= ffn->gate.tiles) continue;
    const u8 *gate = bring(a, &job, &ffn->gate, tile, 1, 0), *up = bring(a, &job, &ffn->up, tile, 1, ffn->gate.tile_bytes);
    if (job.source) SYNC();
    else {
      int part = ffn->down.tiles * ffn->down.tile_bytes / ffn->gate.tiles;
      PREFETCH(gate, ffn->gate.tile_bytes);
      PREFETCH(up, ffn->up.tile_bytes);
      PREFETCH(tile_of(&ffn->down, job.weights, 0) + tile * part, part);
    }
    for (int done = 0; done < job.count; done += ROWS) {
      Rows rows = rows_of(a, &job, done, &a->x, a->choices);
      WARPS(item, 2 * UP_WAYS) {
        int is_up = item >= UP_WAYS;
        multiply(is_up ? ffn->up.type : ffn->gate.type, is_up ? up : gate, a->x.width, item % UP_WAYS, UP_WAYS, &rows, runs[item]);
      }
      SYNC();
      WARPS(r, rows.count) {
        float gates[SLOTS(32)], hidden[SLOTS(32)];
        total(runs, UP_WAYS, r, gates);
        total(runs + UP_WAYS, UP_WAYS, r, hidden);
        OWN(j, i, 32) hidden[j] *= silu(gates[j]);
        publish(&a->hidden, a->work.pairs[job.first + done + r], tile, hidden);
      }
      SYNC();
    }
  }
}

// A task is DOWN_TILES tiles of one expert's output.
KERNEL(experts_down, ExpertArgs) {
  SHARED Sums runs[DOWN_TILES * DOWN_WAYS];
  int all_tiles = a->x.width / 32, parts = CEIL(all_tiles, DOWN_TILES);
  WAIT();
  int jobs = *a->work.count;
  TASKS(task, jobs * parts) {
    Job job = a->work.jobs[task / parts];
    const Ffn *ffn = a->ffns + job.shared;
    int first = task % parts * DOWN_TILES, tiles = MIN(DOWN_TILES, all_tiles - first);
    const u8 *down = bring(a, &job, &ffn->down, first, tiles, 0);
    if (job.source) SYNC();
    for (int done = 0; done < job.count; done += ROWS) {
      Rows rows = rows_of(a, &job, done, &a->hidden, 1);
      WARPS(item, tiles * DOWN_WAYS) {
        const u8 *tile = down + item / DOWN_WAYS * ffn->down.tile_bytes;
        multiply(ffn->down.type, tile, 32 * ffn->gate.tiles, item % DOWN_WAYS, DOWN_WAYS, &rows, runs[item]);
      }
      SYNC();
      WARPS(item, rows.count * tiles) {
        int r = item / tiles, tile = item % tiles;
        float sums[SLOTS(32)], *out = a->out + (i64)a->work.pairs[job.first + done + r] * a->x.width + 32 * (first + tile);
        total(runs + tile * DOWN_WAYS, DOWN_WAYS, r, sums);
        OWN(j, i, 32) out[i] = sums[j];
      }
      SYNC();
    }
  }
}
