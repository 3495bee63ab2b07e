// Copies blocks of an operand into the layouts that the micro-kernel reads, converting on the way.
#pragma once

#include "cpu/simd/formats.h"

namespace matmill::cpu {
namespace {

constexpr int PANEL_PITCH = TILE_VECTORS * VECTOR_BYTES;

// The hardware does not see a short run coming, when each starts on another page.
constexpr int RUNS_AHEAD = 8;

template <class Format>
void pack_rows(const Lines& lines, Rows<char> words) {
  constexpr int BYTES = Format::BYTES, GROUP = Format::GROUP, W = WIDTH<Format>;
  const Lines x = lines;  // a copy, which the stores cannot alias
  const int whole_lines = x.line_stride == BYTES && x.k_stride != BYTES ? x.count / W * W : 0;
  const int whole_depth = x.depth / (W * GROUP) * (W * GROUP);
  for (int k = 0; k < whole_depth && whole_lines; k += W * GROUP) {
    for (int line = 0; line < whole_lines; line += W) {
      typename Format::V square[W];
      const char* from = x.data + line * BYTES + k * x.k_stride;
      MATMILL_UNROLL
      for (int i = 0; i < W; ++i, from += GROUP * x.k_stride) {
        __builtin_prefetch(from + 2 * RUNS_AHEAD * x.k_stride);
        square[i] = read_across<Format>(from, x.k_stride);
      }
      transpose(square);
      MATMILL_UNROLL
      for (int i = 0; i < W; ++i) store(words.from(line + i).data + k / GROUP * WORD_BYTES<Format>, square[i]);
    }
  }
  for (int line = 0; line < x.count; ++line) {
    int k = line < whole_lines ? whole_depth : 0;
    const char* from = x.data + line * x.line_stride;
    char* to = words.from(line).data + k / GROUP * WORD_BYTES<Format>;
    if (x.k_stride == BYTES)
      for (; k < whole_depth; k += W * GROUP, to += VECTOR_BYTES) store(to, Format::read(from + k * BYTES));
    for (; k < x.depth; k += W * GROUP, to += VECTOR_BYTES)
      store(to, gather_along<Format>(from + k * x.k_stride, x.k_stride, x.depth - k));
  }
}

// Packs a vector of lines of any strides, from element `k` to their end. The elements of many steps are gathered before
// any is converted, as a vector load stalls while the narrower stores that feed it are under way.
template <class Format>
void gather_panel(const Lines x, int line, int k, char* panel) {
  constexpr int BYTES = Format::BYTES, GROUP = Format::GROUP, W = WIDTH<Format>, STEPS = 32;
  char elements[STEPS][W * BYTES];
  for (; k < x.depth; k += STEPS) {
    const int steps = std::min(STEPS, x.depth - k);
    const char* from = x.data + line * x.line_stride + k * x.k_stride;
    for (int i = 0; i < steps; ++i, from += x.k_stride) {
      std::memset(elements[i], 0, W * BYTES);
      copy_elements<BYTES, W>(elements[i], BYTES, from, x.line_stride, x.count - line);
    }
    if (steps % GROUP) std::memset(elements[steps], 0, W * BYTES);
    for (int i = 0; i < steps; i += GROUP)
      store(panel + (k + i) / GROUP * PANEL_PITCH, read_across<Format>(&elements[0][0] + i * W * BYTES, W * BYTES));
  }
}

template <class Format>
void pack_panels(const Lines& lines, char* panels) {
  constexpr int BYTES = Format::BYTES, GROUP = Format::GROUP, W = WIDTH<Format>, TILE_N = TILE_VECTORS * W;
  const Lines x = lines;
  const i64 panel_bytes = ceil_div(x.depth, GROUP) * PANEL_PITCH;
  int whole_lines = 0, whole_depth = 0;  // what needs no gathering
  if (x.line_stride == BYTES && x.k_stride != BYTES) {
    whole_lines = x.count / W * W;
    whole_depth = x.depth / GROUP * GROUP;
    for (int k = 0; k < whole_depth && whole_lines; k += GROUP) {
      const char* from = x.data + k * x.k_stride;
      char* to = panels + k / GROUP * PANEL_PITCH;
      for (int line = 0; line < whole_lines; line += TILE_N, to += panel_bytes) {
        for (int i = 0; i < GROUP; ++i) __builtin_prefetch(from + line * BYTES + (RUNS_AHEAD + i) * x.k_stride);
        MATMILL_UNROLL
        for (int j = 0; j < TILE_VECTORS; ++j)
          if (line + j * W < whole_lines)
            store(to + j * VECTOR_BYTES, read_across<Format>(from + (line + j * W) * BYTES, x.k_stride));
      }
    }
  } else if (x.k_stride == BYTES) {
    whole_lines = x.count;
    whole_depth = x.depth / (W * GROUP) * (W * GROUP);
    for (int line = 0; line < whole_lines; line += W) {
      char* to = panels + line / TILE_N * panel_bytes + line % TILE_N * WORD_BYTES<Format>;
      for (int k = 0; k < whole_depth; k += W * GROUP) {
        typename Format::V square[W];
        const char* from = x.data + line * x.line_stride + k * BYTES;
        MATMILL_UNROLL
        for (int i = 0; i < W; ++i, from += x.line_stride) {
          __builtin_prefetch(from + W * x.line_stride, 0, 2);
          square[i] = line + i < x.count ? Format::read(from) : typename Format::V{};
        }
        transpose(square);
        MATMILL_UNROLL
        for (int i = 0; i < W; ++i, to += PANEL_PITCH) store(to, square[i]);
      }
    }
  }
  for (int line = 0; line < x.count; line += W) {
    char* to = panels + line / TILE_N * panel_bytes + line % TILE_N * WORD_BYTES<Format>;
    if (const int k = line < whole_lines ? whole_depth : 0; k < x.depth) gather_panel<Format>(x, line, k, to);
  }
}

}  // namespace
}  // namespace matmill::cpu
