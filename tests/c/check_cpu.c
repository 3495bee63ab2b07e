/* The C interface on the CPU: each status, results, threads and allocations. */
#include <math.h>
#include <pthread.h>

#include "support.h"

enum { M = 37, N = 70, K = 300, THREADS = 4 };
static float a[M * K], b[N * K], expected[M * N], out[M * N + 1], c[M * N];

static matmill_product* with(matmill_operand operand, matmill_dtype dtype, int rank, const int64_t* shape,
                             const int64_t* strides) {
  matmill_product* product = product_of(MATMILL_FLOAT32, M, N, K);
  SUCCEEDS(matmill_product_set_tensor(product, operand, dtype, rank, shape, strides));
  return product;
}

static void check_descriptions(void) {
  const int F32 = MATMILL_FLOAT32;
  matmill_product* p = product_of(F32, M, N, K);
  FAILS(MATMILL_NULL_POINTER, "product is null", matmill_product_create(NULL));
  FAILS(MATMILL_NULL_POINTER, "product is null", matmill_product_set_tensor(NULL, 0, F32, SHAPE(1), NULL));
  FAILS(MATMILL_NULL_POINTER, "product is null", matmill_product_set_option(NULL, 0, 0));
  FAILS(MATMILL_NULL_POINTER, "the shape of b", matmill_product_set_tensor(p, MATMILL_B, F32, 2, NULL, NULL));
  FAILS(MATMILL_BAD_VALUE, "operand is 7", matmill_product_set_tensor(p, 7, F32, SHAPE(1), NULL));
  FAILS(MATMILL_BAD_TYPE, "dtype of a is -1", matmill_product_set_tensor(p, 0, -1, SHAPE(1), NULL));
  FAILS(MATMILL_BAD_SHAPE, "rank of a is 65", matmill_product_set_tensor(p, 0, F32, 65, LIST(1), NULL));
  FAILS(MATMILL_BAD_SHAPE, "rank of a is -1", matmill_product_set_tensor(p, 0, F32, -1, LIST(1), NULL));
  FAILS(MATMILL_BAD_SHAPE, "negative", matmill_product_set_tensor(p, 0, F32, SHAPE(2, -3), NULL));
  FAILS(MATMILL_TOO_LARGE, "2^56", matmill_product_set_tensor(p, 0, F32, SHAPE(1ll << 32, 1ll << 32), NULL));
  FAILS(MATMILL_TOO_LARGE, "2^56", matmill_product_set_tensor(p, 0, F32, SHAPE(0, INT64_MAX, INT64_MAX), NULL));
  FAILS(MATMILL_TOO_LARGE, "2^56", matmill_product_set_tensor(p, 0, F32, SHAPE(2, 2), LIST(INT64_MIN, 1)));
  FAILS(MATMILL_BAD_VALUE, "option is 9", matmill_product_set_option(p, 9, 0));
  FAILS(MATMILL_BAD_VALUE, "activation is 99", matmill_product_set_option(p, MATMILL_ACTIVATION, 99));
  FAILS(MATMILL_BAD_VALUE, "sm_limit is -1", matmill_product_set_option(p, MATMILL_SM_LIMIT, -1));
  FAILS(MATMILL_BAD_VALUE, "threads is -1", matmill_set_threads(-1));

  matmill_plan* plan = NULL;
  FAILS(MATMILL_NULL_POINTER, "plan is null", matmill_plan_create(p, MATMILL_CPU, NULL));
  FAILS(MATMILL_NULL_POINTER, "product is null", matmill_plan_create(NULL, MATMILL_CPU, &plan));
  FAILS(MATMILL_BAD_DEVICE, "device is -2", matmill_plan_create(p, -2, &plan));
  FAILS(MATMILL_BAD_DEVICE, "device is 999", matmill_plan_create(p, 999, &plan));
  FAILS(MATMILL_BAD_SHAPE, "at least one", create(with(MATMILL_A, F32, 0, NULL, NULL), -1, &plan));
  FAILS(MATMILL_BAD_SHAPE, "must equal", create(with(MATMILL_A, F32, SHAPE(M, K + 1), NULL), -1, &plan));
  FAILS(MATMILL_BAD_SHAPE, "out has shape", create(with(MATMILL_OUT, F32, SHAPE(1, M, N), NULL), -1, &plan));
  FAILS(MATMILL_BAD_SHAPE, "bias has shape", create(with(MATMILL_BIAS, F32, SHAPE(M), NULL), -1, &plan));
  FAILS(MATMILL_BAD_TYPE, "a has dtype int8", create(with(MATMILL_A, MATMILL_INT8, SHAPE(M, K), NULL), -1, &plan));
  FAILS(MATMILL_BAD_TYPE, "only int8 and", create(with(MATMILL_A_SCALE, F32, SHAPE(M, 1), NULL), -1, &plan));
  FAILS(MATMILL_OVERLAP, "itself", create(with(MATMILL_OUT, F32, SHAPE(M, N), LIST(1, 1)), -1, &plan));
  matmill_product* other;
  SUCCEEDS(matmill_product_create(&other));
  FAILS(MATMILL_BAD_SHAPE, "has no a", create(other, -1, &plan));
  other = product_of(MATMILL_INT32, M, N, K);
  SUCCEEDS(matmill_product_set_option(other, MATMILL_ACTIVATION, MATMILL_GELU));
  FAILS(MATMILL_BAD_VALUE, "only 'relu'", create(other, -1, &plan));
  REQUIRE(!plan);
  SUCCEEDS(create(p, MATMILL_CPU, &plan)); /* no refusal has changed it */
  matmill_plan_destroy(plan), matmill_plan_destroy(NULL), matmill_product_destroy(NULL);
}

