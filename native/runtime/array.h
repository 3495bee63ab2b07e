// A view of somebody else's memory, of any rank.
#pragma once

#include <cfloat>
#include <cstdint>
#include <string>

namespace matmill {

using i64 = std::int64_t;

constexpr i64 ceil_div(i64 x, i64 y) { return (x + y - 1) / y; }
constexpr i64 round_up(i64 x, i64 y) { return ceil_div(x, y) * y; }

// These are also the codes of matmill.h and of stored plans, so a new one goes last.
enum class DType : std::uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  int8,
  int32,
  float8_e4m3fn,
  float8_e5m2,
  uint8,  // this and the next three occur only in packed weights
  uint4,
  float4_e2m1,
  nf4,
  int64,  // only of the ids of experts
};
constexpr int ARRAY_DTYPES = int(DType::uint8);  // those before it are the types of ordinary operands
constexpr struct {
  const char* name;
  int bits;
  bool is_integer;
  double largest;
  int dlpack_code;
} DTYPES[] = {
    {"float16", 16, false, 65504, 2},
    {"bfloat16", 16, false, 0x1.fep127, 4},
    {"float32", 32, false, FLT_MAX, 2},
    {"float64", 64, false, DBL_MAX, 2},
    {"int8", 8, true, 127, 0},
    {"int32", 32, true, INT32_MAX, 0},
    {"float8_e4m3fn", 8, false, 448, 10},
    {"float8_e5m2", 8, false, 57344, 12},
    {"uint8", 8, true, 255, 1},
    {"uint4", 4, true, 15, -1},
    {"float4_e2m1", 4, false, 6, -1},
    {"nf4", 4, false, 1, -1},
    {"int64", 64, true, 0x1p63, 0},
};

inline std::string name_of(DType dtype) { return DTYPES[int(dtype)].name; }
constexpr int bits_of(DType dtype) { return DTYPES[int(dtype)].bits; }
constexpr bool is_integer(DType dtype) { return DTYPES[int(dtype)].is_integer; }
constexpr bool is_float8(DType dtype) { return bits_of(dtype) == 8 && !is_integer(dtype); }

// The whole bytes that `count` elements take, or lie apart.
constexpr i64 bytes_of(DType dtype, i64 count = 1) { return count * bits_of(dtype) >> 3; }

using Device = int;  // the index of a CUDA device, or CPU
constexpr Device CPU = -1;

constexpr int MAX_RANK = 64;

// As Python prints it.
std::string tuple_text(const i64* values, int count);

struct Array {
  char* data;
  DType dtype;
  Device device;
  int rank;
  i64 shape[MAX_RANK];
  i64 strides[MAX_RANK];  // in elements; may be zero or negative

  bool empty() const;
  void make_contiguous();
  std::string shape_text() const;
  std::string device_text() const;
};

// An argument, for the messages about it.
struct Named {
  const char* name;
  const Array* array;

  const Array* operator->() const { return array; }
  std::string has_shape() const { return std::string(name) + " has shape " + array->shape_text(); }
  std::string has_dtype() const { return std::string(name) + " has dtype " + name_of(array->dtype); }
  std::string is_on() const { return std::string(name) + " is on " + array->device_text(); }
};

// The addresses from an array's first byte to past its last.
struct Span {
  std::intptr_t begin, end;
};
Span span_of(const Array& x);

// Whether the address ranges meet. Arrays that interleave without sharing an element count too.
bool may_overlap(const Array& x, const Array& y);

// Whether the two share a byte, if their first elements lie at these addresses. It is exact for layouts that come of
// slicing and permuting, and gives true for any that it cannot decide quickly.
bool share_memory(const Array& x, const void* x_data, const Array& y, const void* y_data);

// Whether it has, or spans, 2^56 elements. Below that, their bits, and the sum of a few byte counts, fit 63 bits.
bool is_too_large(const Array& x);

// Whether two indices lead to one element.
bool overlaps_itself(const Array& x);

// Whether each index leads to the same element in both.
bool same_view(const Array& x, const Array& y);

}  // namespace matmill
