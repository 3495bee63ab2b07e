// Copies each token's row to the places of its assignments. A thread takes one Unit of one token.
//
// Constants: the type Unit, an element or 16 bytes, in which the strides of `source` count.
#include "prelude.cuh"

// The rows of `source` are a token's assignments, and its `inner` the tokens. Mostly they are all one row.
extern "C" __global__ void __launch_bounds__(256)
    gather(const Matrix<const Unit> source, const int* places, Unit* rows, u64 count, u64 units, int choices) {
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u32 token = count >> 32 ? index / units : u32(index) / u32(units);
  const u64 column = index - token * units;
  wait_for_predecessor();
  admit_successor();
  if (index >= count) return;

  Unit value = *source.at(Batch{0, token}, 0, column);
#pragma unroll 4
  for (int j = 0; j < choices; ++j) {
    if (source.row) value = *source.at(Batch{0, token}, j, column);
    if (const int place = places[u64(token) * choices + j]; place >= 0) rows[place * units + column] = value;
  }
}
