// From a file's rows to tiles, or to floats.
#include "rows.h"

// A task is one tile of one matrix in a batch. Rows past the last are zero.
KERNEL(repack, RepackArgs) {
  int type = a->table.type, bytes = block_bytes(type), tiles = CEIL(a->rows, 32);
  i64 row_bytes = a->table.row_bytes;
  TASKS(task, a->batches * tiles) {
    i64 batch = task / tiles, first = task % tiles * 32, rows = MIN(32, a->rows - first);
    const u8 *from = a->table.data + batch * a->batch_stride + first * row_bytes;
    u8 *tile = a->out + batch * a->out_stride + first * row_bytes;
    if (rows < 32) memset(tile, 0, 32 * row_bytes);
    for (i64 at = 0; at < row_bytes; at += bytes) {
      u8 *blocks = tile + 32 * at;
      for (int row = 0; row < rows; row++) {
        u32 words[52];
        u16 half = split_block(type, bytes, from + row * row_bytes + at, words);
        for (int i = 0; i < bytes / 4; i++) ((u32 *)blocks)[32 * i + row] = words[i];
        if (bytes % 4) ((u16 *)(blocks + bytes / 4 * 128))[row] = half;
      }
    }
  }
}

KERNEL(dequantize, DequantizeArgs) {
  const Table *table = &a->table;
  TASKS(row, a->rows) dequantize_row(table, table->data + row * table->row_bytes, a->out + (i64)row * table->columns);
}
