// Runs a product whose arguments are plainly in order. Parsing them in Python takes longer than a small product does.
#include "python/bindings.h"
#include "python/plain.h"
#include "runtime/record.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

nb::handle unset_options, options_for, mark_written, long_way;  // held for the life of the process

bool read_number(nb::handle x, double& number) {
  return (PyFloat_CheckExact(x.ptr()) || PyLong_CheckExact(x.ptr())) && nb::try_cast(x, number);
}

bool read_dtype(nb::handle x, std::optional<DType>& dtype) {
  if (x.is_none()) return true;
  for (std::size_t code = 0; code < std::size(DTYPES); ++code)
    if (x.is(PyTuple_GET_ITEM(torch_dtypes.ptr(), code))) dtype = DType(code);
  return dtype.has_value();
}

bool read_activation(nb::handle x, Activation& activation) {
  if (!PyUnicode_CheckExact(x.ptr())) return x.is_none();
  for (std::size_t code = 1; code < std::size(ACTIVATIONS); ++code)
    if (PyUnicode_CompareWithASCIIString(x.ptr(), ACTIVATIONS[code]) == 0) activation = Activation(code);
  return activation != Activation::none;
}

bool read_call(const nb::tuple& fields, Call& call, Array* arrays) {
  const auto field = [&](int index) -> nb::handle { return PyTuple_GET_ITEM(fields.ptr(), index); };
  for (int x = A; x < OPERANDS; ++x) {
    if (x > B && field(x).is_none()) continue;
    if (!read_plain(field(x), x, arrays[x])) return false;
    call.*CALL_ARRAYS[x] = &arrays[x];
  }
  call.linear = nb::cast<bool>(field(LINEAR));
  const bool may_take_tf32 = call.a->device != CPU && call.a->dtype == DType::float32;  // by torch's own setting
  const bool unset = field(OPTIONS).is(unset_options) || field(OPTIONS).equal(unset_options);
  if (may_take_tf32 || !unset)
    call.options = options_of(options_for(call.linear ? "x" : "a", field(A), field(OPTIONS)));
  return read_number(field(ALPHA), call.alpha) && read_number(field(BETA), call.beta) &&
         read_dtype(field(OUT_DTYPE), call.out_dtype) && read_activation(field(ACTIVATION), call.activation);
}

// Null if the call must go the long way. Nothing has then been written.
nb::object try_shortcut(const nb::tuple& fields) {
  Call call{};
  Array arrays[OPERANDS], result;
  if (!read_call(fields, call, arrays)) return {};
  const bool on_cpu = call.a->device == CPU;
  if (on_cpu && call.options.backend == Backend::triton) return {};
  check(call, result);
  if (result.empty() || out_clobbers_input(call)) return {};

  const Allocator allocate{nb::none(), PyTuple_GET_ITEM(fields.ptr(), A), call.a->dtype};
  const nb::object made = call.out ? nb::borrow(PyTuple_GET_ITEM(fields.ptr(), OUT)) : allocate(result);
  const Problem problem = canonical(call, call.out ? *call.out : result);
  const ProgramCache::Entry program = on_cpu ? nullptr : programs.find(signature_of(problem));
  if (!on_cpu && !program) return {};
  record_product(call, call.out, problem);
  on_cpu ? run_on_cpu(problem) : launch(*program, problem, allocate);
  if (call.out) mark_written(made);
  return made;
}

}  // namespace

void connect_shortcut(nb::object unset, nb::object options, nb::object written, nb::object otherwise) {
  unset_options = unset.release();
  options_for = options.release();
  mark_written = written.release();
  long_way = otherwise.release();
}

nb::object product(nb::tuple fields) {
  const nb::object result = try_shortcut(fields);
  return result.is_valid() ? result : long_way(fields);
}

}  // namespace matmill::python
