// Hopper's tensor cores, and the registers of its warpgroups. wgmma.h is generated, as the instruction names every
// register of its accumulators.
#pragma once
#include "ptx.cuh"

enum Swizzle : u64 { NO_SWIZZLE, SWIZZLE_128, SWIZZLE_64, SWIZZLE_32 };

// Where an operand lies in shared memory (docs/wgmma.md). Its groups of 8 rows are `stride_bytes` apart.
// `leading_bytes` lead to the next core matrix along K, or with the swizzle to the next box.
DEVICE constexpr u64 descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, Swizzle swizzle) {
  return (address & 0x3FFFF) >> 4 | u64(leading_bytes >> 4) << 16 | u64(stride_bytes >> 4) << 32 | swizzle << 62;
}
DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a read of an accumulator above the wait for it.
DEVICE void pin(float& accumulator) { asm volatile("" : "+f"(accumulator)::"memory"); }
DEVICE void pin(int32& accumulator) { asm volatile("" : "+r"(accumulator)::"memory"); }

template <int REGISTERS>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

#include "wgmma.h"
