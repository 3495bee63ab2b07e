#include "runtime/overlap.h"

#include <cstdlib>
#include <map>

#include "runtime/error.h"

namespace matmill {
namespace {

using Outs = std::vector<Written>;

[[noreturn]] void refuse(std::size_t p, std::size_t q) {
  throw ValueError("out[" + std::to_string(std::min(p, q)) + "] and out[" + std::to_string(std::max(p, q)) +
                   "] overlap; each result needs its own memory");
}

// Transposes it if need be, so that the smaller stride runs along its rows, and finds its span.
void orient(Written& x) {
  Matrix& matrix = x.matrix;
  if (x.rows > 1 && (x.columns == 1 ? std::abs(matrix.row) == 1 : std::abs(matrix.row) < std::abs(matrix.column)))
    matrix.transpose(), std::swap(x.rows, x.columns);
  if (x.columns == 1) matrix.column = 1;
  const i64 bytes = bytes_of(matrix.dtype), down = (x.rows - 1) * matrix.row, right = (x.columns - 1) * matrix.column;
  const auto base = reinterpret_cast<std::intptr_t>(matrix.data);
  x.span = {base + (std::min<i64>(down, 0) + std::min<i64>(right, 0)) * bytes,
            base + (std::max<i64>(down, 0) + std::max<i64>(right, 0) + 1) * bytes};
}

// Whether outs whose spans meet are blocks of one matrix. They come in the order of their addresses. Throws if two of
// such blocks overlap.
bool are_blocks(Outs::const_iterator begin, Outs::const_iterator end) {
  const i64 bytes = bytes_of(begin->matrix.dtype);
  const auto tall = std::find_if(begin, end, [](const Written& x) { return x.rows > 1; });
  const i64 pitch = tall != end ? std::abs(tall->matrix.row) : i64(1) << 61;
  struct Block {
    i64 top, bottom, left, right;
    std::size_t index;
  };
  std::vector<Block> blocks;
  for (auto x = begin; x != end; ++x) {
    if (std::abs(x->matrix.column) != 1 || (x->rows > 1 && std::abs(x->matrix.row) != pitch) || x->columns > pitch)
      return false;
    const i64 offset = (x->span.begin - begin->span.begin) / bytes, top = offset / pitch, left = offset % pitch;
    blocks.push_back({top, top + x->rows, left, std::min(left + x->columns, pitch), x->index});
    if (left + x->columns > pitch)
      blocks.push_back({top + 1, top + 1 + x->rows, 0, left + x->columns - pitch, x->index});
  }
  // Sweeps from left to right. The blocks that cross the line are apart, so each new one has only two neighbours there.
  std::sort(blocks.begin(), blocks.end(), [](const Block& p, const Block& q) { return p.left < q.left; });
  std::map<i64, Block> crossing;  // by `bottom`; one that has ended stays until it is in the way
  for (const Block& block : blocks) {
    auto other = crossing.upper_bound(block.top);
    for (; other != crossing.end() && other->second.top < block.bottom; other = crossing.erase(other))
      if (other->second.right > block.left) refuse(other->second.index, block.index);
    crossing.emplace(block.bottom, block);
  }
  return true;
}

}  // namespace

std::vector<std::size_t> in_the_way(Outs outs, const std::vector<Span>& inputs) {
  std::for_each(outs.begin(), outs.end(), orient);
  std::sort(outs.begin(), outs.end(), [](const Written& p, const Written& q) { return p.span.begin < q.span.begin; });

  // Runs of outs whose spans meet. Each is written in place whole, or not at all.
  struct Run {
    Span span;
    Outs::const_iterator begin, end;
    bool safe;
  };
  std::vector<Run> runs;
  runs.reserve(outs.size());
  for (auto x = outs.cbegin(); x != outs.cend(); ++x) {
    if (runs.empty() || runs.back().span.end <= x->span.begin) runs.push_back({x->span, x, x, true});
    if (runs.back().end != runs.back().begin && x[-1].matrix.data == x->matrix.data) refuse(x[-1].index, x->index);
    runs.back().span.end = std::max(runs.back().span.end, x->span.end);
    ++runs.back().end;
  }
  for (Run& run : runs) run.safe = run.end - run.begin == 1 || are_blocks(run.begin, run.end);
  for (const Span& input : inputs) {
    auto run = std::partition_point(runs.begin(), runs.end(), [&](const Run& x) { return x.span.end <= input.begin; });
    for (; run != runs.end() && run->span.begin < input.end; ++run) run->safe = false;
  }

  std::vector<std::size_t> indices;
  for (const Run& run : runs)
    for (auto x = run.begin; !run.safe && x != run.end; ++x) indices.push_back(x->index);
  std::sort(indices.begin(), indices.end());
  return indices;
}

}  // namespace matmill
