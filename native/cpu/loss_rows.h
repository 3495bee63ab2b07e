// The cross-entropy of rows of logits. _call/loss_rows.py defines these functions, and makes their results.
#pragma once

#include "cpu/multiply.h"

namespace matmill::cpu {

// It checks no shape. The rows of `logits` and of `gradient` are contiguous, and the two may be the same memory. All
// but `targets` and `gradient` are float32.
void reduce_logits(const Array& logits, const Array& targets, const Criterion& criterion, const Array& statistics,
                   const Array* factors, const Array* gradient, int threads, Forced forced = {});

// How many targets are not ignored, or -1 if one of those is no class.
i64 count_targets(const Array& targets, i64 ignored, i64 classes);

// Writes the sum of the rows' losses, over `count`. Both arrays are float32, and so is the division, as in a graph.
void add_losses(const Array& statistics, i64 count, const Array& total);

// `out = sums * factor`, from float32. Both are contiguous, and they may be the same memory.
void rescale(const Array& sums, float factor, const Array& out, int threads, Forced forced = {});

}  // namespace matmill::cpu
