// The quantizer's kernels: the largest magnitudes in rows of float32, and those rows as 8-bit elements.
#pragma once

#include "cpu/simd/epilogue.h"

namespace matmill::cpu {
namespace {

struct NarrowedFloat64 : WordFormat<float> {
  static constexpr int BYTES = 8;
  static MATMILL_INLINE V read(const char* data) { return narrow(load<WideF64>(data)); }
};

// As integers, magnitudes keep their order, and NaN is the largest.
MATMILL_INLINE I32 larger(I32 x, I32 y) { return x > y ? x : y; }
MATMILL_INLINE I32 read_magnitudes(Words x, int i, int j) {
  return I32(magnitude(load<F32>(x.from(i).data + j * sizeof(float))));
}

template <int BLOCK = LANES / 2>
MATMILL_INLINE std::int32_t largest_lane(I32 x) {
  x = larger(x, pair_blocks<BLOCK, 1>(x, x));
  if constexpr (BLOCK > 1) return largest_lane<BLOCK / 2>(x);
  return x[0];
}

void measure(int rows, int columns, Words x, bool each_column, float* largest) {
  char* const place = reinterpret_cast<char*>(largest);
  if (each_column) {
    for (int j = 0; j < columns; j += LANES) {
      I32 found = load<I32>(place + j * sizeof(float));
      for (int i = 0; i < rows; ++i) found = larger(found, read_magnitudes(x, i, j));
      store(place + j * sizeof(float), found);
    }
    return;
  }
  I32 found = splat<I32>(load<std::int32_t>(place));
  for (int i = 0; i < rows; ++i)
    _Pragma("GCC unroll 4") for (int j = 0; j < columns; j += LANES) found = larger(found, read_magnitudes(x, i, j));
  store(place, largest_lane(found));
}

// Rounds to nearest even, into each lane's low byte. Nothing needs clamping: a finite value over its scale exceeds the
// type's largest by no more than the error of two divisions, which this rounding removes.
template <class Format>
MATMILL_INLINE U32 round_to(F32 x) {
  if constexpr (std::is_same_v<Format, Int8>) {
    return U32(x + ROUNDER);
  } else {
    constexpr bool E4M3 = std::is_same_v<Format, Float8E4M3>;
    constexpr int DROPPED = 23 - (E4M3 ? 3 : 2), LEAST_NORMAL = (127 - (E4M3 ? 6 : 14)) << 23;
    // The last bit of `rounder` is worth one step of the type at this exponent. So the addition rounds, and leaves the
    // number of steps in the low bits, where a normal number's leading 1 carries into the exponent.
    const I32 exponent = larger(I32(x) & 0x7f800000, splat<I32>(LEAST_NORMAL));
    const F32 rounder = F32(U32(exponent) + (DROPPED << 23));
    return U32(magnitude(x) + rounder) + (U32(exponent - LEAST_NORMAL) >> DROPPED) + (U32(x) >> 31 << 7);
  }
}

template <class Format>
void encode(int rows, int columns, Words x, bool each_column, const float* scales, Rows<char> q) {
  const F32 shared = splat<F32>(*scales);
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; j += LANES) {
      const F32 scale = each_column ? load<F32>(reinterpret_cast<const char*>(scales + j)) : shared;
      const U32 codes = round_to<Format>(load<F32>(x.from(i).data + j * sizeof(float)) / scale);
      scatter(q.from(i).data + j, 1, columns - j, convert<I8>(convert<U16>(codes)));
    }
  }
}

}  // namespace
}  // namespace matmill::cpu
