// Quantizations, against their definition, an element at a time.
#include "support.h"

namespace matmill::checks {
namespace {

float top_of(DType dtype) { return dtype == I8 ? 127 : dtype == E4M3 ? 448 : 57344; }

void check(const cpu::Isa& isa, const Guarded& x, DType dtype, std::array<GroupSize, 2> group_sizes) {
  Guarded q(dtype, x.batches, x.rows, x.columns, ROWS);
  GuardedScales scale(x.batches, x.rows, x.columns, group_sizes, ROWS);
  Problem problem{{}, {1, x.batches}, x.rows, x.columns, x.columns, 1, 0, Activation::none, {}, CPU, false, {}};
  problem.matrices[SOURCE] = x;
  problem.matrices[QUANTIZED] = q;
  problem.matrices[NEW_SCALE] = scale;
  cpu::quantize(problem, between(1, 3), {&isa});

  const auto require = [&](bool holds, const char* what, i64 index) {
    if (holds) return;
    std::printf("quantize %s: %ldx%ld, %s to %s, by %d and %d: wrong %s, at %ld\n", isa.name, x.rows, x.columns,
                name_of(x.dtype).c_str(), name_of(dtype).c_str(), group_sizes[0], group_sizes[1], what, index);
    std::exit(1);
  };
  const std::vector<double> values = x.values(), scales = scale.values();
  const float top = top_of(dtype);
  std::vector<float> expected(scale.size(), 0x1p-126f);
  for (i64 index = 0; index < x.size(); ++index) {
    const float least = std::abs(float(values[index])) / top;
    if (float& own = expected[scale.over(index)]; least > own || std::isnan(least)) own = least;
  }
  for (i64 index = 0; index < scale.size(); ++index)
    require(std::isnan(expected[index]) ? std::isnan(scales[index]) : scales[index] == expected[index], "scale", index);
  for (i64 index = 0; index < x.size(); ++index) {
    const float own = expected[scale.over(index)], value = std::clamp(float(values[index]) / own, -top, top);
    const int minus_zero = dtype != I8 && std::signbit(value) ? 0x80 : 0;
    require(!std::isfinite(own) || *q.at(index) == char(encode(dtype, value) | minus_zero), "q", index);
  }
  require(q.wipe() && scale.wipe(), "surroundings", 0);
}

void check_random(const cpu::Isa& isa, i64 batches, i64 m, i64 n, std::array<GroupSize, 2> group_sizes) {
  const Layout layout = between(0, 3) ? one_of({ROWS, COLUMNS}) : Layout(between(SKIPPING, ONE_COLUMN));
  Guarded x(one_of({F16, BF16, F32, F64}), batches, m, n, layout);
  const int exponent = x.dtype == F16 ? -20 : one_of({-150, -20, -20, 100});
  for (i64 index = 0; index < x.size(); ++index)
    x.set(index, std::ldexp(std::int32_t(generator()), exponent - between(0, 20)));
  if (!between(0, 2)) x.set(between(0, x.size() - 1), one_of({NAN, INFINITY, -INFINITY}));
  check(isa, x, one_of({I8, E4M3, E5M2}), group_sizes);
}

// With a scale of 1: the midpoints between all neighbours, and the values beside them.
void check_rounding(const cpu::Isa& isa, DType dtype) {
  const float top = top_of(dtype);
  const i64 last = encode(dtype, top);
  Guarded x(F32, 1, 2, 3 * last + 1, ROWS);
  for (i64 index = 0; index < x.columns; ++index) {
    const float middle = index / 3 == last ? top : (decode(dtype, index / 3) + decode(dtype, index / 3 + 1)) / 2;
    const float value = std::nextafter(middle, index % 3 == 0 ? middle : index % 3 == 1 ? 0 : top);
    x.set(index, value);
    x.set(x.columns + index, -value);
  }
  check(isa, x, dtype, {EACH, WHOLE_AXIS});
}

}  // namespace

void check_quantizations(const cpu::Isa& isa) {
  for (int pair = 1; pair < 9; ++pair) {
    const std::array group_sizes = {GROUP_SIZES[pair / 3], GROUP_SIZES[pair % 3]};
    for (int round = 0; round < 6; ++round)
      check_random(isa, between(1, 3), between(1, 20), between(1, 40), group_sizes);
    check_random(isa, 1, between(129, 200), between(257, 300), group_sizes);  // across the edges of tiles and regions
    check_random(isa, 1, between(1, 2), between(33000, 34000), group_sizes);
    check_random(isa, between(1, 2), between(1100, 1300), between(1, 17), group_sizes);
  }
  for (DType dtype : {I8, E4M3, E5M2}) check_rounding(isa, dtype);
}

}  // namespace matmill::checks
