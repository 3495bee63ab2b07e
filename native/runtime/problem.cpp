#include "runtime/problem.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/error.h"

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

void describe_scale(Matrix& x, const Call& call, Operand scale) {
  const Scaled side = call.scaled_by(scale);
  const Scaled::Axis across = side.across_k(*call[scale]);
  describe(x, call[scale], across.stride, side.along_k(*call[scale]).stride);
  x.group_size[0] = across.size == side.across_k(side.operand).size || !x.row ? 1 : SCALE_BLOCK;
  x.group_size[1] = SCALE_BLOCK;
  if (factor_of(scale) == B) x.transpose();
}

// Whichever way the call has b, these arrays are (..., N, groups).
void describe_decoding(Matrix& x, const Call& call, Operand operand) {
  describe(x, call[operand], stride_from_end(call[operand], 1), stride_from_end(call[operand], 2));
  x.group_size[0] =
      call[operand]->rank && call[operand]->shape[call[operand]->rank - 1] > 1 ? call.group_size : WHOLE_AXIS;
  x.group_size[1] = 1;
}

void transpose(Problem& problem, Axes& axes) {
  problem.transposed = !problem.transposed;
  std::swap(problem.m, problem.n);
  transpose(problem.matrices);
  for (BatchAxis& axis : axes) swap_partners(axis.strides);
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
    bool folds = problem.m * axis->size <= LONGEST_FOLD;
    for_each_operand([&](Operand x, const OperandInfo& info) {
      const Matrix& matrix = problem.matrices[x];
      if (info.rows != Dimension::m) return void(folds &= axis->strides[x] == 0);
      folds &= problem.m == 1 || axis->strides[x] == matrix.row * problem.m;
      if (info.role == Role::scale && matrix.present) folds &= matrix.group_size[0] == 1;
    });
    if (!folds) {
      ++axis;
      continue;
    }
    for (int x = 0; problem.m == 1 && x < OPERANDS; ++x)
      if (OPERAND_INFO[x].rows == Dimension::m) problem.matrices[x].row = axis->strides[x];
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

// The axes that lie before each array's matrix. One with the result's shape has `result_rank` axes in its matrix.
Axes batch_axes(const Arrays& arrays, int result_rank) {
  Axes axes;
  for (int back = 1, count = arrays[OUT]->rank - result_rank; back <= count; ++back) {
    BatchAxis axis{arrays[OUT]->shape[count - back], {}};
    for (int x = 0; x < OPERANDS; ++x)
      axis.strides[x] = stride_from_end(arrays[x], back + (OPERAND_INFO[x].has_shape_of_result() ? result_rank : 2));
    if (axis.size != 1) axes.push_back(axis);
  }
  merge_axes(axes);
  return axes;
}

// The arrays that the product reads or writes.
Arrays arrays_of(const Call& call, const Array& out) {
  const bool has_terms = call[A]->shape[call[A]->rank - 1] > 0;
  Arrays arrays;
  for_each_operand([&](Operand x, const OperandInfo& info) {
    arrays[x] =
        call.reads(x) && (has_terms || (info.role != Role::scale && info.role != Role::decoding)) ? call[x] : nullptr;
  });
  arrays[OUT] = &out;
  return arrays;
}

// The product of the matrices in the last two axes of each array, with no batch yet.
Problem as_written(const Call& call, const Arrays& arrays) {
  const Array *a = call[A], *b = call[B];
  const bool has_m = a->rank > 1, has_n = b->rank > 1;  // a vector's axis is missing from the result

  Problem problem{};
  problem.batch[0] = problem.batch[1] = 1;
  problem.m = has_m ? a->shape[a->rank - 2] : 1;
  problem.n = has_n ? b->shape[call.b_n_axis()] : 1;
  problem.k = a->shape[a->rank - 1];
  problem.alpha = call.alpha;
  problem.beta = call[C] ? call.beta : 0;
  problem.activation = call.activation;
  problem.options = call.options;
  problem.device = a->device;
  Matrices& matrices = problem.matrices;
  describe(matrices[A], a, stride_from_end(a, 2), stride_from_end(a, 1));
  describe(matrices[B], b, b->strides[call.b_k_axis()], has_n ? b->strides[call.b_n_axis()] : 0);
  for_each_operand([&](Operand x, const OperandInfo& info) {
    if (!arrays[x]) return;
    if (info.has_shape_of_result())
      describe(matrices[x], arrays[x], has_m ? stride_from_end(arrays[x], 1 + has_n) : 0,
               has_n ? stride_from_end(arrays[x], 1) : 0);
    if (info.role == Role::scale) describe_scale(matrices[x], call, x);
    if (info.role == Role::index) describe(matrices[x], arrays[x], 0, 0);
    if (info.role == Role::decoding) describe_decoding(matrices[x], call, x);
  });
  if (call.format && !problem.k) matrices[B].dtype = a->dtype;
  return problem;
}

// Removes what does not matter to the result from the strides and the group sizes.
void settle(Problem& problem) {
  for_each_operand([&](Operand x, const OperandInfo& info) {
    Matrix& matrix = problem.matrices[x];
    if (x == B && is_packed(problem.matrices)) {
      if (problem.n == 1) matrix.column = round_up(problem.k, 32);
    } else if (info.has_layout() && matrix.present) {
      settle_unit_axes(matrix, problem.rows(x), problem.columns(x));
    }
    if (info.role == Role::scale && !matrix.row) matrix.group_size[0] = WHOLE_AXIS;
    if (info.role == Role::scale && !matrix.column) matrix.group_size[1] = WHOLE_AXIS;
  });
}

// The groups are the one batch axis, even if there is only one.
Problem ragged(const Call& call, const Array& out) {
  const Arrays arrays = arrays_of(call, out);
  Problem problem = as_written(call, arrays);
  Axes axes = {{call[OFFSETS]->shape[0], {}}};
  for (int x = 0; x < OPERANDS; ++x) axes[0].strides[x] = stride_from_end(arrays[x], x == BIAS ? 2 : 3);
  axes[0].strides[OFFSETS] = call[OFFSETS]->strides[0];
  problem.matrices[BIAS].row = 0;
  problem.form = out.rank == 3 ? Form::ragged_sum : Form::ragged_rows;
  const Matrix& result = problem.matrices[OUT];
  if (call[A]->rank == 3 ||
      (out.rank == 3 && problem.n > 1 && problem.m > 1 && std::abs(result.row) < std::abs(result.column)))
    transpose(problem, axes);
  settle(problem);
  place_axes(problem, axes);
  return problem.form == Form::ragged_rows && !problem.batch[1] ? zeros_for(problem) : problem;
}

Problem indexed(const Call& call, const Array& out) {
  const Arrays arrays = arrays_of(call, out);
  Problem problem = as_written(call, arrays);
  problem.form = Form::indexed;
  problem.batch[0] = out.shape[0], problem.batch[1] = out.shape[1], problem.m = 1;
  problem.experts = call[B]->shape[0];
  for_each_operand([&](Operand x, const OperandInfo& info) {
    Matrix& matrix = problem.matrices[x];
    if (!arrays[x]) return;
    if (info.is_of_weight()) {
      matrix.batch[1] = stride_from_end(arrays[x], x == BIAS ? 2 : 3);
    } else {
      const int rank = arrays[x]->rank;
      matrix.batch[0] = stride_from_end(arrays[x], rank);
      matrix.batch[1] = rank == 3 || x == OFFSETS ? stride_from_end(arrays[x], rank - 1) : 0;
    }
    if (info.rows == Dimension::m) matrix.row = 0;
  });
  settle(problem);
  return problem;
}

// Arrays that are only described have null addresses, whose being equal tells nothing.
bool is_symmetric(const Problem& problem) {
  const Matrix &a = problem.matrices[A], &b = problem.matrices[B];
  if (a.data != b.data || !a.data || problem.m != problem.n || problem.m < 2 || !problem.k) return false;
  bool holds = a.dtype == b.dtype && a.row == b.column && a.column == b.row;
  for (int d = 0; d < 2; ++d) holds &= a.batch[d] == b.batch[d];
  for (const BatchAxis& axis : problem.outer) holds &= axis.strides[A] == axis.strides[B];
  for (int x = 0; x < OPERANDS; ++x) holds &= x == A || x == B || x == OUT || !problem.matrices[x].present;
  return holds;
}

Problem dense(const Call& call, const Array& out) {
  const Arrays arrays = arrays_of(call, out);
  Problem problem = as_written(call, arrays);
  Axes axes = batch_axes(arrays, (call[A]->rank > 1) + (call[B]->rank > 1));
  if (is_packed(problem.matrices) || call.gate) {
    fold_into_rows(problem, axes);
  } else {
    for (int sides = axes.empty() ? 0 : 2; sides > 0; --sides) {
      fold_into_rows(problem, axes);
      transpose(problem, axes);
    }
    const Matrix& result = problem.matrices[OUT];
    if (problem.m > 1 && (problem.n == 1 || std::abs(result.row) < std::abs(result.column))) transpose(problem, axes);
  }
  if (call.gate && !axes.empty()) throw ValueError("the rows of a gated product must lie at one stride; reshape x");
  settle(problem);
  place_axes(problem, axes);
  problem.symmetric = !call.gate && is_symmetric(problem);
  return problem;
}

// In elements, from an operand of a checked call to its second.
i64 distance_to_second(const Call& call, int operand) {
  const Array* second = call.gate->seconds[operand];
  return second ? bytes_apart(*call[operand], *second) * 8 / bits_of(second->dtype) : 0;
}

void add_gate(Problem& problem, const Call& call) {
  problem.gate = *call.gate;
  for (int x = 0; x < OPERANDS; ++x)
    if (problem.gate.doubles(x) && problem.matrices[x].present)
      problem.matrices[x].batch[0] = distance_to_second(call, x);
}

}  // namespace

