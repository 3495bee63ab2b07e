// Tiles by mma.sync, for what wgmma or TMA cannot take: float64, lists of small, wide or unaligned problems, and thin
// products of unaligned 16-bit factors.
//
// Every thread both copies and multiplies, and a block has one tile at a time. So the GPU deals the tiles out as blocks
// end, and other blocks on the multiprocessor hide the start and the end of each.
//
// The ring has one barrier for each stage, before its last step. By then the next stage has landed, and this one has
// been read into registers, so its place is filled again. The sums leave through the ring's memory, in whole rows.
//
// Constants: TILE_M, TILE_N; WARPS_M, WARPS_N and THREADS; STAGES; BLOCKS, which share a multiprocessor; the ALONG_K,
// VECTOR and IS_STRIDED of each Panel, after A_ or B_; OUT_VECTOR, the results that are stored at once; TRIANGLE,
// whether the tiles of a symmetric result's lower triangle also give the upper; LOOPS, whether a block takes several;
// SHIFTED, whether the panels are ShiftedPanels, of which one with a VECTOR above 1 is aligned.
#include "mma_shifted.cuh"
#include "tables.cuh"

static_assert(FORM != INDEXED && !GATED && !SCALED_BLOCKS);

using PanelA = Either<SHIFTED, ShiftedPanel<true, TILE_M, WARPS_M, A_ALONG_K, (A_VECTOR > 1)>,
                      Panel<true, TILE_M, WARPS_M, A_ALONG_K, A_VECTOR, A_IS_STRIDED>>;
using PanelB = Either<SHIFTED, ShiftedPanel<false, TILE_N, WARPS_N, B_ALONG_K, (B_VECTOR > 1)>,
                      Panel<false, TILE_N, WARPS_N, B_ALONG_K, B_VECTOR, B_IS_STRIDED>>;
using Sums = Mma::Sum[PanelA::SLABS][PanelB::SLABS][2][4];
constexpr int STAGE_BYTES = PanelA::BYTES + PanelB::BYTES, STEPS = TILE_K / STEP_K;
static_assert(!TRIANGLE || TILE_M == TILE_N);

struct Warp {
  u32 m, n;
};

// A warp's operands for one step.
template <int SLABS_M, int SLABS_N>
struct Fragments {
  PanelA::Slab a[SLABS_M];
  PanelB::Slab b[SLABS_N];

  DEVICE void read(const PanelA& of_a, const PanelB& of_b, u32 stage, Warp warp, int step) {
    of_a.read(a, stage, warp.m, step);
    of_b.read(b, stage + PanelA::BYTES, warp.n, step);
  }

  DEVICE void multiply(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < SLABS_M; ++i)
#pragma unroll
      for (int j = 0; j < 2 * SLABS_N; ++j) Mma::multiply(sums[i][j / 2][j % 2], a[i], b[j / 2] + j % 2 * Mma::DEPTH);
  }
};

struct Mainloop {
  PanelA a;
  PanelB b;
  u32 ring;
  Warp warp;

  DEVICE void fill(u32 stage, int terms) { a.fill(stage, terms), b.fill(stage + PanelA::BYTES, terms); }

  template <class Visit>
  DEVICE void if_shifted(Visit&& visit) const {
    if constexpr (SHIFTED) visit(a, 0), visit(b, PanelA::BYTES);
  }

