// Adds up the partial sums of split-K from the workspace, in order, and finishes them. The sums of each slice are the
// gate's and then the up's, in a gated product.
//
// Constants: VECTOR, the neighbouring results that a thread takes. More than one need whole vectors in rows of `out`.
#include "epilogue.cuh"

static_assert(VECTOR == 1 || !GATED);

extern "C" __global__ void __launch_bounds__(128)
    reduce(const Accumulator* partials, const __grid_constant__ Result result, int count) {
  const Sizes& sizes = result.sizes;
  const u32 m = result.rows(), n = result.columns();
  const u32 elements = sizes.outer * sizes.inner * m * n;  // few, or K would not be split
  const u32 index = (blockIdx.x * blockDim.x + threadIdx.x) * VECTOR;
  const Position<u32> at{sizes.batch(index / n / m), index / n % m, index % n};
  wait_for_predecessor();
  admit_successor();
  if (index >= elements || result.skips(at.batch)) return;

  Accumulator totals[VECTOR][PARTS] = {};
#pragma unroll 8
  for (int slice = 0; slice < count; ++slice)
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const auto sums =
          *reinterpret_cast<const Pack<Accumulator, VECTOR>*>(partials + i64(slice * PARTS + part) * elements + index);
#pragma unroll
      for (int e = 0; e < VECTOR; ++e) totals[e][part] += sums.at[e];
    }
  if constexpr (VECTOR == 1) {
    result.store(result.finish(totals[0], at), at);
  } else {
    Pack<Out, VECTOR> values;
#pragma unroll
    for (int e = 0; e < VECTOR; ++e)
      values.at[e] = narrow<Out>(result.finish(totals[e], Position<u32>{at.batch, at.row, at.column + e}).value);
    *reinterpret_cast<Pack<Out, VECTOR>*>(result.out.at(at.batch, at.row, at.column)) = values;
  }
}
