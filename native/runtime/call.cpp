#include "runtime/call.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "runtime/error.h"
#include "runtime/indexed.h"
#include "runtime/ragged.h"

namespace matmill {
namespace {

DType result_dtype(const Call& call, Named a, Named b) {
  if (!call.format && a->dtype != b->dtype && !(is_float8(a->dtype) && is_float8(b->dtype)))
    throw TypeError(a.has_dtype() + " and " + b.has_dtype() + "; convert one, so that both have the same dtype");
  const Named out = call.named(OUT);
  if (call[OUT] && call.out_dtype && out->dtype != *call.out_dtype)
    throw TypeError(out.has_dtype() + ", but out_dtype is " + name_of(*call.out_dtype) +
                    "; pass only one of them, or make them agree");
  const bool scaled = call[A_SCALE] || call[B_SCALE];
  if (!call[OUT] && !call.out_dtype)
    return is_float8(a->dtype) || scaled ? DType::bfloat16 : is_integer(a->dtype) ? DType::int32 : a->dtype;
  const DType asked = call[OUT] ? out->dtype : *call.out_dtype;
  if (is_float8(asked) || (is_integer(asked) && !is_integer(a->dtype)) || (asked == DType::int32 && scaled))
    throw TypeError((call[OUT] ? out.has_dtype() : "out_dtype is " + name_of(asked)) + ", but a product of " +
                    name_of(a->dtype) + (scaled ? " with scales" : "") + " must give float16, bfloat16, float32" +
                    (!is_integer(a->dtype) ? " or float64"
                     : scaled              ? ", float64 or int8"
                                           : ", float64, int8 or int32"));
  return asked;
}

std::string number_text(double value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, value).ptr};
}

// An int32 result is computed in integers from end to end.
void check_integer_epilogue(const Call& call) {
  check_whole_factors(call.alpha, call[C] ? call.beta : 0);
  if (call.activation != Activation::none && call.activation != Activation::relu)
    throw NumberError("activation is '" + name_of(call.activation) +
                      "', but an int32 result takes only 'relu'; ask for a float or int8 out_dtype");
}

// The size of the batch axis that lies `back` places before the matrix.
i64 batch_size(Named x, int back) { return x->rank - 2 >= back ? x->shape[x->rank - 2 - back] : 1; }

void find_shape(const Call& call, Named a, Named b, Array& result) {
  for (Named x : {a, b})
    if (x->rank == 0) throw ValueError(x.has_shape() + ", but needs at least one dimension");
  const i64 a_k = a->shape[a->rank - 1], b_k = b->shape[call.b_k_axis()];
  if (a_k != b_k)
    throw ValueError(a.has_shape() + " and " + b.has_shape() + ", but the last dimension of " + a.name + " (" +
                     std::to_string(a_k) + ") must equal the " +
                     (call.b_k_axis() == b->rank - 1 ? "last" : "second to last") + " of " + b.name + " (" +
                     std::to_string(b_k) + ")");
  result.rank = 0;
  for (int back = std::max(a->rank, b->rank) - 2; back > 0; --back) {
    const i64 in_a = batch_size(a, back), in_b = batch_size(b, back);
    if (in_a != in_b && in_a != 1 && in_b != 1)
      throw ValueError(a.has_shape() + " and " + b.has_shape() + ", whose batch dimensions do not broadcast: " +
                       std::to_string(in_a) + " and " + std::to_string(in_b) + " must be equal, or one of them 1");
    result.shape[result.rank++] = in_a == 1 ? in_b : in_a;
  }
  if (a->rank > 1) result.shape[result.rank++] = a->shape[a->rank - 2];
  if (b->rank > 1) result.shape[result.rank++] = b->shape[call.b_n_axis()];
}

void check_elementwise_dtype(Named x, const Array& result) {
  const bool or_float32 = result.dtype != DType::int32 && result.dtype != DType::float32;
  if (x->dtype != result.dtype && !(or_float32 && x->dtype == DType::float32))
    throw TypeError(x.has_dtype() + ", but must have the result's dtype (" + name_of(result.dtype) + ")" +
                    (or_float32 ? " or float32" : ""));
}

