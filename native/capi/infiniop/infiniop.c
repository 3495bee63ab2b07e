/* libinfiniop.so, on the public functions of matmill.h. */
#include "infiniop.h"

#include <stdio.h>
#include <stdlib.h>

#include "matmill.h"

typedef struct {
  InfiniopDescriptor common;
  matmill_plan* plan;
} Matmul;

/* A batch of matrices. */
typedef struct {
  int64_t shape[3], strides[3];
} Batch;

static infiniopStatus_t translated(matmill_status status) {
  switch (status) {
    case MATMILL_SUCCESS: return INFINIOP_STATUS_SUCCESS;
    case MATMILL_NULL_POINTER: return INFINIOP_STATUS_NULL_POINTER;
    case MATMILL_BAD_SHAPE:
    case MATMILL_TOO_LARGE: return INFINIOP_STATUS_BAD_TENSOR_SHAPE;
    case MATMILL_BAD_VALUE:
    case MATMILL_OVERLAP: return INFINIOP_STATUS_BAD_PARAM;
    case MATMILL_SHORT_WORKSPACE: return INFINIOP_STATUS_INSUFFICIENT_WORKSPACE;
    case MATMILL_BAD_DEVICE: return INFINIOP_STATUS_BAD_DEVICE;
    default: /* this interface has no other way to say what to do */
      fprintf(stderr, "matmill: %s\n", matmill_last_message());
      return INFINIOP_STATUS_INTERNAL_ERROR;
  }
}

static matmill_status create_plan(const InfiniopHandle* handle, matmill_dtype dtype, Batch c, Batch a, Batch b,
                                  matmill_plan** plan) {
  const Batch* tensors[] = {&a, &b, &c, &c};
  const matmill_operand operands[] = {MATMILL_A, MATMILL_B, MATMILL_C, MATMILL_OUT};
  const int device = handle->device == INFINI_DEVICE_CPU ? MATMILL_CPU : handle->device_id;
  matmill_product* product = NULL;
  matmill_status status = matmill_product_create(&product);
  for (int i = 0; i < 4 && !status; ++i)
    status = matmill_product_set_tensor(product, operands[i], dtype, 3, tensors[i]->shape, tensors[i]->strides);
  if (!status) status = matmill_plan_create(product, device, plan);
  matmill_product_destroy(product);
  return status;
}

infiniopStatus_t infiniopCreateHandle(infiniopHandle_t* handle, infiniDevice_t device, int device_id) {
  if (!handle) return INFINIOP_STATUS_NULL_POINTER;
  if (device != INFINI_DEVICE_CPU && device != INFINI_DEVICE_NVIDIA) return INFINIOP_STATUS_DEVICE_TYPE_NOT_SUPPORTED;
  if (device_id < 0) return INFINIOP_STATUS_BAD_DEVICE;
  const InfiniopHandle wanted = {device, device_id};
  const Batch empty = {{0}, {0}}; /* its plan only checks the device */
  matmill_plan* plan = NULL;
  const matmill_status status = create_plan(&wanted, MATMILL_FLOAT32, empty, empty, empty, &plan);
  matmill_plan_destroy(plan);
  if (status) return translated(status);
  InfiniopHandle* made = malloc(sizeof *made);
  if (!made) return INFINIOP_STATUS_INTERNAL_ERROR;
  *made = wanted, *handle = made;
  return INFINIOP_STATUS_SUCCESS;
}

infiniopStatus_t infiniopDestroyHandle(infiniopHandle_t handle) {
  free(handle);
  return handle ? INFINIOP_STATUS_SUCCESS : INFINIOP_STATUS_NULL_POINTER;
}

infiniopStatus_t infiniopCreateTensorDescriptor(infiniopTensorDescriptor_t* tensor, size_t ndim, const size_t* shape,
                                                const int64_t* strides, infiniDtype_t dtype) {
  if (!tensor || (ndim && !shape)) return INFINIOP_STATUS_NULL_POINTER;
  if (ndim > INT32_MAX) return INFINIOP_STATUS_BAD_TENSOR_SHAPE;
  infiniopTensorDescriptor_t made = malloc(sizeof *made + ndim * (sizeof *shape + sizeof *strides));
  if (!made) return INFINIOP_STATUS_INTERNAL_ERROR;
  made->dtype = dtype, made->ndim = ndim;
  made->shape = (size_t*)(made + 1), made->strides = (int64_t*)(made->shape + ndim);
  for (size_t d = ndim, contiguous = 1; d-- > 0; contiguous *= shape[d])
    made->shape[d] = shape[d], made->strides[d] = strides ? strides[d] : (int64_t)contiguous;
  *tensor = made;
  return INFINIOP_STATUS_SUCCESS;
}

