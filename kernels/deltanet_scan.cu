// A long chunk's delta rule on the tensor cores, 16 rows at a time. Constants: see deltanet.h.
//
// Let S be the state before some rows, and faded(i, j) the product of the decays after row j up to row i. Then
//   corrections  U = T (V - faded(i, -1) K S)   where T undoes what the rows' keys recall of each other's corrections
//   outputs      O = faded(i, -1) Q S + A U     where A(i, j) = faded(i, j) q_i k_j, for j up to i
//   next state   S = faded(15, -1) S + K' (faded(15, j) U)
// T and A do not depend on S, so `long_couple` makes them for all rows at once. Only `long_scan` goes in order.
#define BLOCK_THREADS 128
#include "deltanet.h"
#include "tensor.h"

#define PARTS (DIM / 32)
#define PAIRS(m, c) UNROLL for (int m = 0; m < 2; m++) UNROLL for (int c = 0; c < 2; c++)
#define TOKEN(m, c) (8 * (m) + 2 * IN_QUAD + (c))  // which of the 16 rows a lane's sums are for

// T and A as each lane multiplies them, and each row's faded(i, -1) and faded(15, j).
struct Couplings { uint4 undo[WARP], attend[WARP]; float since_start[16], until_end[16]; };

INLINE Couplings *couplings_of(const DeltaNetArgs *a, int first, int head) {
  return (Couplings *)a->couplings + first / 16 * a->heads + head;
}

// The queries or keys of rows QUAD and QUAD + 8. Past the last row, it is repeated.
struct Vectors { uint4 rows[2][PARTS]; };

INLINE Vectors load_vectors(const DeltaNetArgs *a, int first, int rows, int head, int part) {
  Vectors x;
  UNROLL for (int m = 0; m < 2; m++) {
    const uint4 *own = (const uint4 *)mixed_at(a, MIN(first + 8 * m + QUAD, rows - 1), head, part) + IN_QUAD;
    UNROLL for (int p = 0; p < PARTS; p++) x.rows[m][p] = own[4 * p];
  }
  return x;
}

INLINE uint4 as_operand(const float (*matrix)[16]) {
  auto pair = [&](int i, int m) { return pair_of(matrix[i][TOKEN(m, 0)], matrix[i][TOKEN(m, 1)]); };
  return uint4{pair(QUAD, 0), pair(QUAD, 1), pair(QUAD + 8, 0), pair(QUAD + 8, 1)};
}

// A warp takes 16 rows of one head. Rows past the last have no decay and no beta, so they change nothing.
KERNEL(long_couple, DeltaNetArgs) {
  SHARED float all_matrices[THREADS / WARP][3 * 16][16];
  auto overlap = all_matrices[THREAD / WARP], undo = overlap + 16, attend = overlap + 32;
  int rows = a->window->rows, items = CEIL(rows, 16) * a->heads;
  TASKS(task, CEIL(items, THREADS / WARP)) {
    int item = MIN(task * (THREADS / WARP) + THREAD / WARP, items - 1);
    int first = item / a->heads * 16, head = item % a->heads;
    Vectors queries = load_vectors(a, first, rows, head, 0), keys = load_vectors(a, first, rows, head, 1);
    float rates[2] = {1, 0}, recalled[2][2][4] = {{{0}}};
    if (LANE < 16 && first + LANE < rows) make_rates(a, head, first + LANE, rates);
    float logarithm = logf(rates[0]);
    UNROLL for (int step = 1; step < 16; step *= 2) logarithm += __shfl_up_sync(~0u, logarithm, step) * (LANE >= step);
    UNROLL for (int m = 0; m < 2; m++) UNROLL for (int p = 0; p < PARTS; p++) {
      mma_twice(recalled[0][m], keys.rows[0][p], keys.rows[1][p], keys.rows[m][p]);
      mma_twice(recalled[1][m], queries.rows[0][p], queries.rows[1][p], keys.rows[m][p]);
    }
    UNROLL for (int h = 0; h < 2; h++) PAIRS(m, c) {
      int i = QUAD + 8 * h, j = TOKEN(m, c);
      float gap = __shfl_sync(~0u, logarithm, i) - __shfl_sync(~0u, logarithm, j);
      float faded = fast_exponential(MIN(0.0f, gap));
      overlap[i][j] = __shfl_sync(~0u, rates[1], i) * faded * recalled[0][m][2 * h + c];
      attend[i][j] = j <= i ? faded * recalled[1][m][2 * h + c] : 0.0f;
    }
    SYNC_WARP();
    float column[16], at_end = __shfl_sync(~0u, logarithm, 15);
    Couplings *out = couplings_of(a, first, head);
    if (LANE < 16) {
      UNROLL for (int i = 0; i < 16; i++) {
        column[i] = i == LANE ? rates[1] : 0.0f;
        UNROLL for (int j = 0; j < i; j++) column[i] = fmaf(-overlap[i][j], column[j], column[i]);
        undo[i][LANE] = column[i];
      }
      out->since_start[LANE] = fast_exponential(logarithm), out->until_end[LANE] = fast_exponential(at_end - logarithm);
    }
    SYNC_WARP();
    out->undo[LANE] = as_operand(undo), out->attend[LANE] = as_operand(attend);
  }
}

