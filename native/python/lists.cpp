// Walks the lists of grouped_matmul and of prepare_grouped.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "python/repeated_lists.h"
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

// Returns false if only Triton's own launcher can run them.
bool read_all(Reader& call, List& list) {
  for (Py_ssize_t index = 0, count = nb::len(call.field(A)); index < count; ++index) {
    if (!call.read(index)) return false;
    add(list, call);
  }
  return true;
}

// A prepared list, with the words in which torch keeps the addresses of its storages.
struct WatchedList {
  PreparedList list;
  std::vector<std::pair<const std::uintptr_t*, std::uintptr_t>> watched;

  std::optional<std::uintptr_t> run() const {
    bool has_moved = false;
    for (const auto& [word, value] : watched) has_moved |= *word != value;
    if (has_moved) return {};
    return reinterpret_cast<std::uintptr_t>(list.run());
  }
  nb::list tables() const { return list.tables(); }
};

nb::object prepare_list(nb::handle record, nb::handle view, const std::vector<std::uintptr_t>& addresses) {
  Reader call(record, view);
  List list(nb::len(call.field(A)));
  if (!read_all(call, list)) return nb::not_implemented();
  if (!list.without_a_place().empty()) return nb::none();
  WatchedList ready;
  for (std::uintptr_t address : addresses) {
    const auto* word = reinterpret_cast<const std::uintptr_t*>(address);
    ready.watched.push_back({word, *word});
  }
  const auto tables = list.problems.front().device == CPU ? std::vector<Table>() : tables_of(list.problems);
  std::optional<PreparedList> prepared = PreparedList::of(list.problems, tables, call.allocator);
  if (!prepared) return nb::none();
  ready.list = std::move(*prepared);
  return nb::cast(std::move(ready));
}

// For a list that has to be read. With a `snapshot`, it is kept for that if it needs no temporaries.
nb::object read_and_multiply(Reader& call, const std::vector<Operand>& operands, std::optional<Snapshot> snapshot,
                             nb::handle launcher) {
  const std::size_t count = nb::len(call.field(A));
  Survey survey(call, count);
  bool is_plain = true;
  for (std::size_t index = 0; is_plain && index < count; ++index) {
    is_plain = call.read_if_ordinary(index, operands) && survey.add(call);
    if (snapshot && !(is_plain && snapshot->agrees(call, operands, index))) snapshot.reset();
  }
  is_plain = is_plain && survey.outs_are_apart();
  std::unique_ptr<PlannedList> planned = is_plain ? survey.take() : nullptr;
  const bool is_new = !planned;
  if (is_new) {
    planned.reset(new PlannedList{{}, List(count), {}});
    if (!read_all(call, planned->list)) return nb::not_implemented();
  }
  List& list = planned->list;

  const nb::object allocate = launcher.is_none() ? nb::object() : nb::object(launcher.attr("allocate"));
  if (allocate) call.allocator.function = allocate;
  nb::list made;
  Array result;
  const bool is_in_place = is_plain && call[OUT];
  for (std::size_t index : is_in_place ? std::vector<std::size_t>() : list.without_a_place()) {
    list.describe_result(index, result);
    made.append(nb::make_tuple(index, call.allocator(result)));
    list.place(index, result);
    is_plain &= reinterpret_cast<std::uintptr_t>(result.data) % SIGNATURE_ALIGNMENT == 0;
  }
  const bool is_on_cpu = list.problems.front().device == CPU;
  if (!is_on_cpu && (is_new || !is_plain)) planned->tables = tables_of(list.problems);
  if (snapshot && is_in_place) {
    std::optional<PreparedList> prepared = PreparedList::of(list.problems, planned->tables, call.allocator);
    if (!prepared) return nb::not_implemented();
    prepared->run();
    std::move(*snapshot).keep(std::move(*prepared));
  } else if (is_on_cpu) {
    run_on_cpu(list.problems);
  } else if (!run_on_gpu(planned->tables, call.allocator, launcher)) {
    return nb::not_implemented();
  }
  if (is_plain) survey.keep(std::move(planned));
  return made;
}

nb::object multiply_list(nb::handle record, nb::handle view, bool gradients, bool may_keep, nb::handle launcher) {
  Reader call(record, view, gradients);
  if (!launcher.is_none()) call.describe_all();
  if (!call.read(0)) return nb::not_implemented();
  const std::vector<Operand> operands = operands_of(call);
  for (bool deeper : {false, true})
    for (Operand x : operands) prefetch(call.field(x), deeper);
  std::optional<Snapshot> snapshot = may_keep ? Snapshot::of(call, operands, gradients) : std::nullopt;
  if (const auto kept = snapshot ? snapshot->find() : nullptr) return kept->run(), nb::list();
  if (snapshot && !snapshot->is_back()) snapshot.reset();
  return read_and_multiply(call, operands, std::move(snapshot), launcher);
}

}  // namespace

void define_lists(nb::module_& module) {
  nb::class_<WatchedList>(module, "PreparedList").def("run", &WatchedList::run).def("tables", &WatchedList::tables);
  module.def("prepare_list", prepare_list);
  module.def("multiply_list", multiply_list, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("kept_lists", Snapshot::count);
}

}  // namespace matmill::python
