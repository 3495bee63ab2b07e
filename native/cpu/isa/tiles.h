// The instructions of AMX. The compiler's own intrinsics do not tell it which memory they touch.
// The tests replace this header with an emulation.
#pragma once

namespace matmill::cpu {
namespace {

MATMILL_INLINE void configure_tiles(const void* shapes) { asm volatile("ldtilecfg (%0)" ::"r"(shapes) : "memory"); }
MATMILL_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int TILE>
MATMILL_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"n"(TILE));
}

template <int TILE>
MATMILL_INLINE void load_tile(const char* data, i64 pitch) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(data), "r"(pitch), "n"(TILE) : "memory");
}

// For what need not stay in the L1 cache.
template <int TILE>
MATMILL_INLINE void stream_tile(const char* data, i64 pitch) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(data), "r"(pitch), "n"(TILE) : "memory");
}

template <int TILE>
MATMILL_INLINE void store_tile(char* data, i64 pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(data), "r"(pitch), "n"(TILE) : "memory");
}

template <Word WORD, int SUMS, int LEFT, int RIGHT>
MATMILL_INLINE void multiply_tiles() {
  if constexpr (WORD == Word::int8_quad) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(SUMS), "n"(LEFT), "n"(RIGHT));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(SUMS), "n"(LEFT), "n"(RIGHT));
  }
}

// The lanes of x and then of y, in bfloat16. This one is AVX-512 BF16's, which comes with AMX.
MATMILL_INLINE U32 round_both(F32 x, F32 y) {
  U32 both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(x), "v"(y));
  return both;
}

}  // namespace
}  // namespace matmill::cpu
