// Reads a table and does next to nothing with it: the limit that pool_rates.py holds the pool to.
#include "kernel.h"

KERNEL(read_ram, DequantizeArgs) {
  TASKS(row, a->rows) {
    const u32 *words = (const u32 *)(a->table.data + row * a->table.row_bytes);
    u32 sum = 0;
    for (i64 i = 0; i < a->table.row_bytes / 4; i++) sum += words[i];
    a->out[row] = sum;
  }
}
