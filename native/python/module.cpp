// matmill._native. Its functions are documented in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"
#include "python/plain.h"
#include "runtime/error.h"
#include "runtime/list.h"
#include "runtime/record.h"
#include "runtime/stored_plan.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

// The fields that follow the arrays in the tuple of a quantization.
enum QuantizationField { ROW_GRAIN = OPERANDS, COLUMN_GRAIN, QUANTIZATION_OPTIONS };

// A checked Call.
struct ParsedCall : Call {
  Array arrays[OPERANDS], result;

  explicit ParsedCall(const nb::tuple& fields) : Call(settings_of(fields)) {
    const auto field = [&](int index) -> nb::handle { return fields[index]; };
    a = read_array(field(A), linear ? "x" : "a", arrays[A]);
    b = read_array(field(B), linear ? "weight" : "b", arrays[B]);
    c = read_array(field(C), "c", arrays[C]);
    bias = read_array(field(BIAS), "bias", arrays[BIAS]);
    out = read_array(field(OUT), "out", arrays[OUT]);
    a_scale = read_scale(field(A_SCALE), linear ? "x_scale" : "a_scale", scaled_a(), arrays[A_SCALE]);
    b_scale = read_scale(field(B_SCALE), linear ? "weight_scale" : "b_scale", scaled_b(), arrays[B_SCALE]);
    offsets = read_array(field(OFFSETS), "offsets", arrays[OFFSETS]);
    check(*this, result);
  }

  bool in_place() const { return out && !out_clobbers_input(*this); }
  Problem problem() const { return canonical(*this, in_place() ? *out : result); }
};

Problem read_quantization(const nb::tuple& fields, bool runs) {
  const auto number = [&](int index) { return nb::cast<int>(fields[index]); };
  Array x, q, scale;
  read_array(fields[int(A)], "x", x);
  read_array(fields[int(OUT)], "the result", q);
  read_array(fields[int(A_SCALE)], "the scale", scale);
  const std::array<Grain, 2> grain = {Grain(number(ROW_GRAIN)), Grain(number(COLUMN_GRAIN))};
  const Problem problem = quantization(x, q, scale, grain, options_of(fields[int(QUANTIZATION_OPTIONS)]));
  if (runs) record_quantization(x, q, scale, problem);
  return problem;
}

// With `runs`, the call is about to run, and so is recorded.
Problem read_problem(const nb::tuple& fields, bool runs) {
  if (fields[int(B)].is_none()) return read_quantization(fields, runs);
  const ParsedCall call(fields);
  const Problem problem = call.problem();
  if (runs) record_product(call, call.in_place(), problem);
  return problem;
}

void run(const Problem& problem, const Allocator& allocate, const ProgramHandle* forced) {
  if (problem.device == CPU) return run_on_cpu(problem);
  launch(*(forced ? forced->program : program_for(signature_of(problem))), problem, allocate);
}

nb::object multiply(nb::tuple fields, nb::handle allocator, const ProgramHandle* forced) {
  ParsedCall call(fields);
  const Allocator allocate{allocator, fields[0], call.a->dtype};
  const bool in_place = call.in_place();
  const nb::object made = in_place ? nb::none() : allocate(call.result);
  // On the CPU, offsets are checked whatever the result.
  if (call.result.empty() && !(call.offsets && call.a->device == CPU)) return made;
  const Problem problem = canonical(call, in_place ? *call.out : call.result);
  if (!forced) record_product(call, in_place, problem);
  run(problem, allocate, forced);
  return made;
}

void quantize(nb::tuple fields) {
  const Problem problem = read_quantization(fields, true);
  run(problem, {nb::none(), fields[0], problem.matrices[A].dtype}, nullptr);
}

void make_program(ProgramHandle* self, const std::vector<i64>& words, const std::vector<std::uintptr_t>& addresses) {
  std::vector<driver::Function> functions;
  for (std::uintptr_t address : addresses) functions.push_back(reinterpret_cast<driver::Function>(address));
  new (self) ProgramHandle{std::make_shared<Program>(words, functions)};
}

nb::bytes to_bytes(const std::string& content) { return nb::bytes(content.data(), content.size()); }
std::string from_bytes(const nb::bytes& content) { return {content.c_str(), content.size()}; }

// What the planner of the C library needs.
void define_stored_plans(nb::module_& module) {
  module.def("requests", [](nb::tuple fields) {
    ParsedCall call(fields);
    if (!call.out) call.out = &call.result;
    std::vector<nb::bytes> requests;
    for (const Variant& variant : variants_of(call))
      for (const Request& request : variant.requests) requests.push_back(to_bytes(request.bytes()));
    return requests;
  });
  module.def("read_request", [](nb::bytes content) {
    const Request request = Request::from_bytes(from_bytes(content));
    return nb::make_tuple(to_python(request.signature), request.is_fallback);
  });
  module.def("kernel_file", [](nb::bytes cubin, const std::string& name) {
    const StoredFile file = kernel_file(from_bytes(cubin), name);
    return std::pair(file.name, to_bytes(file.content));
  });
  module.def("plan_file", [](nb::bytes request, std::array<int, 3> gpu, const std::vector<i64>& words,
                             const std::vector<std::string>& kernels) {
    const driver::Properties properties{"", gpu[0], gpu[1], gpu[2], 0, 0};
    const StoredFile file = plan_file(Request::from_bytes(from_bytes(request)), properties, words, kernels);
    return std::pair(file.name, to_bytes(file.content));
  });
}

