// From an accumulator to a result: activation(alpha * scales * accumulator + beta * c + bias). A gated product, which
// native/runtime/gate.h defines, has two such terms for each result.
//
// Constants: the types In and InB of a and b, Accumulator, Real of the epilogue, Out, CElement, BiasElement and Id;
// HAS_C, HAS_BIAS, ACTIVATION; A_SCALE and B_SCALE, each a Scaling; FORM; BATCH_INVARIANT; GATING; FULL_GATE, whether
// it has a limit, an alpha or an offset; WEIGHT_IS_A, whether a gated or an indexed product is transposed.
#pragma once
#include "activations.cuh"

constexpr bool HAS_SLOPES = GATING == Gating::RESULT_AND_SLOPES, GATED = GATING == Gating::RESULT || HAS_SLOPES;
constexpr int PARTS = GATED ? 2 : 1;  // the gate is part 0, and the up part 1
constexpr bool SCALED_BLOCKS = A_SCALE == SCALES_BLOCKS || B_SCALE == SCALES_BLOCKS;
constexpr bool SCALED_SUM = A_SCALE == SCALES_SUM || B_SCALE == SCALES_SUM;

// The type of a dot product before any scale. It differs from Accumulator only for int8 with block scales.
using Dot = decltype(widen(In()));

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

// What one product brings to one result. A scale that does not apply to the whole sum is ignored.
struct Term {
  Accumulator accumulator;
  float of_row, of_column;
  Real c, bias;
};

// A result, and in a gated product its derivatives by the two terms.
struct Finished {
  Real value, slopes[2];
};

struct Gate {
  alignas(8) Real limit;
  alignas(8) Real alpha;
  alignas(8) Real inverse_alpha;
  alignas(8) Real offset;

  template <class T>
  DEVICE Finished operator()(T g, T u) const {
    if constexpr (FULL_GATE) {  // NaN passes these tests
      const bool caps_g = g > limit, caps_u = abs(u) > limit;
      const auto [value, slope] = activate(alpha * (caps_g ? limit : g));
      const T opening = value * inverse_alpha, factor = (caps_u ? copysign(limit, u) : u) + offset;
      return {opening * factor, {caps_g ? 0 : slope * factor, caps_u ? 0 : opening}};
    }
    const auto [value, slope] = activate(g);
    return {value * u, {slope * u, value}};
  }
};

// The operands are in the order of native/runtime/operands.h. Kernels fetch these in their own ways, but finish() is
// the epilogue of them all. It has the element's position, so a new operand can be read right there.
struct Result {
  Sizes sizes;  // of what is multiplied, so they count both the gate's and the up's
  Matrix<const CElement> c;
  Matrix<const BiasElement> bias;
  Matrix<Out> out;
  alignas(8) Real alpha;
  alignas(8) Real beta;
  Scale a_scale, b_scale;
  Gate gate;
  Matrix<Out> parts;  // the slopes, or the two results of a gate's gradient; `outer` leads from one to the other
  Matrix<const Id> ids;
  u64 experts;

  DEVICE i64 rows() const { return u64(sizes.m) / (WEIGHT_IS_A ? PARTS : 1); }
  DEVICE i64 columns() const { return u64(sizes.n) / (WEIGHT_IS_A ? 1 : PARTS); }

  // Whether an indexed product leaves this row of its result alone.
  template <class Index>
  DEVICE bool skips(BatchOf<Index> batch) const {
    return FORM == INDEXED && u64(*ids.at(batch, 0, 0)) >= experts;
  }

  // Where the weight, its scales and the bias lie in their batches.
  template <class Index>
  DEVICE BatchOf<Index> of_weight(BatchOf<Index> batch, int part = 0) const {
    if constexpr (FORM == INDEXED) return {Index(part), Index(*ids.at(batch, 0, 0))};
    return {GATED ? Index(part) : batch.outer, batch.inner};
  }

  // The same for prefetching, before wait_for_predecessor(). The id may be stale, so it stays out of the L1 cache.
  DEVICE Batch likely_of_weight(Batch batch) const {
    if constexpr (FORM != INDEXED) return of_weight(batch);
    return {0, u32(min(u64(*static_cast<const volatile Id*>(ids.at(batch, 0, 0))), experts - 1))};
  }

  template <class Index>
  DEVICE BatchOf<Index> of_a(BatchOf<Index> batch, int part = 0) const {
    return WEIGHT_IS_A ? of_weight(batch, part) : batch;
  }
  template <class Index>
  DEVICE BatchOf<Index> of_b(BatchOf<Index> batch, int part = 0) const {
    return WEIGHT_IS_A ? batch : of_weight(batch, part);
  }

  // The three steps of finish(). A kernel may take the first two early, where that frees registers.
  template <class Index>
  DEVICE Real scaled(Accumulator accumulator, float of_row, float of_column, const Position<Index>&) const {
    Real factor = BATCH_INVARIANT ? 1 : alpha;  // last, as the two scales change places in a transposed product
    if constexpr (A_SCALE == SCALES_SUM) factor *= of_row;
    if constexpr (B_SCALE == SCALES_SUM) factor *= of_column;
    return BATCH_INVARIANT ? rounded_product(alpha, factor * real(accumulator)) : factor * real(accumulator);
  }
  template <class Index>
  DEVICE Real added(Real x, Real c_value, Real bias_value, const Position<Index>&) const {
    if constexpr (HAS_C) x += beta * c_value;
    if constexpr (HAS_BIAS) x += bias_value;
    return x;
  }
  DEVICE Finished activated(const Real (&x)[PARTS]) const {
    if constexpr (GATED) return gate(x[0], x[PARTS - 1]);
    return {activate(x[0]).value};
  }

  template <class Index>
  DEVICE Finished finish(const Term (&terms)[PARTS], const Position<Index>& at) const {
    Real x[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const Term& term = terms[part];
      x[part] = added(scaled(term.accumulator, term.of_row, term.of_column, at), term.c, term.bias, at);
    }
    return activated(x);
  }

  template <class Index>
  DEVICE float scale_of_row(BatchOf<Index> batch, i64 i, int part = 0) const {
    return A_SCALE == SCALES_SUM ? *a_scale.at(of_a(batch, part), i) : 1;
  }
  template <class Index>
  DEVICE float scale_of_column(BatchOf<Index> batch, i64 j, int part = 0) const {
    return B_SCALE == SCALES_SUM ? *b_scale.at(of_b(batch, part), j) : 1;
  }

  // With every operand read where it lies.
  template <class Index>
  DEVICE Finished finish(const Accumulator (&accumulators)[PARTS], const Position<Index>& at) const {
    const auto [batch, i, j] = at;
    Term terms[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
      terms[part] = {accumulators[part], scale_of_row(batch, i, part), scale_of_column(batch, j, part),
                     HAS_C ? real(*c.at(batch, i, j)) : 0, HAS_BIAS ? real(*bias.at(of_weight(batch, part), i, j)) : 0};
    return finish(terms, at);
  }

  template <class Index>
  DEVICE void store(const Finished& x, const Position<Index>& at) const {
    *out.at(at.batch, at.row, at.column) = narrow<Out>(x.value);
#pragma unroll
    for (u32 part = 0; HAS_SLOPES && part < 2; ++part)
      *parts.at(Batch{part, 0}, at.row, at.column) = narrow<Out>(x.slopes[part]);
  }
};
