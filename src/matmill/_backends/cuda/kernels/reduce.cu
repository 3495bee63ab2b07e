// Adds up the partial sums of split-K from the workspace, in order, and finishes them. A thread takes one result.
// The sums of each slice are the gate's and then the up's, in a gated product.
#include "epilogue.cuh"

extern "C" __global__ void __launch_bounds__(128)
    reduce(const Accumulator* partials, const __grid_constant__ Result result, int count) {
  const Sizes& sizes = result.sizes;
  const u32 m = result.rows(), n = result.columns();
  const u32 elements = sizes.outer * sizes.inner * m * n;  // few, or K would not be split
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const Position<u32> at{sizes.batch(index / n / m), index / n % m, index % n};
  wait_for_predecessor();
  admit_successor();
  if (index >= elements || result.skips(at.batch)) return;

  Accumulator totals[PARTS] = {};
#pragma unroll 8
  for (int slice = 0; slice < count; ++slice)
#pragma unroll
    for (int part = 0; part < PARTS; ++part) totals[part] += partials[i64(slice * PARTS + part) * elements + index];
  result.store(result.finish(totals, at), at);
}
