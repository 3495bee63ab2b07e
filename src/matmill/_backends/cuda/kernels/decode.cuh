// From the codes of a packed weight to the pairs of 16-bit numbers that tensor cores take. This is all that the
// tensor-core kernels know of a format.
//
// A byte, or two, become the two halves of a register in a few instructions, exactly but for the NF4 table:
//   whole numbers   The code's bits are those of a subnormal number, which one multiply-add moves by the zero point.
//   float8          Its fields are moved to those of the wider type.
//   tables          Shared memory has the pair for each byte, once for each bank, so that lanes never collide.
//
//   nvfp4           Without a table, a multiplication and a mask move its fields to those of a tiny bfloat16.
//
// Constants: SCALE_PACK and ZERO_PACK, how many neighbours one load may take; TABLE_BYTES.
#pragma once
#include "packed.cuh"
#include "pairs.cuh"
#include "ptx.cuh"
#include "tables.cuh"

constexpr bool IS_HALF = same_type<In, float16>;
// Then the numbers are tiny until they are scaled, which also multiplies them by 2^118.
constexpr bool MOVES_FIELDS = HAS_TABLE && !TABLE_BYTES;
// A decoded number is its code's value over this, which the sums are multiplied by in the end.
constexpr float SHRINKAGE = IS_WHOLE ? (IS_HALF ? 512 : 64) : (IS_FLOAT8 && IS_HALF) || MOVES_FIELDS ? 256 : 1;

DEVICE constexpr u32 power_of_two(int exponent) { return IS_HALF ? (15 + exponent) << 10 : (127 + exponent) << 7; }
DEVICE constexpr u32 twice(u32 half) { return half * 0x10001; }
constexpr int TOP_EXPONENT = IS_HALF ? 15 : 127;

// Half WHICH of a pair, twice. An instruction that takes the result reads it from the pair itself.
template <int WHICH>
DEVICE u32 repeated(u32 pair) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[WHICH]));
  return pair;
}

// Each hexadecimal digit of `selector` picks one of eight bytes. With 8 added, it repeats that byte's top bit.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

struct Decoder {
  u32 table;  // this lane's column of it

  // The first `threads` threads fill the table, in whole warps. A barrier must follow.
  DEVICE Decoder(u32 address, int threads) : table(address + 4 * lane()) {
    if constexpr (TABLE_BYTES > 0)
      if (threadIdx.x < threads) fill(address, threads);
  }
  static DEVICE void fill(u32 address, u32 threads) {
    const u32 own = narrow<In>(code_values[lane() % 16]).bits;
#pragma unroll 4
    for (u32 piece = threadIdx.x; piece < 256 * 8; piece += threads) {
      const u32 pair = __shfl_sync(WHOLE_WARP, own, piece / 8 % 16) | __shfl_sync(WHOLE_WARP, own, piece / 128) << 16;
      shared_at<Pack<u32, 4>>(address + 16 * piece) = {pair, pair, pair, pair};
    }
  }

  // What pair() takes for a zero point.
  static DEVICE u32 offset_of(u32 zero) {
    return multiply_pairs(twice(zero), twice(power_of_two(TOP_EXPONENT)) | PAIR_OF_SIGNS);
  }

  // Pair `index` of the codes in a word. If the thread takes ALL of them, they share a little work.
  template <bool ALL>
  DEVICE u32 pair(u32 word, u32 index, u32 offset) const {
    if constexpr (MOVES_FIELDS) {
      const u32 codes = pick_bytes(word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F, 0x8480 + index * 0x0101);
      return codes * 0x1040 & twice(0x81C0);  // 2^-126 times the value
    } else if constexpr (HAS_TABLE) {
      return shared_at<u32>(__dp4a(word, 128u << 8 * index, table));
    } else if constexpr (CODE_BITS == 4) {  // the second code stays in the high half of its byte
      const u32 codes = ALL ? pick_bytes(word & 0x0F0F0F0F, word & 0xF0F0F0F0, 0x8480 + index * 0x1111)
                            : pick_bytes(word, 0, 0x4040 + index * 0x0101) & 0x00F0000F;
      return multiply_add_pairs(codes, power_of_two(TOP_EXPONENT) | power_of_two(TOP_EXPONENT - 4) << 16, offset);
    } else if constexpr (IS_WHOLE) {
      return multiply_add_pairs(pick_bytes(word, 0, 0x4140 + index * 0x0202), twice(power_of_two(TOP_EXPONENT)),
                                offset);
    } else {
      u32 values = pick_bytes(word, 0, 0x9180 + index * 0x2222) << (IS_HALF ? 7 : 4) & twice(IS_HALF ? 0xBF80 : 0x87F0);
      if (!IS_HALF) values = multiply_pairs(values, twice(power_of_two(120)));
      // The code of NaN has become the next number after 448. Only that overflows here, and infinity times 0 is NaN.
      return multiply_add_pairs(multiply_pairs(values, twice(IS_HALF ? 0x7870 : 0x7B0E)), 0, values);
    }
  }
};

template <int VALUE>
struct Constant {
  static constexpr int value = VALUE;
};

// Calls visit(Constant<i>()) for each i below END. NVRTC 13.0 loses some scales of a pack if their indices become
// constants only by its own unrolling of nested loops.
template <int END, class Visit>
DEVICE void unrolled(Visit&& visit) {
  if constexpr (END > 0) unrolled<END - 1>(visit), visit(Constant<END - 1>());
}

