// The plain kernel: any type, any strides and any sizes, on any NVIDIA GPU, with no tensor cores.
// A block computes 32 x 32 results at a time, and each of its 256 threads four of them.
//
// Constants: A_GROUP_K and B_GROUP_K, the terms that share a block scale; those of packed.cuh if b is packed.
#include "tables.cuh"
#ifdef CODE_VALUES
#include "packed.cuh"
using Right = Packed;
#else
using Right = Matrix<const InB>;
#endif

constexpr int TILE = 32, THREADS = 256, PER_THREAD = TILE * TILE / THREADS;

using Panel = Dot[TILE][TILE + 1];

// Reads TILE x TILE elements from (row, column) on, with neighbouring threads along the smaller stride.
template <class T>
DEVICE void load_panel(Panel& panel, const Matrix<const T>& x, BatchOf<u64> batch, i64 row, i64 column, i64 rows,
                       i64 columns) {
  const bool along_rows = abs(x.column) <= abs(x.row);
#pragma unroll
  for (int part = 0; part < PER_THREAD; ++part) {
    const int e = part * THREADS + threadIdx.x;
    const int i = along_rows ? e / TILE : e % TILE, j = along_rows ? e % TILE : e / TILE;
    panel[i][j] = row + i < rows && column + j < columns ? widen(*x.at(batch, row + i, column + j)) : 0;
  }
}

#ifdef CODE_VALUES
DEVICE void load_panel(Panel& panel, const Packed& b, BatchOf<u64> batch, i64 k, i64 column, i64 terms, i64 columns) {
#pragma unroll
  for (int part = 0; part < PER_THREAD; ++part) {
    const int e = part * THREADS + threadIdx.x, i = e % TILE, j = e / TILE;
    panel[i][j] = k + i < terms && column + j < columns ? b.element(batch, column + j, k + i) : 0;
  }
}
DEVICE Packed right_of(const Entry&, const Packed& b) { return b; }
#else
DEVICE Right right_of(const Entry& entry, const Right& b) {
  return FORM == LIST ? entry.matrix<const InB>(Entry::B) : b;
}
#endif

// One tile, with the sum from `k_begin` to `k_end`.
DEVICE void multiply(const Matrix<const In>& a, const Right& b, const Result& result, BatchOf<u64> batch, i64 row,
                     i64 column, i64 k_begin, i64 k_end) {
  __shared__ Panel a_panel, b_panel;
  const Sizes& sizes = result.sizes;
  const int i = threadIdx.x / TILE * PER_THREAD, j = threadIdx.x % TILE;
  Accumulator accumulators[PER_THREAD] = {};
  for (i64 k = k_begin; k < k_end; k += TILE) {
    load_panel(a_panel, a, batch, row, k, sizes.m, k_end);
    load_panel(b_panel, b, batch, k, column, k_end, sizes.n);
    __syncthreads();
    Dot parts[PER_THREAD] = {};  // many short dot products lose less to rounding than one long one
#pragma unroll
    for (int e = 0; e < TILE * PER_THREAD; ++e)
      parts[e % PER_THREAD] += a_panel[i + e % PER_THREAD][e / PER_THREAD] * b_panel[e / PER_THREAD][j];
#pragma unroll
    for (int e = 0; e < PER_THREAD; ++e) {
      if constexpr (SCALED_BLOCKS) {
        const auto of = [&](Scaling scaling, int group_size, const Scale& scale, i64 index, i64 count) {
          return scaling == SCALES_BLOCKS ? *scale.at(batch, min(index, count - 1), k / group_size) : 1;
        };
        accumulators[e] += signed_value(parts[e]) * (of(A_SCALE, A_GROUP_K, result.a_scale, row + i + e, sizes.m) *
                                                     of(B_SCALE, B_GROUP_K, result.b_scale, column + j, sizes.n));
      } else {
        accumulators[e] += parts[e];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int e = 0; e < PER_THREAD; ++e)
    if (row + i + e < sizes.m && column + j < sizes.n)
      *result.out.at(batch, row + i + e, column + j) =
          FORM == RAGGED_SUM && k_begin == k_end ? Out{}
                                                 : result.finish(accumulators[e], batch, row + i + e, column + j);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    plain(const Matrix<const In> a, const Right b, const __grid_constant__ Result result, const Tables tables) {
  const Sizes& sizes = result.sizes;
  wait_for_predecessor();
  admit_successor();
  if constexpr (FORM == DENSE) {
    const u64 tiles_m = (sizes.m + TILE - 1) / TILE, tiles_n = (sizes.n + TILE - 1) / TILE;
    for (u64 index = blockIdx.x; index < sizes.outer * sizes.inner * tiles_m * tiles_n; index += gridDim.x)
      multiply(a, b, result, sizes.batch(index / tiles_n / tiles_m), index / tiles_n % tiles_m * TILE,
               index % tiles_n * TILE, 0, sizes.k);
  } else {
    for (u32 index = blockIdx.x, count = tables.count(sizes, TILE); index < count; index += gridDim.x) {
      const Task task = tables.find<TILE, 1>(sizes, TILE, index);
      const Entry& entry = tables.entries[task.entry];
      multiply(FORM == LIST ? entry.matrix<const In>(Entry::A) : a, right_of(entry, b), tables.result_of(result, task),
               {0, task.tile.batch.inner}, task.tile.m, task.tile.n, task.k_begin, task.k_end);
    }
  }
}
