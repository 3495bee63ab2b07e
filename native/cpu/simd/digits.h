// Prepares a row of a for dot products with 4-bit codes, of which each lane holds a run of 8.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/codes.h"

namespace matmill::cpu {
namespace {

// In vectors of float32: a step takes LANES runs, and its vector i has place i of each.
constexpr int NIBBLE_RUN = Nibbles::RUN, STEP_BYTES = NIBBLE_RUN * VECTOR_BYTES;

// Takes a row from pack_rows(). Zeros fill it to a multiple of CODES_STEP_K.
void order_by_runs(const char* row, int depth, char* steps) {
  for (int k = 0; k < round_up(depth, CODES_STEP_K); k += NIBBLE_RUN * LANES, row += STEP_BYTES, steps += STEP_BYTES) {
    F32 x[NIBBLE_RUN];
    MATMILL_UNROLL
    for (int i = 0; i < NIBBLE_RUN; ++i) x[i] = k + i * LANES < depth ? load<F32>(row + i * VECTOR_BYTES) : F32{};
    deal(x);
    MATMILL_UNROLL
    for (int i = 0; i < NIBBLE_RUN; ++i) store(steps + i * VECTOR_BYTES, x[i]);
  }
}

// READS vectors of runs in fixed point. Each element is a 16-bit integer times a power of two that only its own lane
// shares, so an outlier takes bits from few others.
template <int READS>
struct FixedPoint {
  Digits<2 * READS> digits;  // for the even places of a run, and then the odd ones
  F32 negated_sums, units;   // of each lane's integers, and what 1 stands for there
};

constexpr float SMALLEST_UNIT = 0x1p-40f;  // a smaller error, times a scale, could not be squared

// Adds the squares of what it rounds away to `lost`, which any NaN or infinity makes NaN.
template <int READS>
MATMILL_INLINE FixedPoint<READS> to_fixed_point(const char* step, F32& lost) {
  F32 largest = splat<F32>(SMALLEST_UNIT * 0x1p14f);
  MATMILL_UNROLL
  for (int i = 0; i < READS * NIBBLE_RUN; ++i) {
    const F32 size = magnitude(load<F32>(step + i * VECTOR_BYTES));
    largest = size > largest ? size : largest;
  }
  // Two signed bytes reach only 0x7f7f, so the last 128th below a power of two counts as that power.
  const U32 unit = ((U32(largest) + 0x10000) & 0x7f800000) - (14 << 23);
  const F32 inverse = F32((254u << 23) - unit);
  FixedPoint<READS> fixed = {{}, {}, F32(unit)};
  MATMILL_UNROLL
  for (int i = 0; i < READS * NIBBLE_RUN; ++i) {
    const F32 x = load<F32>(step + i * VECTOR_BYTES), shifted = multiply_add(x, inverse, splat<F32>(ROUNDER));
    const F32 whole = shifted - ROUNDER, error = multiply_add(-whole, fixed.units, x);
    const int digit = i / NIBBLE_RUN * 2 + i % 2, shift = i % NIBBLE_RUN / 2 * 8;
    fixed.digits.low[digit] |= (U32(shifted) & 0xff) << shift;
    fixed.digits.high[digit] |= ((U32(shifted) + 0x80) >> 8 & 0xff) << shift;
    fixed.negated_sums -= whole;
    lost += error * error;
  }
  return fixed;
}

// Takes a row from order_by_runs(). Returns whether the RMS error is within `tolerance` of three quarters of the
// elements that are not zero. Unlike a norm, that measure is not raised by outliers, whose weights may well be zero.
// `errors` gets the norm of the error in each group of b, in whole vectors.
template <int READS>
bool to_fixed_point(const char* steps, const PackedSlice& b, float tolerance, char* fixed, char* errors) {
  const int bytes = round_up(b.codes.depth, CODES_STEP_K) * sizeof(float);
  float squares[CODES_SLICE_K / SMALLEST_GROUP] = {};
  F32 lost = {};
  for (int at = 0; at < bytes; at += READS * STEP_BYTES, fixed += sizeof(FixedPoint<READS>)) {
    F32 own = {};
    *reinterpret_cast<FixedPoint<READS>*>(fixed) = to_fixed_point<READS>(steps + at, own);
    lost += own;
    for (int lane = 0; lane < LANES; ++lane)
      squares[(at / sizeof(float) + lane * NIBBLE_RUN) >> b.group_shift] += own[lane];
  }
  for (int group = 0; group < round_up(b.scales.depth, LANES); ++group)
    store(errors + group * sizeof(float), std::sqrt(squares[group]) + SMALLEST_UNIT);
  I32 nonzero = {}, precise = {};
  for (int at = 0; at < bytes; at += VECTOR_BYTES) nonzero -= load<F32>(steps + at) != 0.0f;
  const int count = sum_of_lanes(nonzero);
  const float least = (std::sqrt(sum_of_lanes(lost) / std::max(count, 1)) + SMALLEST_UNIT) / tolerance;
  for (int at = 0; at < bytes; at += VECTOR_BYTES) precise -= magnitude(load<F32>(steps + at)) > least;
  return 4 * sum_of_lanes(precise) >= 3 * count;
}

}  // namespace
}  // namespace matmill::cpu
