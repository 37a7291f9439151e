// Draws the next token: penalties, temperature, top-k, top-p, min-p, then Gumbel-max. Constants: VOCAB.
#define BLOCK_THREADS 1024
#include "select.h"

#define SLICES CEIL(VOCAB, SLICE)
#define SLICES_A_TASK 32

// Noise that depends on (seed, position, token) alone, so the way a token was reached cannot change the draw.
INLINE u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

INLINE float uniform_noise(u64 seed, int position, int token) {
  u64 bits = scramble(scramble(seed + 0x9e3779b97f4a7c15ull) ^ ((u64)position << 32 | (u32)token));
  return ((float)(u32)(bits >> 32) + 0.5f) * 2.3283062e-10f;  // just under 2^-32, to stay below 1
}

INLINE float gumbel(float uniform) { return -logf(-log1pf(-uniform)); }

// More than `gumbel`, from the exponent alone. Few tokens could win even with this, and only they need the logarithms.
INLINE float above_gumbel(float uniform) { return (127 - (int)(float_bits(uniform) >> 23)) * 0.7f; }

INLINE int wants_mass(const SampleArgs *a, const SamplingArgs *how) {
  return a->window->draft_floor > 0 || (how->temperature > 0 && how->top_p < 1 && how->top_k <= 0);
}

// Penalties count the drafts before a row as drawn. A slice's peak and mass let the second kernel skip most scores.
KERNEL(score_tokens, SampleArgs) {
  int vocab = a->window->vocab, slices = CEIL(vocab, SLICE), parts = CEIL(slices, SLICES_A_TASK);
  WAIT();
  TASKS(task, a->window->sample * a->window->head_rows * parts) {
    int row = task / parts, first = task % parts * SLICES_A_TASK;
    const Text *text = text_of(a->window, row);
    const int *counts = a->seen + text->slot * VOCAB, *drafts = a->cursors[text->slot].inputs;
    SamplingArgs how = text->sampling;
    float warmth = how.temperature > 0 ? how.temperature : 1.0f;
    WARPS(item, MIN(SLICES_A_TASK, slices - first)) {
      int slice = first + item, at = slice * SLICE, seen[SLOTS(SLICE)];
      float scores[SLOTS(SLICE)], mass = 0;
      u32 largest = 0;
      OWN(j, i, SLICE) scores[j] = row_of(a->logits, row)[MIN(at + i, vocab - 1)] / a->logit_scale;
      OWN(j, i, SLICE) seen[j] = counts[MIN(at + i, vocab - 1)];
      for (int draft = 0; draft < row - text->first_row; draft++)
        OWN(j, i, SLICE) seen[j] += 2 * (drafts[draft] == at + i);
      OWN(j, i, SLICE) if (seen[j]) {
        scores[j] = scores[j] > 0 ? scores[j] / how.repetition_penalty : scores[j] * how.repetition_penalty;
        scores[j] -= (seen[j] > 1) * how.presence_penalty + seen[j] / 2 * how.frequency_penalty;
      }
      OWN(j, i, SLICE)
        a->scores[row * SLICES * SLICE + at + i] = scores[j] = at + i < vocab ? scores[j] / warmth : -1e30f;
      OWN(j, i, SLICE) largest = MAX(largest, sortable(scores[j]));
      float peak = unsorted(warp_max(largest));
      if (wants_mass(a, &how)) OWN(j, i, SLICE) mass += exponential(scores[j] - peak);
      mass = warp_sum(mass);
      if (LANE == 0) a->peaks[row * SLICES + slice] = peak, a->masses[row * SLICES + slice] = mass;
    }
  }
}

// Raises the list's floor to where the filters cut it.
INLINE void filter(Candidates *list, const SamplingArgs *how, float peak, float mass) {
  u32 ties;
  if (how->top_k > 0) {
    Candidates peaks = {list->peaks, 0, CEIL(list->count, SLICE), -INFINITY};
    list->floor = cut_at(peaks, how->top_k, 0, 0, &ties);  // k slices reach this, so k tokens do
    list->floor = cut_at(*list, how->top_k, 0, 0, &ties);
  }
  if (how->top_p < 1) {
    if (how->top_k > 0) {
      mass = 0;
      CANDIDATES(token, score, *list) mass += exponential(score - peak); END_CANDIDATES
      mass = block_sum(mass);
    } else {  // all the tokens below this together weigh less than what is cut
      list->floor = peak + logf(mass * (1 - how->top_p) / list->count);
    }
    const float whole = 2147483648.0f;  // integer weights add up the same in any order
    list->floor = cut_at(*list, MAX(1u, (u32)(how->top_p * whole)), whole / mass, peak, &ties);
  }
  if (how->min_p > 0) list->floor = MAX(list->floor, peak + logf(how->min_p));
}

// A task is one row. The confidence is the probability of the likeliest token, before any filter.
KERNEL(draw_token, SampleArgs) {
  SHARED float peaks[SLICES];
  int vocab = a->window->vocab, slices = CEIL(vocab, SLICE);
  WAIT();
  TASKS(row, a->window->sample * a->window->head_rows) {
    const Text *text = text_of(a->window, row);
    Cursor *cursor = a->cursors + text->slot;
    SamplingArgs how = text->sampling;
    int own = row - text->first_row, position = text->drawn_position + own;
    u32 best = 0, from_end = 1;
    EACH(slice, slices) peaks[slice] = a->peaks[row * SLICES + slice], best = MAX(best, sortable(peaks[slice]));
    float peak = unsorted(block_max(best)), mass = 0;
    if (wants_mass(a, &how)) {
      EACH(slice, slices) mass += a->masses[row * SLICES + slice] * exponential(peaks[slice] - peak);
      mass = block_sum(mass);
    }
    Candidates list = {a->scores + row * SLICES * SLICE, peaks, vocab, how.temperature > 0 ? -INFINITY : peak};
    if (how.temperature > 0) filter(&list, &how, peak, mass);
    best = 0;
    CANDIDATES(token, score, list) {
      float uniform = uniform_noise(how.seed, position, token);
      if (how.temperature > 0 && sortable(score - peak + above_gumbel(uniform)) < best) continue;
      u32 key = sortable(how.temperature > 0 ? score - peak + gumbel(uniform) : score);
      if (key > best) best = key, from_end = vocab - token;
    } END_CANDIDATES
    u32 winner = block_max(best);
    int token = vocab - block_max(best == winner ? from_end : 0u);
    if (THREAD == 0) cursor->drawn[own] = token;
    if (THREAD == 0 && own == 0) cursor->confidence = mass > 0 ? 1 / mass : 1.0f;
  }
}
