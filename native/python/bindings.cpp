#include "python/bindings.h"

#include <nanobind/stl/string.h>

#include "runtime/error.h"
#include "runtime/ragged.h"

namespace nb = nanobind;

namespace matmill::python {

ProgramCache programs;
nb::handle torch_dtypes, empty_on_cpu, find_program, cpu_threads;
thread_local cpu::Forced forced_on_cpu;

Options options_of(nb::handle object) {
  const auto fields = nb::cast<nb::tuple>(object);
  return {Backend(nb::cast<int>(fields[0])), nb::cast<bool>(fields[1]), nb::cast<bool>(fields[2]), 0,
          nb::cast<std::uint16_t>(fields[3])};
}

Call settings_of(const nb::tuple& fields) {
  const auto field = [&](int index) -> nb::handle { return fields[index]; };
  Call call{};
  if (!field(OUT_DTYPE).is_none()) call.out_dtype = DType(nb::cast<int>(field(OUT_DTYPE)));
  call.alpha = nb::cast<double>(field(ALPHA));
  call.beta = nb::cast<double>(field(BETA));
  call.activation = Activation(nb::cast<int>(field(ACTIVATION)));
  call.options = options_of(field(OPTIONS));
  call.linear = nb::cast<bool>(field(LINEAR));
  return call;
}

const Array* read_scale(nb::handle object, const char* name, const Scaled& side, Array& array) {
  try {
    return read_array(object, name, array);
  } catch (const TypeError& error) {
    throw TypeError(error.what() + ("; " + side.rule()));
  } catch (const ValueError& error) {
    throw ValueError(error.what() + ("; " + side.rule()));
  }
}

nb::tuple to_python(const Signature& signature) {
  nb::list layouts, scales;
  for (const auto& [dtype, order, aligned, whole_vectors, on_cache_lines, repeats] : signature.layouts) {
    const nb::object layout = nb::make_tuple(name_of(dtype), ORDERS[int(order)], aligned, whole_vectors, on_cache_lines,
                                             nb::make_tuple(repeats[0], repeats[1], repeats[2], repeats[3]));
    layouts.append(order == Order::absent ? nb::none() : layout);
  }
  for (const auto& [present, grain] : signature.scales)
    scales.append(present ? nb::object(nb::make_tuple(GRAINS[int(grain[0])], GRAINS[int(grain[1])])) : nb::none());
  const Options& options = signature.options;
  return nb::make_tuple(signature.device, nb::make_tuple(signature.batch[0], signature.batch[1]), signature.m,
                        signature.n, signature.k, nb::tuple(layouts), nb::tuple(scales), FORMS[int(signature.form)],
                        ACTIVATIONS[int(signature.activation)], name_of(signature.sum_dtype),
                        name_of(signature.epilogue_dtype), BACKENDS[int(options.backend)], options.allow_tf32,
                        options.batch_invariant, options.sm_limit);
}

static nb::object tuple_of(const i64* values, int count) {
  nb::object tuple = nb::steal(PyTuple_New(count));
  for (int i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, PyLong_FromLongLong(values[i]));
  return tuple;
}

nb::object shape_of(const Array& array) { return tuple_of(array.shape, array.rank); }

ProgramCache::Entry program_for(const Signature& signature) {
  ProgramCache::Entry program = programs.find(signature);
  if (!program) {
    program = nb::cast<ProgramHandle>(find_program(to_python(signature))).program;
    programs.insert(signature, program);
  }
  return program;
}

nb::object Allocator::operator()(Array& array) const {
  const nb::object shape = shape_of(array);
  if (!function.is_none()) {
    const auto made = nb::cast<nb::tuple>(function(shape, int(array.dtype)));
    read_array(made[1], "the result", array);
    return made[0];
  }
  if (array.device == CPU && !empty_on_cpu.is_none() && !array.empty()) {  // torch gives an empty one other strides
    const nb::object made = empty_on_cpu(shape, tuple_of(array.strides, array.rank), torch_dtypes[int(array.dtype)]);
    read_array(made, "the result", array);
    return made;
  }
  // torch parses separate sizes and no keyword fastest, by a third of a small call's time.
  static const nb::handle name = PyUnicode_InternFromString("new_empty");
  const nb::object new_empty = nb::getattr(like, name);
  const nb::object made = array.dtype != like_dtype || array.rank == 0
                              ? new_empty(shape, nb::arg("dtype") = torch_dtypes[int(array.dtype)])
                              : nb::steal(PyObject_Call(new_empty.ptr(), shape.ptr(), nullptr));
  if (!made) throw nb::python_error();
  read_array(made, "the result", array);
  return made;
}

void launch(const Program& program, const Problem& problem, const Allocator& allocate, const std::vector<i64>& table) {
  Array workspace;
  workspace.data = nullptr;
  workspace.dtype = allocate.like_dtype;  // which is the quickest to ask for
  workspace.device = problem.device;
  workspace.rank = 1;
  workspace.shape[0] = ceil_div(program.workspace_bytes(problem), bytes_of(workspace.dtype));
  // Released on return: torch's allocator hands it out again only to later work on the same stream.
  const nb::object owner = workspace.empty() ? nb::object() : allocate(workspace);
  const driver::Stream stream = current_stream(problem.device);
  const nb::gil_scoped_release unlocked;  // a launch blocks while the stream's queue is full
  program.launch(problem, workspace.data, stream, table);
}

void run_on_cpu(const Problem& problem) {
  constexpr double TINY = 1 << 13;  // too little work to ask for threads, or to release the GIL
  const bool is_product = problem.matrices[B].present, is_dense = problem.form == Form::dense;
  if (is_dense && problem.empty()) return;
  if (is_dense && is_product && !problem.outer.axes && cpu::work_of(problem) < TINY)
    return cpu::multiply(problem, 1, forced_on_cpu);
  const int threads = nb::cast<int>(cpu_threads());
  const nb::gil_scoped_release unlocked;
  if (!is_dense) return cpu::multiply_all(groups_of(problem), threads, forced_on_cpu);
  (is_product ? cpu::multiply : cpu::quantize)(problem, threads, forced_on_cpu);
}

}  // namespace matmill::python
