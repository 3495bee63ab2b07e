// Packed weights: their formats, and the checks on the arrays that hold one. docs/packed.md defines the numbers.
//
// Every back end reads one layout, which is also the stored one. The codes of a row of the weight are contiguous, with
// even k in the low half of a byte if they have 4 bits. `scales` and `zeros` are (..., N, groups), with any strides,
// and `global_scale` broadcasts to (..., N, 1).
#pragma once

#include <array>
#include <optional>

#include "runtime/scales.h"

namespace matmill {

struct Call;

struct Format {
  const char* name;
  DType codes;
  std::optional<DType> scales;  // or else float16, bfloat16 or float32; a uint8 scale s stands for 2^(s - 127)
  bool takes_zeros, takes_global_scale;
  int choices;
  std::array<GroupSize, 4> group_sizes;  // the default first
};

// A new format goes last: the `version` buffer of a packed layer stores its format's index here.
constexpr Format FORMATS[] = {
    {"int4", DType::uint4, {}, true, false, 4, {128, 64, 32, WHOLE_AXIS}},
    {"int8", DType::uint8, {}, true, false, 4, {WHOLE_AXIS, 128, 64, 32}},
    {"fp8", DType::float8_e4m3fn, {}, false, false, 2, {WHOLE_AXIS, 128}},
    {"mxfp4", DType::float4_e2m1, DType::uint8, false, false, 1, {32}},
    {"nvfp4", DType::float4_e2m1, DType::float8_e4m3fn, false, true, 1, {16}},
    {"nf4", DType::nf4, {}, false, false, 2, {64, 128}},
};

// What each code of the two types with a table stands for.
constexpr float E2M1_VALUES[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr float NF4_VALUES[16] = {-1.0f,
                                  -0.6961928009986877f,
                                  -0.5250730514526367f,
                                  -0.39491748809814453f,
                                  -0.28444138169288635f,
                                  -0.18477343022823334f,
                                  -0.09105003625154495f,
                                  0.0f,
                                  0.07958029955625534f,
                                  0.16093020141124725f,
                                  0.24611230194568634f,
                                  0.33791524171829224f,
                                  0.44070982933044434f,
                                  0.5626170039176941f,
                                  0.7229568362236023f,
                                  1.0f};

// Turns the bytes of a weight's codes, (..., N, bytes), into the array of its elements: (..., N, K) if `k_is_last`, and
// otherwise (..., K, N).
void view_as_codes(Array& bytes, const Format& format, i64 k, bool k_is_last);

// The part of check() for a call with a format, or with an operand that only a packed weight has.
void check_packing(const Call& call);

}  // namespace matmill
