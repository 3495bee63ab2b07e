// pad.cu for matrices with contiguous columns. A block transposes one tile in shared memory, so that each warp reads
// and writes pieces of at least 128 bytes.
//
// Constants: ROWS and COLUMNS, of a tile.
#include "copy.cuh"

constexpr int DOWN = ROWS / VECTOR, ACROSS = COLUMNS / VECTOR;  // the vectors of a tile's column, and of its row
static_assert(DOWN * COLUMNS == THREADS * UNROLL && DOWN % 8 == 0 && ACROSS % 8 == 0);

// A thread reads at least a word of each column from shared memory, and so makes the vectors of DEPTH rows at once.
constexpr int DEPTH = sizeof(Element) < 4 ? 4 / sizeof(Element) : 1;
using Piece = Pack<Element, DEPTH>;

// Eight lanes read columns that are a vector apart, which this swizzle puts in different banks.
DEVICE Vector& in_tile(Vector* tile, u32 row, u32 column) {
  return tile[column * DOWN + (row / VECTOR ^ column / VECTOR % 8)];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    transpose(const Matrix<const Element> source, const Matrix<Element> target, const Sizes sizes,
              const Matrix<const int> offsets) {
  __shared__ Vector tile[COLUMNS * DOWN];
  const u32 tiles_m = (sizes.m + ROWS - 1) / ROWS, tiles_n = (sizes.n + COLUMNS - 1) / COLUMNS;
  const u32 index = blockIdx.x / tiles_m / tiles_n;
  const i64 i = i64(blockIdx.x % tiles_m) * ROWS, j = i64(blockIdx.x / tiles_m % tiles_n) * COLUMNS;
  const Batch batch = sizes.batch(index);
  wait_for_predecessor();
  admit_successor();
  if (is_unused(offsets, batch.inner)) return;

  const u32 own_row = threadIdx.x % DOWN * VECTOR;
  const auto own_column = [](int u) -> u32 { return (u * THREADS + threadIdx.x) / DOWN; };
  const i64 first = min(i + own_row, sizes.m - 1);
  Vector vectors[UNROLL];
  const auto start = [&](int u) { return source.at(batch, first, min(j + own_column(u), sizes.n - 1)); };
  load_vectors(vectors, source, sizes, start, 1, sizes.m - first);
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) in_tile(tile, own_row, own_column(u)).words = vectors[u].words;
  __syncthreads();

#pragma unroll
  for (int u = 0; u < UNROLL / DEPTH; ++u) {
    const u32 warp = (u * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;  // it takes 4 pieces by 8 vectors
    const u32 row = (warp / (ACROSS / 8) * 4 + lane / 8) * DEPTH,
              column = (warp % (ACROSS / 8) * 8 + lane % 8) * VECTOR;
    Vector rows[DEPTH];
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) {
      const Piece piece = *reinterpret_cast<const Piece*>(in_tile(tile, row, column + e).elements + row % VECTOR);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) rows[d].elements[e] = piece.at[d];
    }
#pragma unroll
    for (int d = 0; d < DEPTH; ++d)
      if (i + row + d < sizes.m && j + column < target.row) store(target.at(batch, i + row + d, j + column), rows[d]);
  }
}
