#include "runtime/program.h"

#include <algorithm>
#include <cstring>

#include "runtime/error.h"

namespace matmill {
namespace {

constexpr std::size_t MAX_ARGUMENTS = 48, MAX_WORDS = 40, TENSOR_MAP_SLOTS = 11;

union alignas(64) Parameter {
  std::int32_t words32[MAX_WORDS];
  i64 words64[MAX_WORDS];
  driver::TensorMap map;
};

i64 bits_of(double value, DType dtype) {
  if (dtype == DType::int32) return std::uint32_t(i64(value));
  const float narrow = value;
  i64 bits = 0;
  std::memcpy(&bits, dtype == DType::float32 ? static_cast<const void*>(&narrow) : &value, bytes_of(dtype));
  return bits;
}

// A multiplier in the low word and a shift in the high one, with which `x * multiplier >> shift` is `x / divisor`
// for all 31-bit numbers.
i64 reciprocal_of(i64 divisor) {
  i64 shift = 31;
  while (shift < 62 && (i64(1) << (shift - 31)) < divisor) ++shift;
  return ceil_div(i64(1) << shift, divisor) | shift << 32;
}

i64 apply(Operation::Kind kind, i64 x, i64 y) {
  switch (kind) {
    case Operation::add:
      return x + y;
    case Operation::multiply:
      return x * y;
    case Operation::divide:
      return x / std::max<i64>(y, 1);
    case Operation::minimum:
      return std::min(x, y);
    default:
      return reciprocal_of(std::max<i64>(x, 1));
  }
}

void fill(Parameter& parameter, const Argument& argument, const std::vector<i64>& values) {
  const std::size_t count = argument.slots.size();
  i64 words[MAX_WORDS];
  for (std::size_t i = 0; i < count; ++i) words[i] = values[argument.slots[i]];
  if (argument.kind == Argument::words32) {
    std::copy_n(words, count, parameter.words32);
  } else if (argument.kind == Argument::words64) {
    std::copy_n(words, count, parameter.words64);
  } else if (argument.kind == Argument::tensor_map) {
    driver::encode_tensor_map(parameter.map, words[0], words[1], words + 2, words + 6, words + 9);
  }
}

void launch_step(const Step& step, const std::vector<i64>& values, const driver::DeviceScope& scope,
                 driver::Stream stream, i64* piece = nullptr) {
  Parameter parameters[MAX_ARGUMENTS];
  void* addresses[MAX_ARGUMENTS];
  for (std::size_t i = 0; i < step.arguments.size(); ++i) {
    fill(parameters[i], step.arguments[i], values);
    addresses[i] = &parameters[i];
  }
  if (piece) addresses[0] = piece;
  const auto extent = [&](int d) { return unsigned(values[step.grid[d]]); };
  scope.launch(step.function, {extent(0), extent(1), extent(2)}, step.cluster, step.threads, step.shared_bytes,
               step.dependent, stream, addresses);
}

void upload(const std::vector<Step>& steps, const std::vector<i64>& table, i64 entries, const std::vector<i64>& values,
            const driver::DeviceScope& scope, driver::Stream stream) {
  const i64 each = table.size() / entries;
  const auto words_of = [&](const Step& step) { return values[step.arguments[0].slots[0]]; };
  std::vector<i64> piece;
  for (i64 first = 0; first < entries; first += piece[1]) {
    const auto step = std::find_if(steps.begin(), steps.end() - 1,
                                   [&](const Step& x) { return words_of(x) >= 2 + (entries - first) * each; });
    piece.resize(words_of(*step));
    piece[0] = first, piece[1] = std::min(entries - first, (words_of(*step) - 2) / each);
    std::copy_n(&table[first * each], piece[1] * each, &piece[2]);
    launch_step(*step, values, scope, stream, piece.data());
  }
}

}  // namespace

Program::Program(std::vector<Operation> operations, std::vector<Step> steps, Slot workspace_bytes,
                 std::array<i64, 2> tile)
    : tile(tile), operations_(std::move(operations)), workspace_bytes_(workspace_bytes) {
  i64 known = INPUT_SLOTS;
  const auto require = [](bool holds) {
    if (!holds) throw ValueError("the plan is malformed: a slot or an argument is out of range");
  };
  const auto require_known = [&](i64 slot) { require(slot >= 0 && slot < known); };
  for (const Operation& operation : operations_) {
    require(operation.kind >= 0 && operation.kind < Operation::KINDS);
    if (operation.kind != Operation::constant)
      for (i64 slot : {operation.x, operation.y}) require_known(slot);
    ++known;
  }
  require_known(workspace_bytes_);
  require(tile[0] > 0 && tile[1] > 0);
  for (Step& step : steps) {
    for (Slot slot : step.grid) require_known(slot);
    require(step.arguments.size() <= MAX_ARGUMENTS);
    for (const Argument& argument : step.arguments) {
      require(argument.kind >= 0 && argument.kind < Argument::KINDS && argument.slots.size() <= MAX_WORDS);
      require(argument.kind != Argument::tensor_map || argument.slots.size() == TENSOR_MAP_SLOTS);
      require(argument.kind != Argument::table || (&argument == &step.arguments[0] && argument.slots.size() == 1));
      for (Slot slot : argument.slots) require_known(slot);
    }
    const bool uploads = !step.arguments.empty() && step.arguments[0].kind == Argument::table;
    (uploads ? uploads_ : steps_).push_back(std::move(step));
  }
}

std::vector<i64> Program::evaluate(const Problem& problem, const Matrices& matrices, void* workspace) const {
  const DType real = epilogue_dtype(matrices);
  std::vector<i64> values;
  values.reserve(INPUT_SLOTS + operations_.size());
  for (const Matrix& x : matrices)
    values.insert(values.end(), {reinterpret_cast<i64>(x.data), x.batch[0], x.batch[1], x.row, x.column});
  values.insert(values.end(),
                {problem.batch[0], problem.batch[1], problem.m, problem.n, problem.k, bits_of(problem.alpha, real),
                 bits_of(problem.beta, real), reinterpret_cast<i64>(workspace)});
  for (const auto& [kind, x, y] : operations_)
    values.push_back(kind == Operation::constant ? x : apply(kind, values[x], values[y]));
  return values;
}

i64 Program::workspace_bytes(const Problem& problem) const {
  return evaluate(problem, problem.matrices, nullptr)[workspace_bytes_];
}

void Program::launch(const Problem& problem, void* workspace, driver::Stream stream,
                     const std::vector<i64>& table) const {
  const driver::DeviceScope scope(problem.device);
  for_each_launch(problem, [&](const Matrices& matrices) {
    const std::vector<i64> values = evaluate(problem, matrices, workspace);
    if (!uploads_.empty()) upload(uploads_, table, problem.batch[1], values, scope, stream);
    for (const Step& step : steps_) launch_step(step, values, scope, stream);
  });
}

}  // namespace matmill
