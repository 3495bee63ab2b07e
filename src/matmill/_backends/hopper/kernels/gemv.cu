// The gemv kernel: at most ROWS rows of `a` against a large `b`, of which each byte is read once.
// A block takes COLUMNS columns of the result (grid x), one slice of K (y) and one matrix of the batch (z). In a gated
// product half of those columns are the gate's, and half the up's.
//
// Constants: ROWS, COLUMNS; K_MAJOR, whether threads lie along K or along N; WIDE, whether `b` (and `a` too, if
// K_MAJOR) is aligned for 16-byte loads, without which any strides do; UNROLL, the loads that are in flight together;
// MOST_THREADS.
#include "split.cuh"

constexpr int VECTOR = WIDE ? 16 / sizeof(In) : 1;
constexpr int ACCUMULATORS = ROWS * COLUMNS, RESULT_COLUMNS = COLUMNS / PARTS;
static_assert(!SCALED_BLOCKS);
// The first blocks fetch 8 MB into L2 while the predecessor drains: 8% faster at 1x4096x4096 in bfloat16 on an H100,
// where twice as much is slower than none.
constexpr int PREFETCHING_BLOCKS = K_MAJOR ? 1024 : 512, PREFETCH_BYTES = (8 << 20) / PREFETCHING_BLOCKS;

// VECTOR neighbouring elements.
template <class T>
struct Vector {
  Pack<u32, 4> words;
  T single;

  static DEVICE Vector streamed(const T* address) {
    if constexpr (WIDE) return {load_streaming(address)};
    return {{}, *address};
  }
  static DEVICE Vector cached(const T* address) {
    if constexpr (WIDE) return {*reinterpret_cast<const Pack<u32, 4>*>(address)};
    return {{}, *address};
  }
  DEVICE Accumulator operator[](int e) const { return WIDE ? unpack<T>(words.at, e) : widen(single); }
};

// Adds up each of COUNT values over the lanes that are LOWEST or more apart, and writes the total of value v to
// place(v). Each exchange halves the values that a lane keeps, so the whole takes about COUNT shuffles.
template <int COUNT, int LOWEST, int DISTANCE = 16, class Place>
DEVICE void sum_over_lanes(const Accumulator (&values)[COUNT], Place&& place, int first = 0) {
  const bool upper = threadIdx.x & DISTANCE;
  if constexpr (DISTANCE < LOWEST) {
#pragma unroll
    for (int v = 0; v < COUNT; ++v) place(first + v) = values[v];
  } else if constexpr (COUNT == 1) {
    Accumulator total = values[0];
#pragma unroll
    for (int distance = DISTANCE; distance >= LOWEST; distance /= 2)
      total += __shfl_xor_sync(WHOLE_WARP, total, distance);
    if (threadIdx.x % (2 * DISTANCE) < LOWEST) place(first) = total;
  } else {
    Accumulator kept[COUNT / 2];
#pragma unroll
    for (int v = 0; v < COUNT / 2; ++v) {
      const Accumulator low = values[v], high = values[v + COUNT / 2];
      kept[v] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, DISTANCE);
    }
    sum_over_lanes<COUNT / 2, LOWEST, DISTANCE / 2>(kept, place, first + (upper ? COUNT / 2 : 0));
  }
}

// Calls multiply<UNROLL>(index) or multiply<1>(index), so as to cover every `stride`-th index from `index` to `end`.
template <int N>
struct Count {
  static constexpr int VALUE = N;
};
template <class Multiply>
DEVICE void unrolled(i64 index, i64 end, int stride, Multiply&& multiply) {
#pragma unroll 1
  for (; index + (UNROLL - 1) * stride < end; index += UNROLL * stride) multiply(index, Count<UNROLL>());
#pragma unroll 1
  for (; UNROLL > 1 && index < end; index += stride) multiply(index, Count<1>());
}

struct Block {
  const In* a[ROWS];  // rows past the last repeat it
  const InB* b;       // at the block's first column
  i64 a_step, b_step, b_column, to_up, k;
  Slice<i64> slice;  // of vectors if K_MAJOR, and otherwise of elements
  int columns;       // of the result
  bool prefetches;

  // In elements, to column j of the block.
  DEVICE i64 offset_of(u32 j, i64 stride) const {
    if (!GATED) return j * stride;
    return j / RESULT_COLUMNS * to_up + j % RESULT_COLUMNS * stride;
  }
  DEVICE static int result_column(u32 j) { return GATED ? j % RESULT_COLUMNS : j; }

