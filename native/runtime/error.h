// The exceptions of the core. The bindings turn each into the Python exception of the same name.
#pragma once

#include <stdexcept>

namespace matmill {

struct TypeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct ValueError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct RuntimeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace matmill
