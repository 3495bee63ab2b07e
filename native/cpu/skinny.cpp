// A few rows against a large b. Memory sets the pace, so b is read once, where it lies, in long runs.
#include "cpu/paths.h"

namespace matmill::cpu {
namespace {

constexpr int ALONG_BYTES = 16 << 10;  // of a row of a, as words, in one slice
constexpr int ACC_BYTES = 32 << 10;    // of all the rows of a task
constexpr int COLUMN_MULTIPLE = 64;    // whole vectors and whole cache lines, in every type
constexpr int SWEEP_K = 8;             // rows of b that are read side by side: no more than the L1 cache has ways
constexpr int SWEEP_SECTION_K = 128 * SWEEP_K;  // each sweep is an addition to the accumulators

// The columns of a task, over one slice of K.
struct Part {
  const Product& product;
  i64 column, k;
  int columns, depth;

  Slice b() const { return columns_of_b(product, column, k, columns, depth); }
  BlockScales scales() const { return block_scales(product, 0, column, k); }
};

// The relative error that a may be given: half of what is promised of a packed product with its type. Whoever asks for
// a wider result gets float32 arithmetic.
float tolerance_of(const Job& job) {
  const DType dtype = job.matrices[A].dtype;
  if (job.matrices[OUT].dtype != dtype) return 0;
  return dtype == DType::bfloat16 ? 0x1p-9f : dtype == DType::float16 ? 0x1p-11f : 0;
}

// A task owns a range of columns. `multiply(a, part, acc, add, spare)` does one slice of K for it.
// With `by_block`, a slice is one block, whose scales are applied here. A section has whole slices.
template <class Multiply>
void for_each_slice(const Job& job, int slice_k, i64 section_k, bool by_block, i64 spare_bytes,
                    const Multiply& multiply) {
  const MicroKernel& micro = job.in_place().micro;
  const int word = micro.word_bytes;
  const bool carries = job.carries(section_k);
  i64 parts = ceil_div(job.m * job.n * word, ACC_BYTES);
  if (job.batches() < 4 * job.team.workers) parts = round_up(parts, job.team.workers);
  const i64 width = round_up(ceil_div(job.n, parts), COLUMN_MULTIPLE);
  parts = ceil_div(job.n, width);
  const i64 a_pitch = pitch_for(micro.words(std::min<i64>(job.k, slice_k)) * word), acc_pitch = pitch_for(width * word);
  const i64 side_bytes = 3 * job.m * acc_pitch, own_bytes = job.m * a_pitch + job.sides() * side_bytes;
  run_tasks(job.batches() * parts, job.team, own_bytes + spare_bytes, [&](i64 task, char* scratch) {
    const Product product = job.product(task / parts);
    const i64 column = task % parts * width;
    const int columns = std::min(width, job.n - column);
    const Rows<char> a = {scratch, a_pitch};
    const Accumulators sums = {a.from(job.m).data, acc_pitch};
    for (int number = 0; number < job.sides(); ++number) {
      const Product side = product.side(number);
      const Accumulators acc = {sums.data + number * side_bytes, acc_pitch}, totals = acc.from(job.m);
      const Accumulators slice_acc = by_block ? totals.from(job.m) : acc;
      for (i64 k = 0; k < job.k; k += slice_k) {
        const int depth = std::min<i64>(slice_k, job.k - k);
        const Slice source = rows_of_a(side, 0, k, job.m, depth);
        const bool in_place = job.m == 1 && job.a_is_words(micro) && depth % micro.lanes == 0;
        if (!in_place) job.packer(A, micro.packed).pack_rows(source, a);
        const Part part = {side, column, k, columns, depth};
        multiply(in_place ? Words{source.data, 0} : a, part, slice_acc, k > 0 && !by_block, scratch + own_bytes);
        if (by_block)
          job.kernels().sums[micro.accumulator].add_block(job.m, columns, slice_acc, part.scales(), acc, k > 0);
        if (carries && (k + depth == job.k || (k + depth) % section_k == 0))
          job.sums().carry(job.m, columns, acc, totals, k >= section_k);
      }
    }
    job.finish()(product, 0, column, job.m, columns, carries ? sums.from(job.m) : sums, side_bytes);
  });
}

}  // namespace

void multiply_along(const Job& job) {
  const InPlaceKernels& kernels = job.in_place();
  const MicroKernel& micro = kernels.micro;
  const auto dots = [&](Words a, const Part& part, Accumulators acc, bool add, char*) {
    if (job.has_block_scales()) return kernels.multiply_along_blocks(job.m, a, part.b(), part.scales(), acc, add);
    kernels.multiply_along(job.m, a, part.b(), acc, add);
  };
  for_each_slice(job, ALONG_BYTES / micro.word_bytes * micro.per_word, SECTION_K, false, 0, dots);
}

void multiply_packed(const Job& job) {
  const i64 pitch = pitch_for(round_up(std::min<i64>(job.k, CODES_SLICE_K), CODES_STEP_K) * sizeof(float));
  const auto dots = [&](Words a, const Part& part, Accumulators acc, bool add, char* spare) {
    const PackedSlice b = packed_columns_of_b(part.product, part.column, part.k, part.columns, part.depth);
    job.in_place().multiply_codes(job.m, a, b, tolerance_of(job), acc, add, {spare, pitch});
  };
  for_each_slice(job, CODES_SLICE_K, SECTION_K, false, 3 * job.m * pitch, dots);
}

void multiply_across(const Job& job) {
  const InPlaceKernels& kernels = job.in_place();
  const MicroKernel& micro = kernels.micro;
  const int word = micro.word_bytes, m = job.m;
  const i64 panel_bytes = SWEEP_K * micro.tile_n * word;
  const auto sweep = [&](Words a, const Part& part, Accumulators acc, bool add, char* panel) {
    const Slice b = part.b();
    const int whole = b.count / micro.lanes * micro.lanes;
    for (int k = 0; k < b.depth; k += SWEEP_K, add = true, a.data += SWEEP_K / micro.per_word * word) {
      const int depth = std::min(SWEEP_K, b.depth - k);
      const Slice run = {b.data + k * b.k_stride, b.stride, b.k_stride, whole, depth};
      for (int i = 0; i < m; i += micro.tile_m)
        kernels.multiply_across(std::min(micro.tile_m, m - i), a.from(i), run, acc.from(i), add);
      if (whole == b.count) continue;
      // A vector would reach past the last columns, so those are packed.
      job.packer(B, micro.packed)
          .pack_panels({run.data + whole * b.stride, b.stride, b.k_stride, b.count - whole, depth}, panel);
      for (int i = 0; i < m; i += micro.tile_m)
        micro.multiply_panels(std::min(micro.tile_m, m - i), b.count - whole, micro.words(depth), a.from(i), panel,
                              {acc.from(i).data + whole * word, acc.pitch}, add, {});
    }
  };
  if (job.has_block_scales()) return for_each_slice(job, SCALE_BLOCK, SECTION_K, true, panel_bytes, sweep);
  for_each_slice(job, SWEEP_SECTION_K, SWEEP_SECTION_K, false, panel_bytes, sweep);
}

}  // namespace matmill::cpu
