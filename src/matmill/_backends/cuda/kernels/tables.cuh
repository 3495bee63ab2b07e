// The tile schedulers of grouped products. An earlier step leaves tables in the workspace, so that a block finds the
// work of any tile in a load or two, after wait_for_predecessor().
//
//   FORM          tables, and who writes them                              tiles are in the order of
//   RAGGED_ROWS   a Strip for each row of tiles: ragged_prepare.cu         the groups
//   RAGGED_SUM    a Strip for each group: ragged_prepare.cu                the groups
//   LIST          an entry for each problem, and the number of each        the entries, longest K first
//                 tile's entry: list_upload.cu
//
// Groups need no padding. A tile may load rows of a neighbouring group, but drops their results. tile_cut.cuh zeroes a
// neighbour's terms of a ragged sum.
//
// Constants: ENTRY_WORDS; FOR_EACH_IN_ENTRY, which lists the epilogue's operands that an entry has.
#pragma once
#include "epilogue.cuh"

struct Tile {
  Batch batch;
  int m, n;
};

// One tile's work. It writes only rows from `first_row` to `end_row`, and sums from `k_begin` to `k_end`.
struct Task {
  Tile tile;
  int first_row, end_row, k_begin, k_end;
  u32 entry;
};

// An entry is described in native/runtime/list.h.
struct Entry {
  static constexpr int A = 4, B = A + 3;
  i64 words[ENTRY_WORDS];

  DEVICE u32 first_tile() const { return words[0]; }
  DEVICE Sizes sizes() const { return {1, 1, words[1], words[2], words[3]}; }
  template <class T>
  DEVICE Matrix<T> matrix(int at, bool transposed = false) const {
    return {reinterpret_cast<T*>(words[at]), 0, 0, words[at + (transposed ? 2 : 1)], words[at + (transposed ? 1 : 2)]};
  }
  template <class T>
  DEVICE void read(Matrix<T>& x, int at, bool transposed) const {
    x = matrix<T>(at, transposed);
  }
  DEVICE void read(Scale& x, int at, bool transposed) const { read(x.values, at, transposed); }
};

// Rows are walked a band at a time, so that the operands of one wave stay in the L2 cache.
template <int HEIGHT>
DEVICE void place_in_bands(Tile& tile, u32 width, u32 index, u32 tiles_m, u32 tiles_n) {
  constexpr u32 BAND = 16;
  const u32 first = tiles_m > BAND ? index / tiles_n / BAND * BAND : 0, rows = min(BAND, tiles_m - first);
  index -= first * tiles_n;
  tile.m += (first + index % rows) * HEIGHT, tile.n = index / rows * width;
}

// The sizes, addends, scales and `out` of a task: a copy, where they differ from one to another.
template <bool COPY>
struct ResultFor {
  using Type = Result;
};
template <>
struct ResultFor<false> {
  using Type = const Result&;
};
constexpr bool RESULT_VARIES = FORM == RAGGED_ROWS || FORM == LIST;
using TaskResult = ResultFor<RESULT_VARIES>::Type;

struct Tables {
  const Strip* strips;  // the first only holds their count, in `end`
  const Entry* entries;
  const u32* owners;
  u64 tiles;  // unless the rows are ragged

  DEVICE u32 count(const Sizes& sizes, u32 width) const {
    return FORM == RAGGED_ROWS ? strips[0].end * ((u32(sizes.n) + width - 1) / width) : tiles;
  }

  // A group's first tile starts on a multiple of ALIGNMENT rows.
  template <int HEIGHT, int ALIGNMENT>
  DEVICE Task find(const Sizes& common, u32 width, u32 index) const {
    const u32 entry = FORM == LIST ? owners[index] : 0;
    const Sizes sizes = FORM == LIST ? entries[entry].sizes() : common;
    Task task{{}, 0, int(sizes.m), 0, int(sizes.k), entry};
    u32 tiles_m = (u32(sizes.m) + HEIGHT - 1) / HEIGHT;
    const u32 tiles_n = (u32(sizes.n) + width - 1) / width;
    if constexpr (FORM == LIST) {
      index -= entries[entry].first_tile();
    } else if constexpr (FORM == RAGGED_ROWS) {
      const Strip strip = strips[1 + index / tiles_n];
      task.tile = {{0, u32(strip.group)}, strip.begin / ALIGNMENT * ALIGNMENT};
      task.first_row = strip.begin, task.end_row = strip.end;
      tiles_m = u32(strip.end - task.tile.m + HEIGHT - 1) / HEIGHT;
      index -= strip.first * tiles_n;
    } else {
      const u32 group = task.tile.batch.inner = index / (tiles_m * tiles_n);
      task.k_begin = strips[1 + group].begin, task.k_end = strips[1 + group].end;
      index -= group * tiles_m * tiles_n;
    }
    place_in_bands<HEIGHT>(task.tile, width, index, tiles_m, tiles_n);
    return task;
  }

  DEVICE TaskResult result_of(const Result& common, const Task& task) const {
    TaskResult own = common;
    if (RESULT_VARIES) adapt(const_cast<Result&>(own), task);
    return own;
  }

  DEVICE void adapt(Result& own, const Task& task) const {
    own.sizes.m = task.end_row;
    if (FORM != LIST) return;
    const Entry& entry = entries[task.entry];
    own.sizes = entry.sizes();
#define READ(name, at, transposed) entry.read(own.name, at, transposed);
    FOR_EACH_IN_ENTRY(READ)
#undef READ
  }
};
