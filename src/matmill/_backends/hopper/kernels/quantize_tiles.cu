// The quantizer for any block: a block of threads holds 128 x 128 elements, and each thread 8 x 8.
//
// Where a scale spans several tiles, it takes three launches: they clear the scales, raise each to the largest that any
// of its tiles needs (in any order, with the same outcome), and convert.
//
// Constants: BY_ROW, BY_COLUMN, whether each has a scale of its own; TRANSPOSES, whether `q` has contiguous columns;
// PHASE.
#include "quantize.cuh"

constexpr int TILE = 128;
constexpr int OWN = BY_ROW || BY_COLUMN ? RUN : 1;  // the scales of a thread's elements
enum Phase { ALL, CLEAR, MEASURE, CONVERT };

// If measuring and converting widened the same words, the compiler would keep the widened elements, and spill.
DEVICE Run magnitudes_of(Run run) {
#pragma unroll
  for (u32& word : run.words) word &= sizeof(Held) == 2 ? 0x7fff7fff : ~0u;
  return run;
}

extern "C" __global__ void __launch_bounds__(256, sizeof(Held) == 2 ? 3 : 2)
    quantize_tiles(const Matrix<const In> x, const Matrix<Out> q, const Matrix<float> scales, const Sizes sizes) {
  __shared__ u32 magnitudes[TILE];
  __shared__ Divider dividers[TILE / RUN][RUN + 1];  // the gaps put the lanes of a warp in different banks
  // Converting starts where measuring ended, which the L2 cache still holds.
  const u32 index = PHASE == CONVERT ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const u32 tiles_m = (sizes.m + TILE - 1) / TILE, tiles_n = (sizes.n + TILE - 1) / TILE;
  const Batch batch = sizes.batch(index / tiles_n / tiles_m);
  const i64 tile_i = index / tiles_n % tiles_m, tile_j = index % tiles_n;
  const int rows = min(i64(TILE), sizes.m - tile_i * TILE), columns = min(i64(TILE), sizes.n - tile_j * TILE);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int i = (warp / 2 * 4 + lane / 8) * RUN, j = (warp % 2 * 8 + lane % 8) * RUN;  // whole sectors along both axes
  const int first_scale = BY_ROW ? i : BY_COLUMN ? j : 0;
  const bool has_scale = threadIdx.x < (BY_ROW ? rows : BY_COLUMN ? columns : 1);
  float* scale =
      scales.at(batch, BY_ROW ? tile_i * TILE + threadIdx.x : tile_i, BY_COLUMN ? tile_j * TILE + threadIdx.x : tile_j);
  if (threadIdx.x < TILE) magnitudes[threadIdx.x] = 0;
  __syncthreads();
  wait_for_predecessor();
  admit_successor();
  if (PHASE == CLEAR) {
    if (has_scale) *scale = 0;
    return;
  }

  Run runs[RUN];
  const In* source = x.at(batch, tile_i * TILE + i, tile_j * TILE + j);
  if (LOADS_VECTORS && i + RUN <= rows && j + RUN <= columns) {  // no branch comes between these loads
#pragma unroll
    for (int r = 0; r < RUN; ++r) runs[r] = Run::load<PHASE == MEASURE>(source + r * x.row, x.column, RUN);
  } else {
#pragma unroll
    for (int r = 0; r < RUN; ++r) {
      runs[r] = {};
      if (i + r < rows && j < columns) runs[r] = Run::load(source + r * x.row, x.column, columns - j);
    }
  }

  if (PHASE != CONVERT) {
    constexpr u32 SHARING_LANES = BY_ROW ? 7 : BY_COLUMN ? 24 : 31;  // the bits of `lane` that do not change the scale
    float own[OWN] = {};
#pragma unroll
    for (int e = 0; e < RUN * RUN; ++e) {
      float& magnitude = own[BY_ROW ? e / RUN : BY_COLUMN ? e % RUN : 0];
      magnitude = larger(magnitude, magnitudes_of(runs[e / RUN])[e % RUN]);
    }
    int count = OWN, first = first_scale;
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {  // each exchange halves the values that a lane keeps
      if (!(distance & SHARING_LANES)) continue;
      const bool upper = lane & distance;
      const int half = count / 2;
      count -= half, first += upper ? half : 0;
#pragma unroll
      for (int v = 0; v < count; ++v) {
        const float low = own[v], high = own[v + half];
        own[v] = larger(upper ? high : low, __shfl_xor_sync(WHOLE_WARP, upper ? low : high, distance));
      }
    }
#pragma unroll
    for (int v = 0; v < count; ++v)
      if (OWN > 1 || lane == 0) atomicMax(&magnitudes[first + v], __float_as_uint(own[v]));
    __syncthreads();
  }
  if (has_scale) {
    const float value = PHASE == CONVERT ? *scale : scale_for(__uint_as_float(magnitudes[threadIdx.x]));
    if (PHASE == ALL) *scale = value;
    if (PHASE == MEASURE) atomicMax(reinterpret_cast<u32*>(scale), __float_as_uint(value));
    if (PHASE != MEASURE) dividers[threadIdx.x / RUN][threadIdx.x % RUN] = Divider::of(value);
  }
  if (PHASE == MEASURE) return;
  __syncthreads();

  Divider divide[OWN];
#pragma unroll
  for (int v = 0; v < OWN; ++v) divide[v] = dividers[first_scale / RUN][v];
  const auto quotient = [&](int r, int c) { return divide[BY_ROW ? r : BY_COLUMN ? c : 0](runs[r][c]); };
  Out* target = q.at(batch, tile_i * TILE + i, tile_j * TILE + j);
#pragma unroll
  for (int r = 0; r < RUN; ++r) {
    if (TRANSPOSES && j + r < columns && i < rows)
      store_run(target + r * q.column, rows - i, [&](int e) { return quotient(e, r); });
    if (!TRANSPOSES && i + r < rows && j < columns)
      store_run(target + r * q.row, columns - j, [&](int e) { return quotient(r, e); });
  }
}
