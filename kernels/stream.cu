// The planner of a long chunk, which wants most experts: it sorts the rows by expert, and the missing experts stream
// past the cache, half a layer at a time. Constants: those of routing.h.
#define BLOCK_THREADS 1024
#include "routing.h"

#define HALF CEIL(EXPERTS, 2)

KERNEL(choose_experts, RouteArgs) {
  int rows = a->window->rows;
  TASKS(task, CEIL(rows, 32)) WARPS(item, MIN(32, rows - 32 * task))
    choose(a, 32 * task + item, a->choices, a->weights);
}

// Lists the jobs by expert. gpu.count gets where each half's jobs start and end.
KERNEL(sort_rows, RouteArgs) {
  SHARED int wanted[EXPERTS], next_pair[EXPERTS], hit_count, miss_count, disk_count;
  const Layer *layer = &a->layer;
  int rows = a->window->rows, shared_jobs = HAS_SHARED * CEIL(rows, JOB_ROWS), visit = a->courier->visited;
  TASKS(task, 1) {
    EACH(e, EXPERTS) wanted[e] = 0;
    if (THREAD == 0) hit_count = miss_count = disk_count = 0;
    SYNC();
    UNROLL_SOME EACH(pair, rows * CHOICES) if (pair % CHOICES < USED) (void)fetch_add(&wanted[a->choices[pair]], 1);
    SYNC();
    u32 pairs = 0, jobs = 0;
    RUN(e, EXPERTS) pairs += wanted[e], jobs += CEIL(wanted[e], JOB_ROWS);
    pairs = HAS_SHARED * rows + block_prefix(pairs), jobs = shared_jobs + block_prefix(jobs);
    RUN(e, EXPERTS) {
      u64 slot = layer->table[layer->first_expert + e];
      u64 staged = layer->staging[e / HALF] + e % HALF * layer->expert_bytes;
      for (int done = 0; done < wanted[e]; done += JOB_ROWS)
        a->gpu.jobs[jobs++] = job_of(slot ? slot : staged, 0, pairs + done, MIN(JOB_ROWS, wanted[e] - done), 0);
      next_pair[e] = pairs, pairs += a->wanted[e] = wanted[e];
      if (wanted[e]) (void)fetch_add(slot ? &hit_count : &miss_count, 1);
      if (wanted[e] && !slot && layer->homes[layer->first_expert + e] < 0) (void)fetch_add(&disk_count, 1);
      if (e == HALF - 1) a->gpu.count[0] = 0, a->gpu.count[1] = jobs;
      if (e == EXPERTS - 1) a->gpu.count[2] = jobs;
    }
    EACH(i, shared_jobs)
      a->gpu.jobs[i] = job_of(a->shared_expert, 0, i * JOB_ROWS, MIN(JOB_ROWS, rows - i * JOB_ROWS), 1);
    fence_for_host();
    SYNC();
    if (THREAD == 0) fresh(i64, &a->courier->routed_layer) = layer->index;
    UNROLL_SOME EACH(pair, rows * CHOICES) {
      a->gpu.pairs[pair % CHOICES == USED ? pair / CHOICES : fetch_add(&next_pair[a->choices[pair]], 1)] = pair;
    }
    note_visit(a, a->courier->visits, visit, rows, a->choices, hit_count, miss_count, 0, 0, disk_count, 0);
  }
}
