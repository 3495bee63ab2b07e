// The persistent tile kernel's epilogue. Each warp finishes its own rows in registers and sends them out in pieces of
// 16 rows by 128 bytes, through two buffers of its own, so that no warp waits for another.
//
// Constants: TMA_STORE, whether the copy engine can address `out`; C_READ and BIAS_READ, how each addend is read.
#pragma once
#include "tile_ring.cuh"

constexpr int PIECE_N = 128 / sizeof(Out), PIECE_BYTES = 16 * 128;
constexpr int PIECES_PER_SLAB = TILE_N / PIECE_N, PIECES = SLABS * PIECES_PER_SLAB;
constexpr int PER_THREAD = PIECE_N / 2;  // elements of a piece, in the accumulators' order
static_assert(TILE_N % PIECE_N == 0 && sizeof(Out) <= 4);

// The commonest bias is added to the accumulators in place, ahead of the rest, which frees its registers for that.
constexpr bool BIAS_FIRST = BIAS_READ == READ_SAME_ROWS && !HAS_C;

using Piece = Pack<u32, 16>;

DEVICE int lane() { return threadIdx.x % 32; }

// A tile's part of an addend whose rows are all the same. Lane l holds columns 2l and 2l + 1 of each piece.
template <int READ, class T>
struct SameRows {
  u32 words[PIECES_PER_SLAB][sizeof(T) / 2];

  DEVICE void load(const Matrix<const T>& x, const Sizes& sizes, Tile tile) {
    if constexpr (READ == READ_SAME_ROWS) {
      const T* row = x.at(tile.batch, 0, 0);
#pragma unroll
      for (int p = 0; p < PIECES_PER_SLAB; ++p) {
        const int column = tile.n + p * PIECE_N + 2 * lane(), last = sizes.n - 1;
        const T pair[2] = {row[min(column, last)], row[min(column + 1, last)]};
        if constexpr (sizeof(T) == 2) {
          words[p][0] = pair[0].bits | u32(pair[1].bits) << 16;
        } else {
          words[p][0] = __float_as_uint(pair[0]), words[p][1] = __float_as_uint(pair[1]);
        }
      }
    }
  }

  DEVICE float2 pair(int piece) const {
    float2 values;
#pragma unroll
    for (int p = 0; p < PIECES_PER_SLAB; ++p)
      if (p == 0 || p == piece) values = {unpack<T>(words[p], 0), unpack<T>(words[p], 1)};
    return values;
  }
};

struct RowAddends {
  SameRows<C_READ, CElement> c;
  SameRows<BIAS_READ, BiasElement> bias;
};

struct Writer {
  const Result& result;
  const TensorMap& map;
  u32 buffer, other_buffer;  // `buffer` is the next one to use
  Batch batch;
  int warp_row, tile_column;

  DEVICE int row_of(int piece) const { return warp_row + piece / PIECES_PER_SLAB * 64; }
  DEVICE int column_of(int piece) const { return tile_column + piece % PIECES_PER_SLAB * PIECE_N; }

  // Where this lane points stmatrix and ldmatrix for words 4q to 4q + 3, and where it keeps pair p of 32-bit values.
  DEVICE u32 matrix_row(int q) const { return swizzled(buffer, lane() % 16, 32 * q + lane() / 16 * 16); }
  DEVICE uint2& word_pair(int p) const {
    return shared_at<uint2>(swizzled(buffer, p % 2 * 8 + lane() / 4, p / 2 * 32 + lane() % 4 * 8));
  }

  DEVICE void wait_for_buffer() const {
    if (TMA_STORE && lane() == 0) wait_for_stores<1>();
    __syncwarp();
  }

