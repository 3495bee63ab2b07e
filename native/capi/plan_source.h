// Where the C library gets a GPU's plans: from beside itself, else from the cache, else from the planner.
#pragma once

#include "runtime/stored_plan.h"

namespace matmill::capi {

// One for each request. The planner runs at most once.
std::vector<std::unique_ptr<const Program>> find_programs(const std::vector<Request>& requests, Device device);

}  // namespace matmill::capi
