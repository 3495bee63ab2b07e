// The quantizer for scales within a row: a block holds one row in its registers, up to RUNS runs to a thread.
//
// Constants: IN_BLOCKS, whether each 128 elements have a scale, or the whole row has one.
#include "quantize.cuh"

constexpr int RUNS = 4, BLOCK_LANES = SCALE_BLOCK / RUN;

DEVICE float magnitude_of(const Run& run) {
  float magnitude = 0;
#pragma unroll
  for (int e = 0; e < RUN; ++e) magnitude = larger(magnitude, run[e]);
  return magnitude;
}

DEVICE float magnitude_of_block(const Run& run) {
  float magnitude = magnitude_of(run);
#pragma unroll
  for (int distance = 1; distance < BLOCK_LANES; distance *= 2)
    magnitude = larger(magnitude, __shfl_xor_sync(WHOLE_WARP, magnitude, distance));
  return magnitude;
}

DEVICE float magnitude_of_row(const Run (&runs)[RUNS]) {
  __shared__ u32 of_warps[32];
  const int lane = threadIdx.x % 32;
  float magnitude = 0;
#pragma unroll
  for (int r = 0; r < RUNS; ++r) magnitude = larger(magnitude, magnitude_of(runs[r]));
  const u32 of_warp = __reduce_max_sync(WHOLE_WARP, __float_as_uint(magnitude));
  if (lane == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(WHOLE_WARP, lane < blockDim.x / 32 ? of_warps[lane] : 0));
}

extern "C" __global__ void __launch_bounds__(1024)
    quantize_rows(const Matrix<const In> x, const Matrix<Out> q, const Matrix<float> scales, const Sizes sizes) {
  const Batch batch = sizes.batch(blockIdx.x / u32(sizes.m));
  const u32 row = blockIdx.x % u32(sizes.m);
  const int length = sizes.n;
  const auto column = [](int r) -> int { return (r * blockDim.x + threadIdx.x) * RUN; };
  const In* source = x.at(batch, row, 0);
  Out* target = q.at(batch, row, 0);
  wait_for_predecessor();
  admit_successor();

  Run runs[RUNS];
#pragma unroll
  for (int r = 0; r < RUNS; ++r) {
    runs[r] = {};
    if (column(r) < length) runs[r] = Run::load(source + column(r) * x.column, x.column, length - column(r));
  }
  Divider divide;
#pragma unroll
  for (int r = 0; r < RUNS; ++r) {
    if (r * blockDim.x * RUN >= length) break;
    if (IN_BLOCKS || r == 0)
      divide = Divider::of(scale_for(IN_BLOCKS ? magnitude_of_block(runs[r]) : magnitude_of_row(runs)));
    if (column(r) >= length) continue;
    if (IN_BLOCKS ? column(r) % SCALE_BLOCK == 0 : column(r) == 0)
      *scales.at(batch, row, column(r) / SCALE_BLOCK) = divide.scale;
    store_run(target + column(r), length - column(r), [&](int e) { return divide(runs[r][e]); });
  }
}
