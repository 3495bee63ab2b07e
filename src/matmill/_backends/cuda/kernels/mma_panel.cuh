// A panel is one factor's part of a stage of mma_tile.cu: ROWS rows of a, or columns of b, by 128 bytes along K. In
// shared memory it is lines of 128 bytes. They run along K, or else across it, in squares of TILE_K lines.
//
// Constants: THREADS.
#pragma once
#include "mma.cuh"

using Mma = Instruction<In>;
constexpr int TILE_K = 128 / sizeof(In), STEP_K = Mma::CELL_K * Mma::DEPTH;

// The 16 bytes of eight lines lie in different banks, and so do the 32 bytes of four.
DEVICE u32 swizzle_of(u32 line) { return line % 4 * 32 + line / 4 % 2 * 16; }

// The place of a sum of two positions that have no bit in common. Where the second is a constant, most of it goes into
// the instruction.
DEVICE u32 joined(u32 place, u32 other) { return (place ^ other % 128) + other / 128 * 128; }

// copy_async(), which also brings the rest of the cache line into the L2 cache.
DEVICE void copy_with_line(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

// Copies BYTES, or writes zeros and reads nothing.
template <int BYTES>
DEVICE void copy_async_if(bool exists, u32 target, const void* source) {
  if constexpr (BYTES == 16) {
    copy_with_line(target, source, exists ? 16 : 0);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES),
                 "r"(exists ? BYTES : 0)
                 : "memory");
  }
}

struct Spot {
  u32 row, k;
};

// VECTOR elements are copied at once. IS_STRIDED says that the matrix may lie either way, or neither.
template <bool IS_A, int ROWS, int WARPS, bool ALONG_K, int VECTOR, bool IS_STRIDED>
struct Panel {
  static constexpr int BYTES = ROWS * 128, SLABS = ROWS / 16 / WARPS, TURNS = ROWS * TILE_K / VECTOR / THREADS;
  static_assert(ROWS % (16 * WARPS) == 0 && THREADS % ROWS == 0 && TURNS * THREADS * VECTOR == ROWS * TILE_K);
  static_assert(ALONG_K || (ROWS % TILE_K == 0 && sizeof(In) > 1));
  using Slab = Mma::Register[2 * Mma::DEPTH];

  const In* next;  // this thread's first element of the next stage
  i64 row_stride, k_stride;
  int rows;  // that exist, from the tile's first on

  DEVICE Panel(const In* corner, i64 row_stride_, i64 k_stride_, int rows_)
      : row_stride(IS_STRIDED || ALONG_K ? row_stride_ : 1),
        k_stride(IS_STRIDED || !ALONG_K ? k_stride_ : 1),
        rows(rows_) {
    const Spot own = spot_of(threadIdx.x, copies_along_k());
    next = corner + own.row * row_stride + own.k * k_stride;
  }

  static DEVICE u32 place_of(Spot spot) {
    const u32 line = ALONG_K ? spot.row : spot.row / TILE_K * TILE_K + spot.k;
    return line * 128 + ((ALONG_K ? spot.k : spot.row % TILE_K) * sizeof(In) ^ swizzle_of(line));
  }

  // Neighbouring threads copy neighbours in memory.
  DEVICE bool copies_along_k() const { return IS_STRIDED ? abs(k_stride) <= abs(row_stride) : ALONG_K; }
  static DEVICE Spot spot_of(u32 vector, bool along_k) {
    const u32 element = vector * VECTOR;
    return along_k ? Spot{element / TILE_K, element % TILE_K} : Spot{element % ROWS, element / ROWS};
  }

  // cp.async takes no fewer than four bytes, so smaller elements pass through registers, a few at a time.
  DEVICE void copy(u32 panel, int terms, bool along_k) const {
    constexpr int SIZE = VECTOR * sizeof(In), AT_ONCE = SIZE < 4 && TURNS > 16 ? 16 : TURNS;
    const Spot own = spot_of(threadIdx.x, along_k), apart = spot_of(THREADS, along_k);
    const i64 stride = apart.row * row_stride + apart.k * k_stride;
    const In* source = next;
    const int own_rows = rows - own.row, own_terms = terms - own.k;
#pragma unroll 1
    for (int first = 0; first < TURNS; first += AT_ONCE) {
      In held[AT_ONCE];
#pragma unroll
      for (int turn = 0; turn < AT_ONCE; ++turn, source += stride) {
        const Spot spot = spot_of((first + turn) * THREADS, along_k);
        const bool exists = int(spot.row) < own_rows && int(spot.k) < own_terms;
        if constexpr (SIZE >= 4) {
          copy_async_if<SIZE>(exists, panel + joined(place_of(own), place_of(spot)), source);
        } else {
          held[turn] = exists ? *source : In();
        }
      }
#pragma unroll
      for (int turn = 0; SIZE < 4 && turn < AT_ONCE; ++turn)
        shared_at<In>(panel + joined(place_of(own), place_of(spot_of((first + turn) * THREADS, along_k)))) = held[turn];
    }
  }

  // Starts to copy the next stage, of which `terms` exist. All that does not exist becomes zero.
  DEVICE void fill(u32 panel, int terms) {
    if (copies_along_k()) {
      copy(panel, terms, true);
    } else {
      copy(panel, terms, false);
    }
    next += TILE_K * k_stride;
  }

  // The order of a slab's registers, as the instruction takes them.
  static DEVICE Spot cell(u32 index) {
    return IS_A ? Spot{index % 2 * 8, index / 2 * Mma::CELL_K}
                : Spot{index / Mma::DEPTH * 8, index % Mma::DEPTH * Mma::CELL_K};
  }

  // The WARPS along this side of the tile take slabs in turn, so that they share a tile at an edge evenly.
  template <int COUNT>
  static DEVICE void read(Slab (&slabs)[COUNT], u32 panel, u32 warp, int step) {
    Spot own{u32(lane()) / 4, u32(lane()) % 4};
    if constexpr (sizeof(In) <= 2) own = cell(lane() / 8), (ALONG_K ? own.row : own.k) += lane() % 8;
    const u32 place = place_of({own.row + 16 * warp, own.k});
#pragma unroll
    for (u32 slab = 0; slab < COUNT; ++slab) {
      const u32 first = place_of({slab * 16 * WARPS, u32(step * STEP_K)});
      read_slab(slabs[slab], [&](u32 index) { return panel + joined(place, joined(first, place_of(cell(index)))); });
    }
  }
  template <class Address>
  static DEVICE void read_slab(u32* slab, Address&& of_cell) {
    ALONG_K ? load_matrices(of_cell(0), slab) : load_matrices_transposed(of_cell(0), slab);
  }
  template <class Address>
  static DEVICE void read_slab(double* slab, Address&& of_cell) {
#pragma unroll
    for (int index = 0; index < 2 * Mma::DEPTH; ++index) slab[index] = widen(shared_at<In>(of_cell(index)));
  }
};
