// The consumers of the packed tile kernel.
//
// The product is transposed: the weight is wgmma's 64-row operand, which may come from registers, so it is decoded on
// its way from shared memory and never stored wide.
//
// Constants: BATCH_K, the terms that are decoded while the last as many are multiplied; ROUND_K, the terms whose
// scales are loaded at once.
#pragma once
#include "packed_ring.cuh"
#include "wgmma.cuh"

constexpr int BATCHES = STAGE_K / BATCH_K, ROUND_STEPS = ROUND_K / STAGE_K;
static_assert(SLABS == 1 && BATCHES % 2 == 0 && BATCH_K % 32 == 0 && TEAM % 4 == 0 &&
              (ROUND_STEPS == 1 || ROUND_STEPS % WAYS == 0));
using RoundGroups = Groups<ROUND_K>;

// float16 cannot hold every weight, so each row's are multiplied by a power of two that brings the largest scale to
// between 2^12 and 2^13. A float8 scale is always in range.
constexpr bool NORMALIZES = GROUP && IS_HALF && !same_type<ScaleElement, float8_e4m3fn>;
// A scale with more bits than a's type has is applied as the sum of two numbers.
constexpr bool TWO_TERMS = sizeof(ScaleElement) == 4 || (same_type<ScaleElement, float16> && !IS_HALF);

// [4j + 2h + e] is row 8j + 2 (lane % 4) + e of a, by row lane / 4 of half h of the warp's slab.
using Accumulators = float[TILE_M / 2];

// One thread's two rows of the weight, in one tile.
struct WeightRows {
  GroupSource source;
  int rows[2];
  RowFactor factors[2];
  float normalizers[2];

  DEVICE WeightRows(const Packed& weight, const Result& result, Tile tile, int slab)
      : source(weight, tile.batch, result.sizes.k) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      rows[h] = row_of_weight(result, tile, slab, h, lane() / 4);
      factors[h].load(weight, result.of_weight(tile.batch, part_of(h)), rows[h]);
    }
  }

  // Those of the round that has this step.
  DEVICE void load(RoundGroups (&groups)[2], u32 step) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) source.load(groups[h], part_of(h), rows[h], step / ROUND_STEPS * ROUND_K);
  }

  // From the scales of at least the terms from `begin` to `end`. The four lanes that have the same rows take turns.
  DEVICE void find_normalizers(int begin, int end) {
    constexpr int RUN = 8 / sizeof(ScaleElement);
    float largest[2] = {};
#pragma unroll 2
    for (int start = (groups_in(begin + 1) - 1) / RUN * RUN; start < groups_in(end); start += 4 * RUN) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        Neighbours<ScaleElement, RUN, SCALE_PACK> scales;
        scales.load(source.scales, part_of(h), rows[h], start + lane() % 4 * RUN, source.total);
        unrolled<RUN>(
            [&](auto e) { largest[h] = max(largest[h], abs(widen(scales.template get<decltype(e)::value>()))); });
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      for (int distance = 1; distance < 4; distance *= 2)
        largest[h] = max(largest[h], __shfl_xor_sync(WHOLE_WARP, largest[h], distance));
      const int exponent = __float_as_int(largest[h]) >> 23;
      normalizers[h] = __int_as_float(min(2 * 127 + 12 - exponent, 253) << 23);
    }
  }

  DEVICE float factor(int h) const {
    const float inverse = NORMALIZES ? __int_as_float((254 << 23) - __float_as_int(normalizers[h])) : 1;
    return factors[h].value() * inverse;
  }

  DEVICE u32 scaled(u32 pair, float scale, int h) const {
    if (!GROUP) return pair;
    if (NORMALIZES) scale *= normalizers[h];
    const u32 high = narrow_pair<In>(scale, scale);
    if (!TWO_TERMS) return multiply_pairs(pair, high);
    const float rest = scale - widen(bit_cast<In>(high));
    return multiply_add_pairs(pair, high, multiply_pairs(pair, narrow_pair<In>(rest, rest)));
  }
};

// A lane's codes of one batch: for each of its rows, a word for every 8 terms, of which it takes one pair.
struct BatchCodes {
  u32 words[2][BATCH_K / 8];

  // `own` is the swizzled offset of the lane's first word. Rows that lie 8 apart are swizzled alike.
  DEVICE void read(u32 codes, u32 own, int batch) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int w = 0; w < BATCH_K / 8; ++w) {
        const int byte = (batch * BATCH_K / 8 + w) * CODE_BITS;
        const u32 address = codes + (own ^ byte / 16 * 16) + h * HALF_BYTES + byte % 16;
        if constexpr (CODE_BITS == 8) {
          words[h][w] = shared_at<u32>(address);
        } else if (w % 4 == 0) {
          reinterpret_cast<Pack<u32, 4>&>(words[h][w]) = shared_at<Pack<u32, 4>>(address);
        }
      }
    }
  }
};

