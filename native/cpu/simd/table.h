// Instantiates every kernel for the instruction set that includes this, after vectors.h and its own primitives.
#pragma once

#include "cpu/simd/dots.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/quantize.h"
#include "cpu/simd/tile.h"

namespace matmill::cpu {
namespace {

template <class Format, class Sum>
constexpr Kernels kernels_for() {
  Kernels kernels = {};
  kernels.word_bytes = WORD_BYTES<Format>;
  kernels.group = Format::GROUP;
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
  } else if constexpr (std::is_floating_point_v<Sum>) {
    kernels.pack_float32 = pack_rows<std::conditional_t<std::is_same_v<Sum, double>, NarrowedFloat64, Format>>;
  }
  kernels.finish_float64 = finish<Sum, WideF64>;
  if constexpr (!std::is_same_v<Sum, double>) kernels.finish_float32 = finish<Sum, F32>;
  if constexpr (std::is_integral_v<Sum>) kernels.finish_int32 = finish<Sum, U32>;
  return kernels;
}

// A constant, so that loading the library runs none of this instruction set's code.
constexpr KernelTable TABLE = {
    kernels_for<Float16, float>(),      kernels_for<BFloat16, float>(),
    kernels_for<Plain<float>, float>(), kernels_for<Plain<double>, double>(),
    kernels_for<Int8, std::int32_t>(),  kernels_for<Plain<std::uint32_t>, std::int32_t>(),
    kernels_for<Float8E4M3, float>(),   kernels_for<Float8E5M2, float>(),
};

}  // namespace
}  // namespace matmill::cpu
