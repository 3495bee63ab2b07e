// Reads scales, and applies those that change along K to the sums of their block.
#pragma once

#include "cpu/simd/formats.h"

namespace matmill::cpu {
namespace {

// The scales of `count` columns, but no more than LIMIT, from `index` on. The other lanes are unspecified.
template <int LIMIT = LANES>
MATMILL_INLINE F32 read_scales(const Scales& scales, int index, int count, int block = 0) {
  const char* data = scales.at(index, block);
  if (scales.shift) return splat<F32>(load<float>(data));
  if (scales.stride == sizeof(float) && count >= LANES) return load<F32>(data);
  F32 values = {};
  MATMILL_UNROLL
  for (int i = 0; i < LIMIT; ++i) values[i] = load<float>(data + std::min(i, count - 1) * scales.stride);
  return values;
}

// The scales are multiplied first, so that the transposed product has the same bits.
template <class V>
MATMILL_INLINE F32 add_scaled(V sums, float a_scale, F32 b_scales, F32 total) {
  if constexpr (std::is_same_v<V, U32>) {
    return add_scaled(convert<F32>(I32(sums)), a_scale, b_scales, total);
  } else {
    return multiply_add(sums, a_scale * b_scales, total);
  }
}

template <class V, int ROWS = TILE_ROWS>
void add_strip(int rows, int columns, Accumulators block, const BlockScales& scales, Accumulators acc, bool add) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return add_strip<V, ROWS - 1>(rows, columns, block, scales, acc, add);
  float a[ROWS];
  MATMILL_UNROLL
  for (int i = 0; i < ROWS; ++i) a[i] = load<float>(scales.a.at(i));
  const Scales b_scales = scales.b;  // a copy, which the stores cannot alias
  for (int j = 0; j < columns; j += LANES, block.data += VECTOR_BYTES, acc.data += VECTOR_BYTES) {
    const F32 b = read_scales(b_scales, j, columns - j);
    MATMILL_UNROLL
    for (int i = 0; i < ROWS; ++i) {
      char* place = acc.from(i).data;
      store(place, add_scaled(load<V>(block.from(i).data), a[i], b, add ? load<F32>(place) : F32{}));
    }
  }
}

template <class V>
void add_block(int rows, int columns, Accumulators block, const BlockScales& scales, Accumulators acc, bool add) {
  add_strip<V>(rows, columns, block, scales, acc, add);
  for (int i = TILE_ROWS; i < rows; i += TILE_ROWS)
    add_strip<V>(rows - i, columns, block.from(i), scales.from(i), acc.from(i), add);
}

}  // namespace
}  // namespace matmill::cpu
