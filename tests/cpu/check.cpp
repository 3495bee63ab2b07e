// Checks the CPU back end without Python, so that it can run under an emulator: `check [ISA]`.
// Prints each plan that it ran, and exits with 1 at the first wrong result.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <set>

#include "cpu/multiply.h"

namespace {

using namespace matmill;
constexpr DType F16 = DType::float16, BF16 = DType::bfloat16, F32 = DType::float32, F64 = DType::float64;
constexpr DType I8 = DType::int8, I32 = DType::int32, E4M3 = DType::float8_e4m3fn, E5M2 = DType::float8_e5m2;

std::mt19937 generator;
std::set<std::string> plans;

int between(int low, int high) { return low + generator() % (high - low + 1); }

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[generator() % choices.size()];
}

// The number formats from their definitions, so that nothing is shared with the code under test.
int fraction_bits(DType dtype) {
  return dtype == F16 ? 10 : dtype == BF16 ? 7 : dtype == F32 ? 23 : 2 + (dtype == E4M3);
}
int exponent_bias(DType dtype) { return (1 << (8 * bytes_of(dtype) - 2 - fraction_bits(dtype))) - 1; }

double decode(DType dtype, std::uint64_t bits) {
  double value;
  std::memcpy(&value, &bits, 8);
  if (dtype == F64) return value;
  if (is_integer(dtype)) return dtype == I8 ? std::int8_t(bits) : std::int32_t(bits);
  const int width = fraction_bits(dtype), bias = exponent_bias(dtype), top = 2 * bias + 1;
  const int fraction = bits & ((1 << width) - 1), exponent = bits >> width & top;
  value = std::ldexp(fraction + (exponent ? 1 << width : 0), std::max(exponent, 1) - bias - width);
  if (exponent == top && (dtype != E4M3 || fraction == 7)) value = fraction ? NAN : INFINITY;
  return bits >> (8 * bytes_of(dtype) - 1) ? -value : value;
}

// Rounds to nearest even.
std::uint64_t encode(DType dtype, double value) {
  std::uint64_t bits;
  std::memcpy(&bits, &value, 8);
  if (dtype == F64) return bits;
  if (dtype == I32) return std::uint32_t(i64(value));
  if (dtype == I8) return std::isnan(value) ? 0 : std::uint8_t(int(std::nearbyint(std::clamp(value, -128.0, 127.0))));
  const int width = fraction_bits(dtype), bias = exponent_bias(dtype);
  const double infinity = std::ldexp(2 * bias + 1, width), size = std::abs(value);
  const int exponent = std::clamp(size > 0 ? std::ilogb(size) : -bias, 1 - bias, bias + 1);
  const double code = std::ldexp(exponent + bias - 1, width) + std::nearbyint(std::ldexp(size, width - exponent));
  return std::uint64_t(std::isnan(value) ? infinity + 1 : std::min(code, infinity)) | std::uint64_t(value < 0)
                                                                                          << (8 * bytes_of(dtype) - 1);
}

enum Layout { ROWS, COLUMNS, SKIPPING, BACKWARDS, ONE_ROW, ONE_COLUMN };

// A batch of matrices that touches a forbidden page at one end. Its gaps hold NaN, or -1.
struct Guarded : Matrix {
  i64 batches, rows, columns, page = sysconf(_SC_PAGESIZE), room;
  char* memory;

  Guarded(DType type, i64 batches, i64 rows, i64 columns, Layout layout)
      : Matrix{nullptr, {}, 0, 0, type, true}, batches(batches), rows(rows), columns(columns) {
    const i64 gap = one_of({0, 0, 3}), bytes = bytes_of(dtype);
    column = layout == COLUMNS ? rows + gap : layout == SKIPPING ? 2 : layout == ONE_COLUMN ? 0 : 1;
    row = layout == COLUMNS || layout == ONE_COLUMN ? 1 : layout == ONE_ROW ? 0 : columns * column + gap;
    batch[1] = rows && columns ? (rows - 1) * row + (columns - 1) * column + 1 : 0;
    const i64 span = batches * batch[1] * bytes;
    room = round_up(span + 1, page);
    memory = static_cast<char*>(mmap(nullptr, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) + page;
    mprotect(memory, room, PROT_READ | PROT_WRITE);
    std::memset(memory, 0xff, room);
    data = memory + one_of<i64>({0, 1, room - span, room - span});
    if (layout == BACKWARDS && span) {
      data += (batch[1] - 1) * bytes;
      row = -row;
      column = -column;
    }
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(memory - page, room + 2 * page); }

  // `index` counts the elements of the batch in row-major order.
  i64 size() const { return batches * rows * columns; }
  char* at(i64 index) const {
    const i64 offset = index / columns / rows * batch[1] + index / columns % rows * row + index % columns * column;
    return data + offset * bytes_of(dtype);
  }
  void set_bits(i64 index, std::uint64_t bits) { std::memcpy(at(index), &bits, bytes_of(dtype)); }
  void set(i64 index, double value) { set_bits(index, encode(dtype, value)); }
  std::vector<double> values() const {
    std::vector<double> all(size());
    for (i64 index = 0; index < size(); ++index) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, at(index), bytes_of(dtype));
      all[index] = decode(dtype, bits);
    }
    return all;
  }
};

