// Walks the lists of grouped_matmul.
#include <nanobind/stl/vector.h>

#include "python/reader.h"
#include "runtime/error.h"
#include "runtime/list.h"
#include "runtime/record.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

void add(List& list, const Call& call) {
  const auto located = [index = list.problems.size()](const std::exception& error) {
    return "problem " + std::to_string(index) + ": " + error.what();
  };
  try {
    list.add(call);
    record_product(call, call[OUT], list.problems.back());
  } catch (const TypeError& error) {
    throw TypeError(located(error));
  } catch (const ValueError& error) {
    throw ValueError(located(error));
  }
}

// Returns false, with nothing launched, if only Triton's own launcher can run one of the tables.
bool run_on_gpu(const std::vector<Table>& tables, const Allocator& allocate, nb::handle launcher) {
  std::vector<ProgramCache::Entry> found;  // all of them first, as planning may fail
  for (const Table& table : tables) {
    found.push_back(launcher.is_none()
                        ? program_for(table.signature)
                        : nb::cast<ProgramHandle>(launcher.attr("program")(to_python(table.signature))).program);
    if (!found.back()) return false;
  }
  std::vector<i64> words;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const Problem summary = tables[i].write(found[i]->tile[0], found[i]->tile[1], words);
    if (launcher.is_none()) {
      launch(*found[i], summary, allocate, words);
    } else {
      launcher.attr("start")(to_python(tables[i].signature), found[i]->evaluate(summary, summary.matrices, nullptr),
                             words);
    }
  }
  return true;
}

}  // namespace

nb::object multiply_list(nb::handle record, nb::handle view, bool gradients, nb::handle launcher) {
  Reader call(record, view, gradients);
  if (!launcher.is_none()) call.describe_all();
  const Py_ssize_t count = nb::len(call.field(A));
  List list(count);
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (!call.read(index)) return nb::not_implemented();
    add(list, call);
  }
  const nb::object allocate = launcher.is_none() ? nb::object() : nb::object(launcher.attr("allocate"));
  if (allocate) call.allocator.function = allocate;
  nb::list made;
  Array result;
  for (std::size_t index : list.without_a_place()) {
    list.describe_result(index, result);
    made.append(nb::make_tuple(index, call.allocator(result)));
    list.place(index, result);
  }
  if (list.problems.front().device != CPU)
    return run_on_gpu(tables_of(list.problems), call.allocator, launcher) ? nb::object(made) : nb::not_implemented();
  const int threads = nb::cast<int>(hooks.cpu_threads());
  {
    const nb::gil_scoped_release unlocked;
    cpu::multiply_all(list.problems, threads, forced_on_cpu);
  }
  return made;
}

}  // namespace matmill::python
