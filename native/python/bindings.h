// What the bindings share: the cached programs, and the Python objects that _calls.py connects.
#pragma once

#include "cpu/multiply.h"
#include "python/arrays.h"
#include "runtime/program_cache.h"

namespace matmill::python {

extern ProgramCache programs;
extern nanobind::handle torch_dtypes, empty_on_cpu, find_program, cpu_threads;  // held for the life of the process
extern thread_local cpu::Forced forced_on_cpu;

// Where a Call keeps each operand.
constexpr const Array* Call::* CALL_ARRAYS[OPERANDS] = {&Call::a,   &Call::b,       &Call::c,       &Call::bias,
                                                        &Call::out, &Call::a_scale, &Call::b_scale, &Call::offsets};

struct ProgramHandle {
  ProgramCache::Entry program;
};

// The fields that follow the arrays in the tuple of a product.
enum ProductField { OUT_DTYPE = OPERANDS, ALPHA, BETA, ACTIVATION, LINEAR, OPTIONS };

// From the tuple of _calls.options_for().
Options options_of(nanobind::handle fields);

// Reads those fields, and leaves the arrays absent.
Call settings_of(const nanobind::tuple& fields);

// As read_array(), but an error says what would do as a scale.
const Array* read_scale(nanobind::handle object, const char* name, const Scaled& side, Array& array);

nanobind::tuple to_python(const Signature& signature);
nanobind::object shape_of(const Array& array);

// From the cache, or else from the planner.
ProgramCache::Entry program_for(const Signature& signature);

// Makes the array that `array` describes, and fills in its address.
struct Allocator {
  nanobind::handle function;  // None for a tensor
  nanobind::handle like;
  DType like_dtype;

  nanobind::object operator()(Array& array) const;
};

// Allocates the workspace, and enqueues the program on the current stream.
void launch(const Program& program, const Problem& problem, const Allocator& allocate,
            const std::vector<i64>& table = {});

void run_on_cpu(const Problem& problem);

// shortcut.cpp
void connect_shortcut(nanobind::object unset, nanobind::object options, nanobind::object written,
                      nanobind::object otherwise);
nanobind::object product(nanobind::tuple fields);

// lists.cpp
nanobind::list multiply_list(nanobind::tuple fields, nanobind::handle view, nanobind::handle allocator, bool gradients,
                             nanobind::handle hand_over);

}  // namespace matmill::python
