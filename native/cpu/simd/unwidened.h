// Words that hold several elements as they are stored, for instructions that multiply those without widening them.
#pragma once

#include "cpu/simd/formats.h"

namespace matmill::cpu {
namespace {

// The instruction takes GROUP words at a time.
template <int GROUP>
struct BFloat16Pairs : WordFormat<std::uint32_t> {
  static constexpr int BYTES = 2, PER_WORD = 2, GROUP_WORDS = GROUP;
  static constexpr DType ACCUMULATOR = DType::float32;
  static constexpr Word WORD = Word::bfloat16_pair;

  static MATMILL_INLINE V read_across(const char* data, i64 k_stride) {
    return zero_extend(load<U16>(data)) | zero_extend(load<U16>(data + k_stride)) << 16;
  }
  // Both must be exact in bfloat16.
  static MATMILL_INLINE V from_values(const F32* values) { return V(values[0]) >> 16 | (V(values[1]) & 0xffff0000); }
};

// ROUND_BOTH gives the lanes of two vectors in bfloat16.
template <auto ROUND_BOTH>
void round_sums(int rows, int columns, Words sums, Rows<char> out) {
  const int whole = columns / (2 * LANES) * (2 * LANES);
  for (; rows > 0; --rows, sums = sums.from(1), out = out.from(1)) {
    const auto rounded = [&](int j) __attribute__((always_inline)) {
      return ROUND_BOTH(load<F32>(sums.data + 4 * j), load<F32>(sums.data + 4 * j + VECTOR_BYTES));
    };
    for (int j = 0; j < whole; j += 2 * LANES) store(out.data + 2 * j, rounded(j));
    if (whole < columns) store_first(out.data + 2 * whole, rounded(whole), 2 * (columns - whole));
  }
}

template <int GROUP>
struct Int8Quads : WordFormat<std::uint32_t> {
  static constexpr int BYTES = 1, PER_WORD = 4, GROUP_WORDS = GROUP;
  static constexpr Word WORD = Word::int8_quad;

  static MATMILL_INLINE V read_across(const char* data, i64 k_stride) {
    return load_uint8(data) | load_uint8(data + k_stride) << 8 | load_uint8(data + 2 * k_stride) << 16 |
           load_uint8(data + 3 * k_stride) << 24;
  }
};

}  // namespace
}  // namespace matmill::cpu
