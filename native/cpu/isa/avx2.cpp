// x86-64 with AVX2, FMA and F16C. The tile takes 12 of the 16 registers.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernels.h"

MATMILL_BEGIN_TARGET("avx2,fma,f16c")

constexpr int VECTOR_BYTES = 32, TILE_ROWS = 6, TILE_VECTORS = 2;
constexpr int DEPTH_BYTES = 2 << 10, PANEL_BYTES = 256 << 10;
#include "cpu/simd/vectors.h"

namespace matmill::cpu {
namespace {

MATMILL_INLINE F32 multiply_add(F32 x, F32 y, F32 sum) { return _mm256_fmadd_ps(x, y, sum); }
MATMILL_INLINE F64 multiply_add(F64 x, F64 y, F64 sum) { return _mm256_fmadd_pd(x, y, sum); }
MATMILL_INLINE U32 multiply_add_pairs(U32 x, U32 y, U32 sum) {
  sum += U32(_mm256_madd_epi16(__m256i(x), __m256i(y)));
  asm("" : "+x"(sum));  // or the compiler regroups the additions of an unrolled loop, and runs out of registers
  return sum;
}
MATMILL_INLINE F32 from_float16(U16 x) { return _mm256_cvtph_ps(__m128i(x)); }
MATMILL_INLINE U16 to_float16(F32 x) { return U16(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
MATMILL_INLINE U32 zero_extend(U16 x) { return U32(_mm256_cvtepu16_epi32(__m128i(x))); }
MATMILL_INLINE U16 load_int8(const char* data) { return U16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<i64>(data)))); }
MATMILL_INLINE U32 load_int8_pairs(const char* data) { return U32(_mm256_cvtepi8_epi16(__m128i(load<U16>(data)))); }

}  // namespace
}  // namespace matmill::cpu

#include "cpu/simd/table.h"

MATMILL_END_TARGET

constexpr matmill::cpu::KernelTable matmill::cpu::AVX2 = TABLE;
#endif
