// Small matrices, however many. There is no blocking, and an operand is packed only if the kernels cannot read it.
//
// Where the rows of each a and of each result follow those of the one before, a run of products is one tall matrix to
// the packer of a and to the epilogue.
#include "cpu/paths.h"

namespace matmill::cpu {
namespace {

constexpr int RUN_BYTES = 16 << 10;  // of scratch memory, which stays in the L1 cache

// Prefetches the matrices of a dense batch, each in equal parts.
class Prefetcher {
 public:
  Prefetcher(const Job& job, Operand operand, i64 elements, i64 parts)
      : operand(operand),
        bytes(job.matrices[operand].batch[1] == elements ? bytes_of(job.matrices[operand].dtype, elements) : 0),
        each(round_up(ceil_div(bytes, parts), CACHE_LINE)) {}

  void fetch(const Product& first, i64 later, int part) const {
    const char* const data = first.matrices[operand].data + later * bytes + part * each;
    for (i64 at = 0; at < each; at += CACHE_LINE) __builtin_prefetch(data + at, 0, 2);
  }

 private:
  const Operand operand;
  const i64 bytes, each;
};

struct Layout {
  bool a_in_place, b_in_place;
  bool sums_in_out, rounds;  // two shorter ways to a result that is just the sums
  i64 run;                   // the most products in one
  i64 a_pitch, acc_pitch, panel_bytes, side_bytes, acc_offset, panels_offset, scratch_bytes;
};

Layout layout_of(const Job& job, const MicroKernel& micro) {
  const Matrix &a = job.matrices[A], &b = job.matrices[B], &out = job.matrices[OUT];
  const i64 word = micro.word_bytes, row_bytes = micro.words(job.k) * word;
  const bool stays_in_rows = !micro.is_matrix_unit || job.m % micro.tile_m == 0;
  Layout x;
  x.a_in_place = job.a_is_words(micro) && job.k % micro.k_group == 0 && stays_in_rows;
  // With more than one strip, a narrow b is better converted once.
  x.b_in_place = &micro == &job.in_place().micro && b.column == 1 && job.n >= micro.lanes && job.k > 0 &&
                 (job.m <= micro.tile_m || bytes_of(b.dtype) == word);
  x.sums_in_out = job.only_writes(micro.accumulator) && (x.b_in_place || job.n % micro.lanes == 0) && stays_in_rows;
  x.rounds = micro.round_sums && job.only_writes(DType::bfloat16);
  x.a_pitch = pitch_for(row_bytes);
  x.acc_pitch = round_up(job.n * word, CACHE_LINE);
  x.panel_bytes = x.b_in_place ? 0 : round_up(job.n, micro.tile_n) * row_bytes;
  const bool is_tall = a.batch[1] == job.m * a.row && out.batch[1] == job.m * out.row && job.only_reads_factors();
  x.run =
      is_tall ? std::clamp<i64>(RUN_BYTES / (job.m * (x.a_pitch + x.acc_pitch) + x.panel_bytes), 1, job.batch[1]) : 1;
  const i64 rows = x.run * job.m + (stays_in_rows ? 0 : micro.tile_m);
  x.side_bytes = rows * x.acc_pitch;
  x.acc_offset = rows * x.a_pitch;
  x.panels_offset = x.acc_offset + job.sides() * x.side_bytes;
  x.scratch_bytes = x.panels_offset + x.run * x.panel_bytes;
  return x;
}

}  // namespace

// The vector kernels widen what an extension multiplies as it is stored. That gains only in the smallest matrices.
const MicroKernel& small_micro(const Job& job) {
  constexpr int FEWEST_ROWS = 8, FEWEST_TERMS = 1024;
  const MicroKernel &own = job.micro(), &widening = job.in_place().micro;
  const bool gains = own.per_word > widening.per_word && job.m >= FEWEST_ROWS && job.m * job.n * job.k > FEWEST_TERMS;
  return gains ? own : widening;
}

void multiply_small(const Job& job) {
  const MicroKernel& micro = small_micro(job);
  const Layout x = layout_of(job, micro);
  const Packer &a_packer = job.packer(A, micro.packed), &b_packer = job.packer(B, micro.packed);
  const auto multiply_across = job.in_place().multiply_across;
  Finish* const finish = job.finish();
  const int m = job.m, n = job.n, k = job.k, words = micro.words(k), strips = ceil_div(m, micro.tile_m);
  const i64 next_b = bytes_of(job.matrices[B].dtype, job.matrices[B].batch[1]);
  const bool prefetches = job.batch[1] > x.run && gains_by_prefetching_batches();
  const Prefetcher prefetchers[] = {{job, B, k * n, strips}, {job, A, m * k, strips}, {job, OUT, m * n, strips}};

  const auto multiply_run = [&](const Product& first, int count, char* scratch, Accumulators acc) {
    const Slice a = rows_of_a(first, 0, 0, count * m, k);
    Slice b = columns_of_b(first, 0, 0, n, k);
    char* panels = scratch + x.panels_offset;
    if (!x.a_in_place) a_packer.pack_rows(a, {scratch, x.a_pitch});
    for (int one = 0; !x.b_in_place && one < count; ++one, b.data += next_b)
      b_packer.pack_panels(b, panels + one * x.panel_bytes);
    Words rows = x.a_in_place ? Words{a.data, a.stride} : Words{scratch, x.a_pitch};
    for (int one = 0; one < count; ++one, b.data += next_b, panels += x.panel_bytes) {
      for (int strip = 0; strip < strips; ++strip) {
        const int height = std::min(micro.tile_m, m - strip * micro.tile_m);
        if (prefetches)
          for (const Prefetcher& each : prefetchers) each.fetch(first, x.run + one, strip);
        if (x.b_in_place) {
          multiply_across(height, rows, b, acc, false);
        } else {
          micro.multiply_panels(height, n, words, rows, panels, acc, false, {});
        }
        rows = rows.from(height), acc = acc.from(height);
      }
    }
  };
  share_items(job.batches(), 1, job.team, x.scratch_bytes, [&](Range range, char* scratch) {
    const Accumulators acc = {scratch + x.acc_offset, x.acc_pitch};
    Product first = job;
    if (micro.begin) micro.begin();
    for (i64 index = range.begin, count = 1; index < range.end; index += count) {
      if (x.run > 1) count = std::min({x.run, range.end - index, job.batch[1] - index % job.batch[1]});
      job.select(index, first);
      const Rows<char> out = rows_of_out(first, 0, 0);
      multiply_run(first, count, scratch, x.sums_in_out ? out : acc);
      if (job.sides() > 1) multiply_run(first.side(1), count, scratch, {acc.data + x.side_bytes, acc.pitch});
      if (x.rounds) {
        micro.round_sums(count * m, n, acc, out);
      } else if (!x.sums_in_out) {
        finish(first, 0, 0, count * m, n, acc, x.side_bytes);
      }
    }
    if (micro.end) micro.end();
  });
}

}  // namespace matmill::cpu
