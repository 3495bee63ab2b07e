// Plans as files, which the planner writes and the C library reads. A folder holds both kinds:
//
//   HASH.kernel   a function's name and its binary. HASH is that of the content.
//   HASH.plan     its key, the words of a Program, and the file of each step's kernel. HASH is that of the key.
//
// Each is "matmill plan V\n" for its version V, the hash of the rest in 16 digits, and then fields, each after its
// length in 8 bytes. Kernels have version 1. A plan has the version of the request that it answers:
//
//   1   The first 48 slots are inputs, made by no operation: those of eight operands, and then the eight scalars.
//   2   Every slot is made by an operation, as in program.h, so the count of operands does not matter.
#pragma once

#include <memory>

#include "runtime/error.h"
#include "runtime/program.h"
#include "runtime/signature.h"

namespace matmill {

constexpr int PLAN_VERSION = 2;

// One plan that the C library needs.
struct Request {
  Signature signature;  // with device 0
  bool is_fallback;     // it is for unaligned pointers, and should need no workspace
  int version = PLAN_VERSION;

  std::string bytes() const;
  static Request from_bytes(const std::string& bytes);  // throws ValueError
};

// A call whose addresses, alpha and beta are not known yet.
struct Variant {
  Problem problem;                // with null addresses
  std::vector<Request> requests;  // for addresses that are multiples of 16, and for any; none if there is no GPU work
};

// Of a checked call with `out`: for beta = 0, and then for any other beta if it has c.
std::vector<Variant> variants_of(const Call& call);

struct StoredFile {
  std::string name, content;
};
StoredFile kernel_file(const std::string& cubin, const std::string& name);
StoredFile plan_file(const Request& request, const driver::Properties& gpu, const std::vector<i64>& words,
                     const std::vector<std::string>& kernel_files);

struct DamagedPlan : RuntimeError {
  using RuntimeError::RuntimeError;
};

// Loads its kernels too, each once for a process. Returns null if the folder has no such plan, of any version.
std::unique_ptr<const Program> read_plan(const std::string& folder, const Request& request, Device device);

// 16 hexadecimal digits.
std::string hash_text(const std::string& bytes);

}  // namespace matmill
