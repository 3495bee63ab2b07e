// Reduces rows of logits to the statistics of _call/loss_rows.py, and replaces them by their gradient.
//
// A block takes one row after another, in two passes. The first `held` vectors of a row wait in shared memory, where
// each thread keeps its own, and a place is refilled from the next row as soon as the second pass has left it. The
// first pass ends with the other vectors and the second begins with them, so it finds them in the L2 cache.
//
// Constants: the type Logit; CAPPED; SMOOTHED; DIFFERENTIATES, whether there is a second pass.
#include "ptx.cuh"

constexpr int WIDTH = 16 / sizeof(Logit), UNROLL = 4, MOST_THREADS = 1024;
constexpr float LOWEST = -3.4028234663852886e38f, LOG2_E = 1.4426950408889634f;
using Vector = ::uint4;
using Values = Pack<float, WIDTH>;

struct Rows {
  Logit* logits;  // aligned, with room for whole vectors
  i64 pitch, count, columns;
  const i64* targets;
  i64 ignored, first, classes;  // the logits are those of the classes from `first` on
  const float* factors;         // two rows, or null for ones
  float* statistics;            // three rows
  i64 tokens;                   // the pitch of both
};

// A logit z stands for outer * z, or for outer * tanh(inner * z). The gradient lacks their constant slope.
struct Numbers {
  float inner, outer;
  float on_target, on_each;  // the smoothed distribution is their sum at the target
  float gain;                // of the gradient
};

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The sum of 2^(rate * (y - peak)), and the plain sum, over some values y.
struct Sums {
  float peak = LOWEST, powers = 0, plain = 0;

  DEVICE void raise_to(float other, float rate) {
    other = fmaxf(peak, other);
    powers = __fmul_rn(powers, power_of_two((peak - other) * rate));
    peak = other;
  }
  DEVICE void join_warp(float rate) {
    float highest = peak;
    for (int step = 16; step; step /= 2) highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, step));
    raise_to(highest, rate);
    for (int step = 16; step; step /= 2) {
      powers += __shfl_xor_sync(WHOLE_WARP, powers, step);
      if (SMOOTHED) plain += __shfl_xor_sync(WHOLE_WARP, plain, step);
    }
  }
  // Every thread gets the block's sums. The caller alternates between two arrays, so one barrier is enough.
  DEVICE void join_block(float rate, float3* of_warps) {
    join_warp(rate);
    if (lane() == 0) of_warps[threadIdx.x / 32] = {peak, powers, plain};
    __syncthreads();
    const float3 each = lane() < blockDim.x / 32 ? of_warps[lane()] : float3{LOWEST, 0, 0};
    peak = each.x, powers = each.y, plain = each.z;
    join_warp(rate);
  }
};

DEVICE float squeezed(float z, float inner) { return CAPPED ? tanhf(inner * z) : z; }

DEVICE Values values_of(const Vector& vector, float inner) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  Values y;
#pragma unroll
  for (int e = 0; e < WIDTH; ++e) y.at[e] = squeezed(unpack<Logit>(words, e), inner);
  return y;
}

