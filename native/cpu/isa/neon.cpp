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

}  // namespace
}  // namespace matmill::cpu

#include "cpu/simd/table.h"

constexpr matmill::cpu::KernelTable matmill::cpu::NEON = TABLE;
#endif
