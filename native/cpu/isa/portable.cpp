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

MATMILL_INLINE U32 sum_of_halves(U32 x) { return U32((I32(x << 16) >> 16) + (I32(x) >> 16)); }

// The words hold int8 values, so each product fits in 16 bits.
MATMILL_INLINE U32 multiply_add_pairs(U32 x, U32 y, U32 sum) { return sum + sum_of_halves(U32(I16(x) * I16(y))); }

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

MATMILL_INLINE U32 load_uint8(const char* data) {
  return zero_extend(convert<U16>(load<Vector<std::uint8_t, LANES>>(data)));
}

MATMILL_INLINE F32 spread(const float* values, I32 i) {
  return F32{values[i[0]], values[i[1]], values[i[2]], values[i[3]]};
}

MATMILL_INLINE U32 look_up_bytes(const ByteTable& table, U32 indices) {
  U32 found = {};
  MATMILL_UNROLL
  for (int shift = 0; shift < 32; shift += 8) {
    const U32 i = indices >> shift & 15;
    found |= U32{table.bytes[i[0]], table.bytes[i[1]], table.bytes[i[2]], table.bytes[i[3]]} << shift;
  }
  return found;
}

template <const float (&VALUES)[16]>
MATMILL_INLINE void look_up_nibbles(U32 runs, F32* values) {
  MATMILL_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = spread(VALUES, I32(runs >> 4 * i & 15));
}

// In each int16: the sum of the products of its two bytes.
MATMILL_INLINE I16 multiply_bytes(U32 x, U32 y) {
  return (I16(x) & 0xff) * (I16(y << 8) >> 8) + (I16(x) >> 8) * (I16(y) >> 8);
}

template <int COUNT>
MATMILL_INLINE I32 multiply_digits(const U32* bytes, const Digits<COUNT>& x) {
  I16 low = {}, high = {};
  MATMILL_UNROLL
  for (int i = 0; i < COUNT; ++i)
    low += multiply_bytes(bytes[i], x.low[i]), high += multiply_bytes(bytes[i], x.high[i]);
  return I32(sum_of_halves(U32(low)) + (sum_of_halves(U32(high)) << 8));
}

}  // namespace
}  // namespace matmill::cpu

#include "cpu/simd/table.h"

constexpr matmill::cpu::KernelTable matmill::cpu::PORTABLE = TABLE;
