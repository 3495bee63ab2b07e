/* c = alpha * a @ b + beta * c. Each is a matrix or a batch of them, with any strides, and all have one type. */
#ifndef MATMILL_INFINIOP_MATMUL_H
#define MATMILL_INFINIOP_MATMUL_H

#include "../operator.h"

typedef InfiniopDescriptor* infiniopMatmulDescriptor_t;

INFINI_FUNCTION infiniopStatus_t infiniopCreateMatmulDescriptor(infiniopHandle_t handle,
                                                                infiniopMatmulDescriptor_t* matmul,
                                                                infiniopTensorDescriptor_t c,
                                                                infiniopTensorDescriptor_t a,
                                                                infiniopTensorDescriptor_t b);
INFINI_FUNCTION infiniopStatus_t infiniopGetMatmulWorkspaceSize(infiniopMatmulDescriptor_t matmul, size_t* bytes);
INFINI_FUNCTION infiniopStatus_t infiniopMatmul(infiniopMatmulDescriptor_t matmul, void* workspace,
                                                size_t workspace_bytes, void* c, const void* a, const void* b,
                                                float alpha, float beta, void* stream);
INFINI_FUNCTION infiniopStatus_t infiniopDestroyMatmulDescriptor(infiniopMatmulDescriptor_t matmul);

#endif
