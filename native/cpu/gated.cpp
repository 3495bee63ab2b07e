// Gated products: both products into float64 arrays, and then the gate, an element at a time.
#include <cmath>

#include "cpu/multiply.h"

namespace matmill::cpu {
namespace {

// The activation, and its slope.
std::array<double, 2> activate(Activation activation, double x) {
  const auto times_logistic = [x](double argument, double slope) -> std::array<double, 2> {
    const double s = 1 / (1 + std::exp(-argument));
    return {x * s, s + x * slope * s * (1 - s)};
  };
  constexpr double LINEAR = 1.5957691216057308, CUBIC = LINEAR * 0.044715;
  const double below = 0.5 * std::erfc(x * -0.70710678118654752);
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return {x < 0 ? 0 : x, x <= 0 ? 0. : 1.};
    case Activation::gelu: return {x * below, below + x * 0.3989422804014327 * std::exp(-0.5 * x * x)};
    case Activation::gelu_tanh: return times_logistic(x * (LINEAR + CUBIC * x * x), LINEAR + 3 * CUBIC * x * x);
    case Activation::silu: return times_logistic(x, 1);
  }
  return {x, 1};
}

Matrix contiguous(void* data, i64 pitch, DType dtype) {
  return {static_cast<char*>(data), {}, pitch, 1, dtype, true, {}};
}

// By a product without terms, whose bias is the values.
void store(Problem problem, std::vector<double>& values, const Matrix& target, Forced forced) {
  std::vector<float> narrow(values.begin(), values.end());
  const bool is_wide = target.dtype == DType::float64;
  problem = zeros_for(problem);
  problem.matrices[A].dtype = problem.matrices[B].dtype = is_wide ? DType::float64 : DType::float32;
  problem.matrices[BIAS] =
      contiguous(is_wide ? values.data() : static_cast<void*>(narrow.data()), problem.n, problem.matrices[A].dtype);
  problem.matrices[OUT] = target;
  multiply(problem, 1, forced);
}

}  // namespace

void multiply_gated(const Problem& problem, int threads, Forced forced) {
  const Gate& gate = problem.gate;
  const Matrix& out = problem.matrices[OUT];
  std::vector<double> parts[2], results(problem.m * problem.n);
  for (int part = 0; part < 2; ++part) {
    Problem each = problem;
    each.gate = {}, each.activation = Activation::none;
    for (int x = 0; x < OPERANDS; ++x)
      if (gate.doubles(x)) each.matrices[x].advance(part * each.matrices[x].batch[0]);
    parts[part].resize(results.size());
    std::vector<float> narrow(results.size());
    const bool is_wide = out.dtype == DType::float64;
    each.matrices[OUT] = is_wide ? contiguous(parts[part].data(), problem.n, DType::float64)
                                 : contiguous(narrow.data(), problem.n, DType::float32);
    multiply(each, threads, forced);
    if (!is_wide) parts[part].assign(narrow.begin(), narrow.end());
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const double g = parts[0][i], u = parts[1][i];
    const auto [value, slope] = activate(problem.activation, gate.alpha * (g > gate.limit ? gate.limit : g));
    const double factor = (u > gate.limit ? gate.limit : u < -gate.limit ? -gate.limit : u) + gate.offset;
    results[i] = value / gate.alpha * factor;
    parts[0][i] = g > gate.limit ? 0 : slope * factor;
    parts[1][i] = std::abs(u) > gate.limit ? 0 : value / gate.alpha;
  }
  store(problem, results, out, forced);
  for (int part = 0; gate.slopes && part < 2; ++part)
    store(problem, parts[part],
          contiguous(gate.slopes + bytes_of(out.dtype, part * problem.n), 2 * problem.n, out.dtype), forced);
}

}  // namespace matmill::cpu
