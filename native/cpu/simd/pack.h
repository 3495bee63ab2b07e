// Copies blocks of an operand into the layouts that the micro-kernel reads, converting on the way.
#pragma once

#include "cpu/simd/formats.h"

namespace matmill::cpu {
namespace {

constexpr int PANEL_PITCH = TILE_VECTORS * VECTOR_BYTES;

// The hardware does not see a short run coming, when each starts on another page.
constexpr int RUNS_AHEAD = 8;
constexpr int DENSE_BYTES_AHEAD = 4 << 10;  // in tiny matrices, whose two operands are packed by turns

template <class Format>
void pack_rows(const Slice& slice, Rows<char> words) {
  constexpr int BYTES = Format::BYTES, PER_WORD = Format::PER_WORD, W = WIDTH<Format>;
  const Slice x = slice;  // a copy, which the stores cannot alias
  const int whole_rows = x.stride == BYTES && x.k_stride != BYTES ? x.count / W * W : 0;
  const int whole_depth = x.depth / (W * PER_WORD) * (W * PER_WORD);
  for (int k = 0; k < whole_depth && whole_rows; k += W * PER_WORD) {
    for (int row = 0; row < whole_rows; row += W) {
      typename Format::V square[W];
      const char* from = x.data + row * BYTES + k * x.k_stride;
      MATMILL_UNROLL
      for (int i = 0; i < W; ++i, from += PER_WORD * x.k_stride) {
        __builtin_prefetch(from + 2 * RUNS_AHEAD * x.k_stride);
        square[i] = read_across<Format>(from, x.k_stride);
      }
      transpose(square);
      MATMILL_UNROLL
      for (int i = 0; i < W; ++i) store(words.from(row + i).data + k / PER_WORD * WORD_BYTES<Format>, square[i]);
    }
  }
  for (int row = 0; row < x.count; ++row) {
    int k = row < whole_rows ? whole_depth : 0;
    const char* from = x.data + row * x.stride;
    char* to = words.from(row).data + k / PER_WORD * WORD_BYTES<Format>;
    if (x.k_stride == BYTES)
      for (; k < whole_depth; k += W * PER_WORD, to += VECTOR_BYTES) store(to, Format::read(from + k * BYTES));
    for (; k < x.depth; k += W * PER_WORD, to += VECTOR_BYTES)
      store(to, gather_along<Format>(from + k * x.k_stride, x.k_stride, x.depth - k));
  }
}

// Packs a vector of columns of any strides, from element `k` to their end. The elements of many steps are gathered
// before any is converted, as a vector load stalls while the narrower stores that feed it are under way.
template <class Format>
void gather_panel(const Slice x, int column, int k, char* panel) {
  constexpr int BYTES = Format::BYTES, PER_WORD = Format::PER_WORD, W = WIDTH<Format>, STEPS = 32;
  if constexpr (has_masks(W * BYTES)) {  // then adjacent columns need no narrower stores
    for (; x.stride == BYTES && x.count - column < W && k + PER_WORD <= x.depth; k += PER_WORD) {
      char word[PER_WORD][W * BYTES];
      MATMILL_UNROLL
      for (int i = 0; i < PER_WORD; ++i)
        pad_elements<BYTES, W>(word[i], x.data + column * BYTES + (k + i) * x.k_stride, BYTES,
                               std::min(x.count - column, W - 1));
      store(panel + k / PER_WORD * PANEL_PITCH, read_across<Format>(&word[0][0], W * BYTES));
    }
  }
  char elements[STEPS][W * BYTES];
  for (; k < x.depth; k += STEPS) {
    const int steps = std::min(STEPS, x.depth - k);
    const char* from = x.data + column * x.stride + k * x.k_stride;
    for (int i = 0; i < steps; ++i, from += x.k_stride)
      pad_elements<BYTES, W>(elements[i], from, x.stride, x.count - column);
    for (int i = steps; i % PER_WORD; ++i) std::memset(elements[i], 0, W * BYTES);
    for (int i = 0; i < steps; i += PER_WORD)
      store(panel + (k + i) / PER_WORD * PANEL_PITCH, read_across<Format>(&elements[0][0] + i * W * BYTES, W * BYTES));
  }
}

// Packs the ends of contiguous columns, from `k` on, which have at most STEPS words. The compiler drops the part of the
// transposition that would give later steps.
template <class Format, int STEPS = WIDTH<Format>>
void transpose_ends(const Slice& slice, int k, i64 panel_bytes, char* panels) {
  constexpr int BYTES = Format::BYTES, PER_WORD = Format::PER_WORD, W = WIDTH<Format>, TILE_N = TILE_VECTORS * W;
  const Slice x = slice;
  const int rest = x.depth - k;
  if constexpr (STEPS > 4)
    if (rest <= STEPS / 2 * PER_WORD) return transpose_ends<Format, STEPS / 2>(slice, k, panel_bytes, panels);
  // Where no gap lies between the columns, a vector may run on into the next ones, if no word is cut.
  const i64 readable = x.stride == x.depth * BYTES && rest % PER_WORD == 0 ? x.count * x.stride : 0;
  for (int column = 0; column < x.count; column += W) {
    const i64 offset = column * x.stride + k * BYTES;
    const char* from = x.data + offset;
    i64 stride = x.stride;
    char padded[W][W * PER_WORD * BYTES];
    if (!readable || offset + (W - 1) * stride + i64(sizeof padded[0]) > readable) {
      for (int i = 0; i < W; ++i)
        pad_elements<BYTES, W * PER_WORD>(padded[i], from + std::min(i, x.count - column - 1) * stride, BYTES,
                                          column + i < x.count ? rest : 0);
      from = &padded[0][0], stride = sizeof padded[0];
    }
    typename Format::V square[W];
    MATMILL_UNROLL
    for (int i = 0; i < W; ++i, from += stride) {
      __builtin_prefetch(from + DENSE_BYTES_AHEAD, 0, 2);
      square[i] = Format::read(from);
    }
    transpose(square);
    char* to = panels + column / TILE_N * panel_bytes + column % TILE_N * WORD_BYTES<Format>;
    MATMILL_UNROLL
    for (int i = 0; i < STEPS; ++i)
      if (i * PER_WORD < rest) store(to + (k / PER_WORD + i) * PANEL_PITCH, square[i]);
  }
}

// Fills the last group of words with zeros, for a vector of columns.
template <class Format>
MATMILL_INLINE void pad_panel(int depth, char* panel) {
  for (int word = ceil_div(depth, Format::PER_WORD); word % Format::GROUP_WORDS; ++word)
    store(panel + word * PANEL_PITCH, U32{});
}

template <class Format>
void pack_panels(const Slice& slice, char* panels) {
  constexpr int BYTES = Format::BYTES, PER_WORD = Format::PER_WORD, W = WIDTH<Format>, TILE_N = TILE_VECTORS * W;
  const Slice x = slice;
  const i64 panel_bytes = i64(words_for<Format>(x.depth)) * PANEL_PITCH;
  int whole_columns = 0, whole_depth = 0;  // what needs no gathering
  if (x.stride == BYTES && x.k_stride != BYTES) {
    whole_columns = x.count / W * W;
    whole_depth = x.depth / PER_WORD * PER_WORD;
    for (int k = 0; k < whole_depth && whole_columns; k += PER_WORD) {
      const char* from = x.data + k * x.k_stride;
      char* to = panels + k / PER_WORD * PANEL_PITCH;
      for (int column = 0; column < whole_columns; column += TILE_N, to += panel_bytes) {
        for (int i = 0; i < PER_WORD; ++i) __builtin_prefetch(from + column * BYTES + (RUNS_AHEAD + i) * x.k_stride);
        MATMILL_UNROLL
        for (int j = 0; j < TILE_VECTORS; ++j)
          if (column + j * W < whole_columns)
            store(to + j * VECTOR_BYTES, read_across<Format>(from + (column + j * W) * BYTES, x.k_stride));
      }
    }
  } else if (x.k_stride == BYTES) {
    whole_columns = x.count;
    whole_depth = x.depth / (W * PER_WORD) * (W * PER_WORD);
    for (int column = 0; column < whole_columns; column += W) {
      char* to = panels + column / TILE_N * panel_bytes + column % TILE_N * WORD_BYTES<Format>;
      for (int k = 0; k < whole_depth; k += W * PER_WORD) {
        typename Format::V square[W];
        const char* from = x.data + column * x.stride + k * BYTES;
        MATMILL_UNROLL
        for (int i = 0; i < W; ++i, from += x.stride) {
          __builtin_prefetch(from + W * x.stride, 0, 2);
          square[i] = column + i < x.count ? Format::read(from) : typename Format::V{};
        }
        transpose(square);
        MATMILL_UNROLL
        for (int i = 0; i < W; ++i, to += PANEL_PITCH) store(to, square[i]);
      }
    }
    if (x.depth - whole_depth > 1) {
      transpose_ends<Format>(x, whole_depth, panel_bytes, panels);
      whole_depth = x.depth;
    }
  }
  for (int column = 0; column < x.count; column += W) {
    char* to = panels + column / TILE_N * panel_bytes + column % TILE_N * WORD_BYTES<Format>;
    if (const int k = column < whole_columns ? whole_depth : 0; k < x.depth) gather_panel<Format>(x, column, k, to);
    pad_panel<Format>(x.depth, to);
  }
}

template <class Format>
constexpr Packer PACKER = {pack_rows<Format>, pack_panels<Format>, nullptr, nullptr};

}  // namespace
}  // namespace matmill::cpu