void transpose(Matrices& matrices) {
  swap_partners(matrices);
  for (Matrix& x : matrices) x.transpose();
}

DType accumulator_dtype(const Matrices& x) {
  const DType multiplied = multiply_dtype(x[A].dtype, x[B].dtype);
  if (is_integer(multiplied) && !scales_blocks(x, A_SCALE) && !scales_blocks(x, B_SCALE)) return DType::int32;
  return multiplied == DType::float64 ? DType::float64 : DType::float32;
}

DType epilogue_dtype(const Matrices& x) {
  const DType out = x[OUT].dtype;
  if (out == DType::int32) return out;
  const bool wide =
      accumulator_dtype(x) == DType::float64 || out == DType::float64 || (out == DType::int8 && !has_scales(x));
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
  Problem problem = (call.indexed ? indexed : call[OFFSETS] ? ragged : dense)(call, out);
  const bool has_no_groups = call[OFFSETS] && problem.form == Form::dense;
  if (call.gate && !has_no_groups) add_gate(problem, call);
  return problem;
}

Problem listed(const Call& call, const Array& out) {
  Problem problem = as_written(call, arrays_of(call, out));
  problem.form = Form::list;
  settle(problem);
  return problem;
}

Problem zeros_for(Problem problem) {
  const bool is_packed_b = is_packed(problem.matrices);
  for (int x = 0; x < OPERANDS; ++x)
    if (OPERAND_INFO[x].role != Role::factor && x != OUT) problem.matrices[x] = {};
  if (is_packed_b) problem.matrices[B].dtype = problem.matrices[A].dtype;
  problem.form = Form::dense;
  problem.activation = Activation::none;
  problem.gate = {};
  problem.batch[1] = 1, problem.k = 0;
  return problem;
}

