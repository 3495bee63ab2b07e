// A plan in the form that the runtime launches: kernels whose grids and arguments are worked out from a live Problem.
#pragma once

#include "runtime/driver.h"
#include "runtime/problem.h"

namespace matmill {

// Every number in a program is a slot: an index into one array of 64-bit values, of which each Operation makes one.
// The kinds of operations and arguments, and the numbers of the inputs, are stored in plans, so new ones go last.
using Slot = int;

struct Operation {
  enum Kind { constant, add, multiply, divide, minimum, reciprocal, input, KINDS } kind;
  i64 x, y;  // two earlier slots; but for a constant x is the value, and for an input its number
};
constexpr const char* OPERATIONS[] = {"constant", "add", "multiply", "divide", "minimum", "reciprocal", "input"};

// The inputs are first batch[0], batch[1], m, n, k, the bits of alpha and beta in the epilogue's type, and the
// workspace's address; and then for each operand: data, batch[0], batch[1], row, column.
// Last come those that no stored plan uses, whose numbers may change: a gate's limit, alpha, 1 / alpha and offset, in
// the epilogue's type; the address of its slopes; and the number of experts.
constexpr int SCALAR_INPUTS = 8, MATRIX_INPUTS = 5, INPUTS = SCALAR_INPUTS + MATRIX_INPUTS * OPERANDS + 6;
using Inputs = std::array<i64, INPUTS>;

// One kernel parameter: a struct of 32-bit or of 64-bit words, a tensor map, or a piece of a list's table.
struct Argument {
  enum Kind { words32, words64, tensor_map, table, KINDS } kind;
  // For a tensor map: bytes per element, address, 4 sizes, 3 strides in bytes, and the box's 2 sizes; innermost first.
  // For a table: how many words the parameter holds. Two of them give its first entry, and its count of entries.
  std::vector<Slot> slots;
  int offset;  // in the buffer that holds a launch's parameters
};
constexpr const char* ARGUMENTS[] = {"words32", "words64", "tensor_map", "table"};

struct Step {
  driver::Function function;
  std::array<Slot, 3> grid;
  std::array<unsigned, 2> cluster;
  unsigned threads, shared_bytes;
  bool dependent;  // see driver::DeviceScope::launch
  std::vector<Argument> arguments;
};

class Program {
 public:
  // From a loaded function for each step, and these words, which `encode` in _plan/plan.py writes. Each list among
  // them starts with its length.
  //   the tile's 2 sizes, the slot of the workspace's size
  //   a list of operations: kind, x, y
  //   a list of steps: 3 slots of the grid, 2 sizes of the cluster, threads, shared bytes, dependent,
  //     and a list of arguments: kind, and a list of slots
  // Throws ValueError if they are malformed, or exceed a limit, which it then names.
  Program(const std::vector<i64>& words, const std::vector<driver::Function>& functions);

  std::vector<i64> evaluate(const Problem& problem, const Matrices& matrices, void* workspace) const;
  i64 workspace_bytes(const Problem& problem) const;

  // Only enqueues: it does not synchronise, so a graph can capture it. It allocates nothing, but for a list's pieces.
  // A list's table goes in the parameters of the first steps, which a launch and a capture both copy at once: each
  // piece through the first of those steps that holds all the rest, or else through the last.
  void launch(const Problem& problem, void* workspace, driver::Stream stream, const std::vector<i64>& table = {}) const;

  // Only the steps that bring a list's table. While the workspace keeps it, launch() needs no `table`.
  void send(const Problem& problem, void* workspace, driver::Stream stream, const std::vector<i64>& table) const;

  // For kernels that compute no Problem, and give the inputs a meaning of their own.
  void launch(Device device, const Inputs& inputs, driver::Stream stream) const;

  std::array<i64, 2> tile;  // the rows and columns by which a list's table counts its tiles

 private:
  void fill_slots(const Inputs& inputs, i64* values) const;

  std::vector<Operation> operations_;
  std::vector<Step> uploads_, steps_;
  Slot workspace_bytes_;
};

}  // namespace matmill
