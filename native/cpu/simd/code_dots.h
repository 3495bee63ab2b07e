// Dot products of a few rows with the columns of a packed weight, where they lie. A step multiplies some codes of each
// column by a, sums the products in each lane, and adds that sum times the lane's scale to an accumulator.
#pragma once

#include "cpu/simd/digits.h"
#include "cpu/simd/dots.h"

namespace matmill::cpu {
namespace {

// A step in float32, for any codes and any a.
template <class Codes, int ROW_COUNT>
struct FloatStep {
  static constexpr bool SPREADS = Codes::BITS == 4;  // whether its lanes may lie in different groups
  static constexpr int ROWS = ROW_COUNT, VECTORS = SPREADS ? Codes::RUN : SMALLEST_BYTE_GROUP / LANES;
  static constexpr int CODES = VECTORS * LANES, B_BYTES = CODES * Codes::BITS / 8, A_BYTES = CODES * sizeof(float);
  static constexpr int CHAINS = ROWS == 1 && VECTORS > 4 ? 2 : 1;  // of multiply-adds for a row, to hide their latency
  static constexpr float UNIT = SPREADS ? 1 : Codes::UNIT;

  static MATMILL_INLINE void multiply(Words a, const char* codes, F32 zero, F32* sums) {
    F32 values[VECTORS], chains[ROWS][CHAINS];
    if constexpr (SPREADS) {
      Codes::decode(Codes::read(codes), zero, values);
    } else {
      MATMILL_UNROLL
      for (int i = 0; i < VECTORS; i += 2) Codes::decode_pair(codes + i * LANES, zero, values + i);
    }
    MATMILL_UNROLL
    for (int i = 0; i < VECTORS; ++i) {
      MATMILL_UNROLL
      for (int row = 0; row < ROWS; ++row) {
        const F32 x = load<F32>(a.from(row).data + i * VECTOR_BYTES);
        F32& chain = chains[row][i % CHAINS];
        chain = i < CHAINS ? x * values[i] : multiply_add(x, values[i], chain);
      }
    }
    MATMILL_UNROLL
    for (int row = 0; row < ROWS; ++row)
      sums[row] = CHAINS > 1 ? chains[row][0] + chains[row][CHAINS - 1] : chains[row][0];
  }
};

// A step in integers, for one row in fixed point. Nothing in it rounds. Unless it spreads, it lies within a group.
template <class Codes, bool SPREADING>
struct WholeStep {
  static constexpr bool SPREADS = SPREADING;
  static constexpr int ROWS = 1, READS = SPREADS ? 1 : CODES_STEP_K / (LANES * Codes::RUN);
  static constexpr int CODES = READS * LANES * Codes::RUN, B_BYTES = READS * VECTOR_BYTES,
                       A_BYTES = sizeof(FixedPoint<READS>);
  static constexpr float UNIT = Codes::UNIT;

