// The arrays that a product can have. The checks, the canonical form, lists, records, plans, the C library and Python
// all work from this one table. docs/architecture.md says how to add a row.
#pragma once

#include <iterator>

namespace matmill {

// These are also the codes of matmill.h and of stored plans, so a new one goes last.
enum Operand { A, B, C, BIAS, OUT, A_SCALE, B_SCALE, OFFSETS, SCALES, ZEROS, GLOBAL_SCALE, OPERANDS };

enum class Dimension { none, m, n, k };
constexpr const char* DIMENSIONS[] = {"", "m", "n", "k"};

// An operand that serves `decoding` belongs to a packed b: see packing.h.
enum class Role { factor, addend, result, scale, index, decoding };
constexpr const char* ROLES[] = {"factor", "addend", "result", "scale", "index", "decoding"};

struct OperandInfo {
  const char *name, *name_in_linear;
  Dimension rows, columns;
  Operand partner;  // whose place it takes in the transposed product
  Role role;

  constexpr bool has_shape_of_result() const { return rows == Dimension::m && columns == Dimension::n; }
  // Whether the epilogue reads one element of it for each element of the result, to which it broadcasts.
  constexpr bool is_elementwise() const { return has_shape_of_result() && role != Role::result; }
  // Whether it belongs to b. Such an operand differs from one expert to the next, and from a gate to its up.
  constexpr bool is_of_weight() const { return rows == Dimension::k || partner == BIAS; }
  // Whether kernels depend on its order and alignment. They read the others through any strides.
  constexpr bool has_layout() const { return role == Role::factor || role == Role::addend || role == Role::result; }
};

constexpr OperandInfo OPERAND_INFO[] = {
    {"a", "x", Dimension::m, Dimension::k, B, Role::factor},
    {"b", "weight", Dimension::k, Dimension::n, A, Role::factor},
    {"c", "c", Dimension::m, Dimension::n, C, Role::addend},
    {"bias", "bias", Dimension::m, Dimension::n, BIAS, Role::addend},
    {"out", "out", Dimension::m, Dimension::n, OUT, Role::result},
    {"a_scale", "x_scale", Dimension::m, Dimension::k, B_SCALE, Role::scale},
    {"b_scale", "weight_scale", Dimension::k, Dimension::n, A_SCALE, Role::scale},
    {"offsets", "offsets", Dimension::none, Dimension::none, OFFSETS, Role::index},
    {"scales", "scales", Dimension::k, Dimension::n, SCALES, Role::decoding},
    {"zeros", "zeros", Dimension::k, Dimension::n, ZEROS, Role::decoding},
    {"global_scale", "global_scale", Dimension::k, Dimension::n, GLOBAL_SCALE, Role::decoding},
};
static_assert(std::size(OPERAND_INFO) == OPERANDS);

// The factor that a scale lies over.
constexpr Operand factor_of(int scale) { return OPERAND_INFO[scale].rows == Dimension::m ? A : B; }

// Calls `visit(operand, info)` for each. It is unrolled, so that tests of `info` cost nothing at run time.
template <class Visit>
inline __attribute__((always_inline)) void for_each_operand(Visit&& visit) {
#pragma GCC unroll 32
  for (int x = 0; x < OPERANDS; ++x) visit(Operand(x), OPERAND_INFO[x]);
}

}  // namespace matmill
