// How scales reach the tile kernel's consumers. They may have any strides, so TMA cannot bring them.
//
//   scales                                    come by
//   of the whole sum                          SumScales: registers, loaded before the tile's first product
//   of blocks, for a row or a run of columns  BlockScales: registers, four steps at a time
//   of blocks, for each column                produce_column_scales(): a warp beside the producer, through the ring
#pragma once
#include "tile_ring.cuh"

// A row or a column of a tile, as the operands that have a value for each of those count it.
struct Line {
  Batch batch;
  int index;
};

// Line `offset` of the SIZE that a tile has from `first` on. Those past the `total` repeat the last.
template <int SIZE, bool IS_WEIGHT>
DEVICE Line line_of(const Result& result, Batch batch, int first, int offset, int total) {
  if (!IS_WEIGHT || !GATED) return {IS_WEIGHT ? result.of_weight(batch) : batch, min(first + offset, total - 1)};
  const int part = PAIRING == HALVES ? offset >= SIZE / 2 : offset & 1;
  const int own = PAIRING == HALVES ? offset - part * SIZE / 2 : offset >> 1;
  return {result.of_weight(batch, part), min((first >> 1) + own, (total >> 1) - 1)};
}
DEVICE Line row_of_tile(const Result& result, Tile tile, int offset) {
  return line_of<TILE_M, WEIGHT_IS_A>(result, tile.batch, tile.m, offset, result.sizes.m);
}
DEVICE Line column_of_tile(const Result& result, Tile tile, int offset) {
  return line_of<TILE_N, !WEIGHT_IS_A>(result, tile.batch, tile.n, offset, result.sizes.n);
}

// A tile's part of one row of values. Lane l holds columns 2l and 2l + 1 of each run of 64.
template <bool PRESENT, class T>
struct SameRows {
  static constexpr int RUNS = (TILE_N + 63) / 64;
  Pack<T, 2> runs[RUNS];

  // at(line) is the value for a column.
  template <class At>
  DEVICE void load(const Result& result, Tile tile, At&& at) {
    if constexpr (PRESENT) {
#pragma unroll
      for (int r = 0; r < RUNS; ++r) {
        const int column = 64 * r + 2 * lane();
        runs[r] = {at(column_of_tile(result, tile, column)), at(column_of_tile(result, tile, column + 1))};
      }
    }
  }

  // The tile's columns `first` + 8j + 2 (lane % 4) and the next. They lie in the run of `first`, unless it begins one.
  DEVICE auto pair(int first, int j) const {
    using Pair = Pack<decltype(widen(T())), 2>;
    if constexpr (!PRESENT) return Pair{};
    const int run = first / 64 + j / 8, holder = first % 64 / 2 + j % 8 * 4 + lane() % 4;
    Pack<T, 2> own = runs[0];
#pragma unroll
    for (int r = 1; r < RUNS; ++r)
      if (r == run) own = runs[r];
    return Pair{__shfl_sync(WHOLE_WARP, widen(own.at[0]), holder), __shfl_sync(WHOLE_WARP, widen(own.at[1]), holder)};
  }
};

// Row h of this thread's accumulators, where `warp_row` is its warp's first in the tile.
DEVICE Line row_of_thread(const Result& result, Tile tile, int warp_row, int h) {
  return row_of_tile(result, tile, warp_row + h / 2 * 64 + h % 2 * 8 + lane() / 4);
}
DEVICE const float* scale_of(const Scale& scale, Line line) { return scale.at(line.batch, line.index); }
DEVICE const float* scale_of_row(const Result& result, Tile tile, int warp_row, int h) {
  return scale_of(result.a_scale, row_of_thread(result, tile, warp_row, h));
}

// These are loads, as prefetches are not merged, and would queue up for the few cache lines that every block wants.
struct SumScales {
  float rows[2 * SLABS] = {};
  SameRows<B_SCALE == SCALES_SUM, float> columns;

  DEVICE SumScales(const Result& result, Tile tile, int warp_row) {
    columns.load(result, tile, [&](Line column) { return *scale_of(result.b_scale, column); });
#pragma unroll
    for (int h = 0; A_SCALE == SCALES_SUM && h < 2 * SLABS; ++h) rows[h] = *scale_of_row(result, tile, warp_row, h);
  }
};

// The four lanes that share two rows each load another step's scales. For b, the next four load the second wgmma's.
struct BlockScales {
  static constexpr bool OF_A = A_SCALE == SCALES_BLOCKS, OF_B = B_SCALE == SCALES_BLOCKS && !B_SCALE_BY_COLUMN;
  const Result& result;
  const float *rows[2], *columns;
  int next_step, last_step;
  float now[3] = {}, next[3] = {};

  DEVICE BlockScales(const Result& result, Tile tile, int warp_row, int begin, int end)
      : result(result),
        rows{scale_of_row(result, tile, warp_row, 0), scale_of_row(result, tile, warp_row, 1)},
        columns(scale_of(result.b_scale, column_of_tile(result, tile, lane() / 4 % 2 * WGMMA_N))),
        next_step(begin + lane() % 4),
        last_step(end - 1) {
    load();
  }

  DEVICE void load() {
    const u32 step = min(next_step, last_step);
    if (OF_A)
      next[0] = rows[0][step * result.a_scale.values.column], next[1] = rows[1][step * result.a_scale.values.column];
    if (OF_B) next[2] = columns[step * result.b_scale.values.column];
    next_step += 4;
  }

  // Called before every fourth step.
  DEVICE void advance() {
#pragma unroll
    for (int e = 0; e < 3; ++e) now[e] = next[e];
    load();
  }

  // The products of the two scales, for this thread's two rows.
  DEVICE Pack<float, 2> factors(u32 step, int wgmma) const {
    const float of_b = OF_B ? __shfl_sync(WHOLE_WARP, now[2], 4 * wgmma + step % 4) : 1;
    const auto of_row = [&](int h) { return OF_A ? __shfl_sync(WHOLE_WARP, now[h], step % 4, 4) * of_b : of_b; };
    return {of_row(0), of_row(1)};
  }
};

DEVICE void produce_column_scales(const Result& result, Tile tile, Ring& ring, int begin, int end) {
  const Scale& scale = result.b_scale;
  i64 block = begin * scale.values.column;
#pragma unroll 1
  for (int step = begin; step < end; ++step, ring.advance(), block += scale.values.column) {
    ring.empty(ring.stage).wait(ring.lap ^ 1);
#pragma unroll 2
    for (int j = 0; j < TILE_N; j += 32)
      if (TILE_N >= 32 || lane() < TILE_N)
        copy_async(ring.scales() + 4 * (j + lane()), scale_of(scale, column_of_tile(result, tile, j + lane())) + block);
    ring.full(ring.stage).arrive_after_copies();
  }
}
