// Multiplies aligned float32 values by a number in memory, and rounds them to the 16-bit type Out.
#include "prelude.cuh"

constexpr int RUN = 8, THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
    rescale(const float* source, const float* factor, Out* target, i64 count) {
  const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * RUN;
  wait_for_predecessor();
  admit_successor();
  const float by = *factor;
  if (first + RUN > count) {
    for (i64 e = first; e < count; ++e) target[e] = narrow<Out>(source[e] * by);
    return;
  }
  const auto values = *reinterpret_cast<const Pack<float, RUN>*>(source + first);
  Pack<Out, RUN> rounded;
#pragma unroll
  for (int e = 0; e < RUN; ++e) rounded.at[e] = narrow<Out>(values.at[e] * by);
  *reinterpret_cast<::uint4*>(target + first) = reinterpret_cast<const ::uint4&>(rounded);
}
