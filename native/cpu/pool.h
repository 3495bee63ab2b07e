// OpenMP's threads, which PyTorch or a C program may share, made safe against fork() and against limits on threads.
#pragma once

#include <functional>

namespace matmill::cpu {

// Calls `work(index)`, which must not throw, for each index below `count`, in a team of at most `size` threads.
void run_in_pool(int size, int count, const std::function<void(int)>& work);

// Whether run_in_pool() hands this thread's work to another thread, which takes some tens of microseconds.
bool hands_over();

}  // namespace matmill::cpu
