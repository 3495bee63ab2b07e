// From an accumulator to a result: activation(alpha * scales * accumulator + beta * c + bias).
// Constants: the types In and InB of a and b, Accumulator, Real of the epilogue, Out, CElement and BiasElement;
// HAS_C, HAS_BIAS, ACTIVATION; A_SCALE and B_SCALE, each a Scaling; FORM; BATCH_INVARIANT.
#pragma once
#include "prelude.cuh"

constexpr bool SCALED_BLOCKS = A_SCALE == SCALES_BLOCKS || B_SCALE == SCALES_BLOCKS;
constexpr bool SCALED_SUM = A_SCALE == SCALES_SUM || B_SCALE == SCALES_SUM;

// The type of a dot product before any scale. It differs from Accumulator only for int8 with block scales.
using Dot = decltype(widen(In()));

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
  if constexpr (ACTIVATION == RELU) {
    return signed_value(x) < 0 ? 0 : x;  // keeps NaN
  } else if constexpr (ACTIVATION == GELU) {
    return T(0.5) * x * (1 + erf(x * T(0.70710678118654752)));
  } else if constexpr (ACTIVATION == GELU_TANH) {  // (1 + tanh(u)) / 2 is logistic(2u), which does not cancel
    return times_logistic(x, x * (T(1.5957691216057308) + T(0.07135481627260025) * x * x));
  } else if constexpr (ACTIVATION == SILU) {
    return times_logistic(x, x);
  } else {
    static_assert(ACTIVATION == NONE || !sizeof(T), "epilogue.cuh lacks this activation");
    return x;
  }
}

// The compiler may fuse an ordinary product with the addition that follows, and does so in some kernels only.
DEVICE float rounded_product(float x, float y) { return __fmul_rn(x, y); }
DEVICE double rounded_product(double x, double y) { return __dmul_rn(x, y); }
DEVICE int32 rounded_product(int32 x, int32 y) { return x * y; }

template <class T>
DEVICE Real real(T x) {
  return signed_value(widen(x));
}

// An operand's scales: a row for each group of 2^shift rows of a or columns of b, and a column for each block of K.
struct Scale {
  Matrix<const float> values;
  alignas(8) int shift;

  template <class Index, class Row>
  DEVICE const float* at(BatchOf<Index> batch, Row row, i64 block = 0) const {
    return values.at(batch, row >> shift, block);
  }
};

// An element of the result. A tile's last elements may lie outside the matrix, and are then not stored.
template <class Index>
struct Position {
  BatchOf<Index> batch;
  i64 row, column;
};

// The operands are in the order of native/runtime/operands.h. Kernels fetch these in their own ways, but every kernel
// takes an element through scaled() and activated(), with its position, so a new operand can be read right there.
struct Result {
  Sizes sizes;
  Matrix<const CElement> c;
  Matrix<const BiasElement> bias;
  Matrix<Out> out;
  alignas(8) Real alpha;
  alignas(8) Real beta;
  Scale a_scale, b_scale;

  // A scale that does not apply to the whole sum is ignored.
  template <class Index>
  DEVICE Real scaled(Accumulator accumulator, float of_row, float of_column, const Position<Index>&) const {
    Real factor = BATCH_INVARIANT ? 1 : alpha;  // last, as the two scales change places in a transposed product
    if constexpr (A_SCALE == SCALES_SUM) factor *= of_row;
    if constexpr (B_SCALE == SCALES_SUM) factor *= of_column;
    return BATCH_INVARIANT ? rounded_product(alpha, factor * real(accumulator)) : factor * real(accumulator);
  }

  template <class Index>
  DEVICE Real activated(Real x, const Position<Index>&) const {
    return activate(x);
  }

  template <class Index>
  DEVICE Real finish(Real x, Real c_value, Real bias_value, const Position<Index>& at) const {
    if constexpr (HAS_C) x += beta * c_value;
    if constexpr (HAS_BIAS) x += bias_value;
    return activated(x, at);
  }

  template <class Index>
  DEVICE float scale_of_row(BatchOf<Index> batch, i64 i) const {
    return A_SCALE == SCALES_SUM ? *a_scale.at(batch, i) : 1;
  }
  template <class Index>
  DEVICE float scale_of_column(BatchOf<Index> batch, i64 j) const {
    return B_SCALE == SCALES_SUM ? *b_scale.at(batch, j) : 1;
  }

  template <class Index>
  DEVICE Out finish(Accumulator accumulator, BatchOf<Index> batch, i64 i, i64 j) const {
    const Position<Index> at{batch, i, j};
    const Real x = scaled(accumulator, scale_of_row(batch, i), scale_of_column(batch, j), at);
    return narrow<Out>(finish(x, HAS_C ? real(*c.at(batch, i, j)) : 0, HAS_BIAS ? real(*bias.at(batch, i, j)) : 0, at));
  }
};