infiniopStatus_t infiniopDestroyTensorDescriptor(infiniopTensorDescriptor_t tensor) {
  free(tensor);
  return tensor ? INFINIOP_STATUS_SUCCESS : INFINIOP_STATUS_NULL_POINTER;
}

/* A single matrix is repeated `count` times. */
static Batch batch_of(infiniopTensorDescriptor_t x, size_t count) {
  const size_t* shape = x->shape + x->ndim - 2;
  const int64_t* strides = x->strides + x->ndim - 2;
  const int single = x->ndim == 2 || x->shape[0] == 1;
  return (Batch){{single ? count : x->shape[0], shape[0], shape[1]},
                 {single ? 0 : x->strides[0], strides[0], strides[1]}};
}

static matmill_dtype dtype_of(infiniDtype_t dtype) {
  return dtype == INFINI_DTYPE_F16    ? MATMILL_FLOAT16
         : dtype == INFINI_DTYPE_BF16 ? MATMILL_BFLOAT16
         : dtype == INFINI_DTYPE_F32  ? MATMILL_FLOAT32
         : dtype == INFINI_DTYPE_F64  ? MATMILL_FLOAT64
                                      : -1;
}

infiniopStatus_t infiniopCreateMatmulDescriptor(infiniopHandle_t handle, infiniopMatmulDescriptor_t* matmul,
                                                infiniopTensorDescriptor_t c, infiniopTensorDescriptor_t a,
                                                infiniopTensorDescriptor_t b) {
  if (!handle || !matmul || !c || !a || !b) return INFINIOP_STATUS_NULL_POINTER;
  const infiniopTensorDescriptor_t tensors[] = {c, a, b};
  for (int i = 0; i < 3; ++i) {
    if (dtype_of(c->dtype) < 0 || tensors[i]->dtype != c->dtype) return INFINIOP_STATUS_BAD_TENSOR_DTYPE;
    if (tensors[i]->ndim != 2 && tensors[i]->ndim != 3) return INFINIOP_STATUS_BAD_TENSOR_SHAPE;
  }
  const size_t count = c->ndim == 3 ? c->shape[0] : 1;
  Matmul* made = malloc(sizeof *made);
  if (!made) return INFINIOP_STATUS_INTERNAL_ERROR;
  made->common = (InfiniopDescriptor){handle->device, handle->device_id};
  const matmill_status status =
      create_plan(handle, dtype_of(c->dtype), batch_of(c, count), batch_of(a, count), batch_of(b, count), &made->plan);
  if (status) {
    free(made);
    return status == MATMILL_OVERLAP ? INFINIOP_STATUS_BAD_TENSOR_STRIDES : translated(status);
  }
  *matmul = &made->common;
  return INFINIOP_STATUS_SUCCESS;
}

static matmill_plan* plan_of(infiniopMatmulDescriptor_t matmul) { return matmul ? ((Matmul*)matmul)->plan : NULL; }

infiniopStatus_t infiniopGetMatmulWorkspaceSize(infiniopMatmulDescriptor_t matmul, size_t* bytes) {
  return translated(matmill_plan_workspace_size(plan_of(matmul), bytes));
}

infiniopStatus_t infiniopMatmul(infiniopMatmulDescriptor_t matmul, void* workspace, size_t workspace_bytes, void* c,
                                const void* a, const void* b, float alpha, float beta, void* stream) {
  return translated(matmill_plan_execute(plan_of(matmul), c, a, b, c, NULL, NULL, NULL, alpha, beta, workspace,
                                         workspace_bytes, stream));
}

infiniopStatus_t infiniopDestroyMatmulDescriptor(infiniopMatmulDescriptor_t matmul) {
  matmill_plan_destroy(plan_of(matmul));
  free(matmul);
  return matmul ? INFINIOP_STATUS_SUCCESS : INFINIOP_STATUS_NULL_POINTER;
}
