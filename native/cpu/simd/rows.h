// The arithmetic on the rows of experts, which are contiguous and of DTYPE.
#pragma once

#include "cpu/simd/epilogue.h"

namespace matmill::cpu {
namespace {

template <DType DTYPE>
using RealFor = std::conditional_t<DTYPE == DType::float64, WideF64, F32>;

// Reading or writing it leaves nothing to choose at run time.
template <DType DTYPE>
MATMILL_INLINE Block row_at(char* data, i64 first = 0) {
  return {data + bytes_of(DTYPE, first), 0, bytes_of(DTYPE), DTYPE};
}

template <DType DTYPE>
void add_up(i64 columns, const Term* terms, const Term* end, const Block& out) {
  using Real = RealFor<DTYPE>;
  constexpr int VECTORS = 64;
  for (i64 first = 0; first < columns; first += VECTORS * LANES) {
    const int count = std::min<i64>(columns - first, VECTORS * LANES), whole = count / LANES;
    Real totals[VECTORS] = {};
    for (const Term* term = terms; term != end; ++term) {
      const Real weight = read<Real>(term->weight, 0, 0, 1);
      const Block row = row_at<DTYPE>(term->row, first);
      for (int i = 0; i < whole; ++i) totals[i] = totals[i] + weight * read<Real>(row, 0, i * LANES, LANES);
      if (count % LANES) totals[whole] = totals[whole] + weight * read<Real>(row, 0, whole * LANES, count % LANES);
    }
    const Block to = {out.data + first * out.column, 0, out.column, out.dtype};
    for (int j = 0; j < count; j += LANES) write(to, 0, j, count - j, totals[j / LANES]);
  }
}

template <DType DTYPE>
void row_through_gate(int columns, char* changes, char* h, char* slopes, Block weight, Block out, char* dot) {
  using Real = RealFor<DTYPE>;
  const Real factor = read<Real>(weight, 0, 0, 1);
  WideF64 products = {};
  for (int j = 0; j < columns; j += LANES) {
    const int count = columns - j;  // zeros fill the last vector
    const Real change = read<Real>(row_at<DTYPE>(changes), 0, j, count),
               hidden = read<Real>(row_at<DTYPE>(h), 0, j, count);
    if constexpr (std::is_same_v<Real, F32>) {
      products = products + widen(change * hidden);
    } else {
      products = products + change * hidden;
    }
    for (int side = 0; side < 2; ++side) {
      const Real slope = read<Real>(row_at<DTYPE>(slopes, side * columns), 0, j, count);
      write({out.data, out.row, out.column, DTYPE}, side, j, count, slope * (change * factor));
    }
    write(row_at<DTYPE>(changes), 0, j, count, hidden * factor);
  }
  store(dot, LaneOf<Real>(sum_of_lanes(products.low + products.high)));
}

template <DType DTYPE>
constexpr RowKernels ROW_KERNELS = {add_up<DTYPE>, row_through_gate<DTYPE>};

}  // namespace
}  // namespace matmill::cpu
