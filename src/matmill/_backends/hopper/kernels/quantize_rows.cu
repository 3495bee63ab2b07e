// The quantiser for a scale to each row: a block holds one row in its registers, up to RUNS runs to a thread.
#include "quantize.cuh"

constexpr int RUNS = 4;

extern "C" __global__ void __launch_bounds__(1024)
    quantize_rows(const Matrix<const In> x, const Matrix<Out> q, const Matrix<float> scales, const Sizes sizes) {
  __shared__ u32 of_warps[32];
  const Batch batch = sizes.batch(blockIdx.x / u32(sizes.m));
  const u32 row = blockIdx.x % u32(sizes.m);
  const int length = sizes.n, lane = threadIdx.x % 32;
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
  float magnitude = 0;
#pragma unroll
  for (int e = 0; e < RUNS * RUN; ++e) magnitude = larger(magnitude, runs[e / RUN][e % RUN]);
  const u32 of_warp = __reduce_max_sync(WHOLE_WARP, __float_as_uint(magnitude));
  if (lane == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  magnitude = __uint_as_float(__reduce_max_sync(WHOLE_WARP, lane < blockDim.x / 32 ? of_warps[lane] : 0));

  const Divider divide = Divider::of(scale_for(magnitude));
  if (threadIdx.x == 0) *scales.at(batch, row, 0) = divide.scale;
#pragma unroll
  for (int r = 0; r < RUNS; ++r)
    if (column(r) < length)
      store_run(target + column(r), length - column(r), [&](int e) { return divide(runs[r][e]); });
}
