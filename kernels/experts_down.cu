// The experts' outputs, on a GPU. Blocks are small, so that each multiprocessor gets a fair mix of the jobs.
#define BLOCK_THREADS 128
#define BLOCKS_PER_SM 5
#include "experts_gpu.h"

#define TILES (THREADS / WARP)
#define PARTS CEIL(HIDDEN / 32, TILES)
#define MIXED 16  // so many neighbouring tasks are of different jobs

// A task is a tile of one expert's output for each warp. The planner has ended before this kernel starts, so it
// fetches its weights, over the link too, while the first kernel still runs.
KERNEL(experts_down, ExpertArgs) {
  SHARED Sums runs[TILES];
  SHARED u32 entries[2][NEAR_ENTRIES];
  SHARED Int8Block staged[ROWS * WIDTH / 32];
  Activations hidden = {a->hidden.values, staged, 0, WIDTH};
  int warp = THREAD / WARP, jobs = latest(int, a->work.count);
  ROLLED for (int i = 0; i < 2; i++) load_codebook(a->ffns[i].down.type, entries[i]);
  ROLLED for (int task = BLOCK;; task += BLOCKS) {
    int batch = task / (MIXED * PARTS) * MIXED, index = batch + task % MIXED;
    Job job = job_at(a, index);
    if (batch >= jobs) break;
    if (index >= jobs) continue;
    const Ffn *ffn = a->ffns + job.shared;
    int first = task / MIXED % PARTS * TILES, tiles = MIN(TILES, HIDDEN / 32 - first);
    u64 offset = ffn->down.address + first * ffn->down.tile_bytes;
    const u8 *place = place_of(a, job, offset, 0);
    if (job.source) {
      if (!job.weights) WAIT();  // the first kernel may still be using this scratch space
      bring(a, place, job.source + offset, tiles * ffn->down.tile_bytes, job.swaps);
      SYNC();
    }
    Tile weights = {place + warp * ffn->down.tile_bytes, entries[job.shared]};
    ROLLED for (int done = 0; done < job.count; done += ROWS) {
      Rows rows = consecutive_rows(&hidden, job.first + done, job.count - done);
      int pair = latest(int, a->work.pairs + job.first + MIN(done + LANE, job.count - 1));  // lane r has row r's
      multiply(ffn->down.type, weights, warp < tiles ? 32 * ffn->gate.tiles : 0, 0, 1, &rows, runs[warp], [&] {
        WAIT();
        start_staging<WIDTH>(staged, a->hidden.blocks, rows.count, [&](int r) { return job.first + done + r; });
        finish_copies();
        SYNC();
      });
      EACH_ROW(r, rows.count) {
        float *out = a->out + __shfl_sync(~0u, pair, r) * HIDDEN + 32 * (first + warp);
        if (warp < tiles) out[LANE] = runs[warp][r][LANE];
      }
      SYNC();
    }
  }
}
