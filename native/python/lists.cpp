// Walks the lists of grouped_matmul. Reading hundreds of tensors is most of a call's time, so no Python code runs for
// those that are plainly in order.
#include <nanobind/stl/vector.h>

#include "python/bindings.h"
#include "python/plain.h"
#include "runtime/error.h"
#include "runtime/list.h"
#include "runtime/record.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

class Reader {
 public:
  Reader(nb::handle view, bool views_all, bool gradients) : view_(view), views_all_(views_all), gradients_(gradients) {}

  const Array* read(nb::handle object, int operand, std::size_t index, Array& array) {
    if (!views_all_ && read_plain(object, operand, array) && !(gradients_ && requires_grad(object))) return &array;
    const nb::object viewed = view_(operand, index);  // raises the error, if there is one
    held_.append(viewed);
    return read_array(viewed, (OPERAND_NAMES[operand] + ("[" + std::to_string(index) + "]")).c_str(), array);
  }

 private:
  nb::handle view_;
  bool views_all_, gradients_;
  nb::list held_;  // copies that `view_` made
};

List read_list(const nb::tuple& fields, Reader& reader) {
  const std::size_t count = PyTuple_GET_SIZE(PyTuple_GET_ITEM(fields.ptr(), A));
  List list(count);
  Call call = settings_of(fields);
  Array arrays[OFFSETS];
  for (std::size_t index = 0; index < count; ++index) {
    for (int x = A; x < OFFSETS; ++x)
      if (PyObject* items = PyTuple_GET_ITEM(fields.ptr(), x); items != Py_None) {
        prefetch(PyTuple_GET_ITEM(items, std::min(index + 2, count - 1)));
        call.*CALL_ARRAYS[x] = reader.read(PyTuple_GET_ITEM(items, index), x, index, arrays[x]);
      }
    const auto located = [&](const std::exception& error) {
      return "problem " + std::to_string(index) + ": " + error.what();
    };
    try {
      list.add(call);
      record_product(call, call.out, list.problems.back());
    } catch (const TypeError& error) {
      throw TypeError(located(error));
    } catch (const ValueError& error) {
      throw ValueError(located(error));
    }
  }
  return list;
}

void run_on_gpu(const std::vector<Table>& tables, const Allocator& allocate, nb::handle hand_over) {
  std::vector<ProgramCache::Entry> found;  // all of them first, as planning may fail
  for (const Table& table : tables)
    found.push_back(hand_over.is_none() ? program_for(table.signature)
                                        : nb::cast<ProgramHandle>(hand_over[0](to_python(table.signature))).program);
  std::vector<i64> words;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const Problem summary = tables[i].write(found[i]->tile[0], found[i]->tile[1], words);
    if (hand_over.is_none()) {
      launch(*found[i], summary, allocate, words);
    } else {
      hand_over[1](to_python(tables[i].signature), found[i]->evaluate(summary, summary.matrices, nullptr), words);
    }
  }
}

}  // namespace

nb::list multiply_list(nb::tuple fields, nb::handle view, nb::handle allocator, bool gradients, nb::handle hand_over) {
  Reader reader(view, !allocator.is_none(), gradients);
  List list = read_list(fields, reader);
  const Problem& first = list.problems.front();
  const nb::handle like = PyTuple_GET_ITEM(PyTuple_GET_ITEM(fields.ptr(), A), 0);
  const Allocator allocate{allocator, like, first.matrices[A].dtype};
  nb::list made;
  Array result;
  for (std::size_t index : list.without_a_place()) {
    list.describe_result(index, result);
    made.append(nb::make_tuple(index, allocate(result)));
    list.place(index, result);
  }
  if (first.device != CPU) {
    run_on_gpu(tables_of(list.problems), allocate, hand_over);
  } else {
    const int threads = nb::cast<int>(cpu_threads());
    const nb::gil_scoped_release unlocked;
    cpu::multiply_all(list.problems, threads, forced_on_cpu);
  }
  return made;
}

}  // namespace matmill::python
