// A product or a quantization in canonical form: what every back end computes, whichever entry point it came from.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/call.h"

namespace matmill {

enum class Kind : std::uint8_t { product, quantization, dequantization };
constexpr const char* KINDS[] = {"product", "quantization", "dequantization"};

// The places of a quantization's three matrices, which are M x N. They fold and launch as a product's do.
constexpr Operand SOURCE = A, QUANTIZED = OUT, NEW_SCALE = A_SCALE;
// A dequantization has a packed b, as a product does, and writes its transpose to this matrix of N x K.
constexpr Operand DEQUANTIZED = A;

// How the matrices of a batch lie: see ragged.h, list.h and indexed.h. In a ragged form, batch[1] counts the groups.
enum class Form : std::uint8_t { dense, ragged_rows, ragged_sum, list, indexed };
constexpr const char* FORMS[] = {"dense", "ragged_rows", "ragged_sum", "list", "indexed"};
constexpr i64 LONGEST_IN_GROUPS = i64(1) << 30;  // their kernels count in 32 bits

// A batch of matrices, with strides in elements. A scale, and what decodes a packed b, lies over its factor, with
// strides from one group to the next, which are 0 along a whole axis.
struct Matrix {
  char* data;
  i64 batch[2], row, column;
  DType dtype;
  bool present;
  GroupSize group_size[2];  // of a scale: the rows and the columns that share one value

  void advance(i64 elements) { data += bytes_of(dtype, elements); }
  void transpose() {
    std::swap(row, column);
    std::swap(group_size[0], group_size[1]);
  }
};

using Matrices = std::array<Matrix, OPERANDS>;

// Puts each operand's item in its partner's place, as transposing a product does.
template <class Items>
void swap_partners(Items& items) {
  for_each_operand([&](Operand x, const OperandInfo& info) {
    if (x < info.partner) std::swap(items[x], items[info.partner]);
  });
}

// Makes them those of the product of b's transpose and a's.
void transpose(Matrices& matrices);

// Then b holds codes, and its stride along K is 1.
inline bool is_packed(const Matrices& x) { return x[SCALES].present; }

inline bool has_scales(const Matrices& x) { return x[A_SCALE].present || x[B_SCALE].present; }

// Whether this scale changes along K, so that it applies to the sum of each group. Any other applies to the whole sum.
inline bool scales_blocks(const Matrices& x, Operand scale) {
  return x[scale].present && x[scale].group_size[factor_of(scale) == A ? 1 : 0] != WHOLE_AXIS;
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
// - the product is transposed if that gives `out` the smaller stride along N, or turns one column into one row,
//   unless b is packed, or the product is gated or indexed;
// - the stride of an axis of length 1 does not depend on what the caller had there;
// - c is absent if beta is 0, and scales are if K is. Without terms b is not packed either.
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
  Kind kind = Kind::product;
  Gate gate;
  i64 experts;     // of an indexed product
  bool symmetric;  // b is a's transpose, and nothing else tells rows from columns. So one triangle gives the other.

  bool empty() const {
    const auto vanishes = [](const BatchAxis& axis) { return axis.size == 0; };
    return !m || !n || !batch[0] || !batch[1] || (form == Form::indexed && !experts) ||
           std::any_of(outer.begin(), outer.end(), vanishes);
  }
  i64 size(Dimension along) const { return std::array<i64, 4>{1, m, n, k}[int(along)]; }
  i64 rows(int operand) const { return size(OPERAND_INFO[operand].rows); }
  i64 columns(int operand) const { return size(OPERAND_INFO[operand].columns); }
};

// The type in which factors that are stored in these two are multiplied: the wider one. Two of one width, such as the
// two kinds of float8, are multiplied as they are, and this gives a's.
constexpr DType multiply_dtype(DType a, DType b) { return bits_of(b) > bits_of(a) ? b : a; }

// It is float64 for float64; int32, which wraps, for integers without block scales; and otherwise float32.
DType accumulator_dtype(const Matrices& matrices);

// The type that the epilogue computes in. float64 keeps an unscaled int8 result exact for whole alpha and beta.
DType epilogue_dtype(const Matrices& matrices);

// `call` has passed check(), and `out` is its `out` or its new result.
Problem canonical(const Call& call, const Array& out);

// The same for one of a list, whose a and b are matrices. It is never transposed.
Problem listed(const Call& call, const Array& out);

// A product that only fills this one's `out` with zeros.
Problem zeros_for(Problem problem);

// Makes a contiguous vector look like one row or column of a well-aligned matrix.
void settle_unit_axes(Matrix& x, i64 rows, i64 columns);

// `q` has the shape of `x`, and `scale` a value for each group of the last two axes. Both are contiguous.
Problem quantization(const Array& x, const Array& q, const Array& scale, std::array<GroupSize, 2> group_size,
                     Backend backend);

// `call` has passed check(), and its a is the target: an array with the shape of its packed weight, of rank 2 or 3.
Problem dequantization(const Call& call);

// Calls `launch` with the matrices at each index of the outer batch axes: once, if there are none.
template <class Launch>
void for_each_launch(const Problem& problem, Launch&& launch) {
  i64 count = 1;
  for (const BatchAxis& axis : problem.outer) count *= axis.size;
  for (i64 index = 0; index < count; ++index) {
    Matrices matrices = problem.matrices;
    i64 rest = index;
    for (const BatchAxis& axis : problem.outer) {
      for (int x = 0; x < OPERANDS; ++x) matrices[x].advance(rest % axis.size * axis.strides[x]);
      rest /= axis.size;
    }
    launch(matrices);
  }
}

}  // namespace matmill
