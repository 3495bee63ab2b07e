// A product as its caller wrote it, and the checks on its shapes, types and devices.
#pragma once

#include <array>
#include <optional>

#include "runtime/gate.h"
#include "runtime/operands.h"
#include "runtime/packing.h"

namespace matmill {

// What an activation asks of a GPU's epilogue: next to nothing, a few instructions, or many registers too.
enum class Effort { piecewise_linear, light, heavy };
constexpr const char* EFFORTS[] = {"piecewise_linear", "light", "heavy"};

// These are also the codes of matmill.h and of stored plans, so a new one goes last.
enum class Activation : std::uint8_t { none, relu, gelu, gelu_tanh, silu };
constexpr struct {
  const char* name;
  Effort effort;
} ACTIVATIONS[] = {
    {"none", Effort::piecewise_linear},
    {"relu", Effort::piecewise_linear},
    {"gelu", Effort::heavy},
    {"gelu_tanh", Effort::light},
    {"silu", Effort::light},
};

inline std::string name_of(Activation activation) { return ACTIVATIONS[int(activation)].name; }

// What a caller may ask of the planner.
enum class Backend : std::uint8_t { any, hopper, triton, cpu };
constexpr const char* BACKENDS[] = {"any", "hopper", "triton", "cpu"};

struct Options {
  Backend backend;
  bool allow_tf32;
  bool batch_invariant;    // a row's bits must not depend on the other rows
  std::uint8_t unused;     // so that a Signature has no padding
  std::uint16_t sm_limit;  // the most multiprocessors to take, or 0 for all
};

// out = activation(alpha * (a * a_scale) @ (b * b_scale) + beta * c + bias)
struct Call {
  std::array<const Array*, OPERANDS> arrays;  // null where absent
  std::optional<DType> out_dtype;
  double alpha, beta;
  Activation activation;
  Options options;
  bool linear;                     // b is a weight, stored as (N, K), and messages call the operands x and weight
  const Format* format = nullptr;  // if b is a packed weight
  i64 group_size = 0;              // of such a weight; K or more stands for the row
  const GivenGate* gate = nullptr;
  bool indexed = false;  // see indexed.h

  const Array* operator[](int operand) const { return arrays[operand]; }
  const char* name(int operand) const {
    return linear ? OPERAND_INFO[operand].name_in_linear : OPERAND_INFO[operand].name;
  }
  Named named(int operand) const { return {name(operand), arrays[operand]}; }
  bool reads(int operand) const { return arrays[operand] && operand != OUT && (operand != C || beta != 0); }

  int b_k_axis() const { return arrays[B]->rank == 1 ? 0 : arrays[B]->rank - (linear ? 1 : 2); }
  int b_n_axis() const { return arrays[B]->rank - (linear ? 2 : 1); }
  Scaled scaled_by(int scale) const {
    const Operand factor = factor_of(scale);
    return {name(factor), *arrays[factor], factor == A || linear};
  }
};

// Checks the call, and describes a new, contiguous result for it, with no data yet.
void check(const Call& call, Array& result);

// The part of check() that concerns alpha and beta, for an int32 result.
void check_whole_factors(double alpha, double beta);

// Whether writing `out` could change an input that is still to be read.
bool out_clobbers_input(const Call& call);

}  // namespace matmill
