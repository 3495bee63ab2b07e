// The tile kernel for large and for grouped products: one block to a multiprocessor, each working through many tiles.
//
// The tensor cores stay busy during the epilogue in one of two ways. Ping-pong consumers take turns, ordered by a named
// barrier each. Consumers that share a tile keep the finished result in registers, if it fits, and send it out while
// they multiply the next one.
#include "tile_cut.cuh"
#include "tile_store.cuh"

constexpr int TURN = 1, CONSUMER_THREADS = 256;  // barrier TURN + g completes when it is the turn of warpgroup g
// A long epilogue loops over the pieces. Unrolled it would be 8% faster on short sums, but spill, and take twice as
// long to compile.
constexpr bool ROLLED =
    ACTIVATION == GELU || C_READ == READ_STRIDED || BIAS_READ == READ_STRIDED || (HAS_C && ACTIVATION > RELU);
// Holding the result back is 6% faster at 8192x8192x1024 in bfloat16 on an H100. A longer epilogue would spill.
constexpr bool LONG = ROLLED || (HAS_C && HAS_BIAS) || (SCALED_SUM && HAS_BIAS && (!TMA_STORE || FORM != DENSE)) ||
                      (B_SCALE_BY_COLUMN && HAS_BIAS) || FORM == LIST || OUT_BY_COLUMNS;
constexpr bool DEFER = !PINGPONG && !LONG && SLABS * TILE_N / 2 + IN_PARTS * PART_N / 2 + 16 * PIECES <= 192;
static_assert(CONSUMERS == 2);

// A block's tasks are those from `first` on, `stride` apart.
struct Tasks {
  const Result& common;
  const Schedule& schedule;
  const Tables& tables;
  int sharers, rank;
  u32 first, stride;

  DEVICE u32 count() const { return FORM == DENSE ? schedule.tiles : tables.count(common.sizes, schedule.width()); }
  DEVICE Task operator[](u32 index) const {
    if (FORM == DENSE) return {schedule.locate(index, sharers, rank)};
    return tables.find<TILE_M, A_K_MAJOR ? 1 : 8>(common.sizes, schedule.width(), index);  // a box starts on 16 bytes
  }
  DEVICE TaskResult result_of(const Task& task) const { return tables.result_of(common, task); }
};

DEVICE void produce(const Tasks& tasks, int sharers, int rank, Ring& ring, const Maps& a, const Maps& b,
                    const TensorMap* of_list) {
  if (FORM != DENSE) wait_for_predecessor();
#pragma unroll 1
  for (u32 index = tasks.first, count = tasks.count(); index < count; index += tasks.stride) {
    const Task task = tasks[index];
    const Terms terms(tasks.schedule, task);
    const TensorMap *own_a = of_list + 2 * task.entry, *own_b = own_a + 1;
    if (FORM == LIST) own_a->acquire(), own_b->acquire();
    const Producer producer(FORM == LIST ? Maps{*own_a, *own_a} : a, FORM == LIST ? Maps{*own_b, *own_b} : b,
                            tasks.schedule, tasks.result_of(task).sizes, task.tile, sharers, rank);
    if (FORM == DENSE && index == tasks.first) producer.prefetch(0, terms.steps), wait_for_predecessor();
    producer.load(ring, 0, terms.steps, terms);
  }
  admit_successor();
}

// The warp beside the producer brings scales or cuts stages, where either is needed.
DEVICE void assist(const Tasks& tasks, Ring& ring) {
  wait_for_predecessor();
  u32 parities = 0;
#pragma unroll 1
  for (u32 index = tasks.first, count = tasks.count(); index < count; index += tasks.stride) {
    const Task task = tasks[index];
    const Terms terms(tasks.schedule, task);
    if (B_SCALE_BY_COLUMN) produce_column_scales(tasks.result_of(task), task.tile, ring, 0, terms.steps);
    if (FORM == RAGGED_SUM) cut_stages(terms, ring, parities);
  }
  wait_for_copies();
}

