// What the two copies share. Each fills whole rows of its target, which has `sizes.m` aligned and contiguous ones to a
// matrix. What follows the `sizes.n` elements of a row is arbitrary. A thread moves UNROLL vectors of 16 bytes.
//
// Constants: the type Element, an unsigned integer.
#pragma once
#include "prelude.cuh"

constexpr int VECTOR = 16 / sizeof(Element), UNROLL = 4, THREADS = 256;

union Vector {
  Pack<u32, 4> words;
  Element elements[VECTOR];
};

// The vector at any address, of which `count` elements exist. It reads only aligned vectors that hold one of those, and
// has no branch, so that the ends of a row do not make a warp diverge.
DEVICE Vector load_unaligned(const Element* first, i64 count) {
  const u32 offset = u64(first) % 16;
  const auto* aligned = reinterpret_cast<const Pack<u32, 4>*>(reinterpret_cast<const char*>(first) - offset);
  const bool straddles = offset + u32(min(count, i64(VECTOR))) * sizeof(Element) > 16;
  const Pack<u32, 4> low = aligned[0], high = aligned[straddles ? 1 : 0];
  u32 words[8];
#pragma unroll
  for (int w = 0; w < 4; ++w) words[w] = low.at[w], words[w + 4] = high.at[w];
#pragma unroll
  for (int w = 0; w < 6; ++w) words[w] = offset & 8 ? words[w + 2] : words[w];
#pragma unroll
  for (int w = 0; w < 5; ++w) words[w] = offset & 4 ? words[w + 1] : words[w];
  Vector vector;
#pragma unroll
  for (int w = 0; w < 4; ++w) vector.words.at[w] = __funnelshift_r(words[w], words[w + 1], offset % 4 * 8);
  return vector;
}

DEVICE Vector load_strided(const Element* first, i64 stride, i64 count) {
  Vector vector = {};
#pragma unroll
  for (int e = 0; e < VECTOR; ++e)
    if (e < count) vector.elements[e] = first[e * stride];
  return vector;
}

// Vector u starts at first(u), which rises with u. At the two ends of `source`, no byte outside it is read.
template <class First>
DEVICE void load_vectors(Vector (&vectors)[UNROLL], const Matrix<const Element>& source, const Sizes& sizes,
                         First&& first, i64 stride, i64 count) {
  const Element* last = source.at(BatchOf<u64>{u64(sizes.outer - 1), u64(sizes.inner - 1)}, sizes.m - 1, sizes.n - 1);
  if (stride == 1 && first(0) >= source.data + VECTOR && first(UNROLL - 1) + 2 * VECTOR <= last) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) vectors[u] = load_unaligned(first(u), count);
  } else {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) vectors[u] = load_strided(first(u), stride, count);
  }
}

// The compiler would split an ordinary assignment into narrower stores.
DEVICE void store(Element* first, const Vector& vector) {
  const u32* words = vector.words.at;
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(first), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3]));
}
