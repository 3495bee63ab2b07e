#include "runtime/problem.h"

#include <algorithm>
#include <cstdlib>

namespace matmill {
namespace {

constexpr i64 LONGEST_FOLD = i64(1) << 30;  // keeps M within the tile kernel's 32-bit coordinates

using Axes = std::vector<BatchAxis>;
using Arrays = std::array<const Array*, OPERANDS>;

// The stride of the axis `back` places from the end, as broadcasting sees it.
i64 stride_from_end(const Array* x, int back) {
  return x && x->rank >= back && x->shape[x->rank - back] != 1 ? x->strides[x->rank - back] : 0;
}

// Fills in a Matrix of zeros. Assigning a whole new one stalls on its small fields, for a third of the time of a check.
void describe(Matrix& matrix, const Array* x, i64 row, i64 column) {
  if (x)
    matrix.data = x->data, matrix.row = row, matrix.column = column, matrix.dtype = x->dtype, matrix.present = true;
}

// With K as its columns.
void describe_scale(Matrix& x, const Scaled& side, const Array& scale) {
  const Scaled::Axis lines = side.across_lines(scale);
  describe(x, &scale, lines.stride, side.along_k(scale).stride);
  x.grain[0] = lines.size == side.across_lines(side.operand).size || !x.row ? Grain::element : Grain::block;
  x.grain[1] = Grain::block;
}

void transpose(Problem& problem, Axes& axes) {
  problem.transposed = !problem.transposed;
  std::swap(problem.m, problem.n);
  transpose(problem.matrices);
  for (BatchAxis& axis : axes) {
    std::swap(axis.strides[A], axis.strides[B]);
    std::swap(axis.strides[A_SCALE], axis.strides[B_SCALE]);
  }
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
  if (problem.matrices[A_SCALE].grain[0] != Grain::element) return;
  for (auto axis = axes.begin(); axis != axes.end();) {
    bool folds = axis->strides[B] == 0 && axis->strides[B_SCALE] == 0 && problem.m * axis->size <= LONGEST_FOLD;
    for (int x : {A, C, BIAS, OUT, A_SCALE})
      folds &= problem.m == 1 || axis->strides[x] == problem.matrices[x].row * problem.m;
    if (!folds) {
      ++axis;
      continue;
    }
    if (problem.m == 1)
      for (int x : {A, C, BIAS, OUT, A_SCALE}) problem.matrices[x].row = axis->strides[x];
    problem.m *= axis->size;
    axis = axes.erase(axis);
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
  if (!axes.empty()) problem.outer = {std::make_shared<const Axes>(std::move(axes))};
}

// The axes that lie before the last `ranks[x]` of each array.
Axes batch_axes(const Arrays& arrays, const std::array<int, OPERANDS>& ranks) {
  Axes axes;
  for (int back = 1, count = arrays[OUT]->rank - ranks[OUT]; back <= count; ++back) {
    BatchAxis axis{arrays[OUT]->shape[count - back], {}};
    for (int x = 0; x < OPERANDS; ++x) axis.strides[x] = stride_from_end(arrays[x], back + ranks[x]);
    if (axis.size != 1) axes.push_back(axis);
  }
  merge_axes(axes);
  return axes;
}

// Those that are read or written.
Arrays arrays_of(const Call& call, const Array& out) {
  const bool sums = call.a->shape[call.a->rank - 1] > 0;
  return {call.a,
          call.b,
          call.reads_c() ? call.c : nullptr,
          call.bias,
          &out,
          sums ? call.a_scale : nullptr,
          sums ? call.b_scale : nullptr};
}

// The last two axes of each array.
Problem as_written(const Call& call, const Array& out) {
  const Array *a = call.a, *b = call.b;
  const Arrays arrays = arrays_of(call, out);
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
  Matrices& matrices = problem.matrices;
  describe(matrices[A], a, stride_from_end(a, 2), stride_from_end(a, 1));
  describe(matrices[B], b, b->strides[call.b_k_axis()], has_n ? b->strides[call.b_n_axis()] : 0);
  for (int x : {C, BIAS, OUT})
    describe(matrices[x], arrays[x], has_m ? stride_from_end(arrays[x], 1 + has_n) : 0,
             has_n ? stride_from_end(arrays[x], 1) : 0);
  if (arrays[A_SCALE]) describe_scale(matrices[A_SCALE], call.scaled_a(), *arrays[A_SCALE]);
  if (arrays[B_SCALE]) describe_scale(matrices[B_SCALE], call.scaled_b(), *arrays[B_SCALE]);
  matrices[B_SCALE].transpose();
  return problem;
}

// Removes what does not matter to the result from the strides and the grains.
void settle(Problem& problem) {
  for (int x = A; x <= OUT; ++x) settle_unit_axes(problem.matrices[x], problem.rows(x), problem.columns(x));
  for (int x : {A_SCALE, B_SCALE}) {
    Matrix& scale = problem.matrices[x];
    if (!scale.row) scale.grain[0] = Grain::whole;
    if (!scale.column) scale.grain[1] = Grain::whole;
  }
}

// The groups are the one batch axis, even if there is only one.
Problem ragged(const Call& call, const Array& out) {
  Problem problem = as_written(call, out);
  const Arrays arrays = arrays_of(call, out);
  Axes axes = {{call.offsets->shape[0], {}}};
  for (int x = 0; x < OPERANDS; ++x) axes[0].strides[x] = stride_from_end(arrays[x], x == BIAS ? 2 : 3);
  axes[0].strides[OFFSETS] = call.offsets->strides[0];
  describe(problem.matrices[OFFSETS], call.offsets, 0, 0);
  problem.matrices[BIAS].row = 0;
  problem.form = out.rank == 3 ? Form::ragged_sum : Form::ragged_rows;
  const Matrix& result = problem.matrices[OUT];
  if (call.a->rank == 3 ||
      (out.rank == 3 && problem.n > 1 && problem.m > 1 && std::abs(result.row) < std::abs(result.column)))
    transpose(problem, axes);
  settle(problem);
  place_axes(problem, axes);
  return problem.form == Form::ragged_rows && !problem.batch[1] ? zeros_for(problem) : problem;
}

}  // namespace

void transpose(Matrices& matrices) {
  std::swap(matrices[A], matrices[B]);
  std::swap(matrices[A_SCALE], matrices[B_SCALE]);
  for (Matrix& x : matrices) x.transpose();
}

DType sum_dtype(const Matrices& x) {
  if (is_integer(x[A].dtype) && !scales_blocks(x, A_SCALE) && !scales_blocks(x, B_SCALE)) return DType::int32;
  return x[A].dtype == DType::float64 ? DType::float64 : DType::float32;
}

DType epilogue_dtype(const Matrices& x) {
  const DType out = x[OUT].dtype;
  if (out == DType::int32) return out;
  const bool wide = x[A].dtype == DType::float64 || out == DType::float64 || (out == DType::int8 && !has_scales(x));
  return wide ? DType::float64 : DType::float32;
}

void settle_unit_axes(Matrix& x, i64 rows, i64 columns) {
  if (rows == 1 && columns == 1) x.column = 1;
  if (rows == 1) {
    x.row = x.column == 1 ? round_up(columns, 16) : 0;
  } else if (columns == 1) {
    x.column = x.row == 1 ? round_up(rows, 16) : 0;
  }
}

Problem canonical(const Call& call, const Array& out) {
  if (call.offsets) return ragged(call, out);
  Problem problem = as_written(call, out);
  const int rank = (call.a->rank > 1) + (call.b->rank > 1);
  Axes axes = batch_axes(arrays_of(call, out), {2, 2, rank, rank, rank, 2, 2});
  for (int sides = axes.empty() ? 0 : 2; sides > 0; --sides) {
    fold_into_rows(problem, axes);
    transpose(problem, axes);
  }
  const Matrix& result = problem.matrices[OUT];
  if (problem.m > 1 && (problem.n == 1 || std::abs(result.row) < std::abs(result.column))) transpose(problem, axes);
  settle(problem);
  place_axes(problem, axes);
  return problem;
}

Problem listed(const Call& call, const Array& out) {
  Problem problem = as_written(call, out);
  problem.form = Form::list;
  settle(problem);
  return problem;
}

Problem zeros_for(Problem problem) {
  for (int x : {C, BIAS, A_SCALE, B_SCALE, OFFSETS}) problem.matrices[x] = {};
  problem.form = Form::dense;
  problem.activation = Activation::none;
  problem.batch[1] = 1, problem.k = 0;
  return problem;
}

Problem quantization(const Array& x, const Array& q, const Array& scale, std::array<Grain, 2> grain, Options options) {
  Problem problem{};
  problem.batch[0] = problem.batch[1] = 1;
  problem.m = x.rank > 1 ? x.shape[x.rank - 2] : 1;
  problem.n = problem.k = x.shape[x.rank - 1];
  problem.options = options;
  problem.device = x.device;
  const Arrays arrays = {&x, nullptr, nullptr, nullptr, &q, &scale};
  for (int operand : {A, OUT, A_SCALE})
    describe(problem.matrices[operand], arrays[operand], stride_from_end(arrays[operand], 2),
             stride_from_end(arrays[operand], 1));
  std::copy(grain.begin(), grain.end(), problem.matrices[A_SCALE].grain);

  Axes axes = batch_axes(arrays, {2, 2, 2, 2, 2, 2, 2});
  fold_into_rows(problem, axes);
  for (int operand : {A, OUT}) settle_unit_axes(problem.matrices[operand], problem.m, problem.n);
  place_axes(problem, axes);
  return problem;
}

}  // namespace matmill
