// Copies a batch of matrices with any strides into aligned, contiguous lines that the copy engine can address.
// One thread writes 16 bytes at a time. `sizes.m` counts the lines, and `sizes.n` their elements.
//
// Constants: the type In.
#include "prelude.cuh"

constexpr int VECTOR = 16 / sizeof(In), UNROLL = 4;

using Words = Pack<u32, 4>;

// The 16 bytes at any address, from the two aligned loads around them.
DEVICE Words load_unaligned(const void* address) {
  const u32 offset = u64(address) % 16;
  const auto* aligned = reinterpret_cast<const Words*>(static_cast<const char*>(address) - offset);
  const Words low = aligned[0], high = aligned[1];
  u32 words[8];
#pragma unroll
  for (int w = 0; w < 4; ++w) words[w] = low.at[w], words[w + 4] = high.at[w];
#pragma unroll
  for (int w = 0; w < 6; ++w) words[w] = offset & 8 ? words[w + 2] : words[w];
#pragma unroll
  for (int w = 0; w < 5; ++w) words[w] = offset & 4 ? words[w + 1] : words[w];
  Words shifted;
#pragma unroll
  for (int w = 0; w < 4; ++w) shifted.at[w] = __funnelshift_r(words[w], words[w + 1], offset % 4 * 8);
  return shifted;
}

DEVICE Words load_elements(const In* first, i64 stride, i64 count) {
  union {
    In elements[VECTOR];
    Words words;
  } vector = {};
#pragma unroll
  for (int e = 0; e < VECTOR; ++e)
    if (e < count) vector.elements[e] = first[e * stride];
  return vector.words;
}

// A block takes blockDim.x vectors from each of UNROLL lines, or from more if the lines are short: 2^lanes_log2
// threads share a line.
extern "C" __global__ void __launch_bounds__(256)
    pad(const Matrix<const In> source, const Matrix<In> target, const Sizes sizes, const Matrix<const int> offsets,
        int lanes_log2) {
  const int groups = blockDim.x >> lanes_log2;
  const i64 column = ((i64(blockIdx.y) << lanes_log2) + (threadIdx.x & ((1 << lanes_log2) - 1))) * VECTOR;
  const i64 first = i64(blockIdx.x) * groups * UNROLL + (threadIdx.x >> lanes_log2);
  wait_for_predecessor();
  admit_successor();

  for (u64 index = blockIdx.z; index < sizes.outer * sizes.inner; index += gridDim.z) {
    if (is_unused(offsets, index)) continue;
    const auto batch = sizes.batch(index);
    for (i64 j = column; j < sizes.n; j += (i64(gridDim.y) << lanes_log2) * VECTOR) {
      const bool interior = source.column == 1 && j >= VECTOR && j + 2 * VECTOR <= sizes.n;
      Words vectors[UNROLL];
      if (interior) {
#pragma unroll
        for (int u = 0; u < UNROLL; ++u)
          vectors[u] = load_unaligned(source.at(batch, min(first + u * groups, sizes.m - 1), j));
      } else {
#pragma unroll
        for (int u = 0; u < UNROLL; ++u)
          vectors[u] =
              load_elements(source.at(batch, min(first + u * groups, sizes.m - 1), j), source.column, sizes.n - j);
      }
#pragma unroll
      for (int u = 0; u < UNROLL; ++u)
        if (first + u * groups < sizes.m)
          *reinterpret_cast<Words*>(target.at(batch, first + u * groups, j)) = vectors[u];
    }
  }
}
