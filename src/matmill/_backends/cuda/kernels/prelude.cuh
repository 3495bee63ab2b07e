// What every kernel starts from: number types, the description of a product, and dependent launch.
// No toolkit header is included anywhere, so that NVRTC alone compiles a kernel, in about a second.
#pragma once

#define DEVICE __device__ __forceinline__
#if __CUDA_ARCH__ < 700  // such a GPU lacks it, and copies a parameter whose address is taken
#undef __grid_constant__
#define __grid_constant__
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct float16 {
  u16 bits;
};
struct bfloat16 {
  u16 bits;
};
struct float8_e4m3fn {
  unsigned char bits;
};
struct float8_e5m2 {
  unsigned char bits;
};
using int8 = signed char;
using int32 = u32;  // so that overflow wraps; signed_value() gives the number
using float32 = float;
using float64 = double;

// The types of a packed weight's codes, which packed.cuh reads, and that of a scale which is only an exponent.
namespace codes {
struct uint4;
struct uint8;
struct float8_e4m3fn;
struct float4_e2m1;
struct nf4;
}  // namespace codes
struct exponent8 {
  unsigned char bits;
};

template <class X, class Y>
constexpr bool same_type = false;
template <class X>
constexpr bool same_type<X, X> = true;

template <bool FIRST, class X, class Y>
struct Choice {
  using Type = X;
};
template <class X, class Y>
struct Choice<false, X, Y> {
  using Type = Y;
};
template <bool FIRST, class X, class Y>
using Either = typename Choice<FIRST, X, Y>::Type;

// How the persistent tile kernel reads c or bias.
enum Read {
  READ_NOTHING,
  READ_SAME_ROWS,     // one contiguous row serves all
  READ_SAME_COLUMNS,  // one column serves all
  READ_STAGED,        // aligned rows, with elements as wide as the result's
  READ_AHEAD,         // the same in 32 bits, where registers can hold a few pieces
  READ_STRIDED,       // anything else
};

// Where a tile has the rows or columns of a gate and of its up: in its two halves, or as neighbours.
enum Pairing { UNPAIRED, HALVES, NEIGHBOURS };

// What an operand's scale is applied to.
enum Scaling { UNSCALED, SCALES_SUM, SCALES_BLOCKS };

// Generated from the native runtime's tables: Activation, Form, Gating and SCALE_BLOCK.
#include "runtime.h"

// The planner's choices for this kernel. Each source lists those that it reads.
#include "constants.h"

constexpr u32 WHOLE_WARP = ~0u;
DEVICE int lane() { return threadIdx.x % 32; }

// The largest value so far, or the sum so far, along the lanes of a warp.
template <class Combine>
DEVICE int scan(int x, Combine&& combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(WHOLE_WARP, x, distance);
    if (lane() >= distance) x = combine(x, earlier);
  }
  return x;
}

