#include "runtime/indexed.h"

#include <cstring>

#include "runtime/error.h"
#include "runtime/ragged.h"

namespace matmill {
namespace {

constexpr i64 MOST_ROWS = 4096;  // each has blocks of its own

template <class T>
i64 read(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

}  // namespace

void check_indexed_shapes(const Call& call, Array& result) {
  const Named a = call.named(A), b = call.named(B), ids{"expert_ids", call[OFFSETS]};
  if (!ids.array || !call.linear || call[C]) throw ValueError("an indexed product takes ids and a weight, and no c");
  if (ids->dtype != DType::int32 && ids->dtype != DType::int64)
    throw TypeError(ids.has_dtype() + ", but must be int32 or int64");
  if (ids->rank != 2 || a->rank < 2 || a->rank > 3 || !std::equal(a->shape, a->shape + a->rank - 1, ids->shape) ||
      b->rank != 3 || a->shape[a->rank - 1] != b->shape[2])
    throw ValueError(a.has_shape() + ", " + ids.has_shape() + " and " + b.has_shape() +
                     ", but they must be (T, K) or (T, k, K), (T, k), and (E, N, K)");
  if (ids->shape[1] && ids->shape[0] > MOST_ROWS / ids->shape[1])
    throw ValueError(ids.has_shape() + ", but an indexed product has at most 4096 rows");
  check_bias_of_groups(call, b->shape[0]);
  result.rank = 3, result.shape[0] = ids->shape[0], result.shape[1] = ids->shape[1], result.shape[2] = b->shape[1];
  if (call[B_SCALE]) call.scaled_by(B_SCALE).check(*call[B_SCALE], *b.array, 1);
  if (const Array* scale = call[A_SCALE]) {
    call.scaled_by(A_SCALE).check(*scale, *a.array, a->rank - 2);
    if (scale->rank != a->rank || !std::equal(a->shape, a->shape + a->rank - 1, scale->shape))
      throw ValueError(call.named(A_SCALE).has_shape() + ", but an indexed product needs scales for each row");
  }
}

std::vector<Problem> rows_of(const Problem& problem) {
  std::vector<Problem> rows;
  for (i64 index = 0; index < problem.batch[0] * problem.batch[1]; ++index) {
    const i64 token = index / problem.batch[1], choice = index % problem.batch[1];
    Problem row = problem;
    for (int x = 0; x < OPERANDS; ++x) {
      Matrix& matrix = row.matrices[x];
      if (!OPERAND_INFO[x].is_of_weight()) matrix.advance(token * matrix.batch[0] + choice * matrix.batch[1]);
    }
    const Matrix& id = row.matrices[OFFSETS];
    const i64 expert = id.dtype == DType::int64 ? read<i64>(id.data) : read<std::int32_t>(id.data);
    if (expert < 0 || expert >= problem.experts) continue;
    for (int x = 0; x < OPERANDS; ++x)
      if (OPERAND_INFO[x].is_of_weight()) row.matrices[x].advance(expert * row.matrices[x].batch[1]);
    row.form = Form::dense, row.batch[0] = row.batch[1] = 1;
    rows.push_back(row);
  }
  return rows;
}

}  // namespace matmill
