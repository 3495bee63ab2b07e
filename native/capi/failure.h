// An error that has its own status in matmill.h.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "matmill.h"

namespace matmill::capi {

struct Failure : std::runtime_error {
  Failure(matmill_status status, const std::string& message) : std::runtime_error(message), status(status) {}

  matmill_status status;
};

inline void require_pointer(const void* pointer, const char* name) {
  if (!pointer) throw Failure(MATMILL_NULL_POINTER, std::string(name) + " is null");
}

inline void require_within(matmill_status status, std::string_view name, int64_t value, int64_t most) {
  if (value < 0 || value > most)
    throw Failure(
        status, std::string(name) + " is " + std::to_string(value) + ", but must be from 0 to " + std::to_string(most));
}

}  // namespace matmill::capi
