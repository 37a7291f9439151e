// The router: picks each row's experts. Constants: EXPERTS, USED (routed experts a row), HAS_SHARED, SPLITS.
#pragma once
#include "activations.h"
#include "courier.h"

#define CHOICES (USED + HAS_SHARED)
#define IN_WARP(from_end) (!GPU || THREAD / WARP == THREADS / WARP + (from_end))

// A warp picks the row's USED largest logits, lowest expert first among equals, and takes their softmax.
INLINE void choose(const RouteArgs *a, int row, int *choices, float *shares) {
  u32 keys[SLOTS(EXPERTS)];
  float weights[SLOTS(USED)], peak = 0, sum = 0;
  int chosen[SLOTS(USED)];
  OWN(j, e, EXPERTS) keys[j] = e < EXPERTS ? sortable(sum_of_parts(a->logits, SPLITS, row, e)) : 0;
  OWN(j, e, EXPERTS) keys[j] += e < EXPERTS && keys[j] == 0;  // 0 marks one that is taken
  float shared_weight = a->shared_logit.values ? sigmoid(sum_of_parts(a->shared_logit, SPLITS, row, 0)) : 1.0f;
  ROLLED for (int k = 0; k < USED; k++) {
    u32 best = 0, from_end = 0;
    OWN(j, e, EXPERTS) best = MAX(best, keys[j]);
    best = warp_max(best);
    OWN(j, e, EXPERTS) from_end = MAX(from_end, keys[j] == best ? (u32)(EXPERTS - e) : 0u);
    int expert = EXPERTS - warp_max(from_end);
    OWN(j, e, EXPERTS) keys[j] = e == expert ? 0 : keys[j];
    if (k == 0) peak = unsorted(best);
    OWN(j, i, USED) if (i == k) chosen[j] = expert, weights[j] = unsorted(best);
  }
  OWN(j, k, USED) if (k < USED) sum += weights[j] = exponential(weights[j] - peak);
  sum = warp_sum(sum);
  OWN(j, k, USED) if (k < USED) {
    choices[row * CHOICES + k] = chosen[j];
    shares[row * CHOICES + k] = weights[j] / sum;
  }
  if (HAS_SHARED && LANE == 0) shares[row * CHOICES + USED] = shared_weight;
}

INLINE Job job_of(u64 weights, u64 source, int first, int count, int shared) {
  Job job = {weights, source, first, count, shared};
  return job;
}

// Notes, for the window's report, what the layer routed to and how the planner served it.
INLINE void note_visit(const RouteArgs *a, Visit *visits, int index, int rows, const int *choices, int hits, int linked,
    int pooled, int skipped, int from_disk, i64 ticket) {
  int first = MAX(0, rows - REPORTED_ROWS);
  FEW(i, (rows - first) * USED) {
    a->routing[index * REPORTED_ROWS * USED + i] = choices[(first + i / USED) * CHOICES + i % USED];
  }
  if (!IN_WARP(-3) || LANE) return;
  i64 now = clock_ns();
  Visit visit = {now, now, now, ticket, a->layer.index, rows, hits, linked, pooled, skipped};
  visit.from_disk = from_disk;
  visits[index] = visit, a->courier->visited = index + 1;
}
