// Joins the splits of attention, and gates the result. A task is one query head of one row.
// Constants: SPLITS, and those of attention.h.
#define BLOCK_THREADS HEAD
#define BLOCKS_PER_SM (SPLITS > 1 ? 2 : 4)
#include "attention.h"

#define HELD (GPU ? MIN(SPLITS, 72) : 0)  // splits that are read before their shares are known

KERNEL(join_splits, AttentionArgs) {
  SHARED float all_shares[THREADS / WARP][SLOTS(SPLITS) * WARP];
  int heads = a->kv_heads * GROUP;
  TASKS(task, rows_in_slab(a) * heads) WARPS(group, HEAD / 32) {
    int row = a->first_row + task / heads, head = task % heads;
    int position = position_of(text_of(a->window, row), row);
    int used = CEIL(cells_seen(position), cells_a_split(a, position));
    const float *partials = partial_of(a, row, head, 0), *parts = partials + 32 * group;
    const float *gate = row_of(a->q, row) + (2 * head + 1) * HEAD + 32 * group;
    float *shares = all_shares[THREAD / WARP];
    float peaks[SLOTS(SPLITS)], masses[SLOTS(SPLITS)], held[HELD + 1], gates[SLOTS(32)], out[SLOTS(32)] = {0}, sum = 0;
    u32 largest = 0;
    WAIT();
    OWN(j, s, SPLITS) peaks[j] = s < used ? partials[s * PARTIAL + HEAD] : -1e30f;
    OWN(j, s, SPLITS) masses[j] = s < used ? partials[s * PARTIAL + HEAD + 1] : 0.0f;
    OWN(j, i, 32) gates[j] = GATED ? gate[i] : 0.0f;
    UNROLL for (int s = 0; s < HELD; s++) held[s] = s < used ? parts[s * PARTIAL + LANE] : 0.0f;
    OWN(j, s, SPLITS) largest = MAX(largest, sortable(peaks[j]));
    float peak = unsorted(warp_max(largest));
    OWN(j, s, SPLITS) sum += masses[j] * (shares[s] = fast_exponential(peaks[j] - peak));
    sum = warp_sum(sum);
    SYNC_WARP();
    UNROLL for (int s = 0; s < HELD; s++) out[0] = fmaf(shares[s], held[s], out[0]);
    if (SPLITS > HELD) UNROLL_MANY for (int s = HELD; s < used; s++)
      OWN(j, i, 32) out[j] = fmaf(shares[s], parts[s * PARTIAL + i], out[j]);
    OWN(j, i, 32) out[j] *= (GATED ? fast_sigmoid(gates[j]) : 1.0f) / sum;
    publish(&a->out, row, head * (HEAD / 32) + group, out);
    SYNC_WARP();
  }
}
