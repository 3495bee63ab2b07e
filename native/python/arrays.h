// Reads Python objects as Arrays, without linking to torch.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/array.h"
#include "runtime/driver.h"

namespace matmill::python {

// Takes torch.Tensor.__dlpack_c_exchange_api__, which the other two functions go through.
void use_exchange_api(nanobind::capsule api);

// `object` is None, a plain torch tensor, or a tuple (address, dtype code, device, shape, strides in elements).
// Returns null for None and `array` otherwise. Throws TypeError for a tensor with no strided data to read.
const Array* read_array(nanobind::handle object, const char* name, Array& array);

// For a plain torch tensor. Returns false where read_array() would throw.
bool try_read_tensor(nanobind::handle tensor, Array& array);

driver::Stream current_stream(Device device);

}  // namespace matmill::python