  // Threads lie along K, and each has an accumulator for every row and column of the block.
  template <class Begin, class Place>
  DEVICE bool along_k(Begin&& start, Place&& place) {
    const i64 a_stride = WIDE ? VECTOR : a_step, b_stride = WIDE ? VECTOR : b_step, begin = slice.begin + threadIdx.x;
    if (WIDE && threadIdx.x < COLUMNS && result_column(threadIdx.x) < columns && prefetches && slice.end > slice.begin)
      prefetch_bytes_to_l2(b + offset_of(threadIdx.x, b_column) + slice.begin * VECTOR,
                           16 * min(slice.end - slice.begin, i64(PREFETCH_BYTES / COLUMNS / 16)), EVICT_FIRST);
    const InB* b_columns[COLUMNS];
    const auto locate = [&] {
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j)
        b_columns[j] = b + j / RESULT_COLUMNS * to_up + min(j % RESULT_COLUMNS, columns - 1) * b_column;
    };
    if (!start(locate)) return false;

    Accumulator accumulators[ACCUMULATORS] = {};
    unrolled(begin, slice.end, blockDim.x, [&](i64 index, auto count) {
      constexpr int COUNT = decltype(count)::VALUE;
      Vector<InB> y[COUNT][COLUMNS];
#pragma unroll
      for (int v = 0; v < COUNT * COLUMNS; ++v)
        y[v / COLUMNS][v % COLUMNS] =
            Vector<InB>::streamed(b_columns[v % COLUMNS] + (index + v / COLUMNS * blockDim.x) * b_stride);
#pragma unroll
      for (int v = 0; v < COUNT * ROWS; ++v) {
        const int u = v / ROWS, i = v % ROWS;
        const auto x = Vector<In>::cached(a[i] + (index + u * blockDim.x) * a_stride);
        if constexpr (WIDE && same_type<In, int8>) {
#pragma unroll
          for (int w = 0; w < 4 * COLUMNS; ++w) {
            Accumulator& total = accumulators[i * COLUMNS + w % COLUMNS];
            total = __dp4a(int(x.words.at[w / COLUMNS]), int(y[u][w % COLUMNS].words.at[w / COLUMNS]), int(total));
          }
        } else {
#pragma unroll
          for (int e = 0; e < VECTOR * COLUMNS; ++e)
            accumulators[i * COLUMNS + e % COLUMNS] += x[e / COLUMNS] * y[u][e % COLUMNS][e / COLUMNS];
        }
      }
    });
    if (const i64 tail = k / VECTOR * VECTOR + threadIdx.x; WIDE && tail < k && blockIdx.y == 0) {
#pragma unroll
      for (int s = 0; s < ACCUMULATORS; ++s)
        accumulators[s] += widen(a[s / COLUMNS][tail]) * widen(b_columns[s % COLUMNS][tail]);
    }
    sum_over_lanes<ACCUMULATORS, 1>(accumulators,
                                    [&](int s) -> Accumulator& { return place(s / COLUMNS, s % COLUMNS); });
    return true;
  }

  // LANES threads cover the block's columns, and such teams of threads lie along K.
  template <class Begin, class Place>
  DEVICE bool along_n(Begin&& start, Place&& place) {
    constexpr int LANES = K_MAJOR ? 1 : COLUMNS / VECTOR;
    const int own = threadIdx.x % LANES * VECTOR, column = result_column(own), teams = blockDim.x / LANES;
    const i64 begin = slice.begin + threadIdx.x / LANES;
    const InB* b_first;
    const auto locate = [&] { b_first = b + offset_of(own, WIDE ? 1 : b_column); };
    locate();
    if (prefetches && column < columns && threadIdx.x % (32 / sizeof(In) / (WIDE ? VECTOR : 1)) == 0)
      for (i64 index = begin; index < min(slice.end, slice.begin + PREFETCH_BYTES / (COLUMNS * i64(sizeof(In))));
           index += teams)
        prefetch_to_l2(b_first + index * b_step);
    if (!start(locate)) return false;

    Accumulator accumulators[ROWS * VECTOR] = {};
    if (column + VECTOR <= columns) {
      unrolled(begin, slice.end, teams, [&](i64 index, auto count) {
        constexpr int COUNT = decltype(count)::VALUE;
        Vector<InB> y[COUNT];
#pragma unroll
        for (int u = 0; u < COUNT; ++u) y[u] = Vector<InB>::streamed(b_first + (index + u * teams) * b_step);
#pragma unroll
        for (int v = 0; v < COUNT * ROWS; ++v) {
          const Accumulator x = widen(a[v % ROWS][(index + v / ROWS * teams) * a_step]);
#pragma unroll
          for (int e = 0; e < VECTOR; ++e) accumulators[v % ROWS * VECTOR + e] += x * y[v / ROWS][e];
        }
      });
    } else if (column < columns) {  // the matrix ends inside this thread's vector
#pragma unroll 2
      for (i64 index = begin; index < slice.end; index += teams)
#pragma unroll
        for (int s = 0; s < ROWS * VECTOR; ++s)
          if (column + s % VECTOR < columns)
            accumulators[s] += widen(a[s / VECTOR][index * a_step]) * widen(b_first[index * b_step + s % VECTOR]);
    }
    sum_over_lanes<ROWS * VECTOR, LANES>(accumulators,
                                         [&](int s) -> Accumulator& { return place(s / VECTOR, own + s % VECTOR); });
    return true;
  }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 2)
    gemv(const Matrix<const In> a, const Matrix<const InB> b, const __grid_constant__ Result result,
         const Slicing<i64> slicing, const Partials partials) {
  __shared__ Accumulator warp_totals[MOST_THREADS / 32][ACCUMULATORS];
  const Sizes& sizes = result.sizes;
  const Batch batch = sizes.batch(blockIdx.z);
  const i64 column = i64(blockIdx.x) * RESULT_COLUMNS;
  const Batch likely = result.likely_of_weight(batch);

  Block block{{}, b.at(likely, 0, column), a.column, b.row, b.column, b.outer, sizes.k, slicing.own()};
  block.columns = min(i64(RESULT_COLUMNS), result.columns() - column);
  block.prefetches = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x < PREFETCHING_BLOCKS;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) block.a[i] = a.at(batch, min(i64(i), sizes.m - 1), 0);
  if (B_SCALE == SCALES_SUM && threadIdx.x < PARTS * block.columns)
    prefetch_to_l2(
        result.b_scale.at(Batch{likely.outer + threadIdx.x % PARTS, likely.inner}, column + threadIdx.x / PARTS));
  const auto place = [&](int i, int j) -> Accumulator& { return warp_totals[threadIdx.x / 32][i * COLUMNS + j]; };
  // Waits, and tells whether there is work. locate() finds a thread's addresses in b, as early as they can be known.
  const auto start = [&](auto&& locate) {
    if (FORM != INDEXED) locate();
    wait_for_predecessor();
    admit_successor();
    if (FORM == INDEXED) block.b = b.at(result.of_weight(batch), 0, column), locate();
    return !result.skips(batch);
  };
  if constexpr (K_MAJOR) {
    if (!block.along_k(start, place)) return;
  } else {
    if (!block.along_n(start, place)) return;
  }

  const auto total_of = [&](int s) {
    Accumulator total = warp_totals[0][s];
    for (int warp = 1; warp < blockDim.x / 32; ++warp) total += warp_totals[warp][s];
    return total;
  };
  const int cluster_size = blocks_in_cluster();
  __syncthreads();
  if (cluster_size > 1) {
    for (int s = threadIdx.x; s < ACCUMULATORS; s += blockDim.x) warp_totals[0][s] = total_of(s);
    sync_cluster_or_block(cluster_size);
  }
  const auto total_of_cluster = [&](int s) {
    Accumulator total = cluster_size > 1 ? warp_totals[0][s] : total_of(s);
#pragma unroll 7
    for (int peer = 1; peer < cluster_size; ++peer) {
      Accumulator part;
      load_from_cluster(part, in_block(shared_address(&warp_totals[0][s]), peer));
      total += part;
    }
    return total;
  };
  for (int r = threadIdx.x; r < ROWS * RESULT_COLUMNS && cluster_rank() == 0; r += blockDim.x) {
    const Position<u32> at{batch, r / RESULT_COLUMNS, column + r % RESULT_COLUMNS};
    Accumulator totals[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
      totals[part] = total_of_cluster(r + (r / RESULT_COLUMNS * (PARTS - 1) + part) * RESULT_COLUMNS);
    if (at.row >= sizes.m || at.column >= result.columns()) continue;
    if constexpr (GATED) {
      result.store(result.finish(totals, at), at);
    } else {
      Destination(result, partials, batch, at.row, at.column, 0)
          .store<1>({totals[0]}, {true}, {result.scale_of_row(batch, at.row)},
                    {result.scale_of_column(batch, at.column)});
    }
  }
  if (cluster_size > 1) outlive_cluster();
}
