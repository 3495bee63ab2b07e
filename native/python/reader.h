// The one way from Python's record of a call (`Call` in _call/call.py) to the runtime's.
//
// Parsing in Python takes longer than a small product does. So whatever is ordinary is read here, and Python is asked
// about just the argument that is not: it gives something that can be read, or words the error.
#pragma once

#include "python/bindings.h"
#include "runtime/error.h"

namespace matmill::python {

// Makes `Call(...)` build its tuple natively, in a tenth of the time of a named tuple's own constructor.
void connect_call_type(nanobind::handle type);
bool is_call(nanobind::handle x);

// `places` has the names of an operator's arguments in order. Each comes with its place in a Call, counted as if the
// options were four fields.
nanobind::object call_of_operator(nanobind::dict places, nanobind::tuple arguments, nanobind::dict keywords);

// The Call with a tuple in place of each of its lists, or None unless they are plain ones of one length.
nanobind::object with_tuples(nanobind::handle record);

// Whether `x` is None, or one of torch's types that the runtime has.
bool read_dtype(nanobind::handle x, std::optional<DType>& dtype);

class Reader : public Call {
 public:
  // `view(record, operand, index)` is asked about any array that is not ordinary. With `gradients`, one that requires a
  // gradient is not.
  explicit Reader(nanobind::handle record, nanobind::handle view = hooks.view, bool gradients = false);

  // Reads the call, or problem `index` of one with lists. Returns false if only Triton's own launcher can run it.
  bool read(Py_ssize_t index = -1);

  // After read(0): reads these operands of a problem without asking Python. Returns false if one is not ordinary.
  bool read_if_ordinary(Py_ssize_t index, const std::vector<Operand>& operands);

  nanobind::handle field(int index) const { return PyTuple_GET_ITEM(record_.ptr(), index); }

  void describe_all() { source_ = Source::descriptions; }  // through `view`

  Allocator allocator;  // for arrays like the first

 private:
  enum class Source { tensors, numpy, descriptions };  // the first array decides for all

  bool read_directly(nanobind::handle x, Operand operand, Array& array) const;
  nanobind::handle viewed(Operand operand, Py_ssize_t index);
  nanobind::handle held(nanobind::object made);
  void read_viewed(nanobind::handle x, Operand operand, Py_ssize_t index);
  bool read_settings(nanobind::handle record);
  void read_packing();
  void read_gate();
  void read_options(bool from_description);

  nanobind::handle record_, view_;
  bool gradients_;
  Source source_ = Source::tensors;
  nanobind::object held_;  // a list of what `view_` has made
  Array storage_[OPERANDS], seconds_[OPERANDS], slopes_;
  GivenGate gate_;
};

// For questions about a call that the native runtime can run.
struct CheckedCall : Reader {
  Array result;

  explicit CheckedCall(nanobind::handle record) : Reader(record) {
    if (!read()) throw ValueError("the native runtime does not take these arrays; describe them first");
    check(*this, result);
  }

  bool in_place() const { return arrays[OUT] && !out_clobbers_input(*this); }
  Problem problem() const { return canonical(*this, in_place() ? *arrays[OUT] : result); }
};

// From a `QuantizeCall` of _call/call.py. With `runs`, it is about to run, and so is recorded.
Problem read_quantization(nanobind::handle record, bool runs);

}  // namespace matmill::python
