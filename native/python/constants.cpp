// Gives Python the runtime's tables of operands, types, formats and codes.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

template <std::size_t COUNT>
nb::tuple names(const char* const (&table)[COUNT]) {
  return nb::tuple(nb::cast(std::vector<std::string>(table, table + COUNT)));
}

}  // namespace

void define_constants(nb::module_& module) {
  nb::list operands;
  nb::dict dtypes, activations, formats, values;
  for (const OperandInfo& x : OPERAND_INFO)
    operands.append(nb::make_tuple(x.name, x.name_in_linear, DIMENSIONS[int(x.rows)], DIMENSIONS[int(x.columns)],
                                   OPERAND_INFO[x.partner].name, ROLES[int(x.role)]));
  for (const auto& x : DTYPES) dtypes[x.name] = nb::make_tuple(x.bits, x.is_integer, x.largest);
  for (const auto& x : ACTIVATIONS) activations[x.name] = EFFORTS[int(x.effort)];
  for (const Format& x : FORMATS) {
    nb::list sizes;
    for (int i = 0; i < x.choices; ++i)
      sizes.append(x.group_sizes[i] == WHOLE_AXIS ? nb::none() : nb::cast(x.group_sizes[i]));
    formats[x.name] = nb::make_tuple(name_of(x.codes), x.scales ? nb::cast(name_of(*x.scales)) : nb::none(),
                                     x.takes_zeros, x.takes_global_scale, nb::tuple(sizes));
  }
  for (const auto& [dtype, table] : {std::pair(DType::float4_e2m1, E2M1_VALUES), std::pair(DType::nf4, NF4_VALUES)})
    values[name_of(dtype).c_str()] = nb::tuple(nb::cast(std::vector<float>(table, table + 16)));
  module.attr("FORMATS") = formats;
  module.attr("CODE_VALUES") = values;
  module.attr("ARRAY_DTYPES") = ARRAY_DTYPES;
  module.attr("OPERANDS") = operands;
  module.attr("DTYPES") = dtypes;
  module.attr("ACTIVATIONS") = activations;
  module.attr("BACKENDS") = names(BACKENDS);
  module.attr("GATINGS") = names(GATINGS);
  module.attr("FORMS") = names(FORMS);
  module.attr("OPERATIONS") = names(OPERATIONS);
  module.attr("ARGUMENTS") = names(ARGUMENTS);
  module.attr("SCALE_BLOCK") = SCALE_BLOCK;
  module.attr("CPU") = CPU;
}

}  // namespace matmill::python
