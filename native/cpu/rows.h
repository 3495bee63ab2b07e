// What the functions that take an array row by row have in common.
#pragma once

#include "cpu/threads.h"

namespace matmill::cpu {

inline char* address(const Array& x, i64 i, i64 j = 0) {
  return x.data + bytes_of(x.dtype, i * x.strides[0] + (j ? j * x.strides[1] : 0));
}

// From any alignment.
template <class T>
T read(const char* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

// Calls `visit(row, scratch)` for each row, on as many threads as `work` multiply-adds for each pay for.
template <class Visit>
void share_rows(i64 rows, double work, int threads, i64 scratch_bytes, const Visit& visit) {
  if (!rows) return;
  share_items(rows, 1, team_for(threads, rows * work), scratch_bytes, [&](Range range, char* scratch) {
    for (i64 row = range.begin; row < range.end; ++row) visit(row, scratch);
  });
}

}  // namespace matmill::cpu
