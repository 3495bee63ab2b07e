// The contract between the paths, which are compiled once, and the kernels of each instruction set.
//
// Kernels work on words. A word has the size of an accumulator, and holds one element, or several that follow each
// other along K. Packers turn the stored types into words, and a micro-kernel multiplies one type of word. All strides
// here are in bytes, and no pointer needs any alignment. No kernel allocates or throws.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <iterator>
#include <limits>
#include <type_traits>
#include <utility>

#include "runtime/packing.h"
#include "runtime/problem.h"

namespace matmill::cpu {

constexpr int CACHE_LINE = 64;
constexpr int OVERREAD = 4 * CACHE_LINE;  // see Finish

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

// A block of an array that is read or written in its own type, such as c, bias or out.
struct Block {
  char* data;
  i64 row, column;
  DType dtype;
};

// The rows of the next strip, and how many bytes of each go with a cache line of words. Only ever prefetched.
struct Ahead {
  Words rows;
  int step;
  bool along = false;  // for a matrix unit: what comes from memory is the rest of this strip's own rows
};

// A gated product has no c. In its place, these are the slopes along the sum of each side, if they are wanted.
constexpr Operand SLOPES = C;

// One matrix of a batch, or all of them. A gated product has two sides, which are the gate's product and the up's.
// It is described as the first, and its operands' outer batch strides lead to the second.
struct Product {
  Matrices matrices;
  i64 m, n, k;
  double alpha, beta;
  Activation activation;
  bool transposed;  // matrices[A] is the caller's b
  Gate gate;

  // Where the columns of the gate's weight and the up's alternate, b is both, and `n` is twice the result's.
  // Then this is the number of columns from one of the gate's to the up's: 1 or -1.
  int weave;

  // Describes the same numbers as the product of b's transpose and a's.
  void swap_operands() {
    transposed = !transposed;
    std::swap(m, n);
    transpose(matrices);
  }

  Product side(int number) const {
    Product one = *this;
    if (number)
      for (Matrix& x : one.matrices) x.advance(x.batch[0]);
    return one;
  }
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

constexpr int SMALLEST_GROUP = 16, SMALLEST_BYTE_GROUP = 32;  // of any packed weight, and of one with 8-bit codes
static_assert([] {
  for (const Format& format : FORMATS)
    for (int size : format.group_sizes)
      if (size & (size - 1) || size % (bits_of(format.codes) == 8 ? SMALLEST_BYTE_GROUP : SMALLEST_GROUP)) return false;
  return true;
}());
constexpr int CODES_SLICE_K = 4096, CODES_STEP_K = 128;  // see multiply_codes()

// Columns of a packed b, from the start of a group on. The codes of each are contiguous. `scales` and `zeros` are as
// deep as there are groups. What the weight lacks has null `data`.
struct PackedSlice {
  Slice codes, scales, zeros;
  Scales divisors;  // its global scale
  DType scale_dtype;
  int group_shift;  // from an index along K to its group
};

// Writes the results for `rows` x `columns` accumulators, of which the first belongs at (row, column). It reads whole
// vectors, up to OVERREAD bytes past a row of accumulators, but only the elements of c, bias, the scales and out that
// it is asked for. A result does not depend on its place in the block.
// The accumulators of a second side lie `side_bytes` after those of the first.
using Finish = void(const Product& product, i64 row, i64 column, int rows, int columns, Accumulators acc,
                    i64 side_bytes);

// By epilogue_dtype().
struct Finishes {
  Finish *float32, *float64, *int32;
};

// The types that operands are packed into.
enum class Word { float32, float64, bfloat16_pair, int16_pair, int8_quad, int32 };
constexpr int WORD_TYPES = int(Word::int32) + 1;

using MultiplyPanels = void(int rows, int columns, int depth, Words a, const char* panels, Accumulators acc, bool add,
                            const Ahead& ahead);

// How an instruction set multiplies one type. The five loops know nothing else about it.
//
// This and the other products set `acc` to a @ b, or with `add`, add a @ b to them: they sum from zero and add once.
struct MicroKernel {
  Word packed;
  DType accumulator;
  int word_bytes;
  int per_word;        // elements in a word
  int k_group;         // elements that it takes at a time: whole words, and a divisor of SCALE_BLOCK
  int lanes;           // words in a vector
  int tile_m, tile_n;  // rows of a strip, and columns of a panel
  int depth_bytes;     // of a packed row of a: a strip of them stays in the L1 cache. It holds whole blocks of scales.
  int panel_bytes;     // of a packed block of b, which stays in the L2 cache
  int block_rows, block_row_bytes;  // the most accumulators of a task
  int swapped_rows;                 // up to this many rows, a weight is better the left operand

