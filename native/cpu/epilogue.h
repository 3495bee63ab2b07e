// From sums to results: activation(alpha * sum + beta * c + bias), rounded once.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/numbers.h"
#include "runtime/problem.h"

namespace matmill::cpu {

inline char* address(const Matrix& x, i64 row, i64 column) {
  return x.data + (row * x.row + column * x.column) * bytes_of(x.dtype);
}

template <class Real>
Real activate(Activation activation, Real x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return x < 0 ? 0 : x;  // keeps NaN
    case Activation::gelu:
      return Real(0.5) * x * std::erfc(x * Real(-0.70710678118654752));
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel
      return x / (1 + std::exp(Real(-1.5957691216057308) * x * (1 + Real(0.044715) * x * x)));
    case Activation::silu:
      return x / (1 + std::exp(-x));
  }
  return x;
}

// Finishes `count` sums, at most LENGTH, that belong at (row, column) and onward in that row. Integer sums and
// epilogues are unsigned, so that they wrap.
template <class Real, int LENGTH, class Sum>
void finish_row(const Problem& problem, const std::array<Matrix, OPERANDS>& matrices, i64 row, i64 column, int count,
                const Sum* sums) {
  constexpr bool INTEGER = std::is_integral_v<Real>;
  using Signed = std::conditional_t<std::is_integral_v<Sum>, std::int32_t, Sum>;
  const auto factor = [](double x) { return INTEGER ? Real(i64(x)) : Real(x); };
  Real values[LENGTH];
  for (int j = 0; j < count; ++j) values[j] = factor(problem.alpha) * Real(Signed(sums[j]));
  for (int operand : {C, BIAS}) {
    const Matrix& x = matrices[operand];
    if (!x.present) continue;
    const Real weight = factor(operand == C ? problem.beta : 1);
    with_elements(x.dtype, address(x, row, column), [&](const auto* data) {
      for (int j = 0; j < count; ++j) values[j] += weight * Real(data[j * x.column]);
    });
  }
  for (int j = 0; j < count && problem.activation != Activation::none; ++j) {
    if constexpr (INTEGER) {
      values[j] = std::max(std::int32_t(values[j]), 0);
    } else {
      values[j] = activate(problem.activation, values[j]);
    }
  }
  const Matrix& out = matrices[OUT];
  with_elements(out.dtype, address(out, row, column), [&](auto* data) {
    using Out = std::remove_pointer_t<decltype(data)>;
    for (int j = 0; j < count; ++j) {
      if constexpr (std::is_same_v<Out, std::int8_t>) {
        data[j * out.column] = std::isnan(values[j]) ? 0 : std::nearbyint(std::clamp<double>(values[j], -128, 127));
      } else if constexpr (sizeof(Out) > 1 && INTEGER == std::is_integral_v<Out>) {
        data[j * out.column] = Out(values[j]);
      }
    }
  });
}

}  // namespace matmill::cpu
