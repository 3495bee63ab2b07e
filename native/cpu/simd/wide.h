// LANES doubles in two registers, so that a float64 epilogue takes as many values at a time as the others.
// The compiler's own vector of this size would live on the stack.
#pragma once

namespace matmill::cpu {
namespace {

struct WideF64 {
  F64 low, high;

  MATMILL_INLINE double operator[](int lane) const { return lane < LANES / 2 ? low[lane] : high[lane - LANES / 2]; }
};

MATMILL_INLINE WideF64 operator+(WideF64 x, WideF64 y) { return {x.low + y.low, x.high + y.high}; }
MATMILL_INLINE WideF64 operator-(WideF64 x, WideF64 y) { return {x.low - y.low, x.high - y.high}; }
MATMILL_INLINE WideF64 operator*(double x, WideF64 y) { return {x * y.low, x * y.high}; }
MATMILL_INLINE WideF64 operator*(WideF64 x, WideF64 y) { return {x.low * y.low, x.high * y.high}; }

template <>
MATMILL_INLINE WideF64 load<WideF64>(const char* data) {
  return {load<F64>(data), load<F64>(data + VECTOR_BYTES)};
}

template <>
MATMILL_INLINE void store<WideF64>(char* data, WideF64 x) {
  store(data, x.low);
  store(data + VECTOR_BYTES, x.high);
}

template <>
MATMILL_INLINE WideF64 splat<WideF64>(double x) {
  return {splat<F64>(x), splat<F64>(x)};
}

template <int FIRST>
MATMILL_INLINE WideF64 alternate(WideF64 x, WideF64 y) {
  return {alternate<FIRST>(x.low, x.high), alternate<FIRST>(y.low, y.high)};
}

template <class V, int... LANE>
MATMILL_INLINE WideF64 widen(V x, std::integer_sequence<int, LANE...>) {
  using Half = Vector<LaneOf<V>, LANES / 2>;
  return {convert<F64>(Half{x[LANE]...}), convert<F64>(Half{x[LANES / 2 + LANE]...})};
}

template <class V>
MATMILL_INLINE WideF64 widen(V x) {
  return widen(x, std::make_integer_sequence<int, LANES / 2>());
}

template <int... LANE>
MATMILL_INLINE F32 narrow(WideF64 x, std::integer_sequence<int, LANE...>) {
  const auto low = convert<Vector<float, LANES / 2>>(x.low), high = convert<Vector<float, LANES / 2>>(x.high);
  return F32{low[LANE]..., high[LANE]...};
}

MATMILL_INLINE F32 narrow(WideF64 x) { return narrow(x, std::make_integer_sequence<int, LANES / 2>()); }

}  // namespace
}  // namespace matmill::cpu
