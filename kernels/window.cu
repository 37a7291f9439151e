// The steps around a window's passes. Orders and reports alternate between two buffers, so Python can work on one
// while the GPU uses the other.
#define BLOCK_THREADS 1024
#include "activations.h"
#include "courier.h"

INLINE void set_rows(Window *window, int rows) {
  window->drafts = MAX(0, window->drafts - (window->rows - rows));
  window->rows = rows;
}

// Copies Python's orders, which begin with the Window, and places that where the text stands.
KERNEL(open_window, OpenArgs) {
  WAIT();
  const int *orders = a->orders[a->courier->windows % 2];
  TASKS(task, CEIL(a->words, 1024)) {
    EACH(i, MIN(1024, a->words - 1024 * task)) a->copy[1024 * task + i] = fresh(int, orders + 1024 * task + i);
    SYNC();
    if (task || THREAD) continue;
    Window *window = (Window *)a->copy;
    window->position = a->cursor->position, window->replay = a->cursor->replay;
    if (window->continues) set_rows(window, a->cursor->ended ? 0 : MIN(window->rows, window->end - window->position));
    a->cursor->drafted = 0;
    a->courier->visited = 0, a->courier->routed_layer = -1, a->courier->opened = clock_ns();
  }
}

// The MTP layer's cell i holds the trunk's state at i and the token at i + 1.
INLINE void place_draft_layer(Window *draft, const Window *trunk, int cell, int rows, int streams) {
  *draft = *trunk;
  draft->position = cell, draft->rows = rows, draft->stream_rows = rows * streams;
  draft->drafts = 0, draft->head_first = 0, draft->head_rows = rows, draft->drawn_position = cell + 2;
  draft->vocab = trunk->draft_vocab, draft->state_first = -1, draft->embedded_first = 0, draft->carry = -1;
}

// Starts a step of the drafter, or without one the trunk: takes the last draft, and has the pool read the rows.
KERNEL(begin_pass, BeginArgs) {
  WAIT();
  Window *trunk = a->trunk;
  Cursor *cursor = a->cursor;
  TASKS(task, 1) {
    if (THREAD == 0) {
      int made = cursor->drafted, *span = a->courier->mailbox->span;
      if (made && made < trunk->rows) {
        if (cursor->confidence < trunk->draft_floor) set_rows(trunk, made);
        else a->tokens[trunk->position + made] = cursor->drawn[0];
      }
      if (a->draft) {
        place_draft_layer(a->draft, trunk, trunk->position + made - 1, made + 1 < trunk->rows, a->streams);
        a->draft->state_first = made ? 0 : -1;
        span[0] = trunk->position + made, span[1] = a->draft->rows, cursor->drafted++;
      } else {
        trunk->head_first = trunk->all_logits ? 0 : MAX(0, trunk->rows - trunk->drafts - 1);
        trunk->head_rows = trunk->rows - trunk->head_first;
        trunk->drawn_position = trunk->position + trunk->head_first + 1;
        span[0] = trunk->position, span[1] = trunk->rows, span[2] = trunk->prompt_end;
      }
    }
    post(a->courier, a->job);
    if (!a->draft) EACH(i, trunk->drafts) cursor->inputs[i] = fresh(int, a->tokens + trunk->drawn_position + i);
  }
}

KERNEL(post_job, PostArgs) {
  WAIT();
  TASKS(task, 1) post(a->courier, a->job);
}

// Brings rows that the pool has read into the GPU's memory.
KERNEL(receive, ReceiveArgs) {
  WAIT();
  await_pool(a->courier);
  int groups = a->out.width / 32, all = a->window->rows * groups;
  TASKS(task, CEIL(all, 32)) WARPS(item, MIN(32, all - 32 * task)) {
    int index = 32 * task + item;
    float values[SLOTS(32)];
    OWN(j, i, 32) values[j] = fresh(float, a->rows + 32 * (i64)index + i);
    publish(&a->out, index / groups, index % groups, values);
  }
}

// Keeps drawn tokens for as long as the drafts before them were right, and moves the cursor past what was.
INLINE void commit(const CloseArgs *a, Outcome *outcome) {
  const Window *trunk = a->trunk;
  Cursor *cursor = a->cursor;
  int kept = 0, ended = trunk->continues && cursor->ended;
  while (trunk->sample && trunk->rows && !ended) {
    int token = cursor->drawn[kept], position = trunk->drawn_position + kept++;
    a->tokens[position] = token, a->seen[token] += 2;
    for (int i = 0; i < 8; i++) ended |= token == trunk->stops[i] || position >= trunk->end;
    if (kept > trunk->drafts || token != cursor->inputs[kept - 1]) break;
  }
  int accepted = MAX(0, kept - 1), rows = trunk->rows - trunk->drafts + accepted, at_start = trunk->position == 0;
  cursor->position = trunk->position + rows, cursor->replay = accepted, cursor->ended = ended;
  Outcome result = {a->courier->opened, clock_ns(), cursor->position, trunk->rows, trunk->drafts, accepted, kept,
      ended};
  result.visits = a->courier->visited;
  *outcome = result;
  place_draft_layer(a->draft, trunk, trunk->position - 1 + at_start, rows - at_start, a->streams);
  a->draft->state_first = at_start - 1, a->draft->embedded_first = at_start, a->draft->carry = rows - 1;
}

// Commits the window, and reports what it routed to and what the cache now holds.
KERNEL(close_window, CloseArgs) {
  WAIT();
  TASKS(task, 1) {
    const Report *report = a->reports + a->courier->windows % 2;
    int visits = a->courier->visited, words = REPORTED_ROWS * a->used / 2;
    if (THREAD == THREADS - 1) commit(a, report->outcome);
    EACH(i, visits * (int)sizeof(Visit) / 8) ((i64 *)report->visits)[i] = ((const i64 *)a->courier->visits)[i];
    WARPS(visit, visits) LANES(i, CEIL(MIN(a->courier->visits[visit].rows, REPORTED_ROWS) * a->used, 2)) {
      ((u32 *)report->routing)[visit * words + i] = ((const u32 *)a->routing)[visit * words + i];
    }
    UNROLL_SOME EACH(i, CEIL(a->experts, 4)) {
      u32 four = 0;
      UNROLL for (int j = 0; j < 4; j++) four |= (u32)(a->table[4 * i + j] != 0) << 8 * j;
      ((u32 *)report->resident)[i] = four;
    }
    fence_for_host();
    SYNC();
    if (THREAD == 0) fresh(i64, &a->courier->mailbox->finished) = ++a->courier->windows;
  }
}
