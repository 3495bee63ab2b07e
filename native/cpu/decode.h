// Decodes a packed b into panels of float32, an element at a time.
#pragma once

#include "cpu/kernels.h"
#include "runtime/packing.h"

namespace matmill::cpu {

inline float small_float(unsigned bits, int exponent_bits, int fraction_bits) {
  const int top = (1 << exponent_bits) - 1, exponent = bits >> fraction_bits & top, one = 1 << fraction_bits;
  const int fraction = bits & (one - 1);
  float size = std::ldexp(float(fraction + (exponent ? one : 0)), std::max(exponent, 1) - top / 2 - fraction_bits);
  if (exponent == top && (exponent_bits > 4 || fraction == 7)) size = fraction ? NAN : INFINITY;
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

inline float element(const Matrix& x, i64 k, i64 column) {
  const i64 group = x.group_size[0] == WHOLE_AXIS ? 0 : k / x.group_size[0];
  std::uint32_t bits = 0;
  std::memcpy(&bits, x.data + bytes_of(x.dtype, group * x.row + column * x.column), bytes_of(x.dtype));
  if (x.dtype == DType::uint8) return bits;
  if (x.dtype == DType::float8_e4m3fn) return small_float(bits, 4, 3);
  if (x.dtype == DType::float16) return small_float(bits, 5, 10);
  if (x.dtype == DType::bfloat16) bits <<= 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline void decode_panels(const Matrices& x, i64 column, i64 k, int count, int depth, int tile_n, char* panels) {
  const DType dtype = x[B].dtype;
  for (int j = 0; j < round_up(count, tile_n); ++j) {
    float* to = reinterpret_cast<float*>(panels) + j / tile_n * tile_n * depth + j % tile_n;
    float scale = 0, zero = 0;
    for (int i = 0; i < depth; ++i, to += tile_n) {
      *to = 0;
      if (j >= count) continue;
      if (i % 16 == 0) {
        scale = element(x[SCALES], k + i, column + j);
        if (x[SCALES].dtype == DType::uint8) scale = std::ldexp(1.0f, int(scale) - 127);
        if (x[GLOBAL_SCALE].present) scale /= element(x[GLOBAL_SCALE], 0, column + j);
        zero = x[ZEROS].present ? element(x[ZEROS], k + i, column + j) : 1 << (bits_of(dtype) - 1);
      }
      unsigned code = std::uint8_t(x[B].data[bytes_of(dtype, (column + j) * x[B].column + k + i)]);
      if (bits_of(dtype) == 4) code = code >> i % 2 * 4 & 15;
      *to = scale * (is_integer(dtype)             ? code - zero
                     : dtype == DType::nf4         ? NF4_VALUES[code]
                     : dtype == DType::float4_e2m1 ? E2M1_VALUES[code]
                                                   : small_float(code, 4, 3));
    }
  }
}

}  // namespace matmill::cpu
