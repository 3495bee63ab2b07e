// The contract between the paths, which are compiled once, and the kernels of each instruction set.
//
// Kernels work on words. A word has the size of an accumulator, and holds one element converted to its type, or two
// int8 elements that follow each other along K, as int16.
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

// `count` rows of a or columns of b, `stride` apart, with `depth` elements each, in the operand's own type.
struct Slice {
  const char* data;
  i64 stride, k_stride;
  int count, depth;
};

// Rows of words or of accumulators, each of them contiguous.
template <class Byte>
struct Rows {
  Byte* data;
  i64 pitch;

  Rows from(i64 row) const { return {data + row * pitch, pitch}; }
  operator Rows<const char>() const { return {data, pitch}; }
};
using Words = Rows<const char>;
using Accumulators = Rows<char>;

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

// The scales of a's rows or b's columns, from `first` and one block of K on. Kernels read those of adjacent columns
// together, so the first column must be a multiple of `lanes`: then no vector lies across two blocks of columns.
struct Scales {
  const char* data;
  i64 stride, block_stride, first;
  int shift;  // from a row or column to its scale

  const char* at(int index, int block = 0) const {
    return data + ((first + index) >> shift) * stride + block * block_stride;
  }
  Scales from(int index) const { return {data, stride, block_stride, first + index, shift}; }
};

// A scale applies either to each block's sum or to the whole sum. For the other of the two, it counts as 1.
inline Scales scales_of(const Product& product, Operand scale, bool for_blocks, i64 index, i64 k = 0) {
  constexpr int BYTES = sizeof(float), WHOLE_SHIFT = 63;
  static constexpr float ONE = 1;
  const Matrix& x = product.matrices[scale];
  if (!x.present || scales_blocks(product.matrices, scale) != for_blocks)
    return {reinterpret_cast<const char*>(&ONE), 0, 0, index, WHOLE_SHIFT};
  const i64 across = (scale == A_SCALE ? x.row : x.column) * BYTES,
            along = (scale == A_SCALE ? x.column : x.row) * BYTES;
  const GroupSize group_size = x.group_size[scale == A_SCALE ? 0 : 1];  // a power of two
  const int shift = group_size == WHOLE_AXIS ? WHOLE_SHIFT : __builtin_ctz(group_size);
  return {x.data + k / SCALE_BLOCK * along, across, along, index, shift};
}

struct BlockScales {
  Scales a, b;

  BlockScales from(int row) const { return {a.from(row), b}; }
};

// Writes the results for `rows` x `columns` accumulators, of which the first belongs at (row, column). It reads whole
// vectors, up to a cache line past a row of 32-bit accumulators and two past float64 ones, but only the elements of c,
// bias, the scales and out that it is asked for. A result does not depend on its place in the block.
using Finish = void(const Product& product, i64 row, i64 column, int rows, int columns, Accumulators acc);

// What one instruction set does with operands of one type.
//
// The three products set `acc` to a @ b, or with `add`, add a @ b to them: they sum from zero and add once.
struct Kernels {
  int word_bytes;
  int per_word;  // elements in a word
  int lanes;     // words in a vector
  int tile_n;    // columns of the register tile, and so of a panel

  // Writes each row as words, and fills its last vector with zeros.
  void (*pack_rows)(const Slice& slice, Rows<char> words);

  // Writes panels of `tile_n` columns, one after the other. A panel has `tile_n` words for each step along K.
  // Zeros fill the last vector of columns.
  void (*pack_panels)(const Slice& slice, char* panels);

  // The micro-kernel: 1 to TILE_M rows, `depth` words deep, times packed panels. It writes whole vectors.
  // Each sum is one chain of multiply-adds in the order of K, wherever it lies in the tile.
  void (*multiply_panels)(int rows, int columns, int depth, Words a, const char* panels, Accumulators acc, bool add,
                          const Ahead& ahead);

  // The same for b where it lies. Its columns must be adjacent, and fill whole vectors.
  void (*multiply_across)(int rows, Words a, const Slice& b, Accumulators acc, bool add);

  // Any number of rows from pack_rows(), times b where it lies. Its columns must each be contiguous.
  void (*multiply_along)(int rows, Words a, const Slice& b, Accumulators acc, bool add);

  // For 8-bit types: scales 1 to TILE_M rows of a block's sums, in whole vectors, and sets or adds to float32 `acc`.
  void (*add_block)(int rows, int columns, Accumulators block, const BlockScales& scales, Accumulators acc, bool add);

  // multiply_along() and add_block() for each block in turn, without breaking off the run along a column.
  void (*multiply_along_blocks)(int rows, Words a, const Slice& b, const BlockScales& scales, Accumulators acc,
                                bool add);

  // For floating accumulators: sets `totals` to them, or adds them, and leaves in `acc` only what that addition rounded
  // away. So the error of a sum does not grow with the number of carries. It reads and writes whole vectors.
  void (*carry)(int rows, int columns, Accumulators acc, Accumulators totals, bool add);

  Finish *finish_float32, *finish_float64, *finish_int32;  // for its type of accumulator, by epilogue_dtype()

  // For the types that can be quantized: pack_rows(), with float32 words.
  void (*pack_float32)(const Slice& slice, Rows<char> words);

  // For the types that they become. Both read whole vectors of such words, and take one number for all of x, or whole
  // vectors of one for each column. measure() raises it to the largest magnitude, or NaN. encode() divides by it.
  void (*measure)(int rows, int columns, Words x, bool each_column, float* largest);
  void (*encode)(int rows, int columns, Words x, bool each_column, const float* scales, Rows<char> q);
};

using KernelTable = std::array<Kernels, ARRAY_DTYPES>;  // by DType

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
