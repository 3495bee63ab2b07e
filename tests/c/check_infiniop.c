/* InfiniCore's interface, from its headers: each status, and a broadcast product. */
#include <infiniop.h>

#include "support.h"

#define IS(status, call) REQUIRE((call) == INFINIOP_STATUS_##status)
#define SIZES(...) sizeof LIST(__VA_ARGS__) / sizeof(int64_t), ((const size_t[]){__VA_ARGS__})

static infiniopHandle_t handle;
static infiniopMatmulDescriptor_t matmul;

static infiniopTensorDescriptor_t tensor(infiniDtype_t dtype, size_t ndim, const size_t* shape,
                                         const int64_t* strides) {
  infiniopTensorDescriptor_t made;
  IS(SUCCESS, infiniopCreateTensorDescriptor(&made, ndim, shape, strides, dtype));
  return made;
}
#define F32(...) tensor(INFINI_DTYPE_F32, SIZES(__VA_ARGS__), NULL)

static infiniopStatus_t describe(infiniopTensorDescriptor_t c, infiniopTensorDescriptor_t a,
                                 infiniopTensorDescriptor_t b) {
  const infiniopStatus_t status = infiniopCreateMatmulDescriptor(handle, &matmul, c, a, b);
  infiniopDestroyTensorDescriptor(c), infiniopDestroyTensorDescriptor(a), infiniopDestroyTensorDescriptor(b);
  return status;
}

int main(void) {
  REQUIRE(INFINI_DTYPE_F16 == 12 && INFINI_DTYPE_BF16 == 19 && INFINI_DEVICE_SUGON == 8);
  REQUIRE(INFINIOP_STATUS_UNDEFINED_BEHAVIOR == 10 && infini_sizeof(INFINI_DTYPE_F64) == 8);
  IS(NULL_POINTER, infiniopCreateHandle(NULL, INFINI_DEVICE_CPU, 0));
  IS(DEVICE_TYPE_NOT_SUPPORTED, infiniopCreateHandle(&handle, INFINI_DEVICE_CAMBRICON, 0));
  IS(DEVICE_TYPE_NOT_SUPPORTED, infiniopCreateHandle(&handle, INFINI_DEVICE_ASCEND, 0));
  IS(BAD_DEVICE, infiniopCreateHandle(&handle, INFINI_DEVICE_NVIDIA, -1));
  IS(BAD_DEVICE, infiniopCreateHandle(&handle, INFINI_DEVICE_NVIDIA, 999));
  IS(SUCCESS, infiniopCreateHandle(&handle, INFINI_DEVICE_CPU, 0));

  IS(NULL_POINTER, describe(F32(2, 2), NULL, F32(2, 2)));
  IS(BAD_TENSOR_DTYPE, describe(tensor(INFINI_DTYPE_I32, SIZES(2, 2), NULL), F32(2, 2), F32(2, 2)));
  IS(BAD_TENSOR_DTYPE, describe(F32(2, 2), F32(2, 2), tensor(INFINI_DTYPE_F16, SIZES(2, 2), NULL)));
  IS(BAD_TENSOR_SHAPE, describe(F32(2), F32(2, 2), F32(2)));
  IS(BAD_TENSOR_SHAPE, describe(F32(1, 1, 2, 2), F32(2, 2), F32(2, 2)));
  IS(BAD_TENSOR_SHAPE, describe(F32(2, 2), F32(2, 3), F32(2, 2)));
  IS(BAD_TENSOR_SHAPE, describe(F32(2, 2), F32(3, 2, 2), F32(2, 2)));
  IS(BAD_TENSOR_SHAPE, describe(F32(4, 2, 2), F32(3, 2, 2), F32(4, 2, 2)));
  IS(BAD_TENSOR_SHAPE, describe(F32(2, 2), F32(2, SIZE_MAX), F32(SIZE_MAX, 2)));
  IS(BAD_TENSOR_STRIDES, describe(tensor(INFINI_DTYPE_F32, SIZES(2, 2), LIST(0, 1)), F32(2, 2), F32(2, 2)));
  REQUIRE(!matmul);

  const float a[] = {1, 0, 2}, b[] = {3, 4};
  float c[] = {10, 20, 30};
  size_t bytes = 1;
  IS(SUCCESS, describe(F32(3, 1, 1), tensor(INFINI_DTYPE_F32, SIZES(1, 1, 2), LIST(77, 5, 2)), F32(2, 1)));
  REQUIRE(matmul->device == INFINI_DEVICE_CPU && matmul->device_id == 0);
  REQUIRE(infiniopGetMatmulWorkspaceSize(matmul, &bytes) == 0 && bytes == 0);
  IS(NULL_POINTER, infiniopMatmul(NULL, NULL, 0, c, a, b, 2, 1, NULL));
  IS(NULL_POINTER, infiniopMatmul(matmul, NULL, 0, c, NULL, b, 2, 1, NULL));
  IS(BAD_PARAM, infiniopMatmul(matmul, NULL, 0, c, c, b, 2, 1, NULL));
  IS(SUCCESS, infiniopMatmul(matmul, NULL, 0, c, a, b, 2, 1, NULL));
  REQUIRE(c[0] == 32 && c[1] == 42 && c[2] == 52);
  IS(SUCCESS, infiniopDestroyMatmulDescriptor(matmul));
  IS(SUCCESS, infiniopDestroyHandle(handle));
  puts("right");
}
