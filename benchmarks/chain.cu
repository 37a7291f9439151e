// The least that a step of a token can do: each block waits, reads what another block wrote, and writes one word.
// It borrows a struct: `flag` is two rows of words, and `condition` says which one to write.
#define BLOCK_THREADS 32
#include "kernel.h"

KERNEL(pass_on, DecideArgs) {
  int *to = (int *)a->flag + a->condition * BLOCKS;
  const int *from = a->flag + (1 - a->condition) * BLOCKS;
  WAIT();
  if (THREAD == 0) to[BLOCK] = from[(BLOCK + 1) % BLOCKS] + 1;
}
