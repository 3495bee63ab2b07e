// Tensors that are plainly in order: DLPack tells all that matters of them, so no Python code need look at them.
// For any other object, Python has a function that gives what to read, or words the error.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/problem.h"

namespace matmill::python {

// Takes torch.Tensor and torch.nn.Parameter, and torch.int8.
void use_plain_types(nanobind::tuple types, nanobind::handle int8);

// Reads it if it is such a tensor, with a type that this operand may have.
bool read_plain(nanobind::handle x, int operand, Array& array);

// For one that read_plain() has taken.
bool requires_grad(nanobind::handle x);

// Prepares for read_plain().
void prefetch(nanobind::handle x);

}  // namespace matmill::python
