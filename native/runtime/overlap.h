// Which results of a list can be written where their caller wants them, in about n log n steps.
#pragma once

#include "runtime/problem.h"

namespace matmill {

// The `out` of one problem, which is not empty.
struct Written {
  std::size_t index;
  Matrix matrix;
  i64 rows, columns;
  Span span = {};
};

// The indices, in order, of those that may share an element with an input or with each other. Throws ValueError if two
// of them certainly do. Blocks of one larger matrix are told apart exactly.
std::vector<std::size_t> in_the_way(std::vector<Written> outs, const std::vector<Span>& inputs);

}  // namespace matmill
