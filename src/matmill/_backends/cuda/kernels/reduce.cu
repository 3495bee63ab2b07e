// Adds up the partial sums of split-K from the workspace, in order, and finishes them. A thread takes one result.
#include "epilogue.cuh"

extern "C" __global__ void __launch_bounds__(128)
    reduce(const Accumulator* partials, const __grid_constant__ Result result, int count) {
  const Sizes& sizes = result.sizes;
  const u32 m = sizes.m, n = sizes.n, elements = sizes.outer * sizes.inner * m * n;  // few, or K would not be split
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x, i = index / n % m, j = index % n;
  const Batch batch = sizes.batch(index / n / m);
  wait_for_predecessor();
  admit_successor();
  if (index >= elements) return;

  Accumulator total = 0;
#pragma unroll 8
  for (int part = 0; part < count; ++part) total += partials[i64(part) * elements + index];
  *result.out.at(batch, i, j) = result.finish(total, batch, i, j);
}
