#include "runtime/scales.h"

#include <algorithm>
#include <vector>

#include "runtime/error.h"

namespace matmill {
namespace {

Scaled::Axis axis_from_end(const Array& x, int back) {
  if (x.rank < back) return {1, 0};
  const i64 size = x.shape[x.rank - back];
  return {size, size == 1 ? 0 : x.strides[x.rank - back]};
}

// The one axis of a vector lies along K, and so does that of its scale.
bool ends_with_k(const Scaled& side, const Array& x) {
  return side.k_is_last || (side.operand.rank == 1 && x.rank == 1);
}

bool sizes_fit(const Scaled& side, i64 across, i64 along) {
  const i64 length = side.across_k(side.operand).size, k = side.along_k(side.operand).size;
  return (across == 1 || across == length || across == ceil_div(length, SCALE_BLOCK)) &&
         (along == 1 || along == ceil_div(k, SCALE_BLOCK));
}

}  // namespace

Scaled::Axis Scaled::along_k(const Array& x) const { return axis_from_end(x, ends_with_k(*this, x) ? 1 : 2); }
Scaled::Axis Scaled::across_k(const Array& x) const { return axis_from_end(x, ends_with_k(*this, x) ? 2 : 1); }

std::string Scaled::rule() const {
  const i64 length = across_k(operand).size, k = along_k(operand).size;
  std::vector<std::string> shapes;
  for (i64 across : {length, ceil_div(length, SCALE_BLOCK), i64(1)}) {
    for (i64 along : {i64(1), ceil_div(k, SCALE_BLOCK)}) {
      const std::string first = std::to_string(k_is_last ? across : along),
                        last = std::to_string(k_is_last ? along : across);
      const std::string shape = "(" + (operand.rank == 1 ? std::to_string(along) + "," : first + ", " + last) + ")";
      if (std::find(shapes.begin(), shapes.end(), shape) == shapes.end()) shapes.push_back(shape);
    }
  }
  std::string text =
      std::string(name) + " of shape " + operand.shape_text() + " takes float32 scales on its own device, of shape ";
  for (const std::string& shape : shapes) text += shape + (&shape == &shapes.back() ? " or ()" : ", ");
  return text + (operand.rank > 2 ? ", after any batch dimensions that broadcast" : "");
}

void Scaled::check(const Array& scale, const Array& product, int batch_rank) const {
  const auto own_name = [&] { return std::string(name) + "_scale"; };
  if (bits_of(operand.dtype) > 8)
    throw TypeError(own_name() + " is given, but " + name + " has dtype " + name_of(operand.dtype) +
                    "; only int8 and float8 take scales, so quantize() it, or use alpha");
  if (scale.dtype != DType::float32)
    throw TypeError(own_name() + " has dtype " + name_of(scale.dtype) + ", but " + rule());
  if (scale.device != operand.device)
    throw ValueError(own_name() + " is on " + scale.device_text() + " and " + name + " is on " + operand.device_text() +
                     ", but " + rule());

  const i64 across = across_k(scale).size, along = along_k(scale).size;
  // A flat list of scales for the rows must not pass for blocks along K, just because there are as many of those.
  const bool flat_along_k = scale.rank == 1 && operand.rank > 1 && along != 1;
  if (flat_along_k || !sizes_fit(*this, across, along)) {
    const std::string hint = !sizes_fit(*this, along, across) || (scale.rank == 1 && !k_is_last) ? ""
                             : scale.rank == 1 ? "; for a scale to each row, pass " + own_name() + "[:, None]"
                                               : "; if it is stored transposed, pass " + own_name() + ".mT";
    throw ValueError(own_name() + " has shape " + scale.shape_text() + ", but " + rule() + hint);
  }
  for (int back = 1; back <= scale.rank - 2; ++back) {
    const i64 size = axis_from_end(scale, back + 2).size;
    if (back > batch_rank || (size != 1 && size != product.shape[batch_rank - back]))
      throw ValueError(own_name() + " has shape " + scale.shape_text() +
                       ", whose batch dimensions do not broadcast to " + tuple_text(product.shape, batch_rank) + "; " +
                       rule());
  }
}

}  // namespace matmill
