// Instantiates every kernel for the instruction set that includes this, after vectors.h and its own primitives.
#pragma once

#include "cpu/simd/dots.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/quantize.h"
#include "cpu/simd/tile.h"

namespace matmill::cpu {
namespace {

template <class Format, class Acc>
constexpr Kernels kernels_for() {
  Kernels kernels = {};
  kernels.word_bytes = WORD_BYTES<Format>;
  kernels.per_word = Format::PER_WORD;
  kernels.lanes = WIDTH<Format>;
  kernels.tile_n = TILE_VECTORS * WIDTH<Format>;
  kernels.pack_rows = pack_rows<Format>;
  kernels.pack_panels = pack_panels<Format>;
  kernels.multiply_panels = multiply_panels<typename Format::Packed>;
  kernels.multiply_across = multiply_across<Format>;
  kernels.multiply_along = multiply_along<Format>;
  if constexpr (Format::BYTES == 1) {
    kernels.add_block = add_block<typename Format::V>;
    kernels.multiply_along_blocks = multiply_along_blocks<Format>;
    kernels.measure = measure;
    kernels.encode = encode<Format>;
  } else if constexpr (std::is_floating_point_v<Acc>) {
    kernels.pack_float32 = pack_rows<std::conditional_t<std::is_same_v<Acc, double>, NarrowedFloat64, Format>>;
  }
  if constexpr (std::is_floating_point_v<Acc>) kernels.carry = carry<typename Format::V>;
  kernels.finish_float64 = finish<Acc, WideF64>;
  if constexpr (!std::is_same_v<Acc, double>) kernels.finish_float32 = finish<Acc, F32>;
  if constexpr (std::is_integral_v<Acc>) kernels.finish_int32 = finish<Acc, U32>;
  return kernels;
}

// A constant, so that loading the library runs none of this instruction set's code.
constexpr KernelTable TABLE = {
    kernels_for<Float16, float>(),           kernels_for<BFloat16, float>(),
    kernels_for<WordFormat<float>, float>(), kernels_for<WordFormat<double>, double>(),
    kernels_for<Int8, std::int32_t>(),       kernels_for<WordFormat<std::uint32_t>, std::int32_t>(),
    kernels_for<Float8E4M3, float>(),        kernels_for<Float8E5M2, float>(),
};

}  // namespace
}  // namespace matmill::cpu
