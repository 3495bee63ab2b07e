/* Times the C library's calls on the host, for bench_c_library.py:  time_c_calls M N K
 * Prints the microseconds of the first creation of a bfloat16 plan with c, and of one execution. */
#include <dlfcn.h>
#include <time.h>

#include "../tests/c/support.h"

enum { CALLS = 200, ROUNDS = 51 }; /* the calls of a round fit the GPU's queue */

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void* x, const void* y) { return (*(double*)x > *(double*)y) - (*(double*)x < *(double*)y); }

int main(int count, char** arguments) {
  REQUIRE(count == 4);
  const int64_t m = atoll(arguments[1]), n = atoll(arguments[2]), k = atoll(arguments[3]);
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
  int (*init)(int) = dlsym(driver, "cuInit"), (*retain)(void**, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
  int (*push)(void*) = dlsym(driver, "cuCtxPushCurrent_v2"), (*synchronize)(void) = dlsym(driver, "cuCtxSynchronize");
  int (*allocate)(char**, size_t) = dlsym(driver, "cuMemAlloc_v2");
  REQUIRE(!init(0) && !retain(&context, 0) && !push(context));

  matmill_product* product = product_of(MATMILL_BFLOAT16, m, n, k);
  SUCCEEDS(matmill_product_set_tensor(product, MATMILL_C, MATMILL_BFLOAT16, SHAPE(m, n), NULL));
  matmill_plan* plan;
  const double before = microseconds();
  SUCCEEDS(create(product, 0, &plan));
  const double creation = microseconds() - before;

  size_t bytes[] = {2 * m * k, 2 * k * n, 2 * m * n, 0};
  SUCCEEDS(matmill_plan_workspace_size(plan, bytes + 3));
  char* at[4];
  for (int i = 0; i < 4; ++i) {
    at[i] = (char*)((uintptr_t)(i + 1) << 44); /* the fake driver has no memory */
    REQUIRE(!allocate || !allocate(at + i, bytes[i] + 1));
  }
  double times[ROUNDS];
  for (int round = 0; round < ROUNDS; ++round) {
    const double start = microseconds();
    for (int call = 0; call < CALLS; ++call)
      SUCCEEDS(matmill_plan_execute(plan, at[2], at[0], at[1], at[2], NULL, NULL, NULL, 1, 1, at[3], bytes[3], NULL));
    times[round] = (microseconds() - start) / CALLS;
    REQUIRE(!synchronize || !synchronize());
  }
  qsort(times, ROUNDS, sizeof *times, ascending);
  printf("%f %f\n", creation, times[ROUNDS / 2]);
}
