// The functions of matmill.h. Each turns any exception into a status.
#ifdef _OPENMP
#include <omp.h>
#endif

#include <atomic>
#include <cstdio>

#include "capi/failure.h"
#include "capi/plan.h"

using namespace matmill;
using capi::require_pointer;

namespace {

constexpr int MOST_THREADS = 4096;

std::atomic<int> chosen_threads = 0;
thread_local char last_message[2048];

int threads() {
  const int chosen = chosen_threads.load(std::memory_order_relaxed);
#ifdef _OPENMP
  return chosen ? chosen : omp_get_max_threads();
#else
  return chosen ? chosen : 1;
#endif
}

matmill_status fail(matmill_status status, const char* message) {
  std::snprintf(last_message, sizeof last_message, "%s", message);
  return status;
}

template <class Action>
matmill_status guarded(const Action& action) {
  try {
    action();
    return MATMILL_SUCCESS;
  } catch (const capi::Failure& error) {
    return fail(error.status, error.what());
  } catch (const TypeError& error) {
    return fail(MATMILL_BAD_TYPE, error.what());
  } catch (const NumberError& error) {
    return fail(MATMILL_BAD_VALUE, error.what());
  } catch (const OverlapError& error) {
    return fail(MATMILL_OVERLAP, error.what());
  } catch (const ValueError& error) {
    return fail(MATMILL_BAD_SHAPE, error.what());
  } catch (const std::bad_alloc&) {
    return fail(MATMILL_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return fail(MATMILL_FAILED, error.what());
  }
}

}  // namespace

const char* matmill_last_message() { return last_message; }

matmill_status matmill_product_create(matmill_product** product) {
  return guarded([&] {
    require_pointer(product, "product");
    *product = new matmill_product;
  });
}

matmill_status matmill_product_set_tensor(matmill_product* product, matmill_operand operand, matmill_dtype dtype,
                                          int32_t rank, const int64_t* shape, const int64_t* strides) {
  return guarded([&] {
    require_pointer(product, "product");
    product->set_tensor(operand, dtype, rank, shape, strides);
  });
}

matmill_status matmill_product_set_option(matmill_product* product, matmill_option option, int64_t value) {
  return guarded([&] {
    require_pointer(product, "product");
    product->set_option(option, value);
  });
}

void matmill_product_destroy(matmill_product* product) { delete product; }

matmill_status matmill_plan_create(const matmill_product* product, int32_t device, matmill_plan** plan) {
  return guarded([&] {
    require_pointer(product, "product");
    require_pointer(plan, "plan");
    *plan = new matmill_plan(*product, device, threads());
  });
}

matmill_status matmill_plan_workspace_size(const matmill_plan* plan, size_t* bytes) {
  return guarded([&] {
    require_pointer(plan, "plan");
    require_pointer(bytes, "bytes");
    *bytes = plan->workspace_bytes();
  });
}

matmill_status matmill_plan_execute(const matmill_plan* plan, void* out, const void* a, const void* b, const void* c,
                                    const void* bias, const void* a_scale, const void* b_scale, double alpha,
                                    double beta, void* workspace, size_t workspace_bytes, void* stream) {
  const void* const operands[] = {a, b, c, bias, out, a_scale, b_scale};
  return matmill_plan_execute_operands(plan, operands, std::size(operands), alpha, beta, workspace, workspace_bytes,
                                       stream);
}

matmill_status matmill_plan_execute_operands(const matmill_plan* plan, const void* const* operands, int32_t count,
                                             double alpha, double beta, void* workspace, size_t workspace_bytes,
                                             void* stream) {
  return guarded([&] {
    require_pointer(plan, "plan");
    require_pointer(operands, "operands");
    capi::require_within(MATMILL_BAD_VALUE, "count", count, OPERANDS);
    matmill_plan::Pointers pointers{};
    std::copy_n(operands, count, pointers.begin());
    plan->execute(pointers, alpha, beta, workspace, workspace_bytes, stream, threads());
  });
}

void matmill_plan_destroy(matmill_plan* plan) { delete plan; }

matmill_status matmill_set_threads(int32_t count) {
  return guarded([&] {
    capi::require_within(MATMILL_BAD_VALUE, "the count of threads", count, MOST_THREADS);
    chosen_threads = count;
  });
}
