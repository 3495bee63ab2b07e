// Moves rows to their experts and back. _call/expert_rows.py defines these functions, and makes their results.
// They check no shape, but skip an id or a place that is out of range.
#pragma once

#include "cpu/multiply.h"

namespace matmill::cpu {

void route(const Array& ids, const Array& offsets, const Array& places);

// The rows that no assignment has are zeros.
void gather(const Array& x, const Array& places, const Array& rows, int threads);

// `rows` is contiguous. With `experts`, `ids` has ids, and each assignment has its own row. Otherwise it has places.
void combine(const Array& rows, const Array& ids, const Array* weights, std::optional<i64> experts, const Array& out,
             int threads, Forced forced = {});

void through_gate(const Array& changes, const Array& h, const Array& slopes, const Array& weights, const Array& places,
                  const Array& out, const Array& dots, int threads, Forced forced = {});

}  // namespace matmill::cpu
