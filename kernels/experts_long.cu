// A long chunk's experts on the tensor cores, straight from their packed weights. A job has up to 64 rows.
// Constants: TYPES.
#define BLOCK_THREADS 128
#define BLOCKS_PER_SM 3
#include "halves.h"

#define GROUP_STRIDE 5  // 32 halves are four uint4, and a fifth keeps a warp's reads in different banks

// 128 columns of the job's rows, in four groups. A V100 reads down a column, so its rows are of odd length.
typedef uint4 Stage[JOB_ROWS][4 * GROUP_STRIDE - (ARCH < 750)];
struct Inputs { const u16 *halves; int width, columns, count; const int *rows; Stage *stages; };

INLINE void start_stage(const Inputs &x, int step) {
  int piece = THREAD % 16, column = 128 * step + 8 * piece;
  UNROLL for (int r = THREAD / 16; r < JOB_ROWS; r += THREADS / 16) if (r < x.count) {
    uint4 *to = &x.stages[step % 2][r][piece / 4 * GROUP_STRIDE + piece % 4];
    if (column < x.columns) start_copy(to, x.halves + (i64)x.rows[r] * x.width + column, false);
    else *to = uint4{0, 0, 0, 0};
  }
}

// Two sets of 16 rows of weights, each somewhere in a tile, times the job's rows.
struct Sets { const u8 *tiles[2]; int rows[2]; };
typedef float Sums[2][JOB_ROWS / 8][4];

#ifdef HAS_MMA
// A lane unpacks one group of four rows.
INLINE Halves unpacked(int type, const Sets &w, int k, u32 first, u32 last, const u32 *codebook) {
  return Halves(type, w.tiles[k / 2], w.rows[k / 2] + k % 2 * 8 + QUAD, MIN(first + IN_QUAD, last), codebook);
}

INLINE void add_products(int type, const Halves *weights, const Stage &stage, int count, Sums sums) {
  FOUR(i) {
    uint4 octets[4];
    FOUR(k) octets[k] = weights[k].octet(type, i);
    UNROLL for (int n = 0; n < JOB_ROWS / 8; n += 2) if (n == 0 || 8 * n < count) BOTH(m) {
      uint4 b = stage[8 * (n + m) + QUAD][IN_QUAD * GROUP_STRIDE + i];
      BOTH(set) mma_twice(sums[set][n + m], octets[2 * set], octets[2 * set + 1], b);
    }
  }
}

INLINE void hand_out(Sums) {}
#else
// On a V100 a lane unpacks four groups of one row, and the sums stay as its tensor cores hold them until the end.
INLINE Halves unpacked(int type, const Sets &w, int k, u32 first, u32 last, const u32 *codebook) {
  int row = (LANE < 16 ? w.rows[0] : w.rows[1]) + LANE % 16;
  return Halves(type, LANE < 16 ? w.tiles[0] : w.tiles[1], row, MIN(first + k, last), codebook);
}

INLINE void add_products(int type, const Halves *weights, const Stage &stage, int count, Sums sums) {
  FOUR(k) FOUR(i) {
    uint4 octet = weights[k].octet(type, i);
    UNROLL for (int n = 0; n < JOB_ROWS / 8; n += 2) if (n == 0 || 8 * n < count) BOTH(m) {
      uint4 b = stage[8 * (n + m) + LANE % 4 + LANE / 16 * 4][k * GROUP_STRIDE + i];
      mma_volta(sums[0][n + m], sums[1][n + m], octet.x, octet.y, b.x, b.y);
      mma_volta(sums[0][n + m], sums[1][n + m], octet.z, octet.w, b.z, b.w);
    }
  }
}

// Gives each sum to the lane that has it on other cards.
INLINE void hand_out(Sums sums) {
  EIGHT(n) {
    float held[2][4];
    BOTH(set) FOUR(i) held[set][i] = sums[set][n][i];
    BOTH(set) FOUR(i) FOUR(k) {
      int row = 16 * set + QUAD + i / 2 * 8, column = 2 * IN_QUAD + i % 2;
      float sum = __shfl_sync(~0u, held[k / 2][k % 2 * 2 + i % 2], (row & ~2) + (column & 2));
      if (2 * k == (row & 2) + (column & 4)) sums[set][n][i] = sum;
    }
  }
}
#endif

