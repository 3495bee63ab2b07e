#include "cpu/foreign_codes.h"

#include "cpu/rows.h"

namespace matmill::cpu {
namespace {

using Bits = std::uint32_t;
using Lanes = Bits __attribute__((vector_size(16)));

constexpr int DEPTH = 32, WIDTH = 512;  // of a tile, in words along K and in rows of the weight
constexpr int NIBBLES = 8, SQUARES = WIDTH / NIBBLES;
constexpr int ROWS_AHEAD = 8;                          // of the result, that are prefetched
using Line = Bits[WIDTH + CACHE_LINE / sizeof(Bits)];  // padded, so that a column does not crowd one set of the cache

// Calls `visit(start, end)` for each huge page of a matrix of bytes. Threads that fault on the same one would each
// clear a page.
template <class Visit>
void share_huge_pages(const Array& x, int threads, const Visit& visit) {
  const i64 bytes = x.shape[0] * x.shape[1];
  run_tasks(ceil_div(bytes, HUGE_PAGE), team_for(threads, bytes), 0,
            [&](i64 page, char*) { visit(page * HUGE_PAGE, std::min((page + 1) * HUGE_PAGE, bytes)); });
}

inline __attribute__((always_inline)) void prefetch_run(const char* data, int bytes) {
  for (int at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(data + at);
}

// `fill(line, word, first, count)` gives one word along K for `count` rows of the weight, from `first` on.
// `line[place]` is that of row `first + row_at(place)`.
template <class Fill, class RowAt>
void transpose(const Array& codes, int threads, const Fill& fill, const RowAt& row_at) {
  share_huge_pages(codes, threads, [&](i64 start, i64 end) {
    for (i64 at = start; at < end; at += PAGE) codes.data[at] = 0;
  });
  const i64 n = codes.shape[0], stride = codes.shape[1], length = stride / sizeof(Bits), bands = ceil_div(n, WIDTH);
  const i64 tiles = ceil_div(length, DEPTH) * bands;
  share_rows(tiles, MOVE_WORK * DEPTH * WIDTH, threads, sizeof(Line[DEPTH]), [&](i64 index, char* scratch) {
    Line* const tile = reinterpret_cast<Line*>(scratch);
    const i64 word = index / bands * DEPTH, first = index % bands * WIDTH;
    const int depth = std::min<i64>(DEPTH, length - word), count = std::min<i64>(WIDTH, n - first);
    for (int d = 0; d < depth; ++d) fill(tile[d], word + d, first, count);

    char* const corner = codes.data + first * stride + word * sizeof(Bits);
    for (int place = 0; place < WIDTH; ++place) {
      if (row_at(place) >= count) continue;
      prefetch_run(corner + std::min(row_at(place + ROWS_AHEAD), count - 1) * stride, depth * sizeof(Bits));
      char* __restrict const to = corner + row_at(place) * stride;
      const auto copy = [&](int words) {
        for (int d = 0; d < words; ++d) std::memcpy(to + d * sizeof(Bits), &tile[d][place], sizeof(Bits));
      };
      depth == DEPTH ? copy(DEPTH) : copy(depth);  // the first is unrolled
    }
  });
}

// In each part of a square of nibbles that has twice the SIDE, swaps the two corners that lie off the diagonal.
template <int SIDE, Bits MASK>
void swap_corners(Lanes (&squares)[NIBBLES]) {
#pragma GCC unroll 8
  for (int i = 0; i < NIBBLES; ++i) {
    if (i & SIDE) continue;
    const Lanes change = (squares[i] >> 4 * SIDE ^ squares[i + SIDE]) & MASK;
    squares[i + SIDE] ^= change;
    squares[i] ^= change << 4 * SIDE;
  }
}

// Of NIBBLES rows of SQUARES words, where each column is a square. The result is such rows too, and may be the source.
void transpose_squares(const char* from, i64 stride, Bits* to) {
  for (int j = 0; j < SQUARES; j += sizeof(Lanes) / sizeof(Bits)) {
    Lanes squares[NIBBLES];
    for (int i = 0; i < NIBBLES; ++i) squares[i] = read<Lanes>(from + i * stride + j * sizeof(Bits));
    swap_corners<4, 0x0000ffff>(squares);
    swap_corners<2, 0x00ff00ff>(squares);
    swap_corners<1, 0x0f0f0f0f>(squares);
    for (int i = 0; i < NIBBLES; ++i) std::memcpy(to + i * SQUARES + j, &squares[i], sizeof(Lanes));
  }
}

}  // namespace

void swap_nibbles(const Array& bytes, const Array& codes, int threads) {
  share_huge_pages(codes, threads, [&](i64 start, i64 end) {
    std::transform(bytes.data + start, bytes.data + end, codes.data + start,
                   [](std::uint8_t pair) { return pair >> 4 | pair << 4; });
  });
}

void transpose_words(const Array& words, const Array& codes, int threads) {
  const auto fill = [&](Bits* line, i64 word, i64 first, int count) {
    std::memcpy(line, address(words, word, first), count * sizeof(Bits));
  };
  transpose(codes, threads, fill, [](int place) { return place; });
}

void transpose_nibbles(const Array& words, const Array& codes, int threads) {
  const auto fill = [&](Bits* line, i64 word, i64 first, int count) {
    const i64 k = word * NIBBLES, rows = std::min<i64>(NIBBLES, words.shape[0] - k);
    for (i64 next = k + 2 * NIBBLES; next < std::min(k + 3 * NIBBLES, words.shape[0]); ++next)
      prefetch_run(address(words, next, first / NIBBLES), count / 2);
    const i64 stride = words.shape[1] * sizeof(Bits);
    const char* from = address(words, k, first / NIBBLES);
    if (rows == NIBBLES && count == WIDTH) return transpose_squares(from, stride, line);
    std::fill_n(line, WIDTH, 0);
    for (int i = 0; i < rows; ++i) std::memcpy(line + i * SQUARES, from + i * stride, count / 2);
    transpose_squares(reinterpret_cast<char*>(line), SQUARES * sizeof(Bits), line);
  };
  transpose(codes, threads, fill, [](int place) {
    const int nibble = place / SQUARES;
    return place % SQUARES * NIBBLES + nibble % 4 * 2 + nibble / 4;
  });
}

}  // namespace matmill::cpu
