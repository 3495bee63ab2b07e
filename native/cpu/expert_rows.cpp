#include "cpu/expert_rows.h"

#include <numeric>

#include "cpu/rows.h"
#include "runtime/error.h"

namespace matmill::cpu {
namespace {

// The id or the place of an assignment, or -1 if it is not from 0 to below `bound`.
i64 index_at(const Array& ids, i64 token, i64 choice, i64 bound) {
  const char* data = address(ids, token, choice);
  const i64 index = ids.dtype == DType::int64 ? read<i64>(data) : read<std::int32_t>(data);
  return index >= 0 && index < bound ? index : -1;
}

void set_index(char* data, std::int32_t index) { std::memcpy(data, &index, sizeof index); }

// Calls `visit(token, choice)` for each assignment, in order.
template <class Visit>
void for_each_assignment(const Array& ids, const Visit& visit) {
  for (i64 token = 0; token < ids.shape[0]; ++token)
    for (i64 choice = 0; choice < ids.shape[1]; ++choice) visit(token, choice);
}

// Calls `visit(token, scratch)` for each token, on as many threads as rows of `columns` pay for.
template <class Visit>
void share_tokens(const Array& ids, i64 columns, int threads, i64 scratch_bytes, const Visit& visit) {
  share_rows(ids.shape[0], MOVE_WORK * ids.shape[1] * columns, threads, scratch_bytes, visit);
}

void copy_row(char* to, const char* from, i64 columns, i64 step, i64 bytes) {
  if (step == 1) return void(std::memcpy(to, from, columns * bytes));
  for (i64 j = 0; j < columns; ++j) std::memcpy(to + j * bytes, from + j * step * bytes, bytes);
}

// The rest of the axes at index `i` of the first: a row, or a matrix.
Block block_at(const Array& x, i64 i) {
  return {address(x, i), bytes_of(x.dtype, x.strides[1]), bytes_of(x.dtype, x.strides[x.rank - 1]), x.dtype};
}

Block weight_at(const Array* weights, i64 token, i64 choice) {
  static float one = 1;
  if (!weights) return {reinterpret_cast<char*>(&one), 0, 0, DType::float32};
  return {address(*weights, token, choice), 0, 0, weights->dtype};
}

const RowKernels& kernels_for(const Array& rows, Forced forced) {
  const RowKernels& kernels = forced.chosen_isa().kernels->rows[rows.dtype];
  if (kernels.add_up) return kernels;
  throw TypeError("the rows of experts have dtype " + name_of(rows.dtype) +
                  ", but need a floating one of 16 bits or more");
}

}  // namespace

void route(const Array& ids, const Array& offsets, const Array& places) {
  const i64 experts = offsets.shape[0];
  std::vector<std::int32_t> next(experts + 1);  // the row that each expert's next assignment takes
  for_each_assignment(ids, [&](i64 token, i64 choice) {
    if (const i64 id = index_at(ids, token, choice, experts); id >= 0) ++next[id + 1];
  });
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (i64 id = 0; id < experts; ++id) set_index(address(offsets, id), next[id + 1]);
  for_each_assignment(ids, [&](i64 token, i64 choice) {
    const i64 id = index_at(ids, token, choice, experts);
    set_index(address(places, token, choice), id < 0 ? -1 : next[id]++);
  });
}

void gather(const Array& x, const Array& places, const Array& rows, int threads) {
  const i64 count = rows.shape[0], columns = rows.shape[1], bytes = bytes_of(x.dtype), step = x.strides[x.rank - 1];
  if (rows.empty()) return;
  expect_writing(rows.data, count * columns * bytes);
  i64 taken = 0;
  for_each_assignment(places, [&](i64 token, i64 choice) { taken += index_at(places, token, choice, count) >= 0; });
  std::memset(address(rows, taken), 0, (count - taken) * columns * bytes);
  share_tokens(places, columns, threads, 0, [&](i64 token, char*) {
    char* first = nullptr;  // a token's other rows are copies of this one, which is contiguous
    for (i64 choice = 0; choice < places.shape[1]; ++choice) {
      const i64 place = index_at(places, token, choice, count);
      if (place < 0) continue;
      char* const to = address(rows, place);
      if (first && x.rank == 2) {
        std::memcpy(to, first, columns * bytes);
      } else {
        copy_row(first = to, address(x, token, x.rank == 3 ? choice : 0), columns, step, bytes);
      }
    }
  });
}

void combine(const Array& rows, const Array& ids, const Array* weights, std::optional<i64> experts, const Array& out,
             int threads, Forced forced) {
  const i64 choices = ids.shape[1], count = ids.shape[0] * choices, columns = out.shape[1];
  const i64 parts = rows.rank == 3 && !experts ? rows.shape[0] : 1, bytes = bytes_of(rows.dtype);
  const RowKernels& kernels = kernels_for(rows, forced);
  share_tokens(ids, parts * columns, threads, parts * choices * sizeof(Term), [&](i64 token, char* scratch) {
    Term *const terms = reinterpret_cast<Term*>(scratch), *end = terms;
    for (i64 choice = 0; choice < choices; ++choice) {
      const i64 index = index_at(ids, token, choice, experts.value_or(count));
      for (i64 part = 0; index >= 0 && part < parts; ++part) {
        const i64 row = part * count + (experts ? token * choices + choice : index);
        *end++ = {rows.data + row * columns * bytes, weight_at(weights, token, choice)};
      }
    }
    kernels.add_up(columns, terms, end, block_at(out, token));
  });
}

void through_gate(const Array& changes, const Array& h, const Array& slopes, const Array& weights, const Array& places,
                  const Array& out, const Array& dots, int threads, Forced forced) {
  const RowKernels& kernels = kernels_for(h, forced);
  share_tokens(places, 4 * h.shape[1], threads, 0, [&](i64 token, char*) {
    for (i64 choice = 0; choice < places.shape[1]; ++choice) {
      char* const dot = address(dots, token, choice);
      if (const i64 row = index_at(places, token, choice, h.shape[0]); row < 0) {
        std::memset(dot, 0, bytes_of(dots.dtype));
      } else {
        kernels.through_gate(h.shape[1], address(changes, row), address(h, row), address(slopes, row),
                             weight_at(&weights, token, choice), block_at(out, row), dot);
      }
    }
  });
}

}  // namespace matmill::cpu
