// The CPU's functions on the rows of experts, of logits and of codes, for tensors that Python has vetted.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include "cpu/expert_rows.h"
#include "cpu/foreign_codes.h"
#include "cpu/loss_rows.h"
#include "python/bindings.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

struct Rows : Array {
  explicit Rows(nb::handle tensor) { read_array(tensor, "a tensor of rows", *this); }
};

struct OptionalRows : std::optional<Rows> {
  explicit OptionalRows(std::optional<nb::handle> tensor) {
    if (tensor) emplace(*tensor);
  }
  const Array* pointer() const { return has_value() ? &**this : nullptr; }
};

// Calls `function(arrays..., threads)` without the GIL.
template <class Function, class... Arrays>
void run(const Function& function, const Arrays&... arrays) {
  const int threads = nb::cast<int>(hooks.cpu_threads());
  const nb::gil_scoped_release unlocked;
  function(arrays..., threads);
}

}  // namespace

void define_rows(nb::module_& module) {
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
        run([](const auto&... given) { cpu::combine(given..., forced_on_cpu); }, Rows(rows), Rows(ids),
            OptionalRows(weights).pointer(), experts, Rows(out));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("through_gate", [](nb::handle changes, nb::handle h, nb::handle slopes, nb::handle weights,
                                nb::handle places, nb::handle out, nb::handle dots) {
    run([](const auto&... given) { cpu::through_gate(given..., forced_on_cpu); }, Rows(changes), Rows(h), Rows(slopes),
        Rows(weights), Rows(places), Rows(out), Rows(dots));
  });
  module.def(
      "reduce_logits",
      [](nb::handle logits, nb::handle targets, nb::handle statistics, i64 ignored, i64 first, bool is_capped,
         std::array<float, 5> numbers, std::optional<nb::handle> factors, std::optional<nb::handle> gradient) {
        const auto [inner, outer, on_target, on_each, gain] = numbers;
        run([](const auto&... given) { cpu::reduce_logits(given..., forced_on_cpu); }, Rows(logits), Rows(targets),
            cpu::Criterion{ignored, first, is_capped, inner, outer, on_target, on_each, gain}, Rows(statistics),
            OptionalRows(factors).pointer(), OptionalRows(gradient).pointer());
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("count_targets", [](nb::handle targets, i64 ignored, i64 classes) {
    return cpu::count_targets(Rows(targets), ignored, classes);
  });
  module.def("add_losses", [](nb::handle statistics, i64 count, nb::handle total) {
    cpu::add_losses(Rows(statistics), count, Rows(total));
  });
  module.def("rescale", [](nb::handle sums, float factor, nb::handle out) {
    run([](const auto&... given) { cpu::rescale(given..., forced_on_cpu); }, Rows(sums), factor, Rows(out));
  });
  for (const auto& [name, function] : {std::pair{"swap_nibbles", cpu::swap_nibbles},
                                       {"transpose_words", cpu::transpose_words},
                                       {"transpose_nibbles", cpu::transpose_nibbles}})
    module.def(name,
               [function = function](nb::handle from, nb::handle codes) { run(function, Rows(from), Rows(codes)); });
}

}  // namespace matmill::python
