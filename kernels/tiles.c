// From a file's rows to tiles, or to floats. The row reader lives here too: the embedding and the n-gram table
// stay in their file, and each window reads the few rows that it needs.
#define SIMD_ROWS 1
#include "formats.h"

// Swaps the 2-bit fields of a word as a 4 x 4 matrix is transposed.
INLINE u32 regroup(u32 x) {
  u32 swapped = (x ^ x >> 6) & 0x00cc00cc;
  x ^= swapped ^ swapped << 6;
  swapped = (x ^ x >> 12) & 0x0000f0f0;
  return x ^ swapped ^ swapped << 12;
}

// Splits a block as the file has it into words, `stride` apart, and the scale left over (0 if there is none).
INLINE u16 split_block(int type, int bytes, const u8 *block, u32 *words, int stride) {
  int odd = bytes % 4, last = scale_comes_last(type);
  const u8 *first = odd && !last ? block + 2 : block;
  for (int i = 0; i < bytes / 4; i++) {
    u32 x;
    memcpy(&x, first + 4 * i, 4);
    words[i * stride] = type == Q2_0 ? regroup(x) : x;
  }
  u16 half = 0;
  if (odd) memcpy(&half, last ? block + bytes - 2 : block, 2);
  return half;
}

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
        u16 half = split_block(type, bytes, from + row * row_bytes + at, (u32 *)blocks + row, 32);
        if (bytes % 4) ((u16 *)(blocks + bytes / 4 * 128))[row] = half;
      }
    }
  }
}

static void dequantize_row(const Table *table, i64 row, float *out) {
  int type = table->type, bytes = block_bytes(type), groups = block_values(type) / 32;
  const u8 *block = table->data + row * table->row_bytes;
  for (const float *end = out + table->columns; out < end; block += bytes) {
    u32 words[52];
    Packed packed = {(const word *)words, 1, splat_word(split_block(type, bytes, block, words, 1))};
    for (int g = 0; g < groups; g++, out += 32) {
      if (is_float(type)) {
        for (int i = 0; i < 32; i++) out[i] = unpack_float(type, packed, i)[0];
        continue;
      }
      Group w = unpack(type, packed, g);
      for (int half = 0; half < 2; half++) {
        float scale = w.scale[half % w.parts][0], minimum = w.has_minimum ? w.minimum[half % w.parts][0] : 0;
        for (int i = 16 * half; i < 16 * half + 16; i++) out[i] = scale * (((const u8 *)w.q)[i] - w.bias) - minimum;
      }
    }
  }
}

KERNEL(dequantize, DequantizeArgs) {
  TASKS(row, a->rows) dequantize_row(&a->table, row, a->out + (i64)row * a->table.columns);
}

// The hash of the last tokens. Before the start of the text, and before a reset token, there are only reset tokens.
static i64 ngram_row(const ReadArgs *a, int position, int head) {
  u64 hash = a->tokens[position] * a->multipliers[0];
  for (int back = 1, reset = 0; back < 2 + head / a->heads_per_ngram; back++) {
    reset |= back > position || a->tokens[position - back] == a->reset_token;
    hash ^= (reset ? a->reset_token : a->tokens[position - back]) * a->multipliers[back];
  }
  return hash % a->sizes[head] + a->offsets[head];
}

// A task is one row of one table, so that reads from a disk overlap.
KERNEL(read_rows, ReadArgs) {
  TASKS(task, a->window->rows * (1 + a->heads)) {
    i64 row = task / (1 + a->heads);
    int head = task % (1 + a->heads) - 1, position = a->window->position + row;
    if (head < 0) dequantize_row(&a->embedding, a->tokens[position], a->embedded + row * a->embedding.columns);
    else dequantize_row(&a->ngrams, ngram_row(a, position, head), a->ngram_rows + (row * a->heads + head) * a->ngrams.columns);
  }
}
