// One wgmma instruction, 64 x 256 x 16 in bfloat16, by one warpgroup: the tile kernel's main loop without the loop.
// docs/wgmma.md draws the layouts. All three arrays are contiguous and start on 16 bytes.
#include "wgmma.cuh"

constexpr int M = 64, N = 256, K = 16, THREADS = 128;
constexpr int CORE_BYTES = 8 * 16;             // a core matrix is 8 rows of 16 bytes along K
constexpr int ACCUMULATORS = M * N / THREADS;  // in each thread

using Chunk = Pack<u32, 4>;  // 8 elements: 16 bytes, the most that one thread moves at once
constexpr int A_CHUNKS = M * K / 8, B_CHUNKS = K * N / 8, THREAD_CHUNKS = ACCUMULATORS / 8;

template <int CHUNKS>
DEVICE void copy_to_shared(Chunk (&target)[CHUNKS], const Chunk* source) {
#pragma unroll
  for (int first = 0; first < CHUNKS; first += THREADS)
    copy_async(shared_address(target + threadIdx.x + first), source + threadIdx.x + first, 16);
}

// A thread's results fill two cache lines. If it stored them itself, each store of its warp would touch 32 cache lines
// and fill none. So they pass through shared memory, from where 8 neighbouring lanes send each cache line out whole.
DEVICE void store_result(const float (&accumulators)[ACCUMULATORS], Chunk* result) {
  __shared__ Chunk staged[THREADS][THREAD_CHUNKS + 1];  // the spare one puts neighbours in different banks
  const int thread = threadIdx.x, first_owner = thread / 32 * 32 + thread % 32 / 8;
#pragma unroll
  for (int first = 0; first < THREAD_CHUNKS; first += 8) {
#pragma unroll
    for (int chunk = first; chunk < first + 8; ++chunk) {
      const auto pair = [x = accumulators + 8 * chunk](int i) { return narrow_pair<bfloat16>(x[i], x[i + 1]); };
      staged[thread][chunk] = {pair(0), pair(2), pair(4), pair(6)};
    }
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 32; step += 4) {
      const int owner = first_owner + step, chunk = first + thread % 8;
      result[owner * THREAD_CHUNKS + chunk] = staged[owner][chunk];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) single_tile(const Chunk* a, const Chunk* b, Chunk* result) {
  __shared__ alignas(CORE_BYTES) Chunk shared_a[A_CHUNKS];
  __shared__ alignas(CORE_BYTES) Chunk shared_b[B_CHUNKS];

  // 1. This kernel is shorter than a launch, so the next may start at once. It waits for this one as we do here.
  admit_successor();
  wait_for_predecessor();

  // 2. The operands are already cut into core matrices, so they go to shared memory byte for byte.
  copy_to_shared(shared_a, a);
  copy_to_shared(shared_b, b);
  wait_for_copies();
  fence_async_proxy();
  __syncthreads();

  // 3. A descriptor gives an operand's first core matrix, the step to the next along K, and the step along M or N.
  const u64 a_descriptor = descriptor(shared_address(shared_a), CORE_BYTES, K / 8 * CORE_BYTES, NO_SWIZZLE);
  const u64 b_descriptor = descriptor(shared_address(shared_b), N / 8 * CORE_BYTES, CORE_BYTES, NO_SWIZZLE);

  // 4. The instruction only starts the product. Until the wait, the accumulators belong to the tensor cores.
  float accumulators[ACCUMULATORS];
  begin_wgmmas();
  wgmma(accumulators, a_descriptor, b_descriptor, /*accumulate=*/false);
  commit_wgmmas();
  wait_for_wgmmas<0>();
#pragma unroll
  for (float& each : accumulators) pin(each);

  // 5. Each accumulator is rounded once, and stored in the order of threads and registers.
  store_result(accumulators, result);
}
