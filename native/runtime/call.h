// A product as its caller wrote it, and the checks on its shapes, types and devices.
#pragma once

#include <optional>

#include "runtime/scales.h"

namespace matmill {

enum class Activation : std::uint8_t { none, relu, gelu, gelu_tanh, silu };
constexpr const char* ACTIVATIONS[] = {"none", "relu", "gelu", "gelu_tanh", "silu"};

// What a caller may ask of the planner.
enum class Backend : std::uint8_t { any, hopper, triton, cpu };
constexpr const char* BACKENDS[] = {"any", "hopper", "triton", "cpu"};

struct Options {
  Backend backend;
  bool allow_tf32;
  bool batch_invariant;    // a row's bits must not depend on the other rows
  std::uint8_t unused;     // as a Signature has no padding
  std::uint16_t sm_limit;  // the most multiprocessors to take, or 0 for all
};

// out = activation(alpha * (a * a_scale) @ (b * b_scale) + beta * c + bias)
struct Call {
  const Array *a, *b;
  const Array *c, *bias, *out, *a_scale, *b_scale;  // each may be null
  const Array* offsets;                             // of a ragged product, or null
  std::optional<DType> out_dtype;
  double alpha, beta;
  Activation activation;
  Options options;
  bool linear;  // b is a weight, stored as (N, K), and messages call the operands x and weight

  int b_k_axis() const { return b->rank == 1 ? 0 : b->rank - (linear ? 1 : 2); }
  int b_n_axis() const { return b->rank - (linear ? 2 : 1); }
  bool reads_c() const { return c && beta != 0; }
  Scaled scaled_a() const { return {linear ? "x" : "a", *a, true}; }
  Scaled scaled_b() const { return {linear ? "weight" : "b", *b, linear}; }
};

// Checks the call, and describes a new, contiguous result for it, with no data yet.
void check(const Call& call, Array& result);

// The part of check() that concerns alpha and beta, for an int32 result.
void check_whole_factors(double alpha, double beta);

// Whether writing `out` could change an input that is still to be read.
bool out_clobbers_input(const Call& call);

}  // namespace matmill
