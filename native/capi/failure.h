// An error that has its own status in matmill.h.
#pragma once

#include <stdexcept>
#include <string>

#include "matmill.h"

namespace matmill::capi {

struct Failure : std::runtime_error {
  Failure(matmill_status status, const std::string& message) : std::runtime_error(message), status(status) {}

  matmill_status status;
};

inline void require_pointer(const void* pointer, const char* name) {
  if (!pointer) throw Failure(MATMILL_NULL_POINTER, std::string(name) + " is null");
}

}  // namespace matmill::capi
