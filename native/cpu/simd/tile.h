// The register tile: each step along K adds the outer product of a few words of a and a few vectors of b.
#pragma once

#include "cpu/simd/pack.h"

namespace matmill::cpu {
namespace {

template <class Format, int ROWS, int VECTORS>
struct Tile {
  using V = typename Format::V;
  using Sums = typename Format::Sums;
  Sums acc[ROWS][VECTORS];

  // The last vector may start `back` columns early, so that it ends with the last column.
  static MATMILL_INLINE i64 column_of(int vector, int back) {
    return vector * WIDTH<Format> - i64(vector == VECTORS - 1 ? back : 0);
  }

  MATMILL_INLINE void step(const char* a, i64 a_pitch, const char* b, i64 k_stride, int back = 0) {
    V columns[VECTORS];
    MATMILL_UNROLL
    for (int j = 0; j < VECTORS; ++j)
      columns[j] = read_across<Format>(b + column_of(j, back) * Format::BYTES, k_stride);
    MATMILL_UNROLL
    for (int i = 0; i < ROWS; ++i) {
      const V word = splat<V>(load<LaneOf<V>>(a + i * a_pitch));
      MATMILL_UNROLL
      for (int j = 0; j < VECTORS; ++j) acc[i][j] = Format::accumulate(word, columns[j], acc[i][j]);
    }
  }

  MATMILL_INLINE void write(Accumulators to, bool add, int back = 0) const {
    MATMILL_UNROLL
    for (int i = 0; i < ROWS; ++i) {
      MATMILL_UNROLL
      for (int j = 0; j < VECTORS; ++j) {
        char* place = to.from(i).data + column_of(j, back) * WORD_BYTES<Format>;
        store(place, add ? load<Sums>(place) + acc[i][j] : acc[i][j]);
      }
    }
  }
};

template <class Format, int ROWS, int VECTORS>
__attribute__((noinline)) void panel_tile(int depth, Words a, const char* b, Accumulators acc, bool add,
                                          const Ahead* ahead) {
  constexpr int WORD = WORD_BYTES<Format>, RUN = CACHE_LINE / WORD;
  Tile<Format, ROWS, VECTORS> tile = {};
  for (int i = 0; i < ROWS; ++i)
    for (int j = 0; j < VECTORS * VECTOR_BYTES; j += CACHE_LINE) __builtin_prefetch(acc.from(i).data + j);
  const char* end = a.data + depth * WORD;
  if (ahead) {
    for (const char* next = ahead->rows.data; end - a.data >= CACHE_LINE; next += ahead->step) {
      for (int i = 0; i < TILE_ROWS; ++i) __builtin_prefetch(next + i * ahead->rows.pitch, 0, 2);
      _Pragma("GCC unroll 2") for (int k = 0; k < RUN; ++k, a.data += WORD, b += PANEL_PITCH)
          tile.step(a.data, a.pitch, b, 0);
    }
  }
  _Pragma("GCC unroll 2") for (; a.data != end; a.data += WORD, b += PANEL_PITCH) tile.step(a.data, a.pitch, b, 0);
  tile.write(acc, add);
}

// Takes all the vectors that are left at once, as one alone has too few sums to hide their latency.
template <class Format, int ROWS, int VECTORS = TILE_VECTORS - 1>
MATMILL_INLINE void last_tile(int vectors, int depth, Words a, const char* b, Accumulators acc, bool add,
                              const Ahead* ahead) {
  if (vectors == VECTORS) return panel_tile<Format, ROWS, VECTORS>(depth, a, b, acc, add, ahead);
  if constexpr (VECTORS > 1) last_tile<Format, ROWS, VECTORS - 1>(vectors, depth, a, b, acc, add, ahead);
}

template <class Format, int ROWS = TILE_ROWS>
void multiply_panels(int rows, int columns, int depth, Words a, const char* panels, Accumulators acc, bool add,
                     const Ahead& ahead) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply_panels<Format, ROWS - 1>(rows, columns, depth, a, panels, acc, add, ahead);
  int vectors = ceil_div(columns, WIDTH<Format>);
  const Ahead* wanted = ahead.step ? &ahead : nullptr;
  for (; vectors >= TILE_VECTORS; vectors -= TILE_VECTORS, panels += depth * PANEL_PITCH, acc.data += PANEL_PITCH)
    panel_tile<Format, ROWS, TILE_VECTORS>(depth, a, panels, acc, add, std::exchange(wanted, nullptr));
  last_tile<Format, ROWS>(vectors, depth, a, panels, acc, add, wanted);
}

// For operands of `Format`, whose words are multiplied as `Packed` says.
template <class Format, class Packed = typename Format::Packed>
constexpr MicroKernel micro_kernel() {
  MicroKernel micro = sizes_of<Format>();
  micro.multiply_panels = multiply_panels<Packed>;
  return micro;
}

template <class Format>
void multiply_lanes(int count, int rows, int columns, int depth, Stack a, Stack b, Accumulators acc) {
  using V = typename Format::V;
  for (; count > 0;
       count -= TILE_VECTORS * WIDTH<Format>, a.data += a.next, b.data += b.next, acc.data += PANEL_PITCH) {
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) {
        V sums[TILE_VECTORS] = {};
        const char *x = a.data + i * a.stride, *y = b.data + j * b.stride;
        for (int k = 0; k < depth; ++k, x += a.k_stride, y += b.k_stride) {
          MATMILL_UNROLL
          for (int v = 0; v < TILE_VECTORS; ++v)
            sums[v] = Format::accumulate(load<V>(x + v * VECTOR_BYTES), load<V>(y + v * VECTOR_BYTES), sums[v]);
        }
        MATMILL_UNROLL
        for (int v = 0; v < TILE_VECTORS; ++v) store(acc.from(i * columns + j).data + v * VECTOR_BYTES, sums[v]);
      }
    }
  }
}

