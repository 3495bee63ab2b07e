#include "python/bindings.h"

#include <nanobind/stl/string.h>

#include "runtime/error.h"
#include "runtime/indexed.h"
#include "runtime/ragged.h"

namespace nb = nanobind;

namespace matmill::python {

Hooks hooks;
ProgramCache programs;
thread_local cpu::Forced forced_on_cpu;

Backend backend_of(nb::handle name) {
  if (name.is_none()) return Backend::any;
  for (const char* const& each : BACKENDS)
    if (nb::cast<std::string>(name) == each) return Backend(&each - BACKENDS);
  throw ValueError("backend is '" + nb::cast<std::string>(name) + "', which is not one of matmill's");
}

// The fields of a `Scale` or a `Layout`, or None.
static nb::object to_python(const Layout& x, Role role) {
  const auto size = [&](int axis) {
    return x.group_size[axis] == WHOLE_AXIS ? nb::none() : nb::cast(x.group_size[axis]);
  };
  if (x.order == Order::absent) return nb::none();
  if (role == Role::scale || role == Role::decoding)
    return nb::make_tuple(size(0), size(1), name_of(x.dtype), x.vector_bytes);
  return nb::make_tuple(name_of(x.dtype), ORDERS[int(x.order)], x.aligned, x.whole_vectors, x.on_cache_lines,
                        nb::make_tuple(x.repeats[0], x.repeats[1], x.repeats[2], x.repeats[3]), x.interleaved);
}

nb::dict to_python(const Signature& x) {
  const auto operand = [&](int index) { return to_python(x.layouts[index], OPERAND_INFO[index].role); };
  nb::dict fields;
  fields["kind"] = KINDS[int(x.kind)], fields["device"] = x.device,
  fields["backend"] = BACKENDS[int(x.options.backend)];
  fields["batch"] = nb::make_tuple(x.batch[0], x.batch[1]), fields["m"] = x.m, fields["n"] = x.n;
  if (x.kind == Kind::quantization) {
    fields["x"] = operand(SOURCE), fields["q"] = operand(QUANTIZED), fields["scale"] = operand(NEW_SCALE);
    return fields;
  }
  nb::list operands;
  for (int index = 0; index < OPERANDS; ++index) operands.append(operand(index));
  fields["k"] = x.k, fields["operands"] = operands;
  fields["form"] = FORMS[int(x.form)], fields["activation"] = name_of(x.activation);
  fields["multiply_dtype"] = name_of(multiply_dtype(x.layouts[A].dtype, x.layouts[B].dtype));
  fields["accumulator_dtype"] = name_of(x.accumulator_dtype), fields["epilogue_dtype"] = name_of(x.epilogue_dtype);
  fields["allow_tf32"] = x.options.allow_tf32, fields["batch_invariant"] = x.options.batch_invariant;
  fields["sm_limit"] = x.options.sm_limit, fields["symmetric"] = x.symmetric;
  if (x.gating != Gating::none) fields["gate"] = nb::make_tuple(GATINGS[int(x.gating)], x.has_full_gate);
  return fields;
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
    const nb::object found = hooks.find_program(to_python(signature));
    if (found.is_none()) return nullptr;
    program = nb::cast<ProgramHandle>(found).program;
    programs.insert(signature, program);
  }
  return program;
}

nb::object Allocator::operator()(Array& array) const {
  const nb::object shape = shape_of(array);
  if (function) {
    const auto made = nb::cast<nb::tuple>(function(shape, int(array.dtype)));
    read_array(made[1], "the result", array);
    return made[0];
  }
  if (!makes_tensors()) {
    const nb::object made = hooks.allocate_numpy(shape, int(array.dtype));
    if (!read_numpy(made, true, array)) throw RuntimeError("NumPy has made an array that cannot be read");
    return made;
  }
  const nb::handle quickly = array.device == CPU ? hooks.empty_on_cpu : hooks.empty_on_current_gpu;
  const bool is_here = array.device == CPU || nb::cast<Device>(hooks.current_gpu()) == array.device;
  if (is_here && !quickly.is_none() && !array.empty()) {  // torch gives an empty one other strides
    const nb::object made = quickly(shape, tuple_of(array.strides, array.rank), hooks.dtypes[int(array.dtype)]);
    read_array(made, "the result", array);
    return made;
  }
  // torch parses separate sizes and no keyword fastest, by a third of a small call's time.
  static const nb::handle name = PyUnicode_InternFromString("new_empty");
  const nb::object new_empty = nb::getattr(like, name);
  const nb::object made = array.dtype != like_dtype || array.rank == 0
                              ? new_empty(shape, nb::arg("dtype") = hooks.dtypes[int(array.dtype)])
                              : nb::steal(PyObject_Call(new_empty.ptr(), shape.ptr(), nullptr));
  if (!made) throw nb::python_error();
  read_array(made, "the result", array);
  return made;
}

nb::object make_workspace(const Program& program, const Problem& problem, const Allocator& allocate, Array& workspace) {
  workspace.data = nullptr;
  workspace.dtype = allocate.like_dtype;  // which is the quickest to ask for
  workspace.device = problem.device;
  workspace.rank = 1;
  workspace.strides[0] = 1;
  workspace.shape[0] = ceil_div(program.workspace_bytes(problem), bytes_of(workspace.dtype));
  return workspace.empty() ? nb::object() : allocate(workspace);
}

void launch(const Program& program, const Problem& problem, const Allocator& allocate, const std::vector<i64>& table) {
  Array workspace;
  // Released on return: torch's allocator hands it out again only to later work on the same stream.
  const nb::object owner = make_workspace(program, problem, allocate, workspace);
  const driver::Stream stream = current_stream(problem.device);
  const nb::gil_scoped_release unlocked;  // a launch blocks while the stream's queue is full
  program.launch(problem, workspace.data, stream, table);
}

void run_on_cpu(const Problem& problem) {
  constexpr double TINY = 1 << 13;  // too little work to ask for threads, or to release the GIL
  const bool is_product = problem.kind == Kind::product, is_dense = problem.form == Form::dense;
  if (is_dense && problem.empty()) return;
  if (is_dense && is_product && !problem.outer.axes && cpu::work_of(problem) < TINY)
    return cpu::multiply(problem, 1, forced_on_cpu);
  const int threads = nb::cast<int>(hooks.cpu_threads());
  const nb::gil_scoped_release unlocked;
  if (!is_dense)
    return cpu::multiply_all((problem.form == Form::indexed ? rows_of : groups_of)(problem), threads, forced_on_cpu);
  (is_product ? cpu::multiply : cpu::quantize)(problem, threads, forced_on_cpu);
}

void run_on_cpu(const std::vector<Problem>& problems) {
  const int threads = nb::cast<int>(hooks.cpu_threads());
  const nb::gil_scoped_release unlocked;
  cpu::multiply_all(problems, threads, forced_on_cpu);
}

bool run(const Problem& problem, const Allocator& allocate, const ProgramHandle* forced) {
  if (problem.device == CPU) return run_on_cpu(problem), true;
  if (problem.form == Form::indexed && problem.empty()) return true;
  const ProgramCache::Entry program = forced ? forced->program : program_for(signature_of(problem));
  if (program) launch(*program, problem, allocate);
  return bool(program);
}

}  // namespace matmill::python
