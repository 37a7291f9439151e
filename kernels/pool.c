// The CPU pool: threads that run a list of kernels together, for Python or on the GPU's request.
#include <stdlib.h>

#include "kernel.h"

#define SPIN_NS 20000000  // longer than a window, so a pool in use never pays for waking
#define LINE _Alignas(64)

typedef struct {
  int size;
  atomic_int numbered;
  LINE atomic_int arrived;
  LINE atomic_int barriers;
  LINE atomic_int runs;
  atomic_int sleepers, closing;
  Steps steps;
  LINE Lock lock, busy;
  Condition work, windows;
  const Client *clients;
  int client_count;
  Thread *threads;
  int started;
  void *allocation;
  Share shares[];
} Pool;

// Now and then it gives way, in case the thread that it waits for has no core.
static void relax(unsigned *spins) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined __aarch64__
  __asm__ volatile("yield");
#endif
  if (++*spins % 1024 == 0) yield_core();
}

static void run_steps(Pool *pool, Steps steps, int own) {
  for (int i = 0; i < steps.count; i++) {
    int passed = pool->barriers;
    Team team = {pool->shares, pool->size, own, passed & 1};
    atomic_store_explicit(pool->shares[own].taken + !team.turn, 0, memory_order_relaxed);
    ((void (*)(const void *, Team *))steps.steps[i].kernel)(steps.steps[i].args, &team);
    if (++pool->arrived == team.size) pool->arrived = 0, pool->barriers++;
    for (; team.wants < team.wants_end && pool->barriers == passed; team.wants += 64)
      __builtin_prefetch(team.wants, 0, 2);
    for (unsigned spins = 0; pool->barriers == passed;) relax(&spins);
  }
}

static ThreadResult work(void *argument) {
  Pool *pool = argument;
  int own = ++pool->numbered;
  for (int done = 0;; done++) {
    i64 idle_since = clock_ns();
    for (unsigned spins = 0; pool->runs == done; relax(&spins)) {
      if (spins % 256 || clock_ns() - idle_since < SPIN_NS) continue;
      take_lock(&pool->lock);
      for (pool->sleepers++; pool->runs == done;) wait_for(&pool->work, &pool->lock);
      pool->sleepers--;
      drop_lock(&pool->lock);
    }
    if (!pool->steps.count) return 0;
    run_steps(pool, pool->steps, own);
  }
}

static void wake(Pool *pool, Condition *condition) {
  take_lock(&pool->lock);
  wake_all(condition);
  drop_lock(&pool->lock);
}

// The caller is one of the team. No steps at all tells the others to end.
EXPORT void pool_run(Pool *pool, Steps steps) {
  take_lock(&pool->busy);
  pool->steps = steps;
  pool->runs++;
  if (pool->sleepers) wake(pool, &pool->work);
  run_steps(pool, steps, 0);
  drop_lock(&pool->busy);
}

#define READ(field) __atomic_load_n(&mailbox->field, __ATOMIC_ACQUIRE)

static int all_finished(const Pool *pool) {
  for (int i = 0; i < pool->client_count; i++) {
    const Mailbox *mailbox = pool->clients[i].mailbox;
    if (READ(finished) < READ(launched)) return 0;
  }
  return 1;
}

static void serve(Pool *pool, Mailbox *mailbox, const Steps *jobs) {
  i64 request = READ(request);
  if (request == READ(served)) return;
  i64 began = clock_ns();
  pool_run(pool, jobs[request & 0xffff]);
  mailbox->job_ns[(request >> 16) % 1024] = clock_ns() - began;
  __atomic_store_n(&mailbox->served, request, __ATOMIC_RELEASE);
}

// Serves the GPUs' requests in turn while a window is in flight, and sleeps otherwise.
static ThreadResult listen_to_gpus(void *argument) {
  Pool *pool = argument;
  for (unsigned spins = 0; !pool->closing; relax(&spins)) {
    for (int i = 0; i < pool->client_count; i++) serve(pool, pool->clients[i].mailbox, pool->clients[i].jobs);
    if (!all_finished(pool)) continue;
    take_lock(&pool->lock);
    while (all_finished(pool) && !pool->closing) wait_for(&pool->windows, &pool->lock);
    drop_lock(&pool->lock);
  }
  return 0;
}

// Call it after raising the mailbox's count of launched windows.
EXPORT void pool_expect(Pool *pool) { wake(pool, &pool->windows); }

EXPORT void pool_close(Pool *pool) {
  int listening = pool->client_count > 0;
  pool->closing = 1;
  pool_expect(pool);
  if (listening) join_thread(pool->threads[--pool->started]);
  pool_run(pool, (Steps){NULL, 0});
  while (pool->started) join_thread(pool->threads[--pool->started]);
  free(pool->threads);
  free(pool->allocation);
}

// A team of `size`, the caller of pool_run included. It also runs a client's jobs[i] when that GPU asks for i.
// Returns null if the system refuses a thread.
EXPORT Pool *pool_open(int size, const Client *clients, int count) {
  u8 *allocation = calloc(sizeof(Pool) + size * sizeof(Share) + 64, 1);  // Windows has no aligned_alloc
  Pool *pool = (Pool *)(allocation + -(u64)allocation % 64);
  *pool = (Pool){.size = size, .clients = clients, .client_count = count, .allocation = allocation,
                 .lock = LOCK_INIT, .busy = LOCK_INIT, .work = CONDITION_INIT, .windows = CONDITION_INIT};
  pool->threads = calloc(size, sizeof(Thread));
  for (; pool->started < size - !count; pool->started++) {
    if (start_thread(pool->threads + pool->started, pool->started < size - 1 ? work : listen_to_gpus, pool)) continue;
    pool->client_count = 0;
    pool_close(pool);
    return NULL;
  }
  return pool;
}