  DEVICE void start(int terms) {
    if_shifted([&](const auto& panel, u32 offset) { panel.start(ring + offset, terms); });
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) {
      if (terms > stage * TILE_K) fill(ring + stage * STAGE_BYTES, terms - stage * TILE_K);
      commit_copies();
    }
    wait_for_copies_but<STAGES - 1>();
    __syncthreads();
  }

  // Many tiles of a grouped product lie at an edge. Where the tensor cores set the pace, each size has its own loop.
  template <int SLABS_M = PanelA::SLABS, int SLABS_N = PanelB::SLABS>
  DEVICE void run(Sums& sums, int terms) {
    constexpr bool SHRINKS = Tiles::HAS_TABLES && sizeof(In) > 2;
    if constexpr (SHRINKS && SLABS_M > 1 && SLABS_N == PanelB::SLABS)
      if (a.rows <= (SLABS_M - 1) * 16 * WARPS_M) return run<SLABS_M - 1, SLABS_N>(sums, terms);
    if constexpr (SHRINKS && SLABS_N > 1)
      if (b.rows <= (SLABS_N - 1) * 16 * WARPS_N) return run<SLABS_M, SLABS_N - 1>(sums, terms);
    if constexpr (SHIFTED && SLABS_M == 8)  // a plan does not know whether a side is 96 or 128
      if (a.rows <= 96) return run<6, SLABS_N>(sums, terms);
    if constexpr (SHIFTED && SLABS_N == 8)
      if (b.rows <= 96) return run<SLABS_M, 6>(sums, terms);
    Fragments<SLABS_M, SLABS_N> fragments[2];
    fragments[0].read(a, b, ring, warp, 0);
#pragma unroll 1
    for (u32 stage = ring, next; terms > 0; terms -= TILE_K, stage = next) {
      next = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
      if_shifted([&](const auto& panel, u32 offset) { panel.carry(stage + offset, next + offset); });
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        if (step == STEPS - 1) wait_for_copies_but<STAGES - 2>(), __syncthreads();
        fragments[(step + 1) % 2].read(a, b, step == STEPS - 1 ? next : stage, warp, (step + 1) % STEPS);
        fragments[step % 2].multiply(sums);
      }
      // Without a branch, the copies go between the products. Those past the end only write zeros.
      if (!(Tiles::HAS_TABLES || SHIFTED) || terms > STAGES * TILE_K) fill(stage, terms - STAGES * TILE_K);
      commit_copies();
    }
    wait_for_copies();
  }
};

// The sums of a tile in shared memory.
struct Staged {
  u32 address;

  template <int COUNT>
  DEVICE Pack<Accumulator, COUNT>& at(u32 i, u32 j) const {
    return shared_at<Pack<Accumulator, COUNT>>(address + i * (TILE_N * sizeof(Accumulator)) +
                                               (j * u32(sizeof(Accumulator)) ^ swizzle_of(i)));
  }

  DEVICE void write(const Sums& sums, Warp warp) const {
#pragma unroll
    for (int i = 0; i < 2 * PanelA::SLABS; ++i)
#pragma unroll
      for (int j = 0; j < 2 * PanelB::SLABS; ++j) {
        const Mma::Sum* pair = sums[i / 2][j / 2][j % 2] + i % 2 * 2;
        at<2>((i / 2 * WARPS_M + warp.m) * 16 + i % 2 * 8 + lane() / 4,
              (j / 2 * WARPS_N + warp.n) * 16 + j % 2 * 8 + lane() % 4 * 2) = {Accumulator(pair[0]),
                                                                               Accumulator(pair[1])};
      }
  }

