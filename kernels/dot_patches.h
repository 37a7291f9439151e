// dot.h's add_group for many rows with AVX2, in patches of a few rows times a few vectors. A patch's eight sums advance
// side by side and share their loads. The integer products are exact and the fmas are the same, so no bit changes.
#pragma once

#define IN_PATCH(r, v) EIGHT(k_) for (int r = k_ / across, v = k_ % across, once_ = 1; once_; once_ = 0)

// `kind` is any group of the format, for its constants.
INLINE void add_patch(int across, int bits, Group kind, const Group *w, const Int8Block **x, real *sums) {
  const int count = 8 / kind.parts, together = 1 << (7 - bits);
  BOTH(part) if (part < kind.parts) {
    word products[4][4] = {0};
    if (bits == 4) {
      EIGHT(i) if (i / count == part) IN_PATCH(r, v)
        products[r][v] = add_pairs(products[r][v], w[v].q[i], x[r]->q[i], 0);
      IN_PATCH(r, v) products[r][v] = add_shorts(splat_word(0), products[r][v]);
    } else {
      EIGHT(i) if (i / count == part && i % together == 0) IN_PATCH(r, v)
        products[r][v] = dot_words(products[r][v], w[v].q + i, x[r]->q + i, together, kind.bias, bits);
    }
    IN_PATCH(r, v) {
      word input_sum = splat_word(x[r]->sums[kind.parts == 1 ? 2 : part]);
      real scale = splat(x[r]->scale), *sum = &SUM((sums + v), r);
      *sum = fused(w[v].scale[part] * scale, to_real(products[r][v] - kind.bias * input_sum), *sum);
      if (kind.has_minimum) *sum = fused(-w[v].minimum[part], scale * to_real(input_sum), *sum);
    }
  }
}

// Each block is unpacked whole first. The last patch is filled up with copies of the last row.
INLINE void multiply_in_patches(int type, Tile tile, int first, int end, Inputs x, Sums out) {
  const Group kind = unpack(type, vector_of(type, tile.bytes, 0), 0);
  const int groups = block_values(type) / 32, down = code_bits(type) == 4 ? 4 : 2, across = 8 / down;
  const int rows = CEIL(x.count, down) * down;
  SHARED real sums[CEIL(ROWS, 4) * 4 * VECTORS_A_TILE];
  SHARED Group weights[8][VECTORS_A_TILE];
  u32 offsets[CEIL(ROWS, 4) * 4];
  for (int r = 0; r < rows; r++) offsets[r] = x.offsets[MIN(r, x.count - 1)];
  memset(sums, 0, rows * sizeof out[0]);
  for (int at = first; at < end; at++) {
    const u8 *block = tile.bytes + at * 32 * block_bytes(type);
    UNROLL_NONE EACH_VECTOR(v) EIGHT(g) if (g < groups) {
      fetch_ahead(type, block, tile.later, v, g);
      weights[g][v] = unpack(type, vector_of(type, block, v), g);
    }
    UNROLL_NONE for (int g = 0; g < groups; g++)
      UNROLL_NONE for (int v = 0; v < VECTORS_A_TILE; v += across)
        UNROLL_NONE for (int r = 0; r < rows; r += down) {
          const Group *w = weights[g] + v;
          const Int8Block *inputs[4];
          FORGET(w);  // they would not all fit the registers
          FOUR(i) if (i < down) {
            inputs[i] = (const Int8Block *)(x.first + offsets[r + i]) + at * groups + g;
            FORGET(inputs[i]);
          }
          add_patch(across, code_bits(type), kind, w, inputs, &SUM((sums + v), r));
        }
  }
  memcpy(out, sums, x.count * sizeof out[0]);
}
