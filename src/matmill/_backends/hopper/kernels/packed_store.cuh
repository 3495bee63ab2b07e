// How the packed tile kernel stores aligned 16-bit results of a whole sum. Each warp transposes its own into its part
// of the buffer, and they leave by TMA while it multiplies the next tile. Gated results are transposed in registers.
//
// Constants: SAME_BIAS_ROWS, whether one row of the bias serves all of a tile.
#pragma once
#include "packed_multiply.cuh"

constexpr int OUT_PITCH = 32;  // a warp has 16 columns

// `n` is the warp's first column of the result.
DEVICE void store_by_tma(const Accumulators& accumulators, const Result& result, const TensorMap& map, const Task& task,
                         int n, u32 buffer) {
  const Tile tile = task.tile;
  const int last_m = task.end_row - 1, last_n = result.sizes.n - 1;
  if (lane() == 0) wait_for_stores<0>();
  __syncwarp();
  int columns[2];
  Real biases[2] = {};
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    columns[h] = min(n + 8 * h + lane() / 4, last_n);
    if (HAS_BIAS && SAME_BIAS_ROWS) biases[h] = real(*result.bias.at(tile.batch, 0, columns[h]));
  }
#pragma unroll
  for (int j = 0; j < OCTETS; j += 2) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Position<u32> at{tile.batch, min(tile.m + 8 * (j + i / 4) + lane() % 4 * 2 + i % 2, last_m),
                             columns[i % 4 / 2]};
      const Real c = HAS_C ? real(*result.c.at(at.batch, at.row, at.column)) : 0;
      const Real bias =
          HAS_BIAS && !SAME_BIAS_ROWS ? real(*result.bias.at(at.batch, at.row, at.column)) : biases[i % 4 / 2];
      const Term terms[PARTS] = {{accumulators[4 * j + i], 1, 1, c, bias}};
      values[i] = result.finish(terms, at).value;
    }
    u32 words[4];
#pragma unroll
    for (int w = 0; w < 4; ++w) words[w] = narrow_pair<Out>(values[2 * w], values[2 * w + 1]);
    const int row = 8 * j + lane() / 16 * 8 + lane() % 8;
    store_matrices_transposed(buffer + swizzled<OUT_PITCH>(row * OUT_PITCH + lane() / 8 % 2 * 16), words);
  }
  fence_async_proxy();
  __syncwarp();
  if (!Tiles::CUTS_ROWS || tile.m + TILE_M <= task.end_row) {
    if (lane() == 0 && n <= last_n)
      map.store(buffer, {n, tile.m, Tiles::CUTS_ROWS ? Batch{} : tile.batch}), commit_stores();
  } else {
#pragma unroll 1
    for (int offset = 16 * lane(); offset < (task.end_row - tile.m) * OUT_PITCH;
         offset += 512) {  // the next group's rows stay
      const int column = n + offset % OUT_PITCH / 2;
      if (column <= last_n)
        *reinterpret_cast<::uint4*>(result.out.at(tile.batch, tile.m + offset / OUT_PITCH, column)) =
            shared_at<::uint4>(buffer + swizzled<OUT_PITCH>(offset));
    }
  }
}

// A warp has 8 columns, from `n` on. They are whole 16 bytes of each row.
DEVICE void store_gated(const Accumulators& accumulators, const Result& result, const Task& task, int n) {
  if (n >= result.columns()) return;
  const Tile tile = task.tile;
  Real biases[PARTS] = {};
#pragma unroll
  for (int part = 0; HAS_BIAS && part < PARTS; ++part)
    biases[part] = real(*result.bias.at(result.of_weight(tile.batch, part), 0, n + lane() / 4));
  const int row = tile.m + lane() / 4, column = n + lane() % 4 * 2;
  const auto store = [&](const Matrix<Out>& x, Batch batch, int j, float upper, float lower) {
    const u32 pair = transposed_matrix(narrow_pair<Out>(upper, lower));
    if (row + 8 * j < task.end_row) *reinterpret_cast<u32*>(x.at(batch, row, 0) + column + 8 * j * x.row) = pair;
  };
#pragma unroll
  for (int j = 0; j < OCTETS; ++j) {
    Finished x[2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      Term terms[PARTS];
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        terms[part] = {accumulators[4 * j + 2 * part + e], 1, 1, 0, biases[part]};
      x[e] = result.finish(terms, Position<u32>{tile.batch, tile.m + 8 * j + lane() % 4 * 2 + e, n + lane() / 4});
    }
    store(result.out, tile.batch, j, x[0].value, x[1].value);
#pragma unroll
    for (u32 part = 0; HAS_SLOPES && part < 2; ++part)
      store(result.parts, {part, 0}, j, x[0].slopes[part], x[1].slopes[part]);
  }
}
