// Moves an unaligned 16-bit factor of mma_tile.cu through shared memory, with aligned copies alone.
#pragma once

#include "mma_panel.cuh"

// copy_async() for a vector that may reach past the end of a tensor. compute-sanitizer takes cp.async to read all 16
// bytes, however few it is asked for, and would stop the program.
DEVICE void copy_by_elements(u32 target, const char* source, int bytes) {
#pragma unroll 1
  for (int byte = 0; byte < 16; byte += 2)
    shared_at<u16>(target + byte) = byte < bytes ? *reinterpret_cast<const u16*>(source + byte) : 0;
}

// A Panel for a 16-bit factor whose contiguous rows or columns, its lines, may start anywhere. It copies the aligned
// vectors that hold a line, and picks the elements out of them as it reads them into registers.
//
// A line's lead is its bytes before its first aligned address, and is the same for lines that lie eight apart. They are
// the end of one more vector, its head. In shared memory each group of eight lines is followed by their heads. No byte
// after a line's end is read.
template <bool IS_A, int ROWS, int WARPS, bool ALONG_K, bool IS_ALIGNED>
struct ShiftedPanel {
  static constexpr int LINES = ALONG_K ? ROWS : TILE_K, LINE_BYTES = 2 * (ALONG_K ? TILE_K : ROWS);
  static constexpr int VECTORS = LINE_BYTES / 16, GROUP_BYTES = 8 * (LINE_BYTES + (IS_ALIGNED ? 0 : 16));
  static constexpr int BYTES = LINES / 8 * GROUP_BYTES, SLABS = ROWS / 16 / WARPS;
  static constexpr bool CARRIES = ALONG_K && !IS_ALIGNED;  // a head is the last vector of the stage before
  static_assert(sizeof(In) == 2 && VECTORS >= 4 && ROWS % (16 * WARPS) == 0 && THREADS % (8 * VECTORS) == 0);
  static_assert(LINES <= THREADS && LINES * VECTORS % THREADS == 0);
  using Slab = u32[4];

  const char* corner;  // of the next stage
  i64 pitch;           // in bytes
  int rows;            // that exist, from the tile's first on
  int leads[2];        // of the lines that have the two elements of this lane's registers

  DEVICE ShiftedPanel(const In* corner_, i64 row_stride, i64 k_stride, int rows_)
      : corner(reinterpret_cast<const char*>(corner_)),
        pitch(2 * (ALONG_K ? row_stride : k_stride)),
        rows(rows_),
        leads{lead_of(own_line(0)), lead_of(own_line(1))} {}

  DEVICE int lead_of(u32 line) const { return IS_ALIGNED ? 0 : -(u32(u64(corner)) + line * u32(pitch)) % 16; }
  static DEVICE u32 own_line(u32 element) { return ALONG_K ? lane() / 4 : lane() % 4 * 2 + element; }

  // The place of a byte in one of a group's lines, counted from the line's first aligned address.
  static DEVICE u32 in_line(u32 group, u32 line, int byte) {
    return (group + line * LINE_BYTES + byte) ^ (VECTORS < 8 ? line / 2 : line) * 16;
  }
  static DEVICE u32 in_head(u32 group, u32 line, int byte) { return group + 8 * LINE_BYTES + 16 * (line + 1) + byte; }
  static DEVICE u32 group_of(u32 panel, u32 line) { return panel + line / 8 * GROUP_BYTES; }

  // Whether memory goes on for a vector after each line of the stage, either in that line or in later ones.
  DEVICE bool is_inside(int terms) const {
    const bool has_more_terms = terms >= TILE_K + 8, has_more_rows = rows >= ROWS + 8;
    if (ALONG_K) return has_more_terms || (has_more_rows && pitch > 0);
    return has_more_terms && (has_more_rows || pitch > 0);
  }