INLINE void multiply_as(int type, const Sets &w, const Inputs &x, Sums sums, u32 *entries) {
  const int step_bytes = 32 * 128 * block_bytes(type) / block_values(type), steps = CEIL(x.columns, 128);
  auto prefetch = [&](int step) {
    if (step < steps) BOTH(set) LANES(line, CEIL(step_bytes, 128))
      prefetch_line(w.tiles[set] + step * step_bytes + 128 * line);
  };
  FOUR(step) prefetch(step);
  start_stage(x, 0);
  copy_codebook(type, entries);
  SYNC();
  UNROLL_NONE for (int step = 0; step < steps; step++) {
    prefetch(step + 4);
    Halves weights[4];  // past the last group, the inputs are zero
    FOUR(k) weights[k] = unpacked(type, w, k, 4 * step, x.columns / 32 - 1, codebook_at(type, entries));
    finish_copies();
    SYNC();
    if (step + 1 < steps) start_stage(x, step + 1);
    add_products(type, weights, x.stages[step % 2], x.count, sums);
  }
}

INLINE void multiply(int type, const Sets &w, const Inputs &x, Sums sums, u32 *entries) {
  BOTH(set) EIGHT(n) FOUR(i) sums[set][n][i] = 0;
  SYNC();
#define TYPE(name) case name: multiply_as(name, w, x, sums, entries); break;
  switch (type) { TYPES }
  hand_out(sums);
}

// Each output that a lane holds: row `r` of the job, and `unit` of a set's 16.
#define OUTPUTS(n, i, r, unit, count) \
  EIGHT(n) FOUR(i) if (int r = 8 * n + 2 * IN_QUAD + i % 2, unit = QUAD + i / 2 * 8; r < count)

// A task is 64 hidden units of one job. A gate and an up of different formats take a pass each.
KERNEL(long_experts_up, ExpertArgs) {
  SHARED Stage stages[2];
  SHARED u32 entries[NEAR_ENTRIES];
  SHARED int pairs[JOB_ROWS], rows[JOB_ROWS];
  int parts = CEIL(a->hidden.width, 64), first_job = a->work.count[0], jobs = a->work.count[1] - first_job;
  TASKS(task, jobs * parts) {
    Job job = a->work.jobs[first_job + task / parts];
    const Ffn *ffn = a->ffns + job.shared;
    int first = task % parts * 64 + THREAD / WARP * 16, tile = MIN(first / 32, ffn->gate.tiles - 1);
    int passes = ffn->gate.type == ffn->up.type ? 1 : 2;
    EACH(r, job.count) pairs[r] = a->work.pairs[job.first + r], rows[r] = pairs[r] / a->choices;
    UNROLL_NONE for (int pass = 0; pass < passes; pass++) {
      const Matrix *one = pass ? &ffn->up : &ffn->gate, *other = passes == 1 ? &ffn->up : one;
      Sets weights = {{tile_of(one, job.weights, tile), tile_of(other, job.weights, tile)}, {first % 32, first % 32}};
      Sums sums;
      multiply(one->type, weights, Inputs{a->x.halves, a->x.width, a->x.width, job.count, rows, stages}, sums, entries);
      if (first < 32 * ffn->gate.tiles) OUTPUTS(n, i, r, unit, job.count) {
        u16 *out = a->hidden.halves + (i64)pairs[r] * a->hidden.width + first + unit;
        float gate = pass ? from_half(*out) : fast_silu(sums[0][n][i]);
        *out = to_finite_half(pass + 1 == passes ? gate * sums[1][n][i] : gate);
      }
    }
  }
}

// A task is 128 outputs of one job.
KERNEL(long_experts_down, ExpertArgs) {
  SHARED Stage stages[2];
  SHARED u32 entries[NEAR_ENTRIES];
  SHARED int pairs[JOB_ROWS];
  int parts = CEIL(a->x.width, 128), first_job = a->work.count[0], jobs = a->work.count[1] - first_job;
  TASKS(task, jobs * parts) {
    Job job = a->work.jobs[first_job + task / parts];
    const Ffn *ffn = a->ffns + job.shared;
    int tile = task % parts * 4 + THREAD / WARP;
    EACH(r, job.count) pairs[r] = a->work.pairs[job.first + r];
    const u8 *bytes = tile_of(&ffn->down, job.weights, MIN(tile, ffn->down.tiles - 1));
    Inputs hidden = {a->hidden.halves, a->hidden.width, 32 * ffn->gate.tiles, job.count, pairs, stages};
    Sums sums;
    multiply(ffn->down.type, Sets{{bytes, bytes}, {0, 16}}, hidden, sums, entries);
    if (tile < ffn->down.tiles) OUTPUTS(n, i, r, unit, job.count) {
      BOTH(set) a->out[(i64)pairs[r] * a->x.width + 32 * tile + 16 * set + unit] = sums[set][n][i];
    }
  }
}
