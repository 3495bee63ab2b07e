// Any 64-bit Arm CPU. The tile takes 24 of the 32 registers.
#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/kernels.h"

constexpr int VECTOR_BYTES = 16, TILE_ROWS = 6, TILE_VECTORS = 4;
constexpr int DEPTH_BYTES = 2 << 10, PANEL_BYTES = 256 << 10;
#include "cpu/simd/vectors.h"

namespace matmill::cpu {
namespace {

MATMILL_INLINE F32 multiply_add(F32 x, F32 y, F32 sum) { return vfmaq_f32(sum, x, y); }
MATMILL_INLINE F64 multiply_add(F64 x, F64 y, F64 sum) { return vfmaq_f64(sum, x, y); }
// The words hold int8 values, so each product fits in 16 bits.
MATMILL_INLINE U32 multiply_add_pairs(U32 x, U32 y, U32 sum) {
  return U32(vpadalq_s16(int32x4_t(sum), vmulq_s16(int16x8_t(x), int16x8_t(y))));
}
MATMILL_INLINE F32 from_float16(U16 x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
MATMILL_INLINE U16 to_float16(F32 x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
MATMILL_INLINE U32 zero_extend(U16 x) { return vmovl_u16(x); }
MATMILL_INLINE U16 load_int8(const char* data) {
  return U16(vget_low_s16(vmovl_s8(vcreate_s8(load<std::uint32_t>(data)))));
}
MATMILL_INLINE U32 load_int8_pairs(const char* data) { return U32(vmovl_s8(load<int8x8_t>(data))); }
MATMILL_INLINE U32 load_uint8(const char* data) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<std::uint32_t>(data)))));
}

// The indices of the four bytes of each lane's float32.
MATMILL_INLINE uint8x16_t bytes_at(U32 indices) { return uint8x16_t(indices * 0x04040404 + 0x03020100); }

MATMILL_INLINE F32 spread(const float* values, I32 indices) {
  return F32(vqtbl1q_u8(uint8x16_t(vld1q_f32(values)), bytes_at(U32(indices))));
}

MATMILL_INLINE U32 look_up_bytes(const ByteTable& table, U32 indices) {
  return U32(vqtbl1q_u8(vld1q_u8(table.bytes), uint8x16_t(indices)));
}

template <const float (&VALUES)[16]>
MATMILL_INLINE void look_up_nibbles(U32 runs, F32* values) {
  const uint8x16x4_t table = vld1q_u8_x4(reinterpret_cast<const std::uint8_t*>(VALUES));
  MATMILL_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = F32(vqtbl4q_u8(table, bytes_at(runs >> 4 * i & 15)));
}

template <int COUNT>
MATMILL_INLINE int16x8_t multiply_digit(const U32* bytes, const U32 (&digit)[COUNT]) {
  int16x8_t first = {}, second = {};
  MATMILL_UNROLL
  for (int i = 0; i < COUNT; ++i) {
    first = vmlal_s8(first, vget_low_s8(int8x16_t(bytes[i])), vget_low_s8(int8x16_t(digit[i])));
    second = vmlal_high_s8(second, int8x16_t(bytes[i]), int8x16_t(digit[i]));
  }
  return vpaddq_s16(first, second);
}

template <int COUNT>
MATMILL_INLINE I32 multiply_digits(const U32* bytes, const Digits<COUNT>& x) {
  return vpadalq_s16(vshlq_n_s32(vpaddlq_s16(multiply_digit(bytes, x.high)), 8), multiply_digit(bytes, x.low));
}

}  // namespace
}  // namespace matmill::cpu

#include "cpu/simd/table.h"

constexpr matmill::cpu::KernelTable matmill::cpu::NEON = TABLE;
#endif
