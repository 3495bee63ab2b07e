// The main path: the five loops of BLIS around the micro-kernel.
//
//   a task         a block of the result, whose accumulators stay in its thread's scratch memory for all of K
//    along K       a slice of a is packed, for the L3 cache. In a gated product, both sides take it in turn.
//     along N      panels of b are packed, for the L2 cache
//      along M     a strip of rows, for the L1 cache
//       along N    a register tile, in the micro-kernel
//
// Tasks share nothing, so no thread waits for another. Only the depth of a slice decides the order of a sum, and that
// is fixed for an instruction set and a type: a row of the result has the same bits whatever is computed beside it.
// On a matrix unit not even that depth does, so there it may follow the shape.
//
// Of a symmetric product, only the strips and the register tiles that reach the lower triangle are multiplied.
//
// With block scales, the panels of a slice are packed block by block, and a strip takes one block after another.
#include <numeric>

#include "cpu/paths.h"

namespace matmill::cpu {
namespace {

// A matrix unit that has so few columns waits for memory alone. It reads a where it lies, in runs of this length.
constexpr int STREAMING_COLUMNS = 64, STREAMING_BYTES = 8 << 10;

// Beside a matrix unit, a thread keeps a packed b of this size. Its tasks can then be small, so none waits long for a
// slow one.
constexpr int KEPT_BYTES = 1 << 20, ROWS_BESIDE_KEPT = 64;

// Where the rows of a are not contiguous, whole strips that have a multiple of this many rows are packed together.
constexpr int TRANSPOSED_ROWS = 16;

struct Blocking {
  i64 block_m, block_n, blocks_m, blocks_n;
  int slice_k, panels_n, transposed_rows;
  bool keeps_a, keeps_acc;  // whether they are used again after their strip
  bool shares_a;            // between two sides, which otherwise share b
  bool carries;
  bool streams, reads_a_in_place;
  bool keeps_b;              // for all of K, from one task of a thread to the next
  bool sums_in_out, rounds;  // two shorter ways to a result that is just the sums
  bool turns;  // the sums of a strip are transposed before the epilogue, as the result has contiguous columns
  i64 b_pitch, a_pitch, acc_pitch, side_bytes, a_offset, acc_offset, totals_offset, block_offset, turned_offset,
      scratch_bytes;
};

Blocking blocking_of(const Job& job) {
  const MicroKernel& micro = job.micro();
  const int word = micro.word_bytes;
  Blocking x;
  x.shares_a = job.sides() > 1 && !job.matrices[A].batch[0];
  const int columns_each = x.shares_a ? 2 : 1;  // of b, for a column of the result
  i64 parts_m = ceil_div(job.m, round_up(micro.block_rows, micro.tile_m)),
      parts_n = ceil_div(job.sides() * job.n * word, micro.block_row_bytes);
  // A matrix unit that decodes its weight is faster with two tasks for each thread: by a quarter or more at 128 rows.
  const int fewest_each = micro.is_matrix_unit && is_packed(job.matrices) && job.team.workers > 1 ? 2 : 1;
  for (;;) {  // split the longer side, until the threads have even shares or many tasks each
    x.block_m = round_up(ceil_div(job.m, parts_m), micro.tile_m);
    x.block_n = round_up(ceil_div(job.n, parts_n), micro.tile_n);
    const i64 tasks = job.batches() * parts_m * parts_n;
    const bool is_even = tasks % job.team.workers == 0 && tasks >= fewest_each * job.team.workers &&
                         (!job.symmetric || job.team.workers == 1);
    if (is_even || tasks >= (job.symmetric ? 8 : 6) * job.team.workers) break;
    ++(x.block_m > columns_each * x.block_n || x.block_n == micro.tile_n ? parts_m : parts_n);
  }
  x.blocks_n = ceil_div(job.n, x.block_n);
  x.streams =
      micro.is_matrix_unit && x.block_n <= STREAMING_COLUMNS && job.a_is_words(micro) && !is_packed(job.matrices);
  x.slice_k = (x.streams ? STREAMING_BYTES : micro.depth_bytes) / word * micro.per_word;
  const i64 depth_bytes = micro.words(std::clamp<i64>(job.k, 1, x.slice_k)) * word;
  x.panels_n = std::min(x.block_n, micro.panel_bytes / depth_bytes / micro.tile_n * micro.tile_n);
  const i64 panel_bytes = x.panels_n * depth_bytes, slices = ceil_div(job.k, x.slice_k);
  x.keeps_b = micro.is_matrix_unit && job.team.workers > 1 && !job.team.seat && job.batches() == 1 &&
              job.n <= x.panels_n && !x.shares_a && !job.symmetric && !is_packed(job.matrices) &&
              slices * panel_bytes <= KEPT_BYTES;
  if (x.keeps_b) x.block_m = std::min<i64>(x.block_m, ROWS_BESIDE_KEPT);
  x.blocks_m = ceil_div(job.m, x.block_m);
  x.b_pitch = x.keeps_b ? panel_bytes : 0;
  x.transposed_rows = std::lcm(micro.tile_m, TRANSPOSED_ROWS);
  x.keeps_a = x.block_n > x.panels_n || x.shares_a;
  x.keeps_acc = job.k > x.slice_k || job.sides() > 1;
  x.carries = job.carries(SECTION_K);
  x.reads_a_in_place = job.a_is_words(micro) && (micro.is_matrix_unit ? x.streams : !x.keeps_a);
  x.turns = micro.transpose_sums && job.matrices[OUT].row == 1 && job.matrices[OUT].column != 1 && !job.weave;
  x.sums_in_out =
      !x.keeps_acc && !micro.is_matrix_unit && job.only_writes(micro.accumulator) && job.n % micro.lanes == 0;
  x.rounds = micro.round_sums && job.only_writes(DType::bfloat16);
  x.a_pitch = pitch_for(depth_bytes);
  x.acc_pitch = micro.is_matrix_unit ? pitch_for(x.panels_n * word) : round_up(x.panels_n * word, CACHE_LINE);
  const bool has_factors = job.packer(B, micro.packed).multiply_factored;
  x.a_offset =
      round_up(std::max(panel_bytes, slices * x.b_pitch) + (has_factors ? factor_bytes(panel_bytes) : 0), CACHE_LINE);
  x.acc_offset = x.a_offset + (x.keeps_a ? x.block_m : x.transposed_rows) * x.a_pitch;
  x.side_bytes = (x.keeps_acc ? ceil_div(x.block_n, x.panels_n) * x.block_m : micro.tile_m) * x.acc_pitch;
  const i64 acc_bytes = job.sides() * x.side_bytes;
  x.totals_offset = x.acc_offset + acc_bytes;
  x.block_offset = x.totals_offset + (x.carries ? acc_bytes : 0);
  x.turned_offset = x.block_offset + (job.has_block_scales() ? micro.tile_m * x.acc_pitch : 0);
  x.scratch_bytes = x.turned_offset + (x.turns ? job.sides() * x.panels_n * micro.tile_m * word : 0);
  return x;
}

// multiply_panels() with block scales. Each row of `panels` holds those of one block.
void multiply_scaled(const Job& job, int rows, int columns, int words, Words a, Words panels, BlockScales scales,
                     Accumulators block_acc, Accumulators acc, bool add, Ahead ahead) {
  const MicroKernel& micro = job.micro();
  const SumKernels& sums = job.kernels().sums[micro.accumulator];
  const int block_words = SCALE_BLOCK / micro.per_word, block_bytes = block_words * micro.word_bytes;
  for (; words > 0; words -= block_words, add = true) {
    micro.multiply_panels(rows, columns, std::min(words, block_words), a, panels.data, block_acc, false, ahead);
    sums.add_block(rows, columns, block_acc, scales, acc, add);
    a.data += block_bytes;
    ahead.rows.data += block_bytes / CACHE_LINE * ahead.step;
    panels = panels.from(1);
    for (Scales* each : {&scales.a, &scales.b}) each->data += each->block_stride;
  }
}

// Finishes a strip as part of the transposed product, whose rows of the result are contiguous.
void finish_turned(const Job& job, const Blocking& x, Product product, i64 row, i64 column, int rows, int columns,
                   Accumulators sums, char* scratch) {
  const MicroKernel& micro = job.micro();
  const Accumulators turned = {scratch + x.turned_offset, micro.tile_m * micro.word_bytes};
  for (int side = 0; side < job.sides(); ++side, sums.data += x.side_bytes)
    micro.transpose_sums(rows, columns, sums, turned.from(side * x.panels_n));
  product.swap_operands();
  job.finish()(product, column, row, columns, rows, turned, x.panels_n * turned.pitch);
}

// One slice of K for one side of a task's block. The last of them all finishes each strip while it is in the cache.
void multiply_slice(const Job& job, const Blocking& x, const Product& whole, int side, i64 row, i64 column, i64 k,
                    bool has_kept_b, char* scratch) {
  const MicroKernel& micro = job.micro();
  const Packer &a_packer = job.packer(A, micro.packed), &b_packer = job.packer(B, micro.packed);
  const Product product = whole.side(side);
  MultiplyPanels* const multiply = b_packer.multiply_factored ? b_packer.multiply_factored : micro.multiply_panels;
  Finish* const finish = job.finish();
  const int rows = std::min(x.block_m, job.m - row), columns = std::min(x.block_n, job.n - column);
  const bool contiguous = product.matrices[A].column == 1;
  const int rows_per_pack = contiguous ? micro.tile_m : x.transposed_rows;
  const int source_step = CACHE_LINE / micro.word_bytes * micro.per_word * bytes_of(product.matrices[A].dtype);
  char* const panels = scratch + k / x.slice_k * x.b_pitch;
  const Rows<char> packed_a = {scratch + x.a_offset, x.a_pitch};
  const auto acc_at = [&](i64 offset) { return Accumulators{scratch + offset, x.acc_pitch}; };
  const Accumulators all_acc = acc_at(x.acc_offset + side * x.side_bytes);
  const Accumulators all_totals = acc_at(x.totals_offset + side * x.side_bytes);
  const bool scaled = job.has_block_scales();
  const int run = scaled ? SCALE_BLOCK : x.slice_k;  // the depth of a panel
  const int depth = std::min<i64>(x.slice_k, job.k - k), words = micro.words(depth);
  const bool last = k + depth == job.k, carries = x.carries && (last || (k + depth) % SECTION_K == 0);
  const bool finishes = last && side == job.sides() - 1;
  const Accumulators sums = acc_at(carries ? x.totals_offset : x.acc_offset);

  for (int j = 0; j < columns; j += x.panels_n) {
    const i64 diagonal = column + j - row;  // the first of the block's rows that these columns need, if it is symmetric
    if (job.symmetric && diagonal >= rows) break;
    const int first = job.symmetric ? std::max<i64>(diagonal, 0) / rows_per_pack * rows_per_pack : 0;
    const int width = std::min(x.panels_n, columns - j);
    const i64 run_pitch = round_up(width, micro.tile_n) * (run / micro.per_word) * micro.word_bytes;
    const bool has_a = j > 0 || (side > 0 && x.shares_a),
               has_b = has_kept_b || (side > 0 && !x.shares_a && width == columns);
    if (is_packed(product.matrices)) {
      b_packer.decode_panels(packed_columns_of_b(product, column + j, k, width, depth), panels);
    } else if (!has_b) {
      for (int done = 0; done < depth; done += run)
        b_packer.pack_panels(columns_of_b(product, column + j, k + done, width, std::min(run, depth - done)),
                             panels + done / run * run_pitch);
    }
    for (int i = first; i < rows; i += micro.tile_m) {
      const int height = std::min(micro.tile_m, rows - i);
      const int used =
          job.symmetric ? std::min<i64>(round_up(std::max<i64>(i + height - diagonal, 1), micro.tile_n), width) : width;
      const Rows<char> strip = packed_a.from(x.keeps_a ? i : i % rows_per_pack);
      const Slice source = rows_of_a(product, row + i, k, std::min(rows_per_pack, rows - i), depth);
      const Words source_rows = {source.data, source.stride};
      const bool is_whole = depth % micro.k_group == 0 && (height == micro.tile_m || !micro.is_matrix_unit);
      const bool in_place = x.reads_a_in_place && is_whole;
      const Words a = in_place ? source_rows : strip;
      if (!has_a && !in_place && i % rows_per_pack == 0) a_packer.pack_rows(source, strip);
      Ahead ahead = has_a ? Ahead{strip.from(micro.tile_m), CACHE_LINE}
                          : Ahead{source_rows.from(micro.tile_m), contiguous ? source_step : 0};
      if (x.streams) {
        ahead = {{}, 0, in_place};
      } else if (micro.is_matrix_unit && i + height == rows && j + width == columns) {  // on to the next slice or task
        const Slice next = last ? rows_of_a(whole, row + rows, 0, 0, 0) : rows_of_a(product, row, k + depth, 0, 0);
        ahead = {{next.data, next.stride}, contiguous && (!last || x.keeps_b) ? source_step : 0};
      }
      const i64 acc_row = x.keeps_acc ? j / x.panels_n * x.block_m + i : 0;
      const Accumulators acc = x.sums_in_out ? rows_of_out(whole, row + i, column + j) : all_acc.from(acc_row);
      if (scaled) {
        multiply_scaled(job, height, width, words, a, {panels, run_pitch},
                        block_scales(product, row + i, column + j, k), acc_at(x.block_offset), acc, k > 0, ahead);
      } else {
        multiply(height, used, words, a, panels, acc, k > 0, ahead);
      }
      if (carries) job.sums().carry(height, used, acc, all_totals.from(acc_row), k >= SECTION_K);
      if (finishes && x.turns) {
        finish_turned(job, x, whole, row + i, column + j, height, used, sums.from(acc_row), scratch);
      } else if (finishes && x.rounds) {
        micro.round_sums(height, used, sums.from(acc_row), rows_of_out(whole, row + i, column + j));
      } else if (finishes && !x.sums_in_out) {
        finish(whole, row + i, column + j, height, used, sums.from(acc_row), x.side_bytes);
      }
    }
  }
}

}  // namespace

void multiply_blocked(const Job& job) {
  const MicroKernel& micro = job.micro();
  const Blocking x = blocking_of(job);
  const i64 blocks = x.blocks_m * x.blocks_n;
  const auto tasks = [&](Range range, char* scratch) {
    if (micro.begin) micro.begin();
    for (i64 task = range.begin; task < range.end; ++task) {
      const Product product = job.product(task / blocks);
      const i64 block = task % blocks, row = block % x.blocks_m * x.block_m, column = block / x.blocks_m * x.block_n;
      const bool has_kept_b = x.keeps_b && (task > range.begin || !range.is_first);
      for (i64 k = 0; k == 0 || k < job.k; k += x.slice_k)
        for (int side = 0; side < job.sides(); ++side)
          multiply_slice(job, x, product, side, row, column, k, has_kept_b, scratch);
    }
    if (micro.end) micro.end();
  };
  const i64 count = job.batches() * blocks;
  if (blocks == 1 || x.keeps_b) return share_items(count, 1, job.team, x.scratch_bytes, tasks);
  run_tasks(count, job.team, x.scratch_bytes, [&](i64 task, char* scratch) { tasks({task, task + 1, true}, scratch); });
}

}  // namespace matmill::cpu