static matmill_status run(const matmill_plan* plan, void* y, const void* x, const void* addend, double beta) {
  return matmill_plan_execute(plan, y, x, b, addend, NULL, NULL, NULL, 1, beta, NULL, 0, NULL);
}

static void check_refused_executions(const matmill_plan* plan) {
  size_t bytes = 1;
  FAILS(MATMILL_NULL_POINTER, "plan is null", matmill_plan_workspace_size(NULL, &bytes));
  FAILS(MATMILL_NULL_POINTER, "bytes is null", matmill_plan_workspace_size(plan, NULL));
  REQUIRE(matmill_plan_workspace_size(plan, &bytes) == MATMILL_SUCCESS && bytes == 0);
  FAILS(MATMILL_NULL_POINTER, "plan is null", run(NULL, out, a, c, 1));
  FAILS(MATMILL_NULL_POINTER, "out is null", run(plan, NULL, a, c, 1));
  FAILS(MATMILL_NULL_POINTER, "a is null", run(plan, out, NULL, c, 1));
  FAILS(MATMILL_NULL_POINTER, "c is null", run(plan, out, a, NULL, 1));
  FAILS(MATMILL_BAD_VALUE, "address of a", run(plan, out, (char*)a + 2, c, 1));
  FAILS(MATMILL_BAD_VALUE, "bias is given",
        matmill_plan_execute(plan, out, a, b, c, c, NULL, NULL, 1, 1, NULL, 0, NULL));
  FAILS(MATMILL_OVERLAP, "out overlaps c", run(plan, out, a, out + 1, 1));
  FAILS(MATMILL_OVERLAP, "out overlaps a", run(plan, a + 5, a, c, 1));

  matmill_plan* other;
  SUCCEEDS(create(with(MATMILL_C, MATMILL_FLOAT32, SHAPE(M, N), LIST(1, M)), MATMILL_CPU, &other));
  FAILS(MATMILL_OVERLAP, "out overlaps c", run(other, out, a, out, 1));
  matmill_plan_destroy(other);
  SUCCEEDS(create(product_of(MATMILL_INT32, M, N, K), MATMILL_CPU, &other));
  FAILS(MATMILL_BAD_VALUE, "alpha is 0.5", matmill_plan_execute(other, out, a, b, 0, 0, 0, 0, 0.5, 0, NULL, 0, NULL));
  matmill_plan_destroy(other);
  for (int i = 0; i <= M * N; ++i) REQUIRE(out[i] == 0);
}

static void check_results(const matmill_plan* plan) {
  for (int i = 0; i < M * N; ++i) out[i] = c[i] = NAN;
  const long before = allocations;
  SUCCEEDS(run(plan, out, a, c, 0));
  SUCCEEDS(run(plan, out, a, out, 2));
  REQUIRE(allocations == before);
  for (int i = 0; i < M * N; ++i) REQUIRE(out[i] == 3 * expected[i]);
  SUCCEEDS(run(plan, out + 1, a, NULL, 0));
  REQUIRE(memcmp(out + 1, expected, sizeof expected) == 0);

  const void* operands[40] = {[MATMILL_A] = a, [MATMILL_B] = b, [MATMILL_C] = expected, [MATMILL_OUT] = out};
  FAILS(MATMILL_NULL_POINTER, "out is null", matmill_plan_execute_operands(plan, operands, 4, 1, 1, NULL, 0, NULL));
  FAILS(MATMILL_NULL_POINTER, "operands is null", matmill_plan_execute_operands(plan, NULL, 5, 1, 1, NULL, 0, NULL));
  for (int count = MATMILL_OUT + 1; count <= MATMILL_B_SCALE + 1; ++count) {
    SUCCEEDS(matmill_plan_execute_operands(plan, operands, count, count, 1, NULL, 0, NULL));
    for (int i = 0; i < M * N; ++i) REQUIRE(out[i] == (count + 1) * expected[i]);
  }
  FAILS(MATMILL_BAD_VALUE, "count is 40", matmill_plan_execute_operands(plan, operands, 40, 1, 1, NULL, 0, NULL));
}

