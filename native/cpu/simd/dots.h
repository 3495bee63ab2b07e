// Dot products of a few rows with lines that are contiguous along K. Each sum has a vector of its own until the end.
#pragma once

#include "cpu/simd/scales.h"

namespace matmill::cpu {
namespace {

constexpr int DOT_N = 4;

template <class Format, int ROWS>
struct Dots {
  using V = typename Format::V;
  static constexpr int STEP = WIDTH<Format> * Format::GROUP * Format::BYTES;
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

  static MATMILL_INLINE void prefetch_next_tile(const char* const* lines, i64 line_stride, i64 offset) {
    for (int j = 0; j < DOT_N; ++j) __builtin_prefetch(lines[j] + offset + DOT_N * line_stride, 0, 2);
  }

  // Adds each line from `offset` to its end at `bytes`. `a` starts at `offset`.
  MATMILL_INLINE void add_rest(Words a, const char* const* lines, i64 line_stride, i64 offset, i64 bytes) {
    while (offset + CACHE_LINE <= bytes) {
      // With nothing to convert and one row, the loads alone keep the memory busy.
      if constexpr (ROWS > 1 || Format::BYTES < 4) prefetch_next_tile(lines, line_stride, offset);
      _Pragma("GCC unroll 2") for (int i = 0; i < CACHE_LINE / STEP; ++i, offset += STEP, a.data += VECTOR_BYTES)
          step<true>(a, lines, offset, 0);
    }
    for (; offset < bytes; offset += STEP, a.data += VECTOR_BYTES)
      step<false>(a, lines, offset, (bytes - offset) / Format::BYTES);
  }

  // The same for one block of scales. As nested loops, so short a run would keep its sums on the stack.
  MATMILL_INLINE void add_one_block(Words a, const char* const* lines, i64 line_stride, i64 offset) {
    for (int i = 0; i < SCALE_BLOCK; i += CACHE_LINE) prefetch_next_tile(lines, line_stride, offset + i);
    _Pragma("GCC unroll 8") for (int i = 0; i < SCALE_BLOCK / STEP; ++i, offset += STEP, a.data += VECTOR_BYTES)
        step<true>(a, lines, offset, 0);
  }
};

// The first DOT_N lines of b, or as many as it has.
template <class Format, int ROWS = DOT_M>
void dot_tile(int rows, Words a, const Lines& b, Sums sums, bool add) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return dot_tile<Format, ROWS - 1>(rows, a, b, sums, add);
  using Sum = LaneOf<typename Format::V>;
  const char* lines[DOT_N];
  for (int j = 0; j < DOT_N; ++j) lines[j] = b.data + std::min(j, b.count - 1) * b.line_stride;
  Dots<Format, ROWS> dots = {};
  dots.add_rest(a, lines, b.line_stride, 0, b.depth * Format::BYTES);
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

// In each run of 2 * BLOCK lanes: the sum of x's two blocks, then that of y's.
template <int BLOCK, class V>
MATMILL_INLINE V fold(V x, V y) {
  return pair_blocks<BLOCK, 0>(x, y) + pair_blocks<BLOCK, 1>(x, y);
}

// Lane j is the sum of the lanes of x[j]. Adding them up together takes half the shuffles.
template <class V>
MATMILL_INLINE V sums_of_lanes(const V (&x)[DOT_N]) {
  V sums = fold<2>(fold<1>(x[0], x[1]), fold<1>(x[2], x[3]));
  if constexpr (LANES > 4) sums += pair_blocks<4, 1>(sums, sums);
  if constexpr (LANES > 8) sums += pair_blocks<8, 1>(sums, sums);
  return sums;
}

template <class Format, int ROWS>
MATMILL_INLINE void add_dots(const Dots<Format, ROWS>& dots, const BlockScales& scales, int count, int block,
                             F32* totals) {
  const F32 b_scales = read_scales<DOT_N>(scales.b, 0, count, block);
  MATMILL_UNROLL
  for (int i = 0; i < ROWS; ++i)
    totals[i] = add_scaled(sums_of_lanes(dots.sums[i]), load<float>(scales.a.at(i, block)), b_scales, totals[i]);
}

// dot_tile() with block scales, for elements of one byte.
template <class Format, int ROWS = DOT_M>
void scaled_dot_tile(int rows, Words a, const Lines& b, const BlockScales& scales, Sums sums, bool add) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return scaled_dot_tile<Format, ROWS - 1>(rows, a, b, scales, sums, add);
  const int count = std::min(DOT_N, b.count);
  const char* lines[DOT_N];
  for (int j = 0; j < DOT_N; ++j) lines[j] = b.data + std::min(j, count - 1) * b.line_stride;
  F32 totals[ROWS] = {};
  for (int i = 0; add && i < ROWS; ++i) totals[i] = gather_along<Plain<float>>(sums.from(i).data, sizeof(float), count);
  i64 offset = 0;
  int block = 0;
  for (; offset + SCALE_BLOCK <= b.depth; offset += SCALE_BLOCK, ++block) {
    Dots<Format, ROWS> dots = {};
    dots.add_one_block(a, lines, b.line_stride, offset);
    a.data += SCALE_BLOCK / Format::GROUP * WORD_BYTES<Format>;
    add_dots(dots, scales, count, block, totals);
  }
  if (offset < b.depth) {
    Dots<Format, ROWS> dots = {};
    dots.add_rest(a, lines, b.line_stride, offset, b.depth);
    add_dots(dots, scales, count, block, totals);
  }
  for (int i = 0; i < ROWS; ++i)
    copy_short<sizeof(float), 2 * DOT_N>(sums.from(i).data, reinterpret_cast<const char*>(&totals[i]), count);
}

template <class Format>
void multiply_along_blocks(int rows, Words a, const Lines& lines, const BlockScales& all_scales, Sums sums, bool add) {
  BlockScales scales = all_scales;
  for (Lines b = lines; b.count > 0; b.count -= DOT_N, b.data += DOT_N * b.line_stride) {
    for (int i = 0; i < rows; i += DOT_M)
      scaled_dot_tile<Format>(rows - i, a.from(i), b, scales.from(i), sums.from(i), add);
    sums.data += DOT_N * sizeof(float);
    scales.b = scales.b.from(DOT_N);
  }
}

}  // namespace
}  // namespace matmill::cpu
