// The instruction sets, and which of them this CPU has.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace matmill::cpu {

struct Isa {
  const char* name;
  const KernelTable* kernels;
  int depth_bytes;  // of a packed row of a: TILE_M of them stay in the L1 cache. It holds whole blocks of scales.
  int panel_bytes;  // of a packed block of b, which stays in the L2 cache
};

// The fastest comes first, and the portable one last.
const std::vector<Isa>& usable_isas();

}  // namespace matmill::cpu