double activated(Activation activation, double x) {
  if (activation == Activation::relu) return x < 0 ? 0 : x;
  if (activation == Activation::gelu) return x / 2 * std::erfc(-x / std::sqrt(2));
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  if (activation == Activation::none) return x;
  return x / (1 + std::exp(-2 * std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

struct Case : Problem {
  std::deque<Guarded> operands;

  Case(i64 batches, i64 m, i64 n, i64 k)
      : Problem{{}, {1, batches}, m, n, k, 1, 0, Activation::none, {}, CPU, false, {}} {}

  Guarded& add(Operand operand, DType dtype, Layout layout = ROWS) {
    matrices[operand] = operands.emplace_back(dtype, batch[1], rows(operand), columns(operand), layout);
    return *(found[operand] = &operands.back());
  }

  std::vector<double> reference() const {
    std::vector<double> x[OPERANDS];
    for (int operand = 0; operand < OPERANDS; ++operand)
      x[operand] = found[operand] ? found[operand]->values() : std::vector<double>(found[OUT]->size());
    for (i64 index = 0; index < found[OUT]->size(); ++index) {
      const double *a = x[A].data() + index / n * k, *b = x[B].data() + index / n / m * k * n + index % n;
      double sum = 0;
      for (i64 i = 0; i < k; ++i) sum += a[i] * b[i * n];
      x[OUT][index] = activated(activation, alpha * sum + beta * x[C][index] + x[BIAS][index]);
    }
    return x[OUT];
  }

  // Runs the chosen path and the main one. With no tolerance, the results must be rounded exactly right.
  void check(const cpu::Isa& isa, double tolerance = 0) {
    const std::vector<double> expected = reference();
    Guarded& out = *found[OUT];
    for (bool main_path : {false, true}) {
      const std::string plan = *plans.insert(cpu::plan_name(*this, {&isa, main_path})).first;
      cpu::multiply(*this, between(1, 3), {&isa, main_path});
      const std::vector<double> results = out.values();
      for (i64 index = 0; index < out.size(); ++index) {
        const double got = results[index], wanted = decode(out.dtype, encode(out.dtype, expected[index]));
        const bool close = tolerance && std::abs(got - wanted) <= tolerance * std::abs(wanted) + 1e-35;
        if (got != wanted && !close && !(std::isnan(got) && std::isnan(wanted))) fail(plan, index, got, wanted);
        out.set_bits(index, ~0ull);
      }
      for (i64 byte = 0; byte < out.room; ++byte)
        if (out.memory[byte] != char(0xff)) fail(plan + ", outside out", byte, out.memory[byte], 0xff);
    }
  }

 private:
  Guarded* found[OPERANDS] = {};

  void fail(const std::string& plan, i64 index, double got, double wanted) const {
    std::printf("%s: %ldx%ldx%ld, %s to %s, activation %s: element %ld is %.17g, but must be %.17g\n", plan.c_str(), m,
                n, k, name_of(matrices[A].dtype).c_str(), name_of(matrices[OUT].dtype).c_str(),
                ACTIVATIONS[int(activation)], index, got, wanted);
    std::exit(1);
  }
};

// Whole numbers, whose sums are exact in any order.
void check_random_product(const cpu::Isa& isa, i64 batches, i64 m, i64 n, i64 k) {
  const DType dtype = one_of({F16, BF16, F32, F64, I8, I32, E4M3, E5M2});
  const DType out = is_integer(dtype) && between(0, 2) ? one_of({I32, I32, I8}) : one_of({F16, BF16, F32, F32, F64});
  const auto layout = [] { return between(0, 3) ? one_of({ROWS, COLUMNS}) : Layout(between(SKIPPING, ONE_COLUMN)); };
  Case x(batches, m, n, k);
  x.add(A, dtype, layout());
  x.add(B, is_float8(dtype) ? one_of({E4M3, E5M2}) : dtype, layout());
  for (Operand addend : {C, BIAS})
    if (!between(0, 2)) x.add(addend, out == I32 ? out : one_of({out, F32}), layout());
  const int limit = out != I32 ? 4 : dtype == I8 ? 128 : 1 << 16;  // int32 wraps
  for (Guarded& operand : x.operands)
    for (i64 index = 0; index < operand.size(); ++index)
      operand.set(index, one_of({-limit, limit - 1, between(-limit, limit - 1)}));
  x.add(OUT, out, one_of({ROWS, ROWS, ROWS, COLUMNS, SKIPPING, BACKWARDS}));
  x.alpha = out == I32 ? one_of({1, -3}) : one_of({1.0, 0.25});
  x.beta = -2;
  if (out != I32 && !between(0, 3)) x.activation = Activation::relu;
  x.check(isa);
}

void check_products(const cpu::Isa& isa) {
  for (int round = 0; round < 100; ++round) {
    check_random_product(isa, between(1, 5), between(1, 20), between(1, 64), between(0, 40));
    check_random_product(isa, 1, between(1, 13), between(60, 200), between(0, 200));
    check_random_product(isa, between(1, 2), between(1, 100), between(1, 13), between(60, 200));
  }
  for (int round = 0; round < 12; ++round) {  // across the edges of slices, panels and tasks
    check_random_product(isa, 1, between(1, 4), between(5, 20), between(8193, 8300));
    check_random_product(isa, 1, between(13, 20), between(260, 280), between(1025, 1060));
    check_random_product(isa, 1, between(50, 110), between(515, 600), between(1, 40));
  }
}

// Multiplies every value of a narrow type by alpha, into `out`.
void check_every_value(const cpu::Isa& isa, DType dtype, DType out, double alpha, Activation activation = {},
                       double tolerance = 0) {
  Case x(1, 1, 1 << 8 * bytes_of(dtype), 1);
  x.add(A, dtype).set(0, 1);
  Guarded& b = x.add(B, dtype);
  for (i64 bits = 0; bits < x.n; ++bits) b.set_bits(bits, bits);
  x.add(OUT, out);
  x.alpha = alpha;
  x.activation = activation;
  x.check(isa, tolerance);
}

// Values on and just beside the midpoints between neighbours, which rounding twice gets wrong.
void check_single_rounding(const cpu::Isa& isa, DType out) {
  Case x(1, 1, 3 << 15, 1);
  x.add(A, F64).set(0, 1);
  Guarded& b = x.add(B, F64);
  for (i64 index = 0; index < x.n; ++index) {
    const double midpoint = (decode(out, index / 3) + decode(out, index / 3 + 1)) / 2;
    b.set(index, one_of({-1, 1}) * midpoint * (1 + (index % 3 - 1) * 0x1p-40));
  }
  x.add(OUT, out);
  x.check(isa);
}

void check_numbers(const cpu::Isa& isa) {
  for (DType dtype : {F16, BF16, E4M3, E5M2}) check_every_value(isa, dtype, F32, 1);
  for (DType dtype : {F16, BF16}) {
    check_every_value(isa, dtype, dtype, 1.5);  // ties, subnormals and overflow
    check_single_rounding(isa, dtype);
  }
  check_every_value(isa, I8, I8, 1.5);
  check_every_value(isa, F16, F32, 1, Activation::relu);
  check_every_value(isa, F16, F32, 1, Activation::gelu, 5 * 0x1p-23);
  check_every_value(isa, F16, F32, 1, Activation::silu, 3 * 0x1p-23);
  // Far below zero, the last bit of x moves gelu_tanh by hundreds of its own; from -2 to 2 it does not.
  check_every_value(isa, F16, F32, 0x1p-15, Activation::gelu_tanh, 6 * 0x1p-23);
  check_every_value(isa, F16, F32, 1, Activation::gelu_tanh, 200 * 0x1p-23);
}

}  // namespace

int main(int count, char** arguments) {
  for (const cpu::Isa& isa : cpu::usable_isas()) {
    if (count > 1 && isa.name != std::string(arguments[1])) continue;
    check_products(isa);
    check_numbers(isa);
  }
  for (const std::string& plan : plans) std::puts(plan.c_str());
}
