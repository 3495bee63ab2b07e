#include "cpu/isas.h"

namespace matmill::cpu {
namespace {

std::vector<Isa> detect() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  __builtin_cpu_init();  // its checks include that the operating system saves the registers
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // no such CPU lacks F16C
#ifdef MATMILL_EMULATED_INTRINSICS
  const bool avx512 = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
#endif
  if (avx512) isas.push_back({"avx512", &AVX512});
  if (avx2) isas.push_back({"avx2", &AVX2});
#elif defined(__aarch64__)
  isas.push_back({"neon", &NEON});
#endif
  isas.push_back({"portable", &PORTABLE});
  return isas;
}

// Never destroyed, as other threads may still be multiplying while the process exits.
const std::vector<Isa>& usable = *new std::vector<Isa>(detect());

}  // namespace

const std::vector<Isa>& usable_isas() { return usable; }

}  // namespace matmill::cpu
