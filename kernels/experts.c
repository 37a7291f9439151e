// Experts on a CPU: the pool's, and without a GPU, the cache's too.
#include "experts.h"

#define COLD_BYTES 6144  // of a tile that no earlier one has read ahead into
#define DOWN_TILES 2
#define DOWN_PARTS CEIL(HIDDEN / 32, DOWN_TILES)

// Where a task reads some tiles of an expert. One that is being admitted is first copied to its slot.
static const u8 *tiles_of(const ExpertArgs *a, const Job *job, const Matrix *matrix, int first, int tiles) {
  const u8 *place = tile_of(matrix, job->weights ? job->weights : job->source, first);
  if (job->weights && job->source)
    bring(a, place, (u64)tile_of(matrix, job->source, first), tiles * matrix->tile_bytes, job->swaps);
  return place;
}

// The job's pairs from `done` on. A pair is its row of `hidden`, and pair / choices its row of x.
static Rows rows_of(const ExpertArgs *a, const Job *job, int done, const Activations *x, int per_row) {
  Rows rows = {x, MIN(ROWS, job->count - done)};
  for (int r = 0; r < rows.count; r++) rows.index[r] = a->work.pairs[job->first + done + r] / per_row;
  return rows;
}

// The runs are added as they come, in the order of `total`. All of them at once would not fit the L1 cache.
static void multiply_up(int type, Tile tile, const Rows *rows, Sums sums) {
  SHARED Sums run;
  for (int way = 0; way < UP_WAYS; way++) {
    multiply(type, tile, HIDDEN, way, UP_WAYS, rows, way ? run : sums);
    if (way) for (int r = 0; r < rows->count; r++) for (int i = 0; i < 32; i++) sums[r][i] += run[r][i];
  }
}

// The tiles with which this thread will begin experts_down. It fetches them when it has time.
static void want_down(const ExpertArgs *a, Team *team) {
  int tasks = *a->work.count * DOWN_PARTS, first = first_task(team, team->own, tasks);
  if (first == tasks) return;
  const Job *job = a->work.jobs + first / DOWN_PARTS;
  const Matrix *down = &a->ffns[job->shared].down;
  int tile = first % DOWN_PARTS * DOWN_TILES, tiles = MIN(tasks / team->size * DOWN_TILES, down->tiles - tile);
  team->wants = tile_of(down, job->source ? job->source : job->weights, tile);
  team->wants_end = team->wants + tiles * down->tile_bytes;
}

// A task is 32 of one expert's hidden units.
KERNEL(experts_up, ExpertArgs) {
  SHARED Sums gates, hidden;
  int tiles = a->hidden.width / 32, next = -1;
  want_down(a, team);
  TASKS(task, *a->work.count * tiles) {
    const Job *job = a->work.jobs + task / tiles;
    const Matrix *matrices = &a->ffns[job->shared].gate;
    int tile = task % tiles;
    if (tile >= matrices->tiles) continue;
    Tile weights[2] = {{tiles_of(a, job, matrices, tile, 1)}, {tiles_of(a, job, matrices + 1, tile, 1)}};
    BOTH(i) {
      if (task != next) for (int at = 0; at < COLD_BYTES; at += 64) __builtin_prefetch(weights[i].bytes + at, 0, 2);
      if (codebook_entries(matrices[i].type) && team->wants < team->wants_end)
        weights[i].later = team->wants - weights[i].bytes, team->wants += matrices[i].tile_bytes;
    }
    next = task + 1;
    for (int done = 0; done < job->count; done += ROWS) {
      Rows rows = rows_of(a, job, done, &a->x, a->choices);
      multiply_up(matrices[0].type, weights[0], &rows, gates);
      multiply_up(matrices[1].type, weights[1], &rows, hidden);
      for (int r = 0; r < rows.count; r++) for (int i = 0; i < 32; i++) hidden[r][i] *= silu(gates[r][i]);
      for (int r = 0; r < rows.count; r++) publish(&a->hidden, a->work.pairs[job->first + done + r], tile, hidden[r]);
    }
  }
}

// A task is DOWN_TILES tiles of one expert's output.
KERNEL(experts_down, ExpertArgs) {
  SHARED Sums sums;
  TASKS(task, *a->work.count * DOWN_PARTS) {
    const Job *job = a->work.jobs + task / DOWN_PARTS;
    const Ffn *ffn = a->ffns + job->shared;
    int first = task % DOWN_PARTS * DOWN_TILES, tiles = MIN(DOWN_TILES, HIDDEN / 32 - first);
    const u8 *down = tiles_of(a, job, &ffn->down, first, tiles);
    for (int done = 0; done < job->count; done += ROWS) for (int tile = 0; tile < tiles; tile++) {
      Rows rows = rows_of(a, job, done, &a->hidden, 1);
      multiply(ffn->down.type, (Tile){down + tile * ffn->down.tile_bytes}, 32 * ffn->gate.tiles, 0, 1, &rows, sums);
      for (int r = 0; r < rows.count; r++)
        memcpy(a->out + (i64)rows.index[r] * HIDDEN + 32 * (first + tile), sums[r], sizeof sums[r]);
    }
  }
}
