#include "runtime/list.h"

#include <numeric>

#include "runtime/error.h"
#include "runtime/overlap.h"

namespace matmill {
namespace {

// Makes the layouts of c, bias and out true of `other` too. Returns false, and changes nothing, if anything else
// differs.
bool narrow(Signature& signature, const Signature& other) {
  Signature rest = other;
  std::copy(signature.layouts + C, signature.layouts + OUT + 1, rest.layouts + C);
  if (!(rest == signature)) return false;
  for (int x = C; x <= OUT; ++x) {
    Layout& layout = signature.layouts[x];
    if (layout.order != other.layouts[x].order) layout.order = Order::strided;
    layout.aligned &= other.layouts[x].aligned && layout.order != Order::strided;
    layout.whole_vectors &= other.layouts[x].whole_vectors && layout.aligned;
    layout.repeats[2] &= other.layouts[x].repeats[2];
  }
  return true;
}

}  // namespace

Signature shared_signature(const Problem& problem) {
  Signature signature = signature_of(problem);
  signature.m = signature.n = signature.k = 0;
  const bool in_vectors = problem.k > 0 && signature.layouts[A].whole_vectors && signature.layouts[B].whole_vectors;
  for (int x = A; x <= OUT; ++x) {
    Layout& layout = signature.layouts[x];
    if (layout.order == Order::absent) continue;
    layout.on_cache_lines = layout.repeats[3] = false;
    layout.repeats[2] = x >= C && x <= BIAS && (layout.repeats[2] || problem.m == 1);
    if (x <= B && !in_vectors) layout = {layout.dtype, Order::strided, false, false, false, {}};
  }
  Grain& rows = signature.scales[0].grain[0];  // a stride of 0 makes the two alike
  if (rows == Grain::whole) rows = Grain::element;
  Grain& columns = signature.scales[1].grain[1];
  if (columns == Grain::whole) columns = scales_blocks(problem.matrices, B_SCALE) ? Grain::block : Grain::element;
  return signature;
}

void List::add(const Call& call) {
  for (Named x : {Named{"a", call.a}, Named{"b", call.b}}) {
    if (x->rank != 2) throw ValueError(x.has_shape() + ", but must be a matrix");
    if (std::max(x->shape[0], x->shape[1]) > LONGEST_IN_GROUPS)
      throw ValueError(x.has_shape() + ", but no dimension in a list may exceed 2^30");
  }
  Array result;
  check(call, result);
  const Problem& problem = problems.emplace_back(listed(call, call.out ? *call.out : result));
  const Problem& first = problems.front();
  if (problem.device != first.device)
    throw ValueError(Named{"a", call.a}.is_on() + ", unlike problem 0; move all the tensors to one device");
  const Named named[] = {{"a", call.a}, {"b", call.b}, {"c", call.c}, {"bias", call.bias}, {"out", call.out}};
  for (int x = A; x <= OUT; ++x)
    if (problem.matrices[x].dtype != first.matrices[x].dtype)
      throw TypeError(named[x].has_dtype() + ", but has " + name_of(first.matrices[x].dtype) +
                      " in problem 0; the types are one for all the problems");
  has_outs_ = call.out;
  if (!call.out) return;
  // An addend that is its own problem's `out` is read just before it is written, and no other `out` may meet it.
  for (const Array* x : {call.a, call.b, call.a_scale, call.b_scale, call.reads_c() ? call.c : nullptr, call.bias})
    if (x && !x->empty() && !((x == call.c || x == call.bias) && same_view(*x, *call.out)))
      inputs_.push_back(span_of(*x));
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
  for (Table& table : tables)
    std::sort(table.problems.begin(), table.problems.end(),
              [](const Problem* p, const Problem* q) { return p->k != q->k ? p->k > q->k : p < q; });
  return tables;
}

}  // namespace matmill
