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

// The C library has a status for each of these two, and takes any other ValueError of a call to be about shapes.
struct NumberError : ValueError {
  using ValueError::ValueError;
};

struct OverlapError : ValueError {
  using ValueError::ValueError;
};

struct RuntimeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace matmill
