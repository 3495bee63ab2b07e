// Arithmetic on pairs of 16-bit numbers. Adding the pair of negative zeros changes nothing.
#pragma once
#include "prelude.cuh"

constexpr u32 PAIR_OF_SIGNS = 0x80008000;

template <class T = In>
DEVICE u32 multiply_add_pairs(u32 x, u32 y, u32 z) {
  if constexpr (same_type<T, float16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  }
  return x;
}
template <class T = In>
DEVICE u32 multiply_pairs(u32 x, u32 y) {
  return multiply_add_pairs<T>(x, y, PAIR_OF_SIGNS);
}
