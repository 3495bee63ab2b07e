/* What the C checks share. Each is a program that prints what is wrong, and then exits with 1. */
#pragma once

#include <matmill.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                                \
  do {                                                                                                    \
    if (!(condition)) {                                                                                   \
      printf("%s:%d: not %s; the message: %s\n", __FILE__, __LINE__, #condition, matmill_last_message()); \
      exit(1);                                                                                            \
    }                                                                                                     \
  } while (0)
#define SUCCEEDS(call) REQUIRE((call) == MATMILL_SUCCESS)
#define FAILS(status, words, call) REQUIRE((call) == (status) && strstr(matmill_last_message(), words))

#define LIST(...) ((const int64_t[]){__VA_ARGS__})
#define SHAPE(...) sizeof LIST(__VA_ARGS__) / sizeof(int64_t), LIST(__VA_ARGS__)

/* Of contiguous matrices, with b stored as (n, k). */
static inline matmill_product* product_of(matmill_dtype dtype, int64_t m, int64_t n, int64_t k) {
  matmill_product* product;
  SUCCEEDS(matmill_product_create(&product));
  SUCCEEDS(matmill_product_set_tensor(product, MATMILL_A, dtype, SHAPE(m, k), NULL));
  SUCCEEDS(matmill_product_set_tensor(product, MATMILL_B, dtype, SHAPE(k, n), LIST(1, k)));
  SUCCEEDS(matmill_product_set_tensor(product, MATMILL_OUT, dtype, SHAPE(m, n), NULL));
  return product;
}

/* Destroys the product. */
static inline matmill_status create(matmill_product* product, int device, matmill_plan** plan) {
  const matmill_status status = matmill_plan_create(product, device, plan);
  matmill_product_destroy(product);
  return status;
}

/* AddressSanitizer calls these for each allocation in the process. */
int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t), void (*)(const volatile void*));
static _Thread_local long allocations;
static inline void on_malloc(const volatile void* memory, size_t bytes) { allocations += memory || bytes; }
static inline void on_free(const volatile void* memory) { (void)memory; }
static inline void count_allocations(void) { __sanitizer_install_malloc_and_free_hooks(on_malloc, on_free); }
