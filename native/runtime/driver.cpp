#include "runtime/driver.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/error.h"

namespace matmill::driver {

// A handle that is made at first need. If making it throws, the next caller tries again.
class Lazy {
 public:
  template <class Make>
  void* get(Make make) {
    if (void* const known = handle_.load()) return known;
    const std::lock_guard lock(mutex_);
    return handle_ ? handle_.load() : handle_ = make();
  }

 private:
  std::atomic<void*> handle_ = nullptr;
  std::mutex mutex_;
};

struct Gpu {
  int handle;
  Properties properties;
  Lazy primary_context = {};
  std::vector<Function> kernels = {};
};

// A module belongs to the primary context. Few processes have another, so a kernel is loaded for those at first need.
struct Kernel {
  std::string cubin, name;
  int dynamic_shared_bytes;
  void* in_primary_context;
  Lazy in_any_context = {};
};

namespace {

// Values and layouts of the driver's binary interface.
enum DeviceAttribute {
  MULTIPROCESSORS = 16,
  MEMORY_KHZ = 36,
  BUS_BITS = 37,
  L2_BYTES = 38,
  MAJOR = 75,
  MINOR = 76,
  SHARED_LIMIT = 97
};
enum FunctionAttribute { STATIC_SHARED = 1, MAX_DYNAMIC_SHARED = 8 };
enum LaunchAttributeId { CLUSTER_DIMENSION = 4, DEPENDENT_LAUNCH = 6 };
enum MapOption {
  UINT8 = 0,
  UINT16 = 1,
  UINT32 = 2,
  NO_INTERLEAVE = 0,
  SWIZZLE_32B = 1,
  SWIZZLE_64B = 2,
  SWIZZLE_128B = 3,
  PROMOTE_128B = 2,
  FILL_ZEROS = 0
};
constexpr int CAPTURE_RELAXED = 2;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

void* library() {
  static void* const handle = dlopen("libcuda.so.1", RTLD_NOW);
  if (!handle)
    throw RuntimeError(
        "the NVIDIA driver (libcuda.so.1) was not found; install a driver for CUDA 12 or later, or in a container, "
        "start it with access to the GPU");
  return handle;
}

// A driver function that throws when it fails.
template <class... Parameters>
class Entry {
 public:
  explicit Entry(const char* name) : name_(name), function_(reinterpret_cast<Pointer>(dlsym(library(), name))) {
    if (!function_)
      throw RuntimeError(std::string("the NVIDIA driver lacks ") + name + "; install a driver for CUDA 12 or later");
  }

  int status(Parameters... parameters) const { return function_(parameters...); }

  void operator()(Parameters... parameters) const {
    const int code = status(parameters...);
    if (code == 0) return;
    const char* text = nullptr;
    Entry<int, const char**>("cuGetErrorString").status(code, &text);
    throw RuntimeError(std::string(name_) + " failed with CUDA error " + std::to_string(code) + ": " +
                       (text ? text : "unknown error"));
  }

 private:
  using Pointer = int (*)(Parameters...);
  const char* name_;
  Pointer function_;
};

struct Api {
  Entry<unsigned> init{"cuInit"};
  Entry<int*> device_count{"cuDeviceGetCount"};
  Entry<int*, int> device{"cuDeviceGet"};
  Entry<char*, int, int> device_name{"cuDeviceGetName"};
  Entry<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Entry<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Entry<void**> current_context{"cuCtxGetCurrent"};
  Entry<void*> push_context{"cuCtxPushCurrent_v2"};
  Entry<void**> pop_context{"cuCtxPopCurrent_v2"};
  Entry<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Entry<void**, const void*> load_module{"cuModuleLoadData"};
  Entry<void**, void*, const char*> module_function{"cuModuleGetFunction"};
  Entry<int*, int, void*> function_attribute{"cuFuncGetAttribute"};
  Entry<void*, int, int> set_function_attribute{"cuFuncSetAttribute"};
  Entry<const LaunchConfig*, void*, void**, void**> launch{"cuLaunchKernelEx"};
  Entry<TensorMap*, int, unsigned, i64, const i64*, const i64*, const unsigned*, const unsigned*, int, int, int, int>
      encode_tiled{"cuTensorMapEncodeTiled"};

