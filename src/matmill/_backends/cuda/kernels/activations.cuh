// The activations and their slopes. Constants: ACTIVATION.
#pragma once
#include "prelude.cuh"

// The fast form errs by a few float32 steps, and takes two special-function instructions.
DEVICE float logistic(float x) {
  float power, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
  return reciprocal;
}
DEVICE double logistic(double x) { return 1 / (1 + exp(-x)); }

// A slope that nothing uses costs nothing.
template <class T>
struct Activated {
  T value, slope;
};

// x * logistic(f(x)), from f(x) and its slope.
DEVICE Activated<float> times_logistic(float x, float of, float slope) {
  const float share = logistic(of), value = x * share;
  return {value, share + value * (1 - share) * slope};
}
DEVICE Activated<double> times_logistic(double x, double of, double slope) {
  const double value = x / (1 + exp(-of));
  return {value, logistic(of) + value * logistic(-of) * slope};
}

template <class T>
DEVICE Activated<T> activate(T x) {
  if constexpr (ACTIVATION == RELU) {
    return {signed_value(x) < 0 ? 0 : x, T(signed_value(x) <= 0 ? 0 : 1)};  // keeps NaN
  } else if constexpr (ACTIVATION == GELU) {
    const T twice_below = 1 + erf(x * T(0.70710678118654752));
    return {T(0.5) * x * twice_below, T(0.5) * twice_below + x * T(0.3989422804014327) * exp(T(-0.5) * x * x)};
  } else if constexpr (ACTIVATION == GELU_TANH) {  // (1 + tanh(u)) / 2 is logistic(2u), which does not cancel
    constexpr T LINEAR = 1.5957691216057308, CUBIC = 0.07135481627260025;
    return times_logistic(x, x * (LINEAR + CUBIC * x * x), LINEAR + 3 * CUBIC * x * x);
  } else if constexpr (ACTIVATION == SILU) {
    return times_logistic(x, x, T(1));
  } else {
    static_assert(ACTIVATION == NONE || !sizeof(T), "activations.cuh lacks this activation");
    return {x, 1};
  }
}
