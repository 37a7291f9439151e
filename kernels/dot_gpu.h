// How a warp multiplies one run of a tile. dot.h includes it, and dot_cpu.h is its twin.
#pragma once

// A block copies a format's codebook to shared memory, if it belongs there. Returns whether it did.
INLINE bool load_codebook(int type, u32 *near) {
#define TYPE(name) if (is_near(name) && type == name) return copy_codebook(name, near), true;
  TYPES
#undef TYPE
  return false;
}

// Copies a segment's inputs into the warp's shared memory: one trip to the L2 cache, not one for each block and row.
// 16 bytes more keep the rows in different banks.
INLINE Inputs stage(int type, Inputs x, int bytes) {
#ifdef INPUTS_ARE_SHARED
  return Inputs{x.first, is_float(type) ? x.offsets : 0, x.stride, x.count};
#else
  SHARED uint4 staged[THREADS / WARP][ROWS][8 * sizeof(Int8Block) / 16 + 1];
  SYNC_WARP();
  if (16 * LANE < bytes) UNROLL for (int r = 0; r < ROWS; r++) if (r < x.count)
    start_copy(&staged[THREAD / WARP][r][LANE], x.first + x.offsets[r] + 16 * LANE, ROW_STEP > 1);
  finish_copies();
  SYNC_WARP();
  return Inputs{(const u8 *)staged[THREAD / WARP], 0, sizeof staged[0][0], x.count};
#endif
}

#define BY_EIGHTS (ROWS == 8 && ARCH >= 750)
#if BY_EIGHTS
#include "dot_eights.h"
#endif

// A lane takes a row of the tile, and holds a step of it in its registers. With READS_AHEAD it holds the next one too.
struct Held { word words[52], halves[8]; const word *in_place; };

#ifdef READS_AHEAD
INLINE int step_blocks(int type) { return CEIL(segment_blocks(type), is_float(type) ? 1 : 2); }
INLINE bool holds_two(int type) { return step_blocks(type) * block_bytes(type) <= 72; }
INLINE bool is_held(int type) { return block_bytes(type) <= 160; }  // a larger one would crowd out other registers
#else
INLINE int step_blocks(int type) { return segment_blocks(type); }
INLINE bool holds_two(int) { return false; }
INLINE bool is_held(int) { return true; }
#endif

INLINE Held fetch(int type, Tile tile, int at, int end) {
  const int words = block_bytes(type) / 4;
  Held held = {};
  EIGHT(b) if (b < step_blocks(type) && (b == 0 || at + b < end)) {
    const u8 *block = tile.bytes + (at + b) * 32 * block_bytes(type);
    held.in_place = (const word *)block + LANE, assume_global(block);
    UNROLL for (int i = 0; i < 52; i++) if (i < words && is_held(type))
      held.words[b * words + i] = stream_word(block + 128 * i + 4 * LANE);
    if (block_bytes(type) % 4) held.halves[b] = stream_half(block + 128 * words + 2 * LANE);
  }
  return held;
}

// The same as add_block for each block of a step. Where rows are tested one by one for whether they are in use,
// several groups are unpacked together, so that each test has more work behind it.
#define TOGETHER (ROW_STEP == 1 ? 2 : 1)

INLINE void add_step(int type, const Held &held, const u32 *book, int blocks, Inputs x, real *sums, Sums spare) {
  const int words = block_bytes(type) / 4, groups = block_values(type) / 32, all = step_blocks(type) * groups;
  auto block = [&](int b) {
    return Packed{is_held(type) ? held.words + b * words : held.in_place, is_held(type) ? 1 : 32, held.halves[b], book};
  };
  if (is_float(type)) {
    BOTH(b) if (b < all && (b == 0 || b < blocks)) add_block(type, block(b), advance(x, type, b), sums);
    return;
  }
  UNROLL for (int g = 0; g < 8; g += TOGETHER) if (g < all && (g < groups || g / groups < blocks)) {
    Group weights[TOGETHER];
    UNROLL for (int i = 0; i < TOGETHER; i++) weights[i] = unpack(type, block((g + i) / groups), (g + i) % groups);
#if BY_EIGHTS
    add_group_to_eight(weights[0], x, g, sums, (uint4 *)spare);
#else
    EACH_ROW(r, x.count) UNROLL for (int i = 0; i < TOGETHER; i++) {
      real sum = add_group(sums[r], weights + i, (const Int8Block *)input_row(x, r) + g + i);
      sums[r] = (g + i) / groups == g / groups || (g + i) / groups < blocks ? sum : sums[r];
    }
#endif
  }
}

// Once it has asked for its first weights, it calls `ready`, which waits for the activations to exist. If it rehearses,
// it has by then been through one step for nothing, to bring the code into the caches.
template <class Ready>
INLINE void multiply_run(int type, Tile tile, int first, int end, Inputs x, Sums out, Ready ready) {
  const int step = step_blocks(type);
  real sums[ROWS] = {0};
  Held next = {};
  if (first >= end) ready();
  else if (holds_two(type)) next = fetch(type, tile, first, end);
  ROLLED for (int turn = first - (ARCH >= 900 && tile.rehearses && first < end) * step; turn < end; turn += step) {
    int at = MAX(turn, first);
    Held held = holds_two(type) ? next : fetch(type, tile, at, end);
    if (holds_two(type) && turn + step < end) next = fetch(type, tile, turn + step, end);
    if (turn == first) {
      ready();
      UNROLL for (int r = 0; r < ROWS; r++) sums[r] = 0;
    }
    Inputs staged = stage(type, advance(x, type, at), MIN(step, end - at) * input_bytes(type));
    add_step(type, held, codebook_at(type, tile.near_codebook), end - at, staged, sums, out);
  }
#if BY_EIGHTS
  if (!is_float(type)) return store_eight(sums, out);
#endif
  EACH_ROW(r, x.count) out[r][LANE] = sums[r];
}

// On a GPU, `multiply` takes that function as one more argument.
#define TAKES_READY template <class Ready> INLINE
#define READY_PARAMETER , Ready ready
#define READY , ready
#define AND_WAIT , [] { WAIT(); }
