// Sorts the assignments of tokens by their expert, and keeps the order of those with the same one.
//
// A block takes up to 32 experts, and reads all the ids twice: first to count, and then to give out places. Each warp
// has a run of the ids, and its lane l counts for the block's expert l. So no block needs another, or an atomic.
//
// Constants: the type Id.
#include "prelude.cuh"

constexpr int MOST_WARPS = 32, UNROLL = 16;

struct Run {
  const Id* ids;
  u32 begin, end;
  int experts, first, span;  // the block's experts are `span` from `first` on

  // Calls each(index, expert) in every lane, with -1 for an id that is skipped. Then it calls own(index, l, lanes) for
  // each of the block's experts that some `lanes` have.
  template <class Each, class Own>
  DEVICE void walk(Each&& each, Own&& own) const {
    for (u32 start = begin; start < end; start += 32 * UNROLL) {
      Id loaded[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) loaded[u] = start + 32 * u + lane() < end ? ids[start + 32 * u + lane()] : -1;
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        if (start + 32 * u >= end) break;
        const u32 index = start + 32 * u + lane();
        const int expert = u64(loaded[u]) < u64(experts) ? int(loaded[u]) : -1;
        if (index < end) each(index, expert);
        for (u32 left = __ballot_sync(WHOLE_WARP, expert >= first && expert < first + span); left;) {
          const int next = __shfl_sync(WHOLE_WARP, expert, __ffs(left) - 1);
          const u32 lanes = __ballot_sync(WHOLE_WARP, expert == next);
          own(index, next - first, lanes);
          left &= ~lanes;
        }
      }
    }
  }
};

// `offsets` gets the cumulative end of each expert's rows, and `places` the row of each assignment, or -1.
extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS)
    route(const Id* ids, int* offsets, int* places, u32 count, int experts, int span) {
  __shared__ int counts[MOST_WARPS][32], lower[MOST_WARPS];
  const u32 warp = threadIdx.x / 32, warps = blockDim.x / 32, length = (count + blockDim.x - 1) / blockDim.x * 32;
  const Run run{ids, warp * length, min(count, (warp + 1) * length), experts, int(blockIdx.x) * span, span};
  wait_for_predecessor();
  admit_successor();

  int own = 0, before = 0;
  run.walk([&](u32, int expert) { before += u32(expert) < u32(run.first); },
           [&](u32, int l, u32 lanes) { own += l == lane() ? __popc(lanes) : 0; });
  counts[warp][lane()] = own;
  before = scan(before, [](int x, int y) { return x + y; });
  if (lane() == 31) lower[warp] = before;
  __syncthreads();

  int total = 0, earlier = 0;
  before = 0;
  for (u32 w = 0; w < warps; ++w)
    total += counts[w][lane()], earlier += w < warp ? counts[w][lane()] : 0, before += lower[w];
  const int end = before + scan(total, [](int x, int y) { return x + y; });
  if (warp == 0 && lane() < span && run.first + lane() < experts) offsets[run.first + lane()] = end;

  int next = end - total + earlier;
  run.walk(
      [&](u32 index, int expert) {
        if (expert < 0 && blockIdx.x == 0) places[index] = -1;
      },
      [&](u32 index, int l, u32 lanes) {
        const int place = __shfl_sync(WHOLE_WARP, next, l) + __popc(lanes & ((1u << lane()) - 1));
        if (lanes >> lane() & 1) places[index] = place;
        if (l == lane()) next += __popc(lanes);
      });
}