// COUNT neighbours in a row of scales or zero points. They stay as they were loaded until they are used, so that
// nothing waits for the loads before then.
template <class T, int COUNT, int MOST_PACK>
struct Neighbours {
  static constexpr int PACK = COUNT < MOST_PACK ? COUNT : MOST_PACK, BYTES = PACK * sizeof(T), WORDS = (BYTES + 3) / 4;
  Pack<u32, WORDS> packs[COUNT / PACK];

  // Those of row `n` of a gate or its up, from the `first` on. Any past the `total` repeat earlier ones.
  DEVICE void load(const Matrix<const T>& x, int part, int n, int first, int total) {
#pragma unroll
    for (int p = 0; p < COUNT / PACK; ++p) {
      const i64 offset = u32(min(first + p * PACK, total - PACK)) * (MOST_PACK > 1 ? i64(1) : x.column);
      const void* source = x.data + part * x.outer + u32(n) * x.row + offset;
      if constexpr (BYTES < 4) {
        packs[p].at[0] = BYTES == 1 ? *reinterpret_cast<const u8*>(source) : *reinterpret_cast<const u16*>(source);
      } else {
        packs[p] = *reinterpret_cast<const Pack<u32, WORDS>*>(source);
      }
    }
  }

  // Without the first few. All lie in one pack, of at most two words.
  DEVICE void drop(u32 count) {
    u32* words = packs[0].at;
    const u64 rest = (words[0] | u64(WORDS > 1 ? words[WORDS - 1] : 0) << 32) >> count * 8 * sizeof(T);
    words[WORDS - 1] = rest >> 32, words[0] = rest;
  }

  // Of bytes, it may take one that lies `further` on in the same word.
  template <int INDEX>
  DEVICE T get(int further = 0) const {
    constexpr int BYTE = INDEX % PACK * sizeof(T);
    const u32 word = packs[INDEX / PACK].at[BYTE / 4];
    if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(word);
    } else if constexpr (sizeof(T) == 2) {
      return {u16(pick_bytes(word, 0, 0x4410 + BYTE % 4 * 0x11))};
    } else {
      return {u8(pick_bytes(word, 0, 0x4440 + BYTE % 4 + further))};
    }
  }
};

// The scales and zero points of one row of the weight, for STEP_K terms at a time.
template <int STEP_K>
struct Groups {
  static constexpr int SIZE = GROUP ? GROUP : STEP_K, COUNT = SIZE < STEP_K ? STEP_K / SIZE : 1;
  Neighbours<ScaleElement, COUNT, SCALE_PACK> scales;
  Neighbours<u8, COUNT, ZERO_PACK> zeros;

  template <int INDEX>
  DEVICE float scale(int further = 0) const {
    return widen(scales.template get<INDEX>(further));
  }
  template <int INDEX>
  DEVICE u32 offset() const {
    return Decoder::offset_of(HAS_ZEROS ? zeros.template get<INDEX>() : MIDDLE_CODE);
  }
};

DEVICE int groups_in(int terms) { return GROUP ? (u32(terms) + GROUP - 1) / max(GROUP, 1) : 1; }

// The scales and zero points of one matrix of a batch.
struct GroupSource {
  Matrix<const ScaleElement> scales;
  Matrix<const u8> zeros;
  int total;  // of the groups in a row

  DEVICE GroupSource(const Packed& weight, Batch batch, int terms)
      : scales(weight.scales), zeros(weight.zeros), total(groups_in(terms)) {
    scales.data = scales.at(batch, 0, 0), zeros.data = zeros.at(batch, 0, 0);
  }

  // Those of row `n`, from term `k` on.
  template <int STEP_K>
  DEVICE void load(Groups<STEP_K>& groups, int part, int n, int k) const {
    const int first = GROUP ? u32(k) / max(GROUP, 1) : 0;
    if (GROUP) groups.scales.load(scales, part, n, first, total);
    if (HAS_ZEROS) groups.zeros.load(zeros, part, n, first, total);
  }

  // Brings those of the terms from `begin` to `end` into L2. `sharers` threads take turns, and this one is `turn`.
  DEVICE void prefetch(u32 part, int n, int begin, int end, int turn, int sharers) const {
    const int first = GROUP ? u32(begin) / max(GROUP, 1) : 0, last = groups_in(end);
    constexpr int EACH = 64 / sizeof(ScaleElement);
    // All lanes make the same passes, as a warp that has diverged loses its uniform registers.
#pragma unroll 1
    for (int start = first; start < last; start += sharers * EACH) {
      const int group = min(start + turn * EACH, last - 1);
      prefetch_to_l2(scales.at(Batch{part, 0}, n, group));
      if (HAS_ZEROS) prefetch_to_l2(zeros.at(Batch{part, 0}, n, group));
    }
  }
};

// What the whole sum of a row is multiplied by.
struct RowFactor {
  ScaleElement scale;
  float global_scale;

  DEVICE void load(const Packed& weight, Batch batch, int n) {
    if (!GROUP) scale = *weight.scales.at(batch, n, 0);
    if (HAS_GLOBAL_SCALE) global_scale = *weight.global_scale.at(batch, n, 0);
  }
  DEVICE float value() const {
    return (GROUP ? SHRINKAGE : SHRINKAGE * widen(scale)) / (HAS_GLOBAL_SCALE ? global_scale : 1);
  }
};
