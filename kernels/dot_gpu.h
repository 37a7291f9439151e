// How a warp multiplies one run of a tile. dot.h includes it, and dot_cpu.h is its twin.
#pragma once

// Copies a segment's inputs into the warp's shared memory: one trip to the L2 cache, not one for each block and row.
// 16 bytes more keep the rows in different banks.
INLINE Inputs stage(Inputs x, int bytes) {
#ifdef INPUTS_ARE_SHARED
  return x;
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

// The same as add_block for each block of a segment. Where rows are tested one by one for whether they are in use,
// several groups are unpacked together, so that each test has more work behind it.
#define TOGETHER (ROW_STEP == 1 ? 2 : 1)

INLINE void add_segment(int type, const word *held, const word *halves, const u32 *book, int blocks, Inputs x,
    real *sums, Sums spare) {
  const int words = block_bytes(type) / 4, groups = block_values(type) / 32, all = segment_blocks(type) * groups;
  auto block = [&](int b) { return Packed{held + b * words, 1, halves[b], book}; };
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

// A lane takes a row of the tile, and holds a segment of it in its registers. Once it has asked for one, it calls
// `ready(is_last)`, which waits for the activations to exist, and says whether to go on after this segment.
template <class Ready>
INLINE void multiply_run(int type, Tile tile, int first, int end, Inputs x, Sums out, Ready ready) {
  const int words = block_bytes(type) / 4, segment = segment_blocks(type);
  real sums[ROWS] = {0};
  UNROLL_NONE for (int at = first; at < end; at += segment) {
    const u8 *bytes = tile.bytes + at * 32 * block_bytes(type);
    word held[52] = {0}, halves[8] = {0};
    EIGHT(b) if (b < segment && (b == 0 || at + b < end)) {
      const u8 *block = bytes + b * 32 * block_bytes(type);
      UNROLL for (int i = 0; i < 52; i++) if (i < words) held[b * words + i] = stream_word(block + 128 * i + 4 * LANE);
      if (block_bytes(type) % 4) halves[b] = stream_half(block + 128 * words + 2 * LANE);
    }
    if (!ready(at + segment >= end)) end = at + 1;
    Inputs staged = stage(advance(x, type, at), MIN(segment, end - at) * input_bytes(type));
    add_segment(type, held, halves, codebook_at(type, tile.near_codebook), end - at, staged, sums, out);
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
#define AND_WAIT , [](bool) { WAIT(); return true; }
