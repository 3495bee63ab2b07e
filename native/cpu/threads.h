// Shares tasks among threads, each with scratch memory of its own.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/pool.h"
#include "runtime/array.h"

namespace matmill::cpu {

// A parallel region has the whole team even if only some work: libgomp ends the threads that a smaller team leaves out,
// and the next region, which may be PyTorch's, has to start them again.
struct Team {
  int size, workers;
  bool only_reserves = false;  // its scratch memory, and runs no task
};

// Has as many workers as this many multiply-adds pay for.
Team team_for(int threads, double work);

// At least `bytes` that start on a cache line, and belong to the calling thread until it asks again.
char* scratch_memory(i64 bytes);

// Calls `task(index, scratch)`, which must not throw, for each index below `count`.
template <class Task>
void run_tasks(i64 count, Team team, i64 scratch_bytes, const Task& task) {
  const int threads = std::min<i64>(team.workers, count);
  scratch_bytes = round_up(scratch_bytes + 128, 128);             // an epilogue reads whole vectors past the end
  char* const scratch = scratch_memory(threads * scratch_bytes);  // here, as a parallel region must not throw
  if (team.only_reserves) return;
  if (threads == 1) {
    for (i64 index = 0; index < count; ++index) task(index, scratch);
    return;
  }
  // A thread's first task is the same in every call, so that a repeated product finds its data in that core's cache.
  std::atomic<i64> next = threads;
  const auto work = [&](int thread) {
    for (i64 index = thread; index < count; index = next++) task(index, scratch + thread * scratch_bytes);
  };
  run_in_pool(team.size, threads, std::cref(work));
}

}  // namespace matmill::cpu
