// What the bindings share: the cached programs, the Python objects that they call, and how a Problem is run.
#pragma once

#include "cpu/multiply.h"
#include "python/arrays.h"
#include "runtime/program_cache.h"

namespace matmill::python {

// _call/runtime.py gives and describes these. They are held for the life of the process.
struct Hooks {
  nanobind::handle dtypes, view, view_second, checked_settings, check_backend, torch_allows_tf32, is_native,
      allocate_numpy, empty_on_cpu, empty_on_current_gpu, current_gpu, deliver, find_program, cpu_threads;
};

extern Hooks hooks;
extern ProgramCache programs;
extern thread_local cpu::Forced forced_on_cpu;

struct ProgramHandle {
  ProgramCache::Entry program;
};

// From its name, or None.
Backend backend_of(nanobind::handle name);

// The keywords of a `Problem` or a `Quantization` of _plan/problem.py, with its kind and its device.
nanobind::dict to_python(const Signature& signature);
nanobind::object shape_of(const Array& array);

// From the cache, or else from the planner. Null if only Triton's own launcher can run the plan.
ProgramCache::Entry program_for(const Signature& signature);

// Makes the array that `array` describes, and fills in its address.
struct Allocator {
  nanobind::handle function;  // if there is one, it gives an array and its Description
  nanobind::handle like;      // else the array is a tensor beside this one, or without one a NumPy array
  DType like_dtype;

  bool makes_tensors() const { return like.is_valid(); }
  nanobind::object operator()(Array& array) const;
};

// Describes the program's workspace, and returns the array that owns it. It is null if there is none.
nanobind::object make_workspace(const Program& program, const Problem& problem, const Allocator& allocate,
                                Array& workspace);

// Allocates the workspace, and enqueues the program on the current stream.
void launch(const Program& program, const Problem& problem, const Allocator& allocate,
            const std::vector<i64>& table = {});

void run_on_cpu(const Problem& problem);
void run_on_cpu(const std::vector<Problem>& problems);

// On its device, by the cached program or the `forced` one. Returns false, with nothing launched, if only Triton's own
// launcher can run it.
bool run(const Problem& problem, const Allocator& allocate, const ProgramHandle* forced);

// Each adds the bindings of the file that has its name.
void define_constants(nanobind::module_& module);
void define_lists(nanobind::module_& module);
void define_quantizers(nanobind::module_& module);
void define_rows(nanobind::module_& module);
void define_stored_plans(nanobind::module_& module);

}  // namespace matmill::python
