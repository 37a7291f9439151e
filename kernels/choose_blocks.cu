// Lists a row's BUDGET best blocks in the order of the context. Of those that tie at the cut, the earliest win.
// Constants: see attention.h.
#define BLOCK_THREADS 1024
#include "attention.h"
#include "select.h"

#define SAMPLES 4096  // the most strands that a long list is cut into
#define ROOM 3072     // for the candidates that remain

// Goes through `count` values in order. Each warp has a run of them, which it reads twice: to count, and then to place
// those above `cut` and the first `ties` equal to it. Returns how many that makes; only the first `room` are placed.
INLINE int place(const float *values, const int *names, int count, float cut, u32 ties, int room, int *out,
    float *kept) {
  SHARED int total;
  int run = CEIL(CEIL(count, THREADS / WARP), WARP) * WARP, begin = THREAD / WARP * run, end = MIN(count, begin + run);
  u32 better = 0, tied = 0;
  UNROLL_SOME for (int i = begin + LANE; i < end; i += WARP) better += values[i] > cut, tied += values[i] == cut;
  better = from_first_lane(block_prefix(better)), tied = from_first_lane(block_prefix(tied));
  for (int first = begin; first < end; first += 8 * WARP) {
    float held[8];
    UNROLL for (int j = 0; j < 8; j++)
      held[j] = first + j * WARP + LANE < end ? values[first + j * WARP + LANE] : -1.0f;
    UNROLL for (int j = 0; j < 8; j++) if (first + j * WARP < end) {
      u32 above = lanes_where(held[j] > cut), equal = lanes_where(held[j] == cut), earlier = (1u << LANE) - 1;
      u32 ties_before = tied + count_bits(equal & earlier);
      int i = first + j * WARP + LANE, at = better + count_bits(above & earlier) + MIN(ties_before, ties);
      if ((held[j] > cut || (held[j] == cut && ties_before < ties)) && at < room) {
        out[at] = names ? names[i] : i;
        if (kept) kept[at] = held[j];
      }
      better += count_bits(above), tied += count_bits(equal);
    }
  }
  if (THREAD == THREADS - 1) total = better + MIN(tied, ties);
  SYNC();
  return total;
}

// On a long list, the peaks of strands that run through it give a floor that BUDGET scores reach, and few others do.
KERNEL(choose_blocks, AttentionArgs) {
  SHARED float peaks[SAMPLES], kept[ROOM];
  SHARED int names[ROOM];
  TASKS(task, rows_in_slab(a)) {
    int row = a->first_row + task, position = position_of(text_of(a->window, row), row), shortened = 0;
    if (!is_sparse(position)) continue;
    WAIT();
    Candidates list = {scores_of(a, row, most_blocks(a)), 0, blocks_seen(position), 0.0f};
    u32 ties;
    if (list.count > SAMPLES && 2 * BUDGET <= ROOM) {
      EACH(strand, SAMPLES) {
        float peak = 0;
        UNROLL_SOME for (int i = strand; i < list.count; i += SAMPLES) peak = MAX(peak, list.values[i]);
        peaks[strand] = peak;
      }
      Candidates strands = {peaks, 0, SAMPLES, 0.0f};
      list.floor = cut_at(strands, BUDGET, 0, 0, &ties);
      int count = place(list.values, 0, list.count, list.floor, BUDGET, ROOM, names, kept);
      if (count <= ROOM) list.values = kept, list.count = count, shortened = 1;
    }
    float cut = cut_at(list, BUDGET, 0, 0, &ties);
    place(list.values, shortened ? names : 0, list.count, cut, ties, BUDGET, a->chosen + row * BUDGET, 0);
  }
}
