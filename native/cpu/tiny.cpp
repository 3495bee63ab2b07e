// Many products of a few elements each. A vector has one element of several products, so that no lane is idle.
//
// To the packers and the epilogue, the batch is the columns of a matrix. Sums that are long and contiguous fill vectors
// by themselves, so they are not packed, and share only the epilogue.
#include "cpu/paths.h"

namespace matmill::cpu {
namespace {

constexpr int FEW_RESULTS = 16;  // in a product that gains here even if its sums are long

// The rows of a, or the columns of b. An axis of one element has the stride that makes the matrix dense.
struct Lines {
  i64 count, depth, stride, k_stride;

  Lines(i64 count, i64 depth, i64 stride, i64 k_stride)
      : count(count), depth(depth), stride(count > 1 ? stride : depth), k_stride(depth > 1 ? k_stride : 1) {}

  // Whether they are one run of memory, in which each element becomes a word.
  bool are_one_run(const MicroKernel& micro) const {
    return micro.per_word == 1 && ((stride == depth && k_stride == 1) || (stride == 1 && k_stride == count));
  }
};

Lines lines_of(const Job& job, Operand operand) {
  const Matrix& x = job.matrices[operand];
  return operand == A ? Lines(job.m, job.k, x.row, x.column) : Lines(job.n, job.k, x.column, x.row);
}

// Turns one operand of several products into a packed Stack.
class Stacker {
 public:
  Stacker(const Job& job, Operand operand)
      : micro(job.in_place().micro),
        pack(job.packer(operand, micro.packed).pack_panels),
        x(lines_of(job, operand)),
        bytes(bytes_of(job.matrices[operand].dtype)),
        batch(job.matrices[operand].batch[1]),
        step(micro.tile_n * micro.word_bytes) {}

  i64 bytes_of_product() const { return x.count * micro.words(x.depth) * micro.word_bytes; }

  Stack stack(const char* data, int count, char* to) const {
    if (x.are_one_run(micro)) {
      const int size = x.count * x.depth;
      pack({data, batch * bytes, size > 1 ? bytes : 0, count, size}, to);
      return {to, x.stride * step, x.k_stride * step, size * step};
    }
    const i64 panel_bytes = micro.words(x.depth) * step, pitch = ceil_div(count, micro.tile_n) * panel_bytes;
    for (int i = 0; i < x.count; ++i)
      pack({data + i * x.stride * bytes, batch * bytes, x.k_stride * bytes, count, int(x.depth)}, to + i * pitch);
    return {to, pitch, step, panel_bytes};
  }

