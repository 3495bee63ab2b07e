// Reads Python objects as Arrays, without linking to torch.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/array.h"
#include "runtime/driver.h"

namespace matmill::python {

// Looks up what the functions below need, in the namespace that _call/runtime.py connects.
void connect_arrays(nanobind::handle hooks);

// Whether it is a tensor of no subclass that could change what it means.
bool has_ordinary_type(nanobind::handle x);

// Whether it is a `Description` of _call/call.py: an address, a dtype's code, a device, a shape and strides.
bool is_description(nanobind::handle x);

// `x` is a Description, or a tensor that Python has vetted. Throws for a tensor with no strided data to read.
const Array& read_array(nanobind::handle x, const char* name, Array& array);

// Reads `x` if it is an ordinary tensor: DLPack tells all that matters of it, so no Python code need look at it.
bool read_ordinary(nanobind::handle x, Array& array);

bool is_numpy(nanobind::handle x);

// Reads `x` if it is a plain NumPy array with aligned elements, of a type that Python has put in `numpy_codes`.
bool read_numpy(nanobind::handle x, bool to_write, Array& array);

// For an ordinary tensor.
bool requires_grad(nanobind::handle x);

// Moves a tensor's version counter on.
void mark_written(nanobind::handle x);

// What `count` arrays ask of torch. Any but the first may be None.
enum class Finding { ordinary, requires_grad, needs_operator, not_a_tensor };
Finding inspect(PyObject* const* arrays, std::size_t count);

// Prepares for read_ordinary() of each item. It is called first without `deeper`, and then with it.
void prefetch(nanobind::handle tuple, bool deeper);

driver::Stream current_stream(Device device);

}  // namespace matmill::python
