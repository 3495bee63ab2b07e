// Copies the lower triangle of square matrices to the upper. A block transposes one tile in shared memory.
//
// Constants: the type Element, an unsigned integer; VECTOR, the elements of a row that can be moved at once.
#include "prelude.cuh"

constexpr int SIDE = 64, THREADS = 256, ACROSS = SIDE / VECTOR, ROWS_AT_ONCE = THREADS / ACROSS;
constexpr int PITCH = SIDE + (sizeof(Element) < 4 ? 4 / sizeof(Element) : 1);  // a column lies in many banks
using Vector = Pack<Element, VECTOR>;

extern "C" __global__ void __launch_bounds__(THREADS) mirror(const Matrix<Element> x, const Sizes sizes) {
  __shared__ Element tile[SIDE][PITCH];
  const u32 tiles = (sizes.m + SIDE - 1) / SIDE, per_matrix = tiles * (tiles + 1) / 2;
  const Batch batch = sizes.batch(blockIdx.x / per_matrix);
  // Each row of tiles is joined to one from the other end, which makes the triangle a rectangle.
  const u32 index = blockIdx.x % per_matrix, pair = index / (tiles + 1), place = index % (tiles + 1);
  const bool is_first = place <= pair;
  const u32 i = SIDE * (is_first ? pair : tiles - 1 - pair), j = SIDE * (is_first ? place : place - pair - 1);
  const u32 column = threadIdx.x % ACROSS * VECTOR, first_row = threadIdx.x / ACROSS % SIDE, size = sizes.m;
  wait_for_predecessor();
  admit_successor();

  constexpr int TURNS = (SIDE + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  Vector vectors[TURNS];
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const u32 row = min(i + first_row + turn * ROWS_AT_ONCE, size - 1);
    vectors[turn] = *reinterpret_cast<const Vector*>(x.at(batch, row, min(j + column, size - VECTOR)));
  }
#pragma unroll
  for (int e = 0; e < TURNS * VECTOR; ++e)
    tile[first_row + e / VECTOR * ROWS_AT_ONCE][column + e % VECTOR] = vectors[e / VECTOR].at[e % VECTOR];
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const u32 row = first_row + turn * ROWS_AT_ONCE;
    Vector vector;
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) {
      const bool stays = i == j && row > column + e;
      vector.at[e] = tile[stays ? row : column + e][stays ? column + e : row];
    }
    if (j + row < size && i + column < size) *reinterpret_cast<Vector*>(x.at(batch, j + row, i + column)) = vector;
  }
}
