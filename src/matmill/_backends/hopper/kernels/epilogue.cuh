// From a sum to a result: activation(alpha * sum + beta * c + bias).
// Constants: the types In and InB of a and b, Sum, Real of the epilogue, Out, CElement and BiasElement;
// HAS_C, HAS_BIAS, ACTIVATION.
#pragma once
#include "prelude.cuh"

// The fast forms err by a few float32 steps, and take one special-function instruction each.
DEVICE float times_logistic(float x, float of) {
  float power, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(of * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
  return x * reciprocal;
}
DEVICE double times_logistic(double x, double of) { return x / (1 + exp(-of)); }

template <class T>
DEVICE T activate(T x) {
  if constexpr (ACTIVATION == RELU) return signed_value(x) < 0 ? 0 : x;  // keeps NaN
  if constexpr (ACTIVATION == GELU) return T(0.5) * x * (1 + erf(x * T(0.70710678118654752)));
  // (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel.
  if constexpr (ACTIVATION == GELU_TANH)
    return times_logistic(x, x * (T(1.5957691216057308) + T(0.07135481627260025) * x * x));
  if constexpr (ACTIVATION == SILU) return times_logistic(x, x);
  return x;
}

template <class T>
DEVICE Real real(T x) {
  return signed_value(widen(x));
}

struct Result {
  Sizes sizes;
  Matrix<const CElement> c;
  Matrix<const BiasElement> bias;
  Matrix<Out> out;
  alignas(8) Real alpha;
  alignas(8) Real beta;

  DEVICE Real finish(Sum sum, Real c_value, Real bias_value) const {
    Real x = alpha * real(sum);
    if constexpr (HAS_C) x += beta * c_value;
    if constexpr (HAS_BIAS) x += bias_value;
    return activate(x);
  }

  template <class Index>
  DEVICE Out finish(Sum sum, BatchOf<Index> batch, i64 i, i64 j) const {
    return narrow<Out>(finish(sum, HAS_C ? real(*c.at(batch, i, j)) : 0, HAS_BIAS ? real(*bias.at(batch, i, j)) : 0));
  }
};
