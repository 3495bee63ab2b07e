#include "python/plain.h"

#include "python/arrays.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

// Looked up once, and held for the life of the process.
nb::handle plain_types[2], torch_int8, is_neg, storage_offset, dtype, requires_grad_property;

nb::object checked(PyObject* answer) {
  if (!answer) throw nb::python_error();
  return nb::steal(answer);
}

nb::object call(nb::handle method, nb::handle x) {
  PyObject* self = x.ptr();
  return checked(PyObject_Vectorcall(method.ptr(), &self, 1, nullptr));
}

nb::object get(nb::handle property, nb::handle x) {
  return checked(Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), x.ptr(), x.type().ptr()));
}

bool has_plain_type(nb::handle x) { return x.type().is(plain_types[0]) || x.type().is(plain_types[1]); }

// DLPack gives a view of freed storage its bare offset as an address. Few real tensors lie so low, so few are asked.
bool is_freed(nb::handle x, const Array& array) {
  const auto address = reinterpret_cast<std::uintptr_t>(array.data);
  return address < std::uintptr_t(1) << 40 &&
         address == nb::cast<std::uintptr_t>(call(storage_offset, x)) * bytes_of(array.dtype);
}

}  // namespace

void use_plain_types(nb::tuple types, nb::handle int8) {
  for (int i = 0; i < 2; ++i) plain_types[i] = nb::object(types[i]).release();
  const auto member = [](const char* name) { return nb::getattr(plain_types[0], name).release(); };
  torch_int8 = int8.inc_ref();
  is_neg = member("is_neg");
  storage_offset = member("storage_offset");
  dtype = member("dtype");
  requires_grad_property = member("requires_grad");
}

bool read_plain(nb::handle x, int operand, Array& array) {
  if (!has_plain_type(x) || !try_read_tensor(x, array) || is_freed(x, array)) return false;
  if ((operand == A_SCALE || operand == B_SCALE) && array.dtype != DType::float32) return false;
  if (array.dtype == DType::int8 && !get(dtype, x).is(torch_int8)) return false;  // DLPack calls torch.int4 that too
  return call(is_neg, x).is(Py_False);
}

bool requires_grad(nb::handle x) { return get(requires_grad_property, x).is(Py_True); }

// A tensor's metadata is seldom in the cache. Its address is the first member of the object: a wrong guess is harmless.
void prefetch(nb::handle x) {
  if (!has_plain_type(x)) return;
  const char* metadata = *reinterpret_cast<const char* const*>(x.ptr() + 1);
  for (int line = 0; line < 4; ++line) __builtin_prefetch(metadata + 64 * line);
}

}  // namespace matmill::python