// Does as many tiles as b has vectors for, from `column` on, and then a narrower one for the rest.
template <class Format, int ROWS, int VECTORS>
MATMILL_INLINE void sweep_tiles(Words a, const Slice b, int column, Accumulators acc, bool add) {
  constexpr int PER_WORD = Format::PER_WORD, TILE_N = VECTORS * WIDTH<Format>;
  for (; column + TILE_N - WIDTH<Format> < b.count; column += TILE_N) {
    Tile<Format, ROWS, VECTORS> tile = {};
    const int back = std::max(column + TILE_N - b.count, 0);
    const char *word = a.data, *from = b.data + column * Format::BYTES;
    for (int left = b.depth; left > 0; left -= PER_WORD, word += WORD_BYTES<Format>, from += PER_WORD * b.k_stride) {
      // The last pair of an odd depth reads its one element twice, against a zero in a.
      tile.step(word, a.pitch, from, left > 1 ? b.k_stride : 0, back);
    }
    tile.write({acc.data + column * WORD_BYTES<Format>, acc.pitch}, add, back);
  }
  if constexpr (VECTORS > 1) sweep_tiles<Format, ROWS, VECTORS - 1>(a, b, column, acc, add);
}

template <class Format, int ROWS = TILE_ROWS>
void multiply_across(int rows, Words a, const Slice& b, Accumulators acc, bool add) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply_across<Format, ROWS - 1>(rows, a, b, acc, add);
  constexpr int VECTORS = ROWS <= 2 ? 4 : TILE_VECTORS;  // enough independent accumulators to hide their latency
  sweep_tiles<Format, ROWS, VECTORS>(a, b, 0, acc, add);
}

template <class V>
void carry(int rows, int columns, Accumulators acc, Accumulators totals, bool add) {
  const int bytes = columns * sizeof(LaneOf<V>);
  for (; rows > 0; --rows, acc = acc.from(1), totals = totals.from(1)) {
    for (int j = 0; j < bytes; j += VECTOR_BYTES) {
      const V part = load<V>(acc.data + j), before = add ? load<V>(totals.data + j) : V{};
      const V total = before + part, lost = part - (total - before);
      store(totals.data + j, total);
      store(acc.data + j, lost - lost == 0 ? lost : V{});  // an infinite total must not become NaN
    }
  }
}

}  // namespace
}  // namespace matmill::cpu
