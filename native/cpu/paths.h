// The loop nests around the kernels. In each, the order of a sum depends on neither the threads nor the tasks.
#pragma once

#include "cpu/multiply.h"
#include "cpu/threads.h"

namespace matmill::cpu {

// The error of a sum grows with the additions that go into one accumulator. This much of K takes a few hundred at most.
constexpr i64 SECTION_K = 1 << 15;

// A batch of products, and the kernels for it.
struct Job : Product {
  i64 batch[2];
  const Isa* isa;
  Team team;
  bool symmetric;

  i64 batches() const { return batch[0] * batch[1]; }
  int sides() const { return gate && !weave ? 2 : 1; }  // that are multiplied one after the other
  const KernelTable& kernels() const { return *isa->kernels; }
  const MicroKernel& micro() const {
    const MicroKernel& own = kernels().micro[multiply_dtype(matrices[A].dtype, matrices[B].dtype)];
    return is_packed(matrices) && !packer(B, own.packed).decode_panels ? kernels().micro[DType::float32] : own;
  }
  const InPlaceKernels& in_place() const { return kernels().in_place[matrices[B].dtype]; }
  const Packer& packer(Operand operand, Word packed) const {
    return kernels().packers[matrices[operand].dtype][packed];
  }

  // Whether `micro` can read the rows of a where they lie, if they have whole groups of words.
  bool a_is_words(const MicroKernel& micro) const {
    return matrices[A].column == 1 && bytes_of(matrices[A].dtype, micro.per_word) == micro.word_bytes;
  }

  bool has_block_scales() const { return scales_blocks(matrices, A_SCALE) || scales_blocks(matrices, B_SCALE); }

  const SumKernels& sums() const { return kernels().sums[has_block_scales() ? DType::float32 : micro().accumulator]; }

  // Whether the accumulators are carried into totals after each `section` of K.
  bool carries(i64 section) const { return k > section && sums().carry; }

  Finish* finish() const {
    const DType real = epilogue_dtype(matrices);
    const Finishes& own = gate ? sums().gated : sums().plain;
    return real == DType::float32 ? own.float32 : real == DType::float64 ? own.float64 : own.int32;
  }

  // Whether a and b are all that it reads.
  bool only_reads_factors() const {
    return !gate && !matrices[C].present && !matrices[BIAS].present && !has_scales(matrices) && !is_packed(matrices);
  }

  // Whether the result is just the sums, in contiguous rows of `dtype`.
  bool only_writes(DType dtype) const {
    const Matrix& out = matrices[OUT];
    return only_reads_factors() && alpha == 1 && activation == Activation::none && out.dtype == dtype &&
           out.column == 1;
  }

  // Points a copy of this Product at one matrix of the batch.
  void select(i64 index, Product& one) const {
    const i64 outer = index < batch[1] ? 0 : index / batch[1], inner = index - outer * batch[1];
    for (int operand = 0; operand < OPERANDS; ++operand) {
      const Matrix& x = matrices[operand];
      if (x.present) one.matrices[operand].data = x.data + bytes_of(x.dtype, outer * x.batch[0] + inner * x.batch[1]);
    }
  }

  Product product(i64 index) const {
    Product one = *this;
    select(index, one);
    return one;
  }
};

inline Job job_of(const Problem& x, const Matrices& matrices, const Isa& isa, Team team) {
  return {{matrices, x.m, x.n, x.k, x.alpha, x.beta, x.activation, x.transposed, x.gate, 0},
          {x.batch[0], x.batch[1]},
          &isa,
          team,
          x.symmetric};
}

inline Slice rows_of_a(const Product& product, i64 row, i64 k, int count, int depth) {
  const Matrix& a = product.matrices[A];
  const i64 bytes = bytes_of(a.dtype);
  return {a.data + (row * a.row + k * a.column) * bytes, a.row * bytes, a.column * bytes, count, depth};
}

inline Slice columns_of_b(const Product& product, i64 column, i64 k, int count, int depth) {
  const Matrix& b = product.matrices[B];
  const i64 bytes = bytes_of(b.dtype);
  return {b.data + (k * b.row + column * b.column) * bytes, b.column * bytes, b.row * bytes, count, depth};
}

inline Rows<char> rows_of_out(const Product& product, i64 row, i64 column) {
  const Matrix& out = product.matrices[OUT];
  const i64 bytes = bytes_of(out.dtype);
  return {out.data + (row * out.row + column * out.column) * bytes, out.row * bytes};
}

inline PackedSlice packed_columns_of_b(const Product& product, i64 column, i64 k, int count, int depth) {
  constexpr int WHOLE_SHIFT = 30;
  const Matrix &b = product.matrices[B], &scales = product.matrices[SCALES], &global = product.matrices[GLOBAL_SCALE];
  const bool whole = scales.group_size[0] == WHOLE_AXIS;  // or else a power of two
  const int shift = whole ? WHOLE_SHIFT : __builtin_ctz(scales.group_size[0]), groups = ((depth - 1) >> shift) + 1;
  const auto of_groups = [&](const Matrix& x) -> Slice {
    if (!x.present) return {};
    const i64 bytes = bytes_of(x.dtype), group = whole ? 0 : k >> shift;
    return {x.data + (group * x.row + column * x.column) * bytes, x.column * bytes, x.row * bytes, count, groups};
  };
  return {{b.data + bytes_of(b.dtype, column * b.column + k), bytes_of(b.dtype, b.column), 0, count, depth},
          of_groups(scales),
          of_groups(product.matrices[ZEROS]),
          {global.present ? global.data : nullptr, bytes_of(DType::float32, global.column), 0, column, 0},
          scales.dtype,
          shift};
}

inline BlockScales block_scales(const Product& product, i64 row, i64 column, i64 k) {
  return {scales_of(product, A_SCALE, true, row, k), scales_of(product, B_SCALE, true, column, k)};
}

// The pitch for rows of `bytes`: an odd number of cache lines, so that they spread over the cache's sets.
constexpr i64 pitch_for(i64 bytes) { return (ceil_div(bytes, CACHE_LINE) | 1) * CACHE_LINE; }

// Makes the outer batch strides of a gated job lead to its second side, and gives it its slopes.
void describe_sides(Job& job);

// The same job with one b, if the columns of its two weights alternate.
std::optional<Job> woven(Job job);

// Zero, unless the result is contiguous.
i64 dense_bytes_of_result(const Problem& problem);

// Chooses one of the paths below, and runs it on the matrices of one launch.
void run(const Problem& problem, const Matrices& matrices, Team team, Forced forced);

// Any job.
void multiply_blocked(const Job& job);

// Copies the lower triangle of each result to the upper.
void mirror(const Job& job);

// A few rows, K > 0, and a b whose columns are contiguous (along) or whose rows are (across).
void multiply_along(const Job& job);
void multiply_across(const Job& job);

// A few rows, and a packed b.
void multiply_packed(const Job& job);

// Matrices that fit a cache whole, without block scales.
void multiply_small(const Job& job);
const MicroKernel& small_micro(const Job& job);

// Many matrices of a few elements. It takes only those for which a lane each is faster than a call of the kernels each.
bool is_tiny(const Job& job);
void multiply_tiny(const Job& job);

// Many results of a few elements, whose factors are both contiguous along K.
bool is_many_dots(const Job& job);
void multiply_many_dots(const Job& job);

}  // namespace matmill::cpu
