// The scales of 8-bit operands: which shapes they may have, and how much of an operand each one covers.
#pragma once

#include "runtime/array.h"

namespace matmill {

// How many elements along one axis share a scale.
using GroupSize = std::uint16_t;
constexpr GroupSize WHOLE_AXIS = 0;
constexpr i64 SCALE_BLOCK = 128;  // the one group size that a caller may have, other than 1 and WHOLE_AXIS

// A factor of a product, as its scale sees it.
struct Scaled {
  const char* name;
  const Array& operand;
  bool k_is_last;  // as in a, and in a weight

  struct Axis {
    i64 size, stride;
  };
  // `x` is the factor or its scale. A missing axis has size 1.
  Axis along_k(const Array& x) const;
  Axis across_k(const Array& x) const;  // M for a, and N for b

  // What would do as its scale.
  std::string rule() const;

  // The first `batch_rank` axes of `product` are the batch axes that the scale must broadcast to.
  void check(const Array& scale, const Array& product, int batch_rank) const;
};

}  // namespace matmill
