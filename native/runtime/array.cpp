#include "runtime/array.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace matmill {
namespace {

struct Axis {
  i64 stride, last;  // `last` is the largest index
  i64 reach;         // how far the axes of smaller stride can move together
};

void sort_and_find_reaches(Axis* axes, int count) {
  std::sort(axes, axes + count, [](const Axis& p, const Axis& q) { return p.stride < q.stride; });
  for (int i = 1; i < count; ++i) axes[i].reach = axes[i - 1].reach + axes[i - 1].stride * axes[i - 1].last;
}

// Whether steps forward along axes[0..top] can add up to `distance`. True once there are no `tries` left.
bool can_reach(const Axis* axes, int top, i64 distance, int& tries) {
  if (top < 0) return distance == 0;
  const Axis& axis = axes[top];
  const i64 first = ceil_div(std::max<i64>(distance - axis.reach, 0), axis.stride);
  for (i64 steps = std::min(axis.last, distance / axis.stride); steps >= first; --steps)
    if (--tries < 0 || can_reach(axes, top - 1, distance - steps * axis.stride, tries)) return true;
  return false;
}

// Whether steps along axes[0..top], not all of them zero unless `moved`, can add up to `distance`. In any layout made
// by slicing and permuting, a stride exceeds its reach, so each loop runs once. True once there are no `tries` left.
bool can_cancel(const Axis* axes, int top, i64 distance, bool moved, int& tries) {
  if (top < 0) return moved && distance == 0;
  const Axis& axis = axes[top];
  distance = std::abs(distance);
  const i64 gap = distance - axis.reach;
  const i64 first = !moved ? 0 : std::max(-axis.last, gap > 0 ? ceil_div(gap, axis.stride) : gap / axis.stride);
  const i64 last = std::min(axis.last, (distance + axis.reach) / axis.stride);
  for (i64 steps = first; steps <= last; ++steps)
    if (--tries < 0 || can_cancel(axes, top - 1, distance - steps * axis.stride, moved || steps != 0, tries))
      return true;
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
  return {base + bytes_of(x.dtype, low), base + ceil_div(high * bits_of(x.dtype), 8)};
}

bool may_overlap(const Array& x, const Array& y) {
  if (x.empty() || y.empty()) return false;
  const auto [x_begin, x_end] = span_of(x);
  const auto [y_begin, y_end] = span_of(y);
  return x_begin < y_end && y_begin < x_end;
}

bool share_memory(const Array& x, const void* x_data, const Array& y, const void* y_data) {
  if (x.empty() || y.empty()) return false;
  const auto moved = [](const Array& z, const void* data) {
    const Span span = span_of(z);
    const std::intptr_t by = reinterpret_cast<std::intptr_t>(data) - reinterpret_cast<std::intptr_t>(z.data);
    return Span{span.begin + by, span.end + by};
  };
  const Span x_span = moved(x, x_data), y_span = moved(y, y_data);
  if (x_span.begin >= y_span.end || y_span.begin >= x_span.end) return false;

  // Steps up from the first byte of x and down from the last of y must meet. An element's bytes are one more axis.
  Axis axes[2 * MAX_RANK + 1] = {{1, bytes_of(x.dtype) + bytes_of(y.dtype) - 2, 0}};
  int count = 1, tries = 256;
  for (const Array* z : {&x, &y}) {
    for (int d = 0; d < z->rank; ++d) {
      if (z->shape[d] == 1 || z->strides[d] == 0) continue;
      const i64 stride = bytes_of(z->dtype, std::abs(z->strides[d]));
      Axis* axis = std::find_if(axes, axes + count, [&](const Axis& each) { return each.stride == stride; });
      count += axis == axes + count;
      *axis = {stride, axis->last + z->shape[d] - 1, 0};
    }
  }
  sort_and_find_reaches(axes, count);
  return can_reach(axes, count - 1, y_span.end - 1 - x_span.begin, tries);
}

bool is_too_large(const Array& x) {
  double elements = 1, span = 0;
  for (int d = 0; d < x.rank; ++d) {
    elements *= std::max<i64>(x.shape[d], 1);  // the other sizes are multiplied even beside a 0
    span += std::abs(double(x.strides[d])) * std::max<i64>(x.shape[d] - 1, 0);
  }
  return std::max(elements, span) >= 0x1p56;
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
  sort_and_find_reaches(axes, count);
  int tries = 1 << 24;
  const auto interleaves = [](const Axis& axis) { return axis.stride <= axis.reach; };
  return std::any_of(axes, axes + count, interleaves) && can_cancel(axes, count - 1, 0, false, tries);
}

bool same_view(const Array& x, const Array& y) {
  if (x.data != y.data || x.dtype != y.dtype || x.rank != y.rank) return false;
  for (int d = 0; d < x.rank; ++d)
    if (x.shape[d] != y.shape[d] || (x.shape[d] > 1 && x.strides[d] != y.strides[d])) return false;
  return true;
}

}  // namespace matmill
