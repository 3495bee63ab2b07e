// The contract between the paths, which are compiled once, and the kernels, which are compiled for each instruction
// set.
//
// Kernels work on words. A word has the size of a sum, and holds one element converted to the type of the sums, or two
// int8 elements that follow each other along K, as int16. A line is a row of a or a column of b.
// All strides here are in bytes, and no pointer needs any alignment. No kernel allocates or throws.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <type_traits>
#include <utility>

#include "runtime/problem.h"

namespace matmill::cpu {

constexpr int TILE_M = 6;  // rows of the register tile
constexpr int DOT_M = 3;   // rows that share one pass of the dot kernel
constexpr int CACHE_LINE = 64;

// `count` lines of `depth` elements, in an operand's own type.
struct Lines {
  const char* data;
  i64 line_stride, k_stride;
  int count, depth;
};

// Rows of words or of sums, each of them contiguous.
template <class Byte>
struct Rows {
  Byte* data;
  i64 pitch;

  Rows from(i64 row) const { return {data + row * pitch, pitch}; }
  operator Rows<const char>() const { return {data, pitch}; }
};
using Words = Rows<const char>;
using Sums = Rows<char>;

// TILE_M rows that are needed next, and how many bytes of each go with a cache line of words. Only ever prefetched.
struct Ahead {
  Words rows;
  int step;
};

// One matrix of a batch, or all of them.
struct Product {
  Matrices matrices;
  i64 m, n, k;
  double alpha, beta;
  Activation activation;
  bool transposed;  // matrices[A] is the caller's b
};

// The scales of an operand's lines, from one line and one block of K on. Kernels read those of adjacent columns
// together, so the first column must be a multiple of `lanes`: then no vector lies across two blocks of columns.
struct Scales {
  const char* data;
  i64 line_stride, block_stride, first_line;
  int shift;  // from a line to its scale

  const char* at(int line, int block = 0) const {
    return data + ((first_line + line) >> shift) * line_stride + block * block_stride;
  }
  Scales from(int line) const { return {data, line_stride, block_stride, first_line + line, shift}; }
};

// A scale applies either to each block's sum or to the whole sum. For the other of the two, it counts as 1.
inline Scales scales_of(const Product& product, Operand scale, bool for_blocks, i64 line, i64 k = 0) {
  constexpr int BYTES = sizeof(float), WHOLE_SHIFT = 63;
  static constexpr float ONE = 1;
  const Matrix& x = product.matrices[scale];
  if (!x.present || scales_blocks(product.matrices, scale) != for_blocks)
    return {reinterpret_cast<const char*>(&ONE), 0, 0, line, WHOLE_SHIFT};
  const i64 across = (scale == A_SCALE ? x.row : x.column) * BYTES,
            along = (scale == A_SCALE ? x.column : x.row) * BYTES;
  const GroupSize group_size = x.group_size[scale == A_SCALE ? 0 : 1];  // a power of two
  const int shift = group_size == WHOLE_AXIS ? WHOLE_SHIFT : __builtin_ctz(group_size);
  return {x.data + k / SCALE_BLOCK * along, across, along, line, shift};
}

struct BlockScales {
  Scales a, b;

  BlockScales from(int row) const { return {a.from(row), b}; }
};

// Writes the results for `rows` x `columns` sums, the first of which belongs at (row, column). It reads whole vectors
// of sums, up to a cache line past a row of 32-bit sums and two past float64 ones, but only the elements of c, bias,
// the scales and out that it is asked for. A result does not depend on its place in the block.
using Finish = void(const Product& product, i64 row, i64 column, int rows, int columns, Sums sums);

// What one instruction set does with operands of one type.
//
// The three products set `sums` to a @ b, or with `add`, add a @ b to them: they sum from zero and add once.
struct Kernels {
  int word_bytes;
  int group;   // elements in a word
  int lanes;   // words in a vector
  int tile_n;  // columns of the register tile, and so of a panel

  // Writes each line as a row of words, and fills its last vector with zeros.
  void (*pack_rows)(const Lines& lines, Rows<char> words);

  // Writes panels of `tile_n` lines, one after the other. A panel has `tile_n` words for each step along K.
  // Zeros fill the last vector of lines.
  void (*pack_panels)(const Lines& lines, char* panels);

  // The micro-kernel: 1 to TILE_M rows, `depth` words deep, times packed panels. It writes whole vectors of sums.
  // Each sum is one chain of multiply-adds in the order of K, wherever it lies in the tile.
  void (*multiply_panels)(int rows, int columns, int depth, Words a, const char* panels, Sums sums, bool add,
                          const Ahead& ahead);

  // The same for b where it lies. Its lines must be adjacent, and fill whole vectors.
  void (*multiply_across)(int rows, Words a, const Lines& b, Sums sums, bool add);

  // Any number of rows from pack_rows(), times b where it lies. Its lines must each be contiguous.
  void (*multiply_along)(int rows, Words a, const Lines& b, Sums sums, bool add);

  // For 8-bit types: scales the sums of one block of K, in 1 to TILE_M rows, and sets float32 `sums` to them or adds
  // them. It reads and writes whole vectors of sums.
  void (*add_block)(int rows, int columns, Sums block, const BlockScales& scales, Sums sums, bool add);

  // multiply_along() and add_block() for each block in turn, without breaking off the run along a line.
  void (*multiply_along_blocks)(int rows, Words a, const Lines& b, const BlockScales& scales, Sums sums, bool add);

  Finish *finish_float32, *finish_float64, *finish_int32;  // for its type of sums, by epilogue_dtype()

  // For the types that can be quantized: pack_rows(), with float32 words.
  void (*pack_float32)(const Lines& lines, Rows<char> words);

  // For the types that they become. Both read whole vectors of such words, and take one number for all of x, or whole
  // vectors of one for each column. measure() raises it to the largest magnitude, or NaN. encode() divides by it.
  void (*measure)(int rows, int columns, Words x, bool each_column, float* largest);
  void (*encode)(int rows, int columns, Words x, bool each_column, const float* scales, Rows<char> q);
};

using KernelTable = std::array<Kernels, std::size(DTYPES)>;  // by DType

extern const KernelTable PORTABLE, AVX2, AVX512, NEON;

}  // namespace matmill::cpu

// Compiles the functions between the two for more than the baseline. A compiler flag would do that to the inline
// functions of every header too, and the linker might then pick those copies for the whole library. So include all
// shared headers first, and give everything in between internal linkage.
#define MATMILL_PRAGMA(text) _Pragma(#text)
#if defined(MATMILL_EMULATED_INTRINSICS)
#define MATMILL_BEGIN_TARGET(features)
#define MATMILL_END_TARGET
#elif defined(__clang__)
#define MATMILL_BEGIN_TARGET(features) \
  MATMILL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define MATMILL_END_TARGET MATMILL_PRAGMA(clang attribute pop)
#else
#define MATMILL_BEGIN_TARGET(features) MATMILL_PRAGMA(GCC push_options) MATMILL_PRAGMA(GCC target(features))
#define MATMILL_END_TARGET MATMILL_PRAGMA(GCC pop_options)
#endif
