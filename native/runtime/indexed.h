// Indexed products, which take a few tokens to their experts without sorting them. `offsets` holds the experts' ids.
//
//   result[t, j] = a[t], or a[t, j], times b[ids[t, j]]      a is (T, K) or (T, k, K), and b is (E, N, K)
//
// A row whose id is outside 0 to E - 1 is not written. The Problem is a batch of T by k products of one row each. The
// weight's operands take their index along batch[1] from the ids, and do not depend on the token.
#pragma once

#include "runtime/problem.h"

namespace matmill {

// The part of check() that is about shapes, for an indexed call.
void check_indexed_shapes(const Call& call, Array& result);

// One dense product for each row that is written. It reads the ids, which must be on the CPU.
std::vector<Problem> rows_of(const Problem& problem);

}  // namespace matmill
