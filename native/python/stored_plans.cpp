// What the C library's planner needs to read requests, and to write plans.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/reader.h"
#include "runtime/stored_plan.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

nb::bytes to_bytes(const std::string& content) { return nb::bytes(content.data(), content.size()); }
std::string from_bytes(const nb::bytes& content) { return {content.c_str(), content.size()}; }

}  // namespace

void define_stored_plans(nb::module_& module) {
  module.def("requests", [](nb::handle record) {
    CheckedCall call(record);
    if (!call[OUT]) call.arrays[OUT] = &call.result;
    std::vector<nb::bytes> requests;
    for (const Variant& variant : variants_of(call))
      for (const Request& request : variant.requests) requests.push_back(to_bytes(request.bytes()));
    return requests;
  });
  module.def("read_request", [](nb::bytes content) {
    const Request request = Request::from_bytes(from_bytes(content));
    return nb::make_tuple(to_python(request.signature), request.is_fallback, request.version);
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

}  // namespace matmill::python
