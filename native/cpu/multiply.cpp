// A portable kernel. Each task owns one block of the result: it packs panels of both operands, converting them to the
// type of the sums, multiplies them a register tile at a time, and finishes the block once all of K is in.
#include "cpu/multiply.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "cpu/epilogue.h"

namespace matmill::cpu {
namespace {

constexpr int BLOCK_M = 128, BLOCK_N = 192, BLOCK_K = 256;
constexpr double WORK_PER_THREAD = 1 << 17;  // multiply-adds; less does not pay for waking a thread

// OpenMP's threads do not survive fork(), and a child that waited for them would hang.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

template <class Sum>
struct Kernel {
  typedef Sum Vector __attribute__((vector_size(16), aligned(alignof(Sum)), may_alias));
  static constexpr int LANES = sizeof(Vector) / sizeof(Sum), VECTORS = 3;
  static constexpr int TILE_M = 4, TILE_N = VECTORS * LANES;  // 12 of the 16 vector registers of any x86-64

  struct Buffers {
    Sum a[BLOCK_M * BLOCK_K], b[BLOCK_N * BLOCK_K], sums[BLOCK_M][BLOCK_N];
  };

  // Writes `lines` lines of `depth` elements as panels of WIDTH lines, interleaved along K, and padded with zeros.
  template <int WIDTH>
  static void pack(DType dtype, char* first, i64 line_stride, i64 k_stride, int lines, int depth, Sum* panels) {
    with_elements(dtype, first, [&](const auto* data) {
      for (int line = 0; line < lines; line += WIDTH)
        for (int k = 0; k < depth; ++k)
          for (int i = line; i < line + WIDTH; ++i)
            *panels++ = i < lines ? Sum(data[i * line_stride + k * k_stride]) : 0;
    });
  }

  static void multiply_tile(const Sum* a, const Sum* b, int depth, Sum* sums) {
    Vector tile[TILE_M][VECTORS] = {};
    for (int k = 0; k < depth; ++k, a += TILE_M, b += TILE_N)
      for (int i = 0; i < TILE_M; ++i)
        for (int j = 0; j < VECTORS; ++j) tile[i][j] += a[i] * reinterpret_cast<const Vector*>(b)[j];
    for (int i = 0; i < TILE_M; ++i)
      for (int j = 0; j < VECTORS; ++j) reinterpret_cast<Vector*>(sums + i * BLOCK_N)[j] += tile[i][j];
  }

  static void multiply_block(const Problem& problem, const std::array<Matrix, OPERANDS>& matrices, i64 row, i64 column,
                             Buffers& buffers) {
    const Matrix &a = matrices[A], &b = matrices[B];
    const int rows = std::min<i64>(BLOCK_M, problem.m - row), columns = std::min<i64>(BLOCK_N, problem.n - column);
    for (int i = 0; i < round_up(rows, TILE_M); ++i) std::fill_n(buffers.sums[i], round_up(columns, TILE_N), 0);
    for (i64 k = 0; k < problem.k; k += BLOCK_K) {
      const int depth = std::min<i64>(BLOCK_K, problem.k - k);
      pack<TILE_M>(a.dtype, address(a, row, k), a.row, a.column, rows, depth, buffers.a);
      pack<TILE_N>(b.dtype, address(b, k, column), b.column, b.row, columns, depth, buffers.b);
      for (int j = 0; j < columns; j += TILE_N)
        for (int i = 0; i < rows; i += TILE_M)
          multiply_tile(buffers.a + i * depth, buffers.b + j * depth, depth, &buffers.sums[i][j]);
    }
    const DType real = epilogue_dtype(a.dtype, matrices[OUT].dtype);
    const auto finish = real == DType::float64   ? finish_row<double, BLOCK_N, Sum>
                        : real == DType::float32 ? finish_row<float, BLOCK_N, Sum>
                                                 : finish_row<std::uint32_t, BLOCK_N, Sum>;
    for (int i = 0; i < rows; ++i) finish(problem, matrices, row + i, column, columns, buffers.sums[i]);
  }

  static void run(const Problem& problem, const std::array<Matrix, OPERANDS>& matrices, int threads) {
    const i64 blocks_m = ceil_div(problem.m, BLOCK_M), blocks_n = ceil_div(problem.n, BLOCK_N);
    const i64 batches = problem.batch[0] * problem.batch[1], tasks = batches * blocks_m * blocks_n;
    const double work = double(batches) * problem.m * problem.n * (problem.k + 1);
    threads = forked ? 1 : std::max(1.0, std::min({double(threads), double(tasks), work / WORK_PER_THREAD}));
    const std::unique_ptr<Buffers[]> buffers(new Buffers[threads]);  // here, as a parallel region must not throw
    std::atomic<i64> next_task = 0;
    const auto work_off = [&](Buffers& own) {
      for (i64 task; (task = next_task++) < tasks;) {
        const i64 batch = task / (blocks_m * blocks_n);
        std::array<Matrix, OPERANDS> moved = matrices;
        for (Matrix& x : moved)
          x.data += (batch / problem.batch[1] * x.batch[0] + batch % problem.batch[1] * x.batch[1]) * bytes_of(x.dtype);
        multiply_block(problem, moved, task % blocks_m * BLOCK_M, task / blocks_m % blocks_n * BLOCK_N, own);
      }
    };
    if (threads == 1) return work_off(buffers[0]);
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; ++thread) work_off(buffers[thread]);
  }
};

}  // namespace

void multiply(const Problem& problem, int threads) {
  const DType sum = sum_dtype(problem.matrices[A].dtype);
  const auto run = sum == DType::float64   ? Kernel<double>::run
                   : sum == DType::float32 ? Kernel<float>::run
                                           : Kernel<std::uint32_t>::run;
  for_each_launch(problem, [&](const std::array<Matrix, OPERANDS>& matrices) { run(problem, matrices, threads); });
}

}  // namespace matmill::cpu
