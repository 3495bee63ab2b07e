// pad.cu for 8-bit matrices with contiguous columns, which wgmma cannot read. A thread turns 4 rows by 16 columns in
// its registers, a warp reads and writes whole sectors, and a block covers 128 x 128.
//
// Constants: ALIGNED, whether every column starts on 4 bytes.
#include "prelude.cuh"

using Byte = unsigned char;

// The bytes at `row` and the next three, of a column that has `rows`.
DEVICE u32 load_word(const Byte* first, i64 row, i64 rows) {
  if (ALIGNED && row + 4 <= rows) return *reinterpret_cast<const u32*>(first);
  if (!ALIGNED && row >= 4 && row + 8 <= rows) {
    const u32 offset = u64(first) % 4;
    const u32* around = reinterpret_cast<const u32*>(first - offset);
    return __funnelshift_r(around[0], around[1], 8 * offset);
  }
  u32 word = 0;
#pragma unroll
  for (int e = 0; e < 4; ++e)
    if (row + e < rows) word |= u32(first[e]) << 8 * e;
  return word;
}

extern "C" __global__ void __launch_bounds__(256) transpose(const Matrix<const Byte> source, const Matrix<Byte> target,
                                                            const Sizes sizes, const Matrix<const int> offsets) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i64 row = i64(blockIdx.x) * 128 + warp % 4 * 32 + lane % 8 * 4;
  wait_for_predecessor();
  admit_successor();
  if (row >= sizes.m) return;

  for (u64 index = blockIdx.z; index < sizes.outer * sizes.inner; index += gridDim.z) {
    if (is_unused(offsets, index)) continue;
    const auto batch = sizes.batch(index);
    for (i64 j = i64(blockIdx.y) * 128 + warp / 4 * 64 + lane / 8 * 16; j < sizes.n; j += i64(gridDim.y) * 128) {
      const Byte* first = source.at(batch, row, j);
      const int columns = min(i64(16), sizes.n - j);
      u32 words[16];
#pragma unroll
      for (int c = 0; c < 16; ++c) words[c] = load_word(first + min(c, columns - 1) * source.column, row, sizes.m);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 pick = i * 0x11 + 0x40;  // byte i of two words
        Pack<u32, 4> line;
#pragma unroll
        for (int w = 0; w < 4; ++w)
          line.at[w] = __byte_perm(__byte_perm(words[4 * w], words[4 * w + 1], pick),
                                   __byte_perm(words[4 * w + 2], words[4 * w + 3], pick), 0x5410);
        if (row + i < sizes.m) *reinterpret_cast<Pack<u32, 4>*>(target.at(batch, row + i, j)) = line;
      }
    }
  }
}
