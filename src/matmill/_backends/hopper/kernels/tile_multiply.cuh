// The tile kernel's consumers: warpgroups that multiply the stages of the ring with wgmma, 32 bytes of K at a time.
#pragma once
#include "tile_scales.cuh"
#include "wgmma.h"

// at[slab][4j + 2h + e] is row 64 slab + 16 (warp % 4) + 8h + lane / 4, column 8j + 2 (lane % 4) + e.
struct Accumulators {
  Sum at[SLABS][TILE_N / 2];
};

struct Consumer {
  Ring& ring;
  int first_row, sharers;  // `first_row` is the warpgroup's, within the tile

  // Only the last addition depends on the stage, and it never carries out of the descriptor's low word.
  DEVICE u64 operand(bool k_major, u32 in_first_stage, int offset, int quarter) const {
    const u64 first = descriptor(in_first_stage, k_major ? 16 : SQUARE_BYTES, 8 * 128, SWIZZLE_128);
    const u32 ahead = ring.stage * (ring.stage_bytes() >> 4) + (offset + quarter * (k_major ? 32 : 16 * 128) >> 4);
    return first >> 32 << 32 | u32(first) + ahead;
  }
  DEVICE u64 a(int slab, int quarter) const {
    return operand(A_K_MAJOR, ring.base + first_row * 128, slab * SQUARE_BYTES, quarter);
  }
  DEVICE u64 b(int column, int quarter) const { return operand(B_K_MAJOR, ring.base + A_BYTES, column * 128, quarter); }

  DEVICE void release(int stage) const {
    if (sharers == 1) {
      if (lane() == 0) ring.empty(stage).arrive();
    } else if (lane() < sharers) {
      ring.empty(stage).arrive_in_block(lane());
    }
  }

  // An instruction has one width, so each has its own loop. Returns the last stage, whose products are under way.
  template <int WIDTH, class Sums, class Meanwhile>
  DEVICE int issue_stages(Sums& sums, bool has_last, int steps, Meanwhile&& meanwhile) const {
    if constexpr (WIDTH > LEAST_N)
      if (ring.schedule.width() < WIDTH) return issue_stages<WIDTH - 16>(sums, has_last, steps, meanwhile);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.full(ring.stage).wait(ring.lap);
      const auto issue = [&](int slabs) {
        begin_wgmmas();
#pragma unroll
        for (int k = 0; k < 4; ++k)
#pragma unroll
          for (int slab = 0; slab < slabs; ++slab) wgmma<WIDTH>(sums.at[slab], a(slab, k), b(0, k), step > 0 || k > 0);
        commit_wgmmas();
      };
      has_last ? issue(SLABS) : issue(SLABS - 1);
      wait_for_wgmmas<1>();
      if (step > 0) release(previous);
      previous = ring.stage;
      meanwhile();
    }
    return previous;
  }

  // The tensor cores keep the sums from the first stage to the last. A last slab below the matrix is left out.
  template <class Sums, class Meanwhile, class LastIssued>
  DEVICE void multiply_whole(Sums& sums, int rows, int steps, Meanwhile&& meanwhile, LastIssued&& last_issued) const {
    const int last = issue_stages<TILE_N>(sums, TILE_M == 64 || rows > first_row + 64 * (SLABS - 1), steps, meanwhile);
    last_issued();
    wait_for_wgmmas<0>();
    release(last);
#pragma unroll
    for (int i = 0; i < SLABS * TILE_N / 2; ++i) pin(sums.at[i / (TILE_N / 2)][i % (TILE_N / 2)]);
  }

  // Scales one stage's product and adds it to float32 sums, PART_N columns at a time. While one warpgroup adds, the
  // other has the tensor cores, but not for long: so the barriers are seen to while its own products are under way.
  template <class Sums, class Meanwhile>
  DEVICE void add_stage(Sums& sums, const BlockScales& scales, int step, int steps, int& previous,
                        Meanwhile&& meanwhile) const {
    const u32 column_scales = ring.scales() + lane() % 4 * 8;
#pragma unroll
    for (int column = 0; column < TILE_N; column += PART_N) {
      const Pack<float, 2> of_rows = scales.factors(step, column / PART_N);
      Dot part[PART_N / 2];
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < 4; ++k) wgmma(part, a(0, k), b(column, k), k > 0);
      commit_wgmmas();
      if (column == 0 && step > 0) release(previous);
      meanwhile();
      if (column + PART_N == TILE_N) {
        previous = ring.stage;
        ring.advance();
        if (step + 1 < steps) ring.full(ring.stage).wait(ring.lap);
      }
      wait_for_wgmmas<0>();
#pragma unroll
      for (int j = 0; j < PART_N / 8; ++j) {
        Pack<float, 2> of_columns = {1, 1};
        if (B_SCALE_BY_COLUMN) of_columns = shared_at<Pack<float, 2>>(column_scales + 4 * (column + 8 * j));
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          pin(part[4 * j + e]);
          sums.at[0][column / 2 + 4 * j + e] +=
              float(signed_value(part[4 * j + e])) * (of_rows.at[e / 2] * of_columns.at[e % 2]);
        }
      }
    }
    if (B_SCALE_BY_COLUMN) __syncwarp();  // one lane releases the scales that all have read
  }

  template <class Sums, class Meanwhile, class LastIssued>
  DEVICE void multiply_in_parts(Sums& sums, BlockScales& scales, int steps, Meanwhile&& meanwhile,
                                LastIssued&& last_issued) const {
    int previous = 0;
    sums = {};
    ring.full(ring.stage).wait(ring.lap);
#pragma unroll 1
    for (int step = 0; step < steps;) {
      scales.advance();
      const int end = SCALED_BLOCKS ? min(step + 4, steps) : steps;
#pragma unroll 1
      do add_stage(sums, scales, step, steps, previous, meanwhile);
      while (++step < end);
    }
    __syncwarp();
    release(previous);
    last_issued();
  }

  // Multiplies `steps` stages into `sums`, for a tile that starts `rows` before the matrix ends. While the tensor cores
  // work on a stage, meanwhile() runs; once the last is under way, last_issued() does.
  template <class Meanwhile, class LastIssued>
  DEVICE void multiply(Accumulators& sums, BlockScales scales, int rows, int steps, Meanwhile&& meanwhile,
                       LastIssued&& last_issued) const {
    if constexpr (IN_PARTS) {
      multiply_in_parts(sums, scales, steps, meanwhile, last_issued);
    } else {
      multiply_whole(sums, rows, steps, meanwhile, last_issued);
    }
  }
};
