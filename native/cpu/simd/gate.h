// The epilogue of a gated product: from the sums g and u, with their scales and biases, to
//
//   activation(alpha * min(g, limit)) / alpha * (clamp(u, -limit, limit) + offset)
//
// and to its slopes along g and u. Each is rounded once.
//
// A patch of the block goes through one short loop after another. In a single loop, with every choice inside it, the
// core could not overlap the exponentials of several vectors.
#pragma once

#include "cpu/simd/epilogue.h"

namespace matmill::cpu {
namespace {

struct Patch {
  static constexpr int ROWS = TILE_ROWS, VECTORS = 8, COLUMNS = VECTORS * LANES;
  int top, bottom, left, right;

  int vectors() const { return (bottom - top) * ceil_div(right - left, LANES); }

  // Calls `visit(i, j, count, value)` with each of the `values` in turn, of which `count` lanes are in the patch.
  template <class Real, class Visit>
  MATMILL_INLINE void for_each(Real* values, const Visit& visit) const {
    for (int i = top; i < bottom; ++i)
      for (int j = left; j < right; j += LANES) visit(i, j, right - j, *values++);
  }
};

// One of the two products, at a block's first row and column.
template <class Acc, class Real>
struct Side {
  Accumulators acc;
  int woven_place;  // of its column in each pair, or -1
  Factors<Real, true> factors;
  Block bias, slopes;
  bool is_scaled, has_bias;

  Side(const Product& side, i64 row, i64 column, Accumulators sums, int place)
      : acc(sums),
        woven_place(side.weave ? place : -1),
        factors(side, row, column),
        bias(block_of(side.matrices[BIAS], row, column)),
        slopes(block_of(side.matrices[SLOPES], row, column)),
        is_scaled(has_scales(side.matrices)),
        has_bias(side.matrices[BIAS].present) {}

  void read_patch(const Patch patch, Real* __restrict values) const {
    if (woven_place < 0) {
      patch.for_each(values, [&](int i, int j, int, Real& x) { x = read_acc<Acc, Real>(acc, i, j); });
    } else {
      patch.for_each(values, [&](int i, int j, int, Real& x) {
        const Real first = read_acc<Acc, Real>(acc, i, 2 * j), second = read_acc<Acc, Real>(acc, i, 2 * j + LANES);
        x = woven_place ? alternate<1>(first, second) : alternate<0>(first, second);
      });
    }
    if (is_scaled)
      patch.for_each(values,
                     [&](int i, int j, int count, Real& x) { x = factors.at(factors.of_row(i), j, count) * x; });
    if (has_bias)
      patch.for_each(values, [&](int i, int j, int count, Real& x) { x = x + read<Real>(bias, i, j, count); });
  }
};

template <class Real>
void write_patch(const Block out, const Patch patch, const Real* values) {
  patch.for_each(values, [&](int i, int j, int count, const Real& x) { write(out, i, j, count, x); });
}

// Sets `results`. If there are to be slopes, it replaces `g` and `u` with those along them.
// NaN passes the limits, and a value that lies on one has the slope of those within.
template <class V>
void through_gate(const Gate& gate, Activation activation, int count, V* g, V* u, V* results) {
  const V limit = splat<V>(gate.limit), alpha = splat<V>(gate.alpha), offset = splat<V>(gate.offset);
  const bool is_full = gate.is_full(), has_slopes = gate.slopes;
  const auto argument = [&](int i) { return alpha * (g[i] > limit ? limit : g[i]); };
  for (int i = 0; i < count; ++i) results[i] = activate(activation, is_full ? argument(i) : g[i]);
  for (int i = 0; i < count; ++i) {
    const V opening = is_full ? results[i] / alpha : results[i];
    const V passed = is_full ? (u[i] > limit ? limit : u[i] < -limit ? -limit : u[i]) + offset : u[i];
    results[i] = opening * passed;
    if (!has_slopes) continue;
    g[i] = g[i] > limit ? V{} : slope_of(activation, argument(i)) * passed;
    u[i] = u[i] > limit ? V{} : u[i] < -limit ? V{} : opening;
  }
}

void through_gate(const Gate& gate, Activation activation, int count, WideF64* g, WideF64* u, WideF64* results) {
  for (int i = 0; i < count; ++i)
    for (F64 WideF64::* half : {&WideF64::low, &WideF64::high})
      through_gate(gate, activation, 1, &(g[i].*half), &(u[i].*half), &(results[i].*half));
}

template <class Acc, class Real>
void finish_gated(const Product& product, i64 row, i64 column, int rows, int columns, Accumulators acc,
                  i64 side_bytes) {
  static_assert(TILE_VECTORS % 2 == 0, "half of a woven panel must be whole vectors, for the scales");
  if (product.weave) column /= 2, columns /= 2, side_bytes = 0;
  const Side<Acc, Real> gate(product, row, column, acc, product.weave < 0);
  const Side<Acc, Real> up(product.side(1), row, column, {acc.data + side_bytes, acc.pitch}, product.weave > 0);
  const Block out = block_of(product.matrices[OUT], row, column);
  Real g[Patch::ROWS * Patch::VECTORS], u[std::size(g)], results[std::size(g)];
  for (int i = 0; i < rows; i += Patch::ROWS) {
    for (int j = 0; j < columns; j += Patch::COLUMNS) {
      const Patch patch = {i, std::min(rows, i + Patch::ROWS), j, std::min(columns, j + Patch::COLUMNS)};
      gate.read_patch(patch, g);
      up.read_patch(patch, u);
      through_gate(product.gate, product.activation, patch.vectors(), g, u, results);
      write_patch(out, patch, results);
      if (!product.gate.slopes) continue;
      write_patch(gate.slopes, patch, g);
      write_patch(up.slopes, patch, u);
    }
  }
}

}  // namespace
}  // namespace matmill::cpu
