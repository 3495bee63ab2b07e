// Writes out the values of a packed weight. A thread takes RUN neighbours along K, which share a scale.
//
// Constants: the type Out; WIDE, whether the rows of both the codes and the target are whole aligned vectors.
#include "packed.cuh"

constexpr int RUN = 8, THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
    dequantize(const Packed weight, const Matrix<Out> target, const Sizes sizes) {
  const u32 runs = (sizes.k + RUN - 1) / RUN, blocks_in_row = (runs + THREADS - 1) / THREADS;
  const i64 n = blockIdx.x / blocks_in_row;
  const i64 k = i64(blockIdx.x % blocks_in_row * THREADS + threadIdx.x) * RUN;
  wait_for_predecessor();
  admit_successor();
  if (k >= sizes.k) return;
  for (Batch batch = {0, blockIdx.y}; batch.inner < sizes.inner; batch.inner += gridDim.y) {
    if constexpr (WIDE) {
      constexpr int PER_WORD = 32 / CODE_BITS;
      const auto words =
          *reinterpret_cast<const Pack<u32, RUN / PER_WORD>*>(weight.codes.at(batch, n, k * CODE_BITS >> 3));
      Pack<Out, RUN> values;
#pragma unroll
      for (int e = 0; e < RUN; ++e)
        values.at[e] = narrow<Out>(weight.value(words.at[e / PER_WORD] >> e % PER_WORD * CODE_BITS, batch, n, k));
#pragma unroll
      for (int part = 0; part < sizeof values / 16; ++part)
        reinterpret_cast<::uint4*>(target.at(batch, n, k))[part] = reinterpret_cast<const ::uint4*>(&values)[part];
    } else {
      for (i64 e = k; e < min(k + RUN, sizes.k); ++e)
        *target.at(batch, n, e) = narrow<Out>(weight.element(batch, n, e));
    }
  }
}
