#include "runtime/array.h"

#include <algorithm>
#include <cstdlib>

namespace matmill {
namespace {

struct Axis {
  i64 stride, last;  // `last` is the largest index
  i64 reach;         // how far the axes of smaller stride can move together
};

// Whether steps along axes[0..top], not all of them zero unless `moved`, can add up to `distance`. In any layout made
// by slicing and permuting, a stride exceeds its reach, so each loop runs once.
bool can_cancel(const Axis* axes, int top, i64 distance, bool moved) {
  if (top < 0) return moved && distance == 0;
  const Axis& axis = axes[top];
  distance = std::abs(distance);
  const i64 gap = distance - axis.reach;
  const i64 first = !moved ? 0 : std::max(-axis.last, gap > 0 ? ceil_div(gap, axis.stride) : gap / axis.stride);
  const i64 last = std::min(axis.last, (distance + axis.reach) / axis.stride);
  for (i64 steps = first; steps <= last; ++steps)
    if (can_cancel(axes, top - 1, distance - steps * axis.stride, moved || steps != 0)) return true;
  return false;
}

}  // namespace

std::string tuple_text(const i64* values, int count) {
  std::string text = "(";
  for (int i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(values[i]);
  return text + (count == 1 ? ",)" : ")");
}

bool Array::empty() const { return std::find(shape, shape + rank, 0) != shape + rank; }

void Array::make_contiguous() {
  std::uint64_t stride = 1;  // unsigned: a shape too large to allocate may wrap
  for (int d = rank - 1; d >= 0; stride *= shape[d--]) strides[d] = stride;
}

std::string Array::shape_text() const { return tuple_text(shape, rank); }

std::string Array::device_text() const { return device == CPU ? "cpu" : "cuda:" + std::to_string(device); }

Span span_of(const Array& x) {
  i64 low = 0, high = 1;
  for (int d = 0; d < x.rank; ++d) (x.strides[d] < 0 ? low : high) += (x.shape[d] - 1) * x.strides[d];
  const auto base = reinterpret_cast<std::intptr_t>(x.data);
  return {base + low * bytes_of(x.dtype), base + high * bytes_of(x.dtype)};
}

bool may_overlap(const Array& x, const Array& y) {
  if (x.empty() || y.empty()) return false;
  const auto [x_begin, x_end] = span_of(x);
  const auto [y_begin, y_end] = span_of(y);
  return x_begin < y_end && y_begin < x_end;
}

bool overlaps_itself(const Array& x) {
  if (x.empty()) return false;
  Axis axes[MAX_RANK];
  int count = 0;
  for (int d = 0; d < x.rank; ++d) {
    if (x.shape[d] == 1) continue;
    if (x.strides[d] == 0) return true;
    axes[count++] = {std::abs(x.strides[d]), x.shape[d] - 1, 0};
  }
  std::sort(axes, axes + count, [](const Axis& p, const Axis& q) { return p.stride < q.stride; });
  for (int i = 1; i < count; ++i) axes[i].reach = axes[i - 1].reach + axes[i - 1].stride * axes[i - 1].last;
  const auto interleaves = [](const Axis& axis) { return axis.stride <= axis.reach; };
  return std::any_of(axes, axes + count, interleaves) && can_cancel(axes, count - 1, 0, false);
}

bool same_view(const Array& x, const Array& y) {
  if (x.data != y.data || x.dtype != y.dtype || x.rank != y.rank) return false;
  for (int d = 0; d < x.rank; ++d)
    if (x.shape[d] != y.shape[d] || (x.shape[d] > 1 && x.strides[d] != y.strides[d])) return false;
  return true;
}

}  // namespace matmill