 private:
  const MicroKernel& micro;
  void (*const pack)(const Slice&, char*);
  const Lines x;
  const i64 bytes, batch, step;
};

bool is_a_plain_batch(const Job& job) {
  constexpr int FEWEST_PRODUCTS = 32;
  return job.batch[1] >= FEWEST_PRODUCTS && job.k > 0 && !job.gate && !has_scales(job.matrices);
}

// Calls `multiply(a, b, count, scratch, acc)` for each run of `count` products, and writes their results.
// Each product has `own_bytes` of `scratch`, for whole panels of them.
template <class Multiply>
void for_each_run(const Job& job, i64 own_bytes, const Multiply& multiply) {
  constexpr int RUN_BYTES = 12 << 10;  // what the calls cost is shared by as many products as stay in the L1 cache
  const MicroKernel& micro = job.in_place().micro;
  Finish* const finish = job.finish();
  const i64 inner = job.batch[1], product_bytes = own_bytes + job.m * job.n * micro.word_bytes;
  const i64 run = round_up(std::min(RUN_BYTES / product_bytes + 1, inner), micro.tile_n);

  const auto within_one = [&](i64 outer, i64 index, i64 end, char* scratch) {
    const Product first = job.product(outer * inner);
    const Accumulators acc = {scratch + run * own_bytes, run * micro.word_bytes};
    Product lanes = first;  // one row of every result, as a column
    for (Operand x : {C, BIAS, OUT}) {
      lanes.matrices[x].row = first.matrices[x].column;
      lanes.matrices[x].column = first.matrices[x].batch[1];
    }
    const auto at = [&](Operand operand, i64 index, i64 row = 0) {
      const Matrix& x = first.matrices[operand];
      return x.data + bytes_of(x.dtype, index * x.batch[1] + row * x.row);
    };
    for (; index < end; index += run) {
      const int count = std::min(run, end - index);
      multiply(at(A, index), at(B, index), count, scratch, acc);
      for (int i = 0; i < job.m; ++i) {
        for (Operand x : {C, BIAS, OUT}) lanes.matrices[x].data = at(x, 0, i);
        finish(lanes, 0, index, job.n, count, acc.from(i * job.n), 0);
      }
    }
  };
  share_items(job.batches(), micro.tile_n, job.team, run * product_bytes, [&](Range range, char* scratch) {
    for (i64 outer = range.begin / inner; outer * inner < range.end; ++outer)
      within_one(outer, std::max<i64>(range.begin - outer * inner, 0), std::min(range.end - outer * inner, inner),
                 scratch);
  });
}

}  // namespace

bool is_tiny(const Job& job) {
  constexpr int MOST_RESULTS = 64, MOST_PACKED = 512, MOST_PANEL_BYTES = 64 << 10;
  constexpr int SHORT_K = 128, MOST_K = 512;               // each sum is one chain, whose error grows
  constexpr int MOST_GATHERED = 16;                        // elements of an operand that cannot be read in vectors
  constexpr int CALL_ELEMENTS = 112, RESULT_ELEMENTS = 3;  // packing so many costs as much as a call, and as a result
  const i64 m = job.m, n = job.n, k = job.k;
  if (!is_a_plain_batch(job) || m * n > MOST_RESULTS || k > MOST_K) return false;
  const MicroKernel& micro = job.in_place().micro;
  const auto packs_fast = [&](const Lines& x) {
    return x.count == 1 || x.k_stride == 1 || x.are_one_run(micro) || x.count * x.depth <= MOST_GATHERED;
  };
  if (!packs_fast(lines_of(job, A)) || !packs_fast(lines_of(job, B))) return false;
  // Where the rows of b are whole vectors, the other paths pack nothing, and lose only what their calls cost.
  if (job.matrices[B].column == 1 && n % micro.lanes == 0)
    return (m + n) * k + RESULT_ELEMENTS * m * n <= CALL_ELEMENTS;
  // They also fill vectors with a long side, and then the packing of a large operand is not repaid.
  if (std::max(m, n) >= micro.lanes && (m + n) * k > MOST_PACKED) return false;
  // Half a vector is enough for them, where a panel of products would be far too large for the L1 cache.
  if (job.matrices[B].column == 1 && 2 * n >= micro.lanes &&
      (m + n) * k * micro.tile_n * micro.word_bytes > MOST_PANEL_BYTES)
    return false;
  // Their register tiles gain with the number of times that each element is used.
  return m * n <= std::max(3, micro.lanes / 4) * (m + n) && (k <= SHORT_K || m * n <= FEW_RESULTS);
}

void multiply_tiny(const Job& job) {
  const InPlaceKernels& kernels = job.in_place();
  const Stacker a(job, A), b(job, B);
  const i64 own_bytes = a.bytes_of_product() + b.bytes_of_product(), words = kernels.micro.words(job.k);
  const auto multiply = [&](const char* x, const char* y, int count, char* scratch, Accumulators acc) {
    const i64 lanes = round_up(count, kernels.micro.tile_n);
    if (count < lanes) std::memset(scratch, 0, lanes * own_bytes);  // idle lanes must not be slowed by subnormals
    kernels.multiply_lanes(count, job.m, job.n, words, a.stack(x, count, scratch),
                           b.stack(y, count, scratch + lanes * a.bytes_of_product()), acc);
  };
  for_each_run(job, own_bytes, multiply);
}

bool is_many_dots(const Job& job) {
  constexpr int MOST_K = 4096;  // each sum is one chain, and a longer one pays for a call of the kernels of its own
  const Matrix &a = job.matrices[A], &b = job.matrices[B];
  return is_a_plain_batch(job) && a.dtype == b.dtype && a.column == 1 && b.row == 1 && job.k <= MOST_K &&
         job.m * job.n <= FEW_RESULTS;
}

void multiply_many_dots(const Job& job) {
  const Matrix &a = job.matrices[A], &b = job.matrices[B];
  const i64 bytes = bytes_of(a.dtype);
  for_each_run(job, 0, [&](const char* x, const char* y, int count, char*, Accumulators acc) {
    job.in_place().multiply_dots(count, job.m, job.n, job.k, {x, a.row * bytes, bytes, a.batch[1] * bytes},
                                 {y, b.column * bytes, bytes, b.batch[1] * bytes}, acc);
  });
}

}  // namespace matmill::cpu
