// The steps around a window's passes, which know where each text stands.
#define BLOCK_THREADS 1024
#include "courier.h"

#define BEFORE 8  // tokens that a note has before a text's rows, for the n-grams
#define COPY_WORDS(to, from, bytes) EACH(i_, (int)(bytes) / 4) ((int *)(to))[i_] = fresh(int, (const int *)(from) + i_)

INLINE int *tokens_of(const WindowArgs *a, const Text *text) {
  return a->tokens.ids + (i64)text->slot * a->tokens.room;
}

INLINE void set_rows(Text *text, int rows) {
  text->drafts = MAX(0, text->drafts - (text->rows - rows));
  text->rows = rows;
}

// Copies Python's orders, which begin with the Window, and places each text where it stands.
KERNEL(open_window, WindowArgs) {
  WAIT();
  Courier *courier = a->courier;
  const int *orders = a->orders[courier->windows % 2];
  TASKS(task, CEIL(a->order_words, 1024)) {
    COPY_WORDS((int *)a->whole + 1024 * task, orders + 1024 * task, 4 * MIN(1024, a->order_words - 1024 * task));
    SYNC();
    if (task) continue;
    EACH(t, a->whole->texts) {
      Text *text = a->whole->text + t;
      courier->outcome.results[t].count = 0;
      if (!a->cursors || !a->whole->continues) continue;
      const Cursor *cursor = a->cursors + text->slot;
      text->position = cursor->position, text->replay = cursor->replay;
      set_rows(text, cursor->ended ? 0 : MIN(text->rows, text->end - text->position));
    }
    if (THREAD) continue;
    courier->visited = courier->drafted = courier->untaken = courier->parts = courier->announced = 0;
    courier->routed_layer = -1, courier->outcome.opened = clock_ns();
  }
}

// Puts the drafter's last guesses after their texts, or ends a text's rows where the drafter was unsure.
INLINE void take_drafts(const WindowArgs *a) {
  int made = a->courier->drafted;
  if (a->courier->untaken) EACH(t, a->whole->texts) {
    Text *text = a->whole->text + t;
    const Cursor *cursor = a->cursors + text->slot;
    if (!text->mtp || made >= text->rows) continue;
    if (cursor->confidence < a->whole->draft_floor) set_rows(text, made);
    else tokens_of(a, text)[text->position + made] = cursor->drawn[0];
  }
  SYNC();
  if (THREAD == 0) a->courier->untaken = 0;
}

// One thread lays the texts' rows end to end.
INLINE void pack(Window *window, int streams) {
  int rows = 0;
  for (int t = 0; t < window->texts; t++) window->text[t].first_row = rows, rows += window->text[t].rows;
  window->rows = window->head_rows = rows, window->stream_rows = rows * streams, window->head_first = 0;
}

// Tells the pool's reader which tokens the pass has: those `ahead` of where each text stands.
INLINE void ask_for_rows(const WindowArgs *a, const Window *window, int ahead) {
  Mailbox *mailbox = a->courier->mailbox;
  EACH(t, window->texts) {
    Span span = {window->text[t].slot, window->text[t].position + ahead, window->text[t].rows};
    mailbox->spans[t] = span;
  }
  if (THREAD == 0) mailbox->rows = window->rows, mailbox->prompt_end = window->prompt_end;
  post(a->courier, a->job);
}

// Starts a step of the drafter. Its cell i holds the trunk's state at i and the token at i + 1.
KERNEL(begin_step, WindowArgs) {
  SHARED int last_rows[MOST_TEXTS];
  WAIT();
  TASKS(task, 1) {
    int made = a->courier->drafted;
    EACH(t, MOST_TEXTS) last_rows[t] = made ? a->draft->text[t].first_row : -1;
    take_drafts(a);
    COPY_WORDS(a->draft, a->whole, sizeof(Window));
    SYNC();
    EACH(t, a->whole->texts) {
      Text *text = a->draft->text + t;
      text->rows = text->mtp && made + 1 < text->rows, text->drafts = 0, text->position += made - 1;
      text->drawn_position = text->position + 2, text->first_state = last_rows[t], text->carry = -1;
    }
    SYNC();
    if (THREAD == 0) {
      pack(a->draft, a->streams);
      for (int t = 0; t < a->whole->texts; t++) a->draft->text[t].first_embedded = a->draft->text[t].first_row;
      a->draft->vocab = a->whole->draft_vocab, a->courier->drafted = made + 1, a->courier->untaken = 1;
    }
    SYNC();
    ask_for_rows(a, a->draft, 1);
  }
}

// One part of a cut window. It goes on as if all before it had held, unless this stage has seen that fail.
INLINE Text part_of(const WindowArgs *a, Text text, int part) {
  if (!a->whole->cuts[0]) return text;
  int before = part ? a->whole->cuts[part - 1] : 0, end = a->whole->cuts[part] ? a->whole->cuts[part] : CUT_ROWS;
  int failed = a->cursors && a->courier->parts && !a->cursors[text.slot].held;
  text.rows = failed ? 0 : MAX(0, MIN(text.rows, end) - before), text.drafts = MAX(0, text.rows - 1);
  if (part) text.position += before, text.replay = text.logged = before - 1;
  return text;
}

