// x86-64 with AVX-512 BF16, whose main path multiplies bfloat16 and int8 unwidened. All else is that of AVX-512.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernels.h"

MATMILL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")

constexpr int VECTOR_BYTES = 64, TILE_ROWS = 6, TILE_VECTORS = 4;
constexpr int DEPTH_BYTES = 2 << 10, PANEL_BYTES = 512 << 10;
#include "cpu/isa/avx512.h"
#include "cpu/simd/tile.h"
#include "cpu/simd/unwidened.h"

namespace matmill::cpu {
namespace {

using Pairs = BFloat16Pairs<1>;

struct Dots : WordFormat<std::uint32_t> {
  using Sums = F32;
  static MATMILL_INLINE F32 accumulate(V x, V y, F32 sum) { return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(y)); }
};

MATMILL_INLINE U32 round_both(F32 x, F32 y) { return U32(_mm512_cvtne2ps_pbh(y, x)); }

using Quads = Int8Quads<1>;

// The instruction wants one unsigned factor, so the bytes of b are read as 128 more than they are.
constexpr std::uint32_t TOP_BITS = 0x80808080;

struct OffsetDots : WordFormat<std::uint32_t> {
  static MATMILL_INLINE V read(const char* data) { return load<V>(data) ^ TOP_BITS; }
  static MATMILL_INLINE V accumulate(V x, V y, V sum) {
    return V(_mm512_dpbusd_epi32(__m512i(sum), __m512i(y), __m512i(x)));
  }
};

// Each sum then has 128 times the sum of its row of a too much. The accumulators wrap, so taking that off is exact.
void multiply_quads(int rows, int columns, int depth, Words a, const char* panels, Accumulators acc, bool add,
                    const Ahead& ahead) {
  multiply_panels<OffsetDots>(rows, columns, depth, a, panels, acc, add, ahead);
  for (; rows > 0; --rows, a = a.from(1), acc = acc.from(1)) {
    U32 sums = {};
    for (int k = 0; k < depth; k += LANES) {
      const U32 words = gather_along<WordFormat<std::uint32_t>>(a.data + 4 * k, 4, depth - k);
      sums = OffsetDots::accumulate(words, splat<U32>(TOP_BITS), sums);
    }
    const std::uint32_t excess = sum_of_lanes(sums);
    for (int j = 0; j < columns; j += LANES) store(acc.data + 4 * j, load<U32>(acc.data + 4 * j) - excess);
  }
}

constexpr Extension changes() {
  MicroKernel pairs = micro_kernel<Pairs, Dots>(), quads = sizes_of<Quads>();
  pairs.round_sums = round_sums<round_both>;
  quads.multiply_panels = multiply_quads;
  return {{{DType::bfloat16, pairs, PACKER<Pairs>}, {DType::int8, quads, PACKER<Quads>}}, {}};
}

constexpr Extension CHANGES = changes();

}  // namespace
}  // namespace matmill::cpu

MATMILL_END_TARGET

constexpr matmill::cpu::Extension matmill::cpu::AVX512_BF16 = CHANGES;
#endif
