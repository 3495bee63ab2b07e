// The plain kernel: any type, any strides and any sizes, on any NVIDIA GPU, with no tensor cores.
// A block computes 32 x 32 sums at a time, and each of its 256 threads four of them. A gate and its up take turns along
// the columns.
//
// Constants: A_GROUP_K and B_GROUP_K, the terms that share a block scale. right.h defines Right, the type of b.
#include "right.h"
#include "tables.cuh"

constexpr int TILE = 32, THREADS = 256, PER_THREAD = TILE * TILE / THREADS;

using Panel = Dot[TILE][TILE + 1];

// Fills it with at(i, j), from `row` and `column` on. Neighbouring threads lie along a row, or else along a column.
template <class At>
DEVICE void load_panel(Panel& panel, bool along_rows, i64 row, i64 column, i64 rows, i64 columns, At&& at) {
#pragma unroll
  for (int turn = 0; turn < PER_THREAD; ++turn) {
    const int e = turn * THREADS + threadIdx.x;
    const int i = along_rows ? e / TILE : e % TILE, j = along_rows ? e % TILE : e / TILE;
    panel[i][j] = row + i < rows && column + j < columns ? at(row + i, column + j) : 0;
  }
}

// The rest of the kernel asks these three of a factor. The second of each is for a packed weight.
template <class T>
DEVICE bool lies_along_rows(const Matrix<const T>& x) {
  return abs(x.column) <= abs(x.row);
}
template <class Weight>
DEVICE bool lies_along_rows(const Weight&) {
  return false;
}
template <class T>
DEVICE Dot element(const Matrix<const T>& x, BatchOf<u64> batch, i64 i, i64 j) {
  return widen(*x.at(batch, i, j));
}
template <class Weight>
DEVICE Dot element(const Weight& x, BatchOf<u64> batch, i64 k, i64 n) {
  return x.element(batch, n, k);
}
template <class T>
DEVICE Matrix<const T> factor_of(const Entry& entry, int at, const Matrix<const T>& common) {
  return Tiles::HAS_ENTRIES ? entry.matrix<const T>(at) : common;
}
template <class Weight>
DEVICE Weight factor_of(const Entry&, int, const Weight& common) {
  return common;
}

// One tile, with the sum from `k_begin` to `k_end`.
DEVICE void multiply(const Matrix<const In>& a, const Right& b, const Result& result, BatchOf<u64> batch, i64 row,
                     i64 column, i64 k_begin, i64 k_end) {
  __shared__ Panel a_panel, b_panel;
  const Sizes& sizes = result.sizes;
  const int i = threadIdx.x / TILE * PER_THREAD, j = threadIdx.x % TILE;
  Accumulator accumulators[PER_THREAD] = {};
  for (i64 k = k_begin; k < k_end; k += TILE) {
    load_panel(a_panel, lies_along_rows(a), row, k, sizes.m, k_end,
               [&](i64 y, i64 x) { return element(a, batch, y, x); });
    load_panel(b_panel, lies_along_rows(b), k, column, k_end, sizes.n,
               [&](i64 y, u64 x) { return element(b, result.of_weight(batch, x % PARTS), y, x / PARTS); });
    __syncthreads();
    Dot dots[PER_THREAD] = {};  // many short dot products lose less to rounding than one long one
#pragma unroll
    for (int e = 0; e < TILE * PER_THREAD; ++e)
      dots[e % PER_THREAD] += a_panel[i + e % PER_THREAD][e / PER_THREAD] * b_panel[e / PER_THREAD][j];
#pragma unroll
    for (int e = 0; e < PER_THREAD; ++e) {
      if constexpr (SCALED_BLOCKS) {
        const i64 own_row = min(row + i + e, sizes.m - 1), own_column = min(column + j, sizes.n - 1) / PARTS;
        const float of_a = A_SCALE == SCALES_BLOCKS ? *result.a_scale.at(batch, own_row, k / A_GROUP_K) : 1;
        const float of_b = B_SCALE == SCALES_BLOCKS
                               ? *result.b_scale.at(result.of_weight(batch, j % PARTS), own_column, k / B_GROUP_K)
                               : 1;
        accumulators[e] += signed_value(dots[e]) * (of_a * of_b);
      } else {
        accumulators[e] += dots[e];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int e = 0; e < PER_THREAD; ++e) {
    Accumulator both[PARTS] = {accumulators[e]};
    if (GATED) both[PARTS - 1] = __shfl_down_sync(WHOLE_WARP, accumulators[e], 1);
    const Position<u64> at{batch, row + i + e, (column + j) / PARTS};
    if (at.row < sizes.m && column + j < sizes.n && j % PARTS == 0)
      result.store(Tiles::CUTS_SUM && k_begin == k_end ? Finished{} : result.finish(both, at), at);
  }
}

template <class Scheduler>
DEVICE void multiply_all(const Matrix<const In>& a, const Right& b, const Result& result, const Scheduler& tiles) {
  const Sizes& sizes = result.sizes;
  if constexpr (Scheduler::HAS_TABLES) {
    for (u32 index = blockIdx.x, count = tiles.count(sizes, TILE); index < count; index += gridDim.x) {
      const Task task = tiles.template task<TILE, 1>(sizes, TILE, index);
      const Entry& entry = tiles.entries[task.entry];
      multiply(factor_of(entry, Entry::A, a), factor_of(entry, Entry::B, b), tiles.result_of(result, task),
               {0, task.tile.batch.inner}, task.tile.m, task.tile.n, task.k_begin, task.k_end);
    }
  } else {
    const u64 tiles_m = (sizes.m + TILE - 1) / TILE, tiles_n = (sizes.n + TILE - 1) / TILE;
    for (u64 index = blockIdx.x; index < sizes.outer * sizes.inner * tiles_m * tiles_n; index += gridDim.x)
      if (const auto batch = sizes.batch(index / tiles_n / tiles_m); !result.skips(batch))
        multiply(a, b, result, batch, index / tiles_n % tiles_m * TILE, index % tiles_n * TILE, 0, sizes.k);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    plain(const Matrix<const In> a, const Right b, const __grid_constant__ Result result, const Tiles tables) {
  wait_for_predecessor();
  admit_successor();
  multiply_all(a, b, result, tables);
}
