/* Asks for 8 threads where the address space has room for the stacks of all ("none"), two ("memory") or none ("full").
 * Prints how many threads there are after a product, and again after one without the limit. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/resource.h>

#include "support.h"

enum { SIDE = 300, STACK = 64 << 20 };
static float a[SIDE * SIDE], out[SIDE * SIDE];

static long status_of(const char* field) {
  char text[8192] = {0};
  FILE* file = fopen("/proc/self/status", "r");
  REQUIRE(fread(text, 1, sizeof text - 1, file) > 0);
  fclose(file);
  return atol(strstr(text, field) + strlen(field));
}

static void multiply(const matmill_plan* plan) {
  memset(out, 0, sizeof out);
  SUCCEEDS(matmill_plan_execute(plan, out, a, a, NULL, NULL, NULL, NULL, 1, 0, NULL, 0, NULL));
  for (int i = 0; i < SIDE * SIDE; ++i) REQUIRE(out[i] == SIDE);
  printf("%ld\n", status_of("Threads:"));
}

int main(int count, char** arguments) {
  REQUIRE(count == 2);
  for (int i = 0; i < SIDE * SIDE; ++i) a[i] = 1;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK);
  pthread_setattr_default_np(&attributes);
  matmill_plan* plan;
  SUCCEEDS(matmill_set_threads(8));
  SUCCEEDS(create(product_of(MATMILL_FLOAT32, SIDE, SIDE, SIDE), MATMILL_CPU, &plan));

  struct rlimit before, limit;
  getrlimit(RLIMIT_AS, &before);
  limit = before;
  const long stacks = !strcmp(arguments[1], "none") ? 100 : !strcmp(arguments[1], "memory") ? 2 : 0;
  limit.rlim_cur = status_of("VmSize:") * 1024 + stacks * STACK + STACK / 2;
  REQUIRE(setrlimit(RLIMIT_AS, &limit) == 0);
  multiply(plan);
  REQUIRE(setrlimit(RLIMIT_AS, &before) == 0);
  multiply(plan);
}
