#include "python/prepared_list.h"

namespace nb = nanobind;

namespace matmill::python {

std::optional<PreparedList> PreparedList::of(const std::vector<Problem>& problems, const std::vector<Table>& tables,
                                             const Allocator& allocate) {
  PreparedList list;
  if (problems.front().device == CPU) {
    list.on_cpu_ = problems, list.bytes_ = problems.size() * sizeof(Problem);
    return list;
  }
  std::vector<i64> words;
  for (const Table& table : tables) {
    const ProgramCache::Entry program = program_for(table.signature);
    if (!program) return {};
    const Problem summary = table.write(program->tile[0], program->tile[1], words);
    Array workspace;
    const nb::object owner = make_workspace(*program, summary, allocate, workspace);
    const driver::Stream stream = current_stream(summary.device);
    list.launches_.push_back({program, summary, workspace.data, owner});
    list.bytes_ += sizeof(Launch) + bytes_of(workspace.dtype, workspace.shape[0]);
    const nb::gil_scoped_release unlocked;
    program->send(summary, workspace.data, stream, words);
  }
  return list;
}

driver::Stream PreparedList::run() const {
  if (launches_.empty()) return run_on_cpu(on_cpu_), nullptr;
  const driver::Stream stream = current_stream(launches_.front().summary.device);
  const nb::gil_scoped_release unlocked;
  for (const Launch& each : launches_) each.program->launch(each.summary, each.workspace, stream);
  return stream;
}

nb::list PreparedList::tables() const {
  nb::list owners;
  for (const Launch& each : launches_) owners.append(each.owner);
  return owners;
}

}  // namespace matmill::python
