// Describes a gated product to the paths. They multiply one side after the other, and its Finish joins the two.
#include "cpu/paths.h"

namespace matmill::cpu {

void describe_sides(Job& job) {
  for (int x = 0; x < OPERANDS; ++x)
    if (!job.gate.doubles(x)) job.matrices[x].batch[0] = 0;
  if (job.gate.slopes)
    job.matrices[SLOPES] = {job.gate.slopes, {job.n, 0}, 2 * job.n, 1, job.matrices[OUT].dtype, true, {}};
}

// One side alone would take every second element of such a weight, which no kernel does in vectors.
std::optional<Job> woven(Job job) {
  if (is_packed(job.matrices)) return {};
  job.weave = job.matrices[B].column == 2 * job.matrices[B].batch[0] ? 1 : -1;
  for (Operand operand : {B, B_SCALE}) {
    if (operand == B_SCALE && !scales_blocks(job.matrices, B_SCALE)) continue;  // the epilogue reads it
    Matrix& x = job.matrices[operand];
    if (x.column != 2 * job.weave * x.batch[0] || x.group_size[1] == SCALE_BLOCK) return {};
    if (job.weave < 0) x.advance(x.batch[0]);
    x.column /= 2;
  }
  job.n *= 2;
  return job;
}

}  // namespace matmill::cpu
