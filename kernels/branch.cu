// Tells a CUDA graph whether to run the kernels that follow.
#define BLOCK_THREADS 32
#include "kernel.h"

extern "C" __device__ void cudaGraphSetConditional(u64 handle, u32 value);

KERNEL(decide, DecideArgs) {
  if (THREAD == 0) cudaGraphSetConditional(a->condition, *a->flag);
}
