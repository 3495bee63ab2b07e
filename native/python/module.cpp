// matmill._native. Its functions are documented in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/known_tensors.h"
#include "python/reader.h"
#include "python/repeated_lists.h"
#include "runtime/error.h"
#include "runtime/list.h"
#include "runtime/record.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

Problem read_problem(nb::handle record, bool runs) {
  if (!is_call(record)) return read_quantization(record, runs);
  const CheckedCall call(record);
  const Problem problem = call.problem();
  if (runs) record_product(call, call.in_place(), problem);
  return problem;
}

nb::object multiply(nb::handle record, const ProgramHandle* forced) {
  Reader call(record);
  if (!call.read()) return nb::not_implemented();
  Array result;
  check(call, result);
  const bool in_place = call[OUT] && !out_clobbers_input(call);
  const nb::object made = in_place ? nb::object() : call.allocator(result);
  if (!result.empty() || (call[OFFSETS] && result.device == CPU)) {  // on the CPU, offsets are always checked
    const Problem problem = canonical(call, in_place ? *call[OUT] : result);
    if (!forced) record_product(call, in_place, problem);
    if (!run(problem, call.allocator, forced)) return nb::not_implemented();
  }
  if (!call[OUT]) return made;
  if (made) hooks.deliver(call.field(OUT), made);
  if (call.allocator.makes_tensors()) mark_written(call.field(OUT));
  return nb::borrow(call.field(OUT));
}

void make_program(ProgramHandle* self, const std::vector<i64>& words, const std::vector<std::uintptr_t>& addresses) {
  std::vector<driver::Function> functions;
  for (std::uintptr_t address : addresses) functions.push_back(reinterpret_cast<driver::Function>(address));
  new (self) ProgramHandle{std::make_shared<Program>(words, functions)};
}

void launch_with(const ProgramHandle& self, Device device, nb::tuple given) {
  Inputs inputs{};
  if (given.size() > inputs.size()) throw ValueError("a program has too many inputs");
  for (std::size_t i = 0; i < given.size(); ++i) inputs[i] = nb::cast<i64>(given[i]);
  const driver::Stream stream = current_stream(device);
  const nb::gil_scoped_release unlocked;
  self.program->launch(device, inputs, stream);
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
}

void connect(nb::handle given) {
  connect_arrays(given);
  connect_call_type(given.attr("Call"));
  const auto hold = [&](const char* name) { return nb::getattr(given, name).release(); };
  hooks = {hold("dtypes"),        hold("view"),
           hold("view_second"),   hold("checked_settings"),
           hold("check_backend"), hold("torch_allows_tf32"),
           hold("is_native"),     hold("allocate_numpy"),
           hold("empty_on_cpu"),  hold("empty_on_current_gpu"),
           hold("current_gpu"),   hold("deliver"),
           hold("find_program"),  hold("cpu_threads")};
}

void define_cpu(nb::module_& module) {
  nb::list isas;
  for (const cpu::Isa& isa : cpu::usable_isas()) isas.append(isa.name);
  module.attr("CPU_ISAS") = nb::tuple(isas);
  module.def("cpu_plan",
             [](nb::handle record) { return cpu::plan_name(CheckedCall(record).problem(), forced_on_cpu); });
  module.def("force_cpu", [](const std::string& name, bool main_path) {
    for (const cpu::Isa& isa : cpu::usable_isas())
      if (name == isa.name) return void(forced_on_cpu = {&isa, main_path});
    throw ValueError("the instruction set is '" + name + "', but must be one of CPU_ISAS");
  });
}

void define(nb::module_& module) {
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);

  define_constants(module);
  define_cpu(module);
  define_rows(module);
  define_lists(module);
  define_quantizers(module);
  define_stored_plans(module);

  nb::class_<ProgramHandle>(module, "Program")
      .def("__init__", make_program)
      .def("launch", launch_with)
      .def("evaluate", [](const ProgramHandle& self, nb::handle record, std::uintptr_t workspace) {
        const Problem problem = read_problem(record, true);
        std::vector<std::vector<i64>> launches;
        for_each_launch(problem, [&](const Matrices& matrices) {
          launches.push_back(self.program->evaluate(problem, matrices, reinterpret_cast<void*>(workspace)));
        });
        return std::pair(launches, problem.transposed);
      });

  module.def("connect", connect);
  module.def("inspect", [](nb::tuple arrays) {
    return int(inspect(&PyTuple_GET_ITEM(arrays.ptr(), 0), is_call(arrays) ? std::size_t(OPERANDS) : arrays.size()));
  });
  module.def("connect_known_tensors", known::connect, nb::arg().none());
  module.def("mark_written", [](nb::tuple tensors) {
    for (nb::handle x : tensors) mark_written(x);
  });
  module.def("with_tuples", with_tuples);
  module.def("call_of_operator", call_of_operator);
  module.def("multiply", multiply, nb::arg(), nb::arg().none());
  module.def("signature", [](nb::handle record) {
    const Problem problem = read_problem(record, false);
    return nb::make_tuple(to_python(signature_of(problem)), problem.empty());
  });
  module.def("scale_rule", [](const char* name, nb::handle description, bool k_is_last) {
    Array operand;
    return Scaled{name, read_array(description, name, operand), k_is_last}.rule();
  });
  module.def("result", [](nb::handle record) {
    const CheckedCall call(record);
    return nb::make_tuple(shape_of(call.result), int(call.result.dtype), call.in_place());
  });
  module.def("overlaps_itself", [](nb::handle description) {
    Array array;
    return overlaps_itself(read_array(description, "out", array));
  });
  module.def("listed_signature", [](nb::handle record) {
    List list(1);
    list.add(CheckedCall(record));
    const std::vector<Table> tables = tables_of(list.problems);
    return tables.empty() ? nb::object(nb::none()) : nb::object(to_python(tables[0].signature));
  });
  module.def("top_of_range", top_of_range);
  module.def("forget_programs", [] { programs.clear(), Snapshot::forget_all(); });
  module.def("cached_programs", [] { return programs.size(); });
  module.def("gpu_properties", [](Device device) {
    const auto [name, capability, multiprocessors, shared_bytes, l2_bytes, bandwidth] = driver::properties(device);
    return std::tuple(name, capability, multiprocessors, shared_bytes, l2_bytes, bandwidth);
  });
  module.def("gpu_count", driver::gpu_count);
  module.def("load_kernel", [](Device device, nb::bytes cubin, const char* name) {
    const std::string_view image(cubin.c_str(), cubin.size());
    const nb::gil_scoped_release unlocked;
    return reinterpret_cast<std::uintptr_t>(driver::load(device, image, name));
  });
}

}  // namespace
}  // namespace matmill::python

NB_MODULE(_native, module) { matmill::python::define(module); }
