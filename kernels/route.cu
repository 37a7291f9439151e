// The router and the planner: picks each row's experts, then decides who computes each one, and where it will live.
// Constants: EXPERTS, USED (routed experts a row), HAS_SHARED, SPLITS.
#define BLOCK_THREADS 512
#include "activations.h"
#include "courier.h"

#define CHOICES (USED + HAS_SHARED)
#define SHARED_ROWS 32  // rows to a job of the shared expert, which every row wants

enum { UNUSED, HIT, LINK, POOL };

INLINE float logit(Columns parts, int row, int column) {
  float sum = 0;
  UNROLL for (int split = 0; split < SPLITS; split++) sum += row_of(parts, row * SPLITS + split)[column];
  return sum;
}

// A warp picks the row's USED largest logits, lowest expert first among equals, and takes their softmax.
INLINE void choose(const RouteArgs *a, int row, int *wanted) {
  u32 keys[SLOTS(EXPERTS)];
  float weights[SLOTS(USED)], peak = 0, sum = 0;
  int chosen[SLOTS(USED)];
  OWN(j, e, EXPERTS) keys[j] = e < EXPERTS ? sortable(logit(a->logits, row, e)) : 0;
  OWN(j, e, EXPERTS) keys[j] += e < EXPERTS && keys[j] == 0;  // 0 marks one that is taken
  float shared_weight = a->shared_logit.values ? sigmoid(logit(a->shared_logit, row, 0)) : 1.0f;
  for (int k = 0; k < USED; k++) {
    u32 best = 0, from_end = 0;
    OWN(j, e, EXPERTS) best = MAX(best, keys[j]);
    best = warp_max(best);
    OWN(j, e, EXPERTS) from_end = MAX(from_end, keys[j] == best ? (u32)(EXPERTS - e) : 0u);
    int expert = EXPERTS - warp_max(from_end);
    OWN(j, e, EXPERTS) keys[j] = e == expert ? 0 : keys[j];
    if (k == 0) peak = unsorted(best);
    float weight = exponential(unsorted(best) - peak);
    sum += weight;
    OWN(j, i, USED) if (i == k) chosen[j] = expert, weights[j] = weight;
  }
  OWN(j, k, USED) if (k < USED) {
    a->choices[row * CHOICES + k] = chosen[j];
    a->weights[row * CHOICES + k] = weights[j] / sum;
    (void)fetch_add(&wanted[chosen[j]], 1);
  }
  if (HAS_SHARED && LANE == 0) a->weights[row * CHOICES + USED] = shared_weight;
}

// Takes the slot of the next victim that still has one and that this layer does not need. 0 if there is none.
INLINE u64 evict(const RouteArgs *a, const int *wanted, int *used) {
  for (int victim; (victim = a->victims[*used]) >= 0;) {
    ++*used;
    u64 slot = a->table[victim];
    int own = victim - a->first_expert;
    if (!slot || (own >= 0 && own < EXPERTS && wanted[own])) continue;
    a->table[victim] = 0;
    return slot;
  }
  return 0;
}

INLINE Job job_of(u64 weights, u64 source, int first, int count, int shared) {
  Job job = {weights, source, first, count, shared};
  return job;
}

KERNEL(route, RouteArgs) {
  SHARED int wanted[EXPERTS], next_pair[EXPERTS], misses[EXPERTS], ranked[EXPERTS], miss_count, hit_count, pair_count;
  SHARED u64 slots[EXPERTS];
  SHARED float priority[EXPERTS];
  SHARED u8 served[EXPERTS];
  int rows = a->window->rows, admit = a->window->admit, shared_jobs = HAS_SHARED * CEIL(rows, SHARED_ROWS);
  float share = a->window->link_share;
  TASKS(task, 1) {
    EACH(e, EXPERTS) wanted[e] = 0, priority[e] = a->priority[a->first_expert + e], prefetch_line(a->table + a->first_expert + e);
    if (THREAD == 0) miss_count = hit_count = 0, pair_count = HAS_SHARED * rows;
    SYNC();
    WAIT();
    float owed = *a->credit;
    int victims_used = *a->victims_used;
    EACH(e, EXPERTS) slots[e] = a->table[a->first_expert + e];
    WARPS(row, rows) choose(a, row, wanted);
    SYNC();

    EACH(e, EXPERTS) {
      served[e] = wanted[e] ? HIT : UNUSED;
      if (wanted[e]) next_pair[e] = fetch_add(&pair_count, wanted[e]);
      if (wanted[e] && !slots[e]) misses[fetch_add(&miss_count, 1)] = e;
    }
    SYNC();

    // The link gets its share of the misses, those most worth keeping. What rounding leaves is owed to the next layer.
    owed += share * miss_count;
    int linked = share <= 0 ? 0 : share >= 1 ? miss_count : MAX(0, MIN(miss_count, (int)floorf(owed + 0.5f)));
    int pooled = miss_count - linked;
    if (miss_count) {
      EACH(m, miss_count) {
        int e = misses[m], rank = 0;
        for (int n = 0; n < miss_count; n++) {
          u32 theirs = sortable(priority[misses[n]]), mine = sortable(priority[e]);
          rank += theirs > mine || (theirs == mine && misses[n] < e);
        }
        ranked[rank] = e, served[e] = rank < linked ? LINK : POOL;
      }
      SYNC();
    }

    // Copies come first in the GPU's list, so that they start first.
    EACH(rank, miss_count) {
      int e = ranked[rank];
      u64 stored = (rank < linked ? a->store : a->pool_store) + e * a->expert_bytes;
      if (rank < linked) a->gpu.jobs[rank] = job_of(0, stored, next_pair[e], wanted[e], 0);
      else a->pool.jobs[rank - linked] = job_of(stored, 0, next_pair[e], wanted[e], 0);
    }
    EACH(e, EXPERTS) {
      a->served[a->first_expert + e] = served[e];
      if (served[e] == HIT) a->gpu.jobs[linked + shared_jobs + fetch_add(&hit_count, 1)] = job_of(slots[e], 0, next_pair[e], wanted[e], 0);
    }
    EACH(i, shared_jobs) a->gpu.jobs[linked + i] = job_of(a->shared_expert, 0, i * SHARED_ROWS, MIN(SHARED_ROWS, rows - i * SHARED_ROWS), 1);
    SYNC();
    EACH(pair, rows * CHOICES) {
      int shared = pair % CHOICES == USED, e = shared ? 0 : a->choices[pair], to_pool = !shared && served[e] == POOL;
      (to_pool ? a->pool.pairs : a->gpu.pairs)[shared ? pair / CHOICES : fetch_add(&next_pair[e], 1)] = pair;
      a->from_pool[pair] = to_pool;
    }
    if (THREAD == 0) {
      *a->gpu.count = linked + shared_jobs + hit_count;
      *a->credit = owed - linked;
      a->courier->awaited = 0;
      if (pooled || !GPU) *a->pool.count = pooled;
    }
    if (GPU && pooled) {
      if (a->float_input) block_copy(a->pool_x.values, a->x.values, rows * a->x.width * 4);
      block_copy(a->pool_x.blocks, a->x.blocks, rows * a->x.width / 32 * sizeof(Int8Block));
      post(a->courier, a->job);
    }
    if (THREAD == 0 && admit && linked) {
      for (int rank = 0; rank < linked; rank++)
        a->gpu.jobs[rank].weights = a->table[a->first_expert + ranked[rank]] = evict(a, wanted, &victims_used);
      *a->victims_used = victims_used;
    }
  }
}
