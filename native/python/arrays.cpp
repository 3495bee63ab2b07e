#include "python/arrays.h"

#include <algorithm>

#include "runtime/error.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

// The parts of DLPack's binary interface, version 1, that we use.
enum DeviceType { DL_CPU = 1, DL_CUDA = 2, DL_PINNED = 3 };
enum TypeCode { DL_INT = 0, DL_FLOAT = 2, DL_BFLOAT = 4, DL_E4M3FN = 10, DL_E5M2 = 12 };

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

const ExchangeApi* exchange_api;

[[noreturn]] void refuse(const char* name, const char* reason) { throw TypeError(std::string(name) + " " + reason); }

void set_rank(Array& array, std::size_t rank, const char* name) {
  if (rank > MAX_RANK)
    throw ValueError(std::string(name) + " has more than " + std::to_string(MAX_RANK) + " dimensions");
  array.rank = int(rank);
}

DType dtype_of(const DLTensor& view, const char* name) {
  if (view.code == DL_BFLOAT) return DType::bfloat16;
  if (view.code == DL_E4M3FN) return DType::float8_e4m3fn;
  if (view.code == DL_E5M2) return DType::float8_e5m2;
  if (view.code == DL_INT && (view.bits == 8 || view.bits == 32)) return view.bits == 8 ? DType::int8 : DType::int32;
  if (view.code != DL_FLOAT) refuse(name, "has an unsupported dtype");
  return view.bits == 16 ? DType::float16 : view.bits == 32 ? DType::float32 : DType::float64;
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

void read_tuple(nb::tuple fields, const char* name, Array& array) {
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

}  // namespace

void use_exchange_api(nb::capsule api) {
  exchange_api = static_cast<const ExchangeApi*>(api.data());
  while (exchange_api && exchange_api->major != 1) exchange_api = exchange_api->older;
  if (!exchange_api) throw RuntimeError("this PyTorch does not offer version 1 of DLPack; upgrade matmill");
}

const Array* read_array(nb::handle object, const char* name, Array& array) {
  if (object.is_none()) return nullptr;
  if (nb::isinstance<nb::tuple>(object)) {
    read_tuple(nb::borrow<nb::tuple>(object), name, array);
  } else {
    read_tensor(object, name, array);
  }
  return &array;
}

bool try_read_tensor(nb::handle tensor, Array& array) {
  try {
    read_tensor(tensor, "", array);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

driver::Stream current_stream(Device device) {
  driver::Stream stream;
  if (exchange_api->current_stream(DL_CUDA, device, &stream) != 0) throw nb::python_error();
  return stream;
}

}  // namespace matmill::python
