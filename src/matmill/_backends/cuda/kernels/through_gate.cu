// The part of the experts' backward pass between its products. With w an assignment's weight, and dh the unweighted
// gradient of its row of h, a warp writes w * dh * slopes, the dot product of dh and h, and w * h in the place of dh.
//
// Constants: the types In, Real and Weight; VECTOR; INTERLEAVED, whether the gradients of g and of u alternate.
#include "prelude.cuh"

using Vector = Pack<In, VECTOR>;

// `gradients` may be `slopes`, unless they are interleaved.
extern "C" __global__ void __launch_bounds__(128)
    through_gate(Vector* changes, const Vector* h, const Vector* slopes, const Matrix<const Weight> weights,
                 const int* places, Vector* gradients, Real* dots, u32 count, u32 choices, u64 vectors) {
  const u32 index = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  wait_for_predecessor();
  admit_successor();
  if (index >= count) return;

  const i64 row = places[index];
  const Real weight = widen(*weights.at(Batch{}, index / choices, index % choices));
  Real dot = 0;
  for (u64 v = lane(); row >= 0 && v < vectors; v += 32) {
    const u64 at = row * vectors + v, wide = 2 * row * vectors;
    const Vector change = changes[at], value = h[at], slope[2] = {slopes[wide + v], slopes[wide + vectors + v]};
    Vector weighted, both[2];
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) {
      dot += widen(change.at[e]) * widen(value.at[e]);
      weighted.at[e] = narrow<In>(weight * widen(value.at[e]));
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const int i = INTERLEAVED ? 2 * e + part : part * VECTOR + e;
        both[i / VECTOR].at[i % VECTOR] = narrow<In>(weight * widen(change.at[e]) * widen(slope[part].at[e]));
      }
    }
    changes[at] = weighted;
#pragma unroll
    for (int part = 0; part < 2; ++part)
      gradients[wide + (INTERLEAVED ? 2 * v + part : part * vectors + v)] = both[part];
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) dot += __shfl_xor_sync(WHOLE_WARP, dot, distance);
  if (lane() == 0) dots[index] = dot;
}
