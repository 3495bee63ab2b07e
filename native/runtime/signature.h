// All that a planner may know about a Problem. One plan serves every Problem with the same signature.
#pragma once

#include "runtime/problem.h"

namespace matmill {

enum class Order : std::uint8_t {
  absent,
  row_major,     // rows are contiguous
  column_major,  // columns are contiguous
  strided,       // neither
};
constexpr const char* ORDERS[] = {"absent", "row_major", "column_major", "strided"};

struct Layout {
  DType dtype;
  Order order;
  bool aligned;         // every contiguous line starts on 16 bytes, at strides that the copy engine takes
  bool whole_vectors;   // and ends on 16 bytes too
  bool on_cache_lines;  // the lines lie a multiple of 128 bytes apart, which only matters for speed
  bool repeats[4];      // the stride is zero along an axis longer than 1: batch[0], batch[1], rows, columns
};

// Kernels read a scale with any strides, so only this matters.
struct ScaleLayout {
  bool present;
  Grain grain[2];
};

// Compared and hashed as bytes, so it has no padding.
struct Signature {
  i64 batch[2], m, n, k;  // each rounded up to the top of its range
  Device device;
  Layout layouts[OUT + 1];
  ScaleLayout scales[2];
  DType sum_dtype, epilogue_dtype;
  Activation activation;
  Form form;
  bool unused;
  Options options;
  bool also_unused[6];

  bool operator==(const Signature& other) const;
  struct Hash {
    std::size_t operator()(const Signature& signature) const;
  };
};

Signature signature_of(const Problem& problem);

// The largest M, N or K that shares a plan with `size`.
i64 top_of_range(i64 size);

}  // namespace matmill
