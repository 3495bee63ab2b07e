// Small matrices, however many. There is no blocking, and an operand is packed only if the kernels cannot read it.
#include "cpu/paths.h"

namespace matmill::cpu {

void multiply_small(const Job& job) {
  const InPlaceKernels& kernels = job.in_place();
  const MicroKernel& micro = kernels.micro;
  const Packer &a_packer = job.packer(A, micro.packed), &b_packer = job.packer(B, micro.packed);
  Finish* const finish = job.finish();
  const int m = job.m, n = job.n, k = job.k, word = micro.word_bytes, words = micro.words(k), sides = job.sides();
  const bool a_in_place = job.a_is_words(micro);
  const Matrix& all_b = job.matrices[B];
  // With more than one strip, a narrow b is better converted once.
  const bool b_in_place =
      all_b.column == 1 && n % micro.lanes == 0 && k > 0 && (m <= micro.tile_m || bytes_of(all_b.dtype) == word);
  const i64 a_pitch = pitch_for(words * word), acc_pitch = round_up(n * word, CACHE_LINE);
  const i64 panel_bytes = round_up(n, micro.tile_n) * words * word;
  const i64 per_task = job.team.workers == 1 ? job.batches() : ceil_div(job.batches(), 4 * job.team.workers);

  const auto multiply = [&](const Product& side, Rows<char> packed_a, char* panels, Accumulators acc) {
    const Slice a = rows_of_a(side, 0, 0, m, k), b = columns_of_b(side, 0, 0, n, k);
    if (!a_in_place) a_packer.pack_rows(a, packed_a);
    if (!b_in_place) b_packer.pack_panels(b, panels);
    const Words rows = a_in_place ? Words{a.data, a.stride} : packed_a;
    for (int i = 0; i < m; i += micro.tile_m) {
      const int height = std::min(micro.tile_m, m - i);
      if (b_in_place) {
        kernels.multiply_across(height, rows.from(i), b, acc.from(i), false);
      } else {
        micro.multiply_panels(height, n, words, rows.from(i), panels, acc.from(i), false, {});
      }
    }
  };
  const auto task = [&](i64 number, char* scratch) {
    const Rows<char> packed_a = {scratch, a_pitch};
    const Accumulators acc = {packed_a.from(m).data, acc_pitch};
    char* const panels = acc.from(sides * m).data;
    Product product = job;
    for (i64 index = number * per_task, end = std::min(index + per_task, job.batches()); index < end; ++index) {
      job.select(index, product);
      multiply(product, packed_a, panels, acc);
      if (sides > 1) multiply(product.side(1), packed_a, panels, acc.from(m));
      finish(product, 0, 0, m, n, acc, m * acc_pitch);
    }
  };
  run_tasks(ceil_div(job.batches(), per_task), job.team, m * (a_pitch + sides * acc_pitch) + panel_bytes, task);
}

}  // namespace matmill::cpu
