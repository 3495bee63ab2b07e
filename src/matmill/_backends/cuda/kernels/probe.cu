// Only reads, to measure the memory's bandwidth for the benchmark's roofline. A block takes 16 kB.
#include "prelude.cuh"

extern "C" __global__ void __launch_bounds__(256) probe(const Pack<u32, 4>* data, u32* sink) {
  wait_for_predecessor();
  admit_successor();
  u32 all = ~0u;
#pragma unroll
  for (int u = 0; u < 4; ++u) {
    const Pack<u32, 4> words = load_streaming(data + i64(blockIdx.x) * 1024 + u * 256 + threadIdx.x);
    all &= words.at[0] & words.at[1] & words.at[2] & words.at[3];
  }
  if (all == ~0u) *sink = all;  // true of no finite data, but the compiler cannot drop the loads
}
