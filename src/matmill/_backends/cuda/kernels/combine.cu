// Adds up the rows of each token's assignments, in their order and each times its weight, and rounds once. A thread
// takes VECTOR columns of one token.
//
// Constants: the types In of the rows, Out, Real of the sum, Weight and Id; VECTOR; HAS_WEIGHTS; PARTS, the arrays of
// rows that are added; SORTED, whether `ids` has each assignment's row, and not its expert.
#include "prelude.cuh"

constexpr int UNROLL = (SORTED ? 4 : 8) / PARTS;  // with many tokens, more would leave room for too few blocks
using Vector = Pack<In, VECTOR>;

// An assignment counts if its id is below `bound`, and not negative.
extern "C" __global__ void __launch_bounds__(128)
    combine(const Vector* rows, const Matrix<const Id> ids, const Matrix<const Weight> weights, Pack<Out, VECTOR>* out,
            u64 count, u64 vectors, u64 bound, int choices) {
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u32 token = count >> 32 ? index / vectors : u32(index) / u32(vectors);
  rows += index - token * vectors;
  wait_for_predecessor();
  admit_successor();
  if (index >= count) return;

  Real sums[VECTOR] = {};
  for (int first = 0; first < choices; first += UNROLL) {
    u64 own[UNROLL];
    Weight factors[UNROLL];
    Vector values[UNROLL][PARTS];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      own[u] = first + u < choices ? *ids.at(Batch{}, token, first + u) : -1;
      if (HAS_WEIGHTS && first + u < choices) factors[u] = *weights.at(Batch{}, token, first + u);
    }
#pragma unroll
    for (int i = 0; i < UNROLL * PARTS; ++i) {  // unsorted rows need not wait for their ids
      const int u = i / PARTS;
      const u64 row = SORTED ? own[u] : u64(token) * choices + first + u;
      if (SORTED ? own[u] < bound : first + u < choices)
        values[u][i % PARTS] = rows[row * vectors + i % PARTS * count * choices];
    }
#pragma unroll
    for (int i = 0; i < UNROLL * PARTS; ++i) {
      if (own[i / PARTS] >= bound) continue;
      const Real factor = HAS_WEIGHTS ? widen(factors[i / PARTS]) : 1;
#pragma unroll
      for (int e = 0; e < VECTOR; ++e) sums[e] += factor * widen(values[i / PARTS][i % PARTS].at[e]);
    }
  }
  Pack<Out, VECTOR> result;
#pragma unroll
  for (int e = 0; e < VECTOR; ++e) result.at[e] = narrow<Out>(sums[e]);
  out[index] = result;
}
