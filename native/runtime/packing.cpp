#include "runtime/packing.h"

#include <algorithm>

#include "runtime/call.h"
#include "runtime/error.h"

namespace matmill {
namespace {

bool is_wide_float(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32;
}

std::string quoted_name(const Format& format) { return std::string("'") + format.name + "'"; }

void check_group_size(const Format& format, i64 size, i64 k) {
  const auto first = format.group_sizes.begin(), last = first + format.choices;
  if (size >= k || (size > 0 && std::find(first, last, size) != last)) return;
  throw ValueError("group_size is " + std::to_string(size) + ", which the format " + quoted_name(format) + " lacks");
}

// Its last axis counts the groups, and the others are the weight's or, if it `broadcasts`, may be 1 or missing.
void check_shape(const Call& call, Operand operand, i64 groups, bool broadcasts) {
  const Array &b = *call[B], &x = *call[operand];
  i64 wanted[MAX_RANK];
  std::copy_n(b.shape, b.rank, wanted);
  wanted[b.rank - 2] = b.shape[call.b_n_axis()], wanted[b.rank - 1] = groups;
  bool fits = broadcasts ? x.rank <= b.rank : x.rank == b.rank;
  for (int back = 1; fits && back <= x.rank; ++back)
    fits = x.shape[x.rank - back] == wanted[b.rank - back] || (broadcasts && x.shape[x.rank - back] == 1);
  if (!fits)
    throw ValueError(call.named(operand).has_shape() + ", but must " + (broadcasts ? "broadcast to " : "be ") +
                     tuple_text(wanted, b.rank));
}

}  // namespace

void view_as_codes(Array& x, const Format& format, i64 k, bool k_is_last) {
  const Named codes{"codes", &x};
  const int per_byte = 8 / bits_of(format.codes), last = x.rank - 1;
  if (x.dtype != DType::uint8) throw TypeError(codes.has_dtype() + ", but must be uint8");
  if (x.rank < 2 || k < 0 || x.shape[last] != ceil_div(k, per_byte))
    throw ValueError(codes.has_shape() + ", but needs a row of " + std::to_string(ceil_div(k, per_byte)) +
                     " bytes for each output of a weight with " + std::to_string(k) + " inputs");
  if (x.shape[last] > 1 && x.strides[last] != 1 && !x.empty())
    throw ValueError("codes has rows that are not contiguous; pass codes.contiguous()");
  for (int d = 0; d < last; ++d) x.strides[d] *= per_byte;
  x.dtype = format.codes, x.shape[last] = k, x.strides[last] = 1;
  if (!k_is_last) std::swap(x.shape[last], x.shape[last - 1]), std::swap(x.strides[last], x.strides[last - 1]);
}

void check_packing(const Call& call) {
  if (!call.format || !call[SCALES]) throw ValueError("a packed weight needs both a format and scales");
  const Format& format = *call.format;
  const Named a = call.named(A), b = call.named(B), scales = call.named(SCALES);
  if (!is_wide_float(a->dtype))
    throw TypeError(a.has_dtype() + ", but a packed weight takes float16, bfloat16 or float32");
  for (Operand scale : {A_SCALE, B_SCALE})
    if (call[scale])
      throw TypeError(std::string(call.name(scale)) + " is given, but " + b.name +
                      " is a packed weight, which has its own scales; use alpha");
  if (call[OFFSETS] && !call.indexed && (a->rank != 2 || b->rank != 3))
    throw ValueError(a.has_shape() + " and " + b.has_shape() +
                     ", but with a packed weight they must be (T, K) and (G, K, N)");

  const i64 k = b->shape[call.b_k_axis()];
  check_group_size(format, call.group_size, k);
  const i64 groups = k ? ceil_div(k, std::min(call.group_size, k)) : 0;
  if (format.scales ? scales->dtype != *format.scales : !is_wide_float(scales->dtype))
    throw TypeError(scales.has_dtype() + ", but the format " + quoted_name(format) + " takes " +
                    (format.scales ? name_of(*format.scales) : "float16, bfloat16 or float32"));
  check_shape(call, SCALES, groups, false);
  const auto check_optional = [&](Operand operand, bool is_taken, DType dtype, i64 columns, bool broadcasts) {
    if (!call[operand]) return;
    const Named x = call.named(operand);
    if (!is_taken) throw ValueError(x.name + (" is given, but the format " + quoted_name(format)) + " has none");
    if (x->dtype != dtype) throw TypeError(x.has_dtype() + ", but must be " + name_of(dtype));
    check_shape(call, operand, columns, broadcasts);
  };
  check_optional(ZEROS, format.takes_zeros, DType::uint8, groups, false);
  check_optional(GLOBAL_SCALE, format.takes_global_scale, DType::float32, 1, true);
}

}  // namespace matmill
