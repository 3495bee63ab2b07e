// Gated products. With g the product by b, and u that by a second weight, the up, each with its bias and scales:
//
//   result = activation(alpha * min(g, limit)) / alpha * (clamp(u, -limit, limit) + offset)
//
// Each array of the up is laid out like the gate's, so only its distance from that one is kept, as a stride along
// batch[0]. The kernel may also write the slopes: the derivatives of the result by g and by u.
//
// A gate's gradient is a product with two results. Each is the product times one c, which is one of those slopes.
#pragma once

#include <array>
#include <cmath>

#include "runtime/array.h"
#include "runtime/operands.h"

namespace matmill {

struct Call;

enum class Gating : std::uint8_t { none, result, result_and_slopes, gradient };
constexpr const char* GATINGS[] = {"none", "result", "result_and_slopes", "gradient"};

struct Gate {
  Gating gating = Gating::none;
  double limit = INFINITY, alpha = 1, offset = 0;
  char* slopes = nullptr;  // contiguous (M, 2, N), of the result's type

  explicit operator bool() const { return gating != Gating::none; }
  bool has_up() const { return gating == Gating::result || gating == Gating::result_and_slopes; }
  // Whether it is more than activation(g) * u.
  bool is_full() const { return limit != INFINITY || alpha != 1 || offset != 0; }
  // Whether there are two of this operand.
  bool doubles(int operand) const {
    return has_up() ? OPERAND_INFO[operand].is_of_weight()
                    : gating == Gating::gradient && (operand == C || operand == OUT);
  }
};

// A gate as its caller wrote it.
struct GivenGate : Gate {
  std::array<const Array*, OPERANDS> seconds{};  // of the operands that it doubles
  const Array* slopes_array = nullptr;
};

// The part of check() for a call with a gate.
void check_gate(const Call& call, const Array& result);

inline i64 bytes_apart(const Array& x, const Array& y) {
  return reinterpret_cast<std::intptr_t>(y.data) - reinterpret_cast<std::intptr_t>(x.data);
}

}  // namespace matmill