  // Copies the vector at `byte` of a line, and of every APART-th after it. What does not exist becomes zero.
  template <int APART>
  DEVICE void copy(u32 target, u32 line, int byte, int terms) const {
    const int first = lead_of(line) + byte, lines = (ALONG_K ? rows : terms) - line;
    const int bytes = min(max(2 * min(ALONG_K ? terms : rows, LINE_BYTES) - first, 0), 16);
    const char* source = corner + line * pitch + first;
    if (is_inside(terms)) {
#pragma unroll
      for (int turn = 0; turn < LINES; turn += APART, source += APART * pitch)
        if (!ALONG_K || turn < lines) copy_with_line(group_of(target, turn), source, bytes);  // other rows are dropped
    } else {
#pragma unroll 1
      for (int turn = 0; turn < LINES; turn += APART, source += APART * pitch) {
        const int existing = turn < lines ? bytes : 0;
        if (existing % 16 && (turn + 8 >= lines || pitch <= 0)) {
          copy_by_elements(group_of(target, turn), source, existing);
        } else {
          copy_with_line(group_of(target, turn), source, existing);
        }
      }
    }
  }

  DEVICE void copy_heads(u32 panel, int terms) const {
    const u32 line = threadIdx.x;
    if (line < LINES && lead_of(line)) copy<LINES>(in_head(group_of(panel, line), line % 8, -16), line, -16, terms);
  }

  DEVICE void start(u32 panel, int terms) const {
    if (CARRIES) copy_heads(panel, terms);
  }

  DEVICE void fill(u32 panel, int terms) {
    const u32 line = threadIdx.x / VECTORS, byte = threadIdx.x % VECTORS * 16;
    copy<THREADS / VECTORS>(in_line(group_of(panel, line), line % 8, byte), line, byte, terms);
    if (!CARRIES) copy_heads(panel, terms);
    corner += TILE_K * (ALONG_K ? 2 : pitch);
  }

  // `panel` has landed, and no thread reads `next` before the coming barrier.
  static DEVICE void carry(u32 panel, u32 next) {
    const u32 line = threadIdx.x;
    if (CARRIES && line < LINES)
      shared_at<Pack<u32, 4>>(in_head(group_of(next, line), line % 8, -16)) =
          shared_at<Pack<u32, 4>>(in_line(group_of(panel, line), line % 8, LINE_BYTES - 16));
  }

  static DEVICE Spot cell(u32 index) {
    return IS_A ? Spot{index % 2 * 8, index / 2 * 8} : Spot{index / 2 * 8, index % 2 * 8};
  }

  // This lane's two neighbours along K, in the cell at `at` after the warp's first `row`.
  DEVICE u32 pair(u32 panel, u32 row, Spot at) const {
    const u32 group = group_of(panel, ALONG_K ? row : 0), start = 2 * (ALONG_K ? at.k : at.row);
    const auto place = [&](u32 line, int byte) {
      const bool is_in_head = start == 0 && byte < 0;
      const u32 own = is_in_head ? in_head(group, line, byte) : in_line(group, line, byte + start);
      return group_of(own, ALONG_K ? at.row : at.k);
    };
    if constexpr (ALONG_K) {
      const int byte = lane() % 4 * 4 - leads[0];
      const u32 low = shared_at<u32>(place(own_line(0), byte & -4));
      return __funnelshift_r(low, byte & 2 ? shared_at<u32>(place(own_line(0), byte + 2)) : 0, 8 * byte);
    } else {
      const auto element = [&](u32 e) { return shared_at<u16>(place(own_line(e), 2 * (row + lane() / 4) - leads[e])); };
      return __byte_perm(element(0), element(1), 0x5410);
    }
  }

  template <int COUNT>
  DEVICE void read(Slab (&slabs)[COUNT], u32 panel, u32 warp, int step) const {
#pragma unroll
    for (u32 slab = 0; slab < COUNT; ++slab) {
      const u32 row = 16 * slab * WARPS, k = step * STEP_K;
      if constexpr (IS_ALIGNED) {
        const Spot own{cell(lane() / 8).row + 16 * warp, cell(lane() / 8).k};
        const u32 place =
            in_line(group_of(panel, ALONG_K ? own.row : own.k), lane() % 8, 2 * (ALONG_K ? own.k + k : own.row + row));
        ALONG_K ? load_matrices(group_of(place, row), slabs[slab])
                : load_matrices_transposed(group_of(place, k), slabs[slab]);
      } else {
#pragma unroll
        for (u32 index = 0; index < 4; ++index)
          slabs[slab][index] = pair(panel, 16 * warp, {row + cell(index).row, k + cell(index).k});
      }
    }
  }
};
