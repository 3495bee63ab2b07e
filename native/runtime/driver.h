// The few calls that we make to the CUDA driver. It is opened at first use, so the build needs no toolkit and the
// library loads without a GPU. Every function throws RuntimeError on failure.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "runtime/array.h"

namespace matmill::driver {

using Function = struct Kernel*;
using Stream = void*;

struct alignas(64) TensorMap {
  std::uint64_t opaque[16];
};

struct Properties {
  std::string name;
  int capability;  // 90 for Hopper
  int multiprocessors;
  int shared_bytes;  // the most that one block may have
  int l2_bytes;
  double bandwidth;  // of its memory, in bytes a second, by the clock and the width of the bus
};

// Neither makes a context.
int gpu_count();
Properties properties(Device device);

// Describes a tensor of four dimensions that is copied in two-dimensional boxes, swizzled as wide as they are.
// Loads beyond its sizes give zeros, and stores there are dropped.
void encode_tensor_map(TensorMap& map, i64 element_bytes, i64 address, const i64 sizes[4], const i64 byte_strides[3],
                       const i64 box[2]);

// False if the stream is certainly not being captured into a graph. For the null stream it needs no driver.
bool may_be_capturing(Stream stream);

// A kernel is never unloaded, as captured graphs hold it.
Function load(Device device, std::string_view cubin, const std::string& name);

// Keeps the thread's context if that is on the device, since the null stream is a different one in each context, and a
// green context has its own multiprocessors. Otherwise the device's primary context is current while the scope lives.
class DeviceScope {
 public:
  explicit DeviceScope(Device device, bool only_primary = false);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  // From Hopper on, a `dependent` kernel may start before its predecessor on the stream has finished, and must wait for
  // it before it touches memory.
  void launch(Function function, std::array<unsigned, 3> grid, std::array<unsigned, 2> cluster, unsigned threads,
              unsigned shared_bytes, bool dependent, Stream stream, void** parameters) const;

 private:
  struct Gpu& gpu_;
  bool is_primary_ = true, pushed_ = false;
};

}  // namespace matmill::driver
