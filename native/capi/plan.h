// A product on one device, with everything but its addresses and factors worked out.
#pragma once

#include "capi/product.h"
#include "runtime/stored_plan.h"

struct matmill_plan {
 public:
  using Pointers = std::array<const void*, matmill::OPERANDS>;

  matmill_plan(const matmill_product& product, matmill::Device device, int threads);

  std::size_t workspace_bytes() const { return workspace_bytes_; }
  void execute(const Pointers& pointers, double alpha, double beta, void* workspace, std::size_t workspace_bytes,
               void* stream, int threads) const;

 private:
  void check_pointers(const Pointers& pointers, bool reads_c) const;
  void check_workspace(const Pointers& pointers, bool reads_c, void* workspace, std::size_t bytes) const;

  matmill_product product_;
  std::vector<matmill::Variant> variants_;
  std::vector<std::unique_ptr<const matmill::Program>> programs_;  // for each request of each variant
  bool c_is_like_out_;
  std::size_t workspace_bytes_ = 0;
};
