#include "runtime/gate.h"

#include "runtime/call.h"
#include "runtime/error.h"

namespace matmill {
namespace {

bool are_alike(const Array& x, const Array& y) {
  bool alike = x.dtype == y.dtype && x.device == y.device && x.rank == y.rank &&
               bytes_apart(x, y) % std::max<i64>(bytes_of(x.dtype), 1) == 0;
  for (int d = 0; alike && d < x.rank; ++d)
    alike = x.shape[d] == y.shape[d] && (x.shape[d] == 1 || x.strides[d] == y.strides[d] || x.empty());
  return alike;
}

void check_slopes(const Array& slopes, const Array& result) {
  Array wanted = result;
  wanted.shape[0] = 1;
  for (int d = 0; d + 1 < result.rank; ++d) wanted.shape[0] *= result.shape[d];
  wanted.rank = 3, wanted.shape[1] = 2, wanted.shape[2] = result.shape[result.rank - 1];
  wanted.make_contiguous();
  if (!are_alike(slopes, wanted) || bytes_apart(wanted, slopes) % 16)
    throw ValueError("the slopes must be a new array of " + name_of(result.dtype) + " with shape " +
                     wanted.shape_text() + ", on the result's device");
}

}  // namespace

void check_gate(const Call& call, const Array& result) {
  const GivenGate& gate = *call.gate;
  for (int x = 0; x < OPERANDS; ++x) {
    const Array *first = gate.doubles(x) ? call[x] : nullptr, *second = gate.seconds[x];
    if (first && second ? !are_alike(*first, *second) : first || second)
      throw ValueError(std::string("the gate's ") + call.name(x) +
                       " and the up's differ, but must have one dtype, device, shape and layout");
  }
  if (is_integer(result.dtype)) throw TypeError("a gated product must give floats, not " + name_of(result.dtype));
  if (call[B]->rank != (call[OFFSETS] ? 3 : 2) || call.alpha != 1 || (gate.has_up() && call[C]))
    throw ValueError("a gated product takes one weight, or one for each group, and neither alpha nor c");
  if (!call[OFFSETS] && call[BIAS] && call[BIAS]->rank > 1)
    throw ValueError(call.named(BIAS).has_shape() + ", but that of a gated product has one dimension");
  if (gate.slopes_array && call.indexed) throw ValueError("an indexed product gives no slopes");
  if (gate.slopes_array) check_slopes(*gate.slopes_array, result);
  if (gate.gating == Gating::gradient &&
      (result.device == CPU || call[OFFSETS] || !call[C] || !call[OUT] || call[BIAS] ||
       call.activation != Activation::none || out_clobbers_input(call)))
    throw ValueError("a gate's gradient is a dense product on a GPU, with c, an out of its own, and nothing else");
}

}  // namespace matmill
