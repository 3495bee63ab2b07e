// Dot products of a few rows with lines that are contiguous along K. Each sum has a vector of its own until the end.
#pragma once

#include "cpu/simd/formats.h"

namespace matmill::cpu {
namespace {

constexpr int DOT_N = 4;

template <class Format, int ROWS>
struct Dots {
  using V = typename Format::V;
  V sums[ROWS][DOT_N];

  template <bool WHOLE>
  MATMILL_INLINE void step(Words a, const char* const* lines, i64 offset, int count) {
    V words[ROWS];
    MATMILL_UNROLL
    for (int i = 0; i < ROWS; ++i) words[i] = load<V>(a.from(i).data);
    MATMILL_UNROLL
    for (int j = 0; j < DOT_N; ++j) {
      const V line =
          WHOLE ? Format::read(lines[j] + offset) : gather_along<Format>(lines[j] + offset, Format::BYTES, count);
      MATMILL_UNROLL
      for (int i = 0; i < ROWS; ++i) sums[i][j] = Format::accumulate(words[i], line, sums[i][j]);
    }
  }
};

// The first DOT_N lines of b, or as many as it has.
template <class Format, int ROWS = DOT_M>
void dot_tile(int rows, Words a, const Lines& b, Sums sums, bool add) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return dot_tile<Format, ROWS - 1>(rows, a, b, sums, add);
  using Sum = LaneOf<typename Format::V>;
  constexpr int STEP = WIDTH<Format> * Format::GROUP * Format::BYTES;
  const char* lines[DOT_N];
  for (int j = 0; j < DOT_N; ++j) lines[j] = b.data + std::min(j, b.count - 1) * b.line_stride;
  const i64 bytes = b.depth * Format::BYTES, next_tile = DOT_N * b.line_stride;
  Dots<Format, ROWS> dots = {};
  i64 offset = 0;
  while (offset + CACHE_LINE <= bytes) {
    // With nothing to convert and one row, the loads alone keep the memory busy.
    if constexpr (ROWS > 1 || Format::BYTES < 4)
      for (int j = 0; j < DOT_N; ++j) __builtin_prefetch(lines[j] + offset + next_tile, 0, 2);
    _Pragma("GCC unroll 2") for (int i = 0; i < CACHE_LINE / STEP; ++i, offset += STEP, a.data += VECTOR_BYTES)
        dots.template step<true>(a, lines, offset, 0);
  }
  for (; offset < bytes; offset += STEP, a.data += VECTOR_BYTES)
    dots.template step<false>(a, lines, offset, (bytes - offset) / Format::BYTES);
  MATMILL_UNROLL
  for (int i = 0; i < ROWS; ++i) {
    MATMILL_UNROLL
    for (int j = 0; j < DOT_N; ++j) {
      char* place = sums.from(i).data + j * sizeof(Sum);
      const Sum sum = sum_of_lanes(dots.sums[i][j]);
      if (j < b.count) store(place, add ? load<Sum>(place) + sum : sum);
    }
  }
}

template <class Format>
void multiply_along(int rows, Words a, const Lines& lines, Sums sums, bool add) {
  for (Lines b = lines; b.count > 0; b.count -= DOT_N, b.data += DOT_N * b.line_stride) {
    for (int i = 0; i < rows; i += DOT_M) dot_tile<Format>(rows - i, a.from(i), b, sums.from(i), add);
    sums.data += DOT_N * WORD_BYTES<Format>;
  }
}

}  // namespace
}  // namespace matmill::cpu