  // A thread keeps to its columns. It finishes a few rows before it stores any, so that their loads of c overlap.
  template <bool MIRRORED>
  DEVICE void store(const Result& result, const Task& task) const {
    constexpr int VECTOR = MIRRORED ? 1 : OUT_VECTOR, ACROSS = TILE_N / VECTOR, DOWN = THREADS / ACROSS;
    constexpr int AT_ONCE = ACTIVATION == NONE && TILE_M >= 4 * DOWN ? 4 : 2;
    static_assert(THREADS % ACROSS == 0 && TILE_M % (AT_ONCE * DOWN) == 0);
    const int top = MIRRORED ? task.tile.n : task.tile.m, left = MIRRORED ? task.tile.m : task.tile.n;
    const u32 rows = min(task.end_row - top, TILE_M), j = threadIdx.x % ACROSS * VECTOR;
    const bool is_empty = Tiles::CUTS_SUM && task.k_begin == task.k_end;
    if (left + j >= result.sizes.n) return;
    Out* target = result.out.at(task.tile.batch, top + threadIdx.x / ACROSS, left + j);
#pragma unroll 1
    for (u32 first = threadIdx.x / ACROSS; first < rows; first += AT_ONCE * DOWN) {
      Pack<Out, VECTOR> values[AT_ONCE];
#pragma unroll
      for (int turn = 0; turn < AT_ONCE; ++turn) {
        const u32 i = first + turn * DOWN;
        const auto sums = MIRRORED ? at<VECTOR>(j, i) : at<VECTOR>(i, j);
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) {
          const Position<u32> position{task.tile.batch, top + min(i, rows - 1), left + j + e};
          values[turn].at[e] = narrow<Out>(is_empty ? 0 : result.finish({sums.at[e]}, position).value);
        }
      }
#pragma unroll
      for (int turn = 0; turn < AT_ONCE; ++turn, target += DOWN * result.out.row)
        if (first + turn * DOWN < rows) *reinterpret_cast<Pack<Out, VECTOR>*>(target) = values[turn];
    }
  }
};

template <class Scheduler>
DEVICE Task task_of(const Scheduler& tiles, const Sizes& sizes, u32 index) {
  if constexpr (Scheduler::HAS_TABLES) {
    return tiles.template task<TILE_M, 1>(sizes, TILE_N, index);
  } else {
    const u32 tiles_m = count_of(sizes.m, TILE_M), tiles_n = count_of(sizes.n, TILE_N);
    const u32 each = TRIANGLE ? tiles_m * (tiles_m + 1) / 2 : tiles_m * tiles_n;
    Task task{{sizes.batch(index / each)}, 0, int(sizes.m), 0, int(sizes.k)};
    if (TRIANGLE) {
      place_in_triangle<TILE_M>(task.tile, index % each, tiles_m);
    } else {
      place_in_bands<TILE_M>(task.tile, TILE_N, index % each, tiles_m, tiles_n);
    }
    return task;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    mma_tile(const Matrix<const In> a, const Matrix<const In> b, const __grid_constant__ Result result,
             const Tiles tables) {
  extern __shared__ __align__(128) char memory[];
  const u32 ring = shared_address(memory), number = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  const Warp warp{number % WARPS_M, number / WARPS_M % WARPS_N};
  if (Tiles::HAS_ENTRIES) tables.prefetch_up_to(tables.owners + tables.tiles);
  wait_for_predecessor();
  for (u32 index = blockIdx.x; index < tables.count(result.sizes, TILE_N); index += gridDim.x) {
    const Task task = task_of(tables, result.sizes, index);
    const Entry& entry = tables.entries[task.entry];
    const auto x = Tiles::HAS_ENTRIES ? entry.matrix<const In>(Entry::A) : a;
    const auto y = Tiles::HAS_ENTRIES ? entry.matrix<const In>(Entry::B) : b;
    const auto [batch, row, column] = task.tile;
    const int end_column = Tiles::HAS_ENTRIES ? entry.sizes().n : result.sizes.n;
    Sums sums = {};
    Mainloop mainloop{{x.at(batch, row, task.k_begin), x.row, x.column, task.end_row - row},
                      {y.at(batch, task.k_begin, column), y.column, y.row, end_column - column},
                      ring,
                      warp};
    mainloop.start(task.k_end - task.k_begin);
    mainloop.run(sums, task.k_end - task.k_begin);
    admit_successor();  // any earlier, and its first blocks would crowd onto the first multiprocessors to be free
    const Staged staged{ring};
    __syncthreads();
    staged.write(sums, warp);
    TaskResult own = tables.result_of(result, task);
    __syncthreads();
    staged.store<false>(own, task);
    if (TRIANGLE && row != column) staged.store<TRIANGLE>(own, task);
    if (!LOOPS) return;
    __syncthreads();
  }
}