/* a and out are blocks of one matrix, whose rows go backwards. */
static void check_neighbours(void) {
  static float both[M][K + N];
  for (int i = 0; i < M; ++i) memcpy(both[M - 1 - i], a + i * K, K * sizeof(float));
  matmill_product* product = with(MATMILL_A, MATMILL_FLOAT32, SHAPE(M, K), LIST(-K - N, 1));
  SUCCEEDS(matmill_product_set_tensor(product, MATMILL_OUT, MATMILL_FLOAT32, SHAPE(M, N), LIST(K + N, 1)));
  matmill_plan* plan;
  SUCCEEDS(create(product, MATMILL_CPU, &plan));
  FAILS(MATMILL_OVERLAP, "out overlaps a", run(plan, &both[0][K - 1], both[M - 1], NULL, 0));
  SUCCEEDS(run(plan, &both[0][K], both[M - 1], NULL, 0));
  for (int i = 0; i < M; ++i) REQUIRE(memcmp(&both[i][K], expected + i * N, N * sizeof(float)) == 0);
  matmill_plan_destroy(plan);
}

static void check_empty_sizes(void) {
  matmill_plan* plan;
  SUCCEEDS(create(product_of(MATMILL_FLOAT32, 0, N, K), MATMILL_CPU, &plan));
  SUCCEEDS(run(plan, NULL, NULL, NULL, 0));
  matmill_plan_destroy(plan);
  SUCCEEDS(create(product_of(MATMILL_FLOAT32, M, N, 0), MATMILL_CPU, &plan));
  SUCCEEDS(matmill_plan_execute(plan, out, NULL, NULL, NULL, NULL, NULL, NULL, 1, 0, NULL, 0, NULL));
  for (int i = 0; i < M * N; ++i) REQUIRE(out[i] == 0);
  matmill_plan_destroy(plan);
}

static void* work(void* plan) {
  float own[M * N];
  REQUIRE(*matmill_last_message() == 0);
  for (int round = 0; round < 10; ++round) {
    SUCCEEDS(run(plan, own, a, NULL, 0));
    REQUIRE(memcmp(own, expected, sizeof own) == 0);
  }
  return NULL;
}

/* Threads share a batch through counters, which are kept like the packing buffers. */
static void check_a_batch_on_threads(void) {
  enum { BATCH = 1000, SIDE = 16, SIZE = BATCH * SIDE * SIDE };
  static float ones[SIZE], sums[SIZE];
  for (int i = 0; i < SIZE; ++i) ones[i] = 1;
  matmill_product* product;
  matmill_plan* plan;
  SUCCEEDS(matmill_product_create(&product));
  SUCCEEDS(matmill_product_set_tensor(product, MATMILL_A, MATMILL_FLOAT32, SHAPE(BATCH, SIDE, SIDE), NULL));
  SUCCEEDS(matmill_product_set_tensor(product, MATMILL_B, MATMILL_FLOAT32, SHAPE(BATCH, SIDE, SIDE), NULL));
  SUCCEEDS(matmill_product_set_tensor(product, MATMILL_OUT, MATMILL_FLOAT32, SHAPE(BATCH, SIDE, SIDE), NULL));
  SUCCEEDS(create(product, MATMILL_CPU, &plan));
  for (int alpha = 1; alpha <= 3; ++alpha) {
    const long before = allocations;
    SUCCEEDS(matmill_plan_execute(plan, sums, ones, ones, NULL, NULL, NULL, NULL, alpha, 0, NULL, 0, NULL));
    REQUIRE(alpha == 1 || allocations == before);
    for (int i = 0; i < SIZE; ++i) REQUIRE(sums[i] == alpha * SIDE);
  }
  matmill_plan_destroy(plan);
}

int main(void) {
  for (int i = 0; i < M * K; ++i) a[i] = rand() % 7 - 3;
  for (int i = 0; i < N * K; ++i) b[i] = rand() % 7 - 3;
  for (int i = 0; i < M * N * K; ++i) expected[i / K] += a[i / K / N * K + i % K] * b[i / K % N * K + i % K];
  count_allocations();
  check_descriptions();

  matmill_plan* plan;
  SUCCEEDS(matmill_set_threads(1));
  SUCCEEDS(create(with(MATMILL_C, MATMILL_FLOAT32, SHAPE(M, N), NULL), MATMILL_CPU, &plan));
  check_refused_executions(plan);
  check_results(plan);
  check_neighbours();
  check_empty_sizes();

  SUCCEEDS(matmill_set_threads(2));
  check_a_batch_on_threads();
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; ++i) pthread_create(threads + i, NULL, work, plan);
  for (int i = 0; i < THREADS; ++i) pthread_join(threads[i], NULL);
  matmill_plan_destroy(plan);
  puts("right");
}
