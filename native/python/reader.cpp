#include "python/reader.h"

#include <nanobind/stl/string.h>

#include "runtime/error.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

// What follows the operands in a record.
enum Field {
  OUT_DTYPE = OPERANDS,
  ALPHA,
  BETA,
  ACTIVATION,
  LINEAR,
  FORMAT,
  GROUP_SIZE,
  IN_FEATURES,
  GATE,
  INDEXED,
  OPTIONS,
  FIELDS
};
constexpr int OPTION_COUNT = 4;

// Held for the life of the process.
nb::handle call_type, field_names[FIELDS], field_defaults[FIELDS];

// Python interns keywords in source code, so the first search all but always finds one.
int field_named(nb::handle name) {
  for (int field = 0; field < FIELDS; ++field)
    if (field_names[field].is(name)) return field;
  return std::find_if(field_names, field_names + FIELDS, [&](nb::handle x) { return x.equal(name); }) - field_names;
}

PyObject* new_call(const nb::handle* fields) {
  PyObject* record = PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(call_type.ptr()), FIELDS);
  for (int field = 0; record && field < FIELDS; ++field) PyTuple_SET_ITEM(record, field, fields[field].inc_ref().ptr());
  return record;
}

PyObject* make_call(PyObject*, PyObject* const* arguments, std::size_t flagged_count, PyObject* keywords) {
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  if (count > FIELDS) return PyErr_Format(PyExc_TypeError, "a Call has %d fields, not %zd", int(FIELDS), count);
  nb::handle fields[FIELDS];
  for (int field = 0; field < FIELDS; ++field) fields[field] = field < count ? arguments[field] : field_defaults[field];
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    PyObject* name = PyTuple_GET_ITEM(keywords, i);
    const int field = field_named(name);
    if (field == FIELDS || field < count) return PyErr_Format(PyExc_TypeError, "a Call got an unexpected %R", name);
    fields[field] = arguments[count + i];
  }
  return new_call(fields);
}

bool read_number(nb::handle x, double& number) {
  return (PyFloat_CheckExact(x.ptr()) || PyLong_CheckExact(x.ptr())) && nb::try_cast(x, number);
}

bool read_activation(nb::handle x, Activation& activation) {
  if (!PyUnicode_Check(x.ptr())) return x.is_none();
  for (std::size_t code = 1; code < std::size(ACTIVATIONS); ++code)
    if (PyUnicode_CompareWithASCIIString(x.ptr(), ACTIVATIONS[code].name) == 0) activation = Activation(code);
  return activation != Activation::none;
}

}  // namespace

bool read_dtype(nb::handle x, std::optional<DType>& dtype) {
  for (std::size_t code = 0; !x.is_none() && code < ARRAY_DTYPES; ++code)
    if (x.is(PyTuple_GET_ITEM(hooks.dtypes.ptr(), code))) dtype = DType(code);
  return x.is_none() || dtype;
}

void connect_call_type(nb::handle type) {
  const auto names = nb::cast<nb::tuple>(type.attr("_fields"));
  if (names.size() != FIELDS) throw RuntimeError("matmill's native module is from another build; install it again");
  for (int field = 0; field < FIELDS; ++field) {
    field_names[field] = PyUnicode_InternFromString(nb::cast<const char*>(names[field]));
    field_defaults[field] = type.attr("_field_defaults").attr("get")(names[field]).release();
  }
  call_type = type.inc_ref();
  reinterpret_cast<PyTypeObject*>(type.ptr())->tp_vectorcall = make_call;
}

bool is_call(nb::handle x) { return x.type().is(call_type); }

nb::object call_of_operator(nb::dict places, nb::tuple arguments, nb::dict keywords) {
  constexpr int SPREAD = OPTIONS + OPTION_COUNT;
  nb::handle fields[SPREAD];
  std::copy_n(field_defaults, int(OPTIONS), fields);
  std::copy_n(&PyTuple_GET_ITEM(field_defaults[OPTIONS].ptr(), 0), OPTION_COUNT, fields + OPTIONS);
  std::size_t position = 0, taken = 0;
  for (const auto [name, place] : places) {
    const nb::handle given = position < arguments.size() ? PyTuple_GET_ITEM(arguments.ptr(), position++)
                                                         : PyDict_GetItem(keywords.ptr(), name.ptr());
    if (given) fields[std::min(nb::cast<unsigned>(place), SPREAD - 1u)] = given, ++taken;
  }
  if (taken != arguments.size() + keywords.size()) throw TypeError("the arguments do not fit the operator");
  const nb::object options =
      nb::make_tuple(fields[OPTIONS], fields[OPTIONS + 1], fields[OPTIONS + 2], fields[OPTIONS + 3]);
  fields[OPTIONS] = options;
  return nb::steal(new_call(fields));
}

