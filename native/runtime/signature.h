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

// Compared and hashed as bytes, so neither struct has padding. Stored plans have their own encoding: see plan_key.h.
struct Layout {
  DType dtype;
  Order order;          // `strided` for an operand without a layout
  bool aligned;         // every contiguous row or column starts on 16 bytes, at strides that TMA takes
  bool whole_vectors;   // and ends on 16 bytes too
  bool on_cache_lines;  // they lie a multiple of 128 bytes apart, which only matters for speed
  bool repeats[4];      // the stride is zero along an axis longer than 1: batch[0], batch[1], rows, columns
  // Of what decodes a packed b: its rows are whole aligned vectors of so many bytes, up to 16.
  std::uint8_t vector_bytes;
  bool interleaved;  // of a gated b: its columns alternate with the up's, in aligned rows
  bool unused;
  GroupSize group_size[2];  // of a scale, or of what decodes a packed b

  static Layout strided(DType dtype, GroupSize rows = 0, GroupSize columns = 0) {
    return {dtype, Order::strided, false, false, false, {}, 0, false, false, {rows, columns}};
  }
};

struct Signature {
  i64 batch[2], m, n, k;  // each rounded up to the top of its range
  Layout layouts[OPERANDS];
  Device device;
  Kind kind;
  Form form;
  Activation activation;
  DType accumulator_dtype, epilogue_dtype;
  Gating gating;
  Options options;
  bool has_full_gate, symmetric;
  bool unused[6];

  bool operator==(const Signature& other) const;
  struct Hash {
    std::size_t operator()(const Signature& signature) const;
  };
};

Signature signature_of(const Problem& problem);

// The largest M, N or K that shares a plan with `size`.
i64 top_of_range(i64 size);

}  // namespace matmill
