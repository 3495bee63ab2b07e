#include "runtime/signature.h"

#include <cstring>
#include <string_view>
#include <type_traits>

namespace matmill {
namespace {

static_assert(std::has_unique_object_representations_v<Signature>);

i64 round_to_bits(i64 size, int significant_bits) {
  i64 step = 1;
  while ((step << significant_bits) < size) step *= 2;
  return round_up(size, step);
}

Layout decoding_layout(const Problem& problem, int operand) {
  const Matrix& x = problem.matrices[operand];
  Layout layout = Layout::strided(x.dtype, x.group_size[0], x.group_size[1]);
  i64 steps = x.row == 1 ? ceil_div(problem.k, x.group_size[0]) | x.column | x.batch[0] | x.batch[1] : 1;
  for (const BatchAxis& axis : problem.outer) steps |= axis.strides[operand];
  const std::uintptr_t bytes = bytes_of(x.dtype, steps) | reinterpret_cast<std::uintptr_t>(x.data) | 16;
  layout.vector_bytes = bytes & -bytes;
  return layout;
}

Layout layout_of(const Problem& problem, int operand) {
  const Matrix& x = problem.matrices[operand];
  Layout layout{};
  if (!x.present) return layout;
  if (OPERAND_INFO[operand].role == Role::decoding) return decoding_layout(problem, operand);
  if (!OPERAND_INFO[operand].has_layout()) return Layout::strided(x.dtype, x.group_size[0], x.group_size[1]);
  const i64 rows = problem.rows(operand), columns = problem.columns(operand);
  layout.dtype = x.dtype;
  const bool by_rows = x.column == 1 && !(operand == B && is_packed(problem.matrices));
  layout.order = by_rows ? Order::row_major : x.row == 1 ? Order::column_major : Order::strided;

  const int bits = bits_of(x.dtype);
  const auto addressable = [&](i64 stride) {
    return stride >= 0 && stride < (i64(8) << 40) / bits && stride * bits % 128 == 0;
  };
  const i64 pitch = by_rows ? x.row : x.column, length = by_rows ? columns : rows;
  const bool starts_well = reinterpret_cast<std::uintptr_t>(x.data) % 16 == 0 && addressable(x.batch[1]);
  const bool is_gate = operand == B && problem.gate.has_up();  // the up gets a tensor map of its own
  layout.aligned = layout.order != Order::strided && starts_well && pitch >= length && addressable(pitch) &&
                   (is_gate ? x.batch[0] * bits % 128 == 0 : addressable(x.batch[0]));
  layout.interleaved =
      is_gate && x.batch[0] == 1 && x.column == 2 && starts_well && x.row >= 2 * columns && addressable(x.row);
  for (const BatchAxis& axis : problem.outer) layout.aligned &= axis.strides[operand] * bits % 128 == 0;
  layout.whole_vectors = layout.aligned && length * bits % 128 == 0;
  layout.on_cache_lines = layout.aligned && pitch * bits % 1024 == 0;

  const bool has_own_batch =
      OPERAND_INFO[operand].is_of_weight() && (problem.gate.has_up() || problem.form == Form::indexed);
  for (int d = 0; d < 2; ++d) layout.repeats[d] = (problem.batch[d] > 1 || has_own_batch) && x.batch[d] == 0;
  layout.repeats[2] = rows > 1 && x.row == 0;
  layout.repeats[3] = columns > 1 && x.column == 0;
  return layout;
}

}  // namespace

// Steps of 8 and 64 follow the kernels' tiles, so the sizes in one range need the same number of them.
i64 top_of_range(i64 size) { return size <= 8 ? size : round_to_bits(round_up(size, size <= 64 ? 8 : 64), 9); }

Signature signature_of(const Problem& problem) {
  Signature signature{};
  for (int d = 0; d < 2; ++d) signature.batch[d] = round_to_bits(problem.batch[d], 7);
  signature.m = top_of_range(problem.m);
  signature.n = top_of_range(problem.n);
  signature.k = top_of_range(problem.k);
  signature.device = problem.device;
  for (int x = 0; x < OPERANDS; ++x) signature.layouts[x] = layout_of(problem, x);
  signature.accumulator_dtype = accumulator_dtype(problem.matrices);
  signature.epilogue_dtype = epilogue_dtype(problem.matrices);
  signature.activation = problem.activation;
  signature.kind = problem.kind;
  signature.form = problem.form;
  signature.options = problem.options;
  signature.gating = problem.gate.gating;
  signature.has_full_gate = problem.gate.is_full();
  signature.symmetric = problem.symmetric;
  return signature;
}

bool Signature::operator==(const Signature& other) const { return std::memcmp(this, &other, sizeof other) == 0; }

std::size_t Signature::Hash::operator()(const Signature& signature) const {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&signature), sizeof signature});
}

}  // namespace matmill