// nvrtc.py follows a kernel with these, for each parameter and each member that the plan gives it.
template <int INDEX, class Function>
struct Parameter;
template <int INDEX, class First, class... Rest>
struct Parameter<INDEX, void(First, Rest...)> : Parameter<INDEX - 1, void(Rest...)> {};
template <class First, class... Rest>
struct Parameter<0, void(First, Rest...)> {
  using Type = First;
};
#define PARAMETER(kernel, index) Parameter<index, decltype(kernel)>::Type
#define ASSERT_SIZE(kernel, index, bytes) \
  static_assert(sizeof(PARAMETER(kernel, index)) == bytes, "the plan gives parameter " #index " " #bytes " bytes")
#define ASSERT_OFFSET(kernel, index, member, bytes) \
  static_assert(__INTADDR__(&((PARAMETER(kernel, index)*)0)->member) == bytes, "the plan puts " #member " at " #bytes)

template <class T, int LENGTH>
struct alignas(sizeof(T) * LENGTH < 16 ? sizeof(T) * LENGTH : 16) Pack {
  T at[LENGTH];
};

DEVICE float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
DEVICE float widen(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(float8_e5m2 x) { return widen(float16{u16(x.bits << 8)}); }
// Widens one of two neighbours, which share the conversion instruction.
DEVICE float widen_e4m3(u16 pair, int which) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return widen(float16{u16(halves >> 16 * which)});
#else  // a float16 with these fields is 256 times too small, subnormal or not
  const u32 bits = pair >> 8 * which, size = bits & 0x7f;
  return widen(float16{u16(size == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | size << 7)}) * 256;
#endif
}
DEVICE float widen(float8_e4m3fn x) { return widen_e4m3(x.bits, 0); }
DEVICE float widen(exponent8 x) { return __uint_as_float(max(u32(x.bits) << 23, 1u << 22)); }
DEVICE int32 widen(int8 x) { return x; }
DEVICE int32 widen(int32 x) { return x; }
DEVICE float widen(float x) { return x; }
DEVICE double widen(double x) { return x; }

template <class T>
DEVICE auto signed_value(T x) {
  if constexpr (same_type<T, int32>) {
    return int(x);
  } else {
    return x;
  }
}

template <class To, class From>
DEVICE To bit_cast(From x) {
  return reinterpret_cast<const To&>(x);
}

// Element `index` of those that lie packed in `words`.
template <class T>
DEVICE auto unpack(const u32* words, int index) {
  if constexpr (same_type<T, bfloat16>) {
    return __uint_as_float(index % 2 ? words[index / 2] & 0xffff0000 : words[index / 2] << 16);
  } else if constexpr (same_type<T, float16>) {
    return widen(float16{u16(words[index / 2] >> index % 2 * 16)});
  } else if constexpr (same_type<T, float8_e4m3fn>) {
    return widen_e4m3(words[index / 4] >> index % 4 / 2 * 16, index % 2);
  } else if constexpr (sizeof(T) == 1) {
    const unsigned char byte = words[index / 4] >> index % 4 * 8;
    return widen(reinterpret_cast<const T&>(byte));
  } else if constexpr (same_type<T, int32>) {
    return words[index];
  } else if constexpr (same_type<T, float>) {
    return __uint_as_float(words[index]);
  } else {
    return __hiloint2double(words[2 * index + 1], words[2 * index]);
  }
}

// Two values as one word of a 16-bit type.
template <class T>
DEVICE u32 narrow_pair(float low, float high) {
  u32 word;
  if constexpr (same_type<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// Rounds once, to nearest even.
template <class T, class Real>
DEVICE T narrow(Real x) {
  if constexpr (sizeof(T) > 2) {
    return T(x);
  } else if constexpr (same_type<T, int8> && same_type<Real, float>) {  // saturates, and turns NaN into 0
    int whole;
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(whole) : "f"(x));
    return whole;
  } else if constexpr (same_type<T, int8>) {
    return x != x ? 0 : __double2int_rn(min(max(x, -128.0), 127.0));
  } else if constexpr (same_type<Real, double>) {  // an odd last bit records that the first step was inexact
    const float cut = __double2float_rz(x);
    return narrow<T>(__uint_as_float(__float_as_uint(cut) | (cut != x)));
  } else if constexpr (same_type<T, float16>) {
    T y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
  } else {
#if __CUDA_ARCH__ >= 800
    return T{u16(narrow_pair<T>(x, 0))};
#else
    const u32 bits = __float_as_uint(x);
    return T{u16(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
  }
}

template <class Index>
struct BatchOf {
  Index outer, inner;
};
using Batch = BatchOf<u32>;

// Strides count elements.
template <class T>
struct Matrix {
  T* data;
  i64 outer, inner, row, column;

  template <class Index>
  DEVICE T* at(BatchOf<Index> batch, i64 i, i64 j) const {
    return data + i64(batch.outer) * outer + i64(batch.inner) * inner + i * row + j * column;
  }
};

struct Sizes {
  i64 outer, inner, m, n, k;

  template <class Index>
  DEVICE BatchOf<Index> batch(Index index) const {
    if (outer == 1) return {0, index};
    return {index / Index(inner), index % Index(inner)};
  }
};

// A group of a ragged product, from `begin` to `end`. Where rows are ragged, `first` is its first row of tiles.
struct alignas(16) Strip {
  int group, begin, end, first;
};

// Whether a ragged product has no rows for these weights. Any other product passes no offsets.
DEVICE bool is_unused(const Matrix<const int>& offsets, u64 group) {
  return offsets.data && offsets.data[group * offsets.inner] <= (group ? offsets.data[(group - 1) * offsets.inner] : 0);
}

// Programmatic dependent launch. A kernel may start while its predecessor on the stream drains, so before
// wait_for_predecessor() it must not read or write global memory. It may prefetch into the L2 cache: all writes pass
// through that cache, so nothing in it goes stale.
DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// A volatile load cannot be hoisted above wait_for_predecessor(). These 16 bytes are used once, so they skip L1.
DEVICE Pack<u32, 4> load_streaming(const void* address) {
#if __CUDA_ARCH__ >= 800
#define STREAMING_HINTS ".L1::no_allocate.L2::256B"
#else
#define STREAMING_HINTS ""
#endif
  Pack<u32, 4> words;
  asm volatile("ld.global.nc" STREAMING_HINTS ".v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(address));
  return words;
}
