/* A GPU plan of M x N x K in bfloat16, on fake_driver.c:  check_plans M N K [a plan file to damage]
 * Prints the status of creating it, and the kernels that it launches. */
#include <dlfcn.h>

#include "support.h"

/* Nothing reads them. */
#define AT(number) ((char*)((uintptr_t)(number) << 44))

static matmill_product* product;

static const char* last_kernel(void) {
  return *(const char**)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "fake_last_kernel");
}
static long count_of(const char* name) { return *(long*)dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

static matmill_status run(const matmill_plan* plan, int offset, void* workspace, size_t bytes) {
  return matmill_plan_execute(plan, AT(1), AT(2) + offset, AT(3), NULL, NULL, NULL, NULL, 1, 0, workspace, bytes, NULL);
}

static void check_executions(const matmill_plan* plan) {
  size_t bytes;
  SUCCEEDS(matmill_plan_workspace_size(plan, &bytes));
  if (bytes) {
    FAILS(MATMILL_SHORT_WORKSPACE, "but the plan needs", run(plan, 0, AT(4), bytes - 1));
    FAILS(MATMILL_NULL_POINTER, "workspace is null", run(plan, 0, NULL, bytes));
    FAILS(MATMILL_OVERLAP, "workspace overlaps b", run(plan, 0, AT(3) - 1, bytes));
  }
  REQUIRE(count_of("fake_launches") == 0);
  printf("workspace: %s\n", bytes ? "yes" : "no");
  for (int offset = 0; offset <= 2; offset += 2) {
    last_kernel(); /* allocates the driver's thread-local memory */
    const long before = allocations;
    SUCCEEDS(run(plan, offset, AT(4) + 1, bytes));
    REQUIRE(allocations == before);
    printf("offset %d: %s\n", offset, last_kernel());
  }
  const long loads = count_of("fake_loads");
  matmill_plan* again;
  SUCCEEDS(matmill_plan_create(product, 0, &again));
  REQUIRE(count_of("fake_loads") == loads);
  matmill_plan_destroy(again);
}

static void rewrite(const char* path, const char* content, size_t size) {
  FILE* file = fopen(path, "wb");
  fwrite(content, 1, size, file), fclose(file);
}

/* Any change is found. With the hash mended, the reader must still refuse it or stay within its memory. */
static void damage(const char* path) {
  enum { HASH = 15, REST = HASH + 16 };
  static char whole[1 << 16], changed[1 << 16];
  FILE* file = fopen(path, "rb");
  const size_t size = fread(whole, 1, sizeof whole, file);
  fclose(file);
  int accepted = 0;
  for (int round = 0; round < 3000; ++round) {
    memcpy(changed, whole, size);
    const size_t length = round % 10 ? size : rand() % size;
    changed[rand() % size] ^= 1 << rand() % 8;
    const int mended = round % 3 && length > REST;
    if (mended) {
      unsigned long long hash = 0xcbf29ce484222325;
      for (size_t i = REST; i < length; ++i) hash = (hash ^ (unsigned char)changed[i]) * 0x100000001b3;
      for (int digit = 15; digit >= 0; --digit, hash /= 16) changed[HASH + digit] = "0123456789abcdef"[hash % 16];
    }
    rewrite(path, changed, length);
    matmill_plan* plan = NULL;
    const matmill_status status = matmill_plan_create(product, 0, &plan);
    REQUIRE(status == MATMILL_DAMAGED_PLAN || (mended && (status == MATMILL_SUCCESS || status == MATMILL_TOO_LARGE)));
    for (int offset = 0; plan && offset <= 2; offset += 2) run(plan, offset, AT(4), (size_t)1 << 43);
    accepted += plan != NULL;
    matmill_plan_destroy(plan);
  }
  rewrite(path, whole, size);
  REQUIRE(accepted > 0);
  puts("damage: survived");
}

int main(int count, char** arguments) {
  count_allocations();
  product = product_of(MATMILL_BFLOAT16, atoll(arguments[1]), atoll(arguments[2]), atoll(arguments[3]));
  matmill_plan* plan = NULL;
  const matmill_status status = matmill_plan_create(product, 0, &plan);
  printf("status %d: %s\n", status, matmill_last_message());
  if (plan) check_executions(plan);
  if (count > 4) damage(arguments[4]);
  matmill_plan_destroy(plan);
  matmill_product_destroy(product);
}
