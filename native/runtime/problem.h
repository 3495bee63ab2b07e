// A product in canonical form: what every back end computes, whichever entry point it came from.
#pragma once

#include <array>
#include <vector>

#include "runtime/call.h"

namespace matmill {

enum Operand { A, B, C, BIAS, OUT, OPERANDS };

// A batch of matrices, with strides in elements. a is M x K, b is K x N and the others are M x N.
struct Matrix {
  char* data;
  i64 batch[2], row, column;
  DType dtype;
  bool present;
};

struct BatchAxis {
  i64 size;
  std::array<i64, OPERANDS> strides;
};

// Canonical means:
// - batch axes are merged with each other, and into M or N, wherever the strides allow;
// - the product is transposed if that gives `out` the smaller stride along N, or turns one column into one row;
// - the stride of an axis of length 1 does not depend on what the caller had there;
// - c is absent if beta is 0.
struct Problem {
  std::array<Matrix, OPERANDS> matrices;
  i64 batch[2], m, n, k;
  double alpha, beta;
  Activation activation;
  Options options;
  Device device;
  bool transposed;               // matrices[A] is the caller's b
  std::vector<BatchAxis> outer;  // kernels take two batch axes, and for_each_launch() walks any others

  i64 rows(int operand) const { return operand == B ? k : m; }
  i64 columns(int operand) const { return operand == A ? k : n; }
};

// The type of the sums: int32, which wraps, for integer operands; float64 for float64; and otherwise float32.
constexpr DType sum_dtype(DType a) { return is_integer(a) ? DType::int32 : a == DType::float64 ? a : DType::float32; }

// The type that the epilogue computes in. float64 keeps an int8 result exact for whole alpha and beta.
constexpr DType epilogue_dtype(DType a, DType out) {
  if (out == DType::int32) return out;
  return a == DType::float64 || out == DType::float64 || out == DType::int8 ? DType::float64 : DType::float32;
}

// `call` has passed check(), and `out` is its `out` or its new result.
Problem canonical(const Call& call, const Array& out);

// Calls `launch` with the matrices at each index of the outer batch axes: once, if there are none.
template <class Launch>
void for_each_launch(const Problem& problem, Launch&& launch) {
  i64 count = 1;
  for (const BatchAxis& axis : problem.outer) count *= axis.size;
  for (i64 index = 0; index < count; ++index) {
    std::array<Matrix, OPERANDS> matrices = problem.matrices;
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