// What a warp needs of 16 rows. Like its sums, `values` are [m][c + 2h], for column QUAD + 8h.
struct Rows {
  Vectors queries, keys;
  uint4 undo, attend;
  u16 values[2][4];
  float since_start[2][2], until_end[2][2], fade;
};

INLINE Rows load_rows(const DeltaNetArgs *a, int first, int rows, int head, int column) {
  const Couplings *own = couplings_of(a, first, head);
  Rows x = {load_vectors(a, first, rows, head, 0), load_vectors(a, first, rows, head, 1)};
  x.undo = own->undo[LANE], x.attend = own->attend[LANE];
  PAIRS(m, c) {
    const u16 *values = mixed_at(a, MIN(first + TOKEN(m, c), rows - 1), head, 2) + column + QUAD;
    x.values[m][c] = values[0], x.values[m][c + 2] = values[8];
    x.since_start[m][c] = own->since_start[TOKEN(m, c)], x.until_end[m][c] = own->until_end[TOKEN(m, c)];
  }
  x.fade = own->since_start[15];
  return x;
}

INLINE uint4 in_halves(const float (*sums)[4]) {
  auto pair = [&](int m, int h) { return pair_of(sums[m][2 * h], sums[m][2 * h + 1]); };
  return uint4{pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
}

// Adds x times a matrix of `Couplings`.
INLINE void couple(float (*sums)[4], uint4 x, uint4 matrix) {
  mma(sums[0], x.x, x.y, x.z, x.w, matrix.x, matrix.y), mma(sums[1], x.x, x.y, x.z, x.w, matrix.z, matrix.w);
}

// A warp keeps 16 columns of one head's state as its sums, of which [4p + n] are for key 32p + 8 IN_QUAD + 2n and
// the next.
KERNEL(long_scan, DeltaNetArgs) {
  const Text *text = a->window->text;
  int rows = a->window->rows;
  TASKS(task, CEIL(a->heads * DIM / 16, THREADS / WARP)) {
    int item = task * (THREADS / WARP) + THREAD / WARP, head = item / (DIM / 16), column = item % (DIM / 16) * 16;
    if (head >= a->heads) continue;
    ROLLED for (int four = column; four < column + 16; four += COLUMNS) {  // takes the last window's drafts in
      Columns4 held;
      load_state(a, text, head, four, held), store_state(a, text, head, four, held);
    }
    SYNC_WARP();
    float state[4 * PARTS][4], *stored = a->state[text->slot] + (head * DIM + column + QUAD) * DIM + 8 * IN_QUAD;
#define STATE(n, i) UNROLL for (int n = 0; n < 4 * PARTS; n++) UNROLL for (int i = 0; i < 4; i++)
#define STORED(n, i) stored[(i) / 2 * 8 * DIM + (n) / 4 * 32 + (n) % 4 * 2 + (i) % 2]
    STATE(n, i) state[n][i] = STORED(n, i);
    Rows x = load_rows(a, 0, rows, head, column);
    ROLLED for (int first = 0; first < rows; first += 16) {
      int later = MIN(first + 64 + LANE / 2, rows - 1), part = THREAD / WARP;
      if (part < 3) prefetch_line(mixed_at(a, later, head, part) + LANE % 2 * DIM / 2);
      else prefetch_line((const u8 *)couplings_of(a, later, head) + LANE % 9 * 128);
      float missing[2][4] = {{0}}, outputs[2][4] = {{0}}, corrections[2][4] = {{0}};
      u32 keys[4 * PARTS][2];
      UNROLL for (int p = 0; p < PARTS; p++) {
        uint4 low = in_halves(state + 4 * p), high = in_halves(state + 4 * p + 2);
        uint4 top = {low.x, low.z, high.x, high.z}, bottom = {low.y, low.w, high.y, high.w};
        UNROLL for (int m = 0; m < 2; m++) {
          uint4 key = x.keys.rows[m][p];
          mma_twice(missing[m], top, bottom, key), mma_twice(outputs[m], top, bottom, x.queries.rows[m][p]);
          keys[4 * p][m] = transposed(key.x), keys[4 * p + 1][m] = transposed(key.y);
          keys[4 * p + 2][m] = transposed(key.z), keys[4 * p + 3][m] = transposed(key.w);
        }
      }
      Rows now = x;
      x = load_rows(a, MIN(first + 16, (rows - 1) & -16), rows, head, column);
      PAIRS(m, h) UNROLL for (int c = 0, i = 2 * h; c < 2; c++, i++) {
        missing[m][i] = from_half(now.values[m][i]) - now.since_start[m][c] * missing[m][i];
        outputs[m][i] *= now.since_start[m][c];
      }
      couple(corrections, in_halves(missing), now.undo);
      couple(outputs, in_halves(corrections), now.attend);
      PAIRS(m, c) UNROLL for (int h = 0; h < 2; h++) {
        u32 row = first + TOKEN(m, c);
        if (row < rows) a->outputs[(row * a->heads + head) * DIM + column + QUAD + 8 * h] = outputs[m][2 * h + c];
        corrections[m][2 * h + c] *= now.until_end[m][c];
      }
      uint4 added = in_halves(corrections);
      STATE(n, i) state[n][i] *= now.fade;
      UNROLL for (int n = 0; n < 4 * PARTS; n++)
        mma(state[n], added.x, added.y, added.z, added.w, keys[n][0], keys[n][1]);
    }
    STATE(n, i) STORED(n, i) = state[n][i];
  }
}
