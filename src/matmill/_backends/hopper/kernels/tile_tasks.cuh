// The tasks of a persistent block: those from `first` on, `stride` apart. The kernel knows the forms only through
// these.
#pragma once
#include "tile_ring.cuh"

struct Walk {
  const Result& common;
  const Schedule& schedule;
  const Tiles& tiles;
  const TensorMap* maps_of_list;  // two for each entry
  int cluster_size, rank;
  u32 first, stride;

  DEVICE TaskResult result_of(const Task& task) const { return tiles.result_of(common, task); }

  // Of a or b, which is `side` 0 or 1.
  DEVICE Maps maps(const Task& task, const Maps& common, int side) const {
    if (!Tiles::HAS_ENTRIES) return common;
    const TensorMap& own = maps_of_list[2 * task.entry + side];
    own.acquire();
    return {own, own};
  }
};

struct DenseTasks : Walk {
  DEVICE u32 count() const { return schedule.tiles; }
  DEVICE Task operator[](u32 index) const {
    return {schedule.locate(index, cluster_size, rank), 0, int(common.sizes.m), 0, int(common.sizes.k)};
  }
  // The rest is for consumers: a task, its steps, and the columns of it that count.
  DEVICE Task for_warp(u32 index) const { return (*this)[index]; }
  DEVICE int steps(u32, u32) const { return schedule.k_steps; }
  DEVICE int columns(Tile tile) const { return min(schedule.width(), int(common.sizes.n) - tile.n); }
};

// Each shuffle of lane 0 tells the compiler that a value is the same in all lanes, which spares registers.
template <class Scheduler>
struct GroupedTasks : Walk {
  DEVICE u32 count() const { return tiles.count(common.sizes, schedule.width()); }
  DEVICE Task operator[](u32 index) const {  // a box starts on 16 bytes
    return static_cast<const Scheduler&>(tiles).template task<TILE_M, A_K_MAJOR ? 1 : 8>(common.sizes, schedule.width(),
                                                                                         index);
  }
  DEVICE Task for_warp(u32 index) const {
    Task task = (*this)[index];
    if (Tiles::CUTS_ROWS)
      task.tile.m = __shfl_sync(WHOLE_WARP, task.tile.m, 0), task.tile.n = __shfl_sync(WHOLE_WARP, task.tile.n, 0);
    return task;
  }
  DEVICE int steps(u32 index, u32 count) const {
    if (!Tiles::SUMS_DIFFER) return schedule.k_steps;
    return __shfl_sync(WHOLE_WARP, index < count ? Terms(schedule, (*this)[index]).steps : 0, 0);
  }
  DEVICE int columns(Tile) const { return schedule.width(); }
};

using Tasks = Either<Tiles::HAS_TABLES, GroupedTasks<Tiles>, DenseTasks>;