nb::object with_tuples(nb::handle record) {
  if (!is_call(record)) throw TypeError("the runtime takes a Call");
  nb::handle fields[FIELDS];
  nb::object tuples[OPERANDS];
  std::copy_n(&PyTuple_GET_ITEM(record.ptr(), 0), int(FIELDS), fields);
  for (int x = 0; x < OPERANDS; ++x) {
    if (fields[x].is_none() && OPERAND_INFO[x].role != Role::factor) continue;
    if (!PyList_CheckExact(fields[x].ptr()) && !PyTuple_CheckExact(fields[x].ptr())) return nb::none();
    fields[x] = tuples[x] = nb::tuple(fields[x]);
    if (nb::len(fields[x]) != nb::len(fields[A])) return nb::none();
  }
  return nb::steal(new_call(fields));
}

Reader::Reader(nb::handle record, nb::handle view, bool gradients)
    : Call{}, record_(record), view_(view), gradients_(gradients) {
  if (!is_call(record)) throw TypeError("the runtime takes a Call");
  linear = bool(nb::bool_(field(LINEAR)));
  indexed = field(INDEXED).is(Py_True);
}

bool Reader::read(Py_ssize_t index) {
  for (int x = 0; x < OPERANDS; ++x) {
    const Role role = OPERAND_INFO[x].role;
    nb::handle given = field(x);
    if (given.is_none() && role != Role::factor) continue;
    if (index >= 0) given = PyTuple_GET_ITEM(given.ptr(), index);
    Array& array = storage_[x];
    arrays[x] = &array;
    const bool is_first = x == A && index <= 0;
    if (is_first && source_ == Source::tensors && is_numpy(given)) source_ = Source::numpy;
    if (!read_directly(given, Operand(x), array)) {
      if (!is_description(given)) given = viewed(Operand(x), index);
      if (is_first && source_ == Source::tensors) {
        if (is_description(given))
          source_ = Source::descriptions;
        else if (!nb::cast<bool>(hooks.is_native(record_)))
          return false;
      }
      read_viewed(given, Operand(x), index);
    }
    if (is_first) allocator = {{}, source_ == Source::tensors ? given : nb::handle(), array.dtype};
  }
  if (index > 0) return true;
  if (!field(FORMAT).is_none()) read_packing();
  if (!field(GATE).is_none()) read_gate();
  if (!read_settings(record_)) read_settings(hooks.checked_settings(record_));
  read_options(is_description(index < 0 ? field(A) : nb::handle(PyTuple_GET_ITEM(field(A).ptr(), 0))));
  return arrays[A]->device != CPU || options.backend != Backend::triton;
}

bool Reader::read_if_ordinary(Py_ssize_t index, const std::vector<Operand>& operands) {
  for (Operand x : operands)
    if (!read_directly(PyTuple_GET_ITEM(field(x).ptr(), index), x, storage_[x])) return false;
  return true;
}

bool Reader::read_directly(nb::handle x, Operand operand, Array& array) const {
  const Role role = OPERAND_INFO[operand].role;
  const bool is_packed = role == Role::decoding || (operand == B && !field(FORMAT).is_none());
  const bool is_read = source_ == Source::tensors
                           ? read_ordinary(x, array) && !(gradients_ && requires_grad(x))
                           : source_ == Source::numpy && read_numpy(x, role == Role::result, array);
  if (indexed && role == Role::index) return is_read;
  return is_read &&
         (role == Role::scale ? array.dtype == DType::float32 : is_packed || int(array.dtype) < ARRAY_DTYPES);
}

nb::handle Reader::viewed(Operand operand, Py_ssize_t index) {
  return held(index < 0 ? view_(record_, int(operand)) : view_(record_, int(operand), index));
}

