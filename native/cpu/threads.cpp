#include "cpu/threads.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>
#include <vector>

namespace matmill::cpu {
namespace {

constexpr double WORK_PER_THREAD = 1 << 17;  // less does not pay for waking a thread
constexpr double WORK_TO_HAND_OVER = 1 << 21;
constexpr i64 FRESH_BYTES = 32 << 20;  // glibc maps so large a block anew each time, and its pages fault one by one

void ask_for_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] i64 bytes) {
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
}

// Kept between calls, as fresh pages cost more than a mid-sized product does.
struct Scratch {
  char* data = nullptr;
  i64 bytes = 0;

  ~Scratch() { std::free(data); }

  void grow(i64 wanted) {
    // Small pages lie anywhere, so packed panels in them would crowd some sets of the L2 cache and leave others idle.
    const i64 page = wanted >= HUGE_PAGE / 8 ? HUGE_PAGE : PAGE;
    wanted = round_up(wanted, page);
    std::free(data);
    data = static_cast<char*>(std::aligned_alloc(page, wanted));
    bytes = data ? wanted : 0;
    if (!data) throw std::bad_alloc();
    if (page == HUGE_PAGE) ask_for_huge_pages(data, bytes);
  }
};

}  // namespace

Team team_for(int threads, double work) {
  const int workers = std::max(1.0, std::min<double>(threads, work / WORK_PER_THREAD));
  return {threads, workers > 1 && work < WORK_TO_HAND_OVER && hands_over() ? 1 : workers};
}

void expect_writing(char* data, i64 bytes) {
  if (bytes < FRESH_BYTES) return;
  const i64 skipped = -reinterpret_cast<std::uintptr_t>(data) % HUGE_PAGE;
  ask_for_huge_pages(data + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE);
}

char* scratch_memory(i64 bytes) {
  thread_local Scratch scratch;
  if (scratch.bytes < bytes) scratch.grow(bytes);
  return scratch.data;
}

Counter* fresh_counters(i64 count) {
  thread_local std::vector<Counter> counters;
  if (i64(counters.size()) < count) counters = std::vector<Counter>(count);
  for (i64 i = 0; i < count; ++i) counters[i].next = 1;
  return counters.data();
}

}  // namespace matmill::cpu
