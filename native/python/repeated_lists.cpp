#include "python/repeated_lists.h"

#include <cstring>

namespace nb = nanobind;

namespace matmill::python {
namespace {

constexpr std::size_t MOST_LISTS = 64, MOST_BYTES = 16 << 20;  // of all the lists; one may have a quarter

// The latest distinct hashes. A wrong answer only costs time.
class Seen {
 public:
  // Returns whether it was among them before.
  bool add(std::uint64_t hash) {
    if (std::find(hashes_, std::end(hashes_), hash) != std::end(hashes_)) return true;
    return hashes_[added_++ % MOST_LISTS] = hash, false;
  }

 private:
  std::uint64_t hashes_[MOST_LISTS] = {};
  std::size_t added_ = 0;
};
Seen first_problems, whole_lists;  // the GIL guards them

std::uint64_t mixed(std::uint64_t hash, std::uint64_t word) { return 1000003 * hash + word + (word >> 32); }

}  // namespace

struct Snapshot::Kept {
  Snapshot snapshot;
  std::shared_ptr<const PreparedList> list;  // shared with any thread that is launching it

  std::size_t bytes() const { return list->bytes() + snapshot.states_.size() * sizeof(known::State); }
};

// The oldest comes first. They are never destroyed, as Python is gone by then.
std::vector<Snapshot::Kept>& Snapshot::kept() {
  static auto& lists = *new std::vector<Kept>;
  return lists;
}

std::optional<Snapshot> Snapshot::of(const Reader& call, const std::vector<Operand>& operands, bool gradients) {
  if (!call[OUT] || !call.allocator.makes_tensors()) return {};
  const Device device = call[A]->device;
  Snapshot snapshot;
  for (Operand x : operands)
    snapshot.first_hash_ = mixed(snapshot.first_hash_, reinterpret_cast<std::uintptr_t>(call[x]->data));
  const auto starts_alike = [&](const Kept& other) { return other.snapshot.first_hash_ == snapshot.first_hash_; };
  if (!first_problems.add(snapshot.first_hash_) && std::none_of(kept().begin(), kept().end(), starts_alike)) return {};
  snapshot.settings_ = settings_of(call);
  snapshot.stream_ = device == CPU ? nullptr : current_stream(device);
  if (driver::may_be_capturing(snapshot.stream_)) return {};
  const std::size_t count = nb::len(call.field(A));
  snapshot.states_.resize(count * operands.size());
  known::State* state = snapshot.states_.data();
  for (Operand operand : operands)
    for (std::size_t index = 0; index < count; ++index, ++state) {
      const nb::handle x = PyTuple_GET_ITEM(call.field(operand).ptr(), index);
      if (!has_ordinary_type(x) || !known::read_state(x, *state) || (gradients && requires_grad(x))) return {};
      snapshot.hash_ =
          mixed(snapshot.hash_, state->data + state->offset + 65599ull * state->shape[0] + state->shape[1]);
    }
  for (i64 setting : snapshot.settings_) snapshot.hash_ = mixed(snapshot.hash_, setting);
  return snapshot;
}

std::shared_ptr<const PreparedList> Snapshot::find() const {
  for (const auto& [other, list] : kept())
    if (other.hash_ == hash_ && other.settings_ == settings_ && other.stream_ == stream_ &&
        other.states_.size() == states_.size() &&
        std::memcmp(other.states_.data(), states_.data(), states_.size() * sizeof(known::State)) == 0)
      return list;
  return nullptr;
}

bool Snapshot::is_back() const { return whole_lists.add(hash_); }

bool Snapshot::agrees(const Reader& call, const std::vector<Operand>& operands, std::size_t index) const {
  const std::size_t count = states_.size() / operands.size();
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const nb::handle x = PyTuple_GET_ITEM(call.field(operands[i]).ptr(), index);
    if (!known::confirms(x, states_[i * count + index], *call[operands[i]])) return false;
  }
  return true;
}

// A table's memory goes back to torch's allocator, which hands it out again only to later work on the same stream.
void Snapshot::keep(PreparedList list) && {
  Kept latest{std::move(*this), std::make_shared<const PreparedList>(std::move(list))};
  if (latest.bytes() > MOST_BYTES / 4) return;
  std::vector<Kept>&lists = kept(), dropped;  // freed last, as freeing a tensor may let another thread in
  lists.push_back(std::move(latest));
  std::size_t bytes = 0;
  for (const Kept& each : lists) bytes += each.bytes();
  for (; bytes > MOST_BYTES || lists.size() > MOST_LISTS; lists.erase(lists.begin())) {
    bytes -= lists.front().bytes();
    dropped.push_back(std::move(lists.front()));
  }
}

std::size_t Snapshot::count() { return kept().size(); }

void Snapshot::forget_all() { std::exchange(kept(), {}); }

}  // namespace matmill::python