struct Consumer {
  Ring& ring;
  const Decoder& decoder;
  u32 own_offset, own_pair;  // of its codes in a stage, and of its pair in a word

  DEVICE Consumer(Ring& ring, const Decoder& decoder, int warp) : ring(ring), decoder(decoder) {
    own_offset = swizzled<ROW_BYTES>((warp % TEAM * SLAB_N + lane() / 4) * ROW_BYTES) +
                 (CODE_BITS == 8 ? lane() % 4 / 2 * 4 : 0);
    own_pair = lane() % (16 / CODE_BITS);
    // These keep the compiler from working them out again in every stage.
    own_offset = __shfl_sync(WHOLE_WARP, own_offset, lane()), own_pair = __shfl_sync(WHOLE_WARP, own_pair, lane());
  }

  // Starts the ring's current stage. Once the `previous` one, if any, has been multiplied, it releases that.
  DEVICE void start_stage(Accumulators& accumulators, const WeightRows& rows, const RoundGroups (&groups)[2],
                          int previous) const {
    ring.full(ring.stage).wait(ring.lap);
    BatchCodes codes;
    codes.read(ring.codes(), own_offset, 0);
    const u64 a = descriptor(ring.a(), 16, 1024, SWIZZLE_128);
    unrolled<BATCHES>([&](auto of_batch) {
      constexpr int batch = decltype(of_batch)::value;
      u32 fragments[BATCH_K / 16][4];
      unrolled<BATCH_K / 8>([&](auto of_word) {
        constexpr int w = decltype(of_word)::value, group = (batch * BATCH_K + 8 * w) / RoundGroups::SIZE;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const u32 pair = decoder.pair<false>(codes.words[h][w], own_pair, groups[h].template offset<group>());
          pin(fragments[w / 2][w % 2 * 2 + h] = rows.scaled(pair, groups[h].template scale<group>(), h));
        }
      });
      if (batch + 1 < BATCHES) codes.read(ring.codes(), own_offset, batch + 1);
      begin_wgmmas();
#pragma unroll
      for (int i = 0; i < BATCH_K / 16; ++i) {
        const int k = batch * BATCH_K + 16 * i;
        wgmma(accumulators, fragments[i], a + (k / 64 * BOX_BYTES + k % 64 * 2) / 16, true);
      }
      commit_wgmmas();
      wait_for_wgmmas<1>();
      if (batch == 0) release(previous);
    });
  }
  DEVICE void release(int stage) const {
    if (PAIR == 1) return ring.empty(stage).arrive_if(stage >= 0 && lane() == 0);
    Barrier{in_block(ring.empty(stage).address, lane() % PAIR)}.arrive_in_cluster_if(stage >= 0 && lane() < PAIR);
  }

  // Multiplies every WAYSth of the steps, from `first` on. `terms` is K.
  DEVICE void multiply(Accumulators& accumulators, WeightRows& rows, Steps steps, int first, int terms) const {
    RoundGroups next[2];
    rows.load(next, first);
    if (NORMALIZES) rows.find_normalizers(steps.begin * STAGE_K, min(steps.end * STAGE_K, terms));
#pragma unroll
    for (int i = 0; i < TILE_M / 2; ++i) pin(accumulators[i] = 0);
    int previous = -1;
#pragma unroll 1
    for (u32 step = first; step < steps.end;) {
      RoundGroups round[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) round[h] = next[h];
      if (GROUP) rows.load(next, step + max(ROUND_STEPS, WAYS));
      const u32 end = min((step / ROUND_STEPS + 1) * ROUND_STEPS, steps.end);
#pragma unroll 1
      do {
        RoundGroups groups[2];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          groups[h] = round[h];
          const u32 passed = step % ROUND_STEPS * STAGE_K / RoundGroups::SIZE;
          if (ROUND_STEPS > 1) groups[h].scales.drop(passed), groups[h].zeros.drop(passed);
        }
        start_stage(accumulators, rows, groups, previous);
        previous = ring.stage;
        ring.advance(WAYS), step += WAYS;
      } while (ROUND_STEPS > WAYS && step < end);
    }
    wait_for_wgmmas<0>();
    release(previous);
#pragma unroll
    for (int i = 0; i < TILE_M / 2; ++i) {
      pin(accumulators[i]);
      accumulators[i] *= rows.factor(i % 4 / 2);
    }
  }
};
