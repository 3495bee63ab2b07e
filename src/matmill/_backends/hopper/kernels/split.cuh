// Deterministic split-K. The grid's y axis cuts K into slices, and the blocks of a cluster add up theirs through each
// other's shared memory, in the order of their ranks. With more slices than a cluster holds, each cluster writes its
// partial sums to a workspace, laid out as [cluster][batch][m][n], and reduce.cu finishes them. There are no atomics or
// counters, and no block waits for one outside its cluster, which may not be running.
#pragma once
#include "epilogue.cuh"
#include "ptx.cuh"

template <class Index>
struct Slice {
  Index begin, end;
};

// Every slice has `each` steps along K, and the first `longer` have one more.
template <class Index>
struct Slicing {
  Index each, longer;

  DEVICE Slice<Index> own() const {
    const Index slice = blockIdx.y, begin = slice * each + min(slice, longer);
    return {begin, begin + each + (slice < longer ? 1 : 0)};
  }
};

// The workspace, which has no data if there is a single cluster of slices.
struct Partials {
  Matrix<Accumulator> first;
  i64 stride;  // to the partial sums of the next cluster
};

// A position in a matrix. Few warps run the last steps of these kernels, so each instruction there shows in the time:
// addresses are worked out beforehand, and then only moved.
template <class T>
struct Cursor {
  T* first;
  i64 down, right;  // to the thread's second row and second column

  DEVICE Cursor(const Matrix<T>& x, Batch batch, i64 row, i64 column, int row_step)
      : first(x.at(batch, row, column)), down(x.row * row_step), right(x.column) {}
  DEVICE T& operator[](int e) const { return first[e / 2 * down + e % 2 * right]; }
};

// Where one thread's accumulators go: through the epilogue to `out`, or as they are to the workspace. It takes one at a
// time, or four: two neighbours in each of two rows. Gated results do not come this way.
struct Destination {
  const Result& result;
  Cursor<const CElement> c;
  Cursor<const BiasElement> bias;
  Cursor<Out> out;
  Cursor<Accumulator> partials;
  Position<u32> first;
  int row_step;
  bool finishes, pairs;  // `pairs`: two neighbours are one aligned store

  DEVICE Destination(const Result& result, const Partials& workspace, Batch batch, i64 row, i64 column, int row_step)
      : result(result),
        c(result.c, batch, row, column, row_step),
        bias(result.bias, result.of_weight(batch), row, column, row_step),
        out(result.out, batch, row, column, row_step),
        partials(workspace.first, batch, row, column, row_step),
        first{batch, row, column},
        row_step(row_step),
        finishes(!workspace.first.data),
        pairs(out.right == 1 && result.sizes.n % 2 == 0 && (u64(out.first) / sizeof(Out) | out.down) % 2 == 0) {
    partials.first += cluster_index_y() * workspace.stride;
  }

  // Keeps the compiler from putting the constructor's work off.
  DEVICE void pin() {
    asm volatile("" : "+l"(out.first), "+l"(partials.first));
    __builtin_assume(__isGlobal(out.first));
    __builtin_assume(__isGlobal(partials.first));
  }

  // Prefetches are not merged, so along a broadcast axis only the first row or column asks.
  DEVICE void prefetch(int e, bool first_row, bool first_column) const {
    if (HAS_C) prefetch_to_l1(&c[e]);
    if (HAS_BIAS && (bias.down || first_row) && (bias.right || first_column)) prefetch_to_l1(&bias[e]);
  }

  DEVICE void move_right(int columns) {
    c.first += columns * c.right, bias.first += columns * bias.right;
    out.first += columns * out.right, partials.first += columns * partials.right;
    first.column += columns;
  }

  template <int COUNT>
  DEVICE void store(const Accumulator (&accumulators)[COUNT], const bool (&inside)[COUNT], Pack<float, 2> row_scales,
                    Pack<float, 2> column_scales) const {
    if (!finishes) {
#pragma unroll
      for (int e = 0; e < COUNT; ++e)
        if (inside[e]) partials[e] = accumulators[e];
      return;
    }
    Out values[COUNT];
#pragma unroll
    for (int e = 0; e < COUNT; ++e) {
      const Position<u32> at{first.batch, first.row + e / 2 * row_step, first.column + e % 2};
      const Term terms[PARTS] = {{accumulators[e], row_scales.at[e / 2], column_scales.at[e % 2],
                                  HAS_C && inside[e] ? real(c[e]) : 0, HAS_BIAS && inside[e] ? real(bias[e]) : 0}};
      values[e] = narrow<Out>(result.finish(terms, at).value);
    }
    if (COUNT > 1 && pairs) {
#pragma unroll
      for (int e = 1; e < COUNT; e += 2)
        if (inside[e]) reinterpret_cast<Pack<Out, 2>&>(out[e - 1]) = {values[e - 1], values[e]};
    } else {
#pragma unroll
      for (int e = 0; e < COUNT; ++e)
        if (inside[e]) out[e] = values[e];
    }
  }
};
