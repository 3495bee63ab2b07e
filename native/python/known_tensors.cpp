#include "python/known_tensors.h"

#include <dlfcn.h>

#include <cstring>
#include <vector>

namespace nb = nanobind;

namespace matmill::python::known {
namespace {

using Handle = const char* const*;  // an at::Tensor, which points to its TensorImpl

// The first seven are of torch's stable C interface, and return 0 if they succeed.
struct {
  std::int32_t (*data)(Handle, char**);
  std::int32_t (*rank)(Handle, i64*);
  std::int32_t (*shape)(Handle, const i64**);
  std::int32_t (*strides)(Handle, const i64**);
  std::int32_t (*offset)(Handle, i64*);
  std::int32_t (*dtype)(Handle, std::int32_t*);
  std::int32_t (*device)(Handle, std::int32_t*);
  bool (*requires_grad)(const char* implementation);
  void (*bump_version)(Handle);
} torch;

// Places in torch's private structs, in words. A prefetch may guess wrongly, and confirms() checks a State.
constexpr int STORAGE = 2, VERSION = 5;                                                  // in a TensorImpl
constexpr int RANK = -14, SHAPE = -13, STRIDES = -8, OFFSET = -3, TYPE_AND_DEVICE = -1;  // from its keys
constexpr int DATA = 2, OWNER = 3;                                                       // in a StorageImpl

bool is_connected;
std::size_t handle_offset, keys_offset;

struct Kind {
  std::uint64_t keys;
  std::int32_t torch_dtype;
  DType dtype;
  bool is_on_cpu, has_version;
};
std::vector<Kind> kinds;  // a few for each dtype

Handle handle_of(nb::handle x) { return reinterpret_cast<Handle>(reinterpret_cast<char*>(x.ptr()) + handle_offset); }
std::uint64_t keys_of(Handle x) { return *reinterpret_cast<const std::uint64_t*>(*x + keys_offset); }

// A tensor's keys are checked before any call, as torch logs an error when it is asked what a tensor does not have.
const Kind* with_keys(nb::handle x) {
  for (const Kind& kind : kinds)
    if (kind.keys == keys_of(handle_of(x))) return &kind;
  return nullptr;
}

const Kind* kind_of(nb::handle x) {
  const Kind* first = with_keys(x);
  std::int32_t dtype;
  if (!first || torch.dtype(handle_of(x), &dtype)) return nullptr;
  for (const Kind* kind = first; kind != kinds.data() + kinds.size(); ++kind)
    if (kind->torch_dtype == dtype && kind->keys == first->keys) return kind;
  return nullptr;
}

bool read_as(Kind kind, Handle x, Array& array) {
  i64 rank, offset = 0;
  const i64 *shape, *strides;
  array.dtype = kind.dtype, array.device = CPU;
  if (torch.rank(x, &rank) || rank > MAX_RANK || torch.data(x, &array.data) || torch.shape(x, &shape) ||
      torch.strides(x, &strides) || (!kind.is_on_cpu && torch.device(x, &array.device)))
    return false;
  array.rank = int(rank);
  for (int d = 0; d < rank; ++d) array.shape[d] = shape[d], array.strides[d] = strides[d];
  const auto address = reinterpret_cast<std::intptr_t>(array.data);
  return address >= LOW_ADDRESSES || (address && !torch.offset(x, &offset) && address != bytes_of(kind.dtype, offset));
}

}  // namespace

void connect(nb::handle offsets) {
  void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  const auto find = [&](auto& function, const char* name) {
    return (function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name)));
  };
  kinds.clear();
  is_connected = library && !offsets.is_none() && find(torch.data, "aoti_torch_get_data_ptr") &&
                 find(torch.rank, "aoti_torch_get_dim") && find(torch.shape, "aoti_torch_get_sizes") &&
                 find(torch.strides, "aoti_torch_get_strides") && find(torch.offset, "aoti_torch_get_storage_offset") &&
                 find(torch.dtype, "aoti_torch_get_dtype") && find(torch.device, "aoti_torch_get_device_index") &&
                 find(torch.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv") &&
                 find(torch.bump_version, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE");
  if (is_connected) handle_offset = nb::cast<std::size_t>(offsets[0]), keys_offset = nb::cast<std::size_t>(offsets[1]);
}

void learn(nb::handle x, const Array& array) {
  if (!is_connected || !array.data || kind_of(x)) return;
  Kind kind{keys_of(handle_of(x)), 0, array.dtype, array.device == CPU, !nb::cast<bool>(x.attr("is_inference")())};
  Array again;
  if (!torch.dtype(handle_of(x), &kind.torch_dtype) && read_as(kind, handle_of(x), again) &&
      again.device == array.device && same_view(again, array))
    kinds.push_back(kind);
}

bool read(nb::handle x, Array& array) {
  const Kind* kind = kind_of(x);
  return kind && read_as(*kind, handle_of(x), array);
}

bool has_known_keys(nb::handle x) { return with_keys(x); }

std::optional<bool> requires_grad(nb::handle x) {
  return with_keys(x) ? std::optional(torch.requires_grad(*handle_of(x))) : std::nullopt;
}

bool mark_written(nb::handle x) {
  const Kind* kind = with_keys(x);
  if (kind && kind->has_version) torch.bump_version(handle_of(x));
  return kind;
}

bool read_state(nb::handle x, State& state) {
  if (!with_keys(x) || keys_offset < 8 * (VERSION - RANK)) return false;
  const char* const implementation = *handle_of(x);
  const auto* words = reinterpret_cast<const i64*>(implementation + keys_offset);
  const std::uintptr_t* storage = reinterpret_cast<const std::uintptr_t* const*>(implementation)[STORAGE];
  if (!storage || std::uint64_t(words[RANK]) > 2) return false;
  state.keys = *words, state.type_and_device = std::uint32_t(words[TYPE_AND_DEVICE]);
  state.rank = words[RANK], state.offset = words[OFFSET];
  for (int d = 0; d < 2; ++d) {
    state.shape[d] = d < state.rank ? words[SHAPE + d] : 0;
    state.strides[d] = d < state.rank ? words[STRIDES + d] : 0;
  }
  state.data = storage[DATA], state.owner[0] = storage[OWNER], state.owner[1] = storage[OWNER + 1];
  return true;
}

bool confirms(nb::handle x, const State& state, const Array& array) {
  State now;
  const Kind* kind = kind_of(x);
  if (!kind || !read_state(x, now) || std::memcmp(&now, &state, sizeof now) || state.rank != array.rank) return false;
  const std::uintptr_t first = state.data + bytes_of(array.dtype, state.offset);
  return std::uint16_t(state.type_and_device) == kind->torch_dtype &&
         (kind->is_on_cpu || Device(state.type_and_device >> 24) == array.device) &&
         std::equal(array.shape, array.shape + array.rank, state.shape) &&
         std::equal(array.strides, array.strides + array.rank, state.strides) &&
         (array.empty() || first == reinterpret_cast<std::uintptr_t>(array.data));
}

void prefetch(nb::handle x, bool deeper) {
  if (!is_connected) return;
  const auto* words = reinterpret_cast<const char* const*>(*handle_of(x));
  if (deeper) {
    for (const char* line : {words[STORAGE], words[STORAGE] + 63, words[VERSION]}) __builtin_prefetch(line);
  } else {
    for (int line = 0; line < 4; ++line) __builtin_prefetch(words + 8 * line);
  }
}

}  // namespace matmill::python::known