void check_broadcasts(Named x, const Array& result) {
  bool fits = x->rank <= result.rank;
  for (int d = 0; fits && d < x->rank; ++d)
    fits = x->shape[d] == 1 || x->shape[d] == result.shape[result.rank - x->rank + d];
  if (!fits) throw ValueError(x.has_shape() + ", but must broadcast to the result's shape " + result.shape_text());
}

void check_dense_shapes(const Call& call, Named a, Named b, Array& result) {
  find_shape(call, a, b, result);
  const int batch_rank = std::max({a->rank, b->rank, 2}) - 2;
  for_each_operand([&](Operand x, const OperandInfo& info) {
    if (call[x] && info.role == Role::scale) call.scaled_by(x).check(*call[x], result, batch_rank);
    if (call[x] && info.is_elementwise()) check_broadcasts(call.named(x), result);
  });
}

void check_out(Named out, const Array& result) {
  if (!std::equal(out->shape, out->shape + out->rank, result.shape, result.shape + result.rank))
    throw ValueError(out.has_shape() + ", but must have the result's shape " + result.shape_text());
  if (overlaps_itself(*out.array))
    throw OverlapError(out.has_shape() +
                       " and strides that make it overlap itself, as expand() does; each element needs its own memory");
}

}  // namespace

void check_whole_factors(double alpha, double beta) {
  for (const auto& [name, value] : {std::pair("alpha", alpha), std::pair("beta", beta)})
    if (!(std::abs(value) < 0x1p53) || value != std::trunc(value))
      throw NumberError(std::string(name) + " is " + number_text(value) +
                        ", but an int32 result needs a whole number below 2^53; ask for a float or int8 out_dtype");
}

void check(const Call& call, Array& result) {
  const Named a = call.named(A), b = call.named(B);
  for_each_operand([&](Operand x, const OperandInfo& info) {
    if (call[x] && call[x]->device != a->device && info.role != Role::scale)  // a scale's check says more
      throw ValueError(a.is_on() + " and " + call.named(x).is_on() + "; move all the tensors to one device");
  });
  if (call.format || call[SCALES] || call[ZEROS] || call[GLOBAL_SCALE]) check_packing(call);
  result.data = nullptr;
  result.device = a->device;
  result.dtype = result_dtype(call, a, b);
  if (call.indexed) {
    check_indexed_shapes(call, result);
  } else {
    call[OFFSETS] ? check_ragged_shapes(call, result) : check_dense_shapes(call, a, b, result);
  }
  for (Named x : {a, b})  // no other input is larger than these or the result
    if (is_too_large(*x.array)) throw ValueError(x.has_shape() + ", but must have and span fewer than 2^56 elements");
  std::fill_n(result.strides, result.rank, 0);
  if (is_too_large(result))
    throw ValueError("the result has shape " + result.shape_text() + ", but must have fewer than 2^56 elements");
  result.make_contiguous();
  for_each_operand([&](Operand x, const OperandInfo& info) {
    if (call[x] && info.is_elementwise()) check_elementwise_dtype(call.named(x), result);
  });
  if (result.dtype == DType::int32) check_integer_epilogue(call);
  if (call[OUT]) check_out(call.named(OUT), result);
  if (call.gate) check_gate(call, result);
}

bool out_clobbers_input(const Call& call) {
  for (int x = 0; call[OUT] && x < OPERANDS; ++x) {
    // Kernels read an addend's element just before they write that element of out. But a ragged bias has other rows.
    const bool in_step = OPERAND_INFO[x].is_elementwise() && !call[OFFSETS];
    if (call.reads(x) && may_overlap(*call[OUT], *call[x]) && !(in_step && same_view(*call[OUT], *call[x])))
      return true;
  }
  return false;
}

}  // namespace matmill
