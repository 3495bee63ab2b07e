#include "cpu/loss_rows.h"

#include "cpu/rows.h"

namespace matmill::cpu {
namespace {

constexpr double LOGIT_WORK = 32;  // in multiply-adds
constexpr i64 PIECE = 4096;        // elements that are rescaled in one call of the kernel

}  // namespace

void reduce_logits(const Array& logits, const Array& targets, const Criterion& criterion, const Array& statistics,
                   const Array* factors, const Array* gradient, int threads, Forced forced) {
  const i64 rows = logits.shape[0], columns = logits.shape[1];
  const auto kernel = forced.chosen_isa().kernels->reduce_logits;
  const auto reduce = [&](i64 i) -> LossStatistics {
    const Block to = gradient ? Block{address(*gradient, i), 0, bytes_of(gradient->dtype), gradient->dtype} : Block{};
    const i64 target = read<i64>(address(targets, i));
    if (target == criterion.ignored) {
      if (gradient) std::memset(to.data, 0, columns * to.column);
      return {};
    }
    const float of_total = factors ? read<float>(address(*factors, 0, i)) : 1;
    const float of_picked = factors ? read<float>(address(*factors, 1, i)) : -1;
    return kernel({address(logits, i), columns, target - criterion.first, to, criterion.gain * of_total,
                   criterion.gain * of_picked},
                  criterion);
  };
  share_rows(rows, LOGIT_WORK * columns, threads, 0, [&](i64 i, char*) {
    const LossStatistics found = reduce(i);
    for (int number = 0; number < 3; ++number)
      std::memcpy(address(statistics, number, i), &found[number], sizeof(float));
  });
}

i64 count_targets(const Array& targets, i64 ignored, i64 classes) {
  i64 count = 0;
  for (i64 i = 0; i < targets.shape[0]; ++i) {
    const i64 target = read<i64>(address(targets, i));
    if (target == ignored) continue;
    if (target < 0 || target >= classes) return -1;
    ++count;
  }
  return count;
}

void add_losses(const Array& statistics, i64 count, const Array& total) {
  double sum = 0;
  for (i64 i = 0; i < statistics.shape[1]; ++i) {
    const auto statistic = [&](int number) { return read<float>(address(statistics, number, i)); };
    sum += (statistic(0) - statistic(2)) + statistic(1);
  }
  const float result = float(sum) / float(count);
  std::memcpy(total.data, &result, sizeof result);
}

void rescale(const Array& sums, float factor, const Array& out, int threads, Forced forced) {
  const auto kernel = forced.chosen_isa().kernels->rescale;
  i64 size = 1;
  for (int axis = 0; axis < sums.rank; ++axis) size *= sums.shape[axis];
  share_rows(ceil_div(size, PIECE), MOVE_WORK * PIECE, threads, 0, [&](i64 piece, char*) {
    const i64 start = piece * PIECE;
    kernel(sums.data + start * sizeof(float), std::min(PIECE, size - start), factor,
           {out.data + bytes_of(out.dtype, start), 0, bytes_of(out.dtype), out.dtype});
  });
}

}  // namespace matmill::cpu
