// Chooses a path, from how the operands are described and never from their values.
#include "cpu/multiply.h"

#include "cpu/paths.h"

namespace matmill::cpu {
namespace {

struct Path {
  const char* name;
  void (*run)(const Job&);
};
constexpr Path BLOCKED = {"blocked", multiply_blocked}, SMALL = {"small", multiply_small};
constexpr Path ALONG = {"skinny-along", multiply_along}, ACROSS = {"skinny-across", multiply_across};
constexpr Path PACKED = {"skinny-packed", multiply_packed}, TINY = {"tiny", multiply_tiny};
constexpr Path DOTS = {"tiny-along", multiply_many_dots};

constexpr int SMALL_SIDE = 64, SMALL_K = 128;
static_assert(SMALL_K <= SCALE_BLOCK, "the small path relies on scales that do not change along K");
constexpr int ALONG_ROWS = 6, ACROSS_ROWS = 12;  // two passes of their kernels
constexpr int PACKED_ROWS = 8, PACKED_ROWS_BESIDE_MATRIX_UNIT = 5;

// A shorter sum does not pay for adding up the lanes of a dot product, or for writing its result out of order.
constexpr int LONG_K = 64;

struct Choice {
  const Path* path;
  bool transposed;
};

// The strides are those of the right operand.
const Path* skinny_path(i64 rows, i64 columns, i64 k, i64 column_stride, i64 k_stride) {
  if (rows <= ALONG_ROWS && k_stride == 1 && k >= LONG_K) return &ALONG;
  if (rows <= ACROSS_ROWS && column_stride == 1 && columns > rows && k > 0) return &ACROSS;
  return nullptr;
}

// Vectors of float64 have so few lanes that adding those up costs less than transposing the batch.
bool are_short_dots(const Job& job) {
  return job.matrices[A].dtype == DType::float64 && job.m * job.n == 1 && job.k % job.in_place().micro.lanes == 0;
}

Choice choose(const Job& job, bool any_path) {
  const i64 m = job.m, n = job.n, k = job.k;
  const Matrix &a = job.matrices[A], &b = job.matrices[B];
  if (is_packed(job.matrices)) {
    const int most_rows = job.micro().is_matrix_unit ? PACKED_ROWS_BESIDE_MATRIX_UNIT : PACKED_ROWS;
    return {any_path && m <= most_rows && k >= LONG_K ? &PACKED : &BLOCKED, false};
  }
  if (any_path) {
    if ((k >= LONG_K || are_short_dots(job)) && is_many_dots(job)) return {&DOTS, false};
    if (is_tiny(job)) return {&TINY, false};
    const Path* skinny = skinny_path(m, n, k, b.column, b.row);
    if (skinny != &ALONG && m <= SMALL_SIDE && n <= SMALL_SIDE && k <= SMALL_K) return {&SMALL, false};
    if (skinny) return {skinny, false};
    if (k >= LONG_K && (skinny = skinny_path(n, m, k, a.row, a.column))) return {skinny, true};
  }
  // As the left operand, weights with contiguous columns need no transposing, and are prefetched during the arithmetic.
  return {&BLOCKED, m <= job.micro().swapped_rows && n > m && b.row == 1 && k >= 4 * LONG_K};
}

// Returns the job's path, and puts it in the form which that takes.
const Path& prepare(Job& job, bool main_path) {
  if (job.gate) {
    describe_sides(job);
    if (const std::optional<Job> joined = woven(job); joined && !choose(*joined, !main_path).transposed) job = *joined;
  }
  const Choice choice = choose(job, !main_path);
  if (choice.transposed) job.swap_operands();
  return *choice.path;
}

}  // namespace

void run(const Problem& problem, const Matrices& matrices, Team team, Forced forced) {
  Job job = job_of(problem, matrices, forced.chosen_isa(), team);
  const Path& path = prepare(job, forced.main_path || problem.options.batch_invariant);
  path.run(job);
  const bool sums_all_alike = &path == &SMALL || &path == &TINY || &path == &DOTS;
  if (job.symmetric && !sums_all_alike) mirror(job);
}

double work_of(const Problem& problem) {
  const double m = problem.m, n = problem.n * (problem.gate ? 2 : 1), k = problem.k,
               batches = double(problem.batch[0]) * problem.batch[1];
  return batches * (m * n * k + MOVE_WORK * (m * k + k * n + m * n));
}

i64 dense_bytes_of_result(const Problem& x) {
  const Matrix& out = x.matrices[OUT];
  const std::pair<i64, i64> axes[] = {
      {x.n, out.column}, {x.m, out.row}, {x.batch[1], out.batch[1]}, {x.batch[0], out.batch[0]}};
  i64 elements = 1;
  for (const auto& [size, stride] : axes) elements *= size == 1 || stride == elements ? size : 0;
  return bytes_of(out.dtype, elements);
}

void multiply(const Problem& problem, int threads, Forced forced) {
  expect_writing(problem.matrices[OUT].data, dense_bytes_of_result(problem));
  const Team team = team_for(threads, work_of(problem));
  for_each_launch(problem, [&](const Matrices& matrices) { run(problem, matrices, team, forced); });
}

void reserve(const Problem& problem, int threads) {
  Team team = team_for(threads, work_of(problem));
  team.only_reserves = true;
  run(problem, problem.matrices, team, {});
}

std::string plan_name(const Problem& problem, Forced forced) {
  Job job = job_of(problem, problem.matrices, forced.chosen_isa(), {});
  const Path& path = prepare(job, forced.main_path || problem.options.batch_invariant);
  if (job.isa->base) {  // an extension is named only where it does the work
    Job plain = job;
    plain.isa = job.isa->base;
    const MicroKernel& used = &path == &BLOCKED ? job.micro() : &path == &SMALL ? small_micro(job) : plain.micro();
    if (used.multiply_panels == plain.micro().multiply_panels) job = plain;
  }
  return path.name + std::string(" ") + job.isa->name;
}

}  // namespace matmill::cpu
