// Enough of CUDA to run the GPU build of the kernels on a CPU. Each thread is a fiber. A warp runs as far as it can
// before the next one starts, so a missing barrier gives wrong results, and a divergent shuffle aborts.
// C++'s own headers would take longer to compile than most kernels do.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#undef INFINITY
template <class T> T max(T x, T y) { return x < y ? y : x; }

#define __CUDACC__ 1
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(...)

#define __noinline__ __attribute__((noinline))
#define __expf expf
#define __popc __builtin_popcount
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fdividef(float x, float y) { return x / y; }

struct __align__(8) uint2 { unsigned x, y; };
struct __align__(8) float2 { float x, y; };
struct __align__(16) float4 { float x, y, z, w; };
struct __align__(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;

enum State { NEW, READY, AT_WARP, AT_BLOCK, DONE };
static struct { void *place[5]; State state; unsigned offered; } fibers[1024];
static void *scheduler[5];
static void (*body)();

static __attribute__((noinline)) void jump_to(void **place) { __builtin_longjmp(place, 1); }

static __attribute__((noinline)) void pause_at(State state) {
  fibers[threadIdx.x].state = state;
  if (!__builtin_setjmp(fibers[threadIdx.x].place)) jump_to(scheduler);
}

static void live() { for (;;) body(), pause_at(DONE); }

static __attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].state != NEW) jump_to(fibers[thread].place);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = 1 << 16, context.uc_stack.ss_sp = malloc(1 << 16);
  makecontext(&context, live, 0);
  setcontext(&context);
}

static State agreed(int first, int count, int step) {
  for (int i = 1; i < count; i++)
    if (fibers[first + i * step].state != fibers[first].state) fprintf(stderr, "divergence at thread %d\n", first + i * step), abort();
  return fibers[first].state;
}

static void run_grid(int blocks, int threads) {
  static bool backwards;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++, backwards ^= 1) do {
    for (int turn = 0; turn < threads; turn += 32) {
      int first = backwards ? threads - 32 - turn : turn;
      do for (int lane = 0; lane < 32; lane++) resume(first + (backwards ? 31 - lane : lane));
      while (agreed(first, 32, 1) == AT_WARP);
    }
  } while (agreed(0, threads / 32, 32) != DONE);
}

#define EMULATE(kernel, Args)                                    \
  extern "C" void emulate(const Args *args, int blocks) {        \
    static const Args *held;                                     \
    held = args, body = [] { kernel(*held); };                   \
    run_grid(blocks, THREADS);                                   \
  }

static void __syncthreads() { pause_at(AT_BLOCK); }
static void __syncwarp() { pause_at(AT_WARP); }
static void __threadfence_system() { __sync_synchronize(); }

template <class To, class From> To same_bits(From x) { To y; memcpy(&y, &x, 4); return y; }
static unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
static float __uint_as_float(unsigned x) { return same_bits<float>(x); }
static float __int_as_float(int x) { return same_bits<float>(x); }

// Every lane offers x, and then `take` may read what any lane offered.
template <class T, class Take> T exchange(T x, Take take) {
  fibers[threadIdx.x].offered = same_bits<unsigned>(x);
  __syncwarp();
  x = take([](int lane) { return same_bits<T>(fibers[threadIdx.x / 32 * 32 + lane].offered); }, (int)threadIdx.x % 32);
  __syncwarp();
  return x;
}
template <class T> T __shfl_xor_sync(unsigned, T x, int mask) { return exchange(x, [=](auto of, int lane) { return of(lane ^ mask); }); }
template <class T> T __shfl_sync(unsigned, T x, int from) { return exchange(x, [=](auto of, int) { return of(from); }); }
static unsigned __ballot_sync(unsigned, unsigned x) {
  return exchange(x, [](auto of, int) { unsigned all = 0; for (int i = 0; i < 32; i++) all |= of(i) << i; return all; });
}
template <class T> T __shfl_up_sync(unsigned, T x, int by) { return exchange(x, [=](auto of, int lane) { return of(lane < by ? lane : lane - by); }); }
static unsigned __reduce_max_sync(unsigned, unsigned x) {
  return exchange(x, [](auto of, int) { unsigned all = 0; for (int i = 0; i < 32; i++) all = max(all, of(i)); return all; });
}
static int __reduce_add_sync(unsigned, int x) {
  return exchange(x, [](auto of, int) { unsigned all = 0; for (int i = 0; i < 32; i++) all += of(i); return (int)all; });
}

template <class T, class U> T atomicAdd(T *counter, U n) { return (*counter += n) - n; }
template <class T> void atomicMin(T *at, T x) { *at = x < *at ? x : *at; }
template <class T> void atomicMax(T *at, T x) { *at = max(*at, x); }
template <class T> T __ldcg(const T *address) { return *address; }
template <class T> T __ldcv(const T *address) { return *address; }