Problem dequantization(const Call& call) {
  Problem problem = as_written(call, call.arrays);
  problem.kind = Kind::dequantization;
  settle(problem);
  if (call[B]->rank == 3) problem.batch[1] = call[B]->shape[0];
  for (int x = 0; x < OPERANDS; ++x) problem.matrices[x].batch[1] = stride_from_end(call[x], 3);
  return problem;
}

Problem quantization(const Array& x, const Array& q, const Array& scale, std::array<GroupSize, 2> group_size,
                     Backend backend) {
  Problem problem{};
  problem.kind = Kind::quantization;
  problem.batch[0] = problem.batch[1] = 1;
  problem.m = x.rank > 1 ? x.shape[x.rank - 2] : 1;
  problem.n = problem.k = x.shape[x.rank - 1];
  problem.options.backend = backend;
  problem.device = x.device;
  Arrays arrays{};
  arrays[SOURCE] = &x, arrays[QUANTIZED] = &q, arrays[NEW_SCALE] = &scale;
  for (int operand : {SOURCE, QUANTIZED, NEW_SCALE})
    describe(problem.matrices[operand], arrays[operand], stride_from_end(arrays[operand], 2),
             stride_from_end(arrays[operand], 1));
  std::copy(group_size.begin(), group_size.end(), problem.matrices[NEW_SCALE].group_size);

  Axes axes = batch_axes(arrays, 2);
  fold_into_rows(problem, axes);
  for (int operand : {SOURCE, QUANTIZED}) settle_unit_axes(problem.matrices[operand], problem.m, problem.n);
  place_axes(problem, axes);
  return problem;
}

}  // namespace matmill
