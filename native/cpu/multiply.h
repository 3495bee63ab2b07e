// The CPU back end.
#pragma once

#include "runtime/problem.h"

namespace matmill::cpu {

// Computes the product on up to `threads` threads. The bits do not depend on how many.
void multiply(const Problem& problem, int threads);

}  // namespace matmill::cpu
