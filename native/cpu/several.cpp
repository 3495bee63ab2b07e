// Independent products. Large ones take all the threads in turn, and the threads share out the small ones.
#include <new>

#include "cpu/multiply.h"
#include "cpu/threads.h"

namespace matmill::cpu {

void multiply_all(const std::vector<Problem>& problems, int threads, Forced forced) {
  double total = 0;
  for (const Problem& problem : problems) total += problem.empty() ? 0 : work_of(problem);
  std::vector<const Problem*> small;
  double small_work = 0;
  for (const Problem& problem : problems) {
    if (problem.empty()) continue;
    if (work_of(problem) * 4 * threads > total) {
      multiply(problem, threads, forced);
    } else {
      small.push_back(&problem);
      small_work += work_of(problem);
    }
  }
  std::sort(small.begin(), small.end(), [](const Problem* p, const Problem* q) { return work_of(*p) > work_of(*q); });
  std::atomic<bool> failed = false;
  run_tasks(small.size(), team_for(threads, small_work), 0, [&](i64 index, char*) {
    try {
      multiply(*small[index], 1, forced);
    } catch (const std::bad_alloc&) {  // for its scratch memory; a task must not throw
      failed = true;
    }
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace matmill::cpu
