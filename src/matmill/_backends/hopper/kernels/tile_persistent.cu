// The tile kernel for large products: one block to a multiprocessor, each working through many tiles.
//
// The tensor cores stay busy during the epilogue in one of two ways. Ping-pong consumers take turns, ordered by a named
// barrier each. Consumers that share a tile keep the finished result in registers, if it fits, and send it out while
// they multiply the next one.
#include "tile_store.cuh"

constexpr int TURN = 1, CONSUMER_THREADS = 256;  // barrier TURN + g completes when it is the turn of warpgroup g
// A long epilogue loops over the pieces. Unrolled it would be 8% faster on short sums, but spill, and take twice as
// long to compile.
constexpr bool ROLLED =
    ACTIVATION == GELU || C_READ == READ_STRIDED || BIAS_READ == READ_STRIDED || (HAS_C && ACTIVATION > RELU);
// Holding the result back is 6% faster at 8192x8192x1024 in bfloat16 on an H100.
constexpr bool LONG = (HAS_C && HAS_BIAS) || (SCALED_SUM && HAS_BIAS && !TMA_STORE);  // it would spill
constexpr bool DEFER = !PINGPONG && !ROLLED && !LONG && SLABS * TILE_N / 2 + IN_PARTS * PART_N / 2 + 16 * PIECES <= 192;
static_assert(CONSUMERS == 2);

extern "C" __global__ void __launch_bounds__(384, 1)
    tile_persistent(const __grid_constant__ TensorMap a_whole, const __grid_constant__ TensorMap a_edge,
                    const __grid_constant__ TensorMap b_whole, const __grid_constant__ TensorMap b_edge,
                    const __grid_constant__ TensorMap out, const __grid_constant__ Result result,
                    const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(1024) char shared[];  // the writers' buffers, the ring's head, the ring
  const u32 buffers = shared_address(shared);
  Ring ring{buffers + PRODUCER_WARP * 2 * PIECE_BYTES + schedule.head_bytes, schedule.stages};
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), sharers = TILE_N > 64 ? cluster_size() : 1,
            rank = TILE_N > 64 ? cluster_rank() : 0;
  const u32 first = cluster_index_x(), stride = cluster_count_x();
  const auto locate = [&](u32 index) { return schedule.locate(index, sharers, rank); };

  ring.init(warp, sharers);
  if (warp == PRODUCER_WARP && elect_one()) a_whole.prefetch_descriptor(), b_whole.prefetch_descriptor();
  sync_cluster_or_block(sharers);

  if (warp >= PRODUCER_WARP) {
    give_up_registers<40>();
    if (warp == PRODUCER_WARP && elect_one()) {
      const auto produce = [&](int sharers, int rank) {
#pragma unroll 1
        for (u32 index = first; index < schedule.tiles; index += stride) {
          const Producer producer({a_whole, a_edge}, {b_whole, b_edge}, schedule, result.sizes, locate(index), sharers,
                                  rank);
          if (index == first) producer.prefetch(0, schedule.k_steps), wait_for_predecessor();
          producer.load(ring, 0, schedule.k_steps);
        }
      };
      sharers == 1 ? produce(1, 0) : produce(2, rank);  // each compiled apart, as this loop can hold up small tiles
      admit_successor();
    } else if (B_SCALE_BY_COLUMN && warp == SCALE_WARP) {
      wait_for_predecessor();
#pragma unroll 1
      for (u32 index = first; index < schedule.tiles; index += stride)
        produce_column_scales(result, locate(index), ring, 0, schedule.k_steps);
      wait_for_copies();
    }
    __syncwarp();
  } else {
    take_registers<232>();
    if (TMA_STORE && warp == 0 && elect_one()) out.prefetch_descriptor();
    wait_for_predecessor();
    const int group = warp / 4;
    const Consumer consumer{ring, PINGPONG ? 0 : group * GROUP_M, sharers};
    const int own_row = consumer.first_row + warp % 4 * 16;
    Writer writer{result, out, buffers + 2 * warp * PIECE_BYTES, buffers + (2 * warp + 1) * PIECE_BYTES};
    Accumulators sums;
    Piece held[DEFER ? PIECES : 1];
    int sent = PIECES;
    const auto send_held = [&] {
      if (!DEFER || sent == PIECES) return;
      writer.wait_for_buffer();
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
        if (piece == sent) writer.put(held[DEFER ? piece : 0]);
      writer.send(sent++);
    };
    const auto pass_turn = [&] {
      if (!PINGPONG) return;
      signal_threads(TURN + 1 - group, CONSUMER_THREADS);
      ring.skip(schedule.k_steps);
    };
    if (group == 1) pass_turn();

    for (u32 index = first + (PINGPONG ? group * stride : 0); index < schedule.tiles;
         index += PINGPONG ? 2 * stride : stride) {
      const Tile tile = locate(index);
      writer.prefetch<C_READ>(result.c, tile.batch, tile.m + own_row, tile.n);
      writer.prefetch<BIAS_READ>(result.bias, tile.batch, tile.m + own_row, tile.n);
      const SumScales scales(result, tile, own_row);
      if (PINGPONG) sync_threads(TURN + group, CONSUMER_THREADS);
      RowAddends row_addends;
      consumer.multiply(sums, {result, tile, own_row, 0, schedule.k_steps}, int(result.sizes.m) - tile.m,
                        schedule.k_steps, send_held, [&] {
                          pass_turn();
                          row_addends.load(result, tile);
                        });
      while (sent < PIECES) send_held();

      writer.batch = tile.batch, writer.warp_row = tile.m + own_row, writer.tile_column = tile.n;
      writer.scale_first(sums, scales, row_addends);
      const bool hold = DEFER && index + stride < schedule.tiles;
#pragma unroll(ROLLED ? 1 : PIECES)
      for (int piece = 0; piece < PIECES; ++piece) {
        Piece& words = held[DEFER ? piece : 0] = writer.finish(sums, row_addends, piece);
        if (hold) continue;
        writer.wait_for_buffer();
        writer.put(words);
        writer.send(piece);
      }
      if (hold) sent = 0;
    }
    if (TMA_STORE && lane() == 0) wait_for_stores<0>();
    __syncwarp();
  }
  if (sharers > 1) outlive_cluster();
}
