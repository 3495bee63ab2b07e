// A quick way to tensors of a kind that DLPack has shown before, through functions that torch's libraries export.
//
// A kind is a set of dispatch keys and a dtype. The keys tell the device's type, and whether a tensor is sparse,
// negated, wrapped or without memory, so whatever made one tensor ordinary holds for all of its kind. Where torch lacks
// one of the functions, or its keys cannot be found, no kind is ever known. Each `x` here is of an ordinary type.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "runtime/array.h"

namespace matmill::python::known {

// A view of freed storage has its bare offset as an address. Few real tensors lie so low, so few are asked for it.
constexpr i64 LOW_ADDRESSES = i64(1) << 40;

// `offsets` is what `tensor_offsets` of _torch_internals.py has found. It forgets every kind.
void connect(nanobind::handle offsets);

// Notes the kind of an ordinary tensor, if both ways read the same of it.
void learn(nanobind::handle x, const Array& array);

// Returns false for a tensor of another kind, and for one without memory.
bool read(nanobind::handle x, Array& array);

bool has_known_keys(nanobind::handle x);

std::optional<bool> requires_grad(nanobind::handle x);

// Moves its version counter on. Returns false for a tensor of another kind.
bool mark_written(nanobind::handle x);

// What decides where the elements of a tensor of up to two axes lie, and what they are. It is copied straight from
// torch's private structs, so a State means nothing unless an equal one has been confirmed.
struct State {
  std::uint64_t keys, type_and_device;
  i64 rank, shape[2], strides[2], offset;
  std::uintptr_t data, owner[2];  // of the storage. A lazy clone changes the owner, and must be read the usual way.
};

// Returns false for a tensor with other keys, or with more axes.
bool read_state(nanobind::handle x, State& state);

// Whether `x` still has this state, and that says the same as `array`, which has just been read from it.
bool confirms(nanobind::handle x, const State& state, const Array& array);

// A tensor's metadata is seldom in the cache. With `deeper` it fetches what that points to: a wrong guess is harmless.
void prefetch(nanobind::handle x, bool deeper);

}  // namespace matmill::python::known