  // Asks for a tile's addends early, so that the epilogue finds them in the cache.
  template <int READ, class T>
  DEVICE void prefetch(const Matrix<const T>& x, Batch batch, int row, int column) const {
    constexpr int PER_LINE = 128 / sizeof(T), LINES = TILE_N / PER_LINE;
    constexpr int ROWS = READ == READ_SAME_ROWS ? 1 : READ == READ_STAGED ? 16 * SLABS : 0;
    for (int item = lane(); item < ROWS * LINES; item += 32) {
      const int i = row + item / LINES / 16 * 64 + item / LINES % 16, j = column + item % LINES * PER_LINE;
      if (i < result.sizes.m && j < result.sizes.n) prefetch_to_l2(x.at(batch, i, j));
    }
  }

  // An addend laid out like `out` comes through the buffer, 16 bytes at a time.
  template <class T>
  DEVICE Piece stage(const Matrix<const T>& x, int piece) const {
    const int column = column_of(piece) + lane() % 8 * 16 / sizeof(T);
    const int bytes = max(0, min(16 / int(sizeof(T)), int(result.sizes.n) - column)) * sizeof(T);
    wait_for_buffer();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int i = 4 * quarter + lane() / 8;
      const bool inside = row_of(piece) + i < result.sizes.m && bytes > 0;
      copy_async(swizzled(buffer, i, lane() % 8 * 16), inside ? x.at(batch, row_of(piece) + i, 0) + column : x.data,
                 inside ? bytes : 0);
    }
    wait_for_copies();
    __syncwarp();
    Piece words;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int q = 0; q < 4; ++q) load_matrices(matrix_row(q), words.at + 4 * q);
    } else {
#pragma unroll
      for (int p = 0; p < 8; ++p) words.at[2 * p] = word_pair(p).x, words.at[2 * p + 1] = word_pair(p).y;
    }
    return words;
  }

  // This thread's elements of an addend in one piece. Those outside the matrix are not read.
  template <int READ, class T>
  struct Addend {
    Piece staged;
    float2 shared_row;
    const T* rows[2];
    i64 stride;
    int columns_left;

    DEVICE Addend(const Writer& writer, const Matrix<const T>& x, const SameRows<READ, T>& same, int piece) {
      if constexpr (READ == READ_STAGED) staged = writer.stage(x, piece);
      if constexpr (READ == READ_SAME_ROWS) shared_row = same.pair(piece % PIECES_PER_SLAB);
      if constexpr (READ == READ_STRIDED) {
        const int column = writer.column_of(piece) + lane() % 4 * 2, last_row = writer.result.sizes.m - 1;
        stride = x.column;
        columns_left = int(writer.result.sizes.n) - column;
#pragma unroll
        for (int h = 0; h < 2; ++h)
          rows[h] = x.at(writer.batch, min(writer.row_of(piece) + 8 * h + lane() / 4, last_row), column);
      }
    }

    // The elements in columns 8j + 2 (lane % 4) and the next, of two rows that are 8 apart.
    DEVICE float4 operator[](int j) const {
      if constexpr (READ == READ_STAGED) {
        const auto at = [&](int e) { return unpack<T>(staged.at, 4 * j + e); };
        return {at(0), at(1), at(2), at(3)};
      } else if constexpr (READ == READ_SAME_ROWS) {
        const int holder = 4 * j + lane() % 4;
        const float x = __shfl_sync(WHOLE_WARP, shared_row.x, holder),
                    y = __shfl_sync(WHOLE_WARP, shared_row.y, holder);
        return {x, y, x, y};
      } else if constexpr (READ == READ_STRIDED) {
        const auto at = [&](int h, int column) {
          return widen(column < columns_left ? rows[h][column * stride] : T());
        };
        return {at(0, 8 * j), at(0, 8 * j + 1), at(1, 8 * j), at(1, 8 * j + 1)};
      }
      return {};
    }
  };

  DEVICE void add_bias_first(Accumulators& sums, const RowAddends& row_addends) const {
    if constexpr (BIAS_FIRST) {
#pragma unroll
      for (int piece = 0; piece < PIECES_PER_SLAB; ++piece) {
        const Addend<BIAS_READ, BiasElement> bias(*this, result.bias, row_addends.bias, piece);
#pragma unroll
        for (int j = 0; j < PER_THREAD / 4; ++j) {
          const float4 q = bias[j];
#pragma unroll
          for (int e = 0; e < 4 * SLABS; ++e) {
            float& sum = sums.at[e / 4][piece * PER_THREAD + 4 * j + e % 4];
            sum = result.alpha * sum + (e % 2 ? q.y : q.x);
            pin(sum);
          }
        }
      }
    }
  }

  DEVICE Piece finish(const Accumulators& sums, const RowAddends& row_addends, int piece) const {
    float own[PER_THREAD];  // registers cannot be indexed, so a run-time `piece` selects among them
#pragma unroll
    for (int p = 0; p < PIECES; ++p) {
      if (p > 0 && p != piece) continue;
#pragma unroll
      for (int e = 0; e < PER_THREAD; ++e) own[e] = sums.at[p / PIECES_PER_SLAB][p % PIECES_PER_SLAB * PER_THREAD + e];
    }
    const Addend<C_READ, CElement> c(*this, result.c, row_addends.c, piece);
    const Addend<BIAS_READ, BiasElement> bias(*this, result.bias, row_addends.bias, piece);
    Piece words;
#pragma unroll
    for (int j = 0; j < PER_THREAD / 4; ++j) {
      const float4 p = c[j], q = BIAS_FIRST ? float4{} : bias[j];
      const auto value = [&](int e, float c_value, float bias_value) {
        return BIAS_FIRST ? activate(own[4 * j + e]) : result.finish(own[4 * j + e], c_value, bias_value);
      };
      const float x = value(0, p.x, q.x), y = value(1, p.y, q.y), z = value(2, p.z, q.z), w = value(3, p.w, q.w);
      if constexpr (sizeof(Out) == 2) {
        words.at[2 * j] = narrow_pair<Out>(x, y), words.at[2 * j + 1] = narrow_pair<Out>(z, w);
      } else {
        words.at[4 * j] = __float_as_uint(x), words.at[4 * j + 1] = __float_as_uint(y);
        words.at[4 * j + 2] = __float_as_uint(z), words.at[4 * j + 3] = __float_as_uint(w);
      }
    }
    return words;
  }

  DEVICE void put(const Piece& words) const {
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int q = 0; q < 4; ++q) store_matrices(matrix_row(q), words.at + 4 * q);
    } else {
#pragma unroll
      for (int p = 0; p < 8; ++p) word_pair(p) = {words.at[2 * p], words.at[2 * p + 1]};
    }
  }

  // Sends the piece that put() left in the buffer.
  DEVICE void send(int piece) {
    const int row = row_of(piece), column = column_of(piece);
    if constexpr (TMA_STORE) {
      fence_for_copy_engine();
      __syncwarp();
      if (lane() == 0) map.store(buffer, {column, row, batch});
    } else {
      __syncwarp();
      const int rows = int(result.sizes.m) - row, columns = int(result.sizes.n) - column;
      const i64 stride = result.out.column * 32;
      Out* target = result.out.at(batch, row, column + lane());
#pragma unroll 1
      for (int first = 0; first < min(rows, 16); first += 4) {
        Out values[4][PIECE_N / 32];
#pragma unroll
        for (int e = 0; e < PIECE_N / 8; ++e)
          values[e % 4][e / 4] = shared_at<Out>(swizzled(buffer, first + e % 4, (lane() + e / 4 * 32) * sizeof(Out)));
#pragma unroll
        for (int i = 0; i < 4; ++i, target += result.out.row)
#pragma unroll
          for (int half = 0; half < PIECE_N / 32; ++half)
            if (first + i < rows && lane() + 32 * half < columns) target[half * stride] = values[i][half];
      }
    }
    const u32 used = buffer;
    buffer = other_buffer, other_buffer = used;
  }
};
