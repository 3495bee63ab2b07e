// Where the partial sums of a tile meet: those of a block's teams, and of the blocks in a cluster. A chunk is the sums
// of 16 rows of the weight by 8 of a, four from each lane of a warp. Chunk c goes to block c % blocks, whose buffer has
// a slot for it from each team. They are added up in the order of the teams, and stored with any type and strides.
//
//   barrier     completes when                      arrivals                            waited on by
//   cluster     every block's barriers are set up   all threads                         all threads
//   delivered   the others' chunks have landed      one thread, and the chunks' bytes   the warps that finish a chunk
#pragma once
#include "packed_ring.cuh"

struct Meeting {
  static constexpr int CHUNKS = TILE_N / 16 * OCTETS, SLOT_BYTES = 512;
  u32 buffer;
  Barrier delivered;
  u32 blocks, rank;  // the first is a power of two

  DEVICE Meeting(u32 shared, const Ring& ring, bool may_split)
      : buffer(shared + TABLE_BYTES),
        delivered(ring.delivered()),
        blocks(may_split ? gridDim.y : 1),
        rank(may_split ? blockIdx.y : 0) {}

  // Sets up the ring's barriers and its own. Each thread must then wait_for_others() before it sends or exits.
  DEVICE void open(const Ring& ring, int warp) const {
    if (warp == WARPS) {
      ring.init();
      if constexpr (HAS_TMA) {
        if (lane() == 0 && blocks > 1) {
          delivered.init(1);
          delivered.arrive_expecting((CHUNKS - 1 - rank + blocks) / blocks * (blocks - 1) * WAYS * SLOT_BYTES);
        }
        Barrier::publish_inits();
      }
    }
    __syncthreads();
    if constexpr (HAS_TMA)
      if (blocks > 1) arrive_at_cluster();
  }
  DEVICE void wait_for_others() const {
    __syncwarp();
    if constexpr (HAS_TMA)
      if (blocks > 1) wait_for_cluster();
  }

  DEVICE u32 slot(u32 chunk, u32 team) const {
    return buffer + ((chunk & -blocks) * WAYS + team) * SLOT_BYTES + 16 * lane();
  }

  // A warp has the sums of its SLABS slabs, each with all octets.
  DEVICE void send(const float* sums, int warp) const {
    const u32 first = warp % TEAM * SLABS * OCTETS, team = rank * WAYS + warp / TEAM;
#pragma unroll
    for (int c = 0; c < SLABS * OCTETS; ++c) {
      const u32 owner = (first + c) & (blocks - 1);
      if (owner == rank) {
        shared_at<Pack<float, 4>>(slot(first + c, team)) = {sums[4 * c], sums[4 * c + 1], sums[4 * c + 2],
                                                            sums[4 * c + 3]};
      } else if constexpr (HAS_TMA) {
        delivered.send(owner, slot(first + c, team), sums + 4 * c);
      }
    }
    sync_threads(1, 32 * WARPS);
  }

  // A lane's sum 2h + e is at row `own_row` + ROW_STEP e of its octet, and at row `own_column` of half h of its slab.
  template <int ROW_STEP>
  DEVICE void finish(const Result& result, const Task& task, int warp, int own_row, int own_column) const {
    constexpr int COUNT = 4 / PARTS;
    const Batch batch = task.tile.batch;
    const int first_row = task.tile.m + own_row, first_column = task.tile.n / PARTS + own_column;
    const int rows = task.end_row - first_row, columns = int(result.columns()) - first_column;
    const i64 down = result.out.row, right = result.out.column;
    Out* const origin = result.out.at(batch, first_row, first_column);
    if (blocks > 1 && rank < CHUNKS) delivered.wait(0);
#pragma unroll 1
    for (u32 chunk = warp * blocks + rank; chunk < CHUNKS; chunk += WARPS * blocks) {
      const u32 row = chunk % OCTETS * 8, column = chunk / OCTETS * SLAB_N;
      if (int(row) >= task.end_row - task.tile.m) continue;
      const auto total = add_up(chunk);
      const auto is_inside = [&](int e) {
        return int(row) + e % 2 * ROW_STEP < rows && int(column) + e / 2 * 8 < columns;
      };
      const auto position = [&](int e) {
        return Position<u32>{batch, first_row + row + e % 2 * ROW_STEP, first_column + column + e / 2 * 8};
      };
      Finished values[COUNT];  // all addends are read before any store, so that their loads overlap
#pragma unroll
      for (int e = 0; e < COUNT; ++e) {
        float sums[PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) sums[part] = total.at[e + 2 * part];
        if (is_inside(e) || !(HAS_C || HAS_BIAS)) values[e] = result.finish(sums, position(e));
      }
      Out* const first = origin + row * down + column * right;
#pragma unroll
      for (int e = 0; e < COUNT; ++e) {
        if (is_inside(e) && HAS_SLOPES) result.store(values[e], position(e));
        if (is_inside(e) && !HAS_SLOPES)
          first[e % 2 * ROW_STEP * down + e / 2 * 8 * right] = narrow<Out>(values[e].value);
      }
    }
  }

  DEVICE Pack<float, 4> add_up(u32 chunk) const {
    Pack<float, 4> total = {};
    const auto add = [&](u32 block) {
#pragma unroll
      for (int way = 0; way < WAYS; ++way) {
        const auto part = shared_at<Pack<float, 4>>(slot(chunk, block * WAYS + way));
#pragma unroll
        for (int e = 0; e < 4; ++e) total.at[e] += part.at[e];
      }
    };
    if (blocks == 1) add(0);
#pragma unroll 1
    for (u32 block = 1; block < blocks; block += 2) add(block - 1), add(block);
    return total;
  }
};
