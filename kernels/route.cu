// The planner: decides who computes each expert that a window wants, and where it will live.
// Constants: CAPACITY (the most rows), and those of routing.h.
#define BLOCK_THREADS 320
#define BLOCKS_PER_SM 2
#include "routing.h"

#define SHARED_ROWS (GPU ? 4 : 8)  // rows to a job of the shared expert, which every row wants

enum { UNUSED, HIT, LINK, POOL, SKIPPED };
typedef struct { int start, used, experts[NEAR_VICTIMS]; u64 slots[NEAR_VICTIMS]; } Victims;

// Gives an expert the slot of the next victim that still has one and that this layer does not need, if there is any.
// A victim that has no home in RAM gets the newcomer's.
INLINE void admit_to_slot(const RouteArgs *a, int e, Job *job, const int *wanted, Victims *queue) {
  const Layer *layer = &a->layer;
  for (;; queue->used++) {
    int ahead = queue->used - queue->start, near = GPU && ahead < NEAR_VICTIMS;
    int victim = near ? queue->experts[ahead] : a->victims[queue->used], own = victim - layer->first_expert;
    if (victim < 0) return;
    u64 slot = near ? queue->slots[ahead] : layer->table[victim];
    if (!slot || (own >= 0 && own < EXPERTS && wanted[own])) continue;
    layer->table[victim] = 0, job->weights = layer->table[layer->first_expert + e] = slot, queue->used++;
    if (layer->spare && layer->homes[victim] < 0) {
      layer->homes[victim] = job->source - layer->store, layer->homes[layer->first_expert + e] = -1;
      job->swaps = 1;
    }
    return;
  }
}

// Finds homes for `count` experts that are only on disk: first those of experts that the card holds too, and then
// those least worth keeping. `turns` is scratch space. Those that find none use the spare room.
INLINE void find_homes(const Layer *layer, const int *homeless, int count, i64 *homes, const u8 *served,
    const u64 *slots, const float *priority, int *turns) {
  i64 *kept = layer->homes + layer->first_expert;
#define CAN_LEAVE(e) (homes[e] >= 0 && served[e] <= HIT)
#define WORTH(e) ((u64)!slots[e] << 48 | (u64)sortable(priority[e]) << 16 | (e))
  EACH(e, EXPERTS) {
    int turn = CAN_LEAVE(e) ? 0 : count;
    for (int other = 0; other < EXPERTS && turn < count; other++) turn += CAN_LEAVE(other) && WORTH(other) < WORTH(e);
    turns[e] = turn;
  }
  SYNC();
  EACH(i, count) homes[homeless[i]] = layer->spare + i * layer->expert_bytes;
  SYNC();
  EACH(e, EXPERTS) if (turns[e] < count) kept[homeless[turns[e]]] = homes[homeless[turns[e]]] = homes[e], kept[e] = -1;
  SYNC();
}

