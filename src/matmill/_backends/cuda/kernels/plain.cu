// The plain kernel: any type, any strides and any sizes, on any NVIDIA GPU, with no tensor cores.
// A block computes 32 x 32 sums at a time, and each of its 256 threads four of them. A gate and its up take turns along
// the columns.
//
// Constants: A_GROUP_K and B_GROUP_K, the terms that share a block scale, and TERMS_AT_ONCE. A short last step is
// rounded up to a multiple of those. right.h defines Right, the type of b.
#include "right.h"
#include "tables.cuh"

constexpr int TILE = 32, THREADS = 256, WARPS = THREADS / 32, PER_THREAD = TILE * TILE / THREADS;

using Panel = Dot[TILE][TILE + 1];

// Which elements of a panel a thread brings. Its warp lies along a row or a column, and takes every eighth of those.
struct Share {
  int i, j, down, across;  // the first element, and the distance to the next

  DEVICE explicit Share(bool along_rows)
      : i(along_rows ? threadIdx.x / 32 : lane()),
        j(along_rows ? lane() : threadIdx.x / 32),
        down(along_rows ? WARPS : 0),
        across(WARPS - down) {}

  // Takes at(turn) for the elements within so many rows and columns, and zero for the others.
  template <class At>
  DEVICE void load(Dot (&values)[PER_THREAD], int rows, int columns, At&& at) const {
    const int left = i >= rows || j >= columns ? 0 : down ? rows - i : columns - j;
#pragma unroll
    for (int turn = 0; turn < PER_THREAD; ++turn) values[turn] = turn * WARPS < left ? at(turn) : 0;
  }

  DEVICE void store(const Dot (&values)[PER_THREAD], Panel& panel) const {
#pragma unroll
    for (int turn = 0; turn < PER_THREAD; ++turn) panel[i + turn * down][j + turn * across] = values[turn];
  }
};

DEVICE int within_tile(i64 begin, i64 end) { return min(end - begin, i64(TILE)); }

// Reads a thread's share of a packed weight, or else of a matrix, panel after panel along K.
template <class Weight>
struct Reader {
  const Weight& x;
  BatchOf<u64> batch;
  i64 k, n;  // of the first element
  int down, across;

  DEVICE Dot operator()(int turn) const { return x.element(batch, n + turn * across, k + turn * down); }
  DEVICE void advance(int rows, int) { k += rows; }
};
template <class T>
struct Reader<Matrix<const T>> {
  const T* first;
  i64 row, column, stride;

  DEVICE Reader(const Matrix<const T>& x, BatchOf<u64> batch, i64 i, i64 j, int down, int across)
      : first(x.at(batch, i, j)), row(x.row), column(x.column), stride(down * x.row + across * x.column) {}
  DEVICE Dot operator()(int turn) const { return widen(first[turn * stride]); }
  DEVICE void advance(int rows, int columns) { first += rows * row + columns * column; }
};

// The rest of the kernel asks these two of a factor. The second of each is for a packed weight.
template <class T>
DEVICE bool lies_along_rows(const Matrix<const T>& x) {
  return abs(x.column) <= abs(x.row);
}
template <class Weight>
DEVICE bool lies_along_rows(const Weight&) {
  return false;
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
  const Share in_a(lies_along_rows(a)), in_b(lies_along_rows(b));
  const u64 x = column + in_b.j;
  const auto weight = result.of_weight(batch, x % PARTS);
  Reader<Matrix<const In>> from_a{a, batch, row + in_a.i, k_begin + in_a.j, in_a.down, in_a.across};
  Reader<Right> from_b{b, weight, k_begin + in_b.i, i64(x / PARTS), in_b.down, in_b.across / PARTS};
  Dot next_a[PER_THREAD], next_b[PER_THREAD];
  const auto load = [&](i64 k) {
    if (k >= k_end) return;
    in_a.load(next_a, within_tile(row, sizes.m), within_tile(k, k_end), from_a);
    in_b.load(next_b, within_tile(k, k_end), within_tile(column, sizes.n), from_b);
    from_a.advance(0, TILE);
    from_b.advance(TILE, 0);
  };
  load(k_begin);
  for (i64 k = k_begin; k < k_end; k += TILE) {
    in_a.store(next_a, a_panel);
    in_b.store(next_b, b_panel);
    __syncthreads();
    load(k + TILE);             // they arrive while this step multiplies
    Dot dots[PER_THREAD] = {};  // many short dot products lose less to rounding than one long one
#pragma unroll
    for (int term = 0; term < TILE; ++term) {
      if (term % TERMS_AT_ONCE == 0 && term >= within_tile(k, k_end)) break;
#pragma unroll
      for (int e = 0; e < PER_THREAD; ++e) dots[e] += a_panel[i + e][term] * b_panel[term][j];
    }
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
    for (u64 index = blockIdx.x; index < sizes.outer * sizes.inner * tiles_m * tiles_n; index += gridDim.x) {
      const u64 band = index / tiles_n, product = band / tiles_m;  // a remainder would cost another division
      const i64 row = (band - product * tiles_m) * TILE, column = (index - band * tiles_n) * TILE;
      if (const auto batch = sizes.batch(product); !result.skips(batch))
        multiply(a, b, result, batch, row, column, 0, sizes.k);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    plain(const Matrix<const In> a, const Right b, const __grid_constant__ Result result, const Tiles tables) {
  wait_for_predecessor();
  admit_successor();
  multiply_all(a, b, result, tables);
}
