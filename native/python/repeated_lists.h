// Spares a list even the reading of its tensors and the upload of its tables, if it keeps coming back with the same
// addresses. No tensor is kept alive: whatever lies at those addresses now, with those sizes, needs the same tables.
#pragma once

#include "python/known_tensors.h"
#include "python/prepared_list.h"
#include "python/reader.h"
#include "python/recent_lists.h"

namespace matmill::python {

// All that a list's launches depend on: its settings, its stream, and the state of each tensor.
class Snapshot {
 public:
  // `call` has read problem 0. There is none unless that problem's addresses have come back, the list has `out`, and
  // its tensors are of known kinds; nor while a graph is captured, as that would outlive the tables.
  static std::optional<Snapshot> of(const Reader& call, const std::vector<Operand>& operands, bool gradients);

  // The list that was kept for an equal one, or null.
  std::shared_ptr<const PreparedList> find() const;

  // Whether an equal one was probably asked this lately.
  bool is_back() const;

  // Whether it shows what `call` has just read as problem `index`, and those tensors are still as they were.
  bool agrees(const Reader& call, const std::vector<Operand>& operands, std::size_t index) const;

  void keep(PreparedList list) &&;

  static std::size_t count();  // of the lists that are kept
  static void forget_all();

 private:
  struct Kept;
  static std::vector<Kept>& kept();

  ListSettings settings_;
  driver::Stream stream_;
  std::vector<known::State> states_;         // one operand after another
  std::uint64_t first_hash_ = 0, hash_ = 0;  // of the addresses of problem 0, and of much of the rest
};

}  // namespace matmill::python
