// The embedding and the n-gram table stay in their file, and each window reads the few rows that it needs.
#include <fcntl.h>
#include <unistd.h>

#include "rows.h"

// The hash of the last tokens. Before the start of the text, and before a reset token, there are only reset tokens.
static i64 row_number(const ReadArgs *a, int position, int head) {
  if (!a->multipliers) return a->tokens[position];
  u64 hash = a->tokens[position] * a->multipliers[0];
  for (int back = 1, reset = 0; back < 2 + head / a->heads_per_ngram; back++) {
    reset |= back > position || a->tokens[position - back] == a->reset_token;
    hash ^= (reset ? a->reset_token : a->tokens[position - back]) * a->multipliers[back];
  }
  return hash % a->sizes[head] + a->offsets[head];
}

// Asks for rows without waiting, so that a disk has them all in its queue at once. With `ahead`, the next chunk's.
KERNEL(request_rows, ReadArgs) {
#ifdef POSIX_FADV_WILLNEED
  const int *span = a->mailbox->span;
  const Table *table = &a->table;
  int first = span[0] + a->ahead * span[1], rows = a->ahead ? MIN(span[1], span[2] - first) : span[1];
  if (!table->data) TASKS(task, rows * a->heads) {
    i64 row = row_number(a, first + task / a->heads, task % a->heads);
    posix_fadvise(table->file, table->offset + row * table->row_bytes, table->row_bytes, POSIX_FADV_WILLNEED);
  }
#endif
}

KERNEL(read_rows, ReadArgs) {
  const int *span = a->mailbox->span;
  const Table *table = &a->table;
  u8 bytes[table->row_bytes];
  TASKS(task, span[1] * a->heads) {
    i64 at = row_number(a, span[0] + task / a->heads, task % a->heads) * table->row_bytes;
    if (table->data) memcpy(bytes, table->data + at, sizeof bytes);
    else if (pread(table->file, bytes, sizeof bytes, table->offset + at) != table->row_bytes) a->mailbox->unread = 1;
    dequantize_row(table, bytes, a->out + (i64)task * table->columns);
  }
}
