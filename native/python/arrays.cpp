#include "python/arrays.h"

#include <algorithm>

#include "python/known_tensors.h"
#include "runtime/error.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

// The parts of DLPack's binary interface, version 1, that we use.
enum DeviceType { DL_CPU = 1, DL_CUDA = 2, DL_PINNED = 3 };

struct DLTensor {
  char* data;
  std::int32_t device_type, device_index, rank;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const i64 *shape, *strides;
  std::uint64_t byte_offset;
};

struct ExchangeApi {
  std::uint32_t major, minor;
  const ExchangeApi* older;
  void* unused[3];
  int (*view)(PyObject* tensor, DLTensor* view);
  int (*current_stream)(int device_type, std::int32_t device_index, void** stream);
};

// What NumPy's `__array_struct__` points to.
struct NumpyView {
  int two, rank;
  char kind;
  int item_bytes, flags;
  const std::intptr_t *shape, *byte_strides;
  char* data;
};
constexpr int NUMPY_WRITEABLE = 0x400;

// Looked up once, and held for the life of the process.
const ExchangeApi* exchange_api;
nb::handle description_type, ordinary_types[3], torch_int8, is_neg, storage_offset, dtype, requires_grad_property,
    is_meta, numpy_type, numpy_codes, numpy_dtype, numpy_view, increment_version;

[[noreturn]] void refuse(const char* name, const char* reason) { throw TypeError(std::string(name) + " " + reason); }

void set_rank(Array& array, std::size_t rank, const char* name) {
  if (rank > MAX_RANK)
    throw ValueError(std::string(name) + " has more than " + std::to_string(MAX_RANK) + " dimensions");
  array.rank = int(rank);
}

DType dtype_of(const DLTensor& view, const char* name) {
  for (const auto& each : DTYPES)
    if (each.dlpack_code == view.code && each.bits == view.bits) return DType(&each - DTYPES);
  refuse(name, "has an unsupported dtype");
}

void read_tensor(nb::handle tensor, const char* name, Array& array) {
  constexpr const char* NO_DATA = "has no strided data to read; pass a dense tensor, not a sparse, nested or fake one";
  DLTensor view;
  if (exchange_api->view(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    if (nb::cast<bool>(tensor.attr("is_meta")))
      throw ValueError(std::string(name) + " is on meta, and has no data to read");
    refuse(name, NO_DATA);
  }
  if (view.device_type != DL_CPU && view.device_type != DL_PINNED && view.device_type != DL_CUDA)
    throw ValueError(std::string(name) + " is on a device that no back end takes; move it to the CPU or an NVIDIA GPU");
  array.data = view.data + view.byte_offset;
  array.dtype = dtype_of(view, name);
  array.device = view.device_type == DL_CUDA ? view.device_index : CPU;
  set_rank(array, view.rank, name);
  std::copy_n(view.shape, view.rank, array.shape);
  std::copy_n(view.strides, view.rank, array.strides);
  if (!view.data && !array.empty()) refuse(name, NO_DATA);
}

void read_description(nb::tuple fields, const char* name, Array& array) {
  const auto shape = nb::cast<nb::tuple>(fields[3]), strides = nb::cast<nb::tuple>(fields[4]);
  array.data = reinterpret_cast<char*>(nb::cast<std::uintptr_t>(fields[0]));
  array.dtype = DType(nb::cast<int>(fields[1]));
  array.device = nb::cast<Device>(fields[2]);
  set_rank(array, shape.size(), name);
  for (int d = 0; d < array.rank; ++d) {
    array.shape[d] = nb::cast<i64>(shape[d]);
    array.strides[d] = nb::cast<i64>(strides[d]);
  }
}

nb::object checked(PyObject* answer) {
  if (!answer) throw nb::python_error();
  return nb::steal(answer);
}

nb::object call(nb::handle method, nb::handle x) { return checked(PyObject_CallOneArg(method.ptr(), x.ptr())); }

nb::object get(nb::handle property, nb::handle x) {
  return checked(Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), x.ptr(), x.type().ptr()));
}

bool is_freed(nb::handle x, const Array& array) {
  const auto address = reinterpret_cast<std::intptr_t>(array.data);
  return !array.empty() && address < known::LOW_ADDRESSES &&
         address == bytes_of(array.dtype, nb::cast<i64>(call(storage_offset, x)));
}

}  // namespace

