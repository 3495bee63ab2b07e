// Instantiates every kernel for the instruction set that includes this, after vectors.h and its own primitives.
#pragma once

#include "cpu/simd/code_dots.h"
#include "cpu/simd/decode.h"
#include "cpu/simd/dots.h"
#include "cpu/simd/gate.h"
#include "cpu/simd/loss.h"
#include "cpu/simd/quantize.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/tile.h"

namespace matmill::cpu {
namespace {

template <class Format>
constexpr void add_elements(KernelTable& table, DType dtype) {
  table.micro[dtype] = micro_kernel<Format>();
  table.packers[dtype][Format::WORD] = PACKER<Format>;
  table.in_place[dtype] = {micro_kernel<Format>(),
                           multiply_across<Format>,
                           multiply_along<Format>,
                           multiply_lanes<typename Format::Packed>,
                           multiply_dots<Format>,
                           nullptr,
                           nullptr};
  if constexpr (Format::BYTES == 1) {
    table.in_place[dtype].multiply_along_blocks = multiply_along_blocks<Format>;
    table.quantizers[dtype] = {measure, encode<Format>};
  }
}

template <class Acc>
constexpr Finishes GATED = {finish_gated<Acc, F32>, finish_gated<Acc, WideF64>, nullptr};

constexpr KernelTable make_table() {
  KernelTable table = {};
  add_elements<Float16>(table, DType::float16);
  add_elements<BFloat16>(table, DType::bfloat16);
  add_elements<WordFormat<float>>(table, DType::float32);
  add_elements<WordFormat<double>>(table, DType::float64);
  add_elements<Int8>(table, DType::int8);
  add_elements<WordFormat<std::uint32_t>>(table, DType::int32);
  add_elements<Float8E4M3>(table, DType::float8_e4m3fn);
  add_elements<Float8E5M2>(table, DType::float8_e5m2);
  for_each_decoder([&](auto codes, DType dtype) {
    table.packers[dtype][Word::float32].decode_panels = decode_panels<decltype(codes)>;
    table.in_place[dtype].micro = micro_kernel<WordFormat<float>>();
    table.in_place[dtype].multiply_codes = multiply_codes<decltype(codes)>;
  });
  table.packers[DType::float64][Word::float32].pack_rows = pack_rows<NarrowedFloat64>;
  table.sums[DType::float32] = {
      add_block<F32>, carry<F32>, {finish<float, F32>, finish<float, WideF64>, nullptr}, GATED<float>};
  table.sums[DType::float64] = {nullptr,
                                carry<F64>,
                                {nullptr, finish<double, WideF64>, nullptr},
                                {nullptr, finish_gated<double, WideF64>, nullptr}};
  table.sums[DType::int32] = {
      add_block<U32>, nullptr, {finish<int, F32>, finish<int, WideF64>, finish<int, U32>}, GATED<int>};
  table.rows[DType::float16] = ROW_KERNELS<DType::float16>;
  table.rows[DType::bfloat16] = ROW_KERNELS<DType::bfloat16>;
  table.rows[DType::float32] = ROW_KERNELS<DType::float32>;
  table.rows[DType::float64] = ROW_KERNELS<DType::float64>;
  table.reduce_logits = reduce_logits;
  table.rescale = rescale;
  return table;
}

// A constant, so that loading the library runs none of this instruction set's code.
constexpr KernelTable TABLE = make_table();

}  // namespace
}  // namespace matmill::cpu
