// x86-64 with AMX, which multiplies bfloat16, int8 and packed weights on the main path. All else is that of AVX-512.
//
// Each of its eight registers is a tile of 16 x 16 words. Four hold 32 x 32 sums, two hold rows of a, and two a panel.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernels.h"

MATMILL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

constexpr int VECTOR_BYTES = 64, TILE_ROWS = 32, TILE_VECTORS = 2;
constexpr int DEPTH_BYTES = 1 << 10, PANEL_BYTES = 512 << 10;
#include "cpu/isa/avx512.h"
#include "cpu/isa/tiles.h"
#include "cpu/simd/decode.h"
#include "cpu/simd/unwidened.h"

namespace matmill::cpu {
namespace {

constexpr int SIDE = 16;                      // of a tile, in words
constexpr int SUMS = 0, LEFT = 4, RIGHT = 6;  // the first tile of each

// Every task does this anew, as other libraries shape the tiles of the same threads in their own ways.
void set_tiles_up() {
  struct alignas(CACHE_LINE) Shapes {
    std::uint8_t palette, reserved[15];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  static constexpr Shapes SQUARES = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  configure_tiles(&SQUARES);
}

void put_tiles_away() { release_tiles(); }

// Prefetches the next strip row by row, an equal part in each of `steps` steps. A burst would stall the tiles' loads.
class Prefetcher {
 public:
  MATMILL_INLINE Prefetcher(Words rows, int bytes, int steps)
      : rows(rows),
        bytes(bytes),
        left(TILE_ROWS * ceil_div(bytes, CACHE_LINE)),
        each(ceil_div(left, std::max(steps, 1))) {}

  MATMILL_INLINE void step() {
    for (int count = std::min(each, left); count > 0; --count, --left) {
      __builtin_prefetch(rows.data + offset, 0, 2);
      if ((offset += CACHE_LINE) >= bytes) offset = 0, rows = rows.from(1);
    }
  }

 private:
  Words rows;
  int bytes, left, each, offset = 0;
};

// HIGH x WIDE tiles of sums.
template <Word WORD, int HIGH, int WIDE>
struct Sums {
  // Calls `visit(tile, place)` for each.
  template <class Visit>
  static MATMILL_INLINE void for_each(Accumulators acc, Visit visit) {
    visit(std::integral_constant<int, SUMS>(), acc.data);
    if constexpr (WIDE > 1) visit(std::integral_constant<int, SUMS + 1>(), acc.data + VECTOR_BYTES);
    if constexpr (HIGH > 1) visit(std::integral_constant<int, SUMS + 2>(), acc.from(SIDE).data);
    if constexpr (HIGH > 1 && WIDE > 1)
      visit(std::integral_constant<int, SUMS + 3>(), acc.from(SIDE).data + VECTOR_BYTES);
  }

  static MATMILL_INLINE void start(Accumulators acc, bool add) {
    for_each(acc, [&](auto tile, char* place) {
      add ? load_tile<decltype(tile)::value>(place, acc.pitch) : zero_tile<decltype(tile)::value>();
    });
  }

  // Takes SIDE words along K, and moves past them.
  static MATMILL_INLINE void step(Words& a, const char*& b) {
    load_tile<LEFT>(a.data, a.pitch);
    stream_tile<RIGHT>(b, PANEL_PITCH);
    multiply_tiles<WORD, SUMS, LEFT, RIGHT>();
    if constexpr (WIDE > 1) {
      stream_tile<RIGHT + 1>(b + VECTOR_BYTES, PANEL_PITCH);
      multiply_tiles<WORD, SUMS + 1, LEFT, RIGHT + 1>();
    }
    if constexpr (HIGH > 1) {
      load_tile<LEFT + 1>(a.from(SIDE).data, a.pitch);
      multiply_tiles<WORD, SUMS + 2, LEFT + 1, RIGHT>();
      if constexpr (WIDE > 1) multiply_tiles<WORD, SUMS + 3, LEFT + 1, RIGHT + 1>();
    }
    a.data += VECTOR_BYTES;
    b += SIDE * PANEL_PITCH;
  }

  static MATMILL_INLINE void write(Accumulators acc) {
    for_each(acc, [&](auto tile, char* place) { store_tile<decltype(tile)::value>(place, acc.pitch); });
  }
};

// Calls `multiply(sums, panel, acc, prefetcher)` with the number of each panel.
template <Word WORD, int HIGH = 2, class Multiply>
MATMILL_INLINE void for_each_panel(int rows, int columns, int depth, Accumulators acc, const Ahead& ahead,
                                   Multiply multiply) {
  if constexpr (HIGH > 1)
    if (rows <= SIDE) return for_each_panel<WORD, 1>(rows, columns, depth, acc, ahead, multiply);
  const int steps = depth / SIDE;
  Prefetcher prefetcher(ahead.rows, steps * ahead.step, ceil_div(columns, 2 * SIDE) * steps);
  int panel = 0;
  for (; columns > SIDE; columns -= 2 * SIDE, acc.data += PANEL_PITCH)
    multiply(Sums<WORD, HIGH, 2>(), panel++, acc, prefetcher);
  if (columns > 0) multiply(Sums<WORD, HIGH, 1>(), panel, acc, prefetcher);
}

template <Word WORD>
void multiply_panels(int rows, int columns, int depth, Words strip, const char* panels, Accumulators all, bool add,
                     const Ahead& ahead) {
  constexpr int ALONG_BYTES = 4 * CACHE_LINE;
  constexpr int LAST_STEPS = 8;  // of a panel, in which the accumulators of the next are fetched
  const bool along = ahead.along;
  const auto multiply = [=](auto sums, int panel, Accumulators acc, Prefetcher& prefetcher)
                            __attribute__((always_inline)) {
                              Words a = strip, next = {acc.data + PANEL_PITCH, acc.pitch};
                              const char* b = panels + panel * depth * PANEL_PITCH;
                              sums.start(acc, add);
                              for (int left = depth / SIDE; left > 0; --left) {
                                sums.step(a, b);
                                prefetcher.step();
                                if (along && panel == 0)
                                  for (int i = 0; i < TILE_ROWS; ++i)
                                    __builtin_prefetch(a.from(i).data + ALONG_BYTES, 0, 2);
                                if (left > LAST_STEPS) continue;
                                for (int i = 0; i < TILE_ROWS / LAST_STEPS; ++i, next = next.from(1))
                                  for (int j = 0; j < PANEL_PITCH; j += CACHE_LINE)
                                    __builtin_prefetch(next.data + j, 1);
                              }
                              sums.write(acc);
                            };
  for_each_panel<WORD>(rows, columns, depth, all, ahead, multiply);
}

// A packed weight's codes are exact in bfloat16, but their products with the scales are not. So each run along K is
// summed without its scales, which then multiply the sums in float32. After the last panel come the words of a run, in
// a cache line, and then the factors: for each panel, a step for each run.
using Pairs = BFloat16Pairs<SIDE>;

// Four codes to a lane, so that they are transposed while they are still bytes.
struct Uint8Runs : Uint8Codes {
  static constexpr int RUN = 4;
  static MATMILL_INLINE U32 read(const char* data) { return load<U32>(data); }
  static MATMILL_INLINE void decode(U32 runs, F32 zero, F32* values) {
    MATMILL_UNROLL
    for (int i = 0; i < RUN; ++i) values[i] = convert<F32>(I32(runs >> BITS * i & 255)) - zero;
  }
};

template <class Codes>
void decode_factored(const PackedSlice& b, char* panels) {
  // These codes and their scales have so few bits that they share a word, apart from a power of two. That makes one
  // run.
  constexpr bool FOLDS = std::is_same_v<Codes, E2M1Codes>;
  const int depth = words_for<Pairs>(b.codes.depth), runs = FOLDS ? 1 : b.scales.depth;
  char* const header = panels + ceil_div(b.codes.count, 2 * SIDE) * depth * PANEL_PITCH;
  store<int>(header, runs == 1 ? depth : (1 << b.group_shift) / Pairs::PER_WORD);
  for_each_vector<Codes, Pairs>(b, panels, [&](int column, char* scales, const char* zeros, char* panel) {
    char* const factors =
        header + CACHE_LINE + column / (2 * SIDE) * runs * PANEL_PITCH + column % (2 * SIDE) * sizeof(float);
    if constexpr (FOLDS) {
      F32 largest = splat<F32>(0x1p-126f);
      for (int group = 0; group < b.scales.depth; ++group) {
        const F32 power = F32(load<U32>(scales + group * PANEL_PITCH) & 0x7f800000);
        largest = power > largest && power <= 0x1p127f ? power : largest;
      }
      divide_scales(scales, b.scales.depth, largest);
      store(factors, b.divisors.data ? largest / read_scales(b.divisors, column, b.codes.count - column) : largest);
    } else {
      for (int at = 0; at < runs * PANEL_PITCH; at += PANEL_PITCH) store(factors + at, load<F32>(scales + at));
    }
    using Runs = std::conditional_t<std::is_same_v<Codes, Uint8Codes>, Uint8Runs, Codes>;
    decode_columns<Runs, Pairs, FOLDS>(columns_from(b.codes, column, LANES), b.group_shift, scales, zeros, panel);
    pad_panel<Pairs>(b.codes.depth, panel);
  });
}

// The sums of one run, on their way to the accumulators. They go a few rows at a time, while the tiles do the next run.
struct Pending {
  const char *sums, *factors;
  Accumulators acc;
  int rows;
  bool is_wide, add;

  MATMILL_INLINE void apply(int most) {
    if (rows == 0) return;
    const F32 left = load<F32>(factors), right = load<F32>(factors + VECTOR_BYTES);
    for (most = std::min(most, rows), rows -= most; most > 0; --most, sums += PANEL_PITCH, acc = acc.from(1)) {
      char *const first = acc.data, *const second = first + VECTOR_BYTES;
      store(first, multiply_add(load<F32>(sums), left, add ? load<F32>(first) : F32{}));
      if (is_wide) store(second, multiply_add(load<F32>(sums + VECTOR_BYTES), right, add ? load<F32>(second) : F32{}));
    }
  }
};

void multiply_factored(int rows, int columns, int depth, Words strip, const char* panels, Accumulators all, bool add,
                       const Ahead& ahead) {
  const char* const header = panels + ceil_div(columns, 2 * SIDE) * depth * PANEL_PITCH;
  const int run = load<int>(header), each = ceil_div(rows, run / SIDE);
  const char* factors = header + CACHE_LINE;
  alignas(CACHE_LINE) char buffer[TILE_ROWS * PANEL_PITCH];
  Pending pending = {};
  const auto multiply = [&](auto sums, int panel, Accumulators acc, Prefetcher& prefetcher)
                            __attribute__((always_inline)) {
                              Words a = strip;
                              const char* b = panels + panel * depth * PANEL_PITCH;
                              for (int k = 0; k < depth; k += run, factors += PANEL_PITCH) {
                                sums.start({buffer, PANEL_PITCH}, false);
                                for (int left = std::min(run, depth - k); left > 0; left -= SIDE) {
                                  sums.step(a, b);
                                  prefetcher.step();
                                  pending.apply(each);
                                }
                                pending.apply(rows);
                                sums.write({buffer, PANEL_PITCH});
                                pending = {buffer, factors, acc, rows, columns - panel * 2 * SIDE > SIDE, add || k > 0};
                              }
                            };
  for_each_panel<Pairs::WORD>(rows, columns, depth, all, ahead, multiply);
  pending.apply(rows);
}

constexpr Indexed<Packer> decoders() {
  Indexed<Packer> all = {};
  for_each_decoder([&](auto codes, DType dtype) {
    if constexpr (decltype(codes)::FITS_BFLOAT16)
      all[dtype] = {nullptr, nullptr, decode_factored<decltype(codes)>, multiply_factored};
  });
  return all;
}

void transpose_sums(int rows, int columns, Words from, Accumulators to) {
  for (int j = 0; j < columns; j += LANES) {
    for (int i = 0; i < rows; i += LANES) {
      U32 square[LANES];
      MATMILL_UNROLL
      for (int r = 0; r < LANES; ++r) square[r] = load<U32>(from.from(i + r).data + j * sizeof(float));
      transpose(square);
      MATMILL_UNROLL
      for (int r = 0; r < LANES; ++r) store(to.from(j + r).data + i * sizeof(float), square[r]);
    }
  }
}

template <class Format>
constexpr Extension::Entry entry(DType dtype, int block_rows) {
  MicroKernel micro = sizes_of<Format>();
  micro.block_rows = block_rows;
  micro.swapped_rows = 256;
  micro.is_matrix_unit = true;
  micro.multiply_panels = multiply_panels<Format::WORD>;
  micro.transpose_sums = transpose_sums;
  if (dtype == DType::bfloat16) micro.round_sums = round_sums<round_both>;
  micro.begin = set_tiles_up;
  micro.end = put_tiles_away;
  return {dtype, micro, PACKER<Format>};
}

constexpr Extension TILES = {
    {entry<Pairs>(DType::bfloat16, 1024), entry<Int8Quads<SIDE>>(DType::int8, 512)}, decoders(), 1 << 20};

}  // namespace
}  // namespace matmill::cpu

MATMILL_END_TARGET

constexpr matmill::cpu::Extension matmill::cpu::AMX = TILES;
#endif
