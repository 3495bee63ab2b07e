// A product as a C caller describes it.
#pragma once

#include "matmill.h"
#include "runtime/problem.h"

struct matmill_product {
  std::optional<matmill::Array> tensors[matmill::OPERANDS];  // with null addresses
  matmill::Activation activation{};
  matmill::Options options{};

  void set_tensor(matmill_operand operand, matmill_dtype dtype, int rank, const int64_t* shape, const int64_t* strides);
  void set_option(matmill_option option, int64_t value);

  // Moves the tensors to a device, and checks them together. The Call points into this object.
  matmill::Call call_on(matmill::Device device);
};
