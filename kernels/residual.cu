// Adds a branch's output to the residual streams, and normalises them for the next branch.
// The output comes as TERMS weighted terms: a layer's experts, or the parts of a split product.
// Constants: WIDTH, TERMS, AFTER_EXPERTS (of a window, so the pool may have computed some), TOGETHER (the streams of a
// task), LONG (whether there are rows enough to want small blocks).
#define BLOCK_THREADS (LONG ? 320 : 640)
#define BLOCKS_PER_SM (LONG ? 2 : 1)
#include "activations.h"
#include "courier.h"

// A thread takes some neighbouring values at once. What the host has written, it reads past all the caches.
#if GPU
#define PIECE 4
struct __align__(16) Piece { float values[PIECE]; };
INLINE Piece piece_at(const float *at, bool from_host) {
  float4 x = from_host ? __ldcv((const float4 *)at) : latest(float4, at);
  return Piece{{x.x, x.y, x.z, x.w}};
}
#else
#define PIECE 32
typedef struct { float values[PIECE]; } Piece;
#define piece_at(at, from_host) (*(const Piece *)(at))
#endif

#define ROUNDS CEIL(WIDTH, PIECE * THREADS)
#define MY_PIECES(round, at)                                                                          \
  UNROLL_SOME for (int round = 0, at = PIECE * THREAD; round < ROUNDS; round++, at += PIECE * THREADS) \
    if (WIDTH % (PIECE * THREADS) == 0 || at < WIDTH)
#define STREAMS(s) UNROLL for (int s = 0; s < TOGETHER; s++)
#define IN_PIECE(j) UNROLL for (int j = 0; j < PIECE; j++)

// Stores one stream in the forms that `out` has room for. Only int8 blocks need a warp to own each 32 values.
INLINE void publish_pieces(const Activations *out, int task, const Piece *x) {
  SHARED float whole[WIDTH];
#if GPU
  if (TOGETHER > 1 || !out->blocks) {
    MY_PIECES(round, at) {
      struct __align__(8) Halves { u16 values[PIECE]; } halves;
      IN_PIECE(j) halves.values[j] = to_finite_half(x[round].values[j]);
      if (out->values) *(Piece *)(out->values + (i64)task * WIDTH + at) = x[round];
      if (out->halves) *(Halves *)(out->halves + (i64)task * WIDTH + at) = halves;
    }
    return;
  }
#endif
  SYNC();
  MY_PIECES(round, at) *(Piece *)(whole + at) = x[round];
  SYNC();
  WARPS(group, WIDTH / 32) publish(out, 0, task * (WIDTH / 32) + group, whole + 32 * group + LANE);
}

// Each stream's sum over the block. Four share their shuffles, and add in the same order as one.
INLINE void add_up(float *x) {
#if GPU && TOGETHER == 4
  SHARED float of_warps[WARP][TOGETHER];
  warp_sum4(x);
  if (LANE == 0) STREAMS(s) of_warps[THREAD / WARP][s] = x[s];
  SYNC();
  STREAMS(s) x[s] = LANE < THREADS / WARP ? of_warps[LANE][s] : 0.0f;
  warp_sum4(x);
#else
  STREAMS(s) x[s] = block_sum(x[s]);
#endif
}

// A task is some streams of one row. After experts, all but their outputs is known before it waits: see experts_up.cu.
KERNEL(add_and_norm, ResidualArgs) {
  TASKS(task, a->window->rows * a->streams / TOGETHER) {
    const Piece zeros = {{0}};
    int own = task * TOGETHER, row = (u32)own / a->streams, first = (a->by_stream ? own : row) * TERMS;
    float weights[TERMS + 1], gains[TOGETHER], sums[TOGETHER], squares[TOGETHER][PIECE] = {{0}};
    Piece x[TOGETHER][ROUNDS], scales[TOGETHER][ROUNDS];
    u64 from_pool = 0;
    STREAMS(s) {
      gains[s] = a->gain;
      MY_PIECES(round, at) x[s][round] = scales[s][round] = zeros;
    }
    UNROLL for (int t = 0; t < TERMS; t++) weights[t] = 1.0f;
    if (a->norm) STREAMS(s) MY_PIECES(round, at)
      scales[s][round] = *(const Piece *)(a->norm + (own + s - row * a->streams) * WIDTH + at);
    if (!AFTER_EXPERTS) WAIT();
    if (a->gains) STREAMS(s) gains[s] = latest(float, a->gains + own + s);
    if (a->before) STREAMS(s) MY_PIECES(round, at) x[s][round] = piece_at(a->before + (i64)(own + s) * WIDTH + at, 0);
    if ((LONG && a->weights) || AFTER_EXPERTS)
      UNROLL for (int t = 0; t < TERMS; t++) weights[t] = latest(float, a->weights + first + t);
    if (AFTER_EXPERTS) {
      UNROLL for (int t = 0; t < TERMS; t++) from_pool |= (u64)latest(u8, a->from_pool + first + t) << t;
      Visit *visit = a->courier->visits + latest(i64, &a->courier->visited) - 1;
      i64 awaited = latest(i64, &a->courier->awaited);
      WAIT();
      if (task + THREAD == 0) visit->computed = clock_ns();
      await_pool(a->courier, awaited);
      if (task + THREAD == 0) visit->served = clock_ns();
    }
    MY_PIECES(round, at) {
      Piece y = zeros, terms[TERMS + 1];
      UNROLL for (int t = 0; t < TERMS; t++) {
        i64 place = (i64)(first + t) * WIDTH + at;
        terms[t] = from_pool >> t & 1 ? piece_at(a->pool_terms + place, 1) : piece_at(a->terms + place, 0);
      }
      UNROLL for (int t = 0; t < TERMS; t++)
        IN_PIECE(j) y.values[j] = fmaf(weights[t], terms[t].values[j], y.values[j]);
      STREAMS(s) IN_PIECE(j) {
        float value = x[s][round].values[j] = fmaf(gains[s], y.values[j], x[s][round].values[j]);
        squares[s][j] = fmaf(value, value, squares[s][j]);
      }
    }
    STREAMS(s) {
      MY_PIECES(round, at) *(Piece *)(a->after + (i64)(own + s) * WIDTH + at) = x[s][round];
      // In one order for any TERMS, so that a stage may end anywhere.
      UNROLL for (int half = PIECE / 2; half; half /= 2)
        for (int j = 0; j < half; j++) squares[s][j] += squares[s][j + half];
      sums[s] = squares[s][0];
    }
    add_up(sums);
    STREAMS(s) {
      float inverse = fast_inverse_root(sums[s] * (1.0f / WIDTH) + a->eps);
      MY_PIECES(round, at) IN_PIECE(j) x[s][round].values[j] *= inverse * scales[s][round].values[j];
      publish_pieces(&a->normed, own + s, x[s]);
    }
  }
}
