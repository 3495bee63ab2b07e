// Gated products, against their two plain products and the gate in float64.
#include "support.h"

namespace matmill::checks {
namespace {

// The activation, and its slope.
std::array<double, 2> activated(Activation activation, double x) {
  if (activation == Activation::none) return {x, 1};
  if (activation == Activation::relu) return {x < 0 ? 0 : x, x <= 0 ? 0.0 : 1.0};
  const double root = std::sqrt(2 / M_PI);
  if (activation == Activation::gelu) {
    const double below = std::erfc(-x / std::sqrt(2)) / 2;
    return {x * below, below + x * root / 2 * std::exp(-x * x / 2)};
  }
  const bool is_silu = activation == Activation::silu;
  const double argument = is_silu ? x : 2 * root * (x + 0.044715 * x * x * x);
  const double open = 1 / (1 + std::exp(-argument)), shut = 1 / (1 + std::exp(argument));
  return {x * open, open + x * (is_silu ? 1 : 2 * root * (1 + 3 * 0.044715 * x * x)) * open * shut};
}

std::vector<double> sums_of_side(Problem x, int side, DType dtype, cpu::Forced forced) {
  for (int operand = 0; operand < OPERANDS; ++operand)
    if (x.gate.doubles(operand)) x.matrices[operand].advance(side * x.matrices[operand].batch[0]);
  Guarded sums(dtype, 1, x.m, x.n, ROWS);
  x.gate = {}, x.activation = Activation::none, x.matrices[OUT] = sums;
  cpu::multiply(x, 1, forced);
  return sums.values();
}

void check(const cpu::Isa& isa, Problem x, DType dtype, bool has_slopes) {
  Guarded out(dtype, 1, x.m, x.n, ROWS), slopes(dtype, 1, 1, 2 * x.m * x.n, ROWS);
  x.matrices[OUT] = out;
  x.gate.gating = has_slopes ? Gating::result_and_slopes : Gating::result;
  x.gate.slopes = has_slopes ? slopes.data : nullptr;
  const DType real = epilogue_dtype(x.matrices);
  const double limit = x.gate.limit, alpha = x.gate.alpha;
  const auto rounded = [&](double value) { return decode(dtype, encode(dtype, value)); };
  for (bool main_path : {false, true}) {
    const cpu::Forced forced = {&isa, main_path};
    const std::vector<double> gates = sums_of_side(x, 0, real, forced), ups = sums_of_side(x, 1, real, forced);
    cpu::multiply(x, between(1, 3), forced);
    const std::vector<double> results = out.values(), both = slopes.values();
    const bool is_intact = out.wipe() && slopes.wipe();
    for (i64 index = 0; index < out.size(); ++index) {
      const double g = gates[index], u = ups[index];
      const auto [value, slope] = activated(x.activation, alpha * (g > limit ? limit : g));
      const double passed = (std::abs(u) > limit ? std::copysign(limit, u) : u) + x.gate.offset;
      const double wanted[] = {value / alpha * passed, g > limit ? 0 : slope * passed,
                               std::abs(u) > limit ? 0 : value / alpha};
      const i64 place = index + index / x.n * x.n;
      const double got[] = {results[index], both[place], both[place + x.n]};
      for (int i = 0; i < (has_slopes ? 3 : 1); ++i) {
        const double size = std::abs(wanted[i]) + (i < 2 ? std::abs(passed) : 1);
        const double error = std::isfinite(size) ? size * (real == F64 ? 0x1p-48 : 0x1p-20) : 0;
        const bool is_close = got[i] >= rounded(wanted[i] - error) && got[i] <= rounded(wanted[i] + error);
        if (is_intact && (std::isnan(wanted[i]) ? std::isnan(got[i]) : is_close)) continue;
        std::printf("%s: gated %ldx%ldx%ld, %s to %s, %s: of %.9g and %.9g, output %d is %.17g, but must be %.17g%s\n",
                    cpu::plan_name(x, forced).c_str(), x.m, x.n, x.k, name_of(x.matrices[B].dtype).c_str(),
                    name_of(dtype).c_str(), name_of(x.activation).c_str(), g, u, i, got[i], wanted[i],
                    is_intact ? "" : "; wrote outside");
        std::exit(1);
      }
    }
  }
}

enum Arrangement { TWO_ARRAYS, HALVES, ALTERNATING };

// Makes `x` the gate's, of `n` of its `columns`, and its outer batch stride lead to the up's.
void split(Matrix& x, Arrangement arrangement, i64 columns, i64 n, bool up_is_first) {
  if (arrangement == TWO_ARRAYS) {
    x.batch[0] = x.batch[1];
  } else if (x.group_size[1] == BLOCK) {
    x.batch[0] = (count_of(BLOCK, columns) - count_of(BLOCK, n)) * x.column;
  } else {
    x.batch[0] = (arrangement == HALVES ? columns - n : 1) * x.column;
    if (arrangement == ALTERNATING) x.column *= 2;
  }
  if (up_is_first) x.advance(std::exchange(x.batch[0], -x.batch[0]));
}

}  // namespace

void check_as_gated(const cpu::Isa& isa, const Problem& plain) {
  if (plain.batch[1] == 1 && plain.n == 1) return;
  Problem x = plain;
  const Arrangement usual = x.batch[1] > 1 ? TWO_ARRAYS : one_of({HALVES, ALTERNATING, ALTERNATING});
  const bool up_is_first = between(0, 1);
  if (usual != TWO_ARRAYS) x.n /= 2;
  x.batch[1] = 1, x.alpha = 1, x.beta = 0, x.matrices[C] = {};
  x.activation = Activation(between(0, std::size(ACTIVATIONS) - 1));
  x.gate.limit = one_of<double>({INFINITY, 4, 30}), x.gate.alpha = one_of({1.0, 0.125, 1.702});
  x.gate.offset = between(0, 1);
  for (int operand = 0; operand < OPERANDS; ++operand) {
    if (!OPERAND_INFO[operand].is_of_weight() || !x.matrices[operand].present) continue;
    const bool differs = usual == ALTERNATING && !between(0, 4);
    split(x.matrices[operand], differs ? HALVES : usual, plain.n, x.n, up_is_first != differs);
  }
  const DType dtype = plain.matrices[OUT].dtype;
  if (is_integer(dtype)) x.matrices[BIAS] = {};
  check(isa, x, is_integer(dtype) ? F32 : dtype, between(0, 1));
}

// Every bfloat16 from 2^-8 to 2^20 is a gate and an up, and so are 0, infinity and NaN.
void check_gates(const cpu::Isa& isa) {
  constexpr i64 N = 1 << 16;
  Guarded a(BF16, 1, 1, 1, ROWS), b(BF16, 2, 1, N, ROWS);
  a.set(0, 1);
  std::vector<double> values = {INFINITY, -INFINITY, NAN, 0};
  for (i64 bits = 0; bits < N; ++bits)
    if (const double size = std::abs(decode(BF16, bits)); size > 0x1p-8 && size < 0x1p20)
      values.push_back(decode(BF16, bits));
  const i64 n = values.size();
  for (i64 i = 0; i < n; ++i) b.set(i, values[i]), b.set(N + i, values[(i + n / 3) % n]);
  Problem x = {{}, {1, 1}, 1, n, 1, 1, 0, Activation::none, {}, CPU, false, {}};
  x.matrices[A] = a, x.matrices[B] = b;
  split(x.matrices[B], TWO_ARRAYS, n, n, false);
  for (std::size_t code = 0; code < std::size(ACTIVATIONS); ++code) {
    x.activation = Activation(code);
    x.gate = {};
    check(isa, x, F32, true);
    x.gate.limit = 7, x.gate.alpha = 1.702, x.gate.offset = 1;
    check(isa, x, code % 2 ? F32 : F64, true);
  }
}

}  // namespace matmill::checks