  static MATMILL_INLINE void multiply(Words a, const char* codes, F32 zero, F32* sums) {
    const auto& x = *reinterpret_cast<const FixedPoint<READS>*>(a.data);
    U32 bytes[2 * READS];
    MATMILL_UNROLL
    for (int i = 0; i < 2 * READS; ++i)
      bytes[i] = Codes::whole(Codes::read(codes + i / 2 * VECTOR_BYTES) >> i % 2 * Codes::BITS & 0x0f0f0f0f);
    *sums = multiply_add(zero, x.negated_sums, convert<F32>(multiply_digits(bytes, x.digits))) * x.units;
  }
};

// The scales and zero points of a few tiles of columns, in float32.
struct Groups {
  static constexpr int COLUMNS = 4 * DOT_N, PITCH = CODES_SLICE_K / SMALLEST_GROUP + CACHE_LINE / sizeof(float);
  alignas(CACHE_LINE) float scales[COLUMNS][PITCH], zeros[COLUMNS][PITCH];
};

// DOT_N columns of b from `first` on, or as many as it has. Lane j of results[i] is for row i and column j.
template <class Codes, class Step>
void code_tile(Words a, const PackedSlice& b, int first, const Groups& groups, F32* results) {
  constexpr int ROWS = Step::ROWS, B_BYTES = Step::B_BYTES;
  const Slice codes = columns_from(b.codes, first, DOT_N);
  const int bytes = ceil_div(codes.depth * Codes::BITS, 8), shift = b.group_shift;
  const float *scales = groups.scales[first % Groups::COLUMNS], *zeros = groups.zeros[first % Groups::COLUMNS];
  const I32 lane_groups = lane_numbers() * Codes::RUN >> shift;
  const char* columns[DOT_N];
  for (int j = 0; j < DOT_N; ++j) columns[j] = codes.data + std::min(j, codes.count - 1) * codes.stride;
  char padded[DOT_N][B_BYTES];
  F32 totals[ROWS][DOT_N] = {};
  // The next tile is fetched one column after another: memory serves one long run faster than several short ones.
  const char* next = codes.data + DOT_N * codes.stride;
  i64 fetched = 0, offset = 0, end = bytes / B_BYTES * B_BYTES;
  for (int k = 0;;) {
    for (; offset < end; offset += B_BYTES, k += Step::CODES, a.data += Step::A_BYTES) {
      MATMILL_UNROLL
      for (int at = 0; at < DOT_N * B_BYTES; at += CACHE_LINE) __builtin_prefetch(next + fetched + at, 0, 2);
      if ((fetched += DOT_N * B_BYTES) >= bytes) fetched -= bytes, next += codes.stride;
      MATMILL_UNROLL
      for (int j = 0; j < DOT_N; ++j) {
        const int group = j * Groups::PITCH + (k >> shift);
        const F32 scale = Step::SPREADS ? spread(scales + group, lane_groups) : splat<F32>(scales[group]);
        F32 zero = splat<F32>(Codes::ZERO), sums[ROWS];
        if constexpr (Codes::TAKES_ZEROS)
          zero = Step::SPREADS ? spread(zeros + group, lane_groups) : splat<F32>(zeros[group]);
        Step::multiply(a, columns[j] + offset, zero, sums);
        MATMILL_UNROLL
        for (int i = 0; i < ROWS; ++i) totals[i][j] = multiply_add(sums[i], scale, totals[i][j]);
      }
    }
    if (k >= codes.depth) break;
    std::memset(padded, 0, sizeof padded);  // for one more step, on a copy of the last bytes
    MATMILL_UNROLL
    for (int j = 0; j < DOT_N; ++j) {
      copy_short<1, B_BYTES>(padded[j], columns[j] + offset, bytes - offset);
      columns[j] = padded[j];
    }
    offset = 0, end = B_BYTES;
  }
  MATMILL_UNROLL
  for (int i = 0; i < ROWS; ++i) {
    results[i] = sums_of_lanes(totals[i]) * Step::UNIT;
    if (b.divisors.data) results[i] /= read_scales<LANES>(b.divisors, first, codes.count);
  }
}

MATMILL_INLINE void put_results(F32 results, const PackedSlice& b, int first, Accumulators row, bool add) {
  char* place = row.data + first * sizeof(float);
  const int count = std::min(DOT_N, b.codes.count - first);
  if (add) results += gather_along<WordFormat<float>>(place, sizeof(float), count);
  copy_short<sizeof(float), 2 * DOT_N>(place, reinterpret_cast<const char*>(&results), count);
}

// Whether a row's `errors` in each group, times a tile's scales, are within `tolerance` of its results. They are not if
// the tile's weights are large where the row lost its bits, and small or zero where it kept them.
MATMILL_INLINE bool outweigh(F32 results, const char* errors, const PackedSlice& b, int first, const Groups& groups,
                             float tolerance) {
  constexpr float LARGE_CODE = 8;
  F32 squares[DOT_N] = {};
  for (int at = 0; at < b.scales.depth * int(sizeof(float)); at += VECTOR_BYTES) {
    MATMILL_UNROLL
    for (int j = 0; j < DOT_N; ++j) {
      const char* scales = reinterpret_cast<const char*>(groups.scales[first % Groups::COLUMNS + j]);
      const F32 error = load<F32>(errors + at) * load<F32>(scales + at);
      squares[j] = multiply_add(error, error, squares[j]);
    }
  }
  const int count = std::min(DOT_N, b.codes.count - first);
  F32 lost = sums_of_lanes(squares) + std::numeric_limits<float>::min();  // for what has underflowed
  if (b.divisors.data) {
    const F32 divisors = read_scales<LANES>(b.divisors, first, count);
    lost = lost / divisors / divisors;
  }
  const F32 allowed = results * (tolerance / LARGE_CODE);
  return sum_of_lanes(lane_numbers() < count ? allowed * allowed - lost : F32{}) > 0;
}

// A tile's scales or zero points, if they are contiguous along K.
MATMILL_INLINE void prefetch_columns(const Slice& x, int first) {
  const i64 bytes = std::min<i64>(x.depth * x.k_stride, x.depth * sizeof(float));
  for (int j = first; j < first + DOT_N; ++j)
    for (i64 at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(x.data + j * x.stride + at);
}

// `multiply(first, groups)` does one tile of columns.
template <class Codes, class Multiply>
void for_each_code_tile(const PackedSlice& b, const Multiply& multiply) {
  Groups groups;
  for (int j = 0; Codes::TAKES_ZEROS && !b.zeros.data && j < Groups::COLUMNS; ++j)
    std::fill_n(groups.zeros[j], round_up(b.scales.depth, LANES), Codes::ZERO);
  const auto rows_of = [](float* data) { return Rows<char>{reinterpret_cast<char*>(data), sizeof groups.scales[0]}; };
  for (int first = 0; first < b.codes.count; first += DOT_N) {
    if (first % Groups::COLUMNS == 0) {
      scale_packer(b.scale_dtype).pack_rows(columns_from(b.scales, first, Groups::COLUMNS), rows_of(groups.scales[0]));
      if (b.zeros.data) pack_rows<Uint8>(columns_from(b.zeros, first, Groups::COLUMNS), rows_of(groups.zeros[0]));
    }
    for (const Slice* x : {&b.scales, &b.zeros})
      if (x->data) prefetch_columns(*x, first + Groups::COLUMNS);
    for (int j = b.codes.count; j < first + DOT_N; ++j)  // these columns' sums are dropped
      for (float* unused : {groups.scales[j % Groups::COLUMNS], groups.zeros[j % Groups::COLUMNS]})
        std::fill_n(unused, Groups::PITCH, 0.0f);
    multiply(first, groups);
  }
}

// Does nothing and returns false, unless all rows of a are close enough in fixed point.
template <class Codes, class Step>
bool multiply_whole(int rows, Words a, const PackedSlice& b, float tolerance, Accumulators acc, bool add,
                    Rows<char> fixed) {
  const Rows<char> errors = fixed.from(rows);
  for (int i = 0; i < rows; ++i)
    if (!to_fixed_point<Step::READS>(a.from(i).data, b, tolerance, fixed.from(i).data, errors.from(i).data))
      return false;
  for_each_code_tile<Codes>(b, [&](int first, const Groups& groups) {
    for (int i = 0; i < rows; ++i) {
      F32 results;
      code_tile<Codes, Step>(fixed.from(i), b, first, groups, &results);
      if (!outweigh(results, errors.from(i).data, b, first, groups, tolerance))
        code_tile<Codes, FloatStep<Codes, 1>>(a.from(i), b, first, groups, &results);
      put_results(results, b, first, acc.from(i), add);
    }
  });
  return true;
}

template <class Codes>
void multiply_codes(int rows, Words a, const PackedSlice& b, float tolerance, Accumulators acc, bool add,
                    Rows<char> spare) {
  using OneRow = FloatStep<Codes, 1>;
  const int depth = b.codes.depth;
  for (int i = 0; i < rows; ++i) {
    char* const row = spare.from(i).data;
    if constexpr (Codes::RUN > 1) {
      order_by_runs(a.from(i).data, depth, row);
    } else {
      std::memcpy(row, a.from(i).data, depth * sizeof(float));
      std::memset(row + depth * sizeof(float), 0, (round_up(depth, OneRow::CODES) - depth) * sizeof(float));
    }
  }
  if constexpr (Codes::IS_WHOLE) {
    auto* multiply = multiply_whole<Codes, WholeStep<Codes, true>>;
    if constexpr (Codes::TAKES_ZEROS)  // the others have only small groups
      if (1 << b.group_shift >= CODES_STEP_K) multiply = multiply_whole<Codes, WholeStep<Codes, false>>;
    if (tolerance > 0 && multiply(rows, spare, b, tolerance, acc, add, spare.from(rows))) return;
  }
  static constexpr decltype(&code_tile<Codes, OneRow>) TILES[] = {
      code_tile<Codes, OneRow>, code_tile<Codes, FloatStep<Codes, 2>>, code_tile<Codes, FloatStep<Codes, 3>>};
  for_each_code_tile<Codes>(b, [&](int first, const Groups& groups) {
    for (int top = 0; top < rows; top += std::size(TILES)) {
      const int count = std::min<int>(rows - top, std::size(TILES));
      F32 results[std::size(TILES)];
      TILES[count - 1](spare.from(top), b, first, groups, results);
      for (int i = 0; i < count; ++i) put_results(results[i], b, first, acc.from(top + i), add);
    }
  });
}

}  // namespace
}  // namespace matmill::cpu
