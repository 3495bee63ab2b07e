#include "capi/plan.h"

#include "capi/failure.h"
#include "capi/plan_source.h"
#include "cpu/multiply.h"
#include "runtime/record.h"

using namespace matmill;
using capi::Failure;

namespace {

constexpr std::uintptr_t WORKSPACE_ALIGNMENT = 256;
constexpr double TOO_MUCH_WORKSPACE = 0x1p60;

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

void check_device(Device device) {
  if (device == CPU) return;
  std::string fault;
  try {
    const int count = device < 0 ? 0 : driver::gpu_count();
    if (device >= 0 && device < count) return;
    fault =
        device < 0 ? "it must be MATMILL_CPU or the index of a GPU" : "there are " + std::to_string(count) + " GPUs";
  } catch (const RuntimeError& error) {
    fault = error.what();
  }
  throw Failure(MATMILL_BAD_DEVICE, "device is " + std::to_string(device) + ", but " + fault);
}

}  // namespace

matmill_plan::matmill_plan(const matmill_product& product, Device device, int threads) : product_(product) {
  check_device(device);
  const Call call = product_.call_on(device);
  variants_ = variants_of(call);
  c_is_like_out_ = call[C] && same_view(*call[C], *call[OUT]);
  record_product(call, true, variants_.back().problem);

  std::vector<Request> requests;
  for (const auto& [problem, own] : variants_) {
    requests.insert(requests.end(), own.begin(), own.end());
    if (device == CPU && !problem.empty()) cpu::reserve(problem, threads);
  }
  programs_ = capi::find_programs(requests, device);
  for (std::size_t i = 0; i < programs_.size(); ++i) {
    const i64 bytes = programs_[i]->workspace_bytes(variants_[i / 2].problem);
    if (bytes < 0 || bytes >= TOO_MUCH_WORKSPACE) throw Failure(MATMILL_TOO_LARGE, "the workspace's size overflows");
    if (bytes) workspace_bytes_ = std::max<std::size_t>(workspace_bytes_, bytes + WORKSPACE_ALIGNMENT);
  }
}

void matmill_plan::check_pointers(const Pointers& pointers, bool reads_c) const {
  const auto& tensors = product_.tensors;
  for (int x = 0; x < OPERANDS; ++x) {
    const char* name = OPERAND_INFO[x].name;
    if (!tensors[x] && pointers[x])
      throw Failure(MATMILL_BAD_VALUE, name + std::string(" is given, but the product was described without it"));
    if (!tensors[x] || tensors[x]->empty() || (x == C && !reads_c)) continue;
    capi::require_pointer(pointers[x], name);
    if (address_of(pointers[x]) & (bytes_of(tensors[x]->dtype) - 1))
      throw Failure(MATMILL_BAD_VALUE, std::string("the address of ") + name + " is not a multiple of the size of " +
                                           name_of(tensors[x]->dtype));
  }
  for (int x = 0; x < OPERANDS; ++x) {
    if (!tensors[x] || x == OUT || (x == C && (!reads_c || (c_is_like_out_ && pointers[C] == pointers[OUT])))) continue;
    if (share_memory(*tensors[OUT], pointers[OUT], *tensors[x], pointers[x]))
      throw Failure(MATMILL_OVERLAP, std::string("out overlaps ") + OPERAND_INFO[x].name +
                                         "; it needs its own memory, unless it is c, with the same description");
  }
}

void matmill_plan::check_workspace(const Pointers& pointers, bool reads_c, void* workspace, std::size_t bytes) const {
  if (bytes < workspace_bytes_)
    throw Failure(MATMILL_SHORT_WORKSPACE, "the workspace has " + std::to_string(bytes) +
                                               " bytes, but the plan needs " + std::to_string(workspace_bytes_));
  capi::require_pointer(workspace, "the workspace");
  Array used;
  used.data = nullptr, used.dtype = DType::int8, used.rank = 1, used.shape[0] = workspace_bytes_, used.strides[0] = 1;
  for (int x = 0; x < OPERANDS; ++x)
    if (product_.tensors[x] && (x != C || reads_c) && share_memory(used, workspace, *product_.tensors[x], pointers[x]))
      throw Failure(MATMILL_OVERLAP, std::string("the workspace overlaps ") + OPERAND_INFO[x].name);
}

void matmill_plan::execute(const Pointers& pointers, double alpha, double beta, void* workspace,
                           std::size_t workspace_bytes, void* stream, int threads) const {
  const bool reads_c = product_.tensors[C] && beta != 0;
  check_pointers(pointers, reads_c);
  if (workspace_bytes_) check_workspace(pointers, reads_c, workspace, workspace_bytes);
  const Variant& variant = variants_[reads_c];
  Problem problem = variant.problem;
  problem.alpha = alpha, problem.beta = reads_c ? beta : 0;
  if (problem.matrices[OUT].dtype == DType::int32) check_whole_factors(problem.alpha, problem.beta);
  if (problem.empty()) return;

  Pointers ordered = pointers;
  if (problem.transposed) swap_partners(ordered);
  for (int x = 0; x < OPERANDS; ++x)
    if (problem.matrices[x].present) problem.matrices[x].data = static_cast<char*>(const_cast<void*>(ordered[x]));
  if (problem.device == CPU) return cpu::multiply(problem, threads);

  bool falls_back = false;
  for (int x = 0; x < OPERANDS; ++x)
    falls_back |= variant.requests[0].signature.layouts[x].aligned && address_of(ordered[x]) % 16 != 0;
  const std::uintptr_t aligned = (address_of(workspace) + WORKSPACE_ALIGNMENT - 1) & -WORKSPACE_ALIGNMENT;
  programs_[2 * reads_c + falls_back]->launch(problem, reinterpret_cast<void*>(aligned), stream);
}
