// Spares a list its checks and its planning, if a recent one differed from it only in its addresses.
#pragma once

#include "runtime/list.h"

namespace matmill::python {

// What all the problems of a list share, with a bit for each operand that they have.
using ListSettings = std::array<i64, 7>;
ListSettings settings_of(const Call& first);
std::vector<Operand> operands_of(const Call& first);

// The tables point into the list.
struct PlannedList {
  std::vector<i64> key;
  List list;
  std::vector<Table> tables;
};

// What has been read of a list's arrays, before any check.
class Survey {
 public:
  Survey(const Call& first, std::size_t count);

  // Returns false if the list cannot be remembered.
  bool add(const Call& call);

  // Whether no `out` meets the span of another, or of an input. It is asked once.
  bool outs_are_apart();

  // A recent list like this one, with this one's addresses; or null. It is the caller's alone until it is kept again.
  std::unique_ptr<PlannedList> take() const;

  // Remembers a list that has passed its checks, and is the one surveyed.
  void keep(std::unique_ptr<PlannedList> planned);

 private:
  std::vector<Operand> operands_;
  std::vector<i64> key_;  // all that the checks and the signatures can depend on
  std::vector<char*> addresses_;
  std::vector<Span> outs_, inputs_;
};

constexpr std::uintptr_t SIGNATURE_ALIGNMENT = 16;  // a signature knows no more of an address than its remainder

}  // namespace matmill::python
