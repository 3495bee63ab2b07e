// A product in canonical form: what every back end computes, whichever entry point it came from.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/call.h"

namespace matmill {

enum Operand { A, B, C, BIAS, OUT, A_SCALE, B_SCALE, OFFSETS, OPERANDS };
constexpr const char* OPERAND_NAMES[] = {"a", "b", "c", "bias", "out", "a_scale", "b_scale", "offsets"};

// How the matrices of a batch lie. In the ragged forms, batch[1] counts the groups: see ragged.h and list.h.
enum class Form : std::uint8_t { dense, ragged_rows, ragged_sum, list };
constexpr const char* FORMS[] = {"dense", "ragged_rows", "ragged_sum", "list"};
constexpr i64 LONGEST_IN_GROUPS = i64(1) << 30;  // their kernels count in 32 bits

// A batch of matrices, with strides in elements. a is M x K, b is K x N, and c, bias and out are M x N.
// A scale lies over its operand, with strides from one block to the next, which are 0 where the grain is whole.
struct Matrix {
  char* data;
  i64 batch[2], row, column;
  DType dtype;
  bool present;
  Grain grain[2];  // of a scale, along rows and along columns

  void transpose() {
    std::swap(row, column);
    std::swap(grain[0], grain[1]);
  }
};

using Matrices = std::array<Matrix, OPERANDS>;

// Makes them those of the product of b's transpose and a's.
void transpose(Matrices& matrices);

inline bool has_scales(const Matrices& x) { return x[A_SCALE].present || x[B_SCALE].present; }

// Whether this scale changes along K, so that it applies to each block's sum. Any other applies to the whole sum.
inline bool scales_blocks(const Matrices& x, Operand scale) {
  return x[scale].present && x[scale].grain[scale == A_SCALE] == Grain::block;
}

struct BatchAxis {
  i64 size;
  std::array<i64, OPERANDS> strides;
};

// Shared, so that copying a Problem allocates nothing.
struct OuterAxes {
  std::shared_ptr<const std::vector<BatchAxis>> axes;

  const BatchAxis* begin() const { return axes ? axes->data() : nullptr; }
  const BatchAxis* end() const { return axes ? axes->data() + axes->size() : nullptr; }
};

// Canonical means:
// - batch axes are merged with each other, and into M or N, wherever the strides allow;
// - the product is transposed if that gives `out` the smaller stride along N, or turns one column into one row;
// - the stride of an axis of length 1 does not depend on what the caller had there;
// - c is absent if beta is 0, and scales are if K is.
//
// Without b, it is a quantization: from a, it makes out and a_scale, and N equals K.
struct Problem {
  Matrices matrices;
  i64 batch[2], m, n, k;
  double alpha, beta;
  Activation activation;
  Options options;
  Device device;
  bool transposed;  // matrices[A] is the caller's b
  OuterAxes outer;  // kernels take two batch axes, and for_each_launch() walks any others
  Form form = Form::dense;

  bool empty() const {
    const auto vanishes = [](const BatchAxis& axis) { return axis.size == 0; };
    return !m || !n || !batch[0] || !batch[1] || std::any_of(outer.begin(), outer.end(), vanishes);
  }
  i64 rows(int operand) const { return operand == B || operand == B_SCALE ? k : m; }
  i64 columns(int operand) const { return operand == A || operand == A_SCALE ? k : n; }
};

// The type of the sums: float64 for float64; int32, which wraps, for integers without block scales; else float32.
DType sum_dtype(const Matrices& matrices);

// The type that the epilogue computes in. float64 keeps an unscaled int8 result exact for whole alpha and beta.
DType epilogue_dtype(const Matrices& matrices);

// `call` has passed check(), and `out` is its `out` or its new result.
Problem canonical(const Call& call, const Array& out);

// The same for one of a list, whose a and b are matrices. It is never transposed.
Problem listed(const Call& call, const Array& out);

// A product that only fills this one's `out` with zeros.
Problem zeros_for(Problem problem);

// Makes a contiguous vector look like one line of a well-aligned matrix.
void settle_unit_axes(Matrix& x, i64 rows, i64 columns);

// `q` is contiguous and has the shape of `x`. `scale` is contiguous, with one value for each grain of the last two
// axes.
Problem quantization(const Array& x, const Array& q, const Array& scale, std::array<Grain, 2> grain, Options options);

// Calls `launch` with the matrices at each index of the outer batch axes: once, if there are none.
template <class Launch>
void for_each_launch(const Problem& problem, Launch&& launch) {
  i64 count = 1;
  for (const BatchAxis& axis : problem.outer) count *= axis.size;
  for (i64 index = 0; index < count; ++index) {
    Matrices matrices = problem.matrices;
    i64 rest = index;
    for (const BatchAxis& axis : problem.outer) {
      for (int x = 0; x < OPERANDS; ++x)
        matrices[x].data += rest % axis.size * axis.strides[x] * bytes_of(matrices[x].dtype);
      rest /= axis.size;
    }
    launch(matrices);
  }
}

}  // namespace matmill