  // A matrix unit differs from the above in two ways. With `add` its sums go on from `acc`, so their bits do not depend
  // on where K is cut. And whatever `rows` is, it may read a whole strip of a, and overwrite a whole strip of `acc`.
  bool is_matrix_unit;

  // 1 to `tile_m` rows, `depth` words deep, times packed panels. It writes whole vectors.
  // Each sum is one chain of multiply-adds in the order of K, wherever it lies in the tile.
  MultiplyPanels* multiply_panels;

  // Null, unless a strip has whole vectors of rows. It moves whole squares of `lanes` x `lanes`.
  void (*transpose_sums)(int rows, int columns, Words from, Accumulators to);

  // Null, unless one instruction rounds its sums to bfloat16. That takes subnormal ones for zero, like the product.
  // It reads as a Finish does.
  void (*round_sums)(int rows, int columns, Words sums, Rows<char> out);

  // Where they are not null, a thread calls these before and after each task, to set up registers and to release them.
  void (*begin)(), (*end)();

  i64 words(i64 depth) const { return round_up(depth, k_group) / per_word; }
};

constexpr i64 factor_bytes(i64 panel_bytes) { return CACHE_LINE + panel_bytes / 16; }

// Turns one stored type into one type of word. Zeros fill the last `k_group` of the micro-kernel that takes those.
struct Packer {
  // Writes each row as words, and fills its last vector with zeros.
  void (*pack_rows)(const Slice& slice, Rows<char> words);

  // Writes panels of `tile_n` columns, one after the other. A panel has `tile_n` words for each step along K.
  // Zeros fill the last vector of columns.
  void (*pack_panels)(const Slice& slice, char* panels);

  // For the codes of a packed weight, the panels of its values, up to the micro-kernel's `depth_bytes`.
  void (*decode_panels)(const PackedSlice& slice, char* panels);

  // Where the words cannot hold those values, decode_panels() leaves factors out of them. It writes these after the
  // last panel, in up to factor_bytes(). This applies them, and takes the place of the micro-kernel's
  // multiply_panels().
  MultiplyPanels* multiply_factored;
};

// The rows of a, or the columns of b, of several products. Where they are packed, each word is a step of a panel, which
// has that word of `tile_n` products. `next` leads to the next such panel, or else to the next product.
struct Stack {
  const char* data;
  i64 stride, k_stride, next;
};

// For `count` whole products. Each element of their results gets a row of `acc`, in row-major order.
using MultiplyStacks = void(int count, int rows, int columns, int depth, Stack a, Stack b, Accumulators acc);

// Products that read one stored type of b where it lies, and take a as the words of `micro`.
struct InPlaceKernels {
  MicroKernel micro;  // on vectors, without `begin` and `end`

  // 1 to `tile_m` rows. The columns of b must be adjacent, and fill a vector at least, or with `add` whole vectors.
  // It touches no other accumulators than theirs.
  void (*multiply_across)(int rows, Words a, const Slice& b, Accumulators acc, bool add);

  // Any number of rows from pack_rows(). The columns of b must each be contiguous.
  void (*multiply_along)(int rows, Words a, const Slice& b, Accumulators acc, bool add);

  // Each product of packed stacks has a lane. It reads and writes whole panels, and `depth` counts words.
  MultiplyStacks* multiply_lanes;

  // The sums of multiply_along(), for stacks of b's type that are contiguous along K.
  MultiplyStacks* multiply_dots;

  // multiply_along() and add_block() for each block in turn, without breaking off the run along a column.
  void (*multiply_along_blocks)(int rows, Words a, const Slice& b, const BlockScales& scales, Accumulators acc,
                                bool add);

