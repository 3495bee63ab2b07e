// The programs of recent signatures, in bounded memory. Safe to use from several threads.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "runtime/program.h"
#include "runtime/signature.h"

namespace matmill {

// Two generations stand in for a least-recently-used list: when the young one is full, it replaces the old one, and
// only what was used in the meantime survives.
class ProgramCache {
 public:
  using Entry = std::shared_ptr<const Program>;

  Entry find(const Signature& signature) {
    const std::lock_guard lock(mutex_);
    if (const auto found = young_.find(signature); found != young_.end()) return found->second;
    const auto survivor = old_.extract(signature);
    if (!survivor) return nullptr;
    add(signature, survivor.mapped());
    return survivor.mapped();
  }

  void insert(const Signature& signature, Entry program) {
    const std::lock_guard lock(mutex_);
    add(signature, std::move(program));
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    young_.clear();
    old_.clear();
  }

  std::size_t size() {
    const std::lock_guard lock(mutex_);
    return young_.size() + old_.size();
  }

 private:
  static constexpr std::size_t GENERATION = 2048;  // a program takes about 3 kB

  void add(const Signature& signature, Entry program) {
    if (young_.size() >= GENERATION) old_ = std::exchange(young_, {});
    young_[signature] = std::move(program);
  }

  std::mutex mutex_;
  std::unordered_map<Signature, Entry, Signature::Hash> young_, old_;
};

}  // namespace matmill
