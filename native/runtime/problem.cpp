#include "runtime/problem.h"

#include <algorithm>
#include <cstdlib>

namespace matmill {
namespace {

constexpr i64 LONGEST_FOLD = i64(1) << 30;  // keeps M within the tile kernel's 32-bit coordinates

using Axes = std::vector<BatchAxis>;

// The stride of the axis `back` places from the end, as broadcasting sees it.
i64 stride_from_end(const Array* x, int back) {
  return x && x->rank >= back && x->shape[x->rank - back] != 1 ? x->strides[x->rank - back] : 0;
}

Matrix matrix_of(const Array* x, i64 row, i64 column) {
  return x ? Matrix{x->data, {0, 0}, row, column, x->dtype, true} : Matrix{};
}

void transpose(Problem& problem, Axes& axes) {
  problem.transposed = !problem.transposed;
  std::swap(problem.m, problem.n);
  std::swap(problem.matrices[A], problem.matrices[B]);
  for (Matrix& x : problem.matrices) std::swap(x.row, x.column);
  for (BatchAxis& axis : axes) std::swap(axis.strides[A], axis.strides[B]);
}

// Leaves the axes in order of their stride in `out`, smallest first.
void merge_axes(Axes& axes) {
  std::sort(axes.begin(), axes.end(),
            [](const BatchAxis& p, const BatchAxis& q) { return std::abs(p.strides[OUT]) < std::abs(q.strides[OUT]); });
  for (std::size_t i = 1; i < axes.size();) {
    BatchAxis& inner = axes[i - 1];
    bool continues = true;
    for (int x = 0; x < OPERANDS; ++x) continues &= axes[i].strides[x] == inner.strides[x] * inner.size;
    if (continues) {
      inner.size *= axes[i].size;
      axes.erase(axes.begin() + i);
    } else {
      ++i;
    }
  }
}

// An axis along which b stays the same is only more rows, if they follow on at the same stride.
void fold_into_rows(Problem& problem, Axes& axes) {
  for (auto axis = axes.begin(); axis != axes.end();) {
    bool folds = axis->strides[B] == 0 && problem.m * axis->size <= LONGEST_FOLD;
    for (int x : {A, C, BIAS, OUT}) folds &= problem.m == 1 || axis->strides[x] == problem.matrices[x].row * problem.m;
    if (!folds) {
      ++axis;
      continue;
    }
    if (problem.m == 1)
      for (int x : {A, C, BIAS, OUT}) problem.matrices[x].row = axis->strides[x];
    problem.m *= axis->size;
    axis = axes.erase(axis);
  }
}

// Makes a contiguous vector look like one line of a well-aligned matrix.
void settle_unit_axes(Matrix& x, i64 rows, i64 columns) {
  if (rows == 1 && columns == 1) x.column = 1;
  if (rows == 1) {
    x.row = x.column == 1 ? round_up(columns, 16) : 0;
  } else if (columns == 1) {
    x.column = x.row == 1 ? round_up(rows, 16) : 0;
  }
}

// Gives the kernels the two longest axes, the longer one as batch[1].
void place_axes(Problem& problem, Axes& axes) {
  std::stable_sort(axes.begin(), axes.end(), [](const BatchAxis& p, const BatchAxis& q) { return p.size < q.size; });
  for (int slot = 1; slot >= 0 && !axes.empty(); --slot) {
    problem.batch[slot] = axes.back().size;
    for (int x = 0; x < OPERANDS; ++x) problem.matrices[x].batch[slot] = axes.back().strides[x];
    axes.pop_back();
  }
  problem.outer = std::move(axes);
}

}  // namespace

Problem canonical(const Call& call, const Array& out) {
  const Array *a = call.a, *b = call.b;
  const Array* arrays[OPERANDS] = {a, b, call.reads_c() ? call.c : nullptr, call.bias, &out};
  const bool has_m = a->rank > 1, has_n = b->rank > 1;  // a vector's axis is missing from the result

  Problem problem{};
  problem.batch[0] = problem.batch[1] = 1;
  problem.m = has_m ? a->shape[a->rank - 2] : 1;
  problem.n = has_n ? b->shape[call.b_n_axis()] : 1;
  problem.k = a->shape[a->rank - 1];
  problem.alpha = call.alpha;
  problem.beta = call.c ? call.beta : 0;
  problem.activation = call.activation;
  problem.options = call.options;
  problem.device = a->device;
  problem.matrices[A] = matrix_of(a, stride_from_end(a, 2), stride_from_end(a, 1));
  problem.matrices[B] = matrix_of(b, b->strides[call.b_k_axis()], has_n ? b->strides[call.b_n_axis()] : 0);
  for (int x : {C, BIAS, OUT})
    problem.matrices[x] = matrix_of(arrays[x], has_m ? stride_from_end(arrays[x], 1 + has_n) : 0,
                                    has_n ? stride_from_end(arrays[x], 1) : 0);

  Axes axes;
  for (int back = 1, count = out.rank - has_m - has_n; back <= count; ++back) {
    BatchAxis axis{out.shape[count - back], {}};
    for (int x = 0; x < OPERANDS; ++x)
      axis.strides[x] = stride_from_end(arrays[x], back + (x == A || x == B ? 2 : has_m + has_n));
    if (axis.size != 1) axes.push_back(axis);
  }
  merge_axes(axes);
  for (int side = 0; side < 2; ++side) {
    fold_into_rows(problem, axes);
    transpose(problem, axes);
  }
  const Matrix& result = problem.matrices[OUT];
  if (problem.m > 1 && (problem.n == 1 || std::abs(result.row) < std::abs(result.column))) transpose(problem, axes);
  for (int x = 0; x < OPERANDS; ++x) settle_unit_axes(problem.matrices[x], problem.rows(x), problem.columns(x));
  place_axes(problem, axes);
  return problem;
}

}  // namespace matmill
