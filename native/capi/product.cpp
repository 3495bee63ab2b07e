#include "capi/product.h"

#include <cmath>
#include <iterator>
#include <limits>

#include "capi/failure.h"

using namespace matmill;
using capi::Failure;
using capi::require_within;

static_assert(MATMILL_FLOAT8_E5M2 == int(DType::float8_e5m2) && MATMILL_B_SCALE == int(B_SCALE) &&
              MATMILL_SILU == int(Activation::silu) && MATMILL_CPU == CPU);

namespace {

// The C library has neither ragged products nor packed weights.
constexpr bool is_taken(int operand) {
  return OPERAND_INFO[operand].role != Role::index && OPERAND_INFO[operand].role != Role::decoding;
}

constexpr int last_operand() {
  int last = OPERANDS - 1;
  while (!is_taken(last)) --last;
  return last;
}

void check_extent(Named x) {
  if (is_too_large(*x.array))
    throw Failure(MATMILL_TOO_LARGE, x.has_shape() + " and strides " + tuple_text(x->strides, x->rank) +
                                         ", but must have and span fewer than 2^56 elements");
}

}  // namespace

void matmill_product::set_tensor(matmill_operand operand, matmill_dtype dtype, int rank, const int64_t* shape,
                                 const int64_t* strides) {
  require_within(MATMILL_BAD_VALUE, "operand", operand, last_operand());
  const std::string name = OPERAND_INFO[operand].name;
  if (!is_taken(operand)) throw Failure(MATMILL_BAD_VALUE, "operand is " + name + ", which the C library lacks");
  require_within(MATMILL_BAD_TYPE, "the dtype of " + name, dtype, ARRAY_DTYPES - 1);
  require_within(MATMILL_BAD_SHAPE, "the rank of " + name, rank, MAX_RANK);
  if (rank) capi::require_pointer(shape, ("the shape of " + name).c_str());
  Array x{nullptr, DType(dtype), CPU, rank, {}, {}};
  const Named named{name.c_str(), &x};
  std::copy_n(shape, rank, x.shape);
  if (std::any_of(shape, shape + rank, [](i64 size) { return size < 0; }))
    throw Failure(MATMILL_BAD_SHAPE, named.has_shape() + ", but no size may be negative");
  x.make_contiguous();
  for (int d = 0; strides && d < rank; ++d) x.strides[d] = shape[d] > 1 ? strides[d] : 0;
  check_extent(named);
  tensors[operand] = x;
}

void matmill_product::set_option(matmill_option option, int64_t value) {
  const auto within = [&](const char* name, i64 most) {
    return require_within(MATMILL_BAD_VALUE, name, value, most), value;
  };
  require_within(MATMILL_BAD_VALUE, "option", option, MATMILL_SM_LIMIT);
  if (option == MATMILL_ACTIVATION) activation = Activation(within("the activation", std::size(ACTIVATIONS) - 1));
  if (option == MATMILL_ALLOW_TF32) options.allow_tf32 = within("allow_tf32", 1);
  if (option == MATMILL_BATCH_INVARIANT) options.batch_invariant = within("batch_invariant", 1);
  if (option == MATMILL_SM_LIMIT) options.sm_limit = within("sm_limit", std::numeric_limits<std::uint16_t>::max());
}

Call matmill_product::call_on(Device device) {
  for (int x : {A, B, OUT})
    if (!tensors[x])
      throw Failure(MATMILL_BAD_SHAPE,
                    std::string("the product has no ") + OPERAND_INFO[x].name + "; set a, b and out");
  Call call{{}, {}, 1, 1, activation, options, false};
  for (int x = 0; x < OPERANDS; ++x)
    if (tensors[x]) tensors[x]->device = device, call.arrays[x] = &*tensors[x];
  call.options.allow_tf32 &= device != CPU && call[A]->dtype == DType::float32;  // as in Python, whose plans it shares
  Array result;
  check(call, result);
  return call;
}