  Api() { init(0); }
};

const Api& api() {
  static const Api instance;
  return instance;
}

Gpu* open_gpu(Device index) {
  int device;
  api().device(&device, index);
  const auto attribute = [&](DeviceAttribute which) {
    int value;
    api().device_attribute(&value, which, device);
    return value;
  };
  char name[256];
  api().device_name(name, sizeof name, device);
  return new Gpu{device,
                 {name, 10 * attribute(MAJOR) + attribute(MINOR), attribute(MULTIPROCESSORS), attribute(SHARED_LIMIT),
                  attribute(L2_BYTES), 2e3 * attribute(MEMORY_KHZ) * attribute(BUS_BITS) / 8}};
}

std::mutex gpus_mutex;

// GPUs and their kernels are never destroyed, as another thread may still launch while the process exits.
Gpu& gpu(Device index) {
  static auto& opened = *new std::map<Device, Gpu*>;
  const std::lock_guard lock(gpus_mutex);
  Gpu*& found = opened[index];
  return *(found ? found : found = open_gpu(index));
}

// Loading a module is no part of a graph, so it must not invalidate a capture that is under way.
struct RelaxedCapture {
  int mode = CAPTURE_RELAXED;
  RelaxedCapture() { api().exchange_capture_mode(&mode); }
  ~RelaxedCapture() { api().exchange_capture_mode.status(&mode); }
};

int device_of_current_context() {
  static const Entry<int*> context_device{"cuCtxGetDevice"};
  int device;
  context_device(&device);
  return device;
}

// A binary names its compiler. A driver runs those of its own major version of CUDA, and of earlier ones.
void require_driver_for(std::string_view cubin) {
  constexpr std::string_view RELEASE = "Cuda compilation tools, release ";
  const std::size_t at = cubin.find(RELEASE);
  if (at == cubin.npos) return;
  const int needed = std::atoi(std::string(cubin.substr(at + RELEASE.size(), 3)).c_str());
  int version;
  Entry<int*>("cuDriverGetVersion")(&version);
  if (version / 1000 >= needed) return;
  const std::string cuda = "CUDA " + std::to_string(needed), branch = needed == 13 ? " (R580 or later)" : "";
  throw RuntimeError("a kernel was compiled by " + cuda + ", but the NVIDIA driver is for CUDA " +
                     std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10) +
                     "; install a driver for " + cuda + branch +
                     ", or compile with an NVRTC and a Triton as old as it");
}

void* in_any_context(Kernel& kernel, const Gpu& gpu) {
  return kernel.in_any_context.get([&] {
    const RelaxedCapture relaxed;
    void *binary, *found;
    Entry<void**, const void*, void*, void*, unsigned, void*, void*, unsigned>("cuLibraryLoadData")(
        &binary, kernel.cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    Entry<void**, void*, const char*>("cuLibraryGetKernel")(&found, binary, kernel.name.c_str());
    Entry<int, int, void*, int>("cuKernelSetAttribute")(MAX_DYNAMIC_SHARED, kernel.dynamic_shared_bytes, found,
                                                        gpu.handle);
    return found;
  });
}

}  // namespace

int gpu_count() {
  int count;
  api().device_count(&count);
  return count;
}

Properties properties(Device device) { return gpu(device).properties; }

void encode_tensor_map(TensorMap& map, i64 element_bytes, i64 address, const i64 sizes[4], const i64 byte_strides[3],
                       const i64 box[2]) {
  const unsigned box_sizes[4] = {unsigned(box[0]), unsigned(box[1]), 1, 1}, element_steps[4] = {1, 1, 1, 1};
  const unsigned row_bytes = box_sizes[0] * unsigned(element_bytes);  // a damaged plan may overflow this
  const MapOption swizzle = row_bytes == 32 ? SWIZZLE_32B : row_bytes == 64 ? SWIZZLE_64B : SWIZZLE_128B;
  api().encode_tiled(&map,
                     element_bytes == 1   ? UINT8
                     : element_bytes == 2 ? UINT16
                                          : UINT32,
                     4, address, sizes, byte_strides, box_sizes, element_steps, NO_INTERLEAVE, swizzle, PROMOTE_128B,
                     FILL_ZEROS);
}

bool may_be_capturing(Stream stream) {
  if (!stream) return false;
  static const Entry<Stream, int*> is_capturing{"cuStreamIsCapturing"};
  int capture;
  return is_capturing.status(stream, &capture) != 0 || capture != 0;
}

Function load(Device device, std::string_view cubin, const std::string& name) {
  const DeviceScope scope(device, true);
  const RelaxedCapture relaxed;
  void *module, *function;
  int static_shared;
  try {
    api().load_module(&module, cubin.data());
  } catch (const RuntimeError&) {
    require_driver_for(cubin);
    throw;
  }
  api().module_function(&function, module, name.c_str());
  api().function_attribute(&static_shared, STATIC_SHARED, function);
  Gpu& owner = gpu(device);
  const int dynamic_shared = owner.properties.shared_bytes - static_shared;
  api().set_function_attribute(function, MAX_DYNAMIC_SHARED, dynamic_shared);
  const std::lock_guard lock(gpus_mutex);
  return owner.kernels.emplace_back(new Kernel{std::string(cubin), name, dynamic_shared, function});
}

DeviceScope::DeviceScope(Device device, bool only_primary) : gpu_(gpu(device)) {
  void* const primary = gpu_.primary_context.get([&] {
    void* context;
    api().retain_context(&context, gpu_.handle);
    return context;
  });
  void* current;
  api().current_context(&current);
  if (current == primary) return;
  is_primary_ = pushed_ = only_primary || !current || device_of_current_context() != gpu_.handle;
  if (pushed_) api().push_context(primary);
}

DeviceScope::~DeviceScope() {
  void* popped;
  if (pushed_) api().pop_context.status(&popped);
}

void DeviceScope::launch(Function function, std::array<unsigned, 3> grid, std::array<unsigned, 2> cluster,
                         unsigned threads, unsigned shared_bytes, bool dependent, Stream stream,
                         void** parameters) const {
  LaunchAttribute attributes[2];
  LaunchConfig config{{grid[0], grid[1], grid[2]}, {threads, 1, 1}, shared_bytes, stream, attributes, 0};
  if (dependent && gpu_.properties.capability >= 90) attributes[config.attribute_count++] = {DEPENDENT_LAUNCH, {1}};
  if (cluster[0] * cluster[1] > 1)
    attributes[config.attribute_count++] = {CLUSTER_DIMENSION, {cluster[0], cluster[1], 1}};
  api().launch(&config, is_primary_ ? function->in_primary_context : in_any_context(*function, gpu_), parameters,
               nullptr);
}

}  // namespace matmill::driver