// Goes through the tokens that a note has of each text.
#define NOTED_TOKENS(t, at, position, window, texts_)                                            \
  EACH(i_, (window)->texts * 16) for (int t = i_ / 16, at = i_ % 16, once_ = 1; once_; once_ = 0) \
    for (int position = texts_[t].position - BEFORE + at; position >= 0 && at < BEFORE + texts_[t].rows; position = -1)

// The last stage tells the first what the next part's rows are.
KERNEL(announce, WindowArgs) {
  SHARED Text texts[MOST_TEXTS];
  WAIT();
  TASKS(task, 1) {
    int part = a->courier->announced;
    Note *note = a->notes_out + MOST_PARTS * a->whole->turn + part;
    take_drafts(a);
    EACH(t, a->whole->texts) note->text[t] = texts[t] = part_of(a, a->whole->text[t], part);
    fence_for_host();
    SYNC();
    NOTED_TOKENS(t, at, position, a->whole, texts) note->tokens[t][at] = fresh(int, tokens_of(a, texts + t) + position);
    if (THREAD == 0) a->courier->announced = part + 1;
  }
}

// Starts the trunk on the window's next part. If a later part has no rows, its other kernels may be skipped.
KERNEL(begin_trunk, WindowArgs) {
  SHARED Note note;
  WAIT();
  Window *trunk = a->trunk;
  TASKS(task, 1) {
    int part = a->courier->parts, box = MOST_PARTS * a->whole->turn + part;
    int told = !a->cursors && a->whole->announced;
    if (told) COPY_WORDS(&note, a->notes_in + box, sizeof note);
    take_drafts(a);
    COPY_WORDS(trunk, a->whole, sizeof(Window));
    SYNC();
    if (told) COPY_WORDS(a->notes_out + box, &note, sizeof note);
    if (told) NOTED_TOKENS(t, at, position, trunk, note.text)
      tokens_of(a, note.text + t)[position] = note.tokens[t][at];
    EACH(t, trunk->texts) {
      Text text = told ? note.text[t] : part_of(a, trunk->text[t], part);
      text.drawn_position = text.position + text.rows - text.drafts;
      trunk->text[t] = text;
    }
    SYNC();
    if (THREAD == 0) {
      pack(trunk, a->streams);
      if (!trunk->all_logits && !trunk->continues) trunk->head_first = trunk->rows - trunk->text->drafts - 1;
      trunk->head_rows -= trunk->head_first, trunk->part = part;
      a->courier->parts = part + 1, a->courier->outcome.began[part] = a->courier->outcome.ended[part] = clock_ns();
    }
    SYNC();
    if (trunk->rows || !part) ask_for_rows(a, trunk, 0);
    if (a->cursors) EACH(i, trunk->texts * WINDOW_ROWS) {
      const Text *text = trunk->text + i / WINDOW_ROWS;
      int draft = i % WINDOW_ROWS;  // a part's last token must also be the one that the next starts from
      if (draft < text->drafts + (trunk->cuts[part] > 0))
        a->cursors[text->slot].inputs[draft] = fresh(int, tokens_of(a, text) + text->drawn_position + draft);
    }
  }
}

// Keeps a text's drawn tokens for as long as the drafts before them were right, and returns the rows that stand.
INLINE int keep(const WindowArgs *a, const Text *text, Result *result) {
  Cursor *cursor = a->cursors + text->slot;
  int kept = 0, ended = 0, right = a->trunk->sample;
  for (; right && !ended && kept <= text->drafts; kept++) {
    int token = cursor->drawn[kept], position = text->drawn_position + kept;
    tokens_of(a, text)[position] = result->tokens[result->count++] = token;
    a->seen[text->slot * a->trunk->vocab + token] += 2;
    for (int i = 0; i < 8; i++) ended |= token == text->stops[i] || position >= text->end;
    right = token == cursor->inputs[kept];
  }
  int accepted = MAX(0, kept - 1), rows = text->rows - text->drafts + accepted;
  cursor->position = text->position + rows, cursor->replay = text->logged ? text->logged + kept : accepted;
  cursor->ended = ended, cursor->held = right && !ended;
  return rows;
}

// Moves each cursor past what was right, and sets the MTP layer to fill its cells for those rows.
KERNEL(commit, WindowArgs) {
  WAIT();
  TASKS(task, 1) {
    COPY_WORDS(a->draft, a->trunk, sizeof(Window));
    SYNC();
    EACH(t, a->trunk->texts) {
      Text *text = a->draft->text + t;
      Result *result = a->courier->outcome.results + t;
      const Cursor *cursor = a->cursors + text->slot;
      int rows = text->rows ? keep(a, text, result) : 0, first = text->first_row, at_start = text->position == 0;
      result->position = cursor->position, result->replay = cursor->replay, result->ended = cursor->ended;
      result->rows = a->whole->text[t].rows;
      text->position += at_start - 1, text->rows = rows - at_start, text->drafts = 0;
      text->first_state = at_start ? first : -1, text->second_state = text->first_embedded = first + at_start;
      text->carry = rows ? first + rows - 1 : -1;
    }
    SYNC();
    if (THREAD) continue;
    pack(a->draft, a->streams);
    a->courier->outcome.ended[a->trunk->part] = clock_ns();
  }
}
