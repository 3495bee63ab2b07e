#include "runtime/program.h"

#include <algorithm>
#include <cstring>

#include "runtime/error.h"

namespace matmill {
namespace {

constexpr int PARAMETER_BYTES = 4096;  // of one launch: CUDA's own limit
constexpr int TENSOR_MAP_SLOTS = 11, MAX_SLOTS = 1024, MAX_STEPS = 16;

i64 bit_pattern(double value, DType dtype) {
  if (dtype == DType::int32) return std::uint32_t(i64(value));
  const float narrow = value;
  i64 bits = 0;
  std::memcpy(&bits, dtype == DType::float32 ? static_cast<const void*>(&narrow) : &value, bytes_of(dtype));
  return bits;
}

Inputs inputs_of(const Problem& problem, const Matrices& matrices, void* workspace) {
  const DType real = epilogue_dtype(matrices);
  const Gate& gate = problem.gate;
  Inputs inputs;
  i64* next = inputs.data();
  for (i64 input :
       {problem.batch[0], problem.batch[1], problem.m, problem.n, problem.k, bit_pattern(problem.alpha, real),
        bit_pattern(problem.beta, real), reinterpret_cast<i64>(workspace)})
    *next++ = input;
  for (const Matrix& x : matrices)
    for (i64 input : {reinterpret_cast<i64>(x.data), x.batch[0], x.batch[1], x.row, x.column}) *next++ = input;
  for (double input : {gate.limit, gate.alpha, 1 / gate.alpha, gate.offset})
    *next++ = gate ? bit_pattern(input, real) : 0;
  for (i64 input : {reinterpret_cast<i64>(gate.slopes), problem.experts}) *next++ = input;
  return inputs;
}

// A multiplier in the low word and a shift in the high one, with which `x * multiplier >> shift` is `x / divisor`
// for all 31-bit numbers.
i64 reciprocal_of(i64 divisor) {
  i64 shift = 31;
  while (shift < 62 && (i64(1) << (shift - 31)) < divisor) ++shift;
  return (((i64(1) << shift) - 1) / divisor + 1) | shift << 32;
}

i64 apply(Operation::Kind kind, i64 x, i64 y) {
  switch (kind) {
    case Operation::add: return std::uint64_t(x) + y;
    case Operation::multiply: return std::uint64_t(x) * y;
    case Operation::divide: return x / std::max<i64>(y, 1);
    case Operation::minimum: return std::min(x, y);
    default: return reciprocal_of(std::max<i64>(x, 1));
  }
}

void fill(char* parameter, const Argument& argument, const i64* values) {
  if (argument.kind == Argument::tensor_map) {
    i64 words[TENSOR_MAP_SLOTS];
    for (int i = 0; i < TENSOR_MAP_SLOTS; ++i) words[i] = values[argument.slots[i]];
    driver::encode_tensor_map(*new (parameter) driver::TensorMap, words[0], words[1], words + 2, words + 6, words + 9);
  } else if (argument.kind == Argument::words32) {  // the low half, as every GPU's host is little-endian
    for (Slot slot : argument.slots) std::memcpy(std::exchange(parameter, parameter + 4), values + slot, 4);
  } else {
    for (Slot slot : argument.slots) std::memcpy(std::exchange(parameter, parameter + 8), values + slot, 8);
  }
}

void launch_step(const Step& step, const i64* values, const driver::DeviceScope& scope, driver::Stream stream,
                 i64* piece = nullptr) {
  alignas(driver::TensorMap) char parameters[PARAMETER_BYTES];
  void *addresses[PARAMETER_BYTES / 8], **next = addresses;
  for (const Argument& argument : step.arguments) {
    fill(parameters + argument.offset, argument, values);
    *next++ = parameters + argument.offset;
  }
  if (piece) addresses[0] = piece;
  const auto extent = [&](int d) {
    if (values[step.grid[d]] >> 31) throw ValueError("the product needs 2^31 blocks or more; do it in parts");
    return unsigned(values[step.grid[d]]);
  };
  scope.launch(step.function, {extent(0), extent(1), extent(2)}, step.cluster, step.threads, step.shared_bytes,
               step.dependent, stream, addresses);
}

void upload(const std::vector<Step>& steps, const std::vector<i64>& table, i64 entries, const i64* values,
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

// Reads the words of a program, and refuses any that is out of range.
class Reader {
 public:
  explicit Reader(const std::vector<i64>& words) : next_(words.begin()), end_(words.end()) {}

  static void require(bool holds) {
    if (!holds) throw ValueError("the plan is malformed: a slot or an argument is out of range");
  }
  bool done() const { return next_ == end_; }

  i64 any() {
    require(!done());
    return *next_++;
  }
  int between(i64 least, i64 most) {
    const i64 word = any();
    require(word >= least && word <= most);
    return word;
  }
  int below(i64 end) { return between(0, end - 1); }
  int count(int most, const char* what) { return within(between(0, 1 << 30), most, what); }

  static int within(i64 count, int most, const char* what) {
    if (count <= most) return count;
    throw ValueError("the plan has " + std::to_string(count) + " " + what + ", but may have " + std::to_string(most));
  }

 private:
  std::vector<i64>::const_iterator next_, end_;
};

Step read_step(Reader& reader, driver::Function function, Slot slots) {
  Step step{};
  step.function = function;
  for (Slot& slot : step.grid) slot = reader.below(slots);
  for (unsigned& size : step.cluster) size = reader.between(1, 16);
  step.threads = reader.between(1, 1024);
  step.shared_bytes = reader.below(1 << 20);
  step.dependent = reader.below(2);
  step.arguments.resize(reader.count(PARAMETER_BYTES / 8, "arguments in a step"));
  int bytes = 0;
  for (Argument& argument : step.arguments) {
    argument.kind = Argument::Kind(reader.below(Argument::KINDS));
    argument.slots.resize(reader.count(PARAMETER_BYTES / 4, "words in an argument"));
    for (Slot& slot : argument.slots) slot = reader.below(slots);
    Reader::require(argument.kind != Argument::tensor_map || argument.slots.size() == TENSOR_MAP_SLOTS);
    Reader::require(argument.kind != Argument::table ||
                    (&argument == &step.arguments[0] && argument.slots.size() == 1));
    const bool is_map = argument.kind == Argument::tensor_map;
    const i64 size =
        is_map ? sizeof(driver::TensorMap) : argument.slots.size() * (argument.kind == Argument::words32 ? 4 : 8);
    argument.offset = round_up(bytes, is_map ? alignof(driver::TensorMap) : 8);
    bytes = Reader::within(argument.offset + size, PARAMETER_BYTES, "bytes of parameters in a step");
  }
  return step;
}

}  // namespace

Program::Program(const std::vector<i64>& words, const std::vector<driver::Function>& functions) {
  Reader reader(words);
  for (i64& size : tile) size = reader.between(1, 1 << 20);
  workspace_bytes_ = reader.below(1 << 30);
  operations_.resize(reader.count(MAX_SLOTS, "operations"));
  Slot slots = 0;
  for (auto& [kind, x, y] : operations_) {
    kind = Operation::Kind(reader.below(Operation::KINDS));
    x = kind == Operation::constant ? reader.any() : reader.below(kind == Operation::input ? INPUTS : slots);
    y = reader.below(std::max(slots++, 1));
  }
  Reader::require(workspace_bytes_ < slots && std::size_t(reader.count(MAX_STEPS, "steps")) == functions.size());
  for (driver::Function function : functions) {
    Step step = read_step(reader, function, slots);
    const bool uploads = !step.arguments.empty() && step.arguments[0].kind == Argument::table;
    (uploads ? uploads_ : steps_).push_back(std::move(step));
  }
  Reader::require(reader.done());
}

void Program::fill_slots(const Inputs& inputs, i64* values) const {
  i64* next = values;
  for (const auto& [kind, x, y] : operations_)
    *next++ = kind == Operation::constant ? x
              : kind == Operation::input  ? inputs[x]
                                          : apply(kind, values[x], values[y]);
}

std::vector<i64> Program::evaluate(const Problem& problem, const Matrices& matrices, void* workspace) const {
  std::vector<i64> values(operations_.size());
  fill_slots(inputs_of(problem, matrices, workspace), values.data());
  return values;
}

i64 Program::workspace_bytes(const Problem& problem) const {
  if (const Operation& size = operations_[workspace_bytes_]; size.kind == Operation::constant)
    return size.x;  // most plans need none
  return evaluate(problem, problem.matrices, nullptr)[workspace_bytes_];
}

void Program::launch(const Problem& problem, void* workspace, driver::Stream stream,
                     const std::vector<i64>& table) const {
  const driver::DeviceScope scope(problem.device);
  for_each_launch(problem, [&](const Matrices& matrices) {
    i64 values[MAX_SLOTS];
    fill_slots(inputs_of(problem, matrices, workspace), values);
    if (!uploads_.empty() && !table.empty()) upload(uploads_, table, problem.batch[1], values, scope, stream);
    for (const Step& step : steps_) launch_step(step, values, scope, stream);
  });
}

void Program::send(const Problem& problem, void* workspace, driver::Stream stream,
                   const std::vector<i64>& table) const {
  const std::vector<i64> values = evaluate(problem, problem.matrices, workspace);
  upload(uploads_, table, problem.batch[1], values.data(), driver::DeviceScope(problem.device), stream);
}

void Program::launch(Device device, const Inputs& inputs, driver::Stream stream) const {
  const driver::DeviceScope scope(device);
  i64 values[MAX_SLOTS];
  fill_slots(inputs, values);
  for (const Step& step : steps_) launch_step(step, values, scope, stream);
}

}  // namespace matmill
