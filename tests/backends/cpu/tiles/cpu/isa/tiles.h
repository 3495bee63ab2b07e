// Stands in for the header of the same name, so that the AMX kernels run on a CPU without AMX. It follows Intel's
// manual, and ends the process where the CPU would: on a thread whose tiles are not set up.
#pragma once

namespace matmill::cpu {
namespace {

thread_local struct {
  bool are_set_up;
  char rows[8][16][64];
} tiles;

inline auto& tile(int number) {
  if (!tiles.are_set_up) __builtin_trap();
  return tiles.rows[number];
}

// Only tiles of the full size are emulated.
inline void configure_tiles(const void* shapes) {
  char expected[64] = {1};
  for (int i = 0; i < 8; ++i) expected[16 + 2 * i] = 64, expected[48 + i] = 16;
  if (std::memcmp(shapes, expected, sizeof expected)) __builtin_trap();
  tiles = {true, {}};
}

inline void release_tiles() { tiles.are_set_up = false; }

template <int TILE>
void zero_tile() {
  std::memset(tile(TILE), 0, sizeof tile(TILE));
}

template <int TILE>
void load_tile(const char* data, i64 pitch) {
  for (int i = 0; i < 16; ++i) std::memcpy(tile(TILE)[i], data + i * pitch, 64);
}

template <int TILE>
void stream_tile(const char* data, i64 pitch) {
  load_tile<TILE>(data, pitch);
}

template <int TILE>
void store_tile(char* data, i64 pitch) {
  for (int i = 0; i < 16; ++i) std::memcpy(data + i * pitch, tile(TILE)[i], 64);
}

MATMILL_INLINE F32 flushed(F32 x) { return F32(U32(x) & (U32(I32(-(U32(x) & 0x7f800000)) >> 31) | 0x80000000)); }

template <Word WORD, int SUMS, int LEFT, int RIGHT>
void multiply_tiles() {
  for (int i = 0; i < 16; ++i) {
    U32 whole = {};
    F32 even = {}, odd = {};
    for (int k = 0; k < 16; ++k) {
      const U32 x = splat<U32>(load<std::uint32_t>(tile(LEFT)[i] + 4 * k)), y = load<U32>(tile(RIGHT)[k]);
      if constexpr (WORD == Word::int8_quad) {
        for (int shift = 0; shift < 32; shift += 8) whole += U32((I32(x << shift) >> 24) * (I32(y << shift) >> 24));
      } else {
        even = flushed(multiply_add(flushed(F32(x << 16)), flushed(F32(y << 16)), even));
        odd = flushed(multiply_add(flushed(F32(x & 0xffff0000)), flushed(F32(y & 0xffff0000)), odd));
      }
    }
    char* const sums = tile(SUMS)[i];
    store(sums, WORD == Word::int8_quad ? load<U32>(sums) + whole
                                        : U32(flushed(flushed(load<F32>(sums)) + flushed(even + odd))));
  }
}

inline U32 round_both(F32 x, F32 y) {
  Vector<std::uint16_t> both = {};
  for (int i = 0; i < 32; ++i) {
    const F32 all = flushed(i < 16 ? x : y);
    const std::uint32_t bits = U32(all)[i % 16];
    both[i] = std::isnan(all[i % 16]) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return U32(both);
}

}  // namespace
}  // namespace matmill::cpu
