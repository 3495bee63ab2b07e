// The activations and their slopes, for each type that an epilogue computes in. All activations keep NaN.
#pragma once

#include "cpu/simd/wide.h"

namespace matmill::cpu {
namespace {

template <int COUNT>
MATMILL_INLINE F32 polynomial(const float (&falling_powers)[COUNT], F32 x) {
  F32 sum = splat<F32>(falling_powers[0]);
  MATMILL_UNROLL
  for (int i = 1; i < COUNT; ++i) sum = multiply_add(sum, x, splat<F32>(falling_powers[i]));
  return sum;
}

MATMILL_INLINE F32 magnitude(F32 x) { return F32(U32(x) & 0x7fffffff); }

// Adding this leaves a small number, rounded to the nearest even integer, in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// exp(-(x + rest)) for x >= 0 and a small rest. It is 0 where it would be subnormal.
MATMILL_INLINE F32 decay(F32 x, F32 rest) {
  constexpr float LOG2_E = 1.44269504f, LN2_HIGH = 0x1.63p-1f, LN2_LOW = 0.6931471805599453 - LN2_HIGH;
  static constexpr float TAYLOR[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  const F32 shifted = (x + rest) * -LOG2_E + ROUNDER, power = shifted - ROUNDER;
  const F32 reduced = (power * -LN2_HIGH - x) + (power * -LN2_LOW - rest);
  return x < 87.0f ? polynomial(TAYLOR, reduced) * F32((U32(shifted) + 127) << 23) : F32{};
}

MATMILL_INLINE F32 times_logistic(F32 x, F32 argument) {
  const F32 small = decay(magnitude(argument), F32{});
  return (argument < 0.0f ? x * small : x) / (1.0f + small);
}

// The slope of times_logistic() along x. `stretch` is x times the slope of the argument.
MATMILL_INLINE F32 logistic_slope(F32 argument, F32 stretch) {
  const F32 small = decay(magnitude(argument), F32{}), larger = 1.0f / (1.0f + small), smaller = small * larger;
  return (argument < 0.0f ? smaller : larger) + stretch * (smaller * larger);
}

// The normal distribution's tail is exp(-x^2 / 2) t P(t), with t = 1 / (1 + 0.25 |x|). P is a least-squares fit of
// the relative error for |x| <= 13.5. Splitting x^2 keeps its rounding error out of the exponent.
struct Normal {
  F32 tail, bell;  // t P(t), and the exponential
};

MATMILL_INLINE Normal normal(F32 x) {
  static constexpr float P[] = {0.0165060461f, -0.0623407811f, 0.0504519604f, 0.0302495398f, 0.0109993517f,
                                0.0877025872f, 0.071587339f,   0.0956165716f, 0.0994786769f, 0.0997487232f};
  const F32 size = magnitude(x), high = F32(U32(size) & 0xfffff000), t = 1.0f / (1.0f + 0.25f * size);
  return {t * polynomial(P, t), decay(0.5f * high * high, 0.5f * (size - high) * (size + high))};
}

MATMILL_INLINE F32 gelu(F32 x) {
  const auto [tail, bell] = normal(x);
  return x < 0.0f ? x * tail * bell : x * (1.0f - tail * bell);
}

constexpr double NORMAL_PEAK = 0.3989422804014327;

MATMILL_INLINE F32 gelu_slope(F32 x) {
  const auto [tail, bell] = normal(x);
  return (x < 0.0f ? tail * bell : 1.0f - tail * bell) + x * float(NORMAL_PEAK) * bell;
}

// In gelu_tanh, (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel.
constexpr double GELU_LINEAR = 1.5957691216057308, GELU_CUBIC = GELU_LINEAR * 0.044715;

// These switches have no default, and the build makes a missing case an error.
MATMILL_INLINE F32 activate(Activation activation, F32 x) {
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return x < 0.0f ? F32{} : x;
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return times_logistic(x, x * (float(GELU_LINEAR) + float(GELU_CUBIC) * x * x));
    case Activation::silu: return times_logistic(x, x);
  }
  return x;
}

inline double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::gelu: return 0.5 * x * std::erfc(x * -0.70710678118654752);
    case Activation::gelu_tanh: return x / (1 + std::exp(-(x * (GELU_LINEAR + GELU_CUBIC * x * x))));
    case Activation::silu: return x / (1 + std::exp(-x));
  }
  return x;
}

// The smooth ones go a lane at a time, as a float64 result deserves the accuracy of the C library.
inline F64 activate(Activation activation, F64 values) {
  if (activation == Activation::relu) return values < 0.0 ? F64{} : values;
  for (int lane = 0; lane < LANES_OF<F64>; ++lane) values[lane] = activate(activation, double(values[lane]));
  return values;
}

MATMILL_INLINE WideF64 activate(Activation activation, WideF64 x) {
  return {activate(activation, x.low), activate(activation, x.high)};
}

MATMILL_INLINE F32 slope_of(Activation activation, F32 x) {
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return x <= 0.0f ? F32{} : splat<F32>(1);
    case Activation::gelu: return gelu_slope(x);
    case Activation::gelu_tanh: {
      const F32 cubic = float(GELU_CUBIC) * x * x, stretch = x * (float(GELU_LINEAR) + 3.0f * cubic);
      // Far out the slope is 0 or 1, and the cube must not overflow.
      return logistic_slope(x * (float(GELU_LINEAR) + cubic), magnitude(x) > 100.0f ? x : stretch);
    }
    case Activation::silu: return logistic_slope(x, x);
  }
  return splat<F32>(1);
}

inline double logistic_slope(double argument, double stretch) {
  return (1 + stretch / (1 + std::exp(argument))) / (1 + std::exp(-argument));
}

inline double slope_of(Activation activation, double x) {
  switch (activation) {
    case Activation::none: break;
    case Activation::relu: return x <= 0 ? 0 : 1;
    case Activation::gelu: return 0.5 * std::erfc(x * -0.70710678118654752) + x * NORMAL_PEAK * std::exp(-0.5 * x * x);
    case Activation::gelu_tanh:
      return logistic_slope(x * (GELU_LINEAR + GELU_CUBIC * x * x), x * (GELU_LINEAR + 3 * GELU_CUBIC * x * x));
    case Activation::silu: return logistic_slope(x, x);
  }
  return 1;
}

inline F64 slope_of(Activation activation, F64 values) {
  for (int lane = 0; lane < LANES_OF<F64>; ++lane) values[lane] = slope_of(activation, double(values[lane]));
  return values;
}

// An int32 result takes only relu.
MATMILL_INLINE U32 activate(Activation, U32 x) { return x & U32(I32(x) > 0); }

}  // namespace
}  // namespace matmill::cpu
