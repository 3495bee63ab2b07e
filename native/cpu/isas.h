// The instruction sets, and which of them this CPU has.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace matmill::cpu {

struct Isa {
  const char* name;
  const KernelTable* kernels;
  const Isa* base = nullptr;  // that it extends
};

// The fastest comes first, and the portable one last.
const std::vector<Isa>& usable_isas();

// Whether it pays to prefetch the next of many small matrices. It does on AMD's cores, and slows Intel's.
bool gains_by_prefetching_batches();

}  // namespace matmill::cpu
