// Shares tasks among threads, each with scratch memory of its own.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/kernels.h"
#include "cpu/pool.h"

namespace matmill::cpu {

constexpr i64 PAGE = 4 << 10, HUGE_PAGE = 2 << 20;

// One of the workers of a product, on a thread that is running already. They need not come at the same time.
struct Seat {
  int number;
  std::atomic<i64>* next_task;  // which they share, and which starts at the number of workers
};

// A parallel region has the whole team even if only some work: libgomp ends the threads that a smaller team leaves out,
// and the next region, which may be PyTorch's, has to start them again.
struct Team {
  int size, workers;
  bool only_reserves = false;  // its scratch memory, and runs no task
  const Seat* seat = nullptr;  // then the calling thread does only that worker's part
};

constexpr double MOVE_WORK = 4;  // reading an element or writing one, in multiply-adds

// Has as many workers as this many multiply-adds pay for.
Team team_for(int threads, double work);

// At least `bytes` that start on a cache line, and belong to the calling thread until it asks again.
char* scratch_memory(i64 bytes);

// Asks for huge pages, if so much memory is about to be written that it is likely to be fresh from the system.
void expect_writing(char* data, i64 bytes);

// Calls `task(index, scratch)`, which must not throw, for each index below `count`.
template <class Task>
void run_tasks(i64 count, Team team, i64 scratch_bytes, const Task& task) {
  const int threads = team.seat ? 1 : std::min<i64>(team.workers, count);
  scratch_bytes = round_up(scratch_bytes + OVERREAD, 2 * CACHE_LINE);
  char* const scratch = scratch_memory(threads * scratch_bytes);  // here, as a parallel region must not throw
  if (team.only_reserves) return;
  const auto work_from = [&](i64 index, std::atomic<i64>& next, char* own) {
    for (; index < count; index = next++) task(index, own);
  };
  if (team.seat) return work_from(team.seat->number, *team.seat->next_task, scratch);
  if (threads == 1) {
    for (i64 index = 0; index < count; ++index) task(index, scratch);
    return;
  }
  // A thread's first task is the same in every call, so that a repeated product finds its data in that core's cache.
  std::atomic<i64> next = threads;
  const auto work = [&](int thread) { work_from(thread, next, scratch + thread * scratch_bytes); };
  run_in_pool(team.size, threads, std::cref(work));
}

// Items from `begin` to below `end`.
struct Range {
  i64 begin, end;
  bool is_first;  // or else the scratch memory is as the thread's last range has left it
};

// The next piece of a share. Its owner has taken the first.
struct alignas(2 * CACHE_LINE) Counter {
  std::atomic<i64> next{1};
};

// They belong to the calling thread until it asks again, and are allocated only when it needs more than before.
Counter* fresh_counters(i64 count);

// Calls `visit(range, scratch)` for ranges of `count` like items, which begin at multiples of `multiple`.
// A thread starts with its own even share, which PyTorch's operators and earlier calls have left in its core's cache.
// Then it helps with the shares of slower threads.
template <class Visit>
void share_items(i64 count, i64 multiple, Team team, i64 scratch_bytes, const Visit& visit) {
  constexpr i64 MOST_PIECES = 16;  // of a share
  const i64 units = ceil_div(count, multiple), shares = std::min<i64>(team.workers, units);
  const i64 pieces = shares > 1 && !team.seat ? std::min(MOST_PIECES, units / shares) : 1;  // seats share no counters
  Counter* const counters = pieces > 1 ? fresh_counters(shares) : nullptr;
  const auto start = [&](i64 piece) { return std::min(piece * units / (shares * pieces) * multiple, count); };
  run_tasks(shares, team, scratch_bytes, [&](i64 own, char* scratch) {
    const auto take = [&](i64 piece) { visit(Range{start(piece), start(piece + 1), piece == own * pieces}, scratch); };
    take(own * pieces);
    for (i64 other = 0; pieces > 1 && other < shares; ++other) {
      const i64 share = (own + other) % shares;
      std::atomic<i64>& next = counters[share].next;
      for (i64 piece; next < pieces && (piece = next++) < pieces;) take(share * pieces + piece);
    }
  });
}

}  // namespace matmill::cpu
