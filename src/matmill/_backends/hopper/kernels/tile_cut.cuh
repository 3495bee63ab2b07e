// Where a ragged sum starts or ends inside a stage, the stage holds some of its neighbours' terms too. TMA signals such
// a stage to a warp beside the producer, which zeroes those terms in both operands before the consumers see it.
//
//   barrier     completes when                arrivals                              waited on by
//   uncut[s]    a stage to be cut has landed  the producer, and the stage's bytes   the cutting warp
//   full[s]     that stage has been cut       the cutting warp                      consumers
#pragma once
#include "tile_ring.cuh"

// Keeps the positions from `begin` to `end` along K, of an operand with SIZE rows.
template <int SIZE, bool K_MAJOR>
DEVICE void cut_operand(u32 start, int begin, int end) {
  using Chunk = Pack<u32, 4>;
  if constexpr (K_MAJOR) {  // a lane takes the same 16 bytes of every fourth row
    const int first_byte = lane() % 8 * 16, low = begin * sizeof(In), high = end * sizeof(In);
    if (low <= first_byte && first_byte + 16 <= high) return;
    const auto below = [](int bytes) { return bytes >= 4 ? ~0u : bytes <= 0 ? 0 : (1u << 8 * bytes) - 1; };
    Chunk mask;
#pragma unroll
    for (int w = 0; w < 4; ++w) mask.at[w] = below(high - first_byte - 4 * w) & ~below(low - first_byte - 4 * w);
#pragma unroll 2
    for (int row = lane() / 8; row < SIZE; row += 4) {
      Chunk& chunk = shared_at<Chunk>(swizzled(start, row, first_byte));
      const Chunk old = chunk;
      chunk = {old.at[0] & mask.at[0], old.at[1] & mask.at[1], old.at[2] & mask.at[2], old.at[3] & mask.at[3]};
    }
  } else {  // each position along K is one row of each box
    const int gap = 8 * max(0, end - begin);
#pragma unroll 2
    for (int chunk = lane(); chunk < 8 * TILE_K - gap; chunk += 32)
#pragma unroll
      for (int box = 0; box < SIZE / 64; ++box)
        shared_at<Chunk>(start + box * SQUARE_BYTES + 16 * (chunk < 8 * begin ? chunk : chunk + gap)) = {};
  }
}

// Follows the ring through one task. `parities` has a bit for each stage, which flips whenever that stage is cut.
DEVICE void cut_stages(const Terms& terms, Ring& ring, u32& parities) {
#pragma unroll 1
  for (int step = 0; step < terms.steps; ++step, ring.advance()) {
    if (!terms.is_cut(step)) continue;
    const int first = terms.first + step * TILE_K;
    const int begin = max(0, terms.begin - first), end = min(TILE_K, terms.end - first);
    ring.uncut(ring.stage).wait(parities >> ring.stage & 1);
    parities ^= 1 << ring.stage;
    cut_operand<TILE_M, A_K_MAJOR>(ring.a(), begin, end);
    cut_operand<TILE_N, B_K_MAJOR>(ring.b(), begin, end);
    fence_async_proxy();
    __syncwarp();
    if (lane() == 0) ring.full(ring.stage).arrive();
  }
}
