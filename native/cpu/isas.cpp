#include "cpu/isas.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace matmill::cpu {
namespace {

#if defined(__x86_64__)
constexpr Isa WITH_AVX2 = {"avx2", &AVX2}, WITH_AVX512 = {"avx512", &AVX512};

// Its table is never destroyed.
Isa extended(const char* name, const Isa& base, const Extension& extension) {
  KernelTable* const table = new KernelTable(*base.kernels);
  for (MicroKernel& micro : table->micro.entries)
    micro.panel_bytes = std::max(micro.panel_bytes, extension.panel_bytes);
  for (const auto& [dtype, micro, packer] : extension.entries) {
    if (!micro.multiply_panels) continue;
    table->micro[dtype] = micro;
    table->packers[dtype][micro.packed] = packer;
  }
  for (std::size_t codes = 0; codes < std::size(DTYPES); ++codes)
    if (const Packer& decoder = extension.decoders[DType(codes)]; decoder.decode_panels)
      table->packers[DType(codes)][extension.entries[0].micro.packed] = decoder;
  return {name, table, &base};
}

// Linux lets a process use the tiles only once it has asked. That holds for all its threads, and for its forks.
bool may_use_amx() {
#if defined(MATMILL_EMULATED_TILES)
  return true;
#elif defined(__linux__)
  constexpr unsigned BF16_TILE_AND_INT8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr long REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & BF16_TILE_AND_INT8) == BF16_TILE_AND_INT8 &&
         __builtin_cpu_supports("avx512bf16") && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
  return false;
#endif
}
#endif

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
  if (avx512 && may_use_amx()) isas.push_back(extended("amx", WITH_AVX512, AMX));
  // Intel's cores multiply pairs of bfloat16 more slowly than they multiply float32.
  if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"))
    isas.push_back(extended("avx512bf16", WITH_AVX512, AVX512_BF16));
  if (avx512) isas.push_back(WITH_AVX512);
  if (avx2 && __builtin_cpu_supports("avxvnni")) isas.push_back(extended("avxvnni", WITH_AVX2, AVX_VNNI));
  if (avx2) isas.push_back(WITH_AVX2);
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

bool gains_by_prefetching_batches() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace matmill::cpu
