// From the accumulators of a persistent tile to the pieces of its result: a type for each kind of gating. prepare()
// sees all accumulators once they are scaled. piece() gives one piece of `out`, and itself sends those of any other
// results.
#pragma once
#include "pairs.cuh"
#include "tile_store.cuh"

struct Ungated {
  static constexpr int AHEAD = PIECES < 4 ? PIECES : 4;
  Piece c[AHEAD];  // the next ones, with READ_AHEAD

  static DEVICE void prefetch(const Result& result, Tile tile, int own_row) {
    prefetch_addend<C_READ>(result.c, result.sizes, tile, own_row);
    prefetch_addend<BIAS_READ>(result.bias, result.sizes, tile, own_row);
  }
  DEVICE void prepare(const Writer& writer, Accumulators&) {
#pragma unroll
    for (int index = 0; C_READ == READ_AHEAD && index < AHEAD; ++index) c[index] = writer.load(writer.result.c, index);
  }
  DEVICE Piece piece(Writer& writer, const Accumulators& accumulators, const BroadcastAddends& addends, int index) {
    if (C_READ != READ_AHEAD) return writer.finish(accumulators, addends, index, {});
    const Piece words = writer.finish(accumulators, addends, index, c[index % AHEAD]);
    if (index + AHEAD < PIECES) c[index % AHEAD] = writer.load(writer.result.c, index + AHEAD);
    return words;
  }
};

// A thread has the gate's sum and the up's for each of its results, half a tile apart.
struct Gated {
  static DEVICE void prefetch(const Result& result, Tile tile, int) {
    if (!HAS_BIAS) return;
    const Line column = column_of_tile(result, tile, lane() * TILE_N / 32);
    prefetch_to_l2(result.bias.at(column.batch, 0, column.index));
  }

  // Neighbours are sorted into halves. Of 16 columns, lane q of four has pairs q and q + 4, and needs 2q and 2q + 1.
  static DEVICE void prepare(const Writer&, Accumulators& accumulators) {
    if constexpr (PAIRING == NEIGHBOURS) {
      const Accumulators mixed = accumulators;
      const bool is_odd = lane() % 2, is_high = lane() % 4 / 2;
      const int source = 2 * is_odd + is_high;
#pragma unroll
      for (int i = 0; i < SLABS * TILE_N / 4; ++i) {
        const int slab = i / (TILE_N / 4), j = i % (TILE_N / 4) / 4, h = i % 4 / 2, part = i % 2;
        const Accumulator low = mixed.at[slab][8 * j + 2 * h + part], high = mixed.at[slab][8 * j + 4 + 2 * h + part];
        const Accumulator x = __shfl_sync(WHOLE_WARP, is_odd ? high : low, source, 4);
        const Accumulator y = __shfl_sync(WHOLE_WARP, is_odd ? low : high, source ^ 1, 4);
        Accumulator* const target = accumulators.at[slab] + part * RESULT_N / 2 + 4 * j + 2 * h;
        target[0] = is_high ? y : x, target[1] = is_high ? x : y;
      }
    }
  }

  static DEVICE Piece piece(Writer& writer, const Accumulators& accumulators, const BroadcastAddends&, int index) {
    const auto g = accumulators_of(accumulators, index), u = accumulators_of(accumulators, index, RESULT_N);
    const auto term = [](Accumulator x) { return SCALE_FIRST ? Real(bit_cast<float>(x)) : real(x); };
    Piece words = {}, slopes[2] = {};
#pragma unroll
    for (int j = 0; j < PER_THREAD / 4; ++j) {
      if (first_column_of(index) + 8 * j >= RESULT_N) continue;
      Real values[4], by_part[2][4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const Finished x = writer.result.gate(term(g.at[4 * j + e]), term(u.at[4 * j + e]));
        values[e] = x.value, by_part[0][e] = x.slopes[0], by_part[1][e] = x.slopes[1];
      }
      narrow_into(words, j, values), narrow_into(slopes[0], j, by_part[0]), narrow_into(slopes[1], j, by_part[1]);
    }
#pragma unroll
    for (int part = 0; HAS_SLOPES && part < 2; ++part) writer.send(slopes[part], index, part);
    return words;
  }
};

// The gradient of a gate's result, times each of its two slopes. They are the two parts of c.
template <class Out>
struct GateGradient {
  static_assert(sizeof(Out) == 2);
  Piece changes[PIECES];

  static DEVICE void prefetch(const Result& result, Tile tile, int own_row) {
#pragma unroll 1
    for (int index = 0; index < PIECES; ++index) {
      const int i = tile.m + own_row + index % SLABS * 64 + lane() % 16, j = tile.n + first_column_of(index);
      if (i < result.sizes.m && j < result.sizes.n) prefetch_to_l2(result.c.at(Batch{u32(lane() / 16), 0}, i, 0) + j);
    }
  }

  // Rounding them all first frees the registers that the slopes need.
  DEVICE void prepare(const Writer&, Accumulators& accumulators) {
#pragma unroll
    for (int index = 0; index < PIECES; ++index) {
      const auto own = accumulators_of(accumulators, index);
#pragma unroll
      for (int w = 0; w < 16; ++w) pin(changes[index].at[w] = narrow_pair<Out>(own.at[2 * w], own.at[2 * w + 1]));
    }
  }

  DEVICE Piece piece(Writer& writer, const Accumulators&, const BroadcastAddends&, int index) const {
    Piece words;
#pragma unroll 1  // unrolled, it spills
    for (int part = 1; part >= 0; --part) {
      words = writer.stage(writer.result.c, Batch{u32(part), 0}, index);
#pragma unroll
      for (int w = 0; w < 16; ++w) words.at[w] = multiply_pairs<Out>(words.at[w], changes[index].at[w]);
      if (part) writer.send(words, index, 1);
    }
    return words;
  }
};

// The next wgmma names the old accumulators, although it ignores them. So their registers can hold a second result only
// if they are set to something else afterwards.
constexpr bool REUSES_ACCUMULATORS = HAS_SLOPES || GATING == Gating::GRADIENT;

using Finish = Either<GATED, Gated, Either<GATING == Gating::GRADIENT, GateGradient<Out>, Ungated>>;
