#include "runtime/list.h"

#include <numeric>

#include "runtime/error.h"
#include "runtime/overlap.h"

namespace matmill {
namespace {

// Makes the layouts of the result and the elementwise operands true of `other` too. Returns false, and changes nothing,
// if anything else differs.
bool narrow(Signature& signature, const Signature& other) {
  Signature rest = other;
  for (int x = 0; x < OPERANDS; ++x)
    if (OPERAND_INFO[x].has_shape_of_result()) rest.layouts[x] = signature.layouts[x];
  if (!(rest == signature)) return false;
  for (int x = 0; x < OPERANDS; ++x) {
    if (!OPERAND_INFO[x].has_shape_of_result()) continue;
    Layout& layout = signature.layouts[x];
    if (layout.order != other.layouts[x].order) layout.order = Order::strided;
    layout.aligned &= other.layouts[x].aligned && layout.order != Order::strided;
    layout.whole_vectors &= other.layouts[x].whole_vectors && layout.aligned;
    layout.repeats[2] &= other.layouts[x].repeats[2];
  }
  return true;
}

// Rounds the count of a table's results up to one of a few values, as each needs a plan.
i64 range_of_results(const Table& table) {
  constexpr i64 LEAST = 1 << 20, MOST = 1 << 24;
  i64 results = 0, top = LEAST;
  for (const Problem* problem : table.problems) results = std::min(results + problem->m * problem->n, MOST);
  while (top < results) top *= 2;
  return top;
}

}  // namespace

Signature shared_signature(const Problem& problem) {
  Signature signature = signature_of(problem);
  signature.m = signature.n = signature.k = 0;
  const bool in_vectors = problem.k > 0 && signature.layouts[A].whole_vectors && signature.layouts[B].whole_vectors;
  for_each_operand([&](Operand x, const OperandInfo& info) {
    Layout& layout = signature.layouts[x];
    if (layout.order == Order::absent) return;
    layout.on_cache_lines = layout.repeats[3] = false;
    layout.repeats[2] = info.is_elementwise() && (layout.repeats[2] || problem.m == 1);
    if (info.role == Role::factor && !in_vectors) layout = Layout::strided(layout.dtype);
    if (info.role != Role::scale) return;
    // With its stride of 0, a whole axis is read like any other. Blocks of b are the cheaper for a kernel.
    GroupSize& across_k = layout.group_size[factor_of(x) == A ? 0 : 1];
    if (across_k == WHOLE_AXIS) across_k = factor_of(x) == B && scales_blocks(problem.matrices, x) ? SCALE_BLOCK : 1;
  });
  return signature;
}

void List::add(const Call& call) {
  for (Named x : {call.named(A), call.named(B)}) {
    if (x->rank != 2) throw ValueError(x.has_shape() + ", but must be a matrix");
    if (std::max(x->shape[0], x->shape[1]) > LONGEST_IN_GROUPS)
      throw ValueError(x.has_shape() + ", but no dimension in a list may exceed 2^30");
  }
  Array result;
  check(call, result);
  const Problem& problem = problems.emplace_back(listed(call, call[OUT] ? *call[OUT] : result));
  const Problem& first = problems.front();
  if (problem.device != first.device)
    throw ValueError(call.named(A).is_on() + ", unlike problem 0; move all the tensors to one device");
  has_outs_ = call[OUT];
  for_each_operand([&](Operand x, const OperandInfo& info) {
    if (info.has_layout() && problem.matrices[x].dtype != first.matrices[x].dtype)
      throw TypeError(call.named(x).has_dtype() + ", but has " + name_of(first.matrices[x].dtype) +
                      " in problem 0; the types are one for all the problems");
    // An addend that is its own problem's `out` is read just before it is written, and no other `out` may meet it.
    if (has_outs_ && call.reads(x) && !call[x]->empty() && !(info.is_elementwise() && same_view(*call[x], *call[OUT])))
      inputs_.push_back(span_of(*call[x]));
  });
}

std::vector<std::size_t> List::without_a_place() const {
  if (!has_outs_) {
    std::vector<std::size_t> all(problems.size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  std::vector<Written> outs;
  outs.reserve(problems.size());
  for (const Problem& x : problems)
    if (!x.empty()) outs.push_back({std::size_t(&x - problems.data()), x.matrices[OUT], x.m, x.n});
  return in_the_way(std::move(outs), inputs_);
}

void List::describe_result(std::size_t index, Array& result) const {
  const Problem& problem = problems[index];
  result.dtype = problem.matrices[OUT].dtype;
  result.device = problem.device;
  result.rank = 2;
  result.shape[0] = problem.m, result.shape[1] = problem.n;
  result.make_contiguous();
}

void List::place(std::size_t index, const Array& result) {
  Problem& problem = problems[index];
  Matrix& out = problem.matrices[OUT];
  out.data = result.data, out.row = problem.n, out.column = 1;
  settle_unit_axes(out, problem.m, problem.n);
}

Problem Table::write(i64 tile_m, i64 tile_n, std::vector<i64>& words) const {
  words.clear();
  i64 tiles = 0;
  for (const Problem* problem : problems) {
    words.insert(words.end(), {tiles, problem->m, problem->n, problem->k});
    for (const Matrix& x : problem->matrices)
      if (x.present) words.insert(words.end(), {reinterpret_cast<i64>(x.data), x.row, x.column});
    tiles += ceil_div(problem->m, tile_m) * ceil_div(problem->n, tile_n);
  }
  Problem summary = *problems.front();
  summary.batch[1] = problems.size(), summary.m = tiles;
  return summary;
}

std::vector<Table> tables_of(const std::vector<Problem>& problems) {
  std::vector<Table> tables;
  for (const Problem& problem : problems) {
    if (problem.empty()) continue;
    const Signature signature = shared_signature(problem);
    auto table = tables.begin();
    while (table != tables.end() && !narrow(table->signature, signature)) ++table;
    (table == tables.end() ? tables.emplace_back(Table{signature, {}}) : *table).problems.push_back(&problem);
  }
  for (Table& table : tables) {
    std::sort(table.problems.begin(), table.problems.end(),
              [](const Problem* p, const Problem* q) { return p->k != q->k ? p->k > q->k : p < q; });
    table.signature.m = range_of_results(table);
  }
  return tables;
}

}  // namespace matmill
