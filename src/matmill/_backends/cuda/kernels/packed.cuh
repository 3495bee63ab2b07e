// A packed weight, as native/runtime/packing.h lays it out, and the exact value of one of its elements.
//
// Constants: the types InB of the codes and ScaleElement; GROUP, the terms that share a scale, or 0 for a whole row;
// HAS_ZEROS, HAS_GLOBAL_SCALE; CODE_VALUES, the table of a type that has one.
#pragma once
#include "prelude.cuh"

constexpr bool IS_WHOLE = same_type<InB, codes::uint4> || same_type<InB, codes::uint8>;
constexpr bool IS_FLOAT8 = same_type<InB, codes::float8_e4m3fn>, HAS_TABLE = !IS_WHOLE && !IS_FLOAT8;
constexpr int CODE_BITS = IS_FLOAT8 || same_type<InB, codes::uint8> ? 8 : 4;
constexpr int MIDDLE_CODE = 1 << (CODE_BITS - 1);  // the zero point of a weight without any

__device__ const float code_values[16] = {CODE_VALUES};

// Each matrix has a row for each output. The columns are bytes of codes, or groups.
struct Packed {
  Matrix<const u8> codes;
  Matrix<const ScaleElement> scales;
  Matrix<const u8> zeros;
  Matrix<const float> global_scale;

  // Of the code at `k`, which is in the lowest bits of `code`.
  template <class Index>
  DEVICE float value(u32 code, BatchOf<Index> batch, i64 n, i64 k) const {
    const i64 group = GROUP ? k / max(GROUP, 1) : 0;
    code &= (1 << CODE_BITS) - 1;
    float x = HAS_TABLE   ? code_values[code % 16]
              : IS_FLOAT8 ? widen(float8_e4m3fn{u8(code)})
                          : int(code) - (HAS_ZEROS ? *zeros.at(batch, n, group) : MIDDLE_CODE);
    x = __fmul_rn(x, widen(*scales.at(batch, n, group)));
    return HAS_GLOBAL_SCALE ? x / *global_scale.at(batch, n, 0) : x;
  }

  template <class Index>
  DEVICE float element(BatchOf<Index> batch, i64 n, i64 k) const {
    return value(*codes.at(batch, n, k * CODE_BITS >> 3) >> (k * CODE_BITS & 7), batch, n, k);
  }
};
