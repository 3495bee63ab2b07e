// Ragged products: `offsets` holds the cumulative end of each of G groups along one axis, of length T.
//
//   (T, K) @ (G, K, N) -> (T, N)      splits the rows
//   (M, T) @ (T, N)    -> (G, M, N)   splits the sum
//   (G, M, K) @ (K, T) -> (M, T)      splits the columns, and is computed as the transpose of the first
#pragma once

#include "runtime/problem.h"

namespace matmill {

// The part of check() that is about shapes, for a call with offsets.
void check_ragged_shapes(const Call& call, Array& result);

// A bias of a weight with `groups` matrices has a row for each.
void check_bias_of_groups(const Call& call, i64 groups);

// One dense product for each group, and one for the zeros past the last. It reads the offsets, which must be on the
// CPU, and throws ValueError if they are out of order or out of range.
std::vector<Problem> groups_of(const Problem& problem);

}  // namespace matmill
