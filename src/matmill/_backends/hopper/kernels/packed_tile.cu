// Any number of rows of a against a packed weight, dense or ragged, by TMA and wgmma. With one team, a block works
// through many tiles. With more, or with slices of K in a cluster, it takes one.
//
// Constants: STORES_WHOLE, whether results leave through packed_store.cuh, and not through packed_meeting.cuh;
// REDISTRIBUTES, whether the producer has a whole warpgroup, which gives up its registers.
#include "packed_meeting.cuh"
#include "packed_store.cuh"

constexpr bool TMA_STORE = STORES_WHOLE && !GATED;

DEVICE void consume(const Packed& weight, const Result& result, const TensorMap& out, const Tasks& tasks, Steps steps,
                    const Consumer& consumer, const Meeting& meeting, int warp) {
  const int way = WAYS > 1 ? warp / TEAM : 0;
  consumer.ring.advance(way);
  tasks.for_each([&](const Task& task, bool is_first) {
    const int first = task.tile.n / PARTS + warp % TEAM * SLAB_N;
    prefetch_and_wait(weight, result, task.tile, steps);
    WeightRows rows(weight, result, task.tile, warp % TEAM);
    Accumulators accumulators;
    consumer.multiply(accumulators, rows, steps, steps.begin + way, result.sizes.k);
    if constexpr (STORES_WHOLE && GATED) {
      store_gated(accumulators, result, task, first);
    } else if constexpr (STORES_WHOLE) {
      store_by_tma(accumulators, result, out, task, first, meeting.buffer + warp * TILE_M * OUT_PITCH);
    } else {
      if (!is_first) sync_threads(1, 32 * WARPS);  // the buffer has been read
      meeting.send(accumulators, warp);
      meeting.finish<1>(result, task, warp, lane() % 4 * 2, lane() / 4);
    }
  });
  if (TMA_STORE && lane() == 0) wait_for_stores<0>();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + (REDISTRIBUTES ? 128 : 32), LEAST_BLOCKS)
    packed_tile(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap codes,
                const __grid_constant__ TensorMap up, const __grid_constant__ TensorMap out,
                const __grid_constant__ Packed weight, const __grid_constant__ Result result,
                const __grid_constant__ Tiles tables, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(1024) char shared[];
  Ring ring(shared_address(shared), schedule);
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  const Tasks tasks{tables, result.sizes};
  const Meeting meeting(shared_address(shared), ring, !STORES_WHOLE);
  if (TMA_STORE && threadIdx.x == 0) out.prefetch_descriptor();
  const Decoder decoder(shared_address(shared), 32 * WARPS);
  meeting.open(ring, warp);
  if (PAIR > 1) arrive_at_cluster(), wait_for_cluster();  // the other block's barriers are set up

  if (warp >= WARPS) {
    if constexpr (REDISTRIBUTES) give_up_registers<40>();
    if (warp == WARPS) produce({a, codes, up}, result, tasks, schedule, ring);
    meeting.wait_for_others();
  } else {
    if constexpr (REDISTRIBUTES) take_registers<232>();
    meeting.wait_for_others();
    consume(weight, result, out, tasks, schedule, {ring, decoder, warp}, meeting, warp);
  }
  __syncwarp();
  if (PAIR > 1) outlive_cluster();
}
