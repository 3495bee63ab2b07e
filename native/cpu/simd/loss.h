// The cross-entropy of one row of logits: its statistics in two passes, and its gradient in a third. Also the
// scaling of the gradients that the products have made from that.
#pragma once

#include "cpu/simd/epilogue.h"

namespace matmill::cpu {
namespace {

// Near zero the quotient would cancel, so a series takes its place. That also keeps NaN.
MATMILL_INLINE F32 hyperbolic_tangent(F32 x) {
  static constexpr float TAYLOR[] = {-929569.f / 638512875, 21844.f / 6081075, -1382.f / 155925, 62.f / 2835,
                                     -17.f / 315,           2.f / 15,          -1.f / 3,         1};
  const F32 size = magnitude(x), small = decay(2.0f * size, F32{}), far = (1.0f - small) / (1.0f + small);
  return size >= 0.5f ? (x < 0.0f ? -far : far) : x * polynomial(TAYLOR, x * x);
}

// Calls `visit(values, column, count)` for each vector. `count` is LANES in all but the last, whose other lanes are 0.
template <class Visit>
MATMILL_INLINE void for_each_vector_of(const LossRow& row, Visit visit) {
  const i64 whole = row.columns / LANES * LANES;
  for (i64 j = 0; j < whole; j += LANES) visit(load<F32>(row.logits + j * sizeof(float)), j, LANES);
  if (const int rest = row.columns - whole)
    visit(gather<F32>(row.logits + whole * sizeof(float), sizeof(float), rest), whole, rest);
}

MATMILL_INLINE F32 first_lanes(F32 x, int count, float others) {
  return count == LANES ? x : lane_numbers() < count ? x : splat<F32>(others);
}

MATMILL_INLINE double total_of(WideF64 sums) { return sum_of_lanes(sums.low + sums.high); }

LossStatistics reduce_logits(const LossRow& given, const Criterion& settings) {
  const LossRow row = given;  // copies, which the stores cannot alias
  const Criterion x = settings;
  constexpr float LOWEST = std::numeric_limits<float>::lowest();

  F32 peaks = splat<F32>(LOWEST);
  I32 is_bounded = ~I32{};  // by something below infinity, which NaN is not
  WideF64 plain = {}, powers = {};
  for_each_vector_of(row, [&](F32 z, i64 j, int count) __attribute__((always_inline)) {
    if (x.is_capped) scatter(row.logits + j * sizeof(float), sizeof(float), count, z = hyperbolic_tangent(x.inner * z));
    if (x.on_each) plain = plain + widen(z);
    z = first_lanes(z, count, LOWEST);
    is_bounded &= z < INFINITY;
    peaks = z > peaks ? z : peaks;
  });
  float peak = LOWEST;
  bool has_loss = true;
  for (int lane = 0; lane < LANES; ++lane) peak = std::max(peak, peaks[lane]), has_loss &= is_bounded[lane] != 0;

  const auto power_of = [&](F32 z) __attribute__((always_inline)) { return decay((peak - z) * x.outer, F32{}); };
  const bool has_target = row.target >= 0 && row.target < row.columns;
  const float at_target = has_target ? load<float>(row.logits + row.target * sizeof(float)) : 0;
  const bool keeps_powers =
      row.gradient.data && !x.is_capped;  // in place of the logits, which only a cap's slope needs
  for_each_vector_of(row, [&](F32 z, i64 j, int count) __attribute__((always_inline)) {
    const F32 power = power_of(z);
    if (keeps_powers) scatter(row.logits + j * sizeof(float), sizeof(float), count, power);
    powers = powers + widen(first_lanes(power, count, 0));
  });
  const double total = has_loss ? total_of(powers) : NAN;

  if (row.gradient.data) {
    const float rate = row.of_total / std::max(total, 1.0), of_each = row.of_picked * x.on_each;
    const auto put = [&](F32 kept, i64 j, int count, float addend) __attribute__((always_inline)) {
      const F32 change = (keeps_powers ? kept : power_of(kept)) * rate + addend;
      const Block to = {row.gradient.data + j * row.gradient.column, 0, row.gradient.column, row.gradient.dtype};
      write(to, 0, 0, count, keeps_powers ? change : change * ((1.0f - kept) * (1.0f + kept)));
    };
    const F32 of_target = splat<F32>(at_target);
    for_each_vector_of(
        row, [&](F32 kept, i64 j, int count) __attribute__((always_inline)) { put(kept, j, count, of_each); });
    if (has_target)
      put(keeps_powers ? power_of(of_target) : of_target, row.target, 1, row.of_picked * x.on_target + of_each);
  }
  const float picked = x.on_target * (x.outer * at_target) + (x.on_each ? x.on_each * x.outer * total_of(plain) : 0);
  return {std::max(x.outer * peak, LOWEST), float(std::log(total)), picked};
}

void rescale(const char* sums, int count, float factor, Block to) {
  for (int j = 0; j < count; j += LANES) {
    const int lanes = std::min(LANES, count - j);
    write(to, 0, j, lanes, gather<F32>(sums + j * sizeof(float), sizeof(float), lanes) * factor);
  }
}

}  // namespace
}  // namespace matmill::cpu
