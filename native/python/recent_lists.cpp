#include "python/recent_lists.h"

#include <cstring>

namespace matmill::python {
namespace {

constexpr std::size_t MOST_LISTS = 16, MOST_PROBLEMS = 1 << 14;  // of all the lists; a problem takes 1 kB
constexpr int KEY_WORDS = 5;                                     // of an array

std::vector<std::unique_ptr<PlannedList>> recent;  // the latest last; the GIL guards them

i64 bits_of(double x) {
  i64 bits;
  return std::memcpy(&bits, &x, sizeof bits), bits;
}

}  // namespace

ListSettings settings_of(const Call& first) {
  static_assert(sizeof(Options) <= sizeof(i64) && std::has_unique_object_representations_v<Options>);
  i64 present = 0, options = 0;
  for (int x = 0; x < OPERANDS; ++x) present |= bool(first[x]) << x;
  std::memcpy(&options, &first.options, sizeof first.options);
  const i64 out_dtype = first.out_dtype ? i64(*first.out_dtype) : -1;
  return {present, options, out_dtype, bits_of(first.alpha), bits_of(first.beta), i64(first.activation), first.linear};
}

std::vector<Operand> operands_of(const Call& first) {
  std::vector<Operand> operands;
  operands.reserve(OPERANDS);
  for (int x = 0; x < OPERANDS; ++x)
    if (first[x]) operands.push_back(Operand(x));
  return operands;
}

Survey::Survey(const Call& first, std::size_t count) : operands_(operands_of(first)) {
  const ListSettings settings = settings_of(first);
  const std::size_t arrays = count * operands_.size();
  key_.reserve(settings.size() + KEY_WORDS * arrays);
  addresses_.reserve(arrays), outs_.reserve(count), inputs_.reserve(arrays);
  key_.assign(settings.begin(), settings.end());
}

bool Survey::add(const Call& call) {
  for (Operand operand : operands_) {
    const Array& x = *call[operand];
    if (x.rank > 2) return false;
    const i64 remainder = reinterpret_cast<std::uintptr_t>(x.data) % SIGNATURE_ALIGNMENT;
    key_.push_back(i64(x.device + 1) << 24 | i64(x.dtype) << 16 | x.rank << 8 | remainder);
    bool is_empty = false;
    for (int d = 0; d < x.rank; ++d) key_.push_back(x.shape[d]), key_.push_back(x.strides[d]), is_empty |= !x.shape[d];
    addresses_.push_back(x.data);
    if (!call[OUT] || is_empty || (OPERAND_INFO[operand].is_elementwise() && same_view(x, *call[OUT]))) continue;
    (operand == OUT ? outs_ : inputs_).push_back(span_of(x));
  }
  return true;
}

bool Survey::outs_are_apart() {
  if (outs_.empty()) return true;
  std::sort(outs_.begin(), outs_.end(), [](const Span& p, const Span& q) { return p.begin < q.begin; });
  bool meet = false;
  for (std::size_t i = 1; i < outs_.size(); ++i) meet |= outs_[i].begin < outs_[i - 1].end;
  for (const Span& input : inputs_) {
    const Span* last = outs_.data();  // that begins before the input ends, found without a branch
    for (std::size_t count = outs_.size(); count > 1; count -= count / 2)
      last += last[count / 2].begin < input.end ? count / 2 : 0;
    meet |= (last->begin < input.end) & (input.begin < last->end);
  }
  return !meet;
}

std::unique_ptr<PlannedList> Survey::take() const {
  const auto found = std::find_if(recent.rbegin(), recent.rend(), [&](const auto& x) { return x->key == key_; });
  if (found == recent.rend()) return nullptr;
  std::unique_ptr<PlannedList> planned = std::move(*found);
  recent.erase(std::next(found).base());
  char* const* address = addresses_.data();
  for (Problem& problem : planned->list.problems)
    for (Operand x : operands_) {
      if (problem.matrices[x].present) problem.matrices[x].data = *address;
      ++address;
    }
  return planned;
}

void Survey::keep(std::unique_ptr<PlannedList> planned) {
  if (planned->list.problems.size() > MOST_PROBLEMS) return;
  planned->key = std::move(key_);
  recent.push_back(std::move(planned));
  std::size_t problems = 0;
  for (const auto& each : recent) problems += each->list.problems.size();
  for (; problems > MOST_PROBLEMS || recent.size() > MOST_LISTS; recent.erase(recent.begin()))
    problems -= recent.front()->list.problems.size();
}

}  // namespace matmill::python