template <std::size_t COUNT>
nb::tuple names(const char* const (&table)[COUNT]) {
  return nb::tuple(nb::cast(std::vector<std::string>(table, table + COUNT)));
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

void connect(nb::capsule exchange_api, nb::tuple dtypes, nb::tuple plain_types, nb::object empty, nb::object planner,
             nb::object threads) {
  use_exchange_api(exchange_api);
  use_plain_types(plain_types, dtypes[int(DType::int8)]);
  torch_dtypes = dtypes.release();
  empty_on_cpu = empty.release();
  find_program = planner.release();
  cpu_threads = threads.release();
}

void define_cpu(nb::module_& module) {
  nb::list isas;
  for (const cpu::Isa& isa : cpu::usable_isas()) isas.append(isa.name);
  module.attr("CPU_ISAS") = nb::tuple(isas);
  module.def("cpu_plan", [](nb::tuple fields) { return cpu::plan_name(ParsedCall(fields).problem(), forced_on_cpu); });
  module.def("force_cpu", [](const std::string& name, bool main_path) {
    for (const cpu::Isa& isa : cpu::usable_isas())
      if (name == isa.name) return void(forced_on_cpu = {&isa, main_path});
    throw ValueError("the instruction set is '" + name + "', but must be one of CPU_ISAS");
  });
}

void define(nb::module_& module) {
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);

  nb::dict dtypes;
  for (const auto& dtype : DTYPES) dtypes[dtype.name] = dtype.bytes;
  module.attr("DTYPES") = dtypes;
  module.attr("ACTIVATIONS") = names(ACTIVATIONS);
  module.attr("BACKENDS") = names(BACKENDS);
  module.attr("SCALE_BLOCK") = SCALE_BLOCK;
  module.attr("OPERATIONS") = names(OPERATIONS);
  module.attr("ARGUMENTS") = names(ARGUMENTS);
  module.attr("INPUT_SLOTS") = INPUT_SLOTS;
  module.attr("CPU") = CPU;
  define_cpu(module);
  define_stored_plans(module);

  nb::class_<ProgramHandle>(module, "Program")
      .def("__init__", make_program)
      .def("evaluate", [](const ProgramHandle& self, nb::tuple fields, std::uintptr_t workspace) {
        const Problem problem = read_problem(fields, true);
        std::vector<std::vector<i64>> launches;
        for_each_launch(problem, [&](const Matrices& matrices) {
          launches.push_back(self.program->evaluate(problem, matrices, reinterpret_cast<void*>(workspace)));
        });
        return std::pair(launches, problem.transposed);
      });

  module.def("connect", connect, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  module.def("connect_shortcut", connect_shortcut);
  module.def("product", product);
  module.def("multiply", multiply, nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("multiply_list", multiply_list, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg("hand_over") = nb::none());
  module.def("quantize", quantize);
  module.def("signature", [](nb::tuple fields) {
    const Problem problem = read_problem(fields, false);
    return nb::make_tuple(to_python(signature_of(problem)), problem.empty());
  });
  module.def("scale_rule", [](const char* name, nb::tuple fields, bool k_is_last) {
    Array operand;
    return Scaled{name, *read_array(fields, name, operand), k_is_last}.rule();
  });
  module.def("result", [](nb::tuple fields) {
    const ParsedCall call(fields);
    return nb::make_tuple(shape_of(call.result), int(call.result.dtype), call.in_place());
  });
  module.def("overlaps_itself", [](nb::tuple fields) {
    Array array;
    return overlaps_itself(*read_array(fields, "out", array));
  });
  module.def("listed_signature", [](nb::tuple fields) {
    List list(1);
    list.add(ParsedCall(fields));
    const std::vector<Table> tables = tables_of(list.problems);
    return tables.empty() ? nb::object(nb::none()) : nb::object(to_python(tables[0].signature));
  });
  module.def("top_of_range", top_of_range);
  module.def("forget_programs", [] { programs.clear(); });
  module.def("cached_programs", [] { return programs.size(); });
  module.def("gpu_properties", [](Device device) {
    const auto [name, capability, multiprocessors, shared_bytes, l2_bytes, bandwidth] = driver::properties(device);
    return std::tuple(name, capability, multiprocessors, shared_bytes, l2_bytes, bandwidth);
  });
  module.def("gpu_count", driver::gpu_count);
  module.def("load_kernel", [](Device device, nb::bytes cubin, const char* name) {
    const void* image = cubin.c_str();
    const nb::gil_scoped_release unlocked;
    return reinterpret_cast<std::uintptr_t>(driver::DeviceScope(device).load(image, name));
  });
}

}  // namespace
}  // namespace matmill::python

NB_MODULE(_native, module) { matmill::python::define(module); }
