// A checked list whose tables stay on the GPU, so that running it only launches the products.
#pragma once

#include "python/bindings.h"
#include "runtime/list.h"

namespace matmill::python {

// It owns Python objects, so it is made and destroyed with the GIL.
class PreparedList {
 public:
  // Enqueues the upload of `tables`, which are those of `problems` unless they are on the CPU. Returns nothing if only
  // Triton's own launcher can run one of them.
  static std::optional<PreparedList> of(const std::vector<Problem>& problems, const std::vector<Table>& tables,
                                        const Allocator& allocate);

  // On the current stream, which it returns. That is null on the CPU.
  driver::Stream run() const;

  nanobind::list tables() const;

  std::size_t bytes() const { return bytes_; }  // that it holds, on the host and on the GPU

 private:
  struct Launch {
    ProgramCache::Entry program;
    Problem summary;
    char* workspace;
    nanobind::object owner;
  };

  std::vector<Problem> on_cpu_;
  std::vector<Launch> launches_;
  std::size_t bytes_ = 0;
};

}  // namespace matmill::python
