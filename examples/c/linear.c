/* A linear layer with a bias and ReLU: y = relu(x @ weight.mT + bias). `linear gpu` runs it on the first GPU. */
#include <matmill.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { M = 4, N = 96, K = 200 };

static int device = MATMILL_CPU;

static void check(matmill_status status) {
  if (status == MATMILL_SUCCESS) return;
  fprintf(stderr, "matmill failed with status %d: %s\n", status, matmill_last_message());
  exit(1);
}

/* Managed memory, which the host can read too, keeps the example short. */
static float* allocate(size_t bytes) {
  void* memory = NULL;
#ifdef WITH_CUDA
  if (device != MATMILL_CPU) cudaMallocManaged(&memory, bytes, cudaMemAttachGlobal);
#endif
  if (device == MATMILL_CPU) memory = malloc(bytes);
  if (!memory)
    fprintf(stderr, "no memory on this device; the GPU needs a build that found the CUDA toolkit\n"), exit(1);
  return memory;
}

static float* whole_numbers(int count) {
  float* values = allocate(count * sizeof(float));
  for (int i = 0; i < count; ++i) values[i] = rand() % 7 - 3;
  return values;
}

static matmill_plan* plan_layer(void) {
  matmill_product* product;
  matmill_plan* plan;
  check(matmill_product_create(&product));
  check(matmill_product_set_tensor(product, MATMILL_A, MATMILL_FLOAT32, 2, (int64_t[]){M, K}, NULL));
  /* The weight is stored as (N, K). A transposition is only a pair of strides. */
  check(matmill_product_set_tensor(product, MATMILL_B, MATMILL_FLOAT32, 2, (int64_t[]){K, N}, (int64_t[]){1, K}));
  check(matmill_product_set_tensor(product, MATMILL_BIAS, MATMILL_FLOAT32, 1, (int64_t[]){N}, NULL));
  check(matmill_product_set_tensor(product, MATMILL_OUT, MATMILL_FLOAT32, 2, (int64_t[]){M, N}, NULL));
  check(matmill_product_set_option(product, MATMILL_ACTIVATION, MATMILL_RELU));
  check(matmill_plan_create(product, device, &plan));
  matmill_product_destroy(product);
  return plan;
}

int main(int count, char** arguments) {
  if (count > 1 && strcmp(arguments[1], "gpu") == 0) device = 0;
  float *x = whole_numbers(M * K), *weight = whole_numbers(N * K), *bias = whole_numbers(N), *y = whole_numbers(M * N);

  matmill_plan* plan = plan_layer();
  size_t bytes;
  check(matmill_plan_workspace_size(plan, &bytes));
  void* workspace = bytes ? allocate(bytes) : NULL;
  check(matmill_plan_execute(plan, y, x, weight, NULL, bias, NULL, NULL, 1, 0, workspace, bytes, NULL));
#ifdef WITH_CUDA
  if (device != MATMILL_CPU) cudaDeviceSynchronize();
#endif
  matmill_plan_destroy(plan);

  int wrong = 0;
  for (int i = 0; i < M; ++i) {
    for (int j = 0; j < N; ++j) {
      float sum = bias[j];
      for (int k = 0; k < K; ++k) sum += x[i * K + k] * weight[j * K + k];
      wrong += y[i * N + j] != (sum < 0 ? 0 : sum);
    }
  }
  printf("%d of %d results are right, on the %s\n", M * N - wrong, M * N, device == MATMILL_CPU ? "CPU" : "GPU");
  return wrong != 0;
}
