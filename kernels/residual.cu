// Adds a branch's output to the residual streams, and normalises them for the next branch.
// The output comes as TERMS weighted terms: a layer's experts, or the parts of a split product.
// Constants: WIDTH, TERMS, LONG (whether there are rows enough to want many small blocks).
#define BLOCK_THREADS (LONG ? 320 : 640)
#define BLOCKS_PER_SM (LONG ? 2 : 1)
#include "activations.h"
#include "courier.h"

// A thread takes some neighbouring values at once. The pool may have written those that it reads.
#if GPU
#define PIECE 4
struct __align__(16) Piece { float values[PIECE]; };
INLINE Piece piece_at(const float *at) {
  float4 x = LONG ? *(const float4 *)at : __ldcv((const float4 *)at);
  return Piece{{x.x, x.y, x.z, x.w}};
}
#else
#define PIECE 32
typedef struct { float values[PIECE]; } Piece;
#define piece_at(at) (*(const Piece *)(at))
#endif

#define ROUNDS CEIL(WIDTH, PIECE * THREADS)
#define MY_PIECES(round, at)                                                                          \
  UNROLL_SOME for (int round = 0, at = PIECE * THREAD; round < ROUNDS; round++, at += PIECE * THREADS) \
    if (WIDTH % (PIECE * THREADS) == 0 || at < WIDTH)
#define IN_PIECE(j) UNROLL for (int j = 0; j < PIECE; j++)

// Stores one stream in the forms that `out` has room for. Only int8 blocks need a warp to own each 32 values.
INLINE void publish_pieces(const Activations *out, int task, const Piece *x) {
  SHARED float whole[WIDTH];
#if GPU
  if (!out->blocks) {
    MY_PIECES(round, at) {
      struct __align__(8) Halves { u16 values[PIECE]; } halves;
      IN_PIECE(j) halves.values[j] = to_finite_half(x[round].values[j]);
      if (out->values) *(Piece *)(out->values + (i64)task * WIDTH + at) = x[round];
      if (out->halves) *(Halves *)(out->halves + (i64)task * WIDTH + at) = halves;
    }
    return;
  }
#endif
  MY_PIECES(round, at) *(Piece *)(whole + at) = x[round];
  SYNC();
  WARPS(group, WIDTH / 32) publish(out, 0, task * (WIDTH / 32) + group, whole + 32 * group + LANE);
}

// A task is one stream of one row. After experts, all but their outputs is known before it waits: see experts_up.cu.
KERNEL(add_and_norm, ResidualArgs) {
  Courier *courier = LONG ? 0 : a->courier;
  TASKS(task, a->window->rows * a->streams) {
    const Piece zeros = {{0}};
    const float *terms[TERMS + 1];
    int row = (u32)task / a->streams, first = (a->by_stream ? task : row) * TERMS;
    float weights[TERMS + 1], squares[PIECE] = {0};
    Piece x[ROUNDS], scales[ROUNDS];
    MY_PIECES(round, at) scales[round] = a->norm ? *(const Piece *)(a->norm + (task - row * a->streams) * WIDTH + at) : zeros;
    if (!courier) WAIT();
    float gain = a->gains ? latest(float, a->gains + task) : a->gain;
    MY_PIECES(round, at) x[round] = a->before ? piece_at(a->before + (i64)task * WIDTH + at) : zeros;
    UNROLL for (int t = 0; t < TERMS; t++) weights[t] = 1.0f, terms[t] = a->terms + (i64)(first + t) * WIDTH;
    if (a->weights) UNROLL for (int t = 0; t < TERMS; t++) weights[t] = latest(float, a->weights + first + t);
    if (courier) {
      UNROLL for (int t = 0; t < TERMS; t++)
        if (latest(u8, a->from_pool + first + t)) terms[t] = a->pool_terms + (i64)(first + t) * WIDTH;
      Visit *visit = courier->visits + latest(i64, &courier->visited) - 1;
      i64 awaited = latest(i64, &courier->awaited);
      WAIT();
      if (task + THREAD == 0) visit->computed = clock_ns();
      await_pool(courier, awaited);
      if (task + THREAD == 0) visit->served = clock_ns();
    }
    MY_PIECES(round, at) {
      Piece y = zeros;
      UNROLL for (int t = 0; t < TERMS; t++) {
        Piece term = piece_at(terms[t] + at);
        IN_PIECE(j) y.values[j] = fmaf(weights[t], term.values[j], y.values[j]);
      }
      IN_PIECE(j) x[round].values[j] = fmaf(gain, y.values[j], x[round].values[j]);
      IN_PIECE(j) squares[j] = fmaf(x[round].values[j], x[round].values[j], squares[j]);
    }
    MY_PIECES(round, at) *(Piece *)(a->after + (i64)task * WIDTH + at) = x[round];
    // In one order for any TERMS, so that a stage may end anywhere.
    UNROLL for (int half = PIECE / 2; half; half /= 2) for (int j = 0; j < half; j++) squares[j] += squares[j + half];
    float inverse = inverse_rms(block_sum(squares[0]), WIDTH, a->eps);
    MY_PIECES(round, at) IN_PIECE(j) x[round].values[j] *= inverse * scales[round].values[j];
    publish_pieces(&a->normed, task, x);
  }
}
