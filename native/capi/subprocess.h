// Runs a program without a shell, from a process that may have threads and a CUDA context.
#pragma once

#include <string>
#include <vector>

namespace matmill::capi {

// `arguments` begins with the program's path. It is killed after `seconds`, with any children. Returns what to tell a
// user if it has not done its work: why it did not start, that it was killed, or else the end of its output.
std::string run_subprocess(const std::vector<std::string>& arguments, double seconds);

}  // namespace matmill::capi