void connect_arrays(nb::handle hooks) {
  const auto hold = [](nb::object x) { return x.release(); };
  description_type = hold(hooks.attr("Description"));
  torch_int8 = hold(hooks.attr("dtypes")[int(DType::int8)]);
  for (int i = 0; i < 3; ++i) ordinary_types[i] = hold(hooks.attr("ordinary_types")[i]);
  const nb::handle tensor = ordinary_types[0];
  is_neg = hold(tensor.attr("is_neg"));
  storage_offset = hold(tensor.attr("storage_offset"));
  is_meta = hold(tensor.attr("is_meta"));
  dtype = hold(tensor.attr("dtype"));
  requires_grad_property = hold(tensor.attr("requires_grad"));
  numpy_type = hold(hooks.attr("numpy_type"));
  numpy_codes = hold(hooks.attr("numpy_codes"));
  numpy_dtype = hold(numpy_type.attr("dtype"));
  numpy_view = hold(numpy_type.attr("__array_struct__"));
  increment_version = hold(hooks.attr("increment_version"));
  exchange_api =
      static_cast<const ExchangeApi*>(nb::cast<nb::capsule>(tensor.attr("__dlpack_c_exchange_api__")).data());
  while (exchange_api && exchange_api->major != 1) exchange_api = exchange_api->older;
  if (!exchange_api) throw RuntimeError("this PyTorch does not offer version 1 of DLPack; upgrade matmill");
}

bool has_ordinary_type(nb::handle x) {
  return x.type().is(ordinary_types[0]) || x.type().is(ordinary_types[1]) || x.type().is(ordinary_types[2]);
}

bool is_description(nb::handle x) { return x.type().is(description_type); }

const Array& read_array(nb::handle x, const char* name, Array& array) {
  if (is_description(x)) {
    read_description(nb::borrow<nb::tuple>(x), name, array);
  } else if (!has_ordinary_type(x) || !known::read(x, array)) {
    read_tensor(x, name, array);
  }
  return array;
}

bool read_ordinary(nb::handle x, Array& array) {
  if (!has_ordinary_type(x)) return false;
  if (known::read(x, array)) return true;
  try {
    read_tensor(x, "", array);
  } catch (const std::exception&) {
    return false;
  }
  if (array.dtype == DType::int8 && !get(dtype, x).is(torch_int8)) return false;  // DLPack calls torch.int4 that too
  if (is_freed(x, array) || !call(is_neg, x).is(Py_False)) return false;
  known::learn(x, array);
  return true;
}

bool is_numpy(nb::handle x) { return PyObject_TypeCheck(x.ptr(), reinterpret_cast<PyTypeObject*>(numpy_type.ptr())); }

bool read_numpy(nb::handle x, bool to_write, Array& array) {
  if (!x.type().is(numpy_type)) return false;
  PyObject* const code = PyDict_GetItem(numpy_codes.ptr(), get(numpy_dtype, x).ptr());
  if (!code) return false;
  const nb::object capsule = get(numpy_view, x);
  const NumpyView& view = *static_cast<const NumpyView*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  if (view.rank > MAX_RANK || (to_write && !(view.flags & NUMPY_WRITEABLE))) return false;
  array.data = view.data, array.dtype = DType(PyLong_AsLong(code)), array.device = CPU, array.rank = view.rank;
  std::intptr_t steps = reinterpret_cast<std::intptr_t>(view.data);
  for (int d = 0; d < view.rank; ++d) {
    const std::intptr_t bytes = view.shape[d] > 1 ? view.byte_strides[d] : 0;
    array.shape[d] = view.shape[d], array.strides[d] = bytes / view.item_bytes;
    steps |= bytes;
  }
  return steps % view.item_bytes == 0;
}

bool requires_grad(nb::handle x) {
  const std::optional<bool> answer = known::requires_grad(x);
  return answer ? *answer : get(requires_grad_property, x).is(Py_True);
}

void mark_written(nb::handle x) {
  if (!has_ordinary_type(x) || !known::mark_written(x)) increment_version(x);
}

Finding inspect(PyObject* const* arrays, std::size_t count) {
  Finding finding = Finding::ordinary;
  for (std::size_t i = 0; i < count; ++i) {
    const nb::handle x = arrays[i];
    if (i > 0 && x.is_none()) continue;
    if (!has_ordinary_type(x))
      return nb::isinstance(x, ordinary_types[0]) ? Finding::needs_operator : Finding::not_a_tensor;
    if (i == 0 && !known::has_known_keys(x) && get(is_meta, x).is(Py_True)) return Finding::needs_operator;
    if (finding == Finding::ordinary && requires_grad(x)) finding = Finding::requires_grad;
  }
  return finding;
}

void prefetch(nb::handle tuple, bool deeper) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple.ptr()); ++i)
    if (const nb::handle x = PyTuple_GET_ITEM(tuple.ptr(), i); has_ordinary_type(x)) known::prefetch(x, deeper);
}

driver::Stream current_stream(Device device) {
  driver::Stream stream;
  if (exchange_api->current_stream(DL_CUDA, device, &stream) != 0) throw nb::python_error();
  return stream;
}

}  // namespace matmill::python
