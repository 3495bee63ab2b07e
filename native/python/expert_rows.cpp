// The CPU's functions on the rows of experts, for tensors that Python has vetted.
#include "cpu/expert_rows.h"

#include <nanobind/stl/optional.h>

#include "python/bindings.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

struct Rows : Array {
  explicit Rows(nb::handle tensor) { read_array(tensor, "a tensor of experts' rows", *this); }
};

// Calls `function(arrays..., threads)` without the GIL.
template <class Function, class... Arrays>
void run(const Function& function, const Arrays&... arrays) {
  const int threads = nb::cast<int>(hooks.cpu_threads());
  const nb::gil_scoped_release unlocked;
  function(arrays..., threads);
}

}  // namespace

void define_expert_rows(nb::module_& module) {
  module.def("route", [](nb::handle ids, nb::handle offsets, nb::handle places) {
    cpu::route(Rows(ids), Rows(offsets), Rows(places));
  });
  module.def("gather", [](nb::handle x, nb::handle places, nb::handle rows) {
    run(cpu::gather, Rows(x), Rows(places), Rows(rows));
  });
  module.def(
      "combine",
      [](nb::handle rows, nb::handle ids, nb::handle out, std::optional<nb::handle> weights,
         std::optional<i64> experts) {
        const std::optional<Rows> factors = weights ? std::optional(Rows(*weights)) : std::nullopt;
        run([](const auto&... given) { cpu::combine(given..., forced_on_cpu); }, Rows(rows), Rows(ids),
            factors ? &*factors : nullptr, experts, Rows(out));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("through_gate", [](nb::handle changes, nb::handle h, nb::handle slopes, nb::handle weights,
                                nb::handle places, nb::handle out, nb::handle dots) {
    run([](const auto&... given) { cpu::through_gate(given..., forced_on_cpu); }, Rows(changes), Rows(h), Rows(slopes),
        Rows(weights), Rows(places), Rows(out), Rows(dots));
  });
}

}  // namespace matmill::python
