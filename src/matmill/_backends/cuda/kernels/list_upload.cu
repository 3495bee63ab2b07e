// Moves a piece of a list's table from the kernel's parameters to the workspace. A launch and a graph capture both copy
// parameters at once, so no host buffer is read later. A warp takes an entry: it also marks the entry's tiles, and may
// make its tensor maps, here on the device.
//
// Constants: PIECE_WORDS; ENTRY_WORDS; MAPS, whether the tile kernel follows; the type In.
#include "ptx.cuh"

constexpr int WARPS = 4;

struct Piece {
  i64 first, count, words[PIECE_WORDS - 2];
};

#if __CUDA_ARCH__ == 900
// A matrix whose rows or columns are contiguous, from its address and strides in an entry.
DEVICE void make_map(TensorMap& target, TensorMap& scratch, const TensorMap& model, const i64* matrix, i64 rows,
                     i64 columns) {
  const int lane = threadIdx.x % 32;
  const bool by_rows = matrix[2] == 1;
  reinterpret_cast<u32*>(&scratch)[lane] = reinterpret_cast<const u32*>(&model)[lane];
  __syncwarp();
  if (lane == 0)
    scratch.point_at(matrix[0], by_rows ? columns : rows, by_rows ? rows : columns,
                     matrix[by_rows ? 1 : 2] * sizeof(In));
  __syncwarp();
  scratch.publish(target);
}
#endif

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    list_upload(const __grid_constant__ Piece piece, i64* entries, u32* owners, u32 tile_m, u32 tile_n, TensorMap* maps,
                const __grid_constant__ TensorMap a_model, const __grid_constant__ TensorMap b_model) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  wait_for_predecessor();
  admit_successor();
  for (int index = blockIdx.x * WARPS + warp; index < piece.count; index += gridDim.x * WARPS) {
    const i64 *words = piece.words + index * ENTRY_WORDS, entry = piece.first + index;
#pragma unroll
    for (int first = 0; first < ENTRY_WORDS; first += 32)
      if (first + lane < ENTRY_WORDS) entries[entry * ENTRY_WORDS + first + lane] = words[first + lane];
    const u32 m = words[1], n = words[2], tiles = (m + tile_m - 1) / tile_m * ((n + tile_n - 1) / tile_n);
    for (u32 tile = lane; tile < tiles; tile += 32) owners[words[0] + tile] = entry;
#if __CUDA_ARCH__ == 900
    if (MAPS) {
      __shared__ __align__(128) TensorMap scratch[WARPS][2];
      make_map(maps[2 * entry], scratch[warp][0], a_model, words + 4, m, words[3]);
      make_map(maps[2 * entry + 1], scratch[warp][1], b_model, words + 7, words[3], n);
    }
#endif
  }
}