// The last layer's planner has ended before this kernel starts, so it reads the cache's state before it waits. Warps
// take different jobs where they can, since each then waits only for its own code to be fetched.
KERNEL(route, RouteArgs) {
  SHARED int choices[CAPACITY * CHOICES], wanted[EXPERTS], best_rank[EXPERTS], ranked[EXPERTS];
  SHARED int miss_count, hit_counts[2], skip_count, disk_count, pair_count;
  SHARED u16 turns[CAPACITY * CHOICES], first_pair[EXPERTS], misses[EXPERTS];
  SHARED u16 hits[EXPERTS];  // those of several rows from the front, and the others from the back
  SHARED u64 slots[EXPERTS];
  SHARED i64 homes[EXPERTS];
  SHARED float weights[CAPACITY * CHOICES], priority[EXPERTS], shares[SHARES + 1];
  SHARED u8 served[EXPERTS];
  SHARED Victims queue;
  const Layer *layer = &a->layer;
  int rows = a->window->rows, admit = a->window->admit, shared_jobs = HAS_SHARED * CEIL(rows, SHARED_ROWS);
  int skip_from = a->window->tail_skip ? a->window->tail_skip : USED, visit = latest(i64, &a->courier->visited);
  Visit *visits = a->courier->visits;
  i64 ticket = latest(i64, &a->courier->tickets) + 1;
  float owed = latest(float, a->credit);
  TASKS(task, 1) {
    EACH(e, EXPERTS) {
      int number = layer->first_expert + e;
      wanted[e] = 0, best_rank[e] = USED, priority[e] = a->priority[number];
      slots[e] = latest(u64, layer->table + number), homes[e] = latest(i64, layer->homes + number);
    }
    FEW(n, SHARES + 1) shares[n] = a->shares[n];
    if (IN_WARP(-1)) {
      int start = latest(int, a->victims_used);
      if (LANE == 0) queue.start = queue.used = start, pair_count = HAS_SHARED * rows;
      if (LANE == 0) miss_count = hit_counts[0] = hit_counts[1] = skip_count = disk_count = 0;
      if (GPU) LANES(i, NEAR_VICTIMS)
        queue.slots[i] = latest(u64, layer->table + MAX(0, queue.experts[i] = a->victims[start + i]));
    }
    WAIT();
    if (a->logits.values) WARPS(row, rows) choose(a, row, choices, weights);
    else FEW(pair, rows * CHOICES) choices[pair] = a->choices[pair], weights[pair] = a->weights[pair];
    SYNC();
    FEW(pair, rows * CHOICES) if (pair % CHOICES < USED) {
      turns[pair] = fetch_add(&wanted[choices[pair]], 1);
      fetch_min(&best_rank[choices[pair]], pair % CHOICES);
    }
    SYNC();
    FEW(e, EXPERTS) {
      int way = served[e] = !wanted[e] ? UNUSED : slots[e] ? HIT : best_rank[e] < skip_from ? POOL : SKIPPED;
      if (way == UNUSED) continue;
      first_pair[e] = fetch_add(&pair_count, wanted[e]);
      if (way == HIT && wanted[e] > 1) hits[fetch_add(&hit_counts[0], 1)] = e;
      else if (way == HIT) hits[EXPERTS - 1 - fetch_add(&hit_counts[1], 1)] = e;
      else if (way == SKIPPED) (void)fetch_add(&skip_count, 1);
      else misses[fetch_add(&miss_count, 1)] = e, (void)fetch_add(&disk_count, homes[e] < 0);
    }
    SYNC();

    // The link gets its share of the misses, those most worth keeping. What rounding leaves is owed to the next layer.
    // Only the pool can read the disk.
    int linked = 0, pooled = 0, hit_count = hit_counts[0] + hit_counts[1];
    if (miss_count) {
      int in_ram = miss_count - disk_count;
      float share = in_ram <= SHARES ? shares[in_ram] : shares[SHARES] * in_ram / SHARES;
      linked = MAX((int)floorf(share), MIN((int)ceilf(share), (int)floorf(owed + share + 0.5f)));
      pooled = miss_count - linked;
      if (THREAD == 0) *a->credit = owed + share - linked;
      FEW(m, miss_count) {
        int e = misses[m], rank = 0;
        u32 mine = homes[e] < 0 ? 0 : sortable(priority[e]);
        ROLLED for (int n = 0; n < miss_count; n++) {
          u32 theirs = homes[misses[n]] < 0 ? 0 : sortable(priority[misses[n]]);
          rank += theirs > mine || (theirs == mine && misses[n] < e);
        }
        ranked[rank] = e, served[e] = rank < linked ? LINK : POOL;
      }
      SYNC();
      if (disk_count) find_homes(layer, ranked + in_ram, disk_count, homes, served, slots, priority, best_rank);
      FEW(rank, miss_count) {
        int e = ranked[rank];
        u64 stored = (rank < linked ? layer->store : layer->pool_store) + homes[e];
        Job job = job_of(rank < linked ? 0 : stored, rank < linked ? stored : 0, first_pair[e], wanted[e], 0);
        if (rank >= in_ram) job.unread = e + 1;
        *(rank < linked ? a->gpu.jobs + rank : a->pool.jobs + rank - linked) = job;
      }
    }

    // Copies come first in the GPU's list, so that they start first. Then come the jobs of several rows.
    if (IN_WARP(-1)) LANES(i, shared_jobs + hit_count) {
      int first = i * SHARED_ROWS, hit = i - shared_jobs;
      int e = hit < 0 ? 0 : hits[hit < hit_counts[0] ? hit : EXPERTS - hit_count + hit];
      a->gpu.jobs[linked + i] = i < shared_jobs ? job_of(a->shared_expert, 0, first, MIN(SHARED_ROWS, rows - first), 1)
                                                : job_of(slots[e], 0, first_pair[e], wanted[e], 0);
    }
    FEW(pair, rows * CHOICES) {
      int shared = pair % CHOICES == USED, e = shared ? 0 : choices[pair], way = shared ? HIT : served[e];
      (way == POOL ? a->pool.pairs : a->gpu.pairs)[shared ? pair / CHOICES : first_pair[e] + turns[pair]] = pair;
      a->from_pool[pair] = way == POOL, a->weights[pair] = way == SKIPPED ? 0 : weights[pair];
    }
    if (IN_WARP(-2) && LANE == 0) {
      *a->gpu.count = linked + shared_jobs + hit_count;
      if (!pooled) a->courier->awaited = 0;
      if (pooled || !GPU) *a->pool.count = pooled;
    }
    if (linked && admit) {
      SYNC();
      if (THREAD == THREADS - 1) {
        for (int rank = 0; rank < linked; rank++) admit_to_slot(a, ranked[rank], a->gpu.jobs + rank, wanted, &queue);
        *a->victims_used = queue.used;
      }
    }
    if (GPU && pooled) {
      if (a->float_input) block_copy(a->pool_x.values, a->x.values, rows * a->x.width * 4);
      block_copy(a->pool_x.blocks, a->x.blocks, rows * a->x.width / 32 * sizeof(Int8Block));
      post(a->courier, a->job);
    }
    note_visit(a, visits, visit, rows, choices, hit_count, linked, pooled, skip_count, disk_count, pooled ? ticket : 0);
  }
}
