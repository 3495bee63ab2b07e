// The scales of 8-bit operands: which shapes they may have, and how much of an operand each one covers.
#pragma once

#include "runtime/array.h"

namespace matmill {

constexpr i64 SCALE_BLOCK = 128;

// What shares one scale along an axis: each element has its own, or SCALE_BLOCK of them have, or the whole axis has.
enum class Grain : std::uint8_t { element, block, whole };
constexpr const char* GRAINS[] = {"element", "block", "whole"};

// An operand of a product, as its scale sees it. A line is a row of a or a column of b.
struct Scaled {
  const char* name;
  const Array& operand;
  bool k_is_last;  // as in a, and in a weight

  struct Axis {
    i64 size, stride;
  };
  Axis along_k(const Array& x) const;  // x is the operand or its scale; a missing axis has size 1
  Axis across_lines(const Array& x) const;

  // What would do as its scale.
  std::string rule() const;

  // The first `batch_rank` axes of `product` are the batch axes that the scale must broadcast to.
  void check(const Array& scale, const Array& product, int batch_rank) const;
};

}  // namespace matmill
