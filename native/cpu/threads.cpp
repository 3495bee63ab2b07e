#include "cpu/threads.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>

namespace matmill::cpu {
namespace {

constexpr double WORK_PER_THREAD = 1 << 17;  // less does not pay for waking a thread
constexpr i64 PAGE = 4 << 10, HUGE_PAGE = 2 << 20;

// For a child that loads this library only after the fork. Linux keeps a flag until the process calls exec.
bool began_by_fork() {
  constexpr unsigned FORKED_WITHOUT_EXEC = 0x40;
  char line[512] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "r")) {
    line[std::fread(line, 1, sizeof line - 1, file)] = 0;
    std::fclose(file);
  }
  const char* after_name = std::strrchr(line, ')');
  unsigned flags = 0;
  return after_name && std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         flags & FORKED_WITHOUT_EXEC;
}

// OpenMP's threads do not survive fork(), and a child that waited for them would hang.
bool forked = began_by_fork();
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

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
#ifdef MADV_HUGEPAGE
    if (page == HUGE_PAGE) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  }
};

}  // namespace

Team team_for(int threads, double work) {
  return {threads, forked ? 1 : int(std::max(1.0, std::min<double>(threads, work / WORK_PER_THREAD)))};
}

char* scratch_memory(i64 bytes) {
  thread_local Scratch scratch;
  if (scratch.bytes < bytes) scratch.grow(bytes);
  return scratch.data;
}

}  // namespace matmill::cpu
