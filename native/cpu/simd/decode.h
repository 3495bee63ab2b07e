// Decodes the columns of a packed weight into panels of float32. Runs of codes are transposed before they are decoded,
// so that each lane has a column, and its scale.
#pragma once

#include "cpu/simd/codes.h"
#include "cpu/simd/scales.h"

namespace matmill::cpu {
namespace {

// Up to LANES columns. `scales` and `zeros` are panels with a step for each group.
template <class Codes>
MATMILL_INLINE void decode_columns(const Slice codes, int group_shift, const char* scales, const char* zeros,
                                   char* to) {
  constexpr int RUN = Codes::RUN, READ_BYTES = LANES * RUN * Codes::BITS / 8;
  const int bytes = ceil_div(codes.depth * Codes::BITS, 8);
  for (int offset = 0, k = 0; offset < bytes; offset += READ_BYTES) {
    const char* from = codes.data + offset;
    i64 stride = codes.stride;
    char padded[LANES][READ_BYTES];
    if (codes.count < LANES || offset + READ_BYTES > bytes) {
      std::memset(padded, 0, sizeof padded);
      for (int j = 0; j < codes.count; ++j)
        copy_elements<1, READ_BYTES>(padded[j], 1, from + j * stride, 1, bytes - offset);
      from = &padded[0][0], stride = READ_BYTES;
    }
    U32 square[LANES];
    MATMILL_UNROLL
    for (int j = 0; j < LANES; ++j, from += stride) {
      __builtin_prefetch(from + TILE_VECTORS * LANES * stride, 0, 2);
      square[j] = Codes::read(from);
    }
    transpose(square);
    for (int i = 0; i < LANES && k < codes.depth; ++i, k += RUN, to += RUN * PANEL_PITCH) {
      const int group = (k >> group_shift) * PANEL_PITCH;
      const F32 scale = load<F32>(scales + group), zero = zeros ? load<F32>(zeros + group) : splat<F32>(Codes::ZERO);
      F32 values[RUN];
      Codes::decode(square[i], zero, values);
      MATMILL_UNROLL
      for (int place = 0; place < RUN; ++place)
        if (k + place < codes.depth) store(to + place * PANEL_PITCH, values[place] * scale);
    }
  }
}

template <class Codes>
void decode_panels(const PackedSlice& b, char* panels) {
  constexpr int TILE_N = TILE_VECTORS * LANES, MOST_GROUPS = DEPTH_BYTES / sizeof(float) / SMALLEST_GROUP;
  alignas(CACHE_LINE) char scales[MOST_GROUPS * PANEL_PITCH], zeros[MOST_GROUPS * PANEL_PITCH];
  const bool has_zeros = Codes::TAKES_ZEROS && b.zeros.data;
  for (int column = 0; column < b.codes.count; column += LANES) {
    const int place = column % TILE_N * sizeof(float);
    if (place == 0) {
      scale_packer(b.scale_dtype).pack_panels(columns_from(b.scales, column, TILE_N), scales);
      if (has_zeros) pack_panels<Uint8>(columns_from(b.zeros, column, TILE_N), zeros);
    }
    if (b.divisors.data) {
      const F32 divisors = read_scales(b.divisors, column, b.codes.count - column);
      for (int at = place; at < b.scales.depth * PANEL_PITCH; at += PANEL_PITCH)
        store(scales + at, load<F32>(scales + at) / divisors);
    }
    decode_columns<Codes>(columns_from(b.codes, column, LANES), b.group_shift, scales + place,
                          has_zeros ? zeros + place : nullptr,
                          panels + column / TILE_N * b.codes.depth * PANEL_PITCH + place);
  }
}

}  // namespace
}  // namespace matmill::cpu