DEVICE void consume(const Tasks& tasks, Ring& ring, int warp, const TensorMap& out, u32 buffers) {
  if (TMA_STORE && warp == 0 && elect_one()) out.prefetch_descriptor();
  wait_for_predecessor();
  const int group = warp / 4;
  const Consumer consumer{ring, PINGPONG ? 0 : group * GROUP_M, tasks.sharers};
  const int own_row = consumer.first_row + warp % 4 * 16;
  const u32 count = tasks.count();
  Writer writer{tasks.common, out, tasks.schedule, buffers + 2 * warp * PIECE_BYTES,
                buffers + (2 * warp + 1) * PIECE_BYTES};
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
  // The shuffle tells the compiler that the ring's position is the same in all lanes.
  const auto steps_of = [&](u32 index) {
    if (FORM == DENSE || FORM == RAGGED_ROWS) return tasks.schedule.k_steps;
    return __shfl_sync(WHOLE_WARP, index < count ? Terms(tasks.schedule, tasks[index]).steps : 0, 0);
  };
  const auto pass_turn = [&](int steps_of_other) {
    signal_threads(TURN + 1 - group, CONSUMER_THREADS);
    ring.skip(steps_of_other);
  };
  if (PINGPONG && group == 1) pass_turn(steps_of(tasks.first));

  for (u32 index = tasks.first + (PINGPONG ? group * tasks.stride : 0); index < count;
       index += (PINGPONG ? 2 : 1) * tasks.stride) {
    const Task task = tasks[index];
    const Tile tile = task.tile;
    const Result& result = tasks.result_of(task);
    const int steps = steps_of(index), steps_of_other = PINGPONG ? steps_of(index + tasks.stride) : 0;
    prefetch_addend<C_READ>(result.c, result.sizes, tile, own_row);
    prefetch_addend<BIAS_READ>(result.bias, result.sizes, tile, own_row);
    const SumScales scales(result, tile, own_row);
    if (PINGPONG) sync_threads(TURN + group, CONSUMER_THREADS);
    RowAddends row_addends;
    const int rows = FORM == DENSE ? int(result.sizes.m) - tile.m : __shfl_sync(WHOLE_WARP, task.end_row - tile.m, 0);
    consumer.multiply(sums, {result, tile, own_row, 0, steps}, rows, steps, send_held, [&] {
      if (PINGPONG) pass_turn(steps_of_other);
      row_addends.load(result, tile);
    });
    while (sent < PIECES) send_held();

    writer.begin(result, task, own_row);
    writer.scale_first(sums, scales, row_addends, FORM == RAGGED_SUM ? task.k_end - task.k_begin : result.sizes.k);
    const bool hold = DEFER && index + tasks.stride < count;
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
}

extern "C" __global__ void __launch_bounds__(384, 1)
    tile_persistent(const __grid_constant__ TensorMap a_whole, const __grid_constant__ TensorMap a_edge,
                    const __grid_constant__ TensorMap b_whole, const __grid_constant__ TensorMap b_edge,
                    const __grid_constant__ TensorMap out, const __grid_constant__ Result result,
                    const __grid_constant__ Schedule schedule, const __grid_constant__ Tables tables,
                    const TensorMap* maps_of_list) {
  extern __shared__ __align__(1024) char shared[];  // the writers' buffers, the ring's head, the ring
  const u32 buffers = shared_address(shared);
  Ring ring{buffers + PRODUCER_WARP * 2 * PIECE_BYTES + schedule.head_bytes, schedule};
  constexpr bool MAY_PAIR = TILE_N > 64 && FORM == DENSE;
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), sharers = MAY_PAIR ? cluster_size() : 1;
  const Tasks tasks{result,           schedule, tables, sharers, MAY_PAIR ? int(cluster_rank()) : 0, cluster_index_x(),
                    cluster_count_x()};

  ring.init(warp, sharers);
  if (FORM != LIST && warp == PRODUCER_WARP && elect_one())
    a_whole.prefetch_descriptor(), b_whole.prefetch_descriptor();
  sync_cluster_or_block(sharers);

  if (warp >= PRODUCER_WARP) {
    give_up_registers<40>();
    if (warp == PRODUCER_WARP && elect_one()) {
      const Maps a{a_whole, a_edge},
          b{b_whole, b_edge};  // each case is compiled apart, as its loop can hold up small tiles
      sharers == 1 ? produce(tasks, 1, 0, ring, a, b, maps_of_list)
                   : produce(tasks, 2, tasks.rank, ring, a, b, maps_of_list);
    } else if ((B_SCALE_BY_COLUMN || FORM == RAGGED_SUM) && warp == ASSISTING_WARP) {
      assist(tasks, ring);
    }
  } else {
    take_registers<232>();
    consume(tasks, ring, warp, out, buffers);
  }
  __syncwarp();
  if (sharers > 1) outlive_cluster();
}