nb::handle Reader::held(nb::object made) {
  if (!held_) held_ = nb::list();
  nb::borrow<nb::list>(held_).append(made);
  return made;
}

void Reader::read_viewed(nb::handle x, Operand operand, Py_ssize_t index) {
  const std::string own_name = name(operand) + (index < 0 ? "" : "[" + std::to_string(index) + "]");
  const auto advice = [&] { return OPERAND_INFO[operand].role == Role::scale ? "; " + scaled_by(operand).rule() : ""; };
  try {
    read_array(x, own_name.c_str(), storage_[operand]);
  } catch (const TypeError& error) {
    throw TypeError(error.what() + advice());
  } catch (const ValueError& error) {
    throw ValueError(error.what() + advice());
  }
}

bool Reader::read_settings(nb::handle record) {
  const auto setting = [&](Field index) -> nb::handle { return PyTuple_GET_ITEM(record.ptr(), index); };
  return read_dtype(setting(OUT_DTYPE), out_dtype) && read_number(setting(ALPHA), alpha) &&
         read_number(setting(BETA), beta) && read_activation(setting(ACTIVATION), activation);
}

void Reader::read_packing() {
  const nb::handle name = field(FORMAT);
  for (const Format& each : FORMATS)
    if (!format && PyUnicode_Check(name.ptr()) && PyUnicode_CompareWithASCIIString(name.ptr(), each.name) == 0)
      format = &each;
  if (!format)
    throw ValueError("format is " + nb::cast<std::string>(nb::repr(name)) + ", which is not one of matmill's");
  i64 k;
  if (!nb::try_cast(field(GROUP_SIZE), group_size) || !nb::try_cast(field(IN_FEATURES), k))
    throw TypeError("group_size and in_features must be whole numbers");
  view_as_codes(storage_[B], *format, k, linear);
}

// The field is a `Gate` of _call/call.py.
void Reader::read_gate() {
  const auto given = nb::cast<nb::tuple>(field(GATE));
  const nb::handle up = given[0], limit = given[1], slopes = given[4];
  if (!is_call(up)) throw TypeError("a gate's up must be a Call");
  for (int x = 0; x < OPERANDS; ++x) {
    nb::handle second = PyTuple_GET_ITEM(up.ptr(), x);
    if (second.is_none() || x == A || x == OFFSETS) continue;
    if (!read_directly(second, Operand(x), seconds_[x]))
      read_array(is_description(second) ? second : held(hooks.view_second(record_, x)), "up", seconds_[x]);
    gate_.seconds[x] = &seconds_[x];
  }
  if (format && gate_.seconds[B]) view_as_codes(seconds_[B], *format, storage_[B].shape[b_k_axis()], linear);
  gate_.gating = !gate_.seconds[B] ? Gating::gradient : slopes.is_none() ? Gating::result : Gating::result_and_slopes;
  if (!limit.is_none()) gate_.limit = nb::cast<double>(limit);
  gate_.alpha = nb::cast<double>(given[2]), gate_.offset = nb::cast<double>(given[3]);
  if (!slopes.is_none()) gate_.slopes_array = &read_array(slopes, "the slopes", slopes_), gate_.slopes = slopes_.data;
  gate = &gate_;
}

// The field is a `Passed` of _options.py. Python checks the back end against the first array, unless it described that.
void Reader::read_options(bool from_description) {
  const auto passed = nb::cast<nb::tuple>(field(OPTIONS));
  const nb::handle backend = passed[0], allow_tf32 = passed[1], batch_invariant = passed[2], sm_limit = passed[3];
  if (!backend.is_none() && !from_description) hooks.check_backend(record_);
  options.backend = backend_of(backend);
  options.allow_tf32 = arrays[A]->device != CPU && arrays[A]->dtype == DType::float32 &&
                       nb::bool_(allow_tf32.is_none() ? hooks.torch_allows_tf32() : nb::borrow(allow_tf32));
  options.batch_invariant = bool(nb::bool_(batch_invariant));
  options.sm_limit = sm_limit.is_none() ? 0 : nb::cast<std::uint16_t>(sm_limit);
}

}  // namespace matmill::python
