// From sums to results: activation(alpha * sum + beta * c + bias), rounded once.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/formats.h"

namespace matmill::cpu {
namespace {

// A block of c, bias or out, with strides in bytes.
struct Block {
  char* data;
  i64 row, column;
  DType dtype;
};

MATMILL_INLINE Block block_of(const Matrix& x, i64 row, i64 column) {
  const i64 bytes = bytes_of(x.dtype);
  return {x.data + (row * x.row + column * x.column) * bytes, x.row * bytes, x.column * bytes, x.dtype};
}

template <class V>
MATMILL_INLINE void gather(const char* data, i64 stride, int count, V& x) {
  constexpr int BYTES = sizeof(LaneOf<V>);
  if (stride == BYTES && count >= LANES) {
    std::memcpy(&x, data, sizeof x);
  } else if (stride == 0) {
    x = load<LaneOf<V>>(data) - V{};
  } else {
    char elements[sizeof x] = {};
    copy_elements<BYTES, LANES>(elements, BYTES, data, stride, count);
    std::memcpy(&x, elements, sizeof x);
  }
}

template <class V>
MATMILL_INLINE void scatter(char* data, i64 stride, int count, const V& x) {
  constexpr int BYTES = sizeof(LaneOf<V>);
  if (stride == BYTES && count >= LANES) return store(data, x);
  char elements[sizeof x];
  store(elements, x);
  copy_elements<BYTES, LANES>(data, stride, elements, BYTES, count);
}

// Reads c or bias, from (i, j) on.
MATMILL_INLINE void read(const Block& x, int i, int j, int count, U32& values) {
  gather(x.data + i * x.row + j * x.column, x.column, count, values);
}

MATMILL_INLINE void read(const Block& x, int i, int j, int count, F32& values) {
  const char* data = x.data + i * x.row + j * x.column;
  if (x.dtype == DType::float32) return gather(data, x.column, count, values);
  if (x.dtype == DType::int8) {
    I8 bytes;
    gather(data, x.column, count, bytes);
    values = convert<F32>(I32(zero_extend(load_int8(reinterpret_cast<const char*>(&bytes))) << 16) >> 16);
  } else {
    U16 bits;
    gather(data, x.column, count, bits);
    values = x.dtype == DType::float16 ? from_float16(bits) : F32(zero_extend(bits) << 16);
  }
}

MATMILL_INLINE void read(const Block& x, int i, int j, int count, WideF64& values) {
  if (x.dtype == DType::float64) return gather(x.data + i * x.row + j * x.column, x.column, count, values);
  F32 narrow;
  read(x, i, j, count, narrow);
  values = __builtin_convertvector(narrow, WideF64);
}

MATMILL_INLINE U16 to_bfloat16(F32 x) {
  const U32 bits = U32(x), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return convert<U16>(x == x ? rounded : splat<U32>(0x7fc0));
}

MATMILL_INLINE I8 to_int8(F32 x) {
  x = x == x ? x : F32{};
  x = x < -128.0f ? splat<F32>(-128) : x;
  x = x > 127.0f ? splat<F32>(127) : x;
  return convert<I8>(convert<U16>(U32(x + ROUNDER)));
}

// Rounds an inexact value to an odd last bit, so that rounding it again to fewer bits is the same as rounding once.
MATMILL_INLINE F32 round_to_odd(const WideF64& x) {
  const F32 nearest = convert<F32>(x);
  const F32 error = convert<F32>((x - __builtin_convertvector(nearest, WideF64)) * 0x1p200);  // scaled to keep its sign
  const I32 inexact = magnitude(error) > 0.0f, overshot = inexact & ((I32(error) ^ I32(nearest)) < 0);
  return F32((I32(nearest) + overshot) | (inexact & 1));
}

// Writes out, from (i, j) on.
MATMILL_INLINE void write(const Block& x, int i, int j, int count, U32 values) {
  scatter(x.data + i * x.row + j * x.column, x.column, count, values);
}

MATMILL_INLINE void write(const Block& x, int i, int j, int count, F32 values) {
  char* data = x.data + i * x.row + j * x.column;
  if (x.dtype == DType::float32) return scatter(data, x.column, count, values);
  if (x.dtype == DType::int8) return scatter(data, x.column, count, to_int8(values));
  scatter(data, x.column, count, x.dtype == DType::float16 ? to_float16(values) : to_bfloat16(values));
}

MATMILL_INLINE void write(const Block& x, int i, int j, int count, const WideF64& values) {
  if (x.dtype == DType::float64) return scatter(x.data + i * x.row + j * x.column, x.column, count, values);
  write(x, i, j, count, x.dtype == DType::float32 ? convert<F32>(values) : round_to_odd(values));
}

// `Sum` is signed here, and `Real` is a vector of LANES values of the epilogue's type.
template <class Sum, class Real>
void finish(const Product& product, i64 row, i64 column, int rows, int columns, Sums sums) {
  using Lane = LaneOf<Real>;
  using Factor = std::conditional_t<std::is_integral_v<Lane>, i64, double>;
  const Lane alpha = Factor(product.alpha), beta = Factor(product.beta);
  const bool has_c = product.matrices[C].present, has_bias = product.matrices[BIAS].present;
  const Activation activation = product.activation;
  const Block c = block_of(product.matrices[C], row, column), bias = block_of(product.matrices[BIAS], row, column);
  const Block out = block_of(product.matrices[OUT], row, column);
  const bool only_scaled = !has_c && !has_bias && activation == Activation::none && sizeof(Sum) == sizeof(Lane) &&
                           std::is_integral_v<Sum> == std::is_integral_v<Lane> && bytes_of(out.dtype) == sizeof(Lane) &&
                           out.column == sizeof(Lane);
  for (int i = 0; i < rows; ++i) {
    const char* from = sums.from(i).data;
    int j = 0;
    if (only_scaled)
      for (; j + LANES <= columns; j += LANES)
        for (int byte = j * sizeof(Lane), end = byte + sizeof(Real); byte < end; byte += VECTOR_BYTES)
          store(out.data + i * out.row + byte, alpha * load<Vector<Lane>>(from + byte));
    for (; j < columns; j += LANES) {
      Vector<Sum, LANES> sum;
      std::memcpy(&sum, from + j * sizeof(Sum), sizeof sum);
      Real values = alpha * __builtin_convertvector(sum, Real), addend;
      if (has_c) {
        read(c, i, j, columns - j, addend);
        values += beta * addend;
      }
      if (has_bias) {
        read(bias, i, j, columns - j, addend);
        values += addend;
      }
      if (activation != Activation::none) activate(activation, values);
      write(out, i, j, columns - j, values);
    }
  }
}

}  // namespace
}  // namespace matmill::cpu