  // For the codes of a packed weight, multiply_along(), up to CODES_SLICE_K deep. It may round a
  // to fixed point, where that has a relative error within `tolerance`. `spare` has three rows for each of a, which
  // start on cache lines and have room for the words of whole multiples of CODES_STEP_K.
  void (*multiply_codes)(int rows, Words a, const PackedSlice& b, float tolerance, Accumulators acc, bool add,
                         Rows<char> spare);
};

// What becomes of one type of accumulator.
struct SumKernels {
  // Scales a block's sums, in whole vectors, and sets or adds to float32 `acc`.
  void (*add_block)(int rows, int columns, Accumulators block, const BlockScales& scales, Accumulators acc, bool add);

  // For floating accumulators: sets `totals` to them, or adds them, and leaves in `acc` only what that addition rounded
  // away. So the error of a sum does not grow with the number of carries. It reads and writes whole vectors.
  void (*carry)(int rows, int columns, Accumulators acc, Accumulators totals, bool add);

  Finishes plain, gated;
};

// Both read whole vectors of float32 words, and take one number for all of x, or whole vectors of one for each column.
// measure() raises it to the largest magnitude, or NaN. encode() divides by it.
struct Quantizer {
  void (*measure)(int rows, int columns, Words x, bool each_column, float* largest);
  void (*encode)(int rows, int columns, Words x, bool each_column, const float* scales, Rows<char> q);
};

// One contiguous row of an expert, and one number.
struct Term {
  char* row;
  Block weight;
};

// For expert_rows.h. They round each result once.
struct RowKernels {
  // Writes the sum of the terms' rows, in their order, each times its weight.
  void (*add_up)(i64 columns, const Term* terms, const Term* end, const Block& out);

  // For one assignment, whose `slopes` and `out` have two rows. `dot` is float32, unless the rows are float64.
  void (*through_gate)(int columns, char* changes, char* h, char* slopes, Block weight, Block out, char* dot);
};

// For loss_rows.h. A product z stands for the logit outer * z, or with a cap for outer * tanh(inner * z).
struct Criterion {
  i64 ignored, first;  // the target that does not count, and the class of the first column
  bool is_capped;
  float inner, outer;
  float on_target, on_each;  // the smoothed distribution is their sum at the target
  float gain;                // of the gradient
};

struct LossRow {
  char* logits;               // contiguous float32, which the kernel may overwrite
  i64 columns, target;        // which need not be one of those
  Block gradient;             // with null `data` if it is not wanted
  float of_total, of_picked;  // the gradients of those statistics
};

using LossStatistics = std::array<float, 3>;  // peak, total and picked

template <class Entry, class Key = DType, int COUNT = std::size(DTYPES)>
struct Indexed {
  Entry entries[COUNT];

  constexpr Entry& operator[](Key key) { return entries[int(key)]; }
  constexpr const Entry& operator[](Key key) const { return entries[int(key)]; }
};

// All that one instruction set does. What no product needs is null.
struct KernelTable {
  Indexed<MicroKernel> micro;                          // by multiply_dtype()
  Indexed<Indexed<Packer, Word, WORD_TYPES>> packers;  // by the stored type, and then the packed one
  Indexed<InPlaceKernels> in_place;                    // by the type of b
  Indexed<SumKernels> sums;                            // by the type of the accumulators
  Indexed<Quantizer> quantizers;                       // by the type that they write
  Indexed<RowKernels> rows;                            // by the type of the rows
  LossStatistics (*reduce_logits)(const LossRow& row, const Criterion& criterion);
  void (*rescale)(const char* sums, int count, float factor, Block to);  // from contiguous float32
};

// What a few more instructions change in the table of an instruction set: the main path of some types.
struct Extension {
  struct Entry {
    DType dtype;
    MicroKernel micro;  // an entry that is not used has no `multiply_panels`
    Packer packer;
  } entries[2];
  Indexed<Packer> decoders;  // into the words of the first entry
  int panel_bytes = 0;       // for the other types, if all CPUs with these instructions have a larger L2 cache
};

extern const KernelTable PORTABLE, AVX2, AVX512, NEON;
extern const Extension AVX_VNNI, AVX512_BF16, AMX;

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
