// The element types in memory, and conversions that round once, to nearest even.
#pragma once

#include <cmath>
#include <cstring>

#include "runtime/array.h"

namespace matmill::cpu {

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to{};
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// Rounds an inexact result to an odd last bit, so that rounding it again to 16 bits is the same as rounding once.
inline float round_to_odd(double value) {
  const float nearest = float(value);
  if (double(nearest) == value || std::isnan(value)) return nearest;
  const auto toward_zero = bit_cast<std::uint32_t>(nearest) - (std::abs(double(nearest)) > std::abs(value));
  return bit_cast<float>(toward_zero | 1);
}

struct BFloat16 {
  std::uint16_t bits;

  explicit BFloat16(double value) : BFloat16(round_to_odd(value)) {}
  explicit BFloat16(float value) {
    const auto wide = bit_cast<std::uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return bit_cast<float>(std::uint32_t(bits) << 16); }
};

struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  explicit Float16(double value) : Float16(round_to_odd(value)) {}
  explicit Float16(float value) {
    const float size = std::abs(value);
    const auto wide = bit_cast<std::uint32_t>(size);
    if (!(size < 65520.0f)) {
      bits = std::isnan(value) ? 0x7e00 : 0x7c00;
    } else if (size < 0x1p-14f) {  // the last bit of 0.5 is worth one subnormal step, so the addition rounds
      bits = bit_cast<std::uint32_t>(size + 0.5f) - bit_cast<std::uint32_t>(0.5f);
    } else {
      bits = (wide - (REBIAS << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
    }
    bits |= std::signbit(value) << 15;
  }
  operator float() const {
    const std::uint32_t size = bits & 0x7fff;
    const float magnitude =
        size < 0x400 ? size * 0x1p-24f : bit_cast<float>((size << 13) + ((size < 0x7c00 ? REBIAS : 2 * REBIAS) << 23));
    return bit_cast<float>(bit_cast<std::uint32_t>(magnitude) | std::uint32_t(bits & 0x8000) << 16);
  }

 private:
  static constexpr std::uint32_t REBIAS = 127 - 15;
};

struct Float8E5M2 {
  std::uint8_t bits;
  operator float() const { return bit_cast<Float16>(std::uint16_t(bits << 8)); }
};

struct Float8E4M3 {
  std::uint8_t bits;
  operator float() const {  // a float16 with these fields is 256 times too small, subnormal or not
    const int size = bits & 0x7f;
    return bit_cast<Float16>(std::uint16_t(size == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | size << 7)) * 256.0f;
  }
};

// Calls `action` with `data` as a pointer to its element type.
template <class Action>
void with_elements(DType dtype, char* data, Action&& action) {
  switch (dtype) {
    case DType::float16:
      return action(reinterpret_cast<Float16*>(data));
    case DType::bfloat16:
      return action(reinterpret_cast<BFloat16*>(data));
    case DType::float32:
      return action(reinterpret_cast<float*>(data));
    case DType::int8:
      return action(reinterpret_cast<std::int8_t*>(data));
    case DType::int32:
      return action(reinterpret_cast<std::int32_t*>(data));
    case DType::float8_e4m3fn:
      return action(reinterpret_cast<Float8E4M3*>(data));
    case DType::float8_e5m2:
      return action(reinterpret_cast<Float8E5M2*>(data));
    case DType::float64:
      return action(reinterpret_cast<double*>(data));
  }
}

}  // namespace matmill::cpu