template <class T>
DEVICE Vector vector_of(const Values& y) {
  u32 words[4];
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    if constexpr (sizeof(T) == 4) {
      words[w] = __float_as_uint(y.at[w]);
    } else if constexpr (__CUDA_ARCH__ >= 800) {
      words[w] = narrow_pair<T>(y.at[2 * w], y.at[2 * w + 1]);
    } else {
      words[w] = narrow<T>(y.at[2 * w]).bits | u32(narrow<T>(y.at[2 * w + 1]).bits) << 16;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

DEVICE void hold(Vector& place, const Vector* source) {
#if __CUDA_ARCH__ >= 800
  copy_async(shared_address(&place), source, 16);
#else
  place = *source;
#endif
}

// Visits this thread's vectors from `begin` to `end`.
template <class Visit>
DEVICE void stream(const Vector* row, int begin, int end, Visit visit) {
  for (int v = begin + threadIdx.x; v < end; v += UNROLL * blockDim.x) {
    Vector loaded[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) loaded[u] = v + u * blockDim.x < end ? __ldcg(row + v + u * blockDim.x) : Vector{};
#pragma unroll
    for (int u = 0; u < UNROLL; ++u)
      if (v + u * blockDim.x < end) visit(v + u * blockDim.x, loaded[u]);
  }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    cross_entropy(const Rows rows, const Numbers numbers, int held) {
  extern __shared__ Vector shared[];
  __shared__ float3 of_warps[2][MOST_THREADS / 32];
  const int columns = rows.columns, whole = columns / WIDTH, vectors = whole + (columns % WIDTH > 0);
  const float rate = numbers.outer * LOG2_E, nan = __uint_as_float(0x7fc00000);
  wait_for_predecessor();
  admit_successor();

  bool is_held = false, turn = false;
  for (int i = blockIdx.x; i < rows.count; i += gridDim.x) {
    Vector* row = reinterpret_cast<Vector*>(rows.logits + i * rows.pitch);
    const i64 target = rows.targets[i];
    if (target == rows.ignored) {
      if (threadIdx.x < 3) rows.statistics[threadIdx.x * rows.tokens + i] = 0;
      for (int v = threadIdx.x; DIFFERENTIATES && v < vectors; v += blockDim.x) row[v] = {};
      continue;
    }
    for (int v = threadIdx.x; DIFFERENTIATES && !is_held && v < held; v += blockDim.x) hold(shared[v], row + v);
    const bool is_wrong = u64(target) >= rows.classes;
    const int own = u64(target) - rows.first < columns ? target - rows.first : -WIDTH;
    const Logit of_target = rows.logits[i * rows.pitch + max(own, 0)];
    const bool has_factors = DIFFERENTIATES && rows.factors;
    const float of_total = has_factors ? rows.factors[i] : 1;
    const float of_picked = has_factors ? rows.factors[rows.tokens + i] : -1;
    is_held = i + gridDim.x < rows.count && rows.targets[i + gridDim.x] != rows.ignored;

    Sums sums;
    const auto add = [&](int v, const Vector& vector) {
      Values y = values_of(vector, numbers.inner);
      const auto fill_tail = [&](float value) {
        if (v != whole) return;
#pragma unroll
        for (int e = 1; e < WIDTH; ++e) y.at[e] = e < columns % WIDTH ? y.at[e] : value;
      };
      float highest = LOWEST, powers = 0, plain = 0;
      if constexpr (SMOOTHED) {
        fill_tail(0);
#pragma unroll
        for (int e = 0; e < WIDTH; ++e) plain += y.at[e];
      }
      fill_tail(__uint_as_float(0xff800000));
#pragma unroll
      for (int e = 0; e < WIDTH; ++e) highest = fmaxf(highest, y.at[e]);
      sums.raise_to(highest, rate);
#pragma unroll
      for (int e = 0; e < WIDTH; ++e) powers += power_of_two((y.at[e] - sums.peak) * rate);
      sums.powers += powers, sums.plain += plain;
    };
#if __CUDA_ARCH__ >= 800
    wait_for_copies();
#endif
#pragma unroll 2
    for (int v = threadIdx.x; DIFFERENTIATES && v < held; v += blockDim.x) add(v, shared[v]);
    stream(row, held, vectors, add);
    sums.join_block(rate, of_warps[turn ^= 1]);

    if (threadIdx.x == 0) {
      float picked = own < 0 ? 0 : numbers.on_target * squeezed(widen(of_target), numbers.inner);
      if (SMOOTHED) picked = fmaf(numbers.on_each, sums.plain, picked);
      rows.statistics[i] = fmaxf(numbers.outer * sums.peak, LOWEST);
      rows.statistics[rows.tokens + i] = logf(sums.powers);
      rows.statistics[2 * rows.tokens + i] = is_wrong ? nan : numbers.outer * picked;
    }
    if constexpr (DIFFERENTIATES) {
      const float on_power = is_wrong ? nan : numbers.gain * of_total / fmaxf(sums.powers, 1);
      const float on_each = SMOOTHED ? numbers.gain * of_picked * numbers.on_each : 0;
      const float on_target = numbers.gain * of_picked * numbers.on_target;
      const auto differentiate = [&](int v, const Vector& vector) {
        const Values y = values_of(vector, numbers.inner);
        Values dz;
#pragma unroll
        for (int e = 0; e < WIDTH; ++e) dz.at[e] = fmaf(on_power, power_of_two((y.at[e] - sums.peak) * rate), on_each);
        if (v == own / WIDTH) {
#pragma unroll
          for (int e = 0; e < WIDTH; ++e) dz.at[e] += e == own % WIDTH ? on_target : 0;
        }
#pragma unroll
        for (int e = 0; CAPPED && e < WIDTH; ++e) dz.at[e] *= fmaf(-y.at[e], y.at[e], 1);
        row[v] = vector_of<Logit>(dz);
      };
      stream(row, held, vectors, differentiate);
      const Vector* next = row + gridDim.x * (rows.pitch / WIDTH);
      for (int v = threadIdx.x; v < held; v += blockDim.x) {
        differentiate(v, shared[v]);
        if (is_held) hold(shared[v], next + v);
      }
    }
  }
}
