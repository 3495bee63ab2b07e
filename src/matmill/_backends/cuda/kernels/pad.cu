// Copies a batch of matrices with any strides into aligned rows, which TMA can address.
//
// A thread takes one vector from each of UNROLL rows. Threads run on from the end of those rows to the next ones, and
// to the next matrix, so that none is idle, whatever the sizes.
#include "copy.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    pad(const Matrix<const Element> source, const Matrix<Element> target, const Sizes sizes,
        const Matrix<const int> offsets) {
  const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u64 across = u64(target.row) / VECTOR, down = u64(sizes.m + UNROLL - 1) / UNROLL;
  const u64 band = thread / across, index = band / down;
  const i64 i = (band - index * down) * UNROLL, j = (thread - band * across) * VECTOR;
  const auto batch = sizes.batch(index);
  wait_for_predecessor();
  admit_successor();
  if (index >= sizes.outer * sizes.inner || is_unused(offsets, batch.inner)) return;

  const i64 column = min(j, sizes.n - 1);
  const auto first = [&](int u) { return source.at(batch, min(i + u, sizes.m - 1), column); };
  Vector vectors[UNROLL];
  load_vectors(vectors, source, sizes, first, source.column, sizes.n - column);
#pragma unroll
  for (int u = 0; u < UNROLL; ++u)
    if (i + u < sizes.m) store(target.at(batch, i + u, j), vectors[u]);
}
