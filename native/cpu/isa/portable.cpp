// Any little-endian CPU. The tile takes 12 of the 16 registers that the oldest x86-64 has.
#include "cpu/kernels.h"

constexpr int VECTOR_BYTES = 16, TILE_ROWS = 6, TILE_VECTORS = 2;
constexpr int DEPTH_BYTES = 2 << 10, PANEL_BYTES = 128 << 10;
#include "cpu/simd/vectors.h"

namespace matmill::cpu {
namespace {

using I16 = Vector<std::int16_t>;
constexpr std::uint32_t REBIAS = (127 - 15) << 23;  // between the exponents of float32 and float16

MATMILL_INLINE F32 multiply_add(F32 x, F32 y, F32 sum) { return sum + x * y; }
MATMILL_INLINE F64 multiply_add(F64 x, F64 y, F64 sum) { return sum + x * y; }

// The words hold int8 values, so each product fits in 16 bits.
MATMILL_INLINE U32 multiply_add_pairs(U32 x, U32 y, U32 sum) {
  const U32 products = U32(I16(x) * I16(y));
  return sum + U32((I32(products << 16) >> 16) + (I32(products) >> 16));
}

MATMILL_INLINE U32 zero_extend(U16 x) { return convert<U32>(x); }
MATMILL_INLINE U16 load_int8(const char* data) { return convert<U16>(load<I8>(data)); }
MATMILL_INLINE U32 load_int8_pairs(const char* data) {
  return U32(convert<I16>(load<Vector<std::int8_t, 2 * LANES>>(data)));
}

MATMILL_INLINE F32 from_float16(U16 x) {
  const U32 bits = zero_extend(x);
  const I32 size = I32(bits & 0x7fff);
  const U32 normal = (U32(size) << 13) + REBIAS + (U32(size >= 0x7c00) & REBIAS);
  return F32((size < 0x400 ? U32(convert<F32>(size) * 0x1p-24f) : normal) | (bits & 0x8000) << 16);
}

MATMILL_INLINE U16 to_float16(F32 x) {
  const U32 wide = U32(x) & 0x7fffffff;
  const F32 size = F32(wide);
  // The last bit of 0.5 is worth one subnormal step, so the addition rounds.
  const U32 subnormal = U32(size + 0.5f) - U32(splat<F32>(0.5f));
  const U32 normal = (wide - REBIAS + 0xfff + (wide >> 13 & 1)) >> 13;
  const U32 beyond = 0x7c00 | (U32(x != x) & 0x200);
  return convert<U16>((size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : beyond) | (U32(x) >> 16 & 0x8000));
}

}  // namespace
}  // namespace matmill::cpu

#include "cpu/simd/table.h"

constexpr matmill::cpu::KernelTable matmill::cpu::PORTABLE = TABLE;
