// The epilogue of a gated product: from the sums g and u, with their scales and biases, to
//
//   activation(alpha * min(g, limit)) / alpha * (clamp(u, -limit, limit) + offset)
//
// and to its slopes along g and u. Each is rounded once.
#pragma once

#include "cpu/simd/epilogue.h"

namespace matmill::cpu {
namespace {

template <class Real>
struct Gated {
  Real result, g_slope, u_slope;
};

// NaN passes the limits. A value that lies on one has the slope of those within.
template <class V>
MATMILL_INLINE Gated<V> through_gate(const Gate& gate, Activation activation, V g, V u) {
  const LaneOf<V> limit = gate.limit, alpha = gate.alpha, offset = gate.offset;
  const V x = alpha * (g > limit ? splat<V>(limit) : g), opening = activate(activation, x) / alpha;
  const V passed = (u > limit ? splat<V>(limit) : u < -limit ? splat<V>(-limit) : u) + offset;
  if (!gate.slopes) return {opening * passed, V{}, V{}};
  return {opening * passed, g > limit ? V{} : slope_of(activation, x) * passed,
          u > limit    ? V{}
          : u < -limit ? V{}
                       : opening};
}

MATMILL_INLINE Gated<WideF64> through_gate(const Gate& gate, Activation activation, WideF64 g, WideF64 u) {
  const Gated<F64> low = through_gate(gate, activation, g.low, u.low),
                   high = through_gate(gate, activation, g.high, u.high);
  return {{low.result, high.result}, {low.g_slope, high.g_slope}, {low.u_slope, high.u_slope}};
}

// What each side has of its own.
template <class Real>
struct Side {
  Factors<Real, true> factors;
  Block bias, slopes;
  bool has_bias;

  MATMILL_INLINE Side(const Product& side, i64 row, i64 column)
      : factors(side, row, column),
        bias(block_of(side.matrices[BIAS], row, column)),
        slopes(block_of(side.matrices[SLOPES], row, column)),
        has_bias(side.matrices[BIAS].present) {}

  MATMILL_INLINE Real complete(Real sums, int i, int j, int count) const {
    const Real scaled = factors.at(factors.of_row(i), j, count) * sums;
    return has_bias ? scaled + read<Real>(bias, i, j, count) : scaled;
  }
};

template <class Acc, class Real>
void finish_gated(const Product& product, i64 row, i64 column, int rows, int columns, Accumulators acc,
                  i64 side_bytes) {
  static_assert(TILE_VECTORS % 2 == 0, "half of a woven panel must be whole vectors, for the scales");
  const Gate gate = product.gate;  // copies, which the stores cannot alias
  const Activation activation = product.activation;
  const int weave = product.weave;
  if (weave) column /= 2, columns /= 2;
  const Side<Real> of_g(product, row, column), of_u(product.side(1), row, column);
  const Block out = block_of(product.matrices[OUT], row, column);
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; j += LANES) {
      Real g, u;
      if (weave) {
        const Real first = read_acc<Acc, Real>(acc, i, 2 * j), second = read_acc<Acc, Real>(acc, i, 2 * j + LANES);
        g = alternate<0>(first, second), u = alternate<1>(first, second);
        if (weave < 0) std::swap(g, u);
      } else {
        g = read_acc<Acc, Real>(acc, i, j), u = read_acc<Acc, Real>({acc.data + side_bytes, acc.pitch}, i, j);
      }
      const int count = columns - j;
      const Gated<Real> x =
          through_gate(gate, activation, of_g.complete(g, i, j, count), of_u.complete(u, i, j, count));
      write(out, i, j, count, x.result);
      if (!gate.slopes) continue;
      write(of_g.slopes, i, j, count, x.g_slope);
      write(of_u.slopes, i, j, count, x.u_slope);
    }
  }
}

}  // namespace
}  // namespace matmill::cpu
