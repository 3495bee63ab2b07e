// Independent products, in one parallel region. A thread that has no more to do in one goes on to the next.
#include <new>

#include "cpu/paths.h"

namespace matmill::cpu {
namespace {

// A product is planned for as few workers as will do, since wider tasks pack less and read longer runs. No worker's
// part of it is more than this much of a thread's share of the work that is left, so the threads end together.
constexpr double LARGEST_PART = 0.5;

struct Ranked {
  const Problem* problem;
  double work;
};

struct Part {
  const Problem* problem;
  int workers;
  Seat seat;
};

// The results of a ragged product's groups follow each other.
void expect_results(const std::vector<Ranked>& in_order) {
  char *begin = nullptr, *end = nullptr;
  for (const Ranked& each : in_order) {
    if (char* const data = each.problem->matrices[OUT].data; data != end) {
      expect_writing(begin, end - begin);
      begin = end = data;
    }
    end += dense_bytes_of_result(*each.problem);
  }
  expect_writing(begin, end - begin);
}

}  // namespace

void multiply_all(const std::vector<Problem>& problems, int threads, Forced forced) {
  std::vector<Ranked> ranked;
  double left = 0;
  for (const Problem& problem : problems)
    if (!problem.empty()) left += ranked.emplace_back(Ranked{&problem, work_of(problem)}).work;
  if (ranked.empty()) return;
  if (ranked.size() == 1) return multiply(*ranked[0].problem, threads, forced);
  expect_results(ranked);
  std::stable_sort(ranked.begin(), ranked.end(), [](Ranked p, Ranked q) { return p.work > q.work; });

  const Team team = team_for(threads, left);
  std::vector<std::atomic<i64>> next_tasks(ranked.size());
  std::vector<Part> parts;
  for (std::size_t i = 0; i < ranked.size(); left -= ranked[i++].work) {
    const auto [problem, work] = ranked[i];
    const double wanted = std::ceil(team.workers * work / std::max(LARGEST_PART * left, work));
    const int workers = team_for(std::min<double>(wanted, team.workers), work).workers;
    next_tasks[i] = workers;
    for (int number = 0; number < workers; ++number) parts.push_back({problem, workers, {number, &next_tasks[i]}});
  }

  std::atomic<bool> failed = false;
  run_tasks(parts.size(), team, 0, [&](i64 index, char*) {
    const Part& part = parts[index];
    try {
      run(*part.problem, part.problem->matrices, {1, part.workers, false, &part.seat}, forced);
    } catch (const std::bad_alloc&) {  // for its scratch memory; a task must not throw
      failed = true;
    }
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace matmill::cpu
